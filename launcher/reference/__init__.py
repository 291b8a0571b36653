"""The generated files of the manual. `python -m launcher.reference` writes them."""
