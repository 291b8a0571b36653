"""Every parameter's global name and full shape, from the config alone. No torch."""

from launcher.errors import UserError
from launcher.options.finetune import LoraOptions
from launcher.options.model import ModelOptions

Shapes = dict[str, tuple[int, ...]]


def known_size(model: ModelOptions, key: str) -> int:
    """One of the sizes that `Config` fills in."""
    size: int | None = getattr(model, key)
    if size is None:
        raise UserError(
            f"model.{key}: not known, because the model or its tokenizer can't be read here. "
            f"Give model.{key}=N."
        )
    return size


def _norm(model: ModelOptions, name: str, width: int) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (width,)}
    if model.normalization == "layernorm":
        shapes[f"{name}.bias"] = (width,)
    return shapes


def _linear(
    name: str, rows: int, columns: int, bias: bool | None, lora: LoraOptions | None
) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (rows, columns)}
    if bias:
        shapes[f"{name}.bias"] = (rows,)
    if lora and name.rpartition(".")[2] in lora.targets:
        shapes[f"{name}.lora_a"] = (lora.rank, columns)
        shapes[f"{name}.lora_b"] = (rows, lora.rank)
    return shapes


def inner_width(model: ModelOptions) -> int:
    """The inner width of the MLP, or of one expert."""
    return (model.moe and model.moe.ffn_hidden_size) or known_size(model, "ffn_hidden_size")


def mlp_shapes(model: ModelOptions, lora: LoraOptions | None = None) -> Shapes:
    """One MLP or expert, named from inside it."""
    hidden, inner = known_size(model, "hidden_size"), inner_width(model)
    first_rows = 2 * inner if model.activation == "swiglu" else inner
    return {
        **_linear("linear_fc1", first_rows, hidden, model.bias, lora),
        **_linear("linear_fc2", hidden, inner, model.bias, lora),
    }


def layer_shapes(model: ModelOptions, lora: LoraOptions | None = None) -> Shapes:
    """One layer without its MLP or experts, named from inside it."""
    hidden, head = known_size(model, "hidden_size"), known_size(model, "head_size")
    heads, groups = known_size(model, "num_heads"), known_size(model, "num_query_groups")
    qkv_rows = (heads + 2 * groups) * head
    shapes = _norm(model, "input_layernorm", hidden)
    shapes |= _linear("self_attention.linear_qkv", qkv_rows, hidden, model.qkv_bias, lora)
    if model.qk_norm:
        shapes |= _norm(model, "self_attention.q_layernorm", head)
        shapes |= _norm(model, "self_attention.k_layernorm", head)
    shapes |= _linear("self_attention.linear_proj", hidden, heads * head, model.bias, lora)
    shapes |= _norm(model, "pre_mlp_layernorm", hidden)
    if model.moe:
        shapes["mlp.router.weight"] = (model.moe.num_experts, hidden)
    return shapes


def parameter_shapes(model: ModelOptions, lora: LoraOptions | None = None) -> Shapes:
    """The whole model: a tied weight once, and no rows of vocabulary padding."""
    hidden, vocabulary = known_size(model, "hidden_size"), known_size(model, "vocab_size")
    shapes: Shapes = {"embedding.word_embeddings.weight": (vocabulary, hidden)}
    if model.position_embedding == "learned":
        positions = known_size(model, "max_positions")
        shapes["embedding.position_embeddings.weight"] = (positions, hidden)
    layer, mlp = layer_shapes(model, lora), mlp_shapes(model, lora)
    mlps = [f"mlp.experts.{n}" for n in range(model.moe.num_experts)] if model.moe else ["mlp"]
    layer |= {f"{prefix}.{name}": shape for prefix in mlps for name, shape in mlp.items()}
    for index in range(known_size(model, "num_layers")):
        shapes |= {f"decoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes |= _norm(model, "decoder.final_layernorm", hidden)
    if not model.tie_embeddings:
        shapes["output_layer.weight"] = (vocabulary, hidden)
    return shapes


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))
