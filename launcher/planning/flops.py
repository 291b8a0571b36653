"""The arithmetic that a token costs: forward and backward, without recomputing."""

from launcher.families.description import Description, Layer
from launcher.families.tensors import Role, TensorSpec
from launcher.options.finetune import LoraOptions
from launcher.rules.fp8 import multiplies_in_fp8
from launcher.schema import Config

MULTIPLIED = (Role.MATRIX, Role.ROUTER, Role.ADAPTER)
# By the data sheets, the devices that have FP8 are twice as fast in it as in 16 bits.
FP8_SPEEDUP = 2


def flops_per_token(config: Config) -> float:
    """For whole rows. Attention is causal, and a sliding layer sees only its window."""
    description, length = config.description, config.dataset.seq_length
    in_layers = sum(layer_flops(layer, length) for layer in description.all_layers)
    return in_layers + output_flops(description)


def layer_flops(layer: Layer, seq_length: int) -> float:
    return sum(block.flops_without_weights(seq_length) for block in layer.blocks.values()) + sum(
        _matmul_flops(each.tensor, layer.lora) * each.active
        for each in layer.repeated_tensors
        if each.tensor.role in MULTIPLIED
    )


def fp8_flops_per_token(config: Config) -> float:
    """The part of `flops_per_token` that is in FP8."""
    return sum(layer_fp8_flops(config, layer) for layer in config.description.all_layers)


def layer_fp8_flops(config: Config, layer: Layer) -> float:
    if config.train.precision != "fp8":
        return 0
    return sum(
        _matmul_flops(each.tensor, layer.lora) * each.active
        for each in layer.repeated_tensors
        if multiplies_in_fp8(each.tensor)
    )


def output_flops(description: Description) -> int:
    """The output layer runs once more for each layer of multi-token prediction."""
    return _matmul_flops(description.output, description.lora) * (1 + len(description.mtp_layers))


def _matmul_flops(weight: TensorSpec, lora: LoraOptions | None) -> int:
    # Two for each matmul: forward, the input's gradient, and a trained weight's own.
    return (6 if weight.is_trained(lora) else 4) * weight.size
