"""The conditions under which Megatron's fields have an effect with the built-in layers."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from launcher.families.standard import routing_of
from launcher.options.blocks import MoeOptions
from launcher.releases import is_before
from launcher.rules.draft import Draft
from launcher.rules.megatron.field import Need, Otherwise

WARNED, REFUSED = Otherwise.WARNED, Otherwise.REFUSED


def key_is(key: str, wanted: Any, otherwise: Otherwise) -> Need:
    text = f"{key}={str(wanted).lower()}"
    return Need(text, lambda draft, _: draft.known(key) == wanted, otherwise)


def split_by(key: str, otherwise: Otherwise = WARNED) -> Need:
    return Need(f"{key} above 1", lambda draft, _: draft.known(key) > 1, otherwise)


def with_field(name: str) -> Need:
    return Need(f"megatron.{name}", lambda draft, _: draft.megatron.get(name))


def without_field(name: str) -> Need:
    return Need(f"megatron.{name} left out", lambda draft, _: not draft.megatron.get(name))


def fixed_in(release: str, when: str, goes_wrong: Callable[[Draft, Any], object]) -> Need:
    return Need(
        f"megatron-core {release} or later {when}".strip(),
        lambda draft, value: not (is_before(release) and goes_wrong(draft, value)),
        reason=f"megatron-core gets this wrong before {release}, which needs Python 3.12",
    )


def _experts(draft: Draft) -> MoeOptions:
    return draft.known("model.moe")  # EXPERTS reports a model without them


# The layers

ROPE = key_is("model.position_embedding", "rope", WARNED)
SWIGLU = key_is("model.activation", "swiglu", WARNED)
NO_OTHER_GATE = Need(
    "another model.activation than geglu and clamped_swiglu, and no experts with biases",
    lambda draft, _: (
        draft.known("model.activation") not in ("geglu", "clamped_swiglu")
        and not (draft.model.moe and draft.model.bias)
    ),
)
NO_LATENT_ATTENTION = Need(
    "no model.latent_attention", lambda draft, _: not draft.model.latent_attention
)
NO_OTHER_SCALE = Need(
    "no model.attention_scale, and no model.latent_attention",
    lambda draft, _: not (draft.model.attention_scale or draft.model.latent_attention),
)
NEW_WEIGHTS = Need("new weights", lambda draft, _: not draft.is_pretrained, WARNED)
SIXTEEN_BITS = Need("bf16 or fp16", lambda draft, _: draft.train.precision != "fp32", WARNED)
CUDA = Need("a CUDA device", lambda draft, _: draft.train.device in ("auto", "cuda"), WARNED)


def _fits_the_layers(draft: Draft, pattern: int | list[int]) -> bool:
    layers = draft.known("model.num_layers")
    if not pattern:
        return True
    return len(pattern) == layers if isinstance(pattern, list) else layers % pattern == 0


def _has_fused_activation(draft: Draft, _: bool) -> bool:
    activation, has_bias = draft.known("model.activation"), draft.known("model.bias")
    if draft.model.moe is not None:
        return activation == "swiglu" and not has_bias
    return activation == "swiglu" or (activation == "gelu" and has_bias)


def _can_clamp(draft: Draft, _: float) -> bool:
    if is_before("0.20") or draft.known("model.activation") != "swiglu":
        return True
    return draft.model.moe is not None and not draft.megatron.get("glu_linear_offset")


FITS_THE_LAYERS = Need("a divisor of model.num_layers, or a flag for each layer", _fits_the_layers)
FUSED_ACTIVATION = Need(
    "swiglu (without model.bias, if there are experts), or gelu with model.bias and no experts",
    _has_fused_activation,
)
CLAMPING = Need("experts and no megatron.glu_linear_offset, from megatron-core 0.20", _can_clamp)
CLAMP_NOT_FUSED = Need(
    "megatron.bias_activation_fusion off, before megatron-core 0.20",
    lambda draft, _: not (is_before("0.20") and draft.megatron.get("bias_activation_fusion")),
    WARNED,
)
FUSED_ONLY_WITH_SWIGLU = Need(
    "swiglu, under megatron.bias_activation_fusion",
    lambda draft, _: (
        draft.known("model.activation") == "swiglu"
        or not draft.megatron.get("bias_activation_fusion")
    ),
)

# The experts

EXPERTS = Need("experts", lambda draft, _: draft.model.moe, REFUSED, "the model has no experts")
MEGATRONS_ROUTER = Need(
    "Megatron's router, which model.moe's score_function, scale, groups and balancing_bias replace",
    lambda draft, _: routing_of(_experts(draft)).is_plain,
)
ONE_EXPERT_A_TOKEN = Need("model.moe.top_k=1", lambda draft, _: _experts(draft).top_k == 1)
BALANCING_WEIGHT = Need(
    "model.moe.aux_loss_coeff above 0, except for sinkhorn",
    lambda draft, kind: kind == "sinkhorn" or _experts(draft).aux_loss_coeff > 0,
    WARNED,
)
SINKHORN_ALONE = Need(
    "model.moe.aux_loss_coeff=0 for sinkhorn",
    lambda draft, kind: kind != "sinkhorn" or _experts(draft).aux_loss_coeff == 0,
)
NO_SINKHORN = Need(
    "another balancing than sinkhorn",
    lambda draft, _: draft.megatron.get("moe_router_load_balancing_type") != "sinkhorn",
    WARNED,
)
CAPACITY = Need(
    "megatron.moe_expert_capacity_factor above 0",
    lambda draft, _: (draft.megatron.get("moe_expert_capacity_factor") or 0) > 0,
)
CAPACITY_WITHOUT_SINKHORN = NO_SINKHORN._replace(otherwise=Otherwise.FAILS)
SPEC_FOR_FLEX = Need(
    "model.spec for flex, which runs on DeepEP and Transformer Engine",
    lambda draft, kind: kind != "flex" or draft.model.spec,
)
ONE_LENGTH_FOR_ALLGATHER = Need(
    "finetune.variable_seq_lengths=false for allgather",
    lambda draft, kind: (
        kind != "allgather"
        or not draft.known("finetune.variable_seq_lengths")
        or draft.parallel.virtual_pipeline > 1
        or (draft.model.moe is None and not is_before("0.20"))
    ),
)


def group_limit(groups_key: str, groups_of: Callable[[Draft], int]) -> tuple[Need, ...]:
    """For a field that says how many of the experts' groups a token may use."""

    def can_route(draft: Draft, chosen: int) -> bool:
        experts, groups = _experts(draft), groups_of(draft)
        group_size, rest = divmod(experts.num_experts, groups)
        # A group's score is the sum of its best `top_k // chosen` experts.
        return not rest and chosen <= groups and 1 <= experts.top_k // chosen <= group_size

    text = (
        f"at most {groups_key} and model.moe.top_k, and equal groups that are large enough for "
        "model.moe.top_k"
    )
    leaves_some_out = Need(
        f"a value below {groups_key}", lambda draft, chosen: chosen < groups_of(draft), WARNED
    )
    return Need(f"a value of {text}", can_route), leaves_some_out


# Recomputation

FULL_RECOMPUTE = key_is("train.recompute", "full", REFUSED)
SELECTIVE_RECOMPUTE = key_is("train.recompute", "selective", REFUSED)
BUILT_IN_MODULES = {"core_attn", "layernorm", "mlp", "moe", "shared_experts"}


def _has_the_modules(draft: Draft, names: list[str]) -> bool:
    moe = draft.model.moe
    present = {
        "core_attn": True,
        "layernorm": True,
        "mlp": moe is None or moe.dense_layers,
        "moe": moe,
        "shared_experts": moe and moe.shared_ffn_hidden_size,
    }
    return all(map(present.get, names))


def _loses_padding_mask(draft: Draft, method: str) -> bool:
    """In the layers that "block" does not recompute."""
    return method == "block" and bool(draft.model.moe and draft.finetune.is_instruction_dataset)


def _reads_past_last_layer(draft: Draft, layers_at_once: int) -> bool:
    if layers_at_once == 1 or draft.megatron.get("recompute_method") == "block":
        return False
    parallel = draft.parallel
    stages = parallel.layers_per_stage or [draft.known("model.num_layers") // parallel.pipeline]
    return any(layers % (layers_at_once * parallel.virtual_pipeline) for layers in stages)


def _norm_lacks_transformer_engine(draft: Draft, names: list[str]) -> bool:
    """Megatron takes a recomputed norm to run in FP8, and asks Transformer Engine about it."""
    is_there = draft.train.device in ("auto", "cuda") and find_spec("transformer_engine")
    return "layernorm" in names and not is_there


RECOMPUTED_NORM = fixed_in(
    "0.21", "for layernorm without Transformer Engine", _norm_lacks_transformer_engine
)._replace(reason="layernorm needs Transformer Engine, or megatron-core 0.21 on Python 3.12")
KNOWN_MODULES = Need(
    "model.spec for other names than core_attn, layernorm, mlp, moe and shared_experts",
    lambda draft, names: draft.model.spec or BUILT_IN_MODULES.issuperset(names),
)
PRESENT_MODULES = Need(
    "each named module in the layers (mlp if dense, moe with experts)", _has_the_modules, WARNED
)
BLOCK_KEEPS_PADDING = fixed_in(
    "0.18", "for block with experts on conversations", _loses_padding_mask
)
WHOLE_UNITS = fixed_in("0.17", "unless it divides each chunk's layers", _reads_past_last_layer)
NO_SEQUENCE_LOSS = Need(
    "model.moe.sequence_aux_loss_coeff=0",
    lambda draft, _: not (draft.model.moe and draft.model.moe.sequence_aux_loss_coeff),
)
MLP_NOT_RECOMPUTED = Need(
    "an MLP that is not recomputed on its own",
    lambda draft, _: (
        draft.model.moe or "mlp" not in (draft.megatron.get("recompute_modules") or ())
    ),
    WARNED,
)

# The pipeline

PIPELINE = split_by("parallel.pipeline")
INTERLEAVING = split_by("parallel.virtual_pipeline", REFUSED)


def _groups_fill_the_pipeline(draft: Draft, group_size: int) -> bool:
    draft.known("train.global_batch_size")
    rows_at_once = draft.known("train.micro_batch_size") * draft.parallel.data_parallel
    return all(
        group_size <= count and (count % group_size or group_size) >= draft.parallel.pipeline
        for count in (size // rows_at_once for size in draft.train.batch_sizes.sizes)
    )


FULL_GROUPS = Need(
    "a size that splits a step's micro-batches into groups of at least parallel.pipeline, "
    "the last group included",
    _groups_fill_the_pipeline,
)
NO_BATCHING_WHEN_INTERLEAVED = Need(
    "parallel.virtual_pipeline=1 to be on",
    lambda draft, is_on: not is_on or draft.parallel.virtual_pipeline == 1,
    reason="batched sends can mix up the interleaved pipeline's tensors",
)
BATCHED_SENDS = Need(
    "batched sends",
    lambda draft, _: draft.megatron.get("batch_p2p_comm", draft.parallel.virtual_pipeline == 1),
    WARNED,
)
# Older releases free a tensor that is still being sent.
OUTPUT_ALREADY_SENT = fixed_in(
    "0.18",
    "with megatron.overlap_p2p_comm",
    lambda draft, _: draft.megatron.get("overlap_p2p_comm"),
)
# On 0.16 the first residual sum rounds to 16 bits again.
RESIDUAL_STAYS_FP32 = fixed_in("0.17", "", lambda draft, _: True)
