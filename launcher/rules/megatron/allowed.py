"""The allow-list: every field of TransformerConfig that works with the built-in layers.

Validation, export, `checkpoint.init_from` and the config reference all read it.
"""

from dataclasses import replace

from launcher.rules.megatron import needs
from launcher.rules.megatron.field import (
    COUNT,
    NAMES,
    NON_NEGATIVE,
    NOT_ZERO,
    NUMBER,
    PERIOD_OR_FLAGS,
    POSITIVE,
    TEXT,
    Changes,
    MegatronField,
    Otherwise,
    one_of,
    switch,
)

# The default of a field that the launcher sets to suit the layout.
AUTO = "auto"
NAMED_GROUPS = needs.group_limit(
    "megatron.moe_router_num_groups", lambda draft: draft.megatron["moe_router_num_groups"]
)
RANKS_AS_GROUPS = needs.group_limit("parallel.expert", lambda draft: draft.parallel.expert)

LAYER_FIELDS = (
    MegatronField(
        "softmax_scale",
        "Multiplies attention's scores. null: 1 / sqrt(head size).",
        POSITIVE,
        needs=(needs.NO_OTHER_SCALE,),
    ),
    switch(
        "rotary_interleaved",
        "Rope turns neighbouring pairs, and not the two halves.",
        needs=(
            needs.NO_LATENT_ATTENTION,
            needs.ROPE,
        ),
    ),
    MegatronField(
        "no_rope_freq",
        "No rope in every Nth layer, or in those flagged 1.",
        PERIOD_OR_FLAGS,
        needs=(needs.NO_LATENT_ATTENTION, needs.FITS_THE_LAYERS, needs.ROPE),
        is_off=lambda value: not (any(value) if isinstance(value, list) else value),
    ),
    switch(
        "layernorm_zero_centered_gamma",
        "A norm's scale is 1 plus its weight.",
    ),
    MegatronField(
        "glu_linear_offset",
        "Added to the linear half of SwiGLU.",
        NUMBER,
        default=0.0,
        needs=(needs.NO_OTHER_GATE, needs.SWIGLU, needs.without_field("bias_activation_fusion")),
    ),
    MegatronField(
        "activation_func_clamp_value",
        "Clamps both halves of SwiGLU.",
        POSITIVE,
        needs=(needs.NO_OTHER_GATE, needs.SWIGLU, needs.CLAMPING, needs.CLAMP_NOT_FUSED),
    ),
    MegatronField(
        "activation_func_tanh_clamp_scale",
        "Bounds the activation's input with a tanh. From 0.20.",
        POSITIVE,
        needs=(
            needs.NO_OTHER_GATE,
            needs.without_field("activation_func_clamp_value"),
            needs.FUSED_ONLY_WITH_SWIGLU,
        ),
    ),
    MegatronField(
        "activation_func_tanh_clamp_scale_linear",
        "The same for the linear half. From 0.20.",
        POSITIVE,
        needs=(
            needs.with_field("activation_func_tanh_clamp_scale"),
            needs.key_is("model.activation", "swiglu", Otherwise.FAILS),
        ),
    ),
    MegatronField(
        "embedding_init_method_std",
        "Deviation of new embeddings. null: model.init_std.",
        NON_NEGATIVE,
        changes=Changes.TRAINING,
        needs=(needs.NEW_WEIGHTS,),
    ),
    switch(
        "fp32_residual_connection",
        "Keeps the residual stream in fp32.",
        changes=Changes.ROUNDING,
        needs=(needs.RESIDUAL_STAYS_FP32, needs.SIXTEEN_BITS),
    ),
    switch(
        "bias_activation_fusion",
        "Megatron's fused activation. Its gelu is gelu_tanh, which changes evaluation too.",
        changes=Changes.ROUNDING,
        needs=(needs.FUSED_ACTIVATION,),
        changes_evaluation_if=lambda model, _: model.activation == "gelu",
    ),
    switch(
        "bias_dropout_fusion",
        "Compiles the bias, dropout and residual sum.",
        changes=Changes.ROUNDING,
        needs=(needs.CUDA,),
    ),
    MegatronField(
        "mlp_chunks_for_training",
        "Runs the MLP in parts, each with its own balancing loss. From 0.18.",
        COUNT,
        default=1,
        changes=Changes.TRAINING,
        needs=(
            needs.NO_SEQUENCE_LOSS,
            needs.MLP_NOT_RECOMPUTED,
        ),
    ),
)

# Each also needs a model with experts.
EXPERT_FIELDS = (
    MegatronField(
        "moe_router_load_balancing_type",
        "How experts are kept evenly used. sinkhorn changes evaluation too. "
        "global_aux_loss is refused, as checkpoints do not hold its counts.",
        one_of("aux_loss", "seq_aux_loss", "sinkhorn", "none"),
        default="aux_loss",
        changes=Changes.TRAINING,
        needs=(needs.MEGATRONS_ROUTER, needs.SINKHORN_ALONE, needs.BALANCING_WEIGHT),
        changes_evaluation_if=lambda _, kind: kind == "sinkhorn",
    ),
    MegatronField(
        "moe_z_loss_coeff",
        "Weight of the loss that keeps the router's logits small.",
        NON_NEGATIVE,
        changes=Changes.TRAINING,
    ),
    MegatronField(
        "moe_input_jitter_eps",
        "Multiplies the router's input by 1 plus noise of this size.",
        NON_NEGATIVE,
        changes=Changes.TRAINING,
    ),
    MegatronField(
        "moe_router_score_function",
        "Turns the router's logits into weights. sqrtsoftplus needs 0.18.",
        one_of("softmax", "sigmoid", "sqrtsoftplus"),
        default="softmax",
        needs=(needs.NO_SEQUENCE_LOSS, needs.MEGATRONS_ROUTER, needs.NO_SINKHORN),
    ),
    MegatronField(
        "moe_router_topk_scaling_factor",
        "Multiplies the chosen experts' weights.",
        POSITIVE,
        needs=(needs.MEGATRONS_ROUTER, needs.NO_SINKHORN),
        is_off=lambda factor: factor == 1,
    ),
    MegatronField(
        "moe_router_num_groups",
        "Splits the experts into groups.",
        COUNT,
        refines="moe_router_group_topk",
    ),
    MegatronField(
        "moe_router_group_topk",
        "How many of the groups a token may use.",
        COUNT,
        needs=(
            needs.MEGATRONS_ROUTER,
            needs.with_field("moe_router_num_groups"),
            needs.without_field("moe_router_topk_limited_devices"),
            *NAMED_GROUPS,
            needs.NO_SINKHORN,
        ),
    ),
    MegatronField(
        "moe_router_topk_limited_devices",
        "The same, with each expert rank as a group.",
        COUNT,
        needs=(needs.MEGATRONS_ROUTER, *RANKS_AS_GROUPS, needs.NO_SINKHORN),
    ),
    MegatronField(
        "moe_expert_capacity_factor",
        "An expert drops what exceeds this multiple of its even share of a rank's tokens. Below "
        "0: off.",
        NOT_ZERO,
        needs=(needs.MEGATRONS_ROUTER, needs.CAPACITY_WITHOUT_SINKHORN),
        is_off=lambda factor: factor < 0,
    ),
    MegatronField(
        "moe_token_drop_policy",
        "Which tokens a full expert drops.",
        one_of("probs", "position"),
        default="probs",
        refines="moe_expert_capacity_factor",
    ),
    switch(
        "moe_pad_expert_input_to_capacity",
        "Fills each expert's input up to its capacity.",
        changes=Changes.ROUNDING,
        needs=(needs.CAPACITY,),
    ),
    switch(
        "moe_apply_probs_on_input",
        "The router's weight multiplies the expert's input.",
        needs=(needs.ONE_EXPERT_A_TOKEN,),
    ),
    switch(
        "moe_router_force_load_balancing",
        "Routes at random, for benchmarks.",
    ),
    MegatronField(
        "moe_router_force_biased",
        "Routes with a random bias, for benchmarks. From 0.17.",
        NUMBER,
    ),
    MegatronField(
        "moe_router_dtype",
        "The router's precision. null: the model's.",
        one_of("fp32", "fp64", None),
        default="fp32",
        changes=Changes.ROUNDING,
    ),
    MegatronField(
        "moe_token_dispatcher_type",
        "How tokens travel to their experts.",
        one_of("alltoall", "allgather", "flex"),
        default="alltoall",
        changes=Changes.ROUNDING,
        needs=(needs.SPEC_FOR_FLEX, needs.ONE_LENGTH_FOR_ALLGATHER),
    ),
)

# None of them changes what the weights compute.
EXECUTION_FIELDS = (
    switch(
        "deterministic_mode",
        "Uses only operators that repeat bit for bit.",
    ),
    MegatronField(
        "recompute_method",
        "uniform recomputes all layers, and block the first few. null: uniform.",
        one_of("uniform", "block"),
        needs=(needs.FULL_RECOMPUTE, needs.BLOCK_KEEPS_PADDING),
    ),
    MegatronField(
        "recompute_num_layers",
        "Layers in each recomputed unit, or in the block. null: 1.",
        COUNT,
        needs=(needs.FULL_RECOMPUTE, needs.WHOLE_UNITS),
    ),
    MegatronField(
        "recompute_modules",
        "What is recomputed. null: core_attn.",
        NAMES,
        needs=(
            needs.SELECTIVE_RECOMPUTE,
            needs.KNOWN_MODULES,
            needs.RECOMPUTED_NORM,
            needs.PRESENT_MODULES,
        ),
    ),
    switch(
        "distribute_saved_activations",
        "Splits what recomputation keeps over the tensor ranks.",
        needs=(
            needs.FULL_RECOMPUTE,
            needs.key_is("parallel.sequence", False, Otherwise.FAILS),
            needs.split_by("parallel.tensor"),
        ),
    ),
    switch(
        "clone_scatter_output_in_embedding",
        "Frees the whole embedding output once it is split.",
        default=True,
        needs=(needs.key_is("parallel.sequence", True, Otherwise.WARNED),),
    ),
    switch(
        "overlap_p2p_comm",
        "Sends between stages while computing.",
        needs=(needs.INTERLEAVING,),
    ),
    switch(
        "batch_p2p_comm",
        "Sends and receives in one call. auto: unless stages are interleaved.",
        default=AUTO,
        needs=(needs.NO_BATCHING_WHEN_INTERLEAVED, needs.PIPELINE),
    ),
    switch(
        "batch_p2p_sync",
        "Waits for the device after each batched send.",
        needs=(needs.PIPELINE, needs.BATCHED_SENDS),
    ),
    switch(
        "deallocate_pipeline_outputs",
        "Frees a stage's output once it is sent.",
        needs=(needs.OUTPUT_ALREADY_SENT, needs.PIPELINE),
    ),
    MegatronField(
        "microbatch_group_size_per_vp_stage",
        "Micro-batches that an interleaved chunk takes in a row.",
        COUNT,
        needs=(needs.INTERLEAVING, needs.FULL_GROUPS),
    ),
    MegatronField(
        "config_logger_dir",
        "A folder where Megatron writes each module's arguments.",
        TEXT,
        default="",
    ),
)

_FIELDS = (
    *LAYER_FIELDS,
    *(replace(field, needs=(needs.EXPERTS, *field.needs)) for field in EXPERT_FIELDS),
    *(replace(field, changes=Changes.NOTHING) for field in EXECUTION_FIELDS),
)
ALLOWED = {field.name: field for field in _FIELDS}
