"""Rules for rope and its scaling. Megatron-LM and MindSpeed-LLM each have their own flags."""

import math
from operator import mul
from typing import Any

from launcher.migrate.draft import Migration, Missing, computed, first_missing

_SCALING = "model.rope_scaling"
_LLAMA3 = {
    "rope-scaling-factor": "factor",
    "low-freq-factor": "low_freq_factor",
    "high-freq-factor": "high_freq_factor",
    "original-max-position-embeddings": "original_max_positions",
}
_ORIGINAL_LENGTH = "rope-scaling-original-max-position-embeddings"
_MINDSPEED_TEMPERATURES = ("rope-scaling-mscale", "rope-scaling-mscale-all-dim")
_MEGATRON_TEMPERATURES = ("mscale", "mscale-all-dim")
_BETAS = {
    f"{start}beta-{end}": f"beta_{end}"
    for start in ("", "rope-scaling-")
    for end in ("fast", "slow")
}
_INTERPOLATION = "rotary-seq-len-interpolation-factor"
_SCALING_FLAGS = (
    *(*_LLAMA3, _ORIGINAL_LENGTH, *_MINDSPEED_TEMPERATURES, *_MEGATRON_TEMPERATURES),
    *(*_BETAS, "rope-type", "rotary-scaling-factor", _INTERPOLATION),
    *("long-factor", "short-factor", "long-mscale", "short-mscale"),
)


def fill_positions(draft: Migration) -> None:
    if draft.flag("use-rotary-position-embeddings"):
        draft.set("model.position_embedding", "rope")
    if share := draft.flag("partial-rotary-factor"):
        share = computed(mul, share, draft.values.get("model.rope_fraction", 1))
        draft.set("model.rope_fraction", share, "partial-rotary-factor")
    else:
        draft.account("unneeded", "rope turns whole heads", "partial-rotary-factor")
    _fill_scaling(draft)
    _ask_what_the_weights_had(draft)
    if draft.values.get("model.position_embedding") == "learned":
        draft.drop("positions are learned", "model.rope_", "megatron.rotary_")


def _fill_scaling(draft: Migration) -> None:
    kind, switches = draft.flag("rope-scaling-type"), ("rope-scaling-type", "use-rope-scaling")
    is_latent = "model.latent_attention.key_value_rank" in draft.values
    draft.account("unneeded", "this rope does not read it", *_SCALING_FLAGS)
    if kind == "llama3" or (kind is None and draft.flag("use-rope-scaling")):
        draft.set(f"{_SCALING}.type", "llama3", *switches)
        # The two programs differ in their default factor.
        draft.values[f"{_SCALING}.factor"] = 8.0 if kind is None else 1.0
        _carry(draft, _LLAMA3 if kind else {"rope-scaling-factor": "factor"})
    elif kind == "yarn":
        _fill_mindspeeds_yarn(draft, is_latent)
    elif kind == "longrope":
        _fill_longrope(draft)
    elif kind is not None:
        draft.account("unsupported", "the types are llama3, yarn and longrope", *switches)
    elif is_latent and draft.flag("rotary-scaling-factor", default=1) != 1:
        _fill_megatrons_yarn(draft)
    if draft.flag("rope-type") == "yarn" and not is_latent:
        draft.account("unsupported", "Megatron takes it with latent attention only", "rope-type")
    if draft.flag(_INTERPOLATION, default=1) == 1:
        return
    if f"{_SCALING}.type" in draft.values:
        draft.account("unsupported", "rope takes one kind of scaling", _INTERPOLATION)
    else:
        draft.set(f"{_SCALING}.type", "linear")
        draft.set(f"{_SCALING}.factor", draft.flag(_INTERPOLATION), _INTERPOLATION)


def _ask_what_the_weights_had(draft: Migration) -> None:
    """Megatron-LM 0.16 takes two flags and does not read them, where 0.21 does."""
    key = f"{_SCALING}.factor"
    if draft.is_mindspeed or "checkpoint.init_from" not in draft.values:
        return
    for flag, if_unread in (("rope-scaling-factor", 8), (_INTERPOLATION, 1)):
        if flag in draft.origins.get(key, ()) and (factor := draft.flag(flag)) != if_unread:
            draft.values[key] = first_missing(factor) or Missing(
                f"{factor} for Megatron-LM 0.21; {if_unread} for 0.16, which did not read --{flag}"
            )
            draft.stand_ins[key] = factor


def _carry(draft: Migration, keys: dict[str, str]) -> None:
    for flag, key in keys.items():
        draft.carry(f"{_SCALING}.{key}", flag)


def _fill_from_lengths(draft: Migration) -> None:
    """The first length, and the factor by which --max-position-embeddings exceeds it."""
    original = draft.flag(_ORIGINAL_LENGTH) or Missing(f"the script has no --{_ORIGINAL_LENGTH}")
    longest = draft.values.get("model.max_positions", Missing("the script has no longest row"))
    draft.set(f"{_SCALING}.original_max_positions", original, _ORIGINAL_LENGTH)
    draft.set(f"{_SCALING}.factor", first_missing(longest, original) or longest / original)


def _fill_mindspeeds_yarn(draft: Migration, is_latent: bool) -> None:
    draft.set(f"{_SCALING}.type", "yarn", "rope-scaling-type")
    _fill_from_lengths(draft)
    if is_latent:
        factor = draft.flag("rope-scaling-factor", default=8.0)
        draft.set(f"{_SCALING}.factor", factor, "rope-scaling-factor")
    _fill_yarn(draft, *_MINDSPEED_TEMPERATURES)


def _fill_megatrons_yarn(draft: Migration) -> None:
    if draft.flag("rope-type") == "rope":
        if draft.flag("mscale-all-dim"):
            draft.account("unsupported", "it scales the scores without YaRN", "mscale-all-dim")
        return
    draft.set(f"{_SCALING}.type", "yarn", "rope-type")
    draft.values[f"{_SCALING}.original_max_positions"] = 4096
    lengths = {"original-max-position-embeddings": "original_max_positions"}
    _carry(draft, lengths | {"rotary-scaling-factor": "factor"})
    _fill_yarn(draft, *_MEGATRON_TEMPERATURES)


def _fill_yarn(draft: Migration, turned_flag: str, all_flag: str) -> None:
    _carry(draft, _BETAS)
    turned, of_all = draft.flag(turned_flag, default=1.0), draft.flag(all_flag, default=0.0)
    draft.account("carried", f"{_SCALING}.mscale", turned_flag, all_flag)
    if of_all:
        draft.set(f"{_SCALING}.mscale_all_dim", of_all, all_flag)
    if turned and of_all:
        draft.set(f"{_SCALING}.mscale", turned, turned_flag)
    elif (turned, of_all) != (1, 0):
        # There a weight of 0 is a temperature of 1. Here, as in transformers, it turns both off.
        amplitude = computed(_amplitude, draft.values[f"{_SCALING}.factor"], turned, of_all)
        draft.set(f"{_SCALING}.attention_factor", amplitude, turned_flag)


def _amplitude(factor: float, turned: float, of_all: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + turned * growth) / (1 + abs(of_all) * growth)


def _fill_longrope(draft: Migration) -> None:
    draft.set(f"{_SCALING}.type", "longrope", "rope-scaling-type")
    _fill_from_lengths(draft)
    for length in ("short", "long"):
        flag = f"{length}-factor"
        draft.set(f"{_SCALING}.{length}_factors", _numbers(draft.flag(flag), flag), flag)
    short, long = draft.flag("short-mscale"), draft.flag("long-mscale")
    if short != long:
        reason = "long and short samples share one attention_factor"
        draft.account("unsupported", reason, "short-mscale", "long-mscale")
    elif long:
        draft.set(f"{_SCALING}.attention_factor", long, "short-mscale", "long-mscale")


def _numbers(text: Any, flag: str) -> list[float] | Missing:
    try:
        return first_missing(text) or [float(number) for number in str(text).split(",")]
    except ValueError:
        return Missing(f"--{flag} gave no list of numbers")
