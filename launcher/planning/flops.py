"""The arithmetic that a token costs."""

from launcher.families.tensors import Role
from launcher.schema import Config

MULTIPLIED = (Role.MATRIX, Role.ROUTER, Role.ADAPTER, Role.OUTPUT)


def flops_per_token(config: Config) -> float:
    """Forward and backward, with causal attention over whole rows. Recomputing is not counted."""
    description, length = config.description, config.dataset.seq_length
    blocks = (block for layer in description.all_layers for block in layer.blocks.values())
    flops = sum(block.flops_without_weights(length) for block in blocks)
    for tensor, _, active, _ in description.repeated_tensors():
        if tensor.role in MULTIPLIED or tensor.is_tied_output:
            if tensor.role is Role.OUTPUT or tensor.is_tied_output:
                active += len(description.mtp_layers)
            # Two for each matmul: forward, the input's gradient, and a trained weight's own.
            flops += (6 if tensor.is_trained(description.lora) else 4) * tensor.size * active
    return flops
