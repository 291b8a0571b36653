"""What came of a run: whether it can have worked, and its summary.json."""

import json
import logging
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.checkpoint.restarts import recorded_restarts
from launcher.checkpoint.run_folder import SUMMARY_NAME
from launcher.files.atomic import write_atomically
from launcher.planning.flops import flops_per_token
from launcher.planning.plan import tokenizer_origin, weights_origin
from launcher.schema import Config
from launcher.train.loop import Loop
from launcher.train.state.progress import Progress

SUMMARY_VERSION = 1
# A dynamic loss scale skips a few steps as it finds its level, and then about one in a thousand.
USUAL_SKIPPED_SHARE = 0.1
# Random weights start a little above the loss of an even guess.
MARGIN_OVER_GUESSING = 1.0


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collecting_warnings(messages: list[str]) -> Iterator[None]:
    """Appends each warning that the launcher logs to `messages`."""
    logger, collector = logging.getLogger("launcher"), _Collector(messages)
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)


def doubts_about_result(config: Config, progress: Progress, earlier_spikes: int) -> Iterator[str]:
    """Why a run that reached its last step may not have worked."""
    # Their own warnings went to an earlier start, which a restart may have ended unseen.
    if earlier_spikes:
        yield f"{earlier_spikes} step(s) spiked before the last resume. See spikes.jsonl."
    overflows = progress.skipped_steps - progress.skipped_spikes - progress.passed_steps
    if progress.skipped_spikes > USUAL_SKIPPED_SHARE * progress.step:
        yield (
            f"{progress.skipped_spikes} of {progress.step} updates were skipped as spikes, so the "
            "model never learned their data. train.skip_spikes may be too low."
        )
    if overflows > USUAL_SKIPPED_SHARE * progress.step:
        yield (
            f"{overflows} of {progress.step} steps overflowed and were skipped. "
            "metrics.jsonl has the loss scale of each step."
        )
    before, after = (progress.evaluations.get(key) for key in ("initial_val_loss", "val_loss"))
    if before is not None and after is not None and after >= before:
        yield (
            f"The validation loss did not fall: it was {before:.4f} before training, and is "
            f"{after:.4f}. If it fell at first, shorten the run. Otherwise try another "
            "optimizer.lr."
        )
    elif config.train.loss is None and not config.finetune.objective and progress.recent_losses:
        loss = progress.recent_losses[-1] if after is None else after
        guessing = math.log(config.description.vocab_size)
        if loss > guessing + MARGIN_OVER_GUESSING:
            yield (
                f"The loss ended at {loss:.4f}, and guessing tokens at random gives "
                f"{guessing:.4f}. Most often optimizer.lr is too high."
            )


def summarize(loop: Loop, warnings: list[str], signal: int | None = None) -> dict[str, Any]:
    """`signal` is one that asked any rank to stop."""
    progress, total_steps = loop.progress, loop.data.total_steps
    is_finished, best = loop.is_finished, progress.best or {}
    of_kept_best = best.get("figures", {}) if loop.config.checkpoint.keep_best else {}
    held_out = dict.fromkeys(("val_loss", "val_loss_ema", "test_loss", "initial_val_loss"))
    return {
        "format_version": SUMMARY_VERSION,
        "status": "finished" if is_finished else "stopped",
        "signal": None if is_finished else signal,
        "step": progress.step,
        "total_steps": total_steps,
        "stopped_early": is_finished and progress.step < total_steps,
        **{f"best_{key}": best.get(key) for key in ("step", "metric", "value")},
        **{f"best_{key}": value for key, value in ({"val_loss": None} | of_kept_best).items()},
        "skipped_steps": progress.skipped_steps,
        "restarts": len(recorded_restarts(loop.run_dir)),
        "spikes": progress.spikes,
        "skipped_spikes": progress.skipped_spikes,
        "loss": statistics.fmean(progress.recent_losses) if progress.recent_losses else None,
        **held_out | progress.evaluations,
        "tokens_per_s": progress.tokens / progress.seconds if progress.seconds else 0.0,
        "seconds": progress.seconds,
        "parameters": loop.state.base_parameter_count,
        "trained_parameters": loop.state.parameter_count(loop.state.trained),
        "trained_tokens": progress.tokens,
        "flops": float(progress.tokens * flops_per_token(loop.config)),
        "device": loop.state.rank.device.type,
        "weights": weights_origin(loop.config),
        "tokenizer": tokenizer_origin(loop.config),
        "sources": loop.data.course.usage(progress.step),
        "data_fingerprint": progress.data_fingerprint,
        "data_digests": progress.data_digests,
        "warnings": list(dict.fromkeys(warnings)),
    }


def write_summary(run_dir: Path, summary: dict[str, Any]) -> None:
    """Writes the report too, which reads it."""
    from launcher.report import write_report

    write_atomically(run_dir / SUMMARY_NAME, json.dumps(summary, indent=2) + "\n")
    write_report(run_dir)
