"""The commands. Each module has `main(arguments) -> exit status`."""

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
