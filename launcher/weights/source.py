"""Where a run's first weights come from: a seed, Hugging Face, or another run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from launcher.checkpoint.tensors import CheckpointReader
from launcher.errors import UserError
from launcher.files.manifest import WEIGHT_SECTIONS, Manifest, find_checkpoint
from launcher.schema import Config
from launcher.shapes import parameter_shapes
from launcher.weights.seeded import INIT_FIELDS, initial_weight

# A whole tensor, by global name and full shape.
WeightSource = Callable[[str, Sequence[int]], Tensor]


def weights_section(folder: Path, manifest: Manifest, weights: str, key: str) -> str:
    if not manifest.names(WEIGHT_SECTIONS[weights]):
        raise UserError(
            f"{key}: {folder} has no EMA weights. It was trained with "
            f"optimizer={manifest.config['optimizer']['name']}; fused_ema_adamw keeps them."
        )
    return WEIGHT_SECTIONS[weights]


def check_shape(reader: CheckpointReader, key: str, shape: Sequence[int]) -> None:
    if key not in reader:
        raise UserError(f"model: {reader.folder} has no {key}.")
    if (stored := reader.manifest.shapes[key]) != list(shape):
        raise UserError(f"model: {key} is {stored} in {reader.folder}, but {list(shape)} here.")


class BaseWeights:
    """Calling it gives a tensor that the run starts from.

    A LoRA checkpoint holds only `digests` of its frozen weights, which are then the `expected`.
    `source` is the checkpoint of `init_from`, where the ranks have already found and verified it.
    """

    def __init__(
        self,
        config: Config,
        expected: Mapping[str, str] | None = None,
        source: CheckpointReader | None = None,
    ) -> None:
        self.digests: dict[str, str] = {}
        self._takes_digests, self._expected = config.finetune.lora is not None, expected or {}
        self._origin = config.checkpoint.init_from or config.model.path or "train.seed"
        self._new = partial(initial_weight, config)
        self._built_in = set(parameter_shapes(config.model, None))
        self._stored: set[str] = set()
        self._read: WeightSource = self._new
        if source is None and config.checkpoint.init_from is not None:
            source = CheckpointReader(*find_checkpoint(Path(config.checkpoint.init_from)))
        if source is not None:
            self._open_run(source, config.checkpoint.init_weights)
        elif config.model.path is not None:
            from launcher.weights.huggingface import open_weights

            self._read, self._stored = open_weights(config.model), self._built_in

    def __call__(self, name: str, shape: Sequence[int]) -> Tensor:
        values = (self._read if name in self._stored else self._new)(name, shape)
        if name in self._expected or (self._takes_digests and ".lora_" not in name):
            digest = xxhash.xxh3_64_hexdigest(values.float().contiguous().numpy().data)
            if self._expected.get(name, digest) != digest:
                raise UserError(
                    f"model: {name} from {self._origin} is no longer what the adapters were "
                    "trained on. Restore that base model."
                )
            self.digests[name] = digest
        return values

    def knows(self, name: str) -> bool:
        """False for a new parameter of a user's layer spec."""
        return name in self._stored or name in self._built_in

    def _open_run(self, reader: CheckpointReader, weights: str) -> None:
        manifest = reader.manifest
        section = weights_section(reader.folder, manifest, weights, "checkpoint.init_weights")

        def read(name: str, shape: Sequence[int]) -> Tensor:
            check_shape(reader, f"{section}/{name}", shape)
            return reader.read(f"{section}/{name}")

        self._read, self._stored = read, self._built_in | set(manifest.names(section))
        if lora := manifest.config["finetune"]["lora"]:
            # That run stored only its adapters. This one starts from them, merged into their base.
            base = BaseWeights(source_config(manifest.config), manifest.progress["frozen_digests"])
            self._stored = {name for name in self._stored if ".lora_" not in name}

            def read_merged(name: str, shape: Sequence[int]) -> Tensor:
                layer = f"{section}/{name.removesuffix('.weight')}"
                if f"{layer}.lora_a" not in reader:
                    return base(name, shape)
                change = reader.read(f"{layer}.lora_b") @ reader.read(f"{layer}.lora_a")
                return base(name, shape) + change * (lora["alpha"] / lora["rank"])

            self._read = read_merged


def source_config(saved: dict[str, Any]) -> Config:
    """What decides a saved run's first weights, without the plugins that the rest may need."""
    checkpoint = {key: saved["checkpoint"][key] for key in ("init_from", "init_weights")}
    return Config.model_validate(
        {
            "model": saved["model"],
            "dataset": {"seq_length": saved["dataset"]["seq_length"]},
            "train": {"seed": saved["train"]["seed"]},
            "checkpoint": checkpoint,
            "megatron": {
                key: saved["megatron"][key] for key in INIT_FIELDS & set(saved["megatron"])
            },
        }
    )
