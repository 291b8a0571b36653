"""The commands. Each has `make_parser()`, and `main(arguments)`, which returns the exit status."""

import keyword

COMMANDS = (
    "resume",
    "plan",
    "verify",
    "prepare",
    "preview",
    "eval",
    "generate",
    "export",
    "report",
    "compare",
    "fit",
    "migrate",
    "import",
    "doctor",
)


def module_of(command: str) -> str:
    return f"launcher.cli.{command}{'_' * keyword.iskeyword(command)}"
