"""Write one self-contained HTML page with the curves of a run or a sweep."""

import argparse
from pathlib import Path

from launcher.report import write_report


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m launcher report", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="RUN_OR_SWEEP_DIR")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in that folder"
    )
    options = parser.parse_args(arguments)
    print(write_report(options.folder.expanduser(), options.output))
    return 0
