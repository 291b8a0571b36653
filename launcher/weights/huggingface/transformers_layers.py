"""Weights of a model on transformers' layers. It converts between its files and its modules."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from shutil import copyfile
from typing import Any

import torch
from torch import Tensor

from launcher.errors import UserError, first_few
from launcher.families.describing import describe
from launcher.families.description import Description
from launcher.families.tensors import TensorSpec
from launcher.families.transformers_layers.building import (
    CODE_FILES,
    calling_transformers,
    empty_model,
    fill_from_fp32,
    fresh_config,
    in_fp32,
    skeleton,
    stored_tensors_of,
)
from launcher.files.hub import model_folder
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.applied_adapter import merged_adapter
from launcher.weights.huggingface.entries import FLOAT_TYPES, KEY, model_files, read_headers

NARROW_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


class ConvertedWeights:
    """The tensors of `model.path` by the names of the modules. The first use converts them all."""

    def __init__(self, model: ModelOptions, description: Description) -> None:
        self.model, self.path, self.vocab_size = model, str(model.path), description.vocab_size
        files, adapter = model_files(model)
        self._adapter = merged_adapter(adapter, model, description.tensors.values())
        self._stored = read_headers(files)

    @cached_property
    def names(self) -> set[str]:
        """With those that the model has no place for, which the run must account for."""
        return {*self._converted[0], *self._converted[1]}

    def read(self, tensor: TensorSpec) -> Tensor:
        values = in_fp32(self._converted[0][tensor.name])
        return values if self._adapter is None else self._adapter.applied_to(tensor, values)

    @cached_property
    def _converted(self) -> tuple[dict[str, Tensor], set[str]]:
        types = {each.dtype for each in self._stored.values()} & {*FLOAT_TYPES}
        lossless = NARROW_TYPES.get(types.pop()) if len(types) == 1 else None
        with calling_transformers(f"read the weights of {self.path}"):
            loaded, report = type(skeleton(self.model)).from_pretrained(
                None,
                config=fresh_config(self.model),
                state_dict={key: each.read() for key, each in self._stored.items()},
                dtype=lossless or torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        tensors, described = stored_tensors_of(loaded), stored_tensors_of(skeleton(self.model))
        # transformers would go on with random values, or with two tensors where we train one.
        problems = {
            "lacks": sorted(report["missing_keys"]),
            "has tensors of the wrong shape:": sorted(key for key, *_ in report["mismatched_keys"]),
            "holds different values for weights that its config.json ties:": sorted(
                tensors.keys() - described.keys()
            ),
        }
        for problem, names in problems.items():
            if names:
                raise UserError(f"{KEY}: {self.path} {problem} {first_few(names)}")
        return tensors, set(report["unexpected_keys"])


def filled_model(
    model: ModelOptions, weights: Callable[[TensorSpec], Tensor], dtype: torch.dtype
) -> Any:
    """transformers' model with these weights, on the host."""
    built = empty_model(model, dtype, torch.device("cpu"))
    for name, tensor in stored_tensors_of(built).items():
        fill_from_fp32(tensor, weights(describe(model).tensors[name]))
        if tensor.dtype == torch.float16 and not tensor.isfinite().all():
            raise UserError(f"--dtype: {name} does not fit in fp16. Use bf16 or fp32")
    return built.eval()


def write_model(folder: Path, model: ModelOptions, built: Any, shard_bytes: int) -> None:
    """Its weights under the names of transformers' files, and any code that came with it."""
    # The export writes the settings itself, and saving refuses some that published models have.
    if built.can_generate():
        built.generation_config = type(built.generation_config)()
    with calling_transformers(f"save {type(built).__name__}"):
        built.save_pretrained(folder, max_shard_size=shard_bytes)
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only its owner read it
    if model.trust_remote_code and model.path is not None:
        for file in model_folder(model.path, KEY, CODE_FILES).glob(*CODE_FILES):
            copyfile(file, folder / file.name)
