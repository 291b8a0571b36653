"""The model's shape and where its weights and tokenizer come from."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.options.base import (
    AnyCase,
    BelowOne,
    Count,
    Fraction,
    FunctionReference,
    NonNegative,
    PathText,
    Positive,
    Section,
)
from launcher.options.traits import UNSET, Filled

BYTE_VOCAB_SIZE = 264  # 256 bytes and 8 special tokens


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

    name: str = Field("tiny", description="tiny, hf, or the label of a named shape.")
    path: PathText | None = Field(
        None, description="A Hugging Face folder or hub id that brings weights and tokenizer."
    )
    family: str | None = Field(
        None, description="Hugging Face `model_type` for export. null: the first that fits."
    )
    spec: FunctionReference | None = Field(
        None, description="package.module:function that returns the layer spec."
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
        None, description="Rows of the embedding, before any padding. Default: the tokenizer's."
    )
    max_positions: Count | None = Field(
        None, description="The longest row. Default: no limit under rope, else `seq_length`."
    )
    sliding_window: Count | None = Field(
        None, description="A pretrained model's attention window. Longer rows are refused."
    )
    normalization: Filled[Annotated[Literal["rmsnorm", "layernorm"], AnyCase]] = Field(
        UNSET, description="Default: rmsnorm."
    )
    norm_epsilon: Filled[Positive] = Field(UNSET, description="Default: 1e-5.")
    activation: Filled[Annotated[Literal["swiglu", "gelu", "gelu_tanh"], AnyCase]] = Field(
        UNSET, description="Default: swiglu."
    )
    position_embedding: Filled[Annotated[Literal["rope", "learned"], AnyCase]] = Field(
        UNSET, description="Default: rope."
    )
    rope_theta: Positive | None = Field(None, description="Base of rope. Default: 10000.")
    rope_fraction: Fraction | None = Field(
        None, description="Share of each head that rope turns. Default: 1."
    )
    rope_scaling: RopeScaling | None = Field(None, description="Default: none.")
    bias: Filled[bool] = Field(UNSET, description="Biases in all linear layers. Default: false.")
    qkv_bias: Filled[bool] = Field(UNSET, description="Bias in the QKV layer. Default: `bias`.")
    qk_norm: Filled[bool] = Field(
        UNSET, description="Normalise each query and key head. Default: false."
    )
    tie_embeddings: Filled[bool] = Field(
        UNSET, description="The output layer is the embedding. Default: true."
    )
    moe: MoeOptions | None = Field(None, description="Default: a dense model.")
    init_std: Positive = Field(0.02, description="Standard deviation of new weights.")
    dropout: BelowOne = Field(0.0, description="Dropout on embeddings and residual branches.")
    attention_dropout: Filled[BelowOne] = Field(
        UNSET, description="Dropout on attention weights. Default: `dropout`."
    )


class TokenizerOptions(Section):
    """The tokenizer and its chat template."""

    path: PathText | None = Field(
        None, description="A folder or hub id. null: the model's, else built-in bytes."
    )
    chat_template: PathText | None = Field(
        None, description="A Jinja file, or the template's text. null: the tokenizer's own."
    )
