"""Write an HTML page with the curves of a run or a sweep. It needs no other file."""

import argparse
from pathlib import Path
from typing import Any

from launcher.checkpoint.run_folder import is_run
from launcher.cli.arguments import add_weights_flag, command_parser, count_argument
from launcher.cli.scoring.flags import check_answers_file, file_argument, given_flags
from launcher.cli.source_models import NEW_TOKENS_HELP, SourceModels, add_model_flags
from launcher.errors import UserError
from launcher.report import write_report
from launcher.store.manifest import BEST

SHOWN_ANSWERS = 5


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "report",
        __doc__,
        "RUN_OR_SWEEP_DIR [-o FILE] [--answers FILE] [options]",
        example="runs/first",
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN_OR_SWEEP_DIR", help="the folder of a run or of a sweep")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the page to write (default: report.html in that folder)",
    )
    group = parser.add_argument_group("a few answers before and after training")
    add = group.add_argument
    add(
        "--answers",
        type=file_argument,
        metavar="FILE",
        help="conversations whose prompts are answered by the base model and by the run's best "
        "checkpoint, or else its newest. The flags below need this one",
    )
    add(
        "--limit",
        type=count_argument,
        default=SHOWN_ANSWERS,
        metavar="N",
        help="how many prompts to answer (default: %(default)s)",
    )
    add("--max-new-tokens", type=count_argument, metavar="N", help=NEW_TOKENS_HELP)
    add_weights_flag(group)
    add_model_flags(group)
    return parser


def main(arguments: list[str]) -> int:
    parser = make_parser()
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

    about = {"step": models.manifest.step, "continues_adapter": bool(models.continued_adapter)}
    return about | {"rows": answered_rows(models, overrides)}
