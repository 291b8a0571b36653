"""What a PEFT adapter from elsewhere says of a run: its base, its tokenizer and its LoRA keys."""

import math
import os
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open

from launcher.errors import UserError
from launcher.families.describing import describe
from launcher.families.description import MTP_LAYERS
from launcher.families.registry import choose_family
from launcher.families.tensors import ALSO_TRAINED_ROLES, SKIPPED, TensorSpec
from launcher.files.hub import model_folder
from launcher.files.peft import adapter_file, adapter_settings, was_trained_on_nf4
from launcher.options.base import BelowOne, Count, Positive
from launcher.options.finetune import LoraOptions
from launcher.rules.draft import Draft

KEY = "finetune.lora.adapter"
TOKENIZER_SETTINGS = "tokenizer_config.json"
# The modules that PEFT names in the factors of stacked experts.
STACK_WRAPPERS = {"experts", "base_layer"}


class PeftSettings(BaseModel):
    """The numbers in adapter_config.json, with PEFT's defaults."""

    r: Count = 8
    lora_alpha: Positive = Field(8, allow_inf_nan=False)
    lora_dropout: BelowOne = 0
    use_rslora: bool | None = False
    rank_pattern: dict[str, Count] | None = None


def fill_base(draft: Draft) -> None:
    """As PEFT's AutoPeftModel and AutoPeftTokenizer find them."""
    lora = draft.finetune.lora
    if draft.model.adapter and draft.checkpoint.init_from:
        draft.refuse(
            "model.adapter",
            "checkpoint.init_from also gives the first weights. Leave one of the two out",
        )
    named = {KEY: lora.adapter if lora else None, "model.adapter": draft.model.adapter}
    for key, path in named.items():
        if path is None or (draft.is_pretrained and draft.tokenizer.path):
            continue
        try:
            settings = adapter_settings(path, key)
            if (model_folder(path, key, [TOKENIZER_SETTINGS]) / TOKENIZER_SETTINGS).exists():
                draft.fill("tokenizer.path", path)
            if not draft.is_pretrained:
                draft.set("model.path", _base_of(settings))
        except UserError as error:
            draft.refuse(key, str(error).removeprefix(f"{key}: "))


def _base_of(settings: dict[str, Any]) -> str:
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not isinstance(base, str) or not base or not base.isprintable():
        raise UserError("the adapter names no base model. Give model.path")
    if revision not in (None, "main"):
        raise UserError(
            f"its base is revision {revision!r} of {base}. Download that revision, and give its "
            "folder as model.path"
        )
    try:
        model_folder(base, "its base model", ["config.json"])
    except UserError as error:
        raise UserError(f"{str(error).rstrip('.')}. Give it as model.path") from None
    return os.path.abspath(base) if os.path.isdir(base) else base


def fill_lora(draft: Draft) -> None:
    """The weights' reader holds every tensor of the adapter to these keys."""
    if (lora := draft.finetune.lora) is None:
        return
    if draft.model.spec and (lora.adapter or lora.separate_parts):
        key = KEY if lora.adapter else "finetune.lora.separate_parts"
        return draft.refuse(key, "Hugging Face has no names for the layers of a model.spec")
    # A saved config has every key, and stands without the adapter.
    is_complete = lora.separate_parts and lora.model_fields_set >= {*LoraOptions.model_fields}
    # The model's tensors can be listed only once its shape has no problem.
    if lora.adapter is None or is_complete or draft.problems:
        return
    try:
        settings = PeftSettings(**adapter_settings(lora.adapter, KEY))
        with safe_open(path := adapter_file(lora.adapter, KEY), framework="numpy") as file:
            theirs = _trained_tensors(draft, file.keys())
        if "base_precision" not in lora.model_fields_set and was_trained_on_nf4(path, KEY):
            theirs["base_precision"] = "nf4"
    except ValidationError as error:
        first = error.errors()[0]
        return draft.refuse(KEY, f"its {first['loc'][0]} is {first['input']!r}")
    except (OSError, SafetensorError) as error:
        return draft.refuse(KEY, f"its weights are truncated or damaged: {error}")
    except UserError as error:
        return draft.refuse(KEY, str(error).removeprefix(f"{KEY}: ").rstrip("."))
    # Narrower factors are padded with zeros, which get no gradient.
    rank = max([settings.r, *(settings.rank_pattern or {}).values()])
    divisor = math.sqrt(settings.r) if settings.use_rslora else settings.r
    theirs |= {"rank": rank, "alpha": settings.lora_alpha * rank / divisor, "separate_parts": True}
    for name, value in theirs.items():
        key = f"finetune.lora.{name}"
        if draft.is_changed(key) and _unordered(draft.get(key)) != _unordered(value):
            draft.refuse(key, f"the adapter has {value}. Leave it out")
        draft.set(key, value)
    # An objective on whole answers takes no dropout.
    if "dropout" not in lora.model_fields_set and not draft.finetune.scores_rows:
        draft.set("finetune.lora.dropout", float(settings.lora_dropout))


def check_parts(draft: Draft) -> None:
    if (lora := draft.finetune.lora) is None:
        return
    key, model = "finetune.lora.skipped_parts", draft.model
    if lora.skipped_parts and (lora.adapter or not lora.separate_parts):
        return draft.refuse(key, "it needs finetune.lora.separate_parts=true, and new adapters")
    if not lora.separate_parts or draft.problems or model.vocab_size is None:
        return
    try:
        family = choose_family(model)
    except UserError as error:
        return draft.refuse(
            "finetune.lora.separate_parts",
            f"it needs a model that can be exported to Hugging Face. {error}",
        )
    parts: set[str] = set()
    for tensor in _base_tensors(draft, lora):
        if tensor.lora_parts and tensor.lora_target in lora.targets:
            parts.update(family.stored_as(tensor).modules)
            if set(tensor.lora_parts) == {SKIPPED}:
                return draft.refuse(key, f"leave {tensor.lora_target} out of finetune.lora.targets")
    # Those of a routed expert are one tensor in transformers too.
    parts -= {"gate_proj", "up_proj"} if model.moe else set()
    if odd := [name for name in lora.skipped_parts or () if name not in parts]:
        draft.refuse(key, f"{odd[0]} is not a separate part of any layer in finetune.lora.targets")


def _base_tensors(draft: Draft, lora: LoraOptions | None) -> list[TensorSpec]:
    """Those that PEFT has a name for."""
    tensors = describe(draft.model, lora).base_tensors.values()
    return [each for each in tensors if not each.name.startswith(f"{MTP_LAYERS}.")]


def _unordered(value: Any) -> Any:
    return set(value) if isinstance(value, tuple) else value


def _trained_tensors(draft: Draft, keys: list[str]) -> dict[str, Any]:
    """`targets` and `also_train`, by the ends of the names in the adapter's file."""
    family, every_target = choose_family(draft.model), LoraOptions().targets
    adapted = {key.split(".")[-3] for key in keys if key.endswith(".lora_A.weight")}
    wholes = [key for key in keys if ".lora_" not in key]
    targets = {"linear_fc1", "linear_fc2"} if adapted & STACK_WRAPPERS else set()
    roles = set()
    for tensor in _base_tensors(draft, None):
        for name in map(family.renamed, family.stored_as(tensor).names):
            if tensor.lora_target and name.split(".")[-2] in adapted:
                targets.add(tensor.lora_target)
            if any(key.endswith(f".{name.removeprefix(family.prefix)}") for key in wholes):
                roles.add(tensor.role)
    if draft.model.is_on_transformers or not targets:
        targets = set(every_target)
    return {
        "targets": tuple(each for each in every_target if each in targets),
        "also_train": tuple(name for name, role in ALSO_TRAINED_ROLES.items() if role in roles)
        or None,
    }
