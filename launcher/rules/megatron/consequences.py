"""What a saved run's `megatron` section means for those who take its weights."""

from collections.abc import Mapping
from typing import Any

from launcher.options.model import ModelOptions
from launcher.rules.megatron.allowed import ALLOWED
from launcher.rules.megatron.field import Changes
from launcher.rules.megatron.installed import installed_fields

# Fields outside the allow-list that the launcher sets against Megatron's default.
LAUNCHERS_VALUES = {"moe_grouped_gemm": False, "transformer_impl": "local"}
# Export under a spec rests on the user's `--ignore-spec`, which these fields would contradict.
NEVER_THE_STANDARD_LAYER = {
    *("window_size", "softmax_type", "attn_logit_softcapping", "qk_l2_norm"),
    *("apply_residual_connection_post_layernorm", "moe_mlp_glu_interleave_size"),
    *("moe_num_hash_layers", "moe_use_norm_before_up_proj"),
}


def is_default(name: str, value: Any) -> bool:
    """Whether the field is as it would be if the config left it out."""
    if name in ALLOWED:
        default = ALLOWED[name].default
        return value == default or (value is None and default is False)
    if name in LAUNCHERS_VALUES:
        return value == LAUNCHERS_VALUES[name]
    return name in installed_fields() and installed_fields()[name].has_default(value)


def is_on(name: str, section: Mapping[str, Any]) -> bool:
    """Whether an allowed field asks for anything, judged by the section alone."""
    field = ALLOWED[name]
    if name not in section or is_default(name, section[name]) or field.is_off(section[name]):
        return False
    return field.refines is None or is_on(field.refines, section)


def inherited_fields(section: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that come along with a run's weights: all but those known to change nothing."""
    return {
        name: value
        for name, value in section.items()
        if name not in ALLOWED or ALLOWED[name].changes is not Changes.NOTHING
    }


def unexportable_fields(model: ModelOptions, section: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that make evaluation differ from the plain model's."""

    def changes_evaluation(name: str, value: Any) -> bool:
        if (field := ALLOWED.get(name)) is None:
            return name in NEVER_THE_STANDARD_LAYER and not is_default(name, value)
        return is_on(name, section) and (
            field.changes is Changes.EVALUATION or field.changes_evaluation_if(model, value)
        )

    return {name: value for name, value in section.items() if changes_evaluation(name, value)}
