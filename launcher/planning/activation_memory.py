"""The memory that lives only during a step: what the blocks keep for backward, and the loss.

tests/planning/test_memory.py compares it with what autograd really saves.
"""

import math
from collections import defaultdict

from launcher.families.blocks.base import FP32, Keeping
from launcher.families.description import Layer
from launcher.schema import Config

# As in model/loss/output_layer.py: the logits that the loss holds at once.
CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28, "npu": 1 << 28}


def local_vocabulary(config: Config) -> int:
    """Rows of the embedding on one tensor rank."""
    return config.description.embedding.local_shape(config.parallel.tensor)[0]


def keeping_for(config: Config, device: str, value_bytes: int) -> Keeping:
    return Keeping(
        config.parallel,
        config.finetune.lora,
        config.dataset.seq_length,
        config.train.micro_batch_size * config.finetune.samples_in_row,
        value_bytes,
        dropout_mask_bytes=value_bytes if device == "cpu" else 1,
        has_full_flash_attention=device != "cpu",
        multiplies_in_fp8=config.train.precision == "fp8",
    )


def layer_activations(config: Config, layer: Layer, keeping: Keeping) -> dict[str, float]:
    """Bytes that the layer keeps on one rank for each of the rank's tokens, by part."""
    parts: dict[str, float] = defaultdict(float)
    for block in layer.blocks.values():
        for part, size in block.kept_bytes(keeping).items():
            parts[part] += size
    if config.model.dropout:
        stream = keeping.stream_width(config.model.hidden_size)
        parts["dropout"] = 2 * stream * keeping.dropout_mask_bytes
    return parts


def table_gradient(config: Config, value_bytes: int) -> int:
    """Bytes of a dense gradient of the embedding or the output layer."""
    elements = local_vocabulary(config) * config.model.hidden_size
    description = config.description
    tables = (description.embedding, description.output)
    return elements * value_bytes * any(each.is_trained(description.lora) for each in tables)


def holds_logits(config: Config) -> bool:
    """Whether the logits of a micro-batch wait for backward, in place of being computed again."""
    is_trained = config.description.output.is_trained(config.finetune.lora)
    return config.finetune.scores_rows and is_trained and config.train.recompute == "none"


def loss_workspace(config: Config, device: str, value_bytes: int, tokens: float) -> float:
    """Bytes of one chunk of logits, and of what the loss makes from it."""
    vocabulary, on_cpu = local_vocabulary(config), device == "cpu"
    chunks = math.ceil(tokens / max(1, CHUNK_ELEMENTS[device] // vocabulary))
    # A CPU makes no fp32 copy in fp32, nor in a split vocabulary, where it works in blocks.
    # Its bf16 loss needs none either, so there this is high.
    copy = 0 if on_cpu and (value_bytes == FP32 or config.parallel.tensor > 1) else FP32
    cap_slopes = 0 if config.model.logit_soft_cap is None else value_bytes
    size = tokens / chunks * vocabulary * (value_bytes + copy + cap_slopes)
    # On CPU the output layer's gradient is made whole, and then added to the buffer.
    return size + table_gradient(config, value_bytes) if on_cpu else size
