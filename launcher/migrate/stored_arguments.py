"""The model that a Megatron checkpoint's stored arguments describe, by the table of flags."""

from collections.abc import Iterator, Mapping
from typing import Any

from launcher.errors import UserError
from launcher.migrate import table
from launcher.migrate.arguments import read_flag
from launcher.migrate.as_computed import as_computed
from launcher.migrate.draft import Migration, Missing
from launcher.migrate.rules import MODEL_RULES, layout
from launcher.migrate.shell.state import Unknowns
from launcher.migrate.translate import draft_of_defaults
from launcher.options.values import Values, with_keys
from launcher.rules.megatron.consequences import inherited_fields

_SECTIONS = ("Model", "Experts")
# A new run sets its own.
_TRAINING_KEYS = ("model.dropout", "model.attention_dropout", "model.init_std")
# They leave the model as it is, but save its tensors in an order that we cannot undo.
_OTHER_ORDERS = ("tp_2d", "use_nd_matmul", "enable_expert_placement")


def describe_a_model(arguments: Mapping[str, Any]) -> bool:
    """A converter stores only a few arguments, or a default in place of the rotary base."""
    return "micro_batch_size" in arguments and arguments.get("consumed_train_samples") != 0


def stored_model(arguments: Mapping[str, Any], source: str) -> tuple[Values, list[str]]:
    """The `model` and `megatron` sections, and notes for the user."""
    draft = draft_of_defaults(Unknowns())
    for entry, words in _flags(as_computed(arguments, draft.notes)):
        read_flag(draft, f"--{entry.name}", entry, words)
    for name in filter(arguments.get, _OTHER_ORDERS):
        draft.report("unsupported", f"--{name.replace('_', '-')}", "it saves in another order")
    draft.flags["tokenizer-type"] = arguments.get("tokenizer_type")
    for rule in (*MODEL_RULES, layout.drop_noop_layers):
        rule(draft)
    if problems := _problems(draft):
        lines = [
            f"{source} was trained with arguments that the launcher does not support:",
            *problems,
        ]
        raise UserError("\n  ".join(lines))
    values = with_keys({}, {k: v for k, v in draft.values.items() if k not in _TRAINING_KEYS})
    megatron = values.get("megatron", {})
    if "moe_expert_capacity_factor" not in megatron:
        megatron.pop("moe_token_drop_policy", None)
    model = values["model"] | {"name": "imported"}
    return {"model": model, "megatron": inherited_fields(megatron)}, draft.notes


def _flags(arguments: Mapping[str, Any]) -> Iterator[tuple[table.FlagEntry, list[str]]]:
    """Those of the model. The arguments hold every default too, which the rules see through."""
    rows = [row for title in _SECTIONS for row in table.sections()[title]]
    for name, value in arguments.items():
        entry = table.look_up(name.replace("_", "-"))
        if entry is None or not any(entry.row is row for row in rows) or entry.row.spares_weights:
            continue
        is_off = value is None or value is False or value in ("", [])
        if is_off or (not value and (entry.row.unsupported or entry.takes == "switch")):
            continue
        yield entry._replace(name=name.replace("_", "-")), _words(entry, value)


def _words(entry: table.FlagEntry, value: Any) -> list[str]:
    if value is True and entry.takes in ("switch", "any"):
        return []
    if not isinstance(value, list):
        return [_word(value)]
    words = list(map(_word, value))
    if entry.takes != "text":
        return words
    return [f"[{','.join(words)}]" if entry.name.endswith("-freq") else ",".join(words)]


def _word(value: Any) -> str:
    is_plain = isinstance(value, int | float | str)
    return ascii(str(value))[1:-1] if is_plain else "an object"


def _problems(draft: Migration) -> list[str]:
    refused = [f"{each.written}: {each.detail}" for each in draft.with_fate("unsupported")]
    open_keys = [f"{k}: {v.why}" for k, v in draft.values.items() if isinstance(v, Missing)]
    return refused or open_keys
