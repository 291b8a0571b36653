"""The model's shape and where its weights and tokenizer come from."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.options.base import (
    AnyCase,
    BelowOne,
    Count,
    Fraction,
    FunctionReference,
    Items,
    NonNegative,
    PathText,
    Positive,
    Section,
)
from launcher.options.traits import (
    ADJUSTABLE,
    CHANGES_TOKENS,
    FREE_ON_RESUME,
    NOT_INHERITED,
    PATH_OR_TEXT,
    UNSET,
    Fallback,
    Filled,
    Follows,
)

BYTE_VOCAB_SIZE = 264  # 256 bytes and 8 special tokens

Normalization = Annotated[Literal["rmsnorm", "layernorm"], AnyCase]
Activation = Annotated[Literal["swiglu", "gelu", "gelu_tanh"], AnyCase]
PositionEmbedding = Annotated[Literal["rope", "learned"], AnyCase]


class RopeScaling(Section):
    """Stretches rope to a longer context."""

    type: Literal["llama3", "linear"] = Field("llama3", description="The method.")
    factor: Positive = Field(8.0, description="How far the slow frequencies are stretched.")
    low_freq_factor: Positive = Field(1.0, description="llama3: where stretching is complete.")
    high_freq_factor: Positive = Field(4.0, description="llama3: where stretching starts.")
    original_max_positions: Count = Field(8192, description="llama3: the length first trained.")


class MoeOptions(Section):
    """Replaces each MLP with a mixture of experts."""

    num_experts: Count = Field(description="Experts in each layer.")
    top_k: Count = Field(2, description="Experts that see each token.")
    ffn_hidden_size: Filled[Count] = Field(
        UNSET, description="Inner width of an expert. null: the model's `ffn_hidden_size`."
    )
    normalize_top_k: bool = Field(True, description="The chosen experts' weights sum to 1.")
    aux_loss_coeff: NonNegative = Field(0.001, description="Weight of the load-balancing loss.")


class ModelOptions(Section):
    """The model's shape. A null is filled from `path`, `checkpoint.init_from` or the default."""

    name: Annotated[str, NOT_INHERITED] = Field(
        "tiny", description="tiny, hf, or the label of a named shape."
    )
    path: Annotated[PathText | None, NOT_INHERITED, PATH_OR_TEXT] = Field(
        None, description="A Hugging Face folder or hub id that brings weights and tokenizer."
    )
    family: Annotated[str | None, ADJUSTABLE] = Field(
        None, description="Hugging Face `model_type` for export. null: the first that fits."
    )
    spec: Annotated[FunctionReference | None, ADJUSTABLE] = Field(
        None, description="package.module:function that returns the layer spec."
    )
    spec_fields: Annotated[Items[str] | None, ADJUSTABLE, FREE_ON_RESUME] = Field(
        None, description="Further `megatron` fields that the layers of `spec` read."
    )
    num_layers: Filled[Count] = Field(UNSET, description="Transformer layers.")
    hidden_size: Filled[Count] = Field(UNSET, description="Width of the residual stream.")
    num_heads: Filled[Count] = Field(UNSET, description="Attention heads.")
    num_query_groups: Filled[Count] = Field(
        UNSET, description="Key and value heads. Default: `num_heads`."
    )
    head_size: Filled[Count] = Field(
        UNSET, description="Width of a head. Default: `hidden_size / num_heads`."
    )
    ffn_hidden_size: Filled[Count] = Field(
        UNSET, description="Inner width of the MLP. Default: 4 x `hidden_size`."
    )
    vocab_size: Count | None = Field(
        None,
        description="Rows of the embedding, before any padding. Default: the tokenizer's, "
        "or that of pretrained weights, which a larger value grows.",
    )
    max_positions: Annotated[Count | None, ADJUSTABLE] = Field(
        None, description="The longest row. Default: no limit under rope, else `seq_length`."
    )
    sliding_window: Annotated[Count | None, ADJUSTABLE] = Field(
        None, description="A pretrained model's attention window. Longer rows are refused."
    )
    normalization: Annotated[Filled[Normalization], Fallback("rmsnorm")] = Field(
        UNSET, description="Default: rmsnorm."
    )
    norm_epsilon: Annotated[Filled[Positive], ADJUSTABLE, Fallback(1e-5)] = Field(
        UNSET, description="Default: 1e-5."
    )
    activation: Annotated[Filled[Activation], Fallback("swiglu")] = Field(
        UNSET, description="Default: swiglu."
    )
    position_embedding: Annotated[Filled[PositionEmbedding], Fallback("rope")] = Field(
        UNSET, description="Default: rope."
    )
    rope_theta: Annotated[Positive | None, ADJUSTABLE] = Field(
        None, description="Base of rope. Default: 10000."
    )
    rope_fraction: Annotated[Fraction | None, ADJUSTABLE] = Field(
        None, description="Share of each head that rope turns. Default: 1."
    )
    rope_scaling: Annotated[RopeScaling | None, ADJUSTABLE] = Field(
        None, description="Default: none."
    )
    bias: Annotated[Filled[bool], Fallback(False)] = Field(
        UNSET, description="Biases in all linear layers. Default: false."
    )
    qkv_bias: Filled[bool] = Field(UNSET, description="Bias in the QKV layer. Default: `bias`.")
    qk_norm: Annotated[Filled[bool], Fallback(False)] = Field(
        UNSET, description="Normalise each query and key head. Default: false."
    )
    tie_embeddings: Annotated[Filled[bool], Fallback(True)] = Field(
        UNSET, description="The output layer is the embedding. Default: true."
    )
    moe: Annotated[MoeOptions | None, ADJUSTABLE] = Field(
        None, description="Default: a dense model."
    )
    init_std: Annotated[Positive, NOT_INHERITED] = Field(
        0.02, description="Standard deviation of new weights."
    )
    dropout: Annotated[BelowOne, NOT_INHERITED] = Field(
        0.0, description="Dropout on embeddings and residual branches."
    )
    attention_dropout: Annotated[Filled[BelowOne], NOT_INHERITED, Follows("model.dropout")] = Field(
        UNSET, description="Dropout on attention weights. Default: `dropout`."
    )


class TokenizerOptions(Section):
    """The tokenizer and its chat template."""

    path: Annotated[PathText | None, PATH_OR_TEXT, CHANGES_TOKENS] = Field(
        None, description="A folder or hub id. null: the model's, else built-in bytes."
    )
    chat_template: Annotated[PathText | None, PATH_OR_TEXT, CHANGES_TOKENS] = Field(
        None, description="A Jinja file, or the template's text. null: the tokenizer's own."
    )
