"""From the names of Megatron's own layers, Transformer Engine's and MindSpeed's, to ours."""

import re
from collections.abc import Iterable

# In order.
_RENAMES = (
    (r"self_attention\.(linear_qkv|in_proj)\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    (r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm."),
    (r"linear_(q|kv)b\.", r"linear_\1_up_proj."),
    (r"post_attn_norm\.", "post_attention_layernorm."),
    (r"mlp\.shared_expert_gate\.weight", "mlp.shared_experts.gate_weight"),
    (r"\.(transformer_layer|mtp_model_layer)\.", "."),
    (r"^mtp\.final_layernorms\.([0-9]+)\.", r"mtp.layers.\1.final_layernorm."),
    (r"^final_layernorm\.", "decoder.final_layernorm."),
    (r"experts\.local_experts\.", "experts."),
    (r"experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$", r"experts.\2.\1"),
)
_NO_WEIGHTS = re.compile(r"_extra_state[0-9]*(/.*)?$|\.local_tokens_per_expert$|\.inv_freq$")
LAYER = re.compile(r"(decoder|mtp)\.layers\.([0-9]{1,9})\.(.*)", re.DOTALL)


def is_weight(name: str) -> bool:
    return not _NO_WEIGHTS.search(name)


def our_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


class LayerNumbers:
    """Numbers the layers of model chunks, taken in order, over the whole model.

    Only layers with weights count, so no rule of any pipeline layout is needed, and MindSpeed's
    empty layers drop out.
    """

    def __init__(self) -> None:
        self._counts = {"decoder": 0, "mtp": 0}

    def global_names(self, chunk_names: Iterable[str]) -> dict[str, str]:
        found = {name: LAYER.fullmatch(name) for name in chunk_names}
        numbers = {}
        for stack, own in sorted({(each[1], int(each[2])) for each in found.values() if each}):
            numbers[stack, own] = self._counts[stack]
            self._counts[stack] += 1
        return {
            name: f"{each[1]}.layers.{numbers[each[1], int(each[2])]}.{each[3]}" if each else name
            for name, each in found.items()
        }
