"""The page of config keys."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from launcher.cli.hydra.config_files import shipped_folder
from launcher.reference.schema import Schema, choice_schemas, model_schema
from launcher.rules.megatron.allowed import ALLOWED
from launcher.schema import UNIONS, Config

LIMIT_WORDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

INTRODUCTION = """\
# Config reference

Every key, generated from the config models by `python -m launcher.reference`.

Set a key on the command line (`train.steps=200`) or in YAML. A key that is `null` by default is
worked out from the others, and `python -m launcher plan --json` shows the result. A group's file,
picked as in `optimizer=lars`, is laid over the defaults below.

For completion and checks in an editor with the YAML language server, start a config or experiment
file with the path of [config.schema.json](../config.schema.json):

```yaml
# yaml-language-server: $schema=docs/config.schema.json
```

The schema checks each key alone, and knows choices by the spelling below. `plan` also checks the
rules between keys, and knows the optimizers that `plugins` add.
"""
MEGATRON_INTRODUCTION = """\
The fields of Megatron's `TransformerConfig` that work with the built-in layers.
[Other Megatron settings](../guides/layers.md#other-megatron-settings)
explains the last two columns."""


def _code(value: Any, prefix: str = "") -> str:
    return f"`{prefix}{value if value and isinstance(value, str) else json.dumps(value)}`"


def _type_text(node: Schema) -> str:
    limits = " and ".join(
        f"{word} {node[key]:g}" for key, word in LIMIT_WORDS.items() if key in node
    )
    kind = node.get("type", "any")
    if "anyOf" in node:
        text = " or ".join(_type_text(form) for form in node["anyOf"] if form.get("type") != "null")
    elif "enum" in node or "const" in node:
        text = ", ".join(map(_code, node.get("enum") or [node["const"]]))
    elif "prefixItems" in node:
        text = f"[{', '.join(map(_type_text, node['prefixItems']))}]"
    elif kind == "array":
        text = f"list of {_type_text(node['items'])}"
    elif kind == "object":
        text = "section" if "properties" in node else "map"
    else:
        text = str(node.get("format") or {"string": "text", "boolean": "bool"}.get(kind, kind))
    return f"{text} {limits}".strip()


def _rows(fields: Schema, prefix: str) -> Iterator[str]:
    for name, field in fields.items():
        default = "`{}`" if field.get("type") == "object" else "needed"
        default = _code(field["default"]) if "default" in field else default
        description = field["description"].replace("|", r"\|").replace("*", r"\*")
        yield f"| `{prefix}{name}` | {_type_text(field)} | {default} | {description} |"
        for form in field.get("anyOf", [field]):
            yield from _rows(form.get("properties", {}), f"{prefix}{name}.")
            yield from _rows(form.get("items", {}).get("properties", {}), f"{prefix}{name}[].")


def _table(fields: Schema, prefix: str) -> str:
    header = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    return "\n".join([*header, *_rows(fields, prefix)])


def group_files(group: str) -> dict[str, Schema]:
    paths = sorted((shipped_folder() / group).glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_bytes()) or {} for path in paths}


def _union_parts(section: str) -> Iterator[str]:
    choices, files = choice_schemas(section), group_files(section)
    first, *others = (schema["properties"] for schema in choices.values())
    shared = {
        key: field for key, field in first.items() if all(o.get(key) == field for o in others)
    }
    yield f"The default is `{section}={UNIONS[section].default}`. Every choice has these keys:"
    yield _table(shared, f"{section}.")
    for name, schema in choices.items():
        fields = schema["properties"]
        changed = [
            _code(value, f"{key}=")
            for key, value in files.get(name, {}).items()
            if key in fields and value != fields[key].get("default")
        ]
        yield f"### {section}={name}"
        yield schema["description"] + (f" Its file sets {', '.join(changed)}." if changed else "")
        if own := {key: field for key, field in fields.items() if key not in (*shared, "name")}:
            yield _table(own, f"{section}.")


def _megatron_rows() -> Iterator[str]:
    yield "| Key | Values | Default | Meaning | Needs | Changes the function |"
    yield "|---" * 6 + "|"
    for name, field in ALLOWED.items():
        needs = [need.text for need in field.needs]
        if field.refines is not None:
            needs.append(f"megatron.{field.refines}")
        cells = (f"`megatron.{name}`", field.values.text, _code(field.default), field.meaning)
        yield f"| {' | '.join((*cells, '; '.join(needs), field.changes.value))} |"


def config_page() -> str:
    fields = model_schema(Config)["properties"]
    sections = {name: field for name, field in fields.items() if "properties" in field}
    parts = [INTRODUCTION.rstrip(), "## Top level"]
    parts.append(_table({name: fields[name] for name in fields if name not in sections}, ""))
    for name, field in sections.items():
        parts += [f"## {name}", field["description"]]
        if files := group_files(name):
            parts[-1] += f" Choices of `{name}=`: {', '.join(map(_code, files))}."
        parts += _union_parts(name) if name in UNIONS else [_table(field["properties"], f"{name}.")]
    parts += ["## megatron", MEGATRON_INTRODUCTION, "\n".join(_megatron_rows())]
    return "\n\n".join(parts) + "\n"
