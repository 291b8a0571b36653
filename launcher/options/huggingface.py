"""A Hugging Face config.json to our model options and back, by one table a family. No torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.errors import UserError, did_you_mean
from launcher.files.hub import model_folder, read_json, tokenizer_folder
from launcher.options.model import ModelOptions

Json = dict[str, Any]

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "config.json",
]


@dataclass(frozen=True)
class Family:
    architecture: str
    # Our field to the key in config.json, and the value that transformers takes when it is absent.
    keys: dict[str, tuple[str, Any]]
    # Our fields that have one value in this family.
    fixed: Json
    # Their names for our activations; the first is written.
    activations: dict[str, str]
    # Keys that we can honour only at this value, which is also their default.
    required: Json = field(default_factory=dict)
    # The same as `keys`, for `model.moe`.
    expert_keys: dict[str, tuple[str, Any]] = field(default_factory=dict)


def _with(family: Family, architecture: str, fixed: Json, **keys: tuple[str, Any]) -> Family:
    """A family that differs from another in a few fields."""
    return replace(
        family,
        architecture=architecture,
        keys={name: key for name, key in family.keys.items() if name not in fixed} | keys,
        fixed={name: value for name, value in family.fixed.items() if name not in keys} | fixed,
    )


LLAMA = Family(
    "LlamaForCausalLM",
    keys={
        "num_layers": ("num_hidden_layers", 32),
        "hidden_size": ("hidden_size", 4096),
        "num_heads": ("num_attention_heads", 32),
        "num_query_groups": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "ffn_hidden_size": ("intermediate_size", 11008),
        "vocab_size": ("vocab_size", 32000),
        "max_positions": ("max_position_embeddings", 2048),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "tie_embeddings": ("tie_word_embeddings", False),
        "bias": ("mlp_bias", False),
        "qkv_bias": ("attention_bias", False),
    },
    fixed={
        "normalization": "rmsnorm",
        "position_embedding": "rope",
        "rope_fraction": 1.0,
        "qk_norm": False,
        "sliding_window": None,
    },
    activations={"silu": "swiglu", "swish": "swiglu"},
)
MISTRAL = _with(
    LLAMA,
    "MistralForCausalLM",
    {"bias": False, "qkv_bias": False},
    num_query_groups=("num_key_value_heads", 8),
    ffn_hidden_size=("intermediate_size", 14336),
    max_positions=("max_position_embeddings", 131072),
    sliding_window=("sliding_window", 4096),
)
QWEN2 = _with(
    MISTRAL,
    "Qwen2ForCausalLM",
    {"qkv_bias": True},
    num_query_groups=("num_key_value_heads", 32),
    ffn_hidden_size=("intermediate_size", 22016),
    vocab_size=("vocab_size", 151936),
    max_positions=("max_position_embeddings", 32768),
)
QWEN3 = replace(
    _with(
        QWEN2, "Qwen3ForCausalLM", {"qkv_bias": False, "qk_norm": True}, head_size=("head_dim", 128)
    ),
    required={"attention_bias": False},
)
QWEN3_MOE = replace(
    _with(
        QWEN3,
        "Qwen3MoeForCausalLM",
        {},
        num_layers=("num_hidden_layers", 24),
        hidden_size=("hidden_size", 2048),
        num_query_groups=("num_key_value_heads", 4),
        head_size=("head_dim", None),
        ffn_hidden_size=("intermediate_size", 6144),
    ),
    required={"attention_bias": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
    expert_keys={
        "num_experts": ("num_experts", 128),
        "top_k": ("num_experts_per_tok", 8),
        "ffn_hidden_size": ("moe_intermediate_size", 768),
        "normalize_top_k": ("norm_topk_prob", False),
        "aux_loss_coeff": ("router_aux_loss_coef", 0.001),
    },
)
GPT2 = Family(
    "GPT2LMHeadModel",
    keys={
        "num_layers": ("n_layer", 12),
        "hidden_size": ("n_embd", 768),
        "num_heads": ("n_head", 12),
        "ffn_hidden_size": ("n_inner", None),
        "vocab_size": ("vocab_size", 50257),
        "max_positions": ("n_positions", 1024),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "activation": ("activation_function", "gelu_new"),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    fixed={
        "normalization": "layernorm",
        "position_embedding": "learned",
        "bias": True,
        "qkv_bias": True,
        "qk_norm": False,
        "sliding_window": None,
    },
    activations={"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"},
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
)
# By `model_type`. A model without a family is exported as the first that can hold it.
FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "gpt2": GPT2,
}
LLAMA3_KEYS = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_positions": "original_max_position_embeddings",
}


def read_config(path_or_id: str) -> Json:
    folder = model_folder(path_or_id, "model.path", ["config.json"])
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise UserError(f"model.path: {path_or_id} is a PEFT adapter. Merge it into its base first")
    return read_json(folder / "config.json", "model.path")


def read_shape(path_or_id: str) -> Json:
    """The fields of ModelOptions that the model's config.json decides."""
    config = read_config(path_or_id)
    try:
        return shape_from_config(config)
    except UserError as error:
        raise UserError(f"model.path: config.json of {path_or_id}: {error}") from None


def shape_from_config(config: Json) -> Json:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise UserError(f"model_type {name!r} is not supported. These are: {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    _refuse_unsupported(config, family)
    if "num_local_experts" in config:  # transformers 5 saves it under this name
        config = config | {"num_experts": config["num_local_experts"]}
    shape = {ours: config.get(*theirs) for ours, theirs in family.keys.items()} | family.fixed
    shape["family"] = name
    if str(shape["activation"]) not in family.activations:
        raise UserError(f"{family.keys['activation'][0]}={shape['activation']!r} is not supported")
    shape["activation"] = family.activations[shape["activation"]]
    if name == "llama" and shape["bias"] != shape["qkv_bias"]:
        raise UserError("attention_bias and mlp_bias are supported only when they are equal")
    if family.expert_keys:
        shape["moe"] = {ours: config.get(*theirs) for ours, theirs in family.expert_keys.items()}
    if shape["position_embedding"] == "rope":
        shape |= _read_rope(config, shape["max_positions"])
    shape = _validated(shape, family)
    for ours, (theirs, default) in family.keys.items():
        may_be_null = default is None or ours in ("sliding_window", "num_query_groups")
        if shape[ours] is None and not may_be_null:
            raise UserError(f"{theirs} is null")
    if name.startswith("qwen") and not _has_sliding_layer(config, name, shape["num_layers"]):
        shape["sliding_window"] = None
    implied = {
        "num_query_groups": shape["num_heads"],
        "head_size": shape["hidden_size"] // shape["num_heads"],
        "ffn_hidden_size": 4 * shape["hidden_size"],
    }
    return shape | {ours: value for ours, value in implied.items() if shape.get(ours) is None}


def _refuse_unsupported(config: Json, family: Family) -> None:
    if (config.get("architectures") or [family.architecture]) != [family.architecture]:
        raise UserError(
            f"architectures={config['architectures']} is not supported, only {family.architecture}"
        )
    if config.get("quantization_config"):
        raise UserError("quantization_config is not supported. Use the unquantised model")
    if config.get("is_causal") is False:
        raise UserError("is_causal=False is not supported")
    for key, value in family.required.items():
        if config.get(key) not in (value, None):
            raise UserError(f"{key}={config[key]!r} is not supported, only {value!r}")


def _validated(shape: Json, family: Family) -> Json:
    try:
        fields = ModelOptions(**shape).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        keys = family.expert_keys if first["loc"][0] == "moe" else family.keys
        key = keys.get(str(first["loc"][-1]), [".".join(map(str, first["loc"]))])[0]
        raise UserError(f"{key}={first['input']!r}: {first['msg']}") from None
    return {name: fields[name] for name in shape}


def _read_rope(config: Json, max_positions: Any) -> Json:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; 5 writes `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UserError(f"{key} is supported only as one set of numbers for all layers")
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise UserError("partial_rotary_factor is not supported in this family")
    kind = rope.get("rope_type", rope.get("type", "default"))
    scaling: Json | None = None
    if kind == "linear":
        scaling = {"type": kind, "factor": rope.get("factor")}
    elif kind == "llama3":
        rope = {"original_max_position_embeddings": max_positions} | rope
        scaling = {"type": kind, "factor": rope.get("factor")}
        scaling |= {ours: rope.get(theirs) for ours, theirs in LLAMA3_KEYS.items()}
    elif kind != "default":
        raise UserError(f"{key}.rope_type={kind!r} is not supported, only llama3 and linear")
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    return {"rope_theta": theta, "rope_scaling": scaling}


def _has_sliding_layer(config: Json, name: str, num_layers: int) -> bool:
    if not config.get("use_sliding_window"):
        return False
    if name == "qwen3_moe":
        return True
    if isinstance(config.get("layer_types"), list):
        return "sliding_attention" in config["layer_types"]
    first_sliding = config.get("max_window_layers", 28)
    return not isinstance(first_sliding, int) or first_sliding < num_layers


def misfits(model: ModelOptions, name: str) -> list[str]:
    """Why the family can't hold this model, field by field."""
    family = FAMILIES[name]
    assert model.hidden_size and model.num_heads
    needed = dict(family.fixed)
    if name == "llama":
        needed["qkv_bias"] = model.bias
    if name == "gpt2":
        needed["num_query_groups"] = model.num_heads
        needed["head_size"] = model.hidden_size // model.num_heads
    reasons = [
        f"model.{ours}={getattr(model, ours)} (needs {value})"
        for ours, value in needed.items()
        if getattr(model, ours) != value
    ]
    if model.activation not in family.activations.values():
        choices = " or ".join(dict.fromkeys(family.activations.values()))
        reasons.append(f"model.activation={model.activation} (needs {choices})")
    if bool(model.moe) != bool(family.expert_keys):
        reasons.append(f"model.moe (needs {'a dense model' if model.moe else 'experts'})")
    if name in ("llama", "gpt2") and model.hidden_size % model.num_heads:
        reasons.append(f"model.num_heads={model.num_heads} (must divide hidden_size)")
    return reasons


def choose_family(model: ModelOptions) -> str:
    """`model.family`, or the first family that can hold the model."""
    if model.family and model.family not in FAMILIES:
        suggestion = did_you_mean(model.family, FAMILIES) or f" Choose from {', '.join(FAMILIES)}."
        raise UserError(f"model.family: {model.family!r} is not known.{suggestion}")
    reasons = {name: misfits(model, name) for name in FAMILIES if model.family in (None, name)}
    # Advice to drop the experts is no help, so a family of the same kind comes first.
    nearest = min(
        reasons,
        key=lambda name: (bool(model.moe) != bool(FAMILIES[name].expert_keys), len(reasons[name])),
    )
    if not reasons[nearest]:
        return nearest
    if model.family:
        raise UserError(f"model.family: {nearest} can't hold {', '.join(reasons[nearest])}")
    raise UserError(
        "no Hugging Face family can hold this model. "
        f"The nearest, {nearest}, can't hold {', '.join(reasons[nearest])}"
    )


def config_from_shape(model: ModelOptions) -> Json:
    """config.json for a model whose shape is filled in, for transformers 4 and 5 alike."""
    name = choose_family(model)
    family = FAMILIES[name]
    config = {"architectures": [family.architecture], "model_type": name, **family.required}
    config |= {theirs: getattr(model, ours) for ours, (theirs, _) in family.keys.items()}
    config |= {theirs: getattr(model.moe, ours) for ours, (theirs, _) in family.expert_keys.items()}
    config[family.keys["activation"][0]] = next(
        theirs for theirs, ours in family.activations.items() if ours == model.activation
    )
    if model.moe and model.moe.ffn_hidden_size is None:
        config["moe_intermediate_size"] = model.ffn_hidden_size
    if name.startswith("qwen"):
        config["use_sliding_window"] = model.sliding_window is not None
    if model.position_embedding == "rope":
        config |= {"rope_theta": model.rope_theta, "rope_scaling": None}
    if scaling := model.rope_scaling:
        keys = LLAMA3_KEYS if scaling.type == "llama3" else {}
        config["rope_scaling"] = {"rope_type": scaling.type, "factor": scaling.factor} | {
            theirs: getattr(scaling, ours) for ours, theirs in keys.items()
        }
    return config


def tokenizer_size(path_or_id: str, key: str = "tokenizer.path") -> int:
    """One more than the largest token id, added tokens included."""
    folder = tokenizer_folder(path_or_id, key)
    if not (folder / "tokenizer.json").exists():
        return _size_by_loading(folder, key)
    document = read_json(folder / "tokenizer.json", key)
    settings = folder / "tokenizer_config.json"
    added = read_json(settings, key).get("added_tokens_decoder") if settings.exists() else None
    try:
        vocabulary = document["model"]["vocab"]
        ids = [max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1]
        ids += [token["id"] for token in document.get("added_tokens") or ()]
        return 1 + max(*ids, *map(int, added or ()), 0)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{key}: {folder / 'tokenizer.json'} is not a tokenizer") from error


def _size_by_loading(folder: Path, key: str) -> int:
    """Older formats need transformers itself, which takes seconds."""
    if not any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
        raise UserError(f"{key}: {folder} has no tokenizer.json")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"{key}: the tokenizer in {folder} can't be loaded: {error}") from error
    return 1 + max(tokenizer.get_vocab().values())
