"""Write the generated pages of the manual, and the config's JSON Schema."""

import argparse
import json
from pathlib import Path

from launcher.reference.commands import commands_page
from launcher.reference.config import config_page
from launcher.reference.flags import flags_page
from launcher.reference.recipes import recipes_page
from launcher.reference.schema import json_schema


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m launcher.reference", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("docs"), help="default: docs")
    folder = parser.parse_args().folder
    (folder / "reference").mkdir(parents=True, exist_ok=True)
    for name, text in (
        ("reference/commands.md", commands_page()),
        ("reference/config.md", config_page()),
        ("reference/flags.md", flags_page()),
        ("reference/recipes.md", recipes_page()),
        ("config.schema.json", json.dumps(json_schema(), indent=1) + "\n"),
    ):
        (folder / name).write_text(text, encoding="utf-8")
        print(folder / name)


if __name__ == "__main__":
    main()
