"""A run's saved config with overrides on top, for `resume` and `eval`."""

import argparse
import logging
import os
import sys
from pathlib import Path

from launcher.checkpoint.run_folder import RUN_NAME, read_record
from launcher.cli.compose import join_problems
from launcher.cli.hydra.request import Request
from launcher.errors import ConfigError
from launcher.launch.cluster import find_placement, place
from launcher.launch.refilling import validate_refilling
from launcher.options.values import Values
from launcher.schema import Config

log = logging.getLogger(__name__)


def command_parser(name: str, description: str | None, usage: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m launcher {name}",
        usage=f"%(prog)s {usage}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "run_dir",
        metavar="RUN_DIR",
        type=lambda text: Path(os.path.abspath(Path(text).expanduser())),
    )
    return parser


def find_plugins_of(run_dir: Path) -> None:
    """Modules that were found in the run's first working directory are found from any."""
    folder = (read_record(run_dir / RUN_NAME) or {}).get("working_directory")
    if isinstance(folder, str) and folder not in sys.path:
        sys.path.append(folder)


def override(saved: Values, arguments: list[str]) -> tuple[Values, list[str], list[str]]:
    """The values, the keys that the user gave, and the problems so far."""
    request = Request(arguments, base=saved)
    request.refuse_other_flags()
    values, problems = request.values()
    given = request.given_keys
    if "run_dir" in given:
        problems.append("run_dir: the command's first argument names the folder.")
    problems += [f"{k}: this command has no use for it." for k in given if k.startswith("hydra")]
    return place(values, given, problems), given, problems


def validate_saved(
    values: Values, implied: Values, given: list[str], problems: list[str]
) -> Config:
    """The Config for a run's `values` after the overrides, which set the keys `given`."""
    placement = find_placement()
    try:
        config = validate_refilling(
            values, implied, [*given, *(placement.keys if placement else ())]
        )
    except ConfigError as error:
        raise ConfigError(join_problems(problems, error.problems)) from None
    if problems:
        raise ConfigError(problems)
    return config
