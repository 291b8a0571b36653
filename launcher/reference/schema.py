"""The JSON Schema of the config, for editors."""

from typing import Any

from pydantic import BaseModel

from launcher.options.keys import own_keys
from launcher.options.traits import InRun
from launcher.schema import UNIONS, Config

Schema = dict[str, Any]

# pydantic keeps its own word for a limit that follows a validator.
LIMIT_NAMES = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
INTERPOLATION = {"type": "string", "pattern": r"\$\{"}
# YAML 1.1 reads 2e-5 as text, and the launcher takes it for the number.
NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"}


def model_schema(model: type[BaseModel]) -> Schema:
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


def choice_schemas(section: str) -> dict[str, Schema]:
    return {name: model_schema(each) for name, each in UNIONS[section].classes.items()}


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
    choices = {
        name: _for_editors(schema)["anyOf"][0] for name, schema in choice_schemas(section).items()
    }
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
        for name, field in model_schema(Config)["properties"].items()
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
