"""A Hugging Face config.json to our model options and back, by its family's tables."""

import json

from pydantic import ValidationError

from launcher.errors import UserError
from launcher.families.family import Family, Json, value_of
from launcher.families.quantisation import read_quantisation
from launcher.families.registry import FAMILIES, choose_family
from launcher.families.rope_json import read_rope, write_rope
from launcher.families.wrapper import require_architecture
from launcher.files.hub import model_folder, read_json
from launcher.files.megatron_folder import TRAIN_ON, refuse_megatron_checkpoint
from launcher.options.model import ModelOptions

# A null in config.json means something for these, although transformers' default is another value.
MAY_BE_NULL = (
    *("sliding_window", "num_query_groups", "attention_soft_cap", "logit_soft_cap"),
    "latent_attention.query_rank",
)


def read_config(path_or_id: str) -> Json:
    """The model's config.json, fetched if need be."""
    folder = model_folder(path_or_id, "model.path", ["config.json"])
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise UserError(
            f"model.path: {path_or_id} is a PEFT adapter. Give it as finetune.lora.adapter to "
            "train it further, or as model.adapter to merge it into its base"
        )
    if not (folder / "config.json").exists():
        refuse_megatron_checkpoint(folder, TRAIN_ON, "model.path")
    return read_json(folder / "config.json", "model.path")


def read_shape(path_or_id: str) -> Json:
    """The fields of ModelOptions that the model's config.json decides."""
    config = read_config(path_or_id)
    try:
        return shape_from_config(config)
    except UserError as error:
        raise UserError(f"model.path: config.json of {path_or_id}: {error}") from None


def language_config(config: Json) -> Json:
    """The config.json of the language model alone, under its family's `model_type`."""
    name = config.get("model_type")
    if isinstance(name, str) and name in FAMILIES:
        return config
    wrapped = [
        (family.wrapper, family.model_type)
        for family in FAMILIES.values()
        if family.wrapper is not None and name == family.wrapper.model_type
    ]
    if wrapped:
        # One wrapper may hold the models of several families.
        wrapper, text_type = max(wrapped, key=lambda each: each[0].names_its_text(config))
        return wrapper.text_config(config, text_type)
    for family in FAMILIES.values():
        if name in family.other_model_types:
            return config | {"model_type": family.model_type}
    return config


def shape_from_config(config: Json) -> Json:
    """The fields of ModelOptions that a config.json decides. What we cannot honour is refused."""
    config = language_config(config)
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        wrappers = [each.wrapper.model_type for each in FAMILIES.values() if each.wrapper]
        known = ", ".join(dict.fromkeys([*FAMILIES, *wrappers]))
        raise UserError(
            f"model_type {name!r} is not supported. These are: {known}. A plugin can add a family"
        )
    family = FAMILIES[name]
    _refuse_unsupported(config, family)
    config = family.respelled(config)
    flat = _from_tables(config, family)
    shape = _validated(flat, family)
    for ours, (theirs, default) in family.variable_keys.items():
        if flat[ours] is None and default is not None and ours not in MAY_BE_NULL:
            raise UserError(f"{theirs} is null")
    shape = _validated(flat | family.read_config(config, shape), family)
    implied = {
        "num_query_groups": shape["num_heads"],
        "head_size": shape["hidden_size"] // shape["num_heads"],
        "ffn_hidden_size": 4 * shape["hidden_size"],
    }
    return shape | {ours: value for ours, value in implied.items() if shape.get(ours) is None}


def _refuse_unsupported(config: Json, family: Family) -> None:
    require_architecture(config, family.architecture)
    read_quantisation(config)
    if config.get("is_causal") is False:
        raise UserError("is_causal=False is not supported")
    for key, value in family.required.items():
        if config.get(key) not in (value, None):
            raise UserError(f"{key}={config[key]!r} is not supported, only {value!r}")


def _from_tables(config: Json, family: Family) -> Json:
    """By dotted key."""
    shape = {ours: config.get(*theirs) for ours, theirs in family.variable_keys.items()}
    shape |= {**family.fixed, "family": family.model_type}
    if "activation" in family.variable_keys:
        if (theirs := shape["activation"]) not in list(family.activations):
            raise UserError(f"{family.keys['activation'][0]}={theirs!r} is not supported")
        shape["activation"] = family.activations[theirs]
    if shape["position_embedding"] == "rope":
        shape |= read_rope(config, shape, family)
    return shape


def _validated(flat: Json, family: Family) -> Json:
    shape: Json = {key: value for key, value in flat.items() if "." not in key}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        if name:
            shape[section] = shape.get(section, {}) | {name: value}
    try:
        fields = ModelOptions(**shape).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        ours = ".".join(map(str, first["loc"]))
        key = family.variable_keys.get(ours, [ours])[0]
        raise UserError(f"{key}={first['input']!r}: {first['msg']}") from None
    return {name: fields[name] for name in shape}


def config_from_shape(model: ModelOptions) -> Json:
    """config.json for a model whose shape is filled in, for transformers 4 and 5 alike."""
    if model.transformers_config is not None:
        return dict(json.loads(model.transformers_config))
    family = choose_family(model)
    config: Json = {"architectures": [family.architecture], "model_type": family.model_type}
    config |= family.required
    config |= {theirs: value_of(model, ours) for ours, (theirs, _) in family.variable_keys.items()}
    if "activation" in family.variable_keys:
        names = (theirs for theirs, ours in family.activations.items() if ours == model.activation)
        config[family.keys["activation"][0]] = next(names)
    # A family without scaling may take a null `rope_scaling` for its `rope_parameters`.
    if model.position_embedding == "rope" and family.rope_methods:
        config |= write_rope(model)
    return config | family.write_config(model)
