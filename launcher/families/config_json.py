"""A Hugging Face config.json to our model options and back, by its family's tables."""

from pydantic import ValidationError

from launcher.errors import UserError
from launcher.families.family import Family, Json
from launcher.families.registry import FAMILIES, choose_family
from launcher.files.hub import model_folder, read_json
from launcher.options.model import ModelOptions

LLAMA3_KEYS = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_positions": "original_max_position_embeddings",
}


def read_config(path_or_id: str) -> Json:
    """The model's config.json, fetched if need be."""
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
    """The fields of ModelOptions that a config.json decides. What we cannot honour is refused."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise UserError(
            f"model_type {name!r} is not supported. These are: {', '.join(FAMILIES)}. "
            "A plugin can add a family"
        )
    family = FAMILIES[name]
    _refuse_unsupported(config, family)
    respelled = family.other_spellings.items()
    config = config | {usual: config[other] for other, usual in respelled if other in config}
    shape = _validated(_from_tables(config, family), family)
    for ours, (theirs, default) in family.variable_keys.items():
        may_be_null = default is None or ours in ("sliding_window", "num_query_groups")
        if shape[ours] is None and not may_be_null:
            raise UserError(f"{theirs} is null")
    shape |= family.read_config(config, shape)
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


def _from_tables(config: Json, family: Family) -> Json:
    shape = {ours: config.get(*theirs) for ours, theirs in family.keys.items()}
    shape |= {**family.fixed, "family": family.model_type}
    if "activation" in family.variable_keys:
        if (theirs := shape["activation"]) not in list(family.activations):
            raise UserError(f"{family.keys['activation'][0]}={theirs!r} is not supported")
        shape["activation"] = family.activations[theirs]
    if family.expert_keys:
        shape["moe"] = {ours: config.get(*theirs) for ours, theirs in family.expert_keys.items()}
    if shape["position_embedding"] == "rope":
        shape |= _read_rope(config, shape)
    return shape


def _validated(shape: Json, family: Family) -> Json:
    try:
        fields = ModelOptions(**shape).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        keys = family.expert_keys if first["loc"][0] == "moe" else family.keys
        key = keys.get(str(first["loc"][-1]), [".".join(map(str, first["loc"]))])[0]
        raise UserError(f"{key}={first['input']!r}: {first['msg']}") from None
    return {name: fields[name] for name in shape}


def _read_rope(config: Json, shape: Json) -> Json:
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
        rope = {"original_max_position_embeddings": shape["max_positions"]} | rope
        scaling = {"type": kind, "factor": rope.get("factor")}
        scaling |= {ours: rope.get(theirs) for ours, theirs in LLAMA3_KEYS.items()}
    elif kind != "default":
        raise UserError(f"{key}.rope_type={kind!r} is not supported, only llama3 and linear")
    # A family's tables may give it another name or another default.
    theta = rope.get("rope_theta") or shape.get("rope_theta") or config.get("rope_theta") or 10000.0
    return {"rope_theta": theta, "rope_scaling": scaling}


def config_from_shape(model: ModelOptions) -> Json:
    """config.json for a model whose shape is filled in, for transformers 4 and 5 alike."""
    family = choose_family(model)
    config: Json = {"architectures": [family.architecture], "model_type": family.model_type}
    config |= family.required
    config |= {theirs: getattr(model, ours) for ours, (theirs, _) in family.variable_keys.items()}
    config |= {theirs: getattr(model.moe, ours) for ours, (theirs, _) in family.expert_keys.items()}
    if "activation" in family.variable_keys:
        names = (theirs for theirs, ours in family.activations.items() if ours == model.activation)
        config[family.keys["activation"][0]] = next(names)
    if model.position_embedding == "rope":
        config |= {"rope_theta": model.rope_theta, "rope_scaling": None}
    if scaling := model.rope_scaling:
        keys = LLAMA3_KEYS if scaling.type == "llama3" else {}
        config["rope_scaling"] = {"rope_type": scaling.type, "factor": scaling.factor} | {
            theirs: getattr(scaling, ours) for ours, theirs in keys.items()
        }
    return config | family.write_config(model)
