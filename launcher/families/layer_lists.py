"""What config.json says of single layers: their kind of attention, and whether they are dense."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from launcher.errors import UserError
from launcher.families.family import Json
from launcher.options.model import ModelOptions

Kind = TypeVar("Kind")


def count_in(config: Json, key: str, default: int, least: int = 0) -> int:
    """A whole number that our shape is worked out from."""
    value = config.get(key, default)
    if type(value) is not int or value < least:
        raise UserError(f"{key}={value!r} is not a whole number from {least} up")
    return value


def read_layer_types(
    config: Json, shape: Json, other: str, is_other: Callable[[int], object]
) -> Json:
    """For a family with full layers and an `other` type. `is_other` answers if no list is given."""
    layers, listed = range(shape["num_layers"]), config.get("layer_types")
    if listed is None:
        types = [other if is_other(number) else "full" for number in layers]
    elif not isinstance(listed, list) or len(listed) != len(layers):
        raise UserError(f"layer_types must name {len(layers)} layers")
    elif odd := [each for each in listed if each not in ("full_attention", f"{other}_attention")]:
        raise UserError(f"layer_types: {odd[0]!r} is not supported in this family")
    else:
        types = [each.removesuffix("_attention") for each in listed]
    if other == "sliding" and ("sliding" not in types or shape["sliding_window"] is None):
        if listed is not None and "sliding" in types:
            raise UserError("layer_types has sliding_attention, but there is no sliding_window")
        return {"sliding_window": None}
    return {"layer_types": shortest_pattern(types)}


def layers_listed_as(config: Json, key: str, layers: int, kind: str, other: str) -> list[int]:
    """The numbers of the layers of one kind, from a list that names each layer's."""
    listed = config[key]
    is_list = isinstance(listed, list) and len(listed) == layers
    if not is_list or any(each not in (kind, other) for each in listed):
        raise UserError(f"{key} must say {kind} or {other} for each of {layers} layers")
    return [number for number, each in enumerate(listed) if each == kind]


def shortest_pattern(types: Sequence[Kind]) -> tuple[Kind, ...]:
    periods = range(1, len(types) + 1)
    return tuple(types[: next(each for each in periods if types[each:] == types[:-each])])


def layer_types_of(model: ModelOptions) -> list[str]:
    return [f"{model.layer_type(number)}_attention" for number in range(model.num_layers)]


def write_windows(model: ModelOptions) -> Json:
    """For a family in which transformers builds the sliding mask even if no layer uses it."""
    window = model.sliding_window or model.max_positions or 4096
    return {"layer_types": layer_types_of(model), "sliding_window": window}


def read_dense_layers(config: Json, shape: Json) -> Json:
    """As the Qwen families say it."""
    step, listed = (
        count_in(config, "decoder_sparse_step", 1, 1),
        config.get("mlp_only_layers") or [],
    )
    if not isinstance(listed, list):
        raise UserError(f"mlp_only_layers={listed!r} is not a list")
    layers = range(shape["num_layers"])
    return {"moe.dense_layers": [each for each in layers if each in listed or (each + 1) % step]}


def write_dense_layers(model: ModelOptions) -> Json:
    dense = sorted(set(model.moe.dense_layers)) if model.moe else []
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def layers_that_share_a_choice(layers: int, period: int, offset: int) -> list[int]:
    """The first `offset` layers have an indexer, and after them the last of every `period`."""
    return [number for number in range(layers) if max(number - offset + 1, 0) % period]
