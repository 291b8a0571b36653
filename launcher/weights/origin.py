"""All that decides a run's first weights, from its config or from a checkpoint of it. No torch."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from launcher.checkpoint.migration import StoredConfig
from launcher.errors import UserError
from launcher.families.describing import describe
from launcher.families.description import Description
from launcher.options.checkpoint import CheckpointOptions
from launcher.options.finetune import LoraOptions
from launcher.options.first_weights import WeightsSource, weights_source
from launcher.options.model import ModelOptions
from launcher.schema import Config
from launcher.store.manifest import (
    MANIFEST_NAME,
    Manifest,
    checkpoint_folders,
    find_checkpoint,
    holds_run_weights,
    resumed_manifest,
)


@dataclass(frozen=True)
class Origin:
    """The source of first weights, with the shape and seed that are needed to read or draw them."""

    source: WeightsSource
    model: ModelOptions
    megatron: Mapping[str, Any]
    seed: int
    # "raw" or "ema", when the source is a run.
    run_weights: str
    # A checkpoint holds only checksums of the weights that it does not train.
    expected_digests: Mapping[str, str] = field(default_factory=dict)
    # Where the `model.path` of an earlier run is now, for a run that has none of its own.
    earlier_model_path: str | None = None
    # The source as the run's manifests name it, when the run reads its own hold on that.
    first_place: str | None = None
    # Of a run that has yet to read its `finetune.lora.adapter`.
    continued: LoraOptions | None = None
    # As `finetune.lora.base_precision`.
    base_precision: str | None = None

    @classmethod
    def of(cls, config: Config, resumed: Manifest | None = None) -> Self:
        """A resumed run keeps the very checkpoint that it started from, as that run may go on."""
        source, checkpoint = config.first_weights, config.checkpoint
        origin = cls(
            source, config.model, config.megatron, config.train.seed, checkpoint.init_weights
        )
        if (lora := config.finetune.lora) is not None:
            continued = lora if resumed is None and lora.adapter else None
            origin = replace(origin, continued=continued, base_precision=lora.base_precision)
        if resumed is not None and (base := resumed.base) is not None:
            first_place = resumed.config["checkpoint"]["init_from"]
            if not base.is_dir() and (moved := same_step_in(checkpoint.init_from, base)):
                base = first_place = moved
            source = WeightsSource("run", str(base))
            origin = replace(origin, source=source, first_place=str(first_place))
        if resumed is not None and (
            source.kind == "run" or "model" not in checkpoint.allow_changes
        ):
            origin = replace(origin, expected_digests=resumed.progress["frozen_digests"])
        return origin._with_moved_model()

    @classmethod
    def of_checkpoint(cls, manifest: Manifest, base_path: str | None = None) -> Self:
        """Needs neither the run's data nor its optimizer. `base_path` is for a base that moved."""
        saved = StoredConfig.of(manifest.config).values
        base, model_path = manifest.base, base_path
        if base is not None and base_path is not None and holds_run_weights(Path(base_path)):
            base, model_path = same_step_in(base_path, base) or Path(base_path), None
        model = ModelOptions(**saved["model"] | {"path": model_path or saved["model"]["path"]})
        checkpoint = CheckpointOptions(**saved["checkpoint"] | {"init_from": base})
        origin = cls(
            weights_source(model, checkpoint),
            model,
            saved["megatron"],
            saved["train"]["seed"],
            checkpoint.init_weights,
            manifest.progress["frozen_digests"],
            None if saved["model"]["path"] else model_path,
            base_precision=(saved["finetune"]["lora"] or {}).get("base_precision"),
        )
        return origin._with_moved_model()

    def _with_moved_model(self) -> Self:
        """Beside `checkpoint.init_from`, `model.path` stands in for an earlier one that is gone."""
        if self.source.kind == "run" and self.model.path is not None:
            with suppress(UserError):
                path = root.source.path if (root := self.huggingface_root()) else ""
                if os.path.isabs(path) and not os.path.exists(path):
                    return replace(self, earlier_model_path=self.model.path)
        return self

    @property
    def description(self) -> Description:
        return describe(self.model, None, self.megatron)

    def first_model_path(self) -> str | None:
        """This run's `model.path`, or that of the nearest run whose weights it goes on from."""
        origin, seen = self, set()
        while origin.model.path is None and origin.source.kind == "run":
            if origin.source in seen:
                break
            seen.add(origin.source)
            origin = self.of_checkpoint(earlier_manifest(Path(origin.source.path)))
        return origin.model.path

    def at_step(self, checkpoint: Path) -> Self:
        """From that very checkpoint of its run, because the run may go on."""
        return replace(self, source=self.source._replace(path=str(checkpoint.absolute())))

    def huggingface_root(self) -> Self | None:
        """The Hugging Face model that is read, directly or beneath the adapters of other runs."""
        origin, seen = self, set()
        while origin.source.kind == "run" and origin.source not in seen:
            seen.add(origin.source)
            manifest = find_checkpoint(Path(origin.source.path), verify=False)[1]
            if not manifest.config["finetune"]["lora"]:
                return None
            origin = self.of_checkpoint(manifest, origin.earlier_model_path)
        return origin if origin.source.kind == "huggingface" else None


def same_step_in(path: str | None, checkpoint: Path) -> Path | None:
    """Where `checkpoint` is now, if `path` is its new place or that of its run."""
    places = () if path is None else (Path(path), Path(path, "checkpoints", checkpoint.name))
    return next((place for place in places if (place / MANIFEST_NAME).exists()), None)


def earlier_manifest(checkpoint: Path) -> Manifest:
    """For an earlier run's settings. If it has pruned that step, its newest has the same."""
    if not checkpoint.exists() and checkpoint_folders(run_dir := checkpoint.parent.parent):
        return resumed_manifest(run_dir)
    return find_checkpoint(checkpoint, verify=False)[1]
