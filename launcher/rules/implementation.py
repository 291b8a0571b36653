"""Chooses between our layers and transformers' own, and refuses what those cannot do."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import UserError
from launcher.families.config_json import language_config, read_config
from launcher.families.describing import describe
from launcher.families.quantisation import KEY as QUANTISATION
from launcher.families.registry import FAMILIES
from launcher.families.tensors import Role
from launcher.options.finetune import LoraOptions
from launcher.options.keys import own_keys
from launcher.options.model import ModelOptions
from launcher.rules.draft import Draft, UndecidedError
from launcher.rules.megatron.consequences import is_default
from launcher.store.manifest import checkpoint_folders, resumed_manifest

KEY = "model.implementation"
ON_ITS_LAYERS = "on transformers' layers (model.implementation=transformers)"
# The keys of `model` that have an effect there, beside those of its shape.
USED_KEYS = (
    *("name", "path", "implementation", "trust_remote_code", "transformers_config"),
    *("apply_adapter", "adapter", "rounding"),
)
SHAPE_KEYS = ("num_layers", "hidden_size", "num_heads", "vocab_size", "max_positions")
WHOLE_MODEL = "each rank holds the whole model. Use data parallelism (parallel.nproc)"
# Each key, a value of it that is refused, and why. None: any but its default.
REFUSED: tuple[tuple[str, Any, str], ...] = (
    *((f"parallel.{name}", None, WHOLE_MODEL) for name in ("tensor", "pipeline", "context")),
    ("parallel.expert", None, WHOLE_MODEL),
    (
        "parallel.overlap_param_gather",
        None,
        "a layer could read a weight before its all-gather ends. Set it to false",
    ),
    ("train.precision", "fp8", "there are no FP8 matmuls. Use bf16"),
    ("train.recompute", "selective", "only whole layers can be recomputed. Use full"),
    ("train.compile", True, "nothing is compiled. Use auto or false"),
)


def takes_transformers_layers(draft: Draft, has_shape: bool) -> bool:
    """For a config whose `model.path` gives its shape. If so, its config.json is taken over."""
    model, path = draft.model, str(draft.model.path)
    is_chosen = model.implementation == "transformers"
    if model.implementation == "auto":
        is_chosen = _began_on_them(draft)
        # With a shape given, our layers can read a model whose type is only another label.
        with suppress(UserError):
            name = language_config(read_config(path)).get("model_type")
            is_chosen |= not (has_shape or str(name) in FAMILIES)
    if not is_chosen:
        return False
    try:
        text = _config_text(model, read_config(path))
    except UserError as error:
        draft.problems.append(f"{str(error).rstrip('.')}.")
        raise UndecidedError("model") from error
    if model.implementation == "auto":
        draft.warnings.append(
            f"{KEY}: auto has picked transformers' own layers for this "
            f"{json.loads(text)['model_type']}. They train without tensor, pipeline, context or "
            "expert parallelism, and train.compile is off."
        )
    draft.fill("model.transformers_config", text)
    return True


def advice_on(path: str) -> str:
    """To follow our refusal of a model's config.json."""
    with suppress(UserError):
        if not read_config(path).get(QUANTISATION):
            return f". {KEY}=transformers may take it"
    return ""


def _began_on_them(draft: Draft) -> bool:
    """A run stays on them, though a later release or a plugin brings a family for its model."""
    with suppress(UserError):
        if draft.run_dir is not None and checkpoint_folders(Path(draft.run_dir)):
            saved = resumed_manifest(Path(draft.run_dir)).config["model"]
            return saved.get("implementation") == "transformers"
    return False


def _config_text(model: ModelOptions, config: dict[str, Any]) -> str:
    """Of a multimodal model that transformers loads as its language model, that one's alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    from launcher.families.transformers_layers.building import skeleton

    if config.get(QUANTISATION):
        raise UserError(f"model.path: quantised weights cannot be trained {ON_ITS_LAYERS}")
    if config.get("is_encoder_decoder"):
        raise UserError(f"model.path: {model.path} has an encoder, and only decoders are trained")
    text = json.dumps(config, sort_keys=True)
    built = skeleton(model.model_copy(update={"transformers_config": text}))
    name, listed = type(built).__name__, config.get("architectures") or []
    if "text_config" in config and "text_config" not in built.config.sub_configs:
        if type(built.config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            config = json.loads(built.config.to_json_string())
    elif listed and not str(listed[0]).endswith((name, "ForCausalLM", "LMHeadModel")):
        raise UserError(f"model.path: architectures={listed} is not supported, only {name}")
    return json.dumps(config | {"architectures": [name]}, sort_keys=True)


def fill_implementation(draft: Draft) -> None:
    """Once any first weights have had their say."""
    model = draft.model
    found = "megatron" if model.transformers_config is None else "transformers"
    if model.implementation not in ("auto", found):
        cause = (
            "it needs a Hugging Face model as model.path, or a run that was trained on "
            "transformers' layers"
        )
        if found == "transformers":
            cause = (
                "these weights were trained on transformers' layers. Export that run, and give "
                "the export as model.path"
            )
        draft.refuse(KEY, cause)
    draft.set(KEY, found)
    if found == "megatron":
        if model.trust_remote_code:
            draft.refuse("model.trust_remote_code", f"it has an effect only {ON_ITS_LAYERS}")
        return
    if not draft.is_pretrained:
        draft.refuse("model.transformers_config", "it comes with the weights of model.path")
    from launcher.families.transformers_layers.describing import shape_of

    try:
        shape = shape_of(model)
    except UserError as error:
        draft.problems.append(f"{str(error).rstrip('.')}.")
        raise UndecidedError("model") from error
    kept = {name: getattr(model, name) for name in USED_KEYS}
    draft.set("model", ModelOptions.model_validate(kept | shape | {"implementation": found}))


def refuse_unread_keys(draft: Draft, typed: ModelOptions) -> None:
    """`typed` is the section as it was given. A stored one has all that the rules fill in."""
    if not draft.model.is_on_transformers:
        return
    for name, key in own_keys(ModelOptions).items():
        value, accepted = getattr(typed, name), [None, key.default]
        if typed.is_on_transformers or name in SHAPE_KEYS:
            accepted.append(getattr(draft.model, name))
        is_idle = name == "mtp" and not typed.num_mtp_layers
        if value not in accepted and name not in USED_KEYS and not is_idle:
            draft.refuse(f"model.{name}", f"it has no effect {ON_ITS_LAYERS}. Leave it out")


def check_transformers_layers(draft: Draft) -> None:
    """A refused key gets its default, so that the later rules do not give advice on it."""
    if draft.known(KEY) != "transformers":
        return
    for key, refused, reason in REFUSED:
        if draft.is_changed(key) and refused in (None, draft.get(key)):
            draft.refuse(key, f"{ON_ITS_LAYERS}, {reason}")
            section, _, name = key.partition(".")
            draft.set(key, type(draft.get(section)).model_fields[name].default)
    for name, value in draft.megatron.items():
        if name != "deterministic_mode" and not is_default(name, value):
            draft.refuse(f"megatron.{name}", f"it has no effect {ON_ITS_LAYERS}")
    if draft.known("dataset.reset_attention_mask") != draft.known("dataset.reset_position_ids"):
        draft.refuse(
            "dataset.reset_position_ids",
            f"{ON_ITS_LAYERS}, it must equal dataset.reset_attention_mask",
        )
    if (lora := draft.finetune.lora) is not None:
        _check_adapters(draft, lora)


def _check_adapters(draft: Draft, lora: LoraOptions) -> None:
    if set(lora.targets) != set(LoraOptions().targets):
        reason = "every linear layer gets an adapter. Leave it out"
        return draft.refuse("finetune.lora.targets", f"{ON_ITS_LAYERS}, {reason}")
    description = describe(draft.model, lora)
    roles = {each.role for each in description.tensors.values()}
    if Role.ADAPTER not in roles:
        draft.refuse("finetune.lora", "this model's layers have no nn.Linear to adapt")
    for name, role in ("router", Role.ROUTER), ("norms", Role.NORM):
        if name in (lora.also_train or ()) and role not in roles:
            draft.refuse("finetune.lora.also_train", f"found no {name} among this model's tensors")
