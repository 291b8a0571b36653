"""Rules for the layers with experts, and their router."""

from operator import mul
from typing import Any, NamedTuple

from launcher.migrate.draft import Migration, Missing, computed, first_missing
from launcher.migrate.layer_patterns import chosen_layers

_BALANCING = "moe-router-load-balancing-type"
_WEIGHTING = ("moe-router-pre-softmax", "norm-topk-prob")
_SCORES = "moe-router-score-function"
_SCALE = ("moe-router-topk-scaling-factor", "routed-scaling-factor")
_GROUPS = ("moe-router-num-groups", "n-group")
_TOP_GROUPS = ("moe-router-group-topk", "topk-group")
_BIAS = ("moe-router-enable-expert-bias", "moe-router-bias-update-rate")
_SHARED_SIZE = ("moe-shared-expert-intermediate-size", "n-shared-experts")
_SHARED_GATE = ("moe-shared-expert-gate", "shared-expert-gate")
_PLACES = ("moe-layer-freq", "first-k-dense-replace")
_ROUTER_FLAGS = (*_WEIGHTING, _SCORES, *_SCALE, *_GROUPS, *_TOP_GROUPS, *_BIAS, "seq-aux")
_BALANCING_TYPES = (
    *("aux_loss", "seq_aux_loss", "sinkhorn", "none"),
    *("softmax_topk", "pai_megatron_aux_loss"),
)


class _Router(NamedTuple):
    """What a router computes. Each kind of balancing reads other flags."""

    scores: Any = "softmax"
    normalizes: bool = False
    scale: Any = None
    groups: Any = None
    top_groups: Any = None
    has_bias: bool = False
    # It ranks the logits, and takes the softmax of the chosen ones.
    ranks_logits: bool = False


def fill_experts(draft: Migration) -> None:
    if not draft.values.get("model.moe.num_experts"):
        reason = "the model has no experts"
        draft.drop(reason, "model.moe.", "megatron.moe_")
        flags = (_BALANCING, *_ROUTER_FLAGS, *_SHARED_SIZE, *_SHARED_GATE, *_PLACES)
        draft.account("unneeded", reason, *flags)
        return
    _fill_dense_layers(draft)
    _fill_shared_expert(draft)
    kind = draft.flag(_BALANCING, default="aux_loss")
    draft.account("unneeded", "this router did not read it", *_ROUTER_FLAGS)
    router = _router_of(draft, kind)
    draft.set("model.moe.normalize_top_k", router.normalizes, *_WEIGHTING)
    is_megatrons = _needs_megatrons_router(draft, kind, router)
    (_fill_megatrons_router if is_megatrons else _fill_router)(draft, router)
    _fill_balancing(draft, kind, is_megatrons)


def _fill_dense_layers(draft: Migration) -> None:
    first = draft.flag("first-k-dense-replace") or 0
    draft.account("unneeded", "every layer has experts", *_PLACES)
    draft.flags.setdefault("moe-layer-freq", "1")
    if draft.flag("moe-layer-freq") in ("1", "-1") and first in (0, -1):
        return
    is_sparse = chosen_layers(draft, "moe-layer-freq", lambda layer, every: layer % every == 0)
    dense = computed(
        lambda sparse, start: [n for n, has in enumerate(sparse) if n < start or not has],
        *(is_sparse, first),
    )
    draft.set("model.moe.dense_layers", dense, *_PLACES)


def _fill_shared_expert(draft: Migration) -> None:
    size, count = (draft.flag(name) for name in _SHARED_SIZE)
    if not size and count:
        widths = (draft.values.get(f"model.{key}ffn_hidden_size") for key in ("moe.", ""))
        width = next(filter(None, widths), Missing("it depends on --moe-ffn-hidden-size"))
        size = computed(mul, count, width)
    if not size:
        draft.account("unneeded", "there is no shared expert", *_SHARED_SIZE, *_SHARED_GATE)
        return
    draft.set("model.moe.shared_ffn_hidden_size", size, *_SHARED_SIZE)
    if draft.flag(*_SHARED_GATE):
        draft.set("model.moe.shared_gate", True, *_SHARED_GATE)


def _router_of(draft: Migration, kind: Any) -> _Router:
    renormalizes, scale = bool(draft.flag("norm-topk-prob")), draft.flag(*_SCALE)
    has_bias = bool(draft.flag(_BIAS[0]))
    if kind == "pai_megatron_aux_loss":
        return _Router()
    if kind == "softmax_topk":
        return _Router(normalizes=renormalizes, scale=scale, has_bias=has_bias)
    scores = draft.flag(_SCORES, default="softmax")
    ranks_logits = scores == "softmax" and not draft.flag("moe-router-pre-softmax")
    normalizes = ranks_logits or (scores != "softmax" and draft.values["model.moe.top_k"] != 1)
    if kind == "aux_loss" and renormalizes:  # MindSpeed-LLM does that last, which undoes the scale
        normalizes, scale = True, None
    groups, top_groups = draft.flag(*_GROUPS), draft.flag(*_TOP_GROUPS)
    if not top_groups or groups in (None, top_groups):
        groups = top_groups = None
    return _Router(scores, normalizes, scale, groups, top_groups, has_bias, ranks_logits)


def _needs_megatrons_router(draft: Migration, kind: Any, router: _Router) -> bool:
    """Ours drops no tokens, and scores a group by its experts' scores and not by their logits."""
    return (
        kind == "sinkhorn"
        or "megatron.moe_expert_capacity_factor" in draft.values
        or router.scores == "sqrtsoftplus"
        or (router.ranks_logits and router.groups is not None)
    )


def _fill_router(draft: Migration, router: _Router) -> None:
    if router.scores != "softmax":
        draft.set("model.moe.score_function", router.scores, _SCORES)
    if router.scale not in (None, 0, 1):
        draft.set("model.moe.scale", router.scale, *_SCALE)
    if router.groups is not None:
        draft.set("model.moe.num_groups", router.groups, *_GROUPS)
        draft.set("model.moe.top_groups", router.top_groups, *_TOP_GROUPS)
        top_k = draft.values["model.moe.top_k"]
        best = first_missing(top_k, router.top_groups) or top_k // router.top_groups
        draft.set("model.moe.group_score_experts", best)
        draft.comments["model.moe.group_score_experts"] = "as in Megatron; transformers takes 2"
    if router.has_bias and router.scores == "softmax" and draft.flag(_BALANCING) != "softmax_topk":
        draft.account("unsupported", "Megatron's softmax router takes no bias", *_BIAS)
    elif router.has_bias:
        draft.set("model.moe.balancing_bias", True, _BIAS[0])
        draft.carry("model.moe.bias_update_rate", _BIAS[1])


def _fill_megatrons_router(draft: Migration, router: _Router) -> None:
    for field, value, flags in (
        ("score_function", None if router.scores == "softmax" else router.scores, (_SCORES,)),
        ("topk_scaling_factor", router.scale, _SCALE),
        ("num_groups", router.groups, _GROUPS),
        ("group_topk", router.top_groups, _TOP_GROUPS),
    ):
        if value is not None:
            draft.set(f"megatron.moe_router_{field}", value, *flags)
    if router.has_bias:
        reason = "the bias does not go with a capacity, Sinkhorn or sqrtsoftplus"
        draft.account("unsupported", reason, *_BIAS)


def _fill_balancing(draft: Migration, kind: Any, is_megatrons_router: bool) -> None:
    weight_key = "model.moe.aux_loss_coeff"
    weight, weight_flags = draft.values[weight_key], draft.origins.get(weight_key, [])
    is_by_sequence = kind == "seq_aux_loss" or (kind == "none" and draft.flag("seq-aux"))
    if isinstance(kind, Missing) or kind == "sinkhorn":
        draft.set("megatron.moe_router_load_balancing_type", kind, _BALANCING)
    elif kind not in _BALANCING_TYPES:
        draft.account("unsupported", "the router has no such variant", _BALANCING)
    elif is_by_sequence and is_megatrons_router:
        draft.set("megatron.moe_router_load_balancing_type", "seq_aux_loss", _BALANCING, "seq-aux")
    elif is_by_sequence:
        draft.values[weight_key] = 0.0
        draft.set("model.moe.sequence_aux_loss_coeff", weight, _BALANCING, "seq-aux", *weight_flags)
    elif kind in ("none", "softmax_topk"):
        draft.drop("this router has no balancing loss", f"{weight_key}.")
        draft.set(weight_key, 0.0, _BALANCING)
    else:
        draft.account("carried", weight_key, _BALANCING)
        if weight:
            draft.set("model.moe.aux_loss_over", "micro_batch", *weight_flags)
