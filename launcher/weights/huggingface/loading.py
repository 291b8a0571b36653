"""Our weights as a model of transformers, without any file in between."""

from typing import Any

import torch
import transformers

from launcher.errors import UserError, first_few
from launcher.families.describing import describe
from launcher.families.family import Json
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.base import Base
from launcher.weights.huggingface.export import Weights, rounding_to, stored_tensors
from launcher.weights.huggingface.transformers_layers import filled_model


def load_in_transformers(
    model: ModelOptions, weights: Weights, settings: tuple[Json, Json], dtype: torch.dtype
) -> Any:
    """As from an export with these `settings`, but for the language model alone."""
    config, generation = settings
    if model.is_on_transformers:
        built = filled_model(model, rounding_to(dtype, weights), dtype)
        built.generation_config = transformers.GenerationConfig.from_dict(generation)
        return built
    model_type = config["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"model.family: transformers {transformers.__version__} has no {model_type}"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    model = model.model_copy(update={"mtp": None})
    tensors = stored_tensors(model, describe(model, None, {}), weights, Base(), dtype)
    loaded, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class].from_pretrained(
        None,
        config=config_class.from_dict(config),
        generation_config=transformers.GenerationConfig.from_dict(generation),
        state_dict=dict(tensors),
        dtype=dtype,
        output_loading_info=True,
    )
    # transformers would answer with random values in their place.
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model: transformers' {model_type} also needs {first_few(missing)}")
    return loaded.eval()
