"""A rank's two jobs from start to end: training a run, and evaluating a checkpoint."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from megatron.core import parallel_state

from launcher.checkpoint.best import best_name, keep_former_best, link_best
from launcher.checkpoint.finding import newest_whole_checkpoint, open_checkpoint, set_aside
from launcher.checkpoint.holding import hold
from launcher.checkpoint.provenance import record_start
from launcher.checkpoint.restarts import History
from launcher.data.batches.loader import Data, open_corpus
from launcher.devices.hardware import device_name, processor_has_bf16
from launcher.engine.rank import Rank
from launcher.errors import UserError
from launcher.planning.plan import peak_lr, tokenizer_origin, weights_origin
from launcher.releases import megatron_release
from launcher.schema import Config
from launcher.store.full_disk import reporting_a_full_disk
from launcher.store.manifest import (
    BASE,
    REFERENCE,
    WEIGHT_SECTIONS,
    Manifest,
    checkpoint_folders,
    note_saved_step,
)
from launcher.train.divergence import DivergedError
from launcher.train.loop import Loop
from launcher.train.monitor.outcome import (
    collecting_warnings,
    doubts_about_result,
    summarize,
    write_summary,
)
from launcher.train.monitor.record import Monitor
from launcher.train.ranks.pulse import Pulse
from launcher.train.ranks.stopping import StopRequest
from launcher.train.ranks.waiting import on_first_rank, patiently
from launcher.train.start.capacity import warn_if_too_large
from launcher.train.start.data_position import saved_position
from launcher.train.start.inputs import (
    data_request,
    fetch_weights,
    is_first_weights,
    pretrained_model,
    require_vocabulary,
    weights_fingerprint,
)
from launcher.train.start.length_warnings import doubts_about_length
from launcher.train.start.reference import Reference
from launcher.train.start.same_data import input_digests
from launcher.train.start.starting_point import refuse_other_validation_data, starting_point
from launcher.train.start.stop_tokens import warn_of_untrained_stop_tokens
from launcher.train.state.local_model import LocalModel
from launcher.train.state.saving import load_optimizer_state
from launcher.train.step.evaluation import measure
from launcher.train.step.passes import Passes
from launcher.weights.reference import named_reference

log = logging.getLogger(__name__)


def train(
    config: Config,
    rank: Rank,
    stop: StopRequest,
    on_start: Callable[[int, int, float], None] | None = None,
    command: Sequence[str] = (),
    history: History | None = None,
    pulse: Pulse | None = None,
) -> dict[str, Any]:
    """Rank 0 calls `on_start(steps_done, total_steps, steps_per_epoch)` after the last check,
    before anything in the run's folder changes.
    """
    run_dir, warnings = Path(str(config.run_dir)), list(config.warnings)
    history = history or History()

    def warn(doubts: Iterable[str]) -> None:
        for doubt in doubts if rank.index == 0 else ():
            warnings.append(doubt)
            log.warning("%s", doubt)

    with reporting_a_full_disk(run_dir), collecting_warnings(warnings), ExitStack() as stack:
        require_vocabulary(config)
        warn_if_too_large(config, rank)
        data = stack.enter_context(closing(open_rank_data(config, rank, stop)))
        checkpoint, damaged = newest_whole_checkpoint(checkpoint_folders(run_dir), rank)
        digests = on_first_rank(config, rank, stop, partial(input_digests, data.request))
        start = None if checkpoint is None else checkpoint.manifest
        position = None
        if start is not None:
            position = on_first_rank(config, rank, stop, partial(saved_position, start, data))
        starting = history.for_start_from(start, config)
        progress = starting_point(starting, data, digests, checkpoint, position)
        earlier_spikes = progress.spikes
        warn(doubts_about_length(config, data.total_steps, data.steps_per_epoch))
        _fetch_on_each_node(config, rank, start, stop)
        inspect_first = partial(warn_of_untrained_stop_tokens, config, data)
        reference = Reference(config, rank, data, start, stop)
        model = LocalModel(config, rank, checkpoint, inspect_first=inspect_first)
        loop = Loop(model, data, progress, run_dir)
        stack.callback(loop.saver.close)
        reference.hand_to(loop.passes)
        progress.reference = reference.record
        if checkpoint is not None and starting.checkpoint.load_optimizer:
            load_optimizer_state(checkpoint, loop.state, loop.updater)
        elif checkpoint is not None and rank.index == 0:
            log.warning("checkpoint.load_optimizer is false: optimizer state and EMA start anew.")
        del checkpoint  # its files stay open, and their space in use, for as long as it lives

        holding = partial(_hold_other_runs_weights, config, model, reference)
        on_first_rank(config, rank, stop, holding)

        devices = Counter(rank.gather_json(device_name(rank.device)))

        def begin() -> Monitor:
            if on_start is not None:
                on_start(progress.step, data.total_steps, data.steps_per_epoch)
            run_dir.mkdir(parents=True, exist_ok=True)
            set_aside(damaged)
            note_saved_step(run_dir, progress.step)
            if start is not None:
                if progress.best is None:
                    keep_former_best(run_dir, best_name(start))
                link_best(run_dir, best_name(start) if progress.best else None)
            facts = {"command": list(command), "devices": devices, "data_digests": digests}
            record_start(run_dir, progress.step, facts)
            data.tokenizer.save(run_dir / "tokenizer")
            steps = {"first_step": progress.step, "total_steps": data.total_steps}
            monitor = Monitor(config, run_dir, facts=_facts(loop), **steps)
            return stack.enter_context(closing(monitor))

        try:
            monitor = rank.together(lambda: begin() if rank.index == 0 else None)
            loop.run(stop, monitor, pulse, history.is_unattended)
        except DivergedError as error:
            if progress.skipped_steps and rank.index == 0:
                failure = {"status": "failed", "error": str(error)}
                write_summary(run_dir, summarize(loop, warnings) | failure)
            rank.barrier()
            raise
        stack.close()
        if loop.is_finished:
            warn(doubts_about_result(config, progress, earlier_spikes))
        signal = next(filter(None, rank.gather_json(stop.signal)), None)
        summary: dict[str, Any] = rank.broadcast_json(summarize(loop, warnings, signal))
        if rank.index == 0:
            write_summary(run_dir, summary)
    return summary


def _hold_other_runs_weights(config: Config, model: LocalModel, reference: Reference) -> None:
    """Those that no checkpoint of this run contains, and that it will read again."""
    own, source = Path(str(config.run_dir), "checkpoints"), model.origin.source
    is_own_reference = reference.is_needed and not named_reference(config)
    if source.kind == "run" and (config.finetune.lora is not None or is_own_reference):
        hold(Path(source.path), own / BASE)
    if not is_own_reference and (path := (reference.record or {}).get("checkpoint")):
        hold(Path(path), own / REFERENCE)


def evaluate(config: Config, rank: Rank, path: Path | str, weights: str = "raw") -> dict[str, Any]:
    """`path` is a checkpoint, a run whose last one is taken, or the config's model.path."""
    if config.train.eval_batches == 0:
        raise UserError("train.eval_batches: 0 leaves nothing to evaluate.")
    checkpoint, section = None, WEIGHT_SECTIONS["raw"]
    result: dict[str, Any] = {"step": None, "weights": weights}
    if not is_first_weights(config, path):
        checkpoint = open_checkpoint(Path(path), rank)
        section = checkpoint.manifest.section_of(weights, "--weights", checkpoint.folder)
        result["step"] = checkpoint.manifest.step
    with closing(open_rank_data(config, rank, trains=False)) as data:
        if checkpoint is not None:
            check = partial(refuse_other_validation_data, config, data, checkpoint)
            on_first_rank(config, rank, None, check)
        sources = data.evaluation_steps("validation")
        if rank.index == 0:
            _warn_of_unread_rows(data, config.train.eval_rows is None)
        warn_if_too_large(config, rank, trains=False)
        start = None if checkpoint is None else checkpoint.manifest
        _fetch_on_each_node(config, rank, start)
        reference = Reference(config, rank, data, start)
        passes = Passes(state := LocalModel(config, rank, checkpoint, section))
        reference.hand_to(passes)
        with state.trained_weights():
            losses = measure(passes, sources, "val_loss")
        if not losses:
            raise UserError(
                "dataset.val_path: there is no validation data. Give it, or dataset.split with a "
                "second weight above 0."
            )
    if not config.finetune.scores_rows:
        key = "val_loss" if config.finetune.objective is None else "val_cross_entropy"
        result["perplexity"] = math.exp(min(losses.get(key, math.inf), 700))
    return result | losses


def _warn_of_unread_rows(data: Data, counts_batches: bool) -> None:
    for name, rows in data.parts["validation"].items():
        if 0 < (read := len(data.evaluated_rows("validation", name))) < len(rows):
            batches = math.ceil(len(rows) / data.request.train.global_batch_size)
            limit = f"eval_batches={batches}" if counts_batches else f"eval_rows={len(rows)}"
            log.warning(
                "%s: %s of %s rows are scored. For all, add train.%s.",
                *(name, f"{read:,}", f"{len(rows):,}", limit),
            )


def open_rank_data(
    config: Config, rank: Rank, stop: StopRequest | None = None, trains: bool = True
) -> Data:
    """One rank builds the caches, or one on each node, while the others wait."""
    require_vocabulary(config)
    request = data_request(
        config,
        data_rank=parallel_state.get_data_parallel_rank(),
        data_ranks=config.parallel.data_parallel,
        width_multiple=config.parallel.width_multiple,
        trains=trains,
    )
    wait_for = partial(patiently, config, rank, stop)
    builds = (rank.local_index if config.dataset.no_shared_storage else rank.index) == 0
    built = wait_for(lambda: open_corpus(request) if builds else None)
    corpus = wait_for(lambda: built or open_corpus(request, build=False))
    data = rank.together(lambda: Data(request, *corpus))
    if len(set(rank.gather_json(data.fingerprint))) > 1:
        raise UserError("dataset.path: the nodes do not all see the same data and tokenizer.")
    return data


def _fetch_on_each_node(
    config: Config, rank: Rank, start: Manifest | None, stop: StopRequest | None = None
) -> None:
    """Where no parent has fetched the weights, a node's first rank does while the others wait."""
    if config.parallel.world_size == 1:
        return
    if (model := rank.together(lambda: pretrained_model(config, start))) is None:
        return
    wait_for = partial(patiently, config, rank, stop)
    if config.parallel.nnodes > 1 and not config.dataset.no_shared_storage:
        # The nodes probably share the hub's cache too, so one download will serve them all.
        wait_for(lambda: fetch_weights(model if rank.index == 0 else None))
    wait_for(lambda: fetch_weights(model if rank.local_index == 0 else None))
    if config.parallel.nnodes > 1:
        own = wait_for(lambda: weights_fingerprint(model) if rank.local_index == 0 else None)
        if len(set(filter(None, rank.gather_json(own)))) > 1:
            raise UserError(
                f"model.path: the nodes do not all see the same weights at {model.source.path}. "
                "Give each the same files, or the same revision in its hub cache."
            )


def _facts(loop: Loop) -> dict[str, str]:
    config, state = loop.config, loop.state
    model, parallel = config.model, config.parallel
    size = f"{state.base_parameter_count:,} parameters"
    if config.finetune.lora is not None:
        size += f", {state.parameter_count(state.trained):,} trained"
    splits = {"data": parallel.data_parallel}
    splits |= {key: getattr(parallel, key) for key in ("tensor", "pipeline", "context", "expert")}
    layout = ", ".join(f"{key} {count}" for key, count in splits.items() if count > 1)
    batch = f"{config.train.global_batch_size} {config.finetune.row_noun}s"
    if config.train.batch_schedule is not None:
        batch = f"up to {batch} ({loop.batch_sizes})"
    facts = {
        "model": f"{model.path or model.name}, {size}",
        "weights": weights_origin(config),
        "tokenizer": tokenizer_origin(config),
        "data": loop.data.description,
        "optimizer": f"{config.optimizer.name}, rate {peak_lr(config):g}, {config.schedule.name}"
        + ", offloaded to the host" * (state.host is not None),
        "steps": f"{loop.data.total_steps:,} of {batch}, {config.train.micro_batch_size} at a time",
        "device": f"{parallel.world_size} x {state.rank.device.type}"
        + (f" ({layout})" if layout else "")
        + f", {str(state.dtype).removeprefix('torch.')}"
        + (" with FP8 matmuls, " if config.train.precision == "fp8" else ", ")
        + "megatron-core {}.{}".format(*megatron_release()),
    }
    is_on_cpu = state.rank.device.type == "cpu"
    if is_on_cpu and config.train.precision == "auto" and processor_has_bf16():
        facts["hint"] = "this processor has bf16 instructions: train.precision=bf16 is faster"
    if objective := config.finetune.objective:
        facts["objective"] = objective.summary or config.finetune.name
        if objective.frozen:
            facts["objective"] += f", against {objective.frozen.path or 'the first weights'}"
    if config.checkpoint.branch_from is not None:
        facts["branch"] = f"of {config.checkpoint.branch_from}"
    if config.train.eval_batches == 0:
        facts["evaluation"] = "turned off by train.eval_batches=0"
    elif not loop.evaluations.has_data:
        facts["evaluation"] = "skipped: there is no validation data"
    return facts
