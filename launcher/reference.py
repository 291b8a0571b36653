"""Generates the config reference and the JSON Schema: `python -m launcher.reference [FOLDER]`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from launcher.options.keys import own_keys
from launcher.options.traits import InRun
from launcher.rules.megatron.allowed import ALLOWED
from launcher.schema import UNIONS, Config

Schema = dict[str, Any]

PACKAGE = Path(__file__).parent
# pydantic keeps its own word for a limit that follows a validator.
LIMIT_NAMES = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
LIMIT_WORDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
INTERPOLATION = {"type": "string", "pattern": r"\$\{"}
# YAML 1.1 reads 2e-5 as text, and the launcher takes it for the number.
NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"}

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
[Other Megatron settings](../guides/layers.md#other-megatron-settings) explains the last two columns."""


def _model_schema(model: type[BaseModel]) -> Schema:
    """The model's schema with nothing left to look up."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})
    for name, key in own_keys(model).items():
        if key.trait(InRun):
            schema["properties"][name]["default"] = key.default

    def inline(node: Schema) -> Schema:
        if "$ref" in node:
            node = definitions[node["$ref"].rpartition("/")[2]] | node
        result: Schema = {}
        for key, value in node.items():
            if key == "properties":
                value = {name: inline(field) for name, field in value.items()}
            elif key == "anyOf":
                value = [inline(choice) for choice in value]
            elif key in ("items", "additionalProperties") and isinstance(value, dict):
                value = inline(value)
            if key not in ("$ref", "title"):
                result[LIMIT_NAMES.get(key, key)] = value
        return result

    return inline(schema)


def _choices(section: str) -> dict[str, Schema]:
    return {name: _model_schema(each) for name, each in UNIONS[section].classes.items()}


def _for_editors(node: Schema) -> Schema:
    """Admit what a YAML file may hold before Hydra resolves it and the models convert it."""
    notes: Schema = {key: node[key] for key in ("description", "default") if key in node}
    forms: list[Schema] = []
    for form in node.get("anyOf", [node]):
        # Another file may supply a required key.
        form = {key: form[key] for key in form if key not in (*notes, "required", "format")}
        if "properties" in form:
            form["properties"] = {
                name: _for_editors(field) for name, field in form["properties"].items()
            }
        if "items" in form:
            if form["items"].get("type") == "string":
                forms.append({key: rule for key, rule in form["items"].items() if key != "format"})
            form["items"] = _for_editors(form["items"])
        if form.get("additionalProperties") == {"type": "string"}:
            form["additionalProperties"] = {"type": ["string", "number", "boolean"]}
        forms += [form, NUMBER_AS_TEXT] if form.get("type") in ("number", "integer") else [form]
    return {**notes, "anyOf": [*forms, INTERPOLATION]}


def _union_for_editors(section: str, description: str) -> Schema:
    """Any choice's keys, as `defaults` may pick the choice, and one choice's once `name` does."""
    choices = {name: _for_editors(schema)["anyOf"][0] for name, schema in _choices(section).items()}
    properties: Schema = {}
    for choice in choices.values():
        for key, field in choice["properties"].items():
            merged = properties.setdefault(key, {"description": field["description"], "anyOf": []})
            merged["anyOf"] += [form for form in field["anyOf"] if form not in merged["anyOf"]]
    return {
        "description": description,
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "allOf": [
            {
                "if": {"properties": {"name": {"const": name}}, "required": ["name"]},
                "then": {"propertyNames": {"enum": list(choice["properties"])}},
            }
            for name, choice in choices.items()
        ],
    }


def json_schema() -> Schema:
    properties = {
        name: _union_for_editors(name, field["description"])
        if name in UNIONS
        else _for_editors(field)
        for name, field in _model_schema(Config)["properties"].items()
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "megatron-launcher config",
        "type": "object",
        "properties": {
            "defaults": {"description": "Hydra's list of groups to start from.", "type": "array"},
            "hydra": {"description": "Hydra's own settings.", "type": "object"},
            **properties,
        },
        "additionalProperties": False,
    }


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


def _group_files(group: str) -> dict[str, Schema]:
    # A wheel holds conf/ inside the package, and a checkout beside it.
    folder = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
    paths = sorted((folder / group).glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_bytes()) or {} for path in paths}


def _union_parts(section: str) -> Iterator[str]:
    choices, files = _choices(section), _group_files(section)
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


def reference_page() -> str:
    fields = _model_schema(Config)["properties"]
    sections = {name: field for name, field in fields.items() if "properties" in field}
    parts = [INTRODUCTION.rstrip(), "## Top level"]
    parts.append(_table({name: fields[name] for name in fields if name not in sections}, ""))
    for name, field in sections.items():
        parts += [f"## {name}", field["description"]]
        if files := _group_files(name):
            parts[-1] += f" Choices of `{name}=`: {', '.join(map(_code, files))}."
        parts += _union_parts(name) if name in UNIONS else [_table(field["properties"], f"{name}.")]
    parts += ["## megatron", MEGATRON_INTRODUCTION, "\n".join(_megatron_rows())]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m launcher.reference", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("docs"), help="default: docs")
    folder = parser.parse_args().folder
    (folder / "reference").mkdir(parents=True, exist_ok=True)
    for name, text in (
        ("reference/config.md", reference_page()),
        ("config.schema.json", json.dumps(json_schema(), indent=1) + "\n"),
    ):
        (folder / name).write_text(text, encoding="utf-8")
        print(folder / name)


if __name__ == "__main__":
    main()
