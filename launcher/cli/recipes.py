"""The recipes in conf/experiment, as the comment at the top of each describes it. No torch."""

import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from launcher.cli.hydra.config_files import shipped_folder

SUMMARY = re.compile(
    r"(?P<purpose>.+)\. Fits "
    r"(?P<hardware>(?:a laptop with|(?P<count>[\d,]+) (?P<kind>GPU|NPU)s? of)"
    r" (?P<gigabytes>\d+) GB)\. (?P<status>.+)\."
)
DEVICES = {None: "cpu", "GPU": "cuda", "NPU": "npu"}


class RecipeHeader(NamedTuple):
    name: str
    # The file's first line, which the next six are read from.
    summary: str
    purpose: str
    hardware: str
    status: str
    device: str
    device_count: int
    device_gigabytes: int
    commands: list[str]
    notes: list[str]


def read_recipe(path: Path) -> RecipeHeader | None:
    """After Hydra's `@package` come the summary, the commands (indented) and any notes.

    None for a file without such a summary, as one that a user has added to a checkout.
    """
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines()[1:]
    header = [line[2:] for line in takewhile(lambda line: line.startswith("#"), lines)]
    if not header or (parts := SUMMARY.fullmatch(header[0])) is None:
        return None
    return RecipeHeader(
        name=path.stem,
        summary=header[0],
        purpose=parts["purpose"],
        hardware=parts["hardware"],
        status=parts["status"],
        device=DEVICES[parts["kind"]],
        device_count=int((parts["count"] or "1").replace(",", "")),
        device_gigabytes=int(parts["gigabytes"]),
        commands=[line[2:] for line in header[1:] if line.startswith("  ")],
        notes=[line for line in header[1:] if not line.startswith("  ")],
    )


def shipped_recipes() -> list[RecipeHeader]:
    """Those for a laptop first, and then by their number of devices."""
    recipes = filter(None, map(read_recipe, shipped_folder().glob("experiment/*.yaml")))
    return sorted(recipes, key=lambda each: (each.device != "cpu", each.device_count, each.name))
