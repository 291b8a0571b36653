"""What config.json says of quantised weights. Two kinds are dequantised as they are read."""

from typing import Literal, NamedTuple

from launcher.errors import UserError
from launcher.families.family import Json

KEY = "quantization_config"
ADVICE = "Use the unquantised model"


class Quantisation(NamedTuple):
    method: Literal["fp8", "mxfp4"]
    # The rows and columns that share a scale.
    block: tuple[int, int]


def read_quantisation(config: Json) -> Quantisation | None:
    """Any other kind is refused."""
    if not (settings := config.get(KEY)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "mxfp4":
        return Quantisation("mxfp4", (1, 32))
    if method != "fp8":
        raise UserError(
            f"{KEY}: quant_method={method!r} is not supported, only fp8 and mxfp4. {ADVICE}"
        )
    for key, value in {"activation_scheme": "dynamic", "expert_dtype": "fp8"}.items():
        if settings.get(key, value) != value:
            raise UserError(f"{KEY}: {key}={settings[key]!r} is not supported. {ADVICE}")
    match block := settings.get("weight_block_size", [128, 128]):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Quantisation("fp8", (rows, columns))
    raise UserError(f"{KEY}: weight_block_size={block!r} is not two sizes. {ADVICE}")
