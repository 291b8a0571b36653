"""The tensors in a model's safetensors files, known from the headers. Only reading needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from launcher.errors import UserError
from launcher.files.hub import model_folder, read_json
from launcher.files.megatron_folder import TRAIN_ON, refuse_megatron_checkpoint
from launcher.files.peft import ADAPTER_CONFIG, ADAPTER_FILE, adapter_file
from launcher.options.model import ModelOptions

if TYPE_CHECKING:
    from torch import Tensor

KEY = "model.path"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# An exported adapter's subfolder for its base, where no Hugging Face model is that base.
ADAPTER_BASE = "adapter_base"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class StoredTensor(Protocol):
    """A tensor that can be read from the files."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    def read(self, expert: int | None = None) -> Tensor:
        """All of it, or one expert's part of a tensor that stacks them."""


@dataclass(frozen=True)
class SafetensorsEntry:
    """A tensor just as a file holds it."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, expert: int | None = None) -> Tensor:
        # Opened each time: a file that stays mapped would count in full as this rank's memory.
        with safe_open(self.file, framework="pt") as file:
            return file.get_tensor(self.key) if expert is None else file.get_slice(self.key)[expert]


def _weights_folder(path_or_id: str) -> Path:
    """With the files that say which others there are."""
    either = [SINGLE_FILE, INDEX_FILE]

    def has_weights(cached: Path) -> bool:
        return any((cached / name).exists() for name in either)

    return model_folder(path_or_id, KEY, [*either, ADAPTER_CONFIG], has_weights)


def has_adapter(path_or_id: str) -> bool:
    """Whether a PEFT adapter lies beside the model's weights."""
    return (_weights_folder(path_or_id) / ADAPTER_CONFIG).exists()


def model_files(model: ModelOptions) -> tuple[list[Path], Path | None]:
    """The weights of `model.path`, and those of the PEFT adapter to apply to them, if any."""
    path = str(model.path)
    if not (model.apply_adapter and has_adapter(path)):
        given = adapter_file(model.adapter, "model.adapter") if model.adapter else None
        return weight_files(path), given
    if model.adapter:
        raise UserError(
            f"model.adapter: {path} has an adapter beside its weights already. To leave that one "
            "out, add model.apply_adapter=false"
        )
    folder = model_folder(path, KEY, [ADAPTER_FILE])
    if not (folder / ADAPTER_FILE).exists():
        raise UserError(
            f"{KEY}: {path} has an {ADAPTER_CONFIG}, but no {ADAPTER_FILE}. Pickled weights are "
            "never read. For the weights without the adapter, add model.apply_adapter=false"
        )
    # As in transformers: on the hub, the weights beside an adapter may have it merged in.
    named = read_json(folder / ADAPTER_CONFIG, KEY).get("base_model_name_or_path")
    if not named or Path(path).is_dir():
        return weight_files(path), folder / ADAPTER_FILE
    try:
        return weight_files(str(named)), folder / ADAPTER_FILE
    except UserError as error:
        raise UserError(
            f"{error}\nThat is the base which the adapter in {path} names. For the weights of "
            f"{path} without the adapter, add model.apply_adapter=false"
        ) from None


def weight_files(path_or_id: str) -> list[Path]:
    """The model's safetensors files, fetched if need be. Other copies of the weights are not."""
    folder = _weights_folder(path_or_id)
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        refuse_megatron_checkpoint(folder, TRAIN_ON, KEY)
        if constants.HF_HUB_OFFLINE and not Path(path_or_id).is_dir():
            raise UserError(
                f"{KEY}: the cache has no safetensors of {path_or_id}, and HF_HUB_OFFLINE is set"
            )
        raise UserError(
            f"{KEY}: {path_or_id} has no {SINGLE_FILE} or {INDEX_FILE}. Pickled weights "
            "(.bin, .pt) are never read: if you trust them, load and save them with transformers"
        )
    weight_map = read_json(folder / INDEX_FILE, KEY).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise UserError(f"{KEY}: weight_map in {folder / INDEX_FILE} must name files of its folder")
    names = sorted(set(weight_map.values()))
    folder = model_folder(path_or_id, KEY, names)
    return [folder / name for name in names]


def read_headers(files: list[Path], config_key: str = KEY) -> dict[str, SafetensorsEntry]:
    stored: dict[str, SafetensorsEntry] = {}
    for path in files:
        try:
            with safe_open(path, framework="numpy") as file:
                headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                for key, header in headers.items():
                    if key in stored:
                        raise UserError(f"{KEY}: {key} is in both {stored[key].file} and {path}")
                    shape = tuple(header.get_shape())
                    stored[key] = SafetensorsEntry(path, key, shape, header.get_dtype())
        except (OSError, SafetensorError) as error:
            raise UserError(f"{config_key}: {path} is missing, cut or damaged: {error}") from error
    return stored
