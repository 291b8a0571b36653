"""The values of an objective's frozen model, its reference: found in the cache, or computed first.

No second model is ever in memory. A new run that is its own reference computes them before its
first update. Any other reference is built and dropped again before the run's model is.
"""

import gc
import logging
import math
import time
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher.checkpoint.finding import open_checkpoint
from launcher.data.batches.loader import Batch, Data, ListedStep, RowAddress
from launcher.data.batches.sample_rows import SampleRows
from launcher.data.storage.cache import Cache
from launcher.data.storage.reference_store import ReferenceStore
from launcher.devices.precision import precision_on
from launcher.engine.rank import Rank
from launcher.errors import StoppedError, TrainingError, UserError
from launcher.families.registry import plugin_of
from launcher.progress import showing_progress
from launcher.schema import Config
from launcher.store.manifest import Manifest
from launcher.train.ranks.stopping import StopRequest
from launcher.train.ranks.waiting import on_first_rank, patiently
from launcher.train.start.inputs import fetch_weights
from launcher.train.state.local_model import LocalModel
from launcher.train.step.passes import Passes
from launcher.weights.origin import Origin
from launcher.weights.reference import (
    blaming_the_key,
    named_reference,
    recorded_reference,
    reference_config,
    reference_key,
    require_same_vocabulary,
    weights_digest,
)
from launcher.weights.sharing import broadcast_from_host

SECONDS_BETWEEN_SAVES = 60

log = logging.getLogger(__name__)


class Reference:
    """All ranks make one before they build the model, and call `hand_to` after.

    `start` is the checkpoint that the model will hold. Only rank 0 touches the cache.
    """

    def __init__(
        self,
        config: Config,
        rank: Rank,
        data: Data,
        start: Manifest | None,
        stop: StopRequest | None = None,
    ) -> None:
        self.config, self.rank, self.data, self.stop = config, rank, data, stop
        self.cache = Cache(config.dataset.cache_dir)
        # For checkpoints: which weights the values are of.
        self.record: dict[str, Any] | None = None
        self.width, self.noun = config.finetune.samples_in_row, config.finetune.row_noun
        self.values = np.empty((0, self.width), np.float32)
        self.stores: list[ReferenceStore] = []
        self.is_needed = config.finetune.frozen is not None
        if self.is_needed and (start is not None or named_reference(config)):
            self._complete_apart(start)

    def hand_to(self, passes: Passes) -> None:
        """Gives the scorer its values."""
        if not self.is_needed:
            return
        if self.record is None:
            self._open(self._record_of(passes.state.origin))
            self._compute(passes)
        passes.scorer.frozen = torch.from_numpy(self.values)

    def _complete_apart(self, start: Manifest | None) -> None:
        """For weights that the run's model does not hold."""
        config, rank = self.config, self.rank
        if (recorded := recorded_reference(config, start)) is not None:
            self._open(recorded)
            if not self._missing_steps():
                return
        reference = self._fetched(start, is_known=recorded is not None)
        origin = Origin.of(reference)
        if origin.source.kind == "run":
            # The step that is named below must be the one that is loaded, though that run goes on.
            with blaming_the_key(config):
                origin = origin.at_step(open_checkpoint(Path(origin.source.path), rank).folder)
            checkpoint = reference.checkpoint.model_copy(update={"init_from": origin.source.path})
            reference = reference.model_copy(update={"checkpoint": checkpoint})
        found = self._record_of(origin)
        if recorded is None:
            self._open(found)
        elif found["digest"] != recorded["digest"]:
            key = reference_key(config) if named_reference(config) else origin.source.key
            raise UserError(
                f"{key}: the reference's log-probabilities must be computed again, but "
                f"{origin.source.path or 'this seed'} no longer gives the weights that this run "
                f"was compared with. Restore them, or {self.cache.root}."
            )
        if self._missing_steps():
            with blaming_the_key(config):
                passes = Passes(LocalModel(reference, rank))
            self._compute(passes)
            del passes
            gc.collect()  # its hooks hold the model in cycles

    def _fetched(self, start: Manifest | None, is_known: bool) -> Config:
        config, rank = self.config, self.rank

        def fetch() -> Config:
            reference = reference_config(config, start)
            if rank.local_index == 0:
                with blaming_the_key(config):
                    fetch_weights(Origin.of(reference).huggingface_root())
            if rank.index == 0 and named_reference(config):
                require_same_vocabulary(config, self.data.tokenizer, reference)
            return reference

        try:
            return patiently(config, rank, self.stop, fetch)
        except UserError as error:
            if not is_known:
                raise
            raise UserError(
                f"{error}\nThe reference's weights are needed, because {self.cache.root} lacks "
                "their log-probabilities for this data and precision."
            ) from None

    def _record_of(self, origin: Origin) -> dict[str, Any]:
        model, hashing = origin.model, partial(weights_digest, origin, self.cache)
        # Nothing shows when a user's own layers change, so their values serve one run alone.
        has_own_code = model.spec is not None or plugin_of(model.family) is not None
        record = {
            "digest": on_first_rank(self.config, self.rank, self.stop, hashing),
            "checkpoint": origin.source.path if origin.source.kind == "run" else None,
            "run": uuid.uuid4().hex if has_own_code else None,
            "named": named_reference(self.config),
        }
        return dict(self.rank.broadcast_json(record))

    def _open(self, record: dict[str, Any]) -> None:
        # A source's fingerprint is that of its tokens and labels, as rendered and cut.
        precision = precision_on(self.rank.device, self.config.train.precision)
        key = [record["digest"], record["run"], precision]
        self.record = record
        self.stores = [
            ReferenceStore(self.cache, [*key, source.fingerprint], source.row_count, self.width)
            for source in self.data.sources
        ]
        self.values = np.zeros((sum(store.rows for store in self.stores), self.width), np.float32)
        if self.rank.index == 0:
            self.values = np.concatenate([store.read() for store in self.stores])
        self._send_values()

    def _send_values(self) -> None:
        broadcast_from_host(torch.from_numpy(self.values), 0, dist.group.WORLD, self.rank.device)

    def _missing_steps(self) -> list[ListedStep]:
        """In the batches that the run will take them in, which spares them other rounding."""
        data, is_missing = self.data, np.isnan(self.values[:, 0])
        if not is_missing.any():
            return []

        def lacks_value(row: RowAddress) -> bool:
            rows = data.parts[row.part][row.source]
            assert isinstance(rows, SampleRows)
            return bool(is_missing[rows.row_id(row.index_in_part)])

        groups = self._needed_rows()
        return [step for rows in groups for step in data.in_steps(list(filter(lacks_value, rows)))]

    def _needed_rows(self) -> Iterator[Iterable[RowAddress]]:
        data, trains = self.data, self.data.request.trains
        if trains:
            yield data.trained_rows()
        for part in ("validation", "test") if trains else ("validation",):
            yield from (data.evaluated_rows(part, source) for source in data.parts[part])

    def _compute(self, passes: Passes) -> None:
        if not (steps := self._missing_steps()):
            return
        total, done, saved_at = sum(map(len, steps)), 0, time.monotonic()
        is_first, stop = self.rank.index == 0, self.stop or StopRequest()
        time_limit = self.config.train.time_limit_minutes if self.stop else None
        if is_first:
            log.info(
                "Computing the reference's log-probabilities of %s %ss.", f"{total:,}", self.noun
            )
        with showing_progress("Reference", total, has_bar=is_first) as show:
            for step, batches in zip(steps, self.data.load(steps), strict=True):
                self._score(passes, batches)
                show(done := done + len(step))
                stops = self.rank.gather_json([stop.signal, stop.is_due(time_limit)])
                if done < total and any(is_due for _, is_due in stops):
                    self._save()
                    raise _stopped(
                        f"{done:,} of {total:,} {self.noun}s",
                        [signal for signal, _ in stops if signal],
                    )
                if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved_at = time.monotonic()
        self._save()
        self._send_values()

    def _score(self, passes: Passes, batches: list[Batch]) -> None:
        sums = passes.outputs(batches, passes.scorer.frozen_values)
        own = []
        for batch, of_batch in zip(batches, sums, strict=False):
            rows = zip(batch["document_ids"][:, 0].tolist(), of_batch.tolist(), strict=True)
            own += [(row_id, values) for row_id, values in rows if row_id >= 0]
        for row_id, values in (each for of_rank in self.rank.gather_json(own) for each in of_rank):
            if not all(map(math.isfinite, values)):
                advice = " Try train.precision=bf16." * (self.config.train.precision == "fp16")
                gives = f"gives {self.noun} {row_id} the log-probabilities {values}"
                raise TrainingError(f"the reference {gives}.{advice}")
            self.values[row_id] = values

    def _save(self) -> None:
        ends = list(accumulate(store.rows for store in self.stores))
        parts = zip(self.stores, np.split(self.values, ends[:-1]), strict=True)
        try:
            for store, values in parts if self.rank.index == 0 else ():
                values[:] = store.add(values)
        except OSError as error:
            log.warning(
                "dataset.cache_dir: cannot write in %s: %s. A resume will compute the reference's "
                "log-probabilities again.",
                self.cache.root,
                error.strerror or error,
            )


def _stopped(done: str, signals: list[int]) -> Exception:
    kept = f"The reference's log-probabilities of {done} are kept"
    if not signals:
        return TrainingError(
            f"train.time_limit_minutes has passed before training. {kept}, and the same command "
            "goes on from there."
        )
    log.info("%s.", kept)
    return StoppedError(signals[0])
