"""Write one self-contained HTML page with the curves of a run or a sweep."""

import argparse
from pathlib import Path
from typing import Any

from launcher.checkpoint.run_folder import is_run
from launcher.cli.scoring.flags import check_answers_file, count, file_argument, given_flags
from launcher.cli.source_models import DEFAULT_NEW_TOKENS, SourceModels, add_model_flags
from launcher.errors import UserError
from launcher.report import write_report
from launcher.store.manifest import BEST, WEIGHT_SECTIONS

SHOWN_ANSWERS = 5


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m launcher report", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="RUN_OR_SWEEP_DIR")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in that folder"
    )
    group = parser.add_argument_group("a few answers before and after training")
    add = group.add_argument
    add("--answers", type=file_argument, metavar="FILE", help="rows with prompts and answers")
    add("--limit", type=count, default=SHOWN_ANSWERS, metavar="N", help="default: %(default)s rows")
    add("--max-new-tokens", type=count, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    add("--weights", choices=WEIGHT_SECTIONS, default="raw", help="default: raw")
    add_model_flags(group)
    options, overrides = parser.parse_known_args(arguments)
    folder, answers = options.folder.expanduser(), None
    if options.answers is not None:
        answers = _answers(folder, options, overrides)
    elif overrides:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    elif flags := given_flags(parser, options, but=("folder", "output")):
        raise UserError(f"{next(iter(flags.values()))}: it needs --answers")
    print(write_report(folder, options.output, answers))
    return 0


def _answers(run: Path, options: argparse.Namespace, overrides: list[str]) -> dict[str, Any]:
    """Those of the best checkpoint, or else of the newest."""
    check_answers_file(options.answers, overrides)
    if not is_run(run):
        raise UserError(f"--answers: {run} is not a run")
    best = run / "checkpoints" / BEST
    fixed = {"compare": True, "system": None, "ignore_case": False, "batch_size": None}
    source = str(best if best.exists() else run)
    models = SourceModels(argparse.Namespace(**vars(options), **fixed, source=source))
    assert models.manifest is not None

    from launcher.cli.scoring.answers import answered_rows

    return {"step": models.manifest.step, "rows": answered_rows(models, overrides)}
