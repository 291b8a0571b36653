"""What config.json says of quantised weights. Three kinds are dequantised as they are read."""

from typing import Literal, NamedTuple

from launcher.errors import UserError
from launcher.families.family import Json

KEY = "quantization_config"
ADVICE = "Use the unquantised model"
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}


class Quantisation(NamedTuple):
    method: Literal["fp8", "mxfp4", "int4"]
    # The rows and columns that share a scale.
    block: tuple[int, int]


def read_quantisation(config: Json) -> Quantisation | None:
    """Any other kind is refused."""
    if not (settings := config.get(KEY)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "mxfp4":
        return Quantisation("mxfp4", (1, 32))
    if method == "compressed-tensors":
        return Quantisation("int4", (1, _int4_group_size(settings)))
    if method != "fp8":
        raise UserError(
            f"{KEY}: quant_method={method!r} is not supported, only fp8, mxfp4 and "
            f"compressed-tensors. {ADVICE}"
        )
    for key, value in {"activation_scheme": "dynamic", "expert_dtype": "fp8"}.items():
        if settings.get(key, value) != value:
            raise UserError(f"{KEY}: {key}={settings[key]!r} is not supported. {ADVICE}")
    match block := settings.get("weight_block_size", [128, 128]):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Quantisation("fp8", (rows, columns))
    raise UserError(f"{KEY}: weight_block_size={block!r} is not two sizes. {ADVICE}")


def _int4_group_size(settings: Json) -> int:
    """Of the many forms of compressed-tensors, Kimi's: packed weights, and nothing else changed."""
    groups = settings.get("config_groups")
    is_packed = settings.get("format") == "pack-quantized" and not settings.get("transform_config")
    match list(groups.values()) if is_packed and isinstance(groups, dict) else None:
        case [{"weights": {"group_size": int(size)} as weights} as group] if (
            size > 0
            and all(weights.get(key) == value for key, value in INT4_WEIGHTS.items())
            and not (group.get("input_activations") or group.get("output_activations"))
        ):
            return size
    raise UserError(
        f"{KEY}: compressed-tensors is supported only as pack-quantized weights, in symmetric "
        f"groups of 4-bit integers. {ADVICE}"
    )
