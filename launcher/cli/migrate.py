"""Print a launch script, or a LLaMA-Factory YAML file, as an experiment file.

The script is one of Megatron-LM or MindSpeed-LLM. It is never run.
"""

import argparse
import re
import sys
from pathlib import Path

from launcher.cli.arguments import number_argument
from launcher.errors import UserError
from launcher.migrate.llama_factory import translate as llama_factory
from launcher.migrate.render import render_account, render_yaml
from launcher.migrate.shell.reader import decode, read_start
from launcher.migrate.shell.state import MOST_CHARACTERS, NAME
from launcher.migrate.translate import translate


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m launcher migrate",
        description=__doc__,
        epilog="Exit status 2 with YAML printed: it is not the same run. Its header says why.",
    )
    add = parser.add_argument
    add(
        "script",
        nargs="?",
        metavar="SCRIPT",
        help="or FILE.yaml. none or -: a script or flags on stdin",
    )
    add(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="the script's own $1, $2, ...; for a YAML file, NAME=VALUE",
    )
    add(
        "--env",
        action="append",
        default=[],
        type=_variable,
        metavar="NAME=VALUE",
        help="a variable that the script expects from outside",
    )
    add("--command", type=int, metavar="N", help="which training command, if it has several")
    add(
        "--devices",
        type=number_argument(int, "a count", lambda value: 0 < value <= 10**5),
        metavar="N",
        help="how many devices LLaMA-Factory trained on; default: 1",
    )
    add("--explain", action="store_true", help="also list the key that each flag went to")
    before, after = arguments, []
    if "--" in arguments:
        before, after = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    options = parser.parse_intermixed_args(before)
    if options.script is None and sys.stdin.isatty():
        parser.error("give a script, or pipe its flags in")

    path = None if options.script in (None, "-") else Path(options.script).expanduser()
    name = path.name if path else "stdin"
    given = [*options.arguments, *after]
    if not "".join([name, *given, *(value for _, value in options.env)]).isprintable():
        raise UserError("the script's name, arguments and variables must be printable text")
    text, noun = decode(_read(path), name), "flags"
    if path and path.suffix.lower() in llama_factory.SUFFIXES:
        if options.env or options.command is not None:
            raise UserError("--env and --command are for a script, and this is a YAML file")
        draft, noun = llama_factory.translate(text, path, given, options.devices), "arguments"
    elif options.devices:
        raise UserError("--devices is for a YAML file. A script names its own")
    else:
        draft = translate(
            text,
            name,
            folder=path.parent if path else None,
            arguments=given,
            environment=dict(options.env),
            command_number=options.command,
        )
    # Hydra reads UTF-8, whatever this terminal's encoding is.
    sys.stdout.buffer.write(render_yaml(draft, name).encode())
    sys.stdout.flush()
    print(render_account(draft, options.explain, noun), end="", file=sys.stderr)
    return 2 if draft.with_fate("unsupported") else 0


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(NAME, name):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE")
    return name, value


def _read(path: Path | None) -> bytes:
    if path is None:
        return sys.stdin.buffer.read(MOST_CHARACTERS + 1)
    try:
        return read_start(path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
