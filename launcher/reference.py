"""`python -m launcher.reference [FOLDER]` writes the config reference and the JSON Schema."""

from launcher.cli.config_reference import main

if __name__ == "__main__":
    main()
