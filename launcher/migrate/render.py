"""Writes a draft as an experiment file, and as the account that goes to stderr."""

import math
import re
import textwrap
from collections import defaultdict
from typing import Any

import yaml

from launcher.migrate import table
from launcher.migrate.draft import FlagOutcome, Interpolation, Migration, Missing, escape
from launcher.options.values import with_keys
from launcher.schema import section_class

WIDTH = 100
_SECTIONS = (
    *("run_dir", "model", "tokenizer", "dataset", "finetune", "optimizer", "schedule"),
    *("train", "parallel", "checkpoint", "logging", "megatron", "env"),
)
# What a null stands for, unless pretrained weights say otherwise.
_IMPLIED = {"model.norm_epsilon": 1e-5, "model.rope_theta": 10000, "model.rope_fraction": 1}


def render_yaml(draft: Migration, name: str) -> str:
    lines = [f"Migrated from {name}.", *_warnings(draft)]
    header = [part for line in lines for part in _comment(line)]
    defaults = [
        f"  - override /{group}: {draft.groups[group]}"
        for group in _SECTIONS
        if group in draft.groups
    ]
    order = {key: index for index, key in reversed(list(enumerate(_table_keys())))}
    keys = sorted(
        (key for key in draft.values if not _is_default(draft, key)),
        key=lambda key: (
            _SECTIONS.index(key.partition(".")[0]),
            key not in ("model.name", "model.path"),
            order.get(key, order.get(key.rpartition(".")[0], len(order))),
        ),
    )
    tree = with_keys({}, {key: key for key in keys})
    body = [line for name in tree for line in ("", *_lines(draft, name, tree[name], ""))]
    return "\n".join(["# @package _global_", *header, "defaults:", *defaults, *body]) + "\n"


def render_account(draft: Migration, every_flag: bool = False, noun: str = "flags") -> str:
    carried = draft.with_fate("carried")
    lines = [f"Carried over: {len(carried)} {noun}."]
    if every_flag:
        lines += [f"  {outcome.written}: {outcome.detail}" for outcome in carried]
    lines += _listing("Not needed here:", draft.with_fate("unneeded"))
    lines += _warnings(draft)
    missing = [key for key, value in draft.values.items() if isinstance(value, Missing)]
    if missing:
        lines.append(f"Fill in each ??? in the file or on the command line: {', '.join(missing)}")
    open_texts = [draft.values[key].why for key in missing]
    open_texts += [outcome.written for outcome in draft.with_fate("unsupported")]
    if any(re.search(r"\$\{?\w", text) for text in open_texts):
        lines.append("To give the script its inputs: migrate SCRIPT ARGUMENT... --env NAME=VALUE")
    return "\n".join(part for line in lines for part in _wrap(line, WIDTH)) + "\n"


def _warnings(draft: Migration) -> list[str]:
    notes = [f"  {draft.unknowns.show(note)}" for note in dict.fromkeys(draft.notes)]
    return [
        *_listing("Unsupported, so this is NOT the same run:", draft.with_fate("unsupported")),
        *_listing("Assumed, so check that this is the same run:", draft.with_fate("assumed")),
        *_listing(
            "Unsupported, but the model and the loss are the same:", draft.with_fate("harmless")
        ),
        *(["Notes:", *notes] if notes else []),
    ]


def _listing(title: str, outcomes: list[FlagOutcome]) -> list[str]:
    by_reason = defaultdict(list)
    for outcome in outcomes:
        by_reason[outcome.detail].append(outcome.written)
    lines = [f"  {', '.join(flags)}: {reason}" for reason, flags in by_reason.items()]
    return [title, *lines] if lines else []


def _printable(text: str) -> str:
    """A line break would end a comment, and a control character could steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _wrap(line: str, width: int) -> list[str]:
    return textwrap.wrap(
        _printable(line),
        width,
        subsequent_indent="      ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _comment(line: str) -> list[str]:
    # Hydra reads a header line that starts with @ as a directive.
    return ["# " + re.sub(r"^(\s*)@", r"\1\\@", part) for part in _wrap(line, WIDTH - 2)]


def _table_keys() -> list[str]:
    return [key for row in table.rows() for key in (row.key or row.rule or "").split()]


def _is_default(draft: Migration, key: str) -> bool:
    """Whether the key may go, because the launcher would give it the same value."""
    value, (section, _, name) = draft.values[key], key.partition(".")
    if key in _IMPLIED:
        return value == _IMPLIED[key] and "model.path" not in draft.values
    if key == "model.attention_dropout":
        return bool(value == draft.values["model.dropout"])
    # A group's file may differ from the schema, so the keys of those sections always stay.
    if section not in ("model", "train", "parallel", "checkpoint", "logging"):
        return False
    options = section_class(section)
    field = options.model_fields.get(name) if options else None
    return field is not None and field.default is not None and value == field.default


def _lines(draft: Migration, name: str, node: Any, indent: str) -> list[str]:
    if isinstance(node, dict):
        inner = [line for key in node for line in _lines(draft, key, node[key], indent + "  ")]
        return [f"{indent}{_scalar(name)}:", *inner]
    value = draft.values[node]
    comment = value.why if isinstance(value, Missing) else draft.comments.get(node)
    suffix = f"  # {_printable(comment)}" if comment else ""
    start, text = f"{indent}{_scalar(name)}:", _scalar(value)
    if isinstance(value, list) and len(start) + len(text) >= WIDTH:
        return [start + suffix, *(f"{indent}  - {_scalar(item)}" for item in value)]
    return [f"{start} {text}{suffix}"]


def _scalar(value: Any) -> str:
    if isinstance(value, Missing):
        return "???"
    if isinstance(value, list):
        return f"[{', '.join(_scalar(item) for item in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_scalar(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str | Interpolation):
        return yaml.safe_dump(value).partition("\n")[0]
    text = value.text if isinstance(value, Interpolation) else escape(value)
    if (
        re.fullmatch(r"([A-Za-z_/]|~/|\.\.?/)[\w./+-]*", text, re.ASCII)
        and yaml.safe_load(text) == text
    ):
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).strip("\n")
