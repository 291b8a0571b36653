"""The model's shape and where its weights and tokenizer come from."""

import json
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from launcher.options.base import (
    AnyCase,
    BelowOne,
    Count,
    Fraction,
    FunctionReference,
    Items,
    PathText,
    Positive,
    Section,
)
from launcher.options.blocks import (
    TINY_MLP_FORMERLY,
    DeltaNetOptions,
    Gemma4Options,
    IndexerOptions,
    LatentAttentionOptions,
    MoeOptions,
    MtpOptions,
    MupOptions,
    RopeScaling,
)
from launcher.options.traits import (
    ADJUSTABLE,
    CHANGES_TOKENS,
    FREE_ON_RESUME,
    NOT_INHERITED,
    PATH_OR_TEXT,
    UNSET,
    AlwaysFilled,
    Fallback,
    Filled,
    Follows,
    IfAbsent,
)

BYTE_VOCAB_SIZE = 264  # 256 bytes and 8 special tokens
GATED_ACTIVATIONS = ("swiglu", "geglu", "clamped_swiglu")

Normalization = Annotated[Literal["rmsnorm", "layernorm"], AnyCase]
Activation = Annotated[Literal["swiglu", "geglu", "clamped_swiglu", "gelu", "gelu_tanh"], AnyCase]
PositionEmbedding = Annotated[Literal["rope", "learned"], AnyCase]
LayerType = Annotated[Literal["full", "sliding", "linear"], AnyCase]
Implementation = Annotated[
    Literal["auto", "megatron", "transformers"], AnyCase, AlwaysFilled(placeholder="auto")
]
# Off unless the user or pretrained weights turn it on.
Switch = Annotated[Filled[bool], Fallback(False), IfAbsent(False)]


def _json_object(text: str | None) -> str | None:
    if text is not None and not isinstance(json.loads(text), dict):
        raise ValueError("it is not a JSON object. Leave it out")
    return text


class ModelOptions(Section):
    """The model's shape. A null is filled from `path`, `checkpoint.init_from` or the default."""

    name: Annotated[str, NOT_INHERITED] = Field(
        "tiny", description="tiny, hf, or the label of a named shape."
    )
    path: Annotated[PathText | None, NOT_INHERITED, PATH_OR_TEXT] = Field(
        None, description="A Hugging Face folder or hub id that brings weights and tokenizer."
    )
    implementation: Annotated[Implementation, NOT_INHERITED, IfAbsent("megatron")] = Field(
        "auto",
        description="Which implementation of the layers trains. auto: megatron, or "
        "transformers if the `model_type` of `path` has no family.",
    )
    trust_remote_code: Annotated[bool, NOT_INHERITED] = Field(
        False, description="On transformers' layers, run the Python code that comes with `path`."
    )
    transformers_config: Annotated[str | None, AfterValidator(_json_object)] = Field(
        None,
        description="On transformers' layers, the launcher stores the text of the model's "
        "config.json here.",
    )
    apply_adapter: Annotated[bool, NOT_INHERITED, IfAbsent(False)] = Field(
        True, description="Merge in a PEFT adapter that lies beside the weights of `path`."
    )
    adapter: Annotated[PathText | None, PATH_OR_TEXT, NOT_INHERITED] = Field(
        None, description="A PEFT adapter's folder or hub id, to merge into the weights of `path`."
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
    ffn_hidden_size: Annotated[Filled[Count], TINY_MLP_FORMERLY] = Field(
        UNSET, description="Inner width of the MLP. Default: 4 x `hidden_size`, and 2 x for tiny."
    )
    vocab_size: Count | None = Field(
        None,
        description="Rows of the embedding, before any padding. Default: that of the "
        "pretrained weights, or else the tokenizer's. A larger value adds rows to pretrained "
        "weights.",
    )
    max_positions: Annotated[Count | None, ADJUSTABLE] = Field(
        None, description="The longest row. Default: no limit under rope, else `seq_length`."
    )
    sliding_window: Annotated[Count | None, ADJUSTABLE] = Field(
        None, description="Tokens that a `sliding` layer sees, the current one included."
    )
    layer_types: Annotated[Items[LayerType] | None, ADJUSTABLE, IfAbsent(None)] = Field(
        None,
        min_length=1,
        description="Each layer's attention, as a pattern that repeats. `linear` is the gated "
        "delta net. Default: all sliding if there is a window, else all full.",
    )
    normalization: Annotated[Filled[Normalization], Fallback("rmsnorm")] = Field(
        UNSET, description="Default: rmsnorm."
    )
    norm_epsilon: Annotated[Filled[Positive], ADJUSTABLE, Fallback(1e-5)] = Field(
        UNSET, description="Default: 1e-5."
    )
    norm_zero_centered: Switch = Field(
        UNSET, description="A norm's gain is 1 plus its weight. Default: false."
    )
    post_norms: Switch = Field(
        UNSET, description="A norm after attention and after the MLP too. Default: false."
    )
    activation: Annotated[Filled[Activation], Fallback("swiglu")] = Field(
        UNSET,
        description="geglu gates with gelu_tanh; clamped_swiglu is gpt-oss's. Default: swiglu.",
    )
    activation_limit: Positive | None = Field(
        None, description="Where clamped_swiglu clamps its inputs. Default: 7."
    )
    position_embedding: Annotated[Filled[PositionEmbedding], Fallback("rope")] = Field(
        UNSET, description="Default: rope."
    )
    rope_theta: Annotated[Positive | None, ADJUSTABLE] = Field(
        None, description="Base of rope. Default: 10000."
    )
    rope_fraction: Annotated[Fraction | None, ADJUSTABLE] = Field(
        None, description="Share of each head that rope rotates. Default: 1."
    )
    rope_scaling: Annotated[RopeScaling | None, ADJUSTABLE] = Field(
        None, description="Default: none."
    )
    rope_layers: Annotated[Items[bool] | None, ADJUSTABLE, IfAbsent(None)] = Field(
        None,
        min_length=1,
        description="Whether each layer has rope, as a pattern that repeats. Default: all have.",
    )
    sliding_rope_theta: Annotated[Positive | None, ADJUSTABLE] = Field(
        None, description="Gives `sliding` layers an unscaled rope of their own, with this base."
    )
    query_growth: Annotated[Positive | None, ADJUSTABLE] = Field(
        None,
        description="Queries are multiplied by 1 + this x log(1 + position // "
        "`rope_scaling.original_max_positions`). Default: none.",
    )
    bias: Annotated[Filled[bool], Fallback(False)] = Field(
        UNSET, description="Biases in all linear layers. Default: false."
    )
    qkv_bias: Filled[bool] = Field(UNSET, description="Bias in the QKV layer. Default: `bias`.")
    qk_norm: Annotated[Filled[bool], Fallback(False)] = Field(
        UNSET, description="Normalise each query and key head. Default: false."
    )
    attention_scale: Annotated[Positive | None, ADJUSTABLE] = Field(
        None, description="Multiplies attention's scores. Default: 1 / sqrt(`head_size`)."
    )
    attention_soft_cap: Annotated[Positive | None, ADJUSTABLE] = Field(
        None, description="Bounds attention's scores with a tanh. Default: none."
    )
    attention_sinks: Switch = Field(
        UNSET, description="Each head learns a score for attending to nothing. Default: false."
    )
    attention_gate: Switch = Field(
        UNSET, description="A learned sigmoid multiplies the heads' output. Default: false."
    )
    latent_attention: LatentAttentionOptions | None = Field(None, description="Default: none.")
    indexer: Annotated[IndexerOptions | None, ADJUSTABLE] = Field(
        None, description="Default: none, so attention is dense."
    )
    gemma4: Gemma4Options | None = Field(None, description="Default: none.")
    delta_net: DeltaNetOptions | None = Field(
        None, description="Default: none, or the attention's sizes if there are `linear` layers."
    )
    scale_embeddings: Switch = Field(
        UNSET, description="Multiply the embedded tokens by sqrt(`hidden_size`). Default: false."
    )
    logit_soft_cap: Annotated[Positive | None, ADJUSTABLE] = Field(
        None, description="Bounds the logits with a tanh. Default: none."
    )
    tie_embeddings: Annotated[Filled[bool], Fallback(True)] = Field(
        UNSET, description="The output layer is the embedding. Default: true."
    )
    moe: Annotated[MoeOptions | None, ADJUSTABLE] = Field(
        None, description="Default: a dense model."
    )
    mtp: Annotated[MtpOptions | None, ADJUSTABLE] = Field(None, description="Default: none.")
    mup: MupOptions | None = Field(None, description="Default: the standard parametrisation.")
    init_std: Annotated[Positive, NOT_INHERITED] = Field(
        0.02,
        description="Standard deviation of new weights. Under `mup` it is the base model's, "
        "and 0.64 / sqrt(`base_hidden_size`) by default.",
    )
    rounding: Annotated[Literal["unbiased", "nearest"], NOT_INHERITED, IfAbsent("nearest")] = Field(
        "unbiased",
        description="How a 16-bit run rounds pretrained weights, and its adapters' outputs. "
        "nearest loses part of a fine-tune's small changes, and unbiased keeps them.",
    )
    dropout: Annotated[BelowOne, NOT_INHERITED] = Field(
        0.0, description="Dropout on embeddings and residual branches."
    )
    attention_dropout: Annotated[Filled[BelowOne], NOT_INHERITED, Follows("model.dropout")] = Field(
        UNSET, description="Dropout on attention weights. Default: `dropout`."
    )

    @property
    def is_on_transformers(self) -> bool:
        """Whether transformers' own layers train. Most keys then hold idle defaults."""
        return self.transformers_config is not None

    @property
    def layer_pattern(self) -> tuple[str, ...]:
        return self.layer_types or ("full" if self.sliding_window is None else "sliding",)

    def layer_type(self, number: int) -> str:
        return self.layer_pattern[number % len(self.layer_pattern)]

    def has_rope(self, number: int) -> bool:
        pattern = self.rope_layers or (True,)
        return self.position_embedding == "rope" and pattern[number % len(pattern)]

    @property
    def is_gated(self) -> bool:
        """Whether an MLP's first layer holds a gate beside its up matrix."""
        return self.activation in GATED_ACTIVATIONS

    @property
    def rope_width(self) -> int:
        """The values of each head that rope turns."""
        if self.latent_attention is not None:
            return self.latent_attention.rope_head_size
        return int(self.head_size * (self.rope_fraction or 0))

    @property
    def width_multiplier(self) -> float:
        """Under µP, how many times wider than the base model it is."""
        return 1.0 if self.mup is None else self.hidden_size / self.mup.base_hidden_size

    @property
    def num_mtp_layers(self) -> int:
        return 0 if self.mtp is None else self.mtp.num_layers


class TokenizerOptions(Section):
    """The tokenizer and its chat template."""

    path: Annotated[PathText | None, PATH_OR_TEXT, CHANGES_TOKENS, Follows("model.path")] = Field(
        None, description="A folder or hub id. null: the model's, else built-in bytes."
    )
    chat_template: Annotated[PathText | None, PATH_OR_TEXT, CHANGES_TOKENS] = Field(
        None, description="A Jinja file, or the template's text. null: the tokenizer's own."
    )
