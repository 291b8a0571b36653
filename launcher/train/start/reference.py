"""An objective's frozen model, a reference or a teacher, whose values are found or computed first.

No second model is ever in memory. A new run that is its own reference computes them before its
first update. Any other reference is built and dropped again before the run's model is.
"""

import gc
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from launcher.checkpoint.finding import open_checkpoint
from launcher.data.batches.loader import Data
from launcher.data.storage.cache import Cache
from launcher.engine.rank import Rank
from launcher.errors import UserError
from launcher.families.registry import plugin_of
from launcher.schema import Config
from launcher.store.manifest import Manifest
from launcher.train.ranks.stopping import StopRequest
from launcher.train.ranks.waiting import on_first_rank, patiently
from launcher.train.start.frozen_values import FrozenValues
from launcher.train.start.inputs import fetch_weights
from launcher.train.start.row_values import RowValues
from launcher.train.start.teacher_values import TeacherValues
from launcher.train.state.local_model import LocalModel
from launcher.train.step.passes import Passes
from launcher.weights.origin import Origin
from launcher.weights.reference import (
    blaming_the_key,
    named_reference,
    recorded_reference,
    reference_config,
    reference_key,
    reference_noun,
    require_same_vocabulary,
    weights_digest,
)


class Reference:
    """All ranks make one before they build the model, and call `hand_to` after.

    `start` is the checkpoint that the model will hold.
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
        kind = RowValues if config.finetune.teacher is None else TeacherValues
        self.values: FrozenValues = kind(config, rank, data, stop)
        self.is_needed = config.finetune.frozen is not None
        if self.is_needed and (start is not None or named_reference(config)):
            self._complete_apart(start)

    def hand_to(self, passes: Passes) -> None:
        """Gives the scorer its values."""
        if not self.is_needed:
            return
        if self.record is None:
            self._open(self._record_of(passes.state.origin))
            if not self.values.is_complete():
                self.values.compute(passes)
        self.values.hand_to(passes.scorer)

    def _complete_apart(self, start: Manifest | None) -> None:
        """For weights that the run's model does not hold."""
        config, rank = self.config, self.rank
        if (recorded := recorded_reference(config, start)) is not None:
            self._open(recorded)
            if self.values.is_complete():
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
                f"{key}: the {reference_noun(config)}'s log-probabilities must be computed again, "
                f"but {origin.source.path or 'this seed'} no longer gives the weights that this "
                f"run was compared with. Restore them, or {self.cache.root}."
            )
        if not self.values.is_complete():
            is_frozen = config.finetune.teacher is not None
            with blaming_the_key(config):
                passes = Passes(LocalModel(reference, rank, is_frozen=is_frozen))
            self.values.compute(passes)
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
                f"{error}\nThe {reference_noun(config)}'s weights are needed, because "
                f"{self.cache.root} lacks their log-probabilities for this data and precision."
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
        self.record = record
        self.values.open([record["digest"], record["run"]])
