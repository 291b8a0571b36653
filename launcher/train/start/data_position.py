"""Where a checkpoint's run stands in its data. No torch."""

import logging
import math
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from launcher.checkpoint.migration import StoredConfig
from launcher.data.batches.course import Course
from launcher.data.batches.loader import Data, open_corpus
from launcher.data.storage.cache import NotCachedError
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions
from launcher.options.train import TrainOptions
from launcher.store.manifest import Manifest

log = logging.getLogger(__name__)


def saved_position(manifest: Manifest, data: Data) -> dict[str, Any]:
    """A `Bookmark` as JSON. A checkpoint without one read its data in its config's first order."""
    if (position := manifest.progress.get("data_position")) is not None:
        return dict(position)
    old = _data_of(manifest, data)
    # Its release shuffled sources without weights together, however large they were.
    course = Course(old.order, old.training, old.course.extents, old.request, None, math.inf)
    return asdict(replace(course.bookmark(manifest.step), samples=manifest.progress["samples"]))


def _data_of(manifest: Manifest, data: Data) -> Data:
    """The data as the checkpoint's run had it, or as near to that as can still be opened."""
    saved, today = StoredConfig.of(manifest.config).values, data.request
    at_hand = {"workers": 0, "cache_dir": today.dataset.cache_dir}
    shuffle = "full_shuffle_instruction_dataset"
    request = replace(
        today,
        dataset=DatasetOptions.model_validate(saved["dataset"] | at_hand),
        train=TrainOptions.model_validate(saved["train"]),
        finetune=today.finetune.model_copy(update={shuffle: saved["finetune"][shuffle]}),
    )
    fingerprint = manifest.progress["data_fingerprint"]
    if fingerprint != data.fingerprint:
        with suppress(UserError, NotCachedError):
            earlier = Data(request, *open_corpus(request, build=False))
            if earlier.fingerprint == fingerprint:
                return earlier
        if request.dataset.paths != today.dataset.paths:
            log.warning(
                "dataset.path: the checkpoint is from an earlier release, and its data is no "
                "longer in the cache. So its place in each source is not known, and some rows "
                "may repeat and others be missed."
            )
            request = replace(request, dataset=today.dataset.model_copy(update=at_hand))
    return Data(request, data.tokenizer, data.sources)
