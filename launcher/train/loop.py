"""The one training loop, for every device and layout."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from launcher.checkpoint.branch import branch_step
from launcher.data.batches.loader import Batch, Data
from launcher.errors import TrainingError
from launcher.optim import LossScaler
from launcher.optim.schedules import group_schedules_of, schedule_of
from launcher.options.train import step_at_share
from launcher.planning.flops import flops_per_token
from launcher.train.callbacks.base import TensorKind, Training
from launcher.train.callbacks.calling import CallbackError, Callbacks
from launcher.train.checkpointing import Checkpointing
from launcher.train.divergence import (
    DivergedError,
    NotFiniteError,
    bad_batch,
    not_finite,
    nothing_learned,
    too_many_skips,
)
from launcher.train.evaluating import Evaluations
from launcher.train.monitor.documents import DocumentLog
from launcher.train.monitor.layer_stats import LayerStats
from launcher.train.monitor.phases import PhaseClock
from launcher.train.monitor.profiling import Profiler
from launcher.train.monitor.record import Monitor, as_json, is_recorded
from launcher.train.monitor.spike_log import SpikeLog
from launcher.train.monitor.throughput import peak_teraflops
from launcher.train.ranks.pulse import Pulse
from launcher.train.ranks.roll_call import RollCall
from launcher.train.ranks.stopping import StopRequest
from launcher.train.state.local_model import LocalModel
from launcher.train.state.progress import Progress
from launcher.train.state.saving import Saver
from launcher.train.state.whole_tensors import whole_tensor
from launcher.train.step.passes import Passes
from launcher.train.step.spikes import Spike, SpikeDetector
from launcher.train.step.totals import Totals

# The summary's training loss is the mean of this many steps.
RECENT_STEPS = 10
INITIAL_LOSS_SCALE = 2.0**16


class Loop:
    """One rank's training run: it steps, evaluates, records and saves until the run ends."""

    def __init__(self, state: LocalModel, data: Data, progress: Progress, run_dir: Path) -> None:
        config = state.config
        self.config, self.state, self.data, self.progress = config, state, data, progress
        self.run_dir, self.batch_sizes = run_dir, config.train.batch_sizes
        self.passes = Passes(state)
        self.updater = state.build_updater()
        self.saver = Saver(run_dir, state, self.updater)
        self.clock = PhaseClock(state.rank.device)
        self.profiler = Profiler(config.logging, state.rank, run_dir)
        self.learning_rate = schedule_of(config, data.total_steps, data.steps_per_epoch)
        self.group_schedules = group_schedules_of(config, data.total_steps, data.steps_per_epoch)
        self.spikes = SpikeDetector(progress, config.train.skip_spikes)
        self.scaler = None
        if (loss_scale := config.train.effective_loss_scale) is not None:
            initial_scale = config.train.initial_loss_scale or INITIAL_LOSS_SCALE
            self.scaler = LossScaler(loss_scale, initial_scale)
            if progress.loss_scaler is not None:
                self.scaler.load_state_dict(progress.loss_scaler)
        self.evaluations = Evaluations(state, self.passes, self.updater, data, progress)
        if config.logging.log_throughput:
            self.flops_per_token = flops_per_token(config)
            self.peak_teraflops = peak_teraflops(state.rank.device, config.train.precision)
        self.layer_stats = None
        if config.logging.layer_stats is not None:
            self.layer_stats = LayerStats(self.updater, config.logging.layer_stats)
        training = Training(config, run_dir, data.total_steps, progress.step)
        training.names, training.trained_names = tuple(state.full_shapes), tuple(state.trained)
        self.callbacks = Callbacks(training, state.rank, self._whole_tensor)
        # What turns the gradient in the buffers into that of the step's mean loss.
        self._to_mean_gradient = 1.0
        self.checkpoints = Checkpointing(self.saver, progress, self.callbacks)

    @property
    def is_finished(self) -> bool:
        is_at_end = self.progress.step >= self.data.total_steps
        return is_at_end or self.evaluations.best.has_stopped_gaining

    def run(
        self,
        stop: StopRequest,
        monitor: Monitor | None,
        pulse: Pulse | None = None,
        is_unattended: bool = False,
    ) -> None:
        """Train to the last step, or until asked to stop. Only rank 0 has a `monitor`."""
        rank = self.state.rank
        self.profiler.warn_of_passed_steps(self.progress.step, self.config.checkpoint.branch_from)
        self.callbacks.training.furthest_step = 0 if monitor is None else monitor.furthest_step
        with closing(self.callbacks):
            try:
                self.callbacks.start(self.progress.callbacks, is_unattended)
                roll_call = RollCall(rank, self.config.parallel.timeout_minutes * 60)
                with closing(roll_call), closing(self.profiler):
                    self._run_steps(stop, monitor, roll_call, pulse or Pulse())
            except Exception as error:
                # A checkpoint that is being written is sound, but it takes all ranks to publish it.
                if isinstance(error, DivergedError | CallbackError) or rank.world_size == 1:
                    with suppress(TrainingError):
                        self.saver.publish()
                raise
            self.checkpoints.publish()
            self.checkpoints.prune()
            self.profiler.write()
            self.callbacks.training.is_finished = self.is_finished
            self.callbacks.call("on_end")

    def _run_steps(
        self, stop: StopRequest, monitor: Monitor | None, roll_call: RollCall, pulse: Pulse
    ) -> None:
        options, progress, last_step = self.config.train, self.progress, self.data.total_steps
        stream = self.data.train_steps(progress.samples)
        documents = pause_step = None
        if (share := options.stop_after_share) is not None:
            pause_step = step_at_share(share, last_step, branch_step(self.run_dir) or 0)
        if self.config.dataset.return_document_ids:
            documents = DocumentLog(self.run_dir, self.state.rank, progress.step)
        spike_log = None if monitor is None else SpikeLog(self.run_dir, self.data, progress.step)
        if progress.step == 0 and self.config.first_weights.is_pretrained:
            self.evaluations.before_training()
            if monitor is not None:
                monitor.show_start(progress.evaluations)

        # They ride on the step's one collective, so all ranks act on them at the same step.
        def flags() -> tuple[bool, bool, bool]:
            is_stop_due = stop.is_due(options.time_limit_minutes)
            return is_stop_due, self.saver.is_writing, self.checkpoints.is_due_by_clock()

        is_stopping = False
        while not self.is_finished and not is_stopping:
            step = progress.step + 1
            self.profiler.write()
            self.profiler.before_step(step)
            self.callbacks.begin_step(step)
            started = time.perf_counter()
            is_passed_over = step in (options.skip_steps or ())
            with pulse.step(step, self.batch_sizes.at(step), is_typical=not is_passed_over):
                with self.clock.phase("data"), self.passes.stragglers.timing():
                    batches = next(stream)
                if is_passed_over:
                    raised, line = self._pass_over(step, flags)
                else:
                    raised, line = self._train_and_judge(step, batches, flags, started, spike_log)
            roll_call.note_step()
            if self._changes_what_is_usual(step):
                progress.forget_usual_steps()
            progress.skipped_steps += line.get("skipped", False)
            if documents is not None and "passed_over" not in line:
                documents.record(step, batches)
            self.callbacks.call("on_step", line=line)
            is_asked_to_stop, is_any_rank_writing, is_due_by_clock = raised
            is_planned_stop = step in (options.stop_after_steps, pause_step)
            is_stopping = is_asked_to_stop or is_planned_stop
            self.profiler.after_step(step, is_last=is_stopping or step == last_step)

            is_best = self._evaluate(step, line, is_pause=step == pause_step)
            self._record(line, monitor)

            if step == last_step and progress.skipped_steps == step:
                raise nothing_learned(self.config, progress)
            if self.spikes.has_skipped_too_many:
                raise too_many_skips(progress)
            if not is_any_rank_writing:
                self.checkpoints.publish()
            if line["loss"] is not None:
                self.checkpoints.prune()
            asked = self.callbacks.take_requests()
            is_stopping = is_stopping or "stop" in asked
            is_due = self.is_finished or is_stopping or self.checkpoints.is_due_at(step)
            is_due = is_due or "save" in asked
            if is_due or is_due_by_clock or (is_best and self.config.checkpoint.keep_best):
                if monitor is not None:
                    monitor.flush()
                progress.is_temporary = not is_due
                is_planned_stop = is_planned_stop or "stop" in asked
                progress.is_planned_stop = is_planned_stop and not self.is_finished
                self.save()
        if progress.step >= last_step and progress.steps_without_loss > 1:
            raise not_finite(progress.step, "the loss", math.nan)

    def _evaluate(self, step: int, line: dict[str, Any], is_pause: bool) -> bool:
        """Adds the figures that are due to the line, and says whether they are the best so far."""
        evaluations, is_best = self.evaluations, False
        is_planned = evaluations.is_due_at(step)
        if evaluations.has_data and (is_planned or is_pause):
            line |= evaluations.validate(step)
            self.callbacks.call("on_evaluation", line=line)
            # A pause must not change where the run ends.
            is_best = is_planned and evaluations.judge(step, self.callbacks.training.metrics)
        elif is_planned:
            evaluations.forget()
        if self.is_finished:
            line |= evaluations.test(step)
        return is_best

    def _record(self, line: dict[str, Any], monitor: Monitor | None) -> None:
        extras = dict(self.callbacks.figures(line))
        if self.layer_stats is not None:
            extras |= self.layer_stats.after_update()
            if "spike" in line:
                extras |= self.layer_stats.gradient_norms()
        line |= extras
        if monitor is not None:
            monitor.record(line, stands_out=bool(extras))
        if extras or is_recorded(line, self.config.logging.every, self.data.total_steps):
            self.callbacks.call("on_record", line=as_json(line))

    def _whole_tensor(self, kind: TensorKind, name: str) -> Tensor:
        whole = whole_tensor(self.state, self.updater, kind, name)
        return whole.mul_(self._to_mean_gradient) if kind == "gradient" else whole

    def _train_and_judge(
        self,
        step: int,
        batches: Sequence[Batch],
        flags: Callable[[], Sequence[bool]],
        started: float,
        spike_log: SpikeLog | None,
    ) -> tuple[Sequence[bool], dict[str, Any]]:
        """Trains the step and records its spike. Gives the flags of all ranks, and its line."""
        samples = range(self.progress.samples, self.progress.samples + self.batch_sizes.at(step))
        try:
            totals, line = self.train_step(step, batches, flags)
        except NotFiniteError as error:
            if spike_log is not None:
                spike_log.record(error.spike, samples, warn=False)
            raise bad_batch(error.spike, samples, self.config, self.data) from None
        line |= self.advance(totals, time.perf_counter() - started)
        if (spike := self._find_spike(line, totals.loss)) is not None and spike_log is not None:
            spike_log.record(spike, samples)
        return totals.flags, line

    def _pass_over(
        self, step: int, flags: Callable[[], Sequence[bool]]
    ) -> tuple[Sequence[bool], dict[str, Any]]:
        """The model never sees the batch, which may be one that ends a forward pass."""
        self._count_step()
        self.progress.passed_steps += 1
        line = {"step": step, "loss": None, "lr": self.learning_rate(step - 1), "grad_norm": None}
        by_flag = zip(*self.state.rank.gather_json(list(flags())), strict=True)
        return list(map(any, by_flag)), line | {"skipped": True, "passed_over": True}

    def _find_spike(self, line: dict[str, Any], loss: float) -> Spike | None:
        """Marks the line too."""
        step, norm = line["step"], line["grad_norm"]
        if norm is None:
            # An overflow is the loss scale's business, but one of the loss may be the data's fault.
            return None if math.isfinite(loss) else Spike.not_finite(step, loss, math.nan, True)
        if math.isfinite(norm):
            spike = self.spikes.judge(step, loss, norm)
        else:
            spike = self.spikes.skip_not_finite(step, loss, norm)
            line |= {"loss": loss if math.isfinite(loss) else None, "grad_norm": None}
        if spike is not None:
            line |= {"spike": True, "skipped": True} if spike.skipped else {"spike": True}
        return spike

    def _changes_what_is_usual(self, step: int) -> bool:
        """After this step. A smaller batch is noisier, and other weights give another loss."""
        sizes, weights = self.batch_sizes.at, self.config.dataset.weights_at
        return sizes(step + 1) < sizes(step) or weights(step + 1) != weights(step)

    def train_step(
        self, step: int, batches: Sequence[Batch], flags: Callable[[], Sequence[bool]] = tuple
    ) -> tuple[Totals, dict[str, Any]]:
        """One update. Gives its totals, and the start of its line in metrics.jsonl."""
        loss_scale = 1.0 if self.scaler is None else self.scaler.scale
        with self.clock.phase("passes"):
            totals = self.passes.train(batches, step, loss_scale, flags)
        rate = self.learning_rate(step - 1)
        self.updater.set_batch_size(self.batch_sizes.at(step))
        # The buffers hold the gradient of `loss_scale * loss_sum / divisor`.
        self._to_mean_gradient = totals.divisor / (totals.count or 1) / loss_scale
        self.callbacks.call("on_gradients", line={"step": step, "loss": totals.loss, "lr": rate})
        if self.layer_stats is not None:
            self.layer_stats.before_update(step)
        with self.clock.phase("update"):
            norm = self._update(totals, step, rate)

        line: dict[str, Any] = {"step": step, "loss": totals.loss, "lr": rate, "grad_norm": norm}
        if self.config.train.batch_schedule is not None:
            line["global_batch_size"] = self.batch_sizes.at(step)
        line |= totals.metrics
        line |= {key: value for key, value in totals.figures.items() if math.isfinite(value)}
        # No loss scale has a part in the forward pass, so only fp16's may pass for an overflow.
        is_for_scaler = math.isfinite(totals.loss) or self.config.train.precision == "fp16"
        if self.scaler is not None and is_for_scaler:
            line["loss_scale"] = loss_scale
            overflowed = not math.isfinite(norm)
            if overflowed:
                loss = totals.loss if math.isfinite(totals.loss) else None
                line |= {"loss": loss, "grad_norm": None, "skipped": True}
            try:
                self.scaler.update(overflowed)
            except TrainingError as error:
                # For the summary. No checkpoint follows.
                self.progress.step = step
                self.progress.skipped_steps += 1
                raise DivergedError(f"step {step}: {error}") from error
        elif not math.isfinite(norm) and self.config.train.skip_spikes is None:
            raise NotFiniteError(Spike.not_finite(step, totals.loss, norm, skipped=False))
        return totals, line

    def _update(self, totals: Totals, step: int, rate: float) -> float:
        """Gives the gradient's norm. Nothing changes if that is not finite, or is too high."""
        norm, limit = math.nan, self.spikes.norm_limit
        if math.isfinite(totals.loss):
            group_rates = {group: own(step - 1) for group, own in self.group_schedules.items()}
            norm = self.updater.step(rate, self._to_mean_gradient, limit, group_rates)
        if math.isfinite(norm) and norm <= limit and self.passes.balancing is not None:
            self.passes.balancing.update_bias()
        if not self.state.replicas.gathers_in_forward:
            self.state.replicas.gather_weights()
        return norm

    def advance(self, totals: Totals, seconds: float) -> dict[str, float]:
        """Count a finished step in the progress. Gives its speed and its memory."""
        progress = self.progress
        self._count_step()
        progress.tokens += totals.tokens
        progress.seconds += seconds
        if math.isfinite(totals.loss):
            progress.recent_losses = [*progress.recent_losses, totals.loss][-RECENT_STEPS:]
            progress.steps_without_loss = 0
        else:
            progress.steps_without_loss += 1
        speed = {"tokens": totals.tokens, "tokens_per_s": totals.tokens / seconds}
        if self.config.logging.log_throughput:
            flops_per_second = speed["tokens_per_s"] * self.flops_per_token
            teraflops_per_rank = flops_per_second / self.state.rank.world_size / 1e12
            speed |= {"tflops": teraflops_per_rank, "mfu": teraflops_per_rank / self.peak_teraflops}
        return speed | self.clock.latest_seconds() | {"peak_memory_bytes": totals.peak_memory_bytes}

    def _count_step(self) -> None:
        self.progress.step += 1
        self.progress.samples += self.batch_sizes.at(self.progress.step)

    def save(self) -> None:
        self.progress.frozen_digests = self.state.frozen_digests
        self.progress.data_position = asdict(self.data.course.bookmark(self.progress.step))
        self.progress.updates = self.updater.update_count
        self.progress.loss_scaler = None if self.scaler is None else self.scaler.state_dict()
        self.checkpoints.save(self.data.total_steps)
