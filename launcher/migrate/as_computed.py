"""A checkpoint's stored arguments, changed to say what its program really computed."""

from collections.abc import Mapping
from typing import Any

Arguments = dict[str, Any]
# They list a value for each of several balancing losses.
_BALANCING = ("moe_router_load_balancing_type", "moe_aux_loss_coeff")


def as_computed(stored: Mapping[str, Any], notes: list[str]) -> Arguments:
    """Adds to `notes` what its user may not expect."""
    arguments = dict(stored)
    for correct in (_rename, _pick_balancing, _drop_unread_rope, _follow_flash_attention):
        correct(arguments, notes)
    return arguments


def _rename(arguments: Arguments, notes: list[str]) -> None:
    """To the names of their flags."""
    has_bias = arguments.get("add_bias_linear", True)
    arguments["disable_bias_linear"] = not has_bias
    arguments["encoder_num_layers"] = None  # Megatron's own copy of num_layers
    if arguments.get("layernorm_zero_centered_gamma"):
        arguments["apply_layernorm_1p"] = True
    # megatron-core ignores --openai-gelu, but its fused GELU is tanh's approximation.
    arguments["openai_gelu"] = has_bias and arguments.get("bias_gelu_fusion")


def _pick_balancing(arguments: Arguments, notes: list[str]) -> None:
    for name in _BALANCING:
        if isinstance(listed := arguments.get(name), list):
            arguments[name] = listed[0] if len(listed) == 1 else None
    if arguments.get("num_experts") and arguments.get(_BALANCING[0]) in (None, "global_aux_loss"):
        arguments.update(dict.fromkeys(_BALANCING))
        notes.append(
            "Its losses that balance the experts are left out. To train on with one, give "
            "model.moe.aux_loss_coeff"
        )


def _drop_unread_rope(arguments: Arguments, notes: list[str]) -> None:
    """Programs store these flags, and then build the model without them."""
    interpolation = "rotary_seq_len_interpolation_factor"
    neutral: Arguments
    if arguments.get("multi_latent_attention"):
        program, neutral = "Latent attention", {"use_rope_scaling": False, interpolation: None}
    elif "is_instruction_dataset" in arguments:
        program, neutral = "MindSpeed-LLM", {"use_rope_scaling": False}
    elif "use_legacy_models" in arguments:  # 0.21 has no such flag, and reads both of these
        program, neutral = "The pretrain_gpt.py of that Megatron release", {interpolation: None}
        if arguments.get("use_rope_scaling") and not arguments.get("rope_scaling_type"):
            neutral["rope_scaling_factor"] = 8.0
    else:
        return
    for name, value in neutral.items():
        if arguments.get(name) not in (None, value):
            arguments[name] = value
            notes.append(
                f"{program} did not read --{name.replace('_', '-')}, so it is left out. If your "
                "own program did, give model.rope_scaling"
            )


def _follow_flash_attention(arguments: Arguments, notes: list[str]) -> None:
    """MindSpeed's kernel has no soft cap, and in sparse mode 4 it looks back `pre_tockens`."""
    if not arguments.get("use_flash_attn") or "pre_tockens" not in arguments:
        return
    if arguments.get("attn_logit_softcapping"):
        arguments["attn_logit_softcapping"] = None
        notes.append(
            "MindSpeed-LLM's flash attention did not read --attn-logit-softcapping, so it is left "
            "out. model.attention_soft_cap brings it back"
        )
    earlier, length = arguments.get("sliding_window"), arguments.get("seq_length")
    if earlier is None and arguments.get("sparse_mode") == 4:
        earlier = arguments["pre_tockens"]
    if type(earlier) is int and type(length) is int and earlier < length:
        arguments["sliding_window"] = earlier + 1
        notes.append(
            f"MindSpeed's attention saw {earlier} earlier tokens, so model.sliding_window is "
            f"{earlier + 1}"
        )
