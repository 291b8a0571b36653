"""A reference's log-probability of each sample. Only rank 0 touches the cache."""

import logging
import math
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher.data.batches.loader import Batch, ListedStep, RowAddress
from launcher.data.batches.sample_rows import SampleRows
from launcher.data.storage.reference_store import ReferenceStore
from launcher.devices.precision import precision_on
from launcher.train.start.frozen_values import FrozenValues
from launcher.train.step.passes import Passes
from launcher.weights.sharing import broadcast_from_host

log = logging.getLogger(__name__)


class RowValues(FrozenValues):
    def open(self, weights: list[Any]) -> None:
        # A source's fingerprint is that of its tokens and labels, as rendered and cut.
        key = [*weights, precision_on(self.rank.device, self.config.train.precision)]
        width = self.config.finetune.samples_in_row
        self.stores = [
            ReferenceStore(self.cache, [*key, source.fingerprint], source.row_count, width)
            for source in self.data.sources
        ]
        self.values = np.zeros((sum(store.rows for store in self.stores), width), np.float32)
        if self.rank.index == 0:
            self.values = np.concatenate([store.read() for store in self.stores])
        self._send_values()

    def is_complete(self) -> bool:
        return not self._missing_steps()

    def hand_to(self, scorer: Any) -> None:
        scorer.frozen = torch.from_numpy(self.values)

    def compute(self, passes: Passes) -> None:
        steps, done = self._missing_steps(), 0
        with self.passing_over(sum(map(len, steps))) as after_step:
            for step, batches in zip(steps, self.data.load(steps), strict=True):
                self._score(passes, batches)
                after_step(done := done + len(step))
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

    def _score(self, passes: Passes, batches: list[Batch]) -> None:
        sums = passes.outputs(batches, passes.scorer.frozen_values)
        own = []
        for batch, of_batch in zip(batches, sums, strict=False):
            rows = zip(batch["document_ids"][:, 0].tolist(), of_batch.tolist(), strict=True)
            own += [(row_id, values) for row_id, values in rows if row_id >= 0]
        for row_id, values in (each for of_rank in self.rank.gather_json(own) for each in of_rank):
            if not all(map(math.isfinite, values)):
                row = f"{self.config.finetune.row_noun} {row_id}"
                raise self.not_finite(f"gives {row} the log-probabilities {values}")
            self.values[row_id] = values

    def save(self) -> None:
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
