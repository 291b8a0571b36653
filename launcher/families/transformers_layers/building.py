"""From a config.json to transformers' model, without its weights."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from launcher.errors import UserError, first_line
from launcher.files.hub import model_folder
from launcher.options.model import ModelOptions
from launcher.out_of_memory import exhausted_memory

CODE_FILES = ["*.py"]
# fp32 holds every int16, so a wide integer is stored as this many of them.
PARTS_OF_INTEGER = 4


@contextmanager
def calling_transformers(doing: str) -> Iterator[None]:
    """Its many kinds of error become a short one of ours, and its advice stays off the terminal."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | OSError) or exhausted_memory(error):
            raise
        problem = f"{type(error).__name__}: {first_line(error):.300}"
        raise UserError(f"model.path: transformers cannot {doing}: {problem}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def has_remote_code(config: dict[str, Any]) -> bool:
    return "AutoModelForCausalLM" in (config.get("auto_map") or ())


def skeleton(model: ModelOptions) -> Any:
    """The model on the meta device. It is shared, so leave it as it is."""
    if model.trust_remote_code and has_remote_code(json.loads(str(model.transformers_config))):
        if model.path is None:
            raise UserError("model.path: this model runs code from its folder. Give that folder")
        code_folder = str(model_folder(model.path, "model.path", CODE_FILES))
        return _skeleton(model.transformers_config, code_folder)
    return _skeleton(model.transformers_config, None)


@lru_cache(maxsize=4)
def _skeleton(config_text: str, code_folder: str | None) -> Any:
    values = json.loads(config_text)
    with calling_transformers(f"build this {values.get('model_type')}"), torch.device("meta"):
        # Through a file, since only reading one decodes such values as infinity.
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(config_text)
            loader = _config_loader(values, code_folder)
            config = loader.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = code_folder or ""
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=code_folder is not None, dtype=torch.float32
        )


def _config_loader(values: dict[str, Any], code_folder: str | None) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    name = values.get("model_type")
    if code_folder is not None and (reference := values["auto_map"].get("AutoConfig")):
        try:
            return get_class_from_dynamic_module(reference, code_folder)
        except OSError as error:
            raise UserError(f"model.path: {first_line(error)}") from error
    is_known = isinstance(name, str) and name in transformers.CONFIG_MAPPING
    config_class = transformers.CONFIG_MAPPING[name] if is_known else None
    if is_known and (code_folder or config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoConfig
    advice = "A plugin can add a family"
    if has_remote_code(values):
        advice = "To run the code that comes with the model, add model.trust_remote_code=true"
    raise UserError(
        f"model.path: model_type {name!r} is not supported: transformers "
        f"{transformers.__version__} has no causal language model of that type. {advice}"
    )


def fresh_config(model: ModelOptions) -> Any:
    """A model writes to the config that it is built from."""
    config = skeleton(model).config
    return type(config).from_dict(config.to_dict())


def empty_model(model: ModelOptions, dtype: torch.dtype, device: torch.device) -> Any:
    """With the types and constants that `from_pretrained` would give it. Parameters are not set."""
    model_class = type(skeleton(model))
    with calling_transformers(f"build {model_class.__name__}"), device:
        with no_init_weights():
            built = model_class._from_config(fresh_config(model), dtype=dtype)
        for parameter in built.parameters():
            parameter._is_hf_initialized = True
        built.init_weights()
        in_fp32 = [pattern.replace("*", ".*") for pattern in built._get_dtype_plan(dtype)]
    for name, tensor in stored_tensors_of(built).items():
        if tensor.is_floating_point() and any(re.search(each, name) for each in in_fp32):
            tensor.data = tensor.data.float()
    return built


def stored_tensors_of(built: Any) -> dict[str, Tensor]:
    """Its parameters and persistent buffers. A tied one has only the first of its names."""
    first_names: dict[Tensor, str] = {}
    for name, tensor in built.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


def _is_wide_integer(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def in_fp32(tensor: Tensor) -> Tensor:
    """As our checkpoints hold it, without any loss."""
    if _is_wide_integer(tensor):
        tensor = tensor.long().flatten().contiguous().view(torch.int16).view(-1, PARTS_OF_INTEGER)
    return tensor.detach().float()


@torch.no_grad()
def fill_from_fp32(tensor: Tensor, values: Tensor) -> None:
    """The inverse of `in_fp32`."""
    if _is_wide_integer(tensor):
        values = values.to(torch.int16).contiguous().view(torch.int64).view(tensor.shape)
    tensor.copy_(values)
