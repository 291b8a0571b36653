"""A teacher's log-probabilities for each trained token of the rows that the run will read.

The pass takes the run's own steps, so it needs to know nothing of packing, blends or epochs.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from launcher.data.batches.loader import Batch, Data, ListedStep
from launcher.data.storage.teacher_store import ShardWriter, TeacherStore, rows_of
from launcher.devices.precision import precision_on
from launcher.engine.rank import Rank
from launcher.errors import StoppedError, UserError
from launcher.model.inputs.micro_batch import IGNORED_LABEL, MicroBatch
from launcher.model.loss.distillation import TeacherOutcomes
from launcher.planning.teacher import bytes_per_token, teacher_precision
from launcher.schema import Config
from launcher.train.objectives.distillation import losses_under
from launcher.train.objectives.whole_rows import as_loaded
from launcher.train.ranks.stopping import StopRequest
from launcher.train.ranks.waiting import patiently
from launcher.train.start.frozen_values import FrozenValues
from launcher.train.step.passes import Passes
from launcher.units import bytes_text
from launcher.weights.sharing import broadcast_from_host

BYTES_SENT_AT_ONCE = 1 << 26


class TeacherValues(FrozenValues):
    """One rank of each replica writes. Nodes without shared storage send each other the shards."""

    def __init__(self, config: Config, rank: Rank, data: Data, stop: StopRequest | None) -> None:
        super().__init__(config, rank, data, stop)
        assert config.finetune.distill is not None
        self.options, self.first_sample = config.finetune.distill, data.course.start.samples
        self.keeps_cache = not (
            rank.local_index if config.dataset.no_shared_storage else rank.index
        )
        # The trained tokens of each row that any rank lacks, by its key.
        self.missing: dict[str, int] = {}
        self.writer: ShardWriter | None = None
        self.new_shards: list[str] = []
        self.failure: Exception | None = None

    def open(self, weights: list[Any]) -> None:
        config, options = self.config, self.options
        precision = precision_on(self.rank.device, teacher_precision(config))
        settings = [precision, options.temperature, options.top_k, config.model.vocab_size]
        self.store = store = TeacherStore(self.cache, [*weights, *settings])
        wait_for = partial(patiently, config, self.rank, self.stop)
        wait_for(lambda: store.remove_damaged() if self.keeps_cache else None)
        lacked = self.rank.gather_json(wait_for(self._lacked_here))
        for signal in filter(None, self.rank.gather_json(self.stop and self.stop.signal)):
            raise StoppedError(signal)
        self.missing = {key: count for of_rank in lacked for key, count in of_rank.items()}

    def is_complete(self) -> bool:
        return not self.missing

    def hand_to(self, scorer: Any) -> None:
        scorer.store = self.store

    def compute(self, passes: Passes) -> None:
        vocab_size = min(each.description.vocab_size for each in (self.config, passes.state.config))
        self.rank.together(partial(self._require_room, vocab_size))
        total = len(self.missing)
        # In the step of a row's first use, so that a lost value comes back to its last bit. Once a
        # resume has changed the batch, the earlier steps are not known.
        start = self.first_sample if self.data.course.samples_after(0) else 0
        try:
            with self.passing_over(total) as after_step, closing(self._steps(start)) as steps:
                for batches in steps:
                    rows = self.rank.gather_json(self._missing_in(batches))
                    if keys := {key for of_rank in rows for key in of_rank}:
                        self._score(passes, batches, vocab_size)
                        for key in keys:
                            self.missing.pop(key)
                        after_step(total - len(self.missing))
                    if not self.missing:
                        break
        finally:
            if self.writer is not None:
                self.writer.discard()
        self.rank.together(lambda: self.store.read_index(self.new_shards))

    def save(self) -> None:
        shard = self.rank.together(self._finish_shard)
        shards = self.rank.gather_json(shard and [shard.name, shard.stat().st_size])
        for sender, (name, size) in ((at, each) for at, each in enumerate(shards) if each):
            self.new_shards.append(name)
            if self.config.dataset.no_shared_storage:
                self._send_to_every_node(self.store.folder / name, size, sender)

    def _steps(self, first_sample: int) -> Any:
        """This rank's micro-batches for each step of training and of evaluation."""
        return self.data.load(self._tasks(first_sample))

    def _tasks(self, first_sample: int) -> Iterator[range | ListedStep]:
        data, trains = self.data, self.data.request.trains
        if trains:
            end = data.course.samples_after(data.total_steps)
            start = max(first_sample, data.course.start.stage.first_sample)
            yield from takewhile(lambda step: step.start < end, data.samples_of_steps(start))
        for part in ("validation", "test") if trains else ("validation",):
            for source in data.parts[part]:
                yield from data.in_steps(data.evaluated_rows(part, source))

    def _lacked_here(self) -> dict[str, int]:
        self.store.read_index()
        lacked = {}
        for batches in self._steps(self.first_sample):
            if self.stop and self.stop.signal:
                break
            for key, count in (row for batch in batches for row in rows_of(batch)):
                if count and key not in self.store.places:
                    lacked[key] = count
        return lacked

    def _missing_in(self, batches: list[Batch]) -> list[str]:
        return [row.key for batch in batches for row in rows_of(batch) if row.key in self.missing]

    def _require_room(self, vocab_size: int) -> None:
        needed = sum(self.missing.values()) * bytes_per_token(self.options, vocab_size)
        try:
            self.store.folder.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(self.store.folder).free
        except OSError as error:
            raise self.store.unwritable(error) from None
        if needed > free:
            raise UserError(
                f"dataset.cache_dir: the teacher's log-probabilities take {bytes_text(needed)}, "
                f"and {self.cache.root} has {bytes_text(free)} free. Give another folder, or a "
                "lower finetune.distill.top_k."
            )

    def _require_positions(self, teacher: Config, batches: list[Batch]) -> None:
        """Under finetune.no_cut_token, a row can be longer than dataset.seq_length."""
        longest = 1 + max(int(batch["position_ids"].max()) for batch in batches)
        if longest > (most := teacher.model.max_positions or longest):
            raise UserError(
                f"finetune.distill.teacher: the teacher takes at most {most} tokens, and a row "
                f"has {longest}. Leave finetune.no_cut_token out."
            )

    def _score(self, passes: Passes, batches: list[Batch], vocab_size: int) -> None:
        self.rank.together(partial(self._require_positions, passes.state.config, batches))
        writes = passes.speaks_for_replica and passes.arranger.context_rank == 0

        def keep(ids: Tensor, log_probabilities: Tensor) -> None:
            if writes:
                self._write(partial(self._append, ids.cpu(), log_probabilities.cpu()))

        group, options = parallel_state.get_tensor_model_parallel_group(), self.options
        outcomes = TeacherOutcomes(keep, options.top_k, vocab_size, options.temperature, group)

        def read(chunk: Any, hidden: Tensor, batch: MicroBatch) -> Tensor:
            # In whole rows, so that the values serve any layout.
            hidden, rows = as_loaded(hidden.transpose(0, 1), batch), rows_of(batch.batch)
            is_wanted = torch.tensor([row.key in self.missing for row in rows])
            is_trained = (batch.batch["labels"] != IGNORED_LABEL) & is_wanted[:, None]
            places = is_trained.flatten().nonzero().squeeze(1).to(hidden.device)
            wanted = [row for row in rows if row.key in self.missing]
            if wanted and writes:
                self._write(lambda writer: writer.announce(wanted))
            if passes.arranger.context_rank == 0:
                losses_under(outcomes, chunk, hidden.flatten(0, 1).index_select(0, places))
            return places

        passes.outputs(batches, read)
        self.rank.together(self._raise_any_failure)

    def _append(self, ids: Tensor, log_probabilities: Tensor, writer: ShardWriter) -> None:
        if not log_probabilities.isfinite().all():
            self.failure = self.not_finite("gives log-probabilities that are not finite")
        writer.append(ids.numpy(), log_probabilities.numpy())

    def _write(self, work: Callable[[ShardWriter], None]) -> None:
        """A failure waits, because the other ranks are in the middle of their collectives."""
        try:
            if self.failure is None:
                self.writer = self.writer or ShardWriter(self.store.folder)
                work(self.writer)
        except OSError as error:
            self.failure = self.store.unwritable(error)

    def _raise_any_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    def _finish_shard(self, has_index: bool = False) -> Path | None:
        self._raise_any_failure()
        if self.writer is None:
            return None
        try:
            if not has_index:
                self.writer.write_index()
            shard, self.writer = self.writer.finish(), None
        except OSError as error:
            raise self.store.unwritable(error) from None
        return shard

    def _send_to_every_node(self, shard: Path, size: int, sender: int) -> None:
        receives = self.keeps_cache and not shard.exists()
        for start in range(0, size, BYTES_SENT_AT_ONCE):
            block = np.empty(min(BYTES_SENT_AT_ONCE, size - start), np.int8)
            if self.rank.index == sender:
                block = np.fromfile(shard, np.int8, len(block), offset=start)
            broadcast_from_host(torch.from_numpy(block), sender, dist.group.WORLD, self.rank.device)
            if receives:
                self._write(partial(ShardWriter.write, content=block.tobytes()))
        self.rank.together(partial(self._finish_shard, has_index=True))
