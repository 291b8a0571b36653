"""`eval --tasks`: lm-eval on a model that is loaded into transformers, with no export."""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

from launcher.cli.generating.session import placement, reporting_memory
from launcher.cli.generating.sources import ModelSource
from launcher.cli.scoring.flags import MEMORY_ADVICE, TASKS_BATCH_SIZE
from launcher.cli.scoring.output import check_output, write_rows
from launcher.cli.source_models import SourceModels
from launcher.train.tasks.harness import TaskChoice, Tasks, figures_of, template_variables


def score_tasks(models: SourceModels) -> dict[str, Any]:
    options = models.options
    if options.output is not None:
        check_output(options.output)
    names = [name.strip() for name in options.tasks.split(",")]
    tasks = Tasks(
        TaskChoice(
            key="--tasks",
            names=names,
            include_path=options.include_path,
            num_fewshot=options.num_fewshot,
            limit=options.limit,
            uses_chat_template=bool(options.is_chat),
            trusts_remote_code=options.trust_remote_code,
        )
    )
    figures: dict[str, Any] = {}
    rows: list[dict[str, Any]] = []
    for prefix, source in zip(("", "base_"), models.open(), strict=True):
        if source is not None:
            # What lm-eval prints must not come before the line of JSON.
            with reporting_memory(MEMORY_ADVICE), redirect_stdout(sys.stderr):
                results = tasks.run(_for_lm_eval(source, options), is_full=True)
            figures |= {prefix + name: value for name, value in figures_of(results).items()}
            rows += _rows(results, "base" if prefix else "tuned")
    if options.output is None:
        return figures
    write_rows(options.output, rows)
    return figures | {"output": str(options.output)}


def _for_lm_eval(source: ModelSource, options: argparse.Namespace) -> Any:
    from lm_eval.models import huggingface

    model, level = source.load(*placement(options)), huggingface.eval_logger.level
    # It warns of every model that it has not loaded itself.
    huggingface.eval_logger.setLevel(logging.ERROR)
    try:
        return huggingface.HFLM(
            model,
            backend="causal",
            tokenizer=source.tokenizer,
            batch_size=options.batch_size or TASKS_BATCH_SIZE,
            chat_template_args=template_variables(source.rendering.enable_thinking),
        )
    finally:
        huggingface.eval_logger.setLevel(level)


def _rows(results: dict[str, Any], model: str) -> Iterator[dict[str, Any]]:
    for task, samples in results["samples"].items():
        yield from ({"model": model, "task": task, **sample} for sample in samples)
