"""Convert a Megatron launch script or a LLaMA-Factory config to an experiment file.

It reads scripts of Megatron-LM and MindSpeed-LLM, and never runs them. The YAML
goes to standard output, and an account of every flag to standard error. If part
of the run cannot be carried over, it still prints the YAML, but exits with 2.
The comment at the top of the YAML says what is missing.
"""

import argparse
import re
import sys
from pathlib import Path

from launcher.cli.arguments import command_parser, number_argument
from launcher.errors import UserError
from launcher.migrate.llama_factory import translate as llama_factory
from launcher.migrate.render import render_account, render_yaml
from launcher.migrate.shell.reader import decode, read_start
from launcher.migrate.shell.state import MOST_CHARACTERS, NAME
from launcher.migrate.translate import translate


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "migrate",
        __doc__,
        "[SCRIPT] [ARGUMENT...] [options]",
        example="old.sh > conf/experiment/mine.yaml",
    )
    add = parser.add_argument
    add(
        "script",
        nargs="?",
        metavar="SCRIPT",
        help="a shell script, or LLaMA-Factory's YAML file. Leave it out, or give -, to read a "
        "script or bare flags from standard input",
    )
    add(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="the script's own $1, $2 and so on. Put -- before them if one starts with a dash. "
        "For a YAML file, NAME=VALUE changes an argument, as with llamafactory-cli",
    )
    add(
        "--env",
        action="append",
        default=[],
        type=_variable,
        metavar="NAME=VALUE",
        help="set a variable that the script expects from outside. Your own environment is not "
        "read. It can be repeated",
    )
    add(
        "--command",
        type=int,
        metavar="N",
        help="convert the Nth training command, if the script has several",
    )
    add(
        "--devices",
        type=number_argument(int, "a count", lambda value: 0 < value <= 10**5),
        metavar="N",
        help="how many devices LLaMA-Factory trained on, which multiplies its batch (default: "
        "the file's ray_num_workers, or 1)",
    )
    add("--explain", action="store_true", help="also list the key that each flag went to")
    return parser


def main(arguments: list[str]) -> int:
    parser = make_parser()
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
        raise UserError("--devices is for a YAML file. A script sets its own number of devices")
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
