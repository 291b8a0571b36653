"""All that decides a run's first weights, from its config or from a checkpoint of it. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from launcher.checkpoint.stored_config import StoredConfig
from launcher.families import Description, describe
from launcher.files.manifest import Manifest, find_checkpoint
from launcher.options.first_weights import WeightsSource, weights_source
from launcher.options.model import ModelOptions
from launcher.options.run import CheckpointOptions
from launcher.schema import Config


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

    @classmethod
    def of(cls, config: Config, resumed: Manifest | None = None) -> Self:
        """A resumed run keeps the very checkpoint that it started from, as that run may go on."""
        source, checkpoint = config.first_weights, config.checkpoint
        origin = cls(
            source, config.model, config.megatron, config.train.seed, checkpoint.init_weights
        )
        if resumed is None or "model" in checkpoint.allow_changes:
            return origin
        earlier = resumed.config["checkpoint"]["init_from"]
        if earlier is not None and (source.kind != "run" or Path(earlier).is_dir()):
            source = WeightsSource("run", earlier)
        return replace(origin, source=source, expected_digests=resumed.progress["frozen_digests"])

    @classmethod
    def of_checkpoint(cls, manifest: Manifest, model_path: str | None = None) -> Self:
        """Needs neither the run's data nor its optimizer. `model_path` is for a base that moved."""
        saved = StoredConfig.of(manifest.config).values
        model = ModelOptions(**saved["model"] | {"path": model_path or saved["model"]["path"]})
        checkpoint = CheckpointOptions(**saved["checkpoint"])
        return cls(
            weights_source(model, checkpoint),
            model,
            saved["megatron"],
            saved["train"]["seed"],
            checkpoint.init_weights,
            manifest.progress["frozen_digests"],
            None if saved["model"]["path"] else model_path,
        )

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
            origin = self.of_checkpoint(find_checkpoint(Path(origin.source.path), verify=False)[1])
        return origin.model.path

    def huggingface_root(self) -> Self | None:
        """The Hugging Face model that is read, directly or beneath the adapters of other runs."""
        origin, seen = self, set()
        while origin.source.kind == "run" and origin.source not in seen:
            seen.add(origin.source)
            manifest = find_checkpoint(Path(origin.source.path), verify=False)[1]
            if not manifest.config["finetune"]["lora"]:
                return None
            origin = self.of_checkpoint(manifest)
        return origin if origin.source.kind == "huggingface" else None
