"""`eval --answers`: exact match against a file's own answers, for a model and its base."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from launcher.cli.generating.answering import Answerer
from launcher.cli.generating.session import placement, reporting_memory
from launcher.cli.scoring.batches import answer_in_batches
from launcher.cli.scoring.flags import MEMORY_ADVICE
from launcher.cli.scoring.matching import FinalText, normalised
from launcher.cli.scoring.output import check_output, write_rows
from launcher.cli.scoring.questions import Question, read_questions
from launcher.cli.source_models import DEFAULT_NEW_TOKENS, SourceModels, reading_options
from launcher.errors import UserError

# The file is taken to be of the same kind as the run's data.
SAVED_READING_KEYS = ("columns", "encoding", "quoted_cells", "use_chat_template")

log = logging.getLogger(__name__)


def score_answers(models: SourceModels, overrides: list[str]) -> dict[str, Any]:
    options = models.options
    output = options.output or _default_output(models)
    check_output(output)
    if output.exists() and output.samefile(options.answers):
        raise UserError("--output: it would replace the file of --answers")
    rows = answered_rows(models, overrides)
    write_rows(output, rows)
    result: dict[str, Any] = {"rows": len(rows)}
    for key in filter(rows[0].__contains__, ("exact_match", "base_exact_match")):
        result[key] = sum(row[key] for row in rows) / len(rows)
    return result | {"output": str(output)}


def answered_rows(models: SourceModels, overrides: list[str]) -> list[dict[str, Any]]:
    """The result of each row. One model is in memory at a time."""
    options = models.options
    saved = models.manifest.config["dataset"] if models.manifest else {}
    kept = {key: saved[key] for key in SAVED_READING_KEYS if key in saved}
    if any(word.startswith("dataset.columns.") for word in overrides):
        kept.pop("columns", None)
    reading = reading_options(overrides, kept)
    sources = zip(("", "base_"), models.open(), strict=True)
    answerers = {prefix: Answerer(source, options.system) for prefix, source in sources if source}
    questions = read_questions(options.answers, answerers[""].template, reading, options.limit)
    # All of them, before the first answer takes any time.
    prompts = {key: [each.encode(q.prompt) for q in questions] for key, each in answerers.items()}
    rows = [{"row": q.row, "prompt": q.prompt.text, "expected": q.expected} for q in questions]
    for prefix, answerer in answerers.items():
        with reporting_memory(MEMORY_ADVICE):
            results = list(_results(answerer, questions, prompts[prefix], options))
        for row, result in zip(rows, results, strict=True):
            row |= {prefix + key: value for key, value in result.items()}
        if cut := sum(result["cut_off"] for result in results):
            log.warning(
                "%s of %s answers%s did not end within --max-new-tokens, and are cut off.",
                *(f"{cut:,}", f"{len(rows):,}", " of the base" * bool(prefix)),
            )
    return rows


def _results(
    answerer: Answerer,
    questions: Sequence[Question],
    prompts: Sequence[list[int]],
    options: argparse.Namespace,
) -> Iterator[dict[str, Any]]:
    answerer.load(*placement(options))
    max_new_tokens = options.max_new_tokens or DEFAULT_NEW_TOKENS
    answers = answer_in_batches(answerer, prompts, max_new_tokens, options.batch_size)
    final = FinalText(answerer, (question.expected for question in questions))
    del answerer.model
    for question, (tokens, has_ended) in zip(questions, answers, strict=True):
        given, expected = (
            normalised(final(text), options.ignore_case)
            for text in (answerer.tokenizer.decode(tokens), question.expected)
        )
        text = final.shown(tokens)
        yield {"answer": text, "exact_match": given == expected, "cut_off": not has_ended}


def _default_output(models: SourceModels) -> Path:
    """A new file, as one of that name may be of another run, or of other flags."""
    options, parts = models.options, [Path(models.options.source).resolve().name]
    if models.manifest is not None:
        parts = [models.folder.resolve().parent.parent.name, f"step_{models.manifest.step}"]
    parts += ["ema"] * (options.weights == "ema")
    stem = "-".join([options.answers.stem, *parts])
    paths = (Path(stem + f"-{number}" * (number > 1) + ".jsonl") for number in count(1))
    return next(path for path in paths if not path.exists())
