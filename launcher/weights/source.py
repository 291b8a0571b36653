"""A run's first weights, one tensor at a time: from a seed, from Hugging Face or from a run."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from launcher.checkpoint.migration import StoredConfig
from launcher.checkpoint.run_folder import read_summary, run_folder_of
from launcher.devices.precision import compute_dtype
from launcher.errors import UserError
from launcher.families.describing import describe
from launcher.families.nf4 import is_quantisable, require_package
from launcher.families.stored import parts_of_rows, with_a_column_for_each_part
from launcher.families.tensors import TensorSpec, adapter_names, is_adapter
from launcher.options.finetune import LoraOptions
from launcher.store.manifest import WEIGHT_SECTIONS, find_checkpoint
from launcher.store.tensors import CheckpointReader
from launcher.weights.huggingface.continued_adapter import ContinuedAdapter
from launcher.weights.huggingface.entries import model_files
from launcher.weights.huggingface.naming import mtp_depth
from launcher.weights.huggingface.reading import PretrainedWeights, open_pretrained
from launcher.weights.nf4 import keeping_small_changes, through_nf4
from launcher.weights.origin import Origin
from launcher.weights.rounding import holds_small_changes
from launcher.weights.seeded import draw


class FirstWeights:
    """Reads what the source has trained, and draws the rest, such as adapters.

    `checkpoint` is the source run's, where the ranks have already found and verified it.
    """

    def __init__(self, origin: Origin, checkpoint: CheckpointReader | None = None) -> None:
        require_package(origin.base_precision)
        self.origin, self._described = origin, origin.description.tensors
        self.digests: dict[str, str] = {}
        self._trained: RunWeights | PretrainedWeights | None = None
        if origin.source.kind == "run":
            reader = checkpoint or CheckpointReader(*find_checkpoint(Path(origin.source.path)))
            if reader.manifest.config["model"].get("mup") != origin.model.model_dump()["mup"]:
                raise UserError(
                    f"model.mup: {reader.folder} was trained with other µP settings, and its "
                    "weights work only with those. Give the same model.mup"
                )
            self._trained = RunWeights(
                reader,
                origin.run_weights,
                "checkpoint.init_weights",
                origin.earlier_model_path,
            )
        elif origin.source.kind == "huggingface":
            self._trained = open_pretrained(origin.model, origin.description)
        lora = origin.continued
        self._continued = None if lora is None else ContinuedAdapter(origin.model, lora)

    @property
    def rounds_without_bias(self) -> bool:
        return self.origin.source.is_pretrained and self.origin.model.rounding == "unbiased"

    @cached_property
    def trained_names(self) -> Collection[str]:
        """Without the layers of multi-token prediction that `model.mtp` leaves out."""
        names = self._trained.names if self._trained else ()
        layers = self.origin.model.num_mtp_layers
        return {name for name in names if (depth := mtp_depth(name)) is None or depth < layers}

    @property
    def new_tokens(self) -> int:
        """How many rows the vocabulary has beyond those that the source trained."""
        size = self.origin.description.vocab_size
        return 0 if self._trained is None else max(size - self._trained.vocab_size, 0)

    def knows(self, name: str) -> bool:
        """False for an adapter, and for a new parameter of a user's layer spec."""
        return name in self._described or name in self.trained_names

    def is_new(self, name: str) -> bool:
        """Whether it is drawn even from trained weights, which need not predict further ahead."""
        is_optional = name not in self._described or mtp_depth(name) is not None
        return is_optional and name not in self.trained_names

    def has_learned_answers(self, tensor: TensorSpec) -> bool:
        """Whether one of the runs that these weights come from trained it on conversations."""
        return isinstance(self._trained, RunWeights) and self._trained.has_learned_answers(tensor)

    def is_in_nf4(self, tensor: TensorSpec) -> bool:
        return self.origin.base_precision == "nf4" and is_quantisable(tensor)

    def read(self, tensor: TensorSpec, is_frozen: bool = False) -> Tensor:
        """The values that the run computes with: under nf4, quantised and back."""
        values = self.read_unquantised(tensor, is_frozen)
        return through_nf4(values) if self.is_in_nf4(tensor) else values

    def read_unquantised(self, tensor: TensorSpec, is_frozen: bool = False) -> Tensor:
        """Of a frozen tensor a checksum is kept, and compared with the one that is expected."""
        if self._continued is not None and self._continued.holds(tensor.name):
            return self._continued.read(tensor)
        if self._trained is not None and not self.is_new(tensor.name):
            values = self._trained.read(tensor.with_vocabulary(self._trained.vocab_size))
            if values.shape != tensor.shape:
                # Then a new token is as likely as an average one, and old predictions hardly move.
                mean = values.mean(0, keepdim=True, dtype=torch.float64).float()
                values = torch.cat([values.float(), mean.repeat_interleave(self.new_tokens, 0)])
        else:
            values = draw(tensor, self.origin.seed)
        if is_frozen:
            digest = xxhash.xxh3_64_hexdigest(values.float().contiguous().numpy().data)
            if self.origin.expected_digests.get(tensor.name, digest) != digest:
                source = self.origin.source
                raise UserError(
                    f"model: {tensor.name} from {source.path or source.key} is no longer what the "
                    f"adapters were trained on. {self._way_back()}"
                )
            self.digests[tensor.name] = digest
        if self.is_in_nf4(tensor) and self.rounds_without_bias:
            return keeping_small_changes(values, tensor.name)
        return values

    def _way_back(self) -> str:
        source = self.origin.source
        if self.origin.model.adapter:
            return "Restore that base model and its model.adapter."
        if source.kind == "huggingface" and (adapter := model_files(self.origin.model)[1]):
            return (
                f"If {adapter} was added after training, move it and its config out of that folder."
            )
        return "Restore that base model."


class RunWeights:
    """A checkpoint's raw or EMA weights. A LoRA run's adapters are merged into their base.

    `key` is what a user changes to choose other weights, and `base_path` is for a base that moved.
    """

    def __init__(
        self,
        reader: CheckpointReader,
        weights: str,
        key: str,
        base_path: str | None = None,
    ) -> None:
        manifest, self._reader = reader.manifest, reader
        self._section = manifest.section_of(weights, key, reader.folder)
        # Buffers have no moving average, so they are among the raw weights alone.
        self.names = set(manifest.names(WEIGHT_SECTIONS["raw"]))
        self.vocab_size: int = manifest.config["model"]["vocab_size"]
        self._adapted: tuple[FirstWeights, LoraOptions] | None = None
        if lora := StoredConfig.of(manifest.config).values["finetune"]["lora"]:
            base = FirstWeights(Origin.of_checkpoint(manifest, base_path))
            self._adapted = base, LoraOptions(**lora)
            # Without the base's tensors that this run left out, it has a checksum of each.
            frozen = set(manifest.progress["frozen_digests"])
            self.names = frozen | {name for name in self.names if not is_adapter(name)}

    def has_learned_answers(self, tensor: TensorSpec) -> bool:
        if self._adapted is None or self._is_saved(tensor):
            return bool(self._reader.manifest.config["finetune"]["is_instruction_dataset"])
        return self._adapted[0].has_learned_answers(tensor)

    def _is_saved(self, tensor: TensorSpec) -> bool:
        return f"{WEIGHT_SECTIONS['raw']}/{tensor.name}" in self._reader

    def read_base(self, tensor: TensorSpec) -> Tensor:
        """What a LoRA run started from."""
        assert self._adapted is not None
        base = self._adapted[0]
        values = base.read(tensor, is_frozen=not self._is_saved(tensor)).float()
        is_as_held = base.rounds_without_bias or tensor.is_buffer or base.is_in_nf4(tensor)
        if is_as_held or not holds_small_changes(values):
            return values
        # The run rounded these changes away, so its adapters have made up for them.
        return values.to(self._computed_dtype).float()

    @cached_property
    def _computed_dtype(self) -> torch.dtype:
        """Only the run's summary tells the device, and so what `auto` came to."""
        precision = self._reader.manifest.config["train"]["precision"]
        summary = read_summary(run_folder_of(self._reader.folder))
        if precision == "auto" and summary.get("device", "cpu") != "cpu":
            return torch.bfloat16
        return compute_dtype(precision, torch.device("cpu"))

    def read(self, tensor: TensorSpec) -> Tensor:
        if self._adapted is None or self._is_saved(tensor):
            # What that run had as a buffer, such as a frozen indexer, need not be one in this.
            was_buffer = f"{self._section}/{tensor.name}" not in self._reader
            return read_saved(self._reader, self._section, replace(tensor, is_buffer=was_buffer))
        values, lora = self.read_base(tensor), self._adapted[1]
        down, up = (f"{self._section}/{name}" for name in adapter_names(tensor.name))
        if down not in self._reader:
            return values
        first, second = self._reader.read(down), self._reader.read(up)
        if lora.separate_parts:
            origin = self._adapted[0].origin
            weight = describe(origin.model, lora, origin.megatron).tensors[tensor.name]
            if weight.lora_parts:
                second = with_a_column_for_each_part(second, parts_of_rows(weight))
        return values + (second @ first) * (lora.alpha / lora.rank)


def read_saved(reader: CheckpointReader, section: str, tensor: TensorSpec) -> Tensor:
    return reader.read(saved_key(reader, section, tensor))


def saved_key(reader: CheckpointReader, section: str, tensor: TensorSpec) -> str:
    """The tensor's key in a checkpoint that has it, in the right shape."""
    key = f"{section}/{tensor.name}"
    if key not in reader:
        # Buffers have no moving average, nor have the parameters that no gradient reaches.
        key = f"{WEIGHT_SECTIONS['raw']}/{tensor.name}"
    if key not in reader:
        raise UserError(f"model: {reader.folder} has no {key}.")
    if (stored := reader.manifest.shapes[key]) != list(tensor.shape):
        raise UserError(
            f"model: {key} is {stored} in {reader.folder}, but {list(tensor.shape)} here."
        )
    return key
