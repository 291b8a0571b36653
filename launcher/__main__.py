"""`python -m launcher`: picks the command, and turns known failures into exit statuses."""

import gc
import importlib
import io
import os
import signal
import sys
from types import ModuleType

from launcher.cli import COMMANDS, module_of
from launcher.errors import TrainingError, UserError
from launcher.hiding import shown_override
from launcher.launch.messages import log_to_terminal, show_error
from launcher.store.full_disk import reporting_a_full_disk


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
        # Trackers send the command line.
        sys.argv[1:] = map(shown_override, arguments)
    command = "train"
    if arguments and arguments[0] in COMMANDS:
        command, arguments = arguments[0], arguments[1:]
    log_to_terminal()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # A terminal that cannot show a character must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reporting_a_full_disk():
            status: int = _import_command(command).main(arguments)
            sys.stdout.flush()
    except UserError as error:
        show_error(error)
        return 2
    except TrainingError as error:
        show_error(error)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would flush, and fail, once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _import_command(command: str) -> ModuleType:
    name = module_of(command)
    if name in sys.modules:
        return sys.modules[name]
    # Imports make many objects and no garbage. Collecting them, now or later, would take a fifth
    # of a short command.
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def console_script() -> int:
    # As under `python -m`, plugins are found in the working directory.
    sys.path.insert(0, os.getcwd())
    return main()


if __name__ == "__main__":
    sys.exit(main())
