"""Checks the `megatron` section against the allow-list and the installed release."""

from typing import Any

from launcher.errors import did_you_mean
from launcher.rules.draft import Draft
from launcher.rules.megatron.allowed import ALLOWED
from launcher.rules.megatron.consequences import is_default, is_on
from launcher.rules.megatron.field import MegatronField, Otherwise
from launcher.rules.megatron.installed import installed_fields
from launcher.rules.megatron.reserved import (
    DECIDED_BY_THE_LOOP,
    KEY_OF_BLOCK,
    KEY_THAT_SETS,
    OUTSIDE_THE_LAYERS,
)


def check_fields(draft: Draft) -> None:
    section = draft.megatron
    problems = {name: _problem_alone(name, value) for name, value in section.items()}
    draft.problems += [f"megatron.{name}: {text}" for name, text in problems.items() if text]
    valid = [name for name in section if not problems[name]]
    _check_undeclared(draft, [name for name in valid if name not in ALLOWED])
    _check_declared(draft)
    # A condition may read another field's value.
    if not any(problems[name] for name in section if name in ALLOWED):
        for name in valid:
            if name in ALLOWED and not is_default(name, section[name]):
                _check_needs(draft, ALLOWED[name], section[name])
        _warn_of_ignored_weighting(draft)


def _problem_alone(name: str, value: Any) -> str | None:
    """What is wrong with a field, whatever the rest of the config says."""
    if problem := _problem_with_name(name):
        return problem
    installed, allowed = installed_fields()[name], ALLOWED.get(name)
    if allowed and not allowed.values.accepts(value) and not is_default(name, value):
        return f"{value!r} is not {allowed.values.text}."
    if not installed.accepts(value):
        return f"{value!r} is not a {installed.type_text}."
    if name in OUTSIDE_THE_LAYERS and not is_default(name, value):
        return "it adds to the model outside its layers. Set model.mtp.num_layers instead."
    return None


def _problem_with_name(name: str) -> str | None:
    if name not in installed_fields():
        hint = did_you_mean(name, installed_fields(), prefix="megatron.")
        return f"the installed Megatron has no such field.{hint}"
    if name in KEY_THAT_SETS:
        return f"set {KEY_THAT_SETS[name]} instead."
    if name in DECIDED_BY_THE_LOOP:
        return "the launcher's own loop decides this, so it would have no effect. Leave it out."
    return None


def _check_undeclared(draft: Draft, names: list[str]) -> None:
    """Of the fields outside the allow-list."""
    declared = draft.model.spec_fields or ()
    unread = []
    for name in names:
        value = draft.megatron[name]
        if name in declared or is_default(name, value):
            continue
        if name == "transformer_impl" and installed_fields()[name].has_default(value):
            draft.warnings.append(f"megatron.{name} has no effect: the layer spec decides this.")
        else:
            unread.append(name)
    override = f"'model.spec_fields=[{','.join([*declared, *unread])}]'"
    if draft.model.spec is None:
        advice = f"To use it, supply your own layers through model.spec, and add {override}"
    else:
        advice = f"If the layers of {draft.model.spec} read it, add {override}. If not, remove it"
    for name in unread:
        ours = f" (they read {KEY_OF_BLOCK[name]})" if name in KEY_OF_BLOCK else ""
        draft.refuse(f"megatron.{name}", f"the built-in layers do not read it{ours}. {advice}")


def _check_declared(draft: Draft) -> None:
    if draft.model.spec_fields and draft.model.spec is None:
        draft.refuse("model.spec_fields", "it needs model.spec")
    for name in draft.model.spec_fields or ():
        if problem := _problem_with_name(name):
            draft.problems.append(f"model.spec_fields: {name}: {problem}")


def _check_needs(draft: Draft, field: MegatronField, value: Any) -> None:
    is_megatrons_default = installed_fields()[field.name].has_default(value)
    lacking = []
    for need in field.needs:
        if need.holds(draft, value):
            continue
        reason = need.reason or f"it needs {need.text}"
        is_refused = need.otherwise is Otherwise.REFUSED and not is_megatrons_default
        if is_refused or need.otherwise is Otherwise.FAILS:
            draft.refuse(f"megatron.{field.name}", reason)
            return
        lacking.append(reason)
    if field.is_off(value):
        lacking.append(f"{value} turns it off")
    elif not is_on(field.name, draft.megatron):
        lacking.append(f"it needs megatron.{field.refines}")
    # A spec that reads the field may do so under other conditions than the built-in layers.
    if lacking and field.name not in (draft.model.spec_fields or ()):
        draft.warnings.append(f"megatron.{field.name} has no effect: {lacking[0]}.")


def _warn_of_ignored_weighting(draft: Draft) -> None:
    """Only Megatron's softmax router can leave the chosen experts' weights as they are."""
    experts = draft.model.moe
    if experts is None or experts.normalize_top_k or experts.top_k == 1:
        return
    is_sinkhorn = draft.megatron.get("moe_router_load_balancing_type") == "sinkhorn"
    if is_on("moe_router_score_function", draft.megatron) and not is_sinkhorn:
        draft.warnings.append(
            "model.moe.normalize_top_k=false has no effect: it needs "
            "megatron.moe_router_score_function=softmax."
        )
