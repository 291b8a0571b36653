"""The families by `model_type`, and which of them can hold a model."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from launcher.errors import UserError, did_you_mean
from launcher.families.family import Family, value_of
from launcher.options.keys import own_keys
from launcher.options.model import ModelOptions
from launcher.options.traits import NOT_INHERITED, Fallback

# A model without `model.family` is exported as the first of these that can hold it.
FAMILIES: dict[str, Family] = {}
FAMILIES_OF_0_1 = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt2")
# The keys of `model` that need no entry in a family's tables. Some only shape the training.
ANY_FAMILY_HOLDS = (
    *("family", "spec", "spec_fields", "moe", "activation", "max_positions"),
    *("rope_theta", "rope_fraction", "rope_scaling", "mtp", "mup"),
    *("moe.aux_loss_coeff", "moe.sequence_aux_loss_coeff", "moe.bias_update_rate"),
)

Registered = TypeVar("Registered", bound=type[Family])


def register_family(family_class: Registered) -> Registered:
    """Class decorator: import, train and export Hugging Face models of its `model_type`."""
    if "model_type" not in vars(family_class) or "architecture" not in vars(family_class):
        raise TypeError(
            f"{family_class.__name__} needs a model_type and an architecture of its own"
        )
    family = family_class()
    # A plugin may replace a built-in family, so that it outlives our adding one of that name.
    FAMILIES[family.model_type] = family
    return family_class


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        suggestion = did_you_mean(name, FAMILIES) or f" Choose from {', '.join(FAMILIES)}."
        raise UserError(
            f"model.family: {name!r} is not known.{suggestion} A family of your own needs its "
            "module in plugins. For the standard layers, leave it out."
        )
    return FAMILIES[name]


def plugin_of(name: str | None) -> str | None:
    """The module that defines the family of this name. None for a built-in one."""
    module = type(FAMILIES[name]).__module__ if name in FAMILIES else None
    return None if module is None or module.startswith(f"{__package__}.") else module


def misfits(model: ModelOptions, family: Family) -> list[str]:
    """Why the family can't hold this model, field by field."""
    needs = family.needs(model)
    reasons = [
        f"model.{ours}={value_of(model, ours)} (needs {value})"
        for ours, value in needs.items()
        if _has_section_of(model, ours) and value_of(model, ours) != value
    ]
    if (scaling := model.rope_scaling) and scaling.type not in family.rope_methods:
        methods = " or ".join(family.rope_methods) or "none"
        reasons.append(f"model.rope_scaling.type={scaling.type} (needs {methods})")
    if model.activation not in family.activations.values():
        choices = " or ".join(dict.fromkeys(family.activations.values()))
        reasons.append(f"model.activation={model.activation} (needs {choices})")
    keys = (*family.variable_keys, *family.translated)
    sections = sorted({key.partition(".")[0] for key in keys if "." in key})
    # A family that translates the experts' keys itself has both dense models and mixtures.
    if ("moe" not in sections) if model.moe else family.expert_keys:
        reasons.append(f"model.moe (needs {'a dense model' if model.moe else 'experts'})")
    if family.heads_divide_width and model.hidden_size % model.num_heads:
        reasons.append(f"model.num_heads={model.num_heads} (must divide hidden_size)")
    known = {*ANY_FAMILY_HOLDS, *family.variable_keys, *family.translated, *needs}
    if "sliding_window" in known and len(set(model.layer_pattern)) == 1 and not model.delta_net:
        known.add("layer_types")
    reasons += _unknown_settings(model, {*known, *sections}, "")
    for name in sections:
        if (section := getattr(model, name)) is not None:
            reasons += _unknown_settings(section, known, f"{name}.")
        elif name != "moe":
            reasons.append(f"a model without model.{name}")
    return reasons + family.other_misfits(model)


def _has_section_of(model: ModelOptions, key: str) -> bool:
    section, _, name = key.partition(".")
    return not name or getattr(model, section) is not None


def _unknown_settings(section: BaseModel, known: set[str], prefix: str) -> list[str]:
    """A key that the family has never heard of must be left alone, or an export would lose it."""
    values, reasons = section.model_dump(mode="json"), []
    for name, key in own_keys(type(section)).items():
        fallback = key.trait(Fallback)
        is_derived = key.is_always_filled and fallback is None
        usual = key.default if fallback is None else fallback.value
        if prefix + name in known or is_derived or key.has(NOT_INHERITED) or values[name] == usual:
            continue
        setting = name if key.section else f"{name}={values[name]}"
        reasons.append(f"model.{prefix}{setting} (needs {usual})")
    return reasons


def choose_family(model: ModelOptions) -> Family:
    """`model.family`, or the first family that can hold the model."""
    if model.is_on_transformers:
        from launcher.families.transformers_layers.describing import OwnNames

        return OwnNames(model)
    if model.family is not None:
        family = family_named(model.family)
        if reasons := misfits(model, family):
            raise UserError(f"model.family: {model.family} cannot represent {', '.join(reasons)}")
        return family
    # Without a family the model has the standard layers.
    candidates = [
        each
        for each in FAMILIES.values()
        if type(each).layer is Family.layer and not each.type_alone
    ]
    # Advice to drop the experts is no help, so a family of the same kind comes first.
    nearest = min(
        candidates,
        key=lambda each: (bool(model.moe) != bool(each.expert_keys), len(misfits(model, each))),
    )
    if reasons := misfits(model, nearest):
        raise UserError(
            f"no Hugging Face family can represent this model. The nearest, {nearest.model_type}, "
            f"cannot represent {', '.join(reasons)}"
        )
    return nearest


def without_mere_label(stored_model: Mapping[str, Any]) -> dict[str, Any]:
    """A stored `model` section, without a `family` that had no bearing on its layers.

    Release 0.1, which had no `spec_fields`, took any name and built the standard layers.
    """
    is_label = (
        "spec_fields" not in stored_model and stored_model.get("family") not in FAMILIES_OF_0_1
    )
    return {**stored_model, "family": None} if is_label else dict(stored_model)
