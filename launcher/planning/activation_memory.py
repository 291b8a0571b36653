"""What the layers of launcher/model keep for backward. Change it when they or their kernels change.

tests/planning/test_memory.py compares it with what autograd really saves.
"""

import math
from typing import NamedTuple

from launcher.schema import Config
from launcher.shapes import inner_width, known_size

FP32 = 4


class KernelCosts(NamedTuple):
    # Plain RMSNorm keeps its input in fp32, and the normalised values for the weight's gradient.
    fused_rms_norm: bool
    # Plain SwiGLU keeps silu(gate) beside its input.
    fused_swiglu: bool
    # Without it, dropout builds the score matrix, and context parallelism a mask.
    full_flash_attention: bool
    # As CHUNK_ELEMENTS in model/loss.py.
    logits_in_chunk: int
    # fp32 copies of a chunk that the loss makes beside the logits.
    logit_copies: int
    # Otherwise the output layer's gradient is made whole, and then added to the buffer.
    adds_gradients_in_place: bool
    # Freed memory that glibc keeps but cannot reuse, as measured shares of these two parts.
    holes_in_activations: float = 0.0
    holes_in_workspace: float = 0.0


ON_ACCELERATORS = KernelCosts(
    fused_rms_norm=True,
    fused_swiglu=True,
    full_flash_attention=True,
    logits_in_chunk=1 << 28,
    logit_copies=1,
    adds_gradients_in_place=True,
)
ON_CPU = KernelCosts(
    fused_rms_norm=True,
    fused_swiglu=True,
    full_flash_attention=False,
    logits_in_chunk=1 << 25,
    logit_copies=0,
    adds_gradients_in_place=False,
    holes_in_activations=0.15,
    holes_in_workspace=1.2,
)
ON_CPU_IN_16_BITS = ON_CPU._replace(fused_rms_norm=False, fused_swiglu=False, logit_copies=1)


def kernel_costs(device: str, value_bytes: int) -> KernelCosts:
    if device != "cpu":
        return ON_ACCELERATORS
    return ON_CPU if value_bytes == FP32 else ON_CPU_IN_16_BITS


def local_vocabulary(config: Config) -> int:
    """Rows of the embedding on one tensor rank, padded as in model/gpt.py."""
    return 8 * math.ceil(known_size(config.model, "vocab_size") / config.parallel.tensor / 8)


def layer_activations(config: Config, device: str, value_bytes: int) -> dict[str, float]:
    """Bytes that one layer keeps on one rank for each of the rank's tokens, by part."""
    model, parallel, lora, costs = (
        config.model,
        config.parallel,
        config.finetune.lora,
        kernel_costs(device, value_bytes),
    )
    head = known_size(model, "head_size")
    query = known_size(model, "num_heads") * head / parallel.tensor
    key = known_size(model, "num_query_groups") * head / parallel.tensor
    inner = inner_width(model) / parallel.tensor
    hidden = known_size(model, "hidden_size")
    stream = hidden / (parallel.tensor if parallel.sequence else 1)
    mask_bytes = value_bytes if device == "cpu" else 1

    def norm(width: float) -> float:
        if costs.fused_rms_norm or model.normalization == "layernorm":
            return width * value_bytes
        return width * FP32 * (1 if lora else 2)

    def linear(name: str, width: float, is_kept_anyway: bool = False) -> float:
        """A linear layer's input, which a frozen one without an adapter does not need."""
        if lora and name not in lora.targets:
            return 0
        if lora and lora.dropout:
            return width * (value_bytes + mask_bytes) + lora.rank * value_bytes
        return (width * (not is_kept_anyway) + (lora.rank if lora else 0)) * value_bytes

    # The values are a view that holds the whole QKV output. Rope and QK norms make new Q and K.
    attention = (2 * query + 2 * key) * value_bytes + linear("linear_qkv", stream)
    attention += linear("linear_proj", query, is_kept_anyway=True)
    if model.position_embedding == "rope" or model.qk_norm:
        attention += (query + key) * value_bytes
        if parallel.context > 1:  # K and V are gathered, so only the new Q stays
            attention -= (query + 3 * key) * value_bytes
    if model.qk_norm:
        # A norm's input is a view of the QKV output too, but for grouped queries, which are copied.
        is_copied = model.num_query_groups not in (parallel.tensor, model.num_heads)
        views = key + (0 if is_copied else query)
        attention += norm(query + key) - (views * value_bytes if costs.fused_rms_norm else 0)

    # Experts are Megatron's own MLP.
    is_fused = costs.fused_swiglu and model.moe is None
    inner_copies = 1 if model.activation != "swiglu" else 2 if is_fused else 3
    mlp = inner_copies * inner * value_bytes + linear("linear_fc2", inner)
    if model.moe is None:
        mlp += linear("linear_fc1", stream)
    else:
        # Each tensor rank sees all tokens. The router works in fp32.
        routed = mlp + linear("linear_fc1", hidden) + (inner + hidden) * value_bytes
        if parallel.expert > 1:  # sorted once more after the exchange
            routed += hidden * value_bytes
        mlp = model.moe.top_k * routed + stream * FP32

    return {
        "norms": 2 * norm(stream),
        "attention": attention,
        "attention core": _attention_core(config, costs, query, key, value_bytes),
        "mlp": mlp,
        "dropout": 2 * stream * mask_bytes if model.dropout else 0,
    }


def _attention_core(
    config: Config, costs: KernelCosts, query: float, key: float, value_bytes: int
) -> float:
    """Beyond Q, K, V and the output. Selective recompute drops this part."""
    context, width = config.parallel.context, config.dataset.seq_length or 1
    # A context rank's two chunks see 2N + 1 of the row's 2N chunks between them.
    keys_seen = width if context == 1 else width * (2 * context + 1) / (4 * context)
    size = 0.0
    if context > 1:
        # The whole row's keys and values, and the output's two pieces.
        size += (2 * context * key + query) * value_bytes
    if not costs.full_flash_attention and config.model.attention_dropout:
        size += 3 * FP32 * keys_seen * query / known_size(config.model, "head_size")
    elif not costs.full_flash_attention and context > 1:
        size += keys_seen * value_bytes / (config.train.micro_batch_size or 1)
    return size


def table_gradient(config: Config, value_bytes: int) -> int:
    """Bytes of a dense gradient of the embedding or the output layer."""
    elements = local_vocabulary(config) * known_size(config.model, "hidden_size")
    return 0 if config.finetune.lora else elements * value_bytes


def loss_workspace(config: Config, device: str, value_bytes: int, tokens: float) -> float:
    """Bytes of one chunk of logits, and of what the loss makes from it."""
    costs, vocabulary = kernel_costs(device, value_bytes), local_vocabulary(config)
    chunks = math.ceil(tokens / max(1, costs.logits_in_chunk // vocabulary))
    copies = costs.logit_copies if config.parallel.tensor == 1 else 1
    size = tokens / chunks * vocabulary * (value_bytes + copies * FP32)
    return size if costs.adds_gradients_in_place else size + table_gradient(config, value_bytes)
