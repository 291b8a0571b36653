"""The commands. Each module has `main(arguments) -> exit status`."""
