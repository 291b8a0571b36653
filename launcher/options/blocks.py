"""The sections of `model` that each describe one part of it."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.options.base import (
    AnyCase,
    Count,
    Fraction,
    Index,
    Items,
    NonNegative,
    Positive,
    Section,
)
from launcher.options.traits import UNSET, Filled, Formerly, IfAbsent

BIAS_UPDATE_RATE = 0.001
# The MLP of the tiny model had this width, whatever `hidden_size` was.
TINY_MLP_FORMERLY = Formerly(128, until="model.rounding")


class RopeScaling(Section):
    """Stretches rope to a longer context."""

    type: Literal["llama3", "linear", "yarn", "longrope"] = Field(
        "llama3", description="The method."
    )
    factor: Positive = Field(8.0, description="How many times longer the context is made.")
    low_freq_factor: Positive = Field(
        1.0,
        description="llama3: wavelengths above `original_max_positions` / this are scaled in full.",
    )
    high_freq_factor: Positive = Field(
        4.0, description="llama3: wavelengths below `original_max_positions` / this are not scaled."
    )
    original_max_positions: Count = Field(
        8192, description="llama3, yarn, longrope: the context length before it was extended."
    )
    beta_fast: Positive = Field(
        32.0,
        description="yarn: frequencies with more rotations than this in the original context are "
        "not scaled.",
    )
    beta_slow: Positive = Field(
        1.0,
        description="yarn: frequencies with fewer rotations than this in the original context are "
        "scaled in full.",
    )
    truncate: bool = Field(
        True,
        description="yarn: round the bounds from `beta_fast` and `beta_slow` to whole dimensions.",
    )
    mscale: NonNegative = Field(
        0.0,
        description="yarn: DeepSeek's mscale, the attention temperature for the dimensions that "
        "rope rotates. 0: none.",
    )
    mscale_all_dim: NonNegative = Field(
        0.0,
        description="yarn: DeepSeek's attention temperature for all dimensions of latent "
        "attention. 0: none.",
    )
    attention_factor: Positive | None = Field(
        None,
        description="yarn, longrope: multiplies the rotated queries and keys. null: worked out "
        "from `factor`.",
    )
    short_factors: Items[Positive] | None = Field(
        None, description="longrope: what each pair's frequency is divided by."
    )
    long_factors: Items[Positive] | None = Field(
        None, description="longrope: the same for samples beyond `original_max_positions`."
    )


class MoeOptions(Section):
    """Replaces each MLP with a mixture of experts."""

    num_experts: Filled[Count] = Field(UNSET, description="Experts in each layer.")
    top_k: Count = Field(2, description="Experts that see each token.")
    ffn_hidden_size: Annotated[Filled[Count], TINY_MLP_FORMERLY] = Field(
        UNSET, description="Inner width of an expert. null: the model's `ffn_hidden_size`."
    )
    normalize_top_k: bool = Field(True, description="The chosen experts' weights sum to 1.")
    aux_loss_coeff: NonNegative = Field(
        0.001, description="Weight of the loss that balances the experts."
    )
    aux_loss_over: Annotated[Filled[Literal["sample", "micro_batch"]], IfAbsent("micro_batch")] = (
        Field(
            UNSET,
            description="Whether the balancing loss is measured on each sample or on a "
            "micro-batch. null: sample, or micro_batch if a `megatron` field changes that loss.",
        )
    )
    sequence_aux_loss_coeff: NonNegative = Field(
        0.0, description="Weight of a further loss, which always balances each sample."
    )
    dense_layers: Items[Index] = Field(
        (), description="The layers that keep a plain MLP, numbered from 0."
    )
    shared_ffn_hidden_size: Count | None = Field(
        None, description="Inner width of a shared expert, which sees every token. null: none."
    )
    shared_gate: bool = Field(False, description="A learned sigmoid weighs the shared expert.")
    score_function: Annotated[Literal["softmax", "sigmoid"], AnyCase] = Field(
        "softmax", description="Turns the router's logits into scores."
    )
    scale: Positive = Field(1.0, description="Multiplies the chosen experts' weights.")
    num_groups: Count = Field(1, description="Splits the experts into groups of neighbours.")
    top_groups: Count = Field(1, description="How many of the groups a token may use.")
    group_score_experts: Count = Field(
        2, description="A group's score is the sum over this many of its best experts."
    )
    balancing_bias: bool = Field(
        False, description="A bias steers the choice of experts to an even load, without a loss."
    )
    bias_update_rate: Annotated[
        Filled[NonNegative], Formerly(BIAS_UPDATE_RATE, until="model.moe.aux_loss_over")
    ] = Field(
        UNSET,
        description="How far that bias moves in a step. null: 0.001, and 0 in a fine-tune. "
        "Under LoRA it stays fixed.",
    )

    @property
    def sample_loss_weight(self) -> float:
        moved = self.aux_loss_coeff if self.aux_loss_over == "sample" else 0.0
        return self.sequence_aux_loss_coeff + moved


class LatentAttentionOptions(Section):
    """Queries, keys and values are made from narrow latents, as in DeepSeek (MLA)."""

    key_value_rank: Filled[Count] = Field(
        UNSET, description="Width of the latent that keys and values are made from."
    )
    query_rank: Count | None = Field(
        None,
        description="Width of the latent that queries are made from. null: queries have no latent.",
    )
    rope_head_size: Filled[Count] = Field(
        UNSET, description="The part of `model.head_size` that rope rotates. null: half."
    )
    value_head_size: Filled[Count] = Field(
        UNSET, description="Width of a value head. null: `model.head_size`."
    )
    norm_epsilon: Positive = Field(1e-6, description="Epsilon of the latents' norms.")
    rope_interleaved: bool = Field(
        True, description="Rope pairs neighbouring dimensions, and not the two halves of a head."
    )


class DeltaNetOptions(Section):
    """The gated delta net of the `linear` layers."""

    num_key_heads: Filled[Count] = Field(
        UNSET, description="Query and key heads. null: `model.num_heads`."
    )
    num_value_heads: Filled[Count] = Field(UNSET, description="Value heads. null: `num_key_heads`.")
    key_head_size: Filled[Count] = Field(
        UNSET, description="Width of a query or key head. null: `model.head_size`."
    )
    value_head_size: Filled[Count] = Field(
        UNSET, description="Width of a value head. null: `key_head_size`."
    )
    conv_size: Count = Field(4, description="Tokens that the causal convolution spans.")


class IndexerOptions(Section):
    """Makes latent attention sparse: a query sees only the keys that an indexer scores highest."""

    top_k: Count = Field(2048, description="Keys that a query sees.")
    num_heads: Count = Field(64, description="The indexer's query heads. They share one key.")
    head_size: Count = Field(128, description="Width of one of its heads.")
    rope_interleaved: bool = Field(
        False,
        description="The indexer's rope pairs neighbouring dimensions, and not the two halves of "
        "a head.",
    )
    shared_layers: Items[Index] = Field(
        (),
        description="Layers, counted from 0, that have no indexer and reuse the keys that the "
        "previous indexer chose.",
    )
    loss_weight: Filled[NonNegative] = Field(
        UNSET,
        description="Weight of the loss that trains the indexer. 0 freezes the indexer. null: 1, "
        "and 0 in a fine-tune.",
    )


class Gemma4Options(Section):
    """What only `model.family=gemma4_text` has."""

    full_head_size: Count | None = Field(
        None, description="Width of a head in `full` layers. null: `model.head_size`."
    )
    full_num_query_groups: Count | None = Field(
        None, description="Key heads in `full` layers. null: `model.num_query_groups`."
    )
    full_rope_share: Fraction = Field(
        0.25,
        description="In `full` layers, rope keeps only this share of its frequencies, the highest "
        "ones.",
    )
    keys_are_values: bool = Field(
        False, description="`full` layers make their values with the keys' matrix."
    )
    shared_layers: Index = Field(
        0, description="How many of the last layers take an earlier one's keys and values."
    )
    double_wide_mlp: bool = Field(
        False, description="The MLPs of the `shared_layers` are twice as wide."
    )
    layer_embedding_size: Index = Field(
        0, description="Width of a further embedding that each layer has. 0: none."
    )


class MupOptions(Section):
    """µP: a rate that was found on a narrow model holds on a wide one."""

    base_hidden_size: Count = Field(
        description="The `hidden_size` of the narrow model on which the learning rate was tuned."
    )
    base_head_size: Count = Field(
        64, description="Attention's scores are multiplied by sqrt(this) / `head_size`."
    )


class MtpOptions(Section):
    """Multi-token prediction: further layers that each look one more token ahead, in training."""

    num_layers: Index = Field(
        1,
        description="Layers of multi-token prediction. 0 drops those that an earlier run's "
        "weights have.",
    )
    loss_weight: Positive = Field(0.1, description="Weight of those layers' mean loss.")
