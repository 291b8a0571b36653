import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import yaml
from pydantic import BaseModel

from launcher.cli import COMMANDS
from launcher.errors import ConfigError
from launcher.reference.commands import parser_of
from launcher.schema import UNIONS, Config

ROOT = Path(__file__).parent.parent
SCHEMA = json.loads((ROOT / "docs/config.schema.json").read_text())
SHIPPED = sorted(path for path in (ROOT / "conf").rglob("*.yaml") if "hydra" not in path.parts[-3:])


def complaints(document):
    # Not at the top: the engine tests collect this file where jsonschema is not installed.
    from jsonschema import Draft7Validator

    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(document)]


def fields_under(annotation, key):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{key}{name}", field
            yield from fields_under(field.annotation, f"{key}{name}.")
    for part in get_args(annotation):
        yield from fields_under(part, key)


def all_fields():
    yield from fields_under(Config, "")
    for section, union in UNIONS.items():
        for choice in union.classes.values():
            if choice.__module__.startswith("launcher."):  # other tests add plugins
                yield from fields_under(choice, f"{section}.")


def test_the_generated_files_are_current(tmp_path):
    subprocess.run([sys.executable, "-m", "launcher.reference", tmp_path], check=True, cwd=ROOT)
    pages = [f"reference/{name}.md" for name in ("commands", "config", "flags", "recipes")]
    for name in (*pages, "config.schema.json"):
        is_current = (tmp_path / name).read_bytes() == (ROOT / "docs" / name).read_bytes()
        assert is_current, f"docs/{name} is stale. Run: python -m launcher.reference"


def test_every_field_has_a_description_and_a_row_in_the_reference():
    page = (ROOT / "docs/reference/config.md").read_text(encoding="utf-8").replace("[].", ".")
    fields = list(all_fields())
    assert "model.moe.top_k" in dict(fields) and "optimizer.groups.match" in dict(fields)
    assert [key for key, field in fields if not field.description] == []
    absent = {key for key, _ in fields if f"| `{key}` |" not in page and f"## {key}\n" not in page}
    assert absent == {"optimizer.name", "schedule.name"}  # these are the headings


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_explains_every_flag_and_its_example_parses(command):
    parser = parser_of(command)
    assert [each.dest for each in parser._actions if len((each.help or "").split()) < 4] == []
    section = (ROOT / "docs/reference/commands.md").read_text().split(f"\n## {command}\n")[1]
    flags = {flag for each in parser._actions for flag in each.option_strings} - {"-h", "--help"}
    assert flags <= set(re.findall(r"-[\w-]+", section.partition("\n## ")[0]))
    example = parser.format_help().partition(f"example:\n  {parser.prog} ")[2]
    _, rest = parser.parse_known_args(shlex.split(example.partition(" > ")[0]))
    assert example and [word for word in rest if not re.match(r"[\w.]+=", word)] == []


def test_the_page_of_recipes_has_every_named_shape():
    page = (ROOT / "docs/reference/recipes.md").read_text()
    shapes = {path.stem for path in ROOT.glob("conf/model/*")} - {"tiny", "hf"}
    assert set(re.findall(r"^\| `model=(\w+)`", page, re.MULTILINE)) == shapes
    assert "| `model=gpt2_124m` | GPT-2 (124M) | 124,439,808 |" in page


def test_the_schema_is_a_schema():
    from jsonschema import Draft7Validator

    Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_schema_accepts_the_shipped_files(path):
    document = yaml.safe_load(path.read_bytes())
    if path.parent.name not in ("conf", "experiment"):
        document.pop("defaults", None)
        document = {path.parent.name: document}
    assert complaints(document) == []


@pytest.mark.parametrize("optimizer", ["adamw", "fused_ema_adamw", "sgd", "lars", "rmsprop"])
def test_the_schema_accepts_a_saved_config(optimizer):
    config = Config(
        optimizer={"name": optimizer, "groups": [{"match": "bias"}]},
        finetune={"name": "lora"},
        model={"moe": {"num_experts": 4}, "rope_scaling": {}},
    )
    assert complaints(config.model_dump(mode="json")) == []


@pytest.mark.parametrize(
    "text",
    [
        "optimizer: {lr: 2e-5, ema_decay: 0.99}",
        "train: {steps: '${oc.env:STEPS}'}",
        "plugins: my.module",
        "env: {OMP_NUM_THREADS: 4}",
    ],
)
def test_the_schema_accepts_what_hydra_and_the_models_convert(text):
    assert complaints(yaml.safe_load(text)) == []


@pytest.mark.parametrize(
    "text",
    [
        "trian: {}",
        "optimizer: {learnig_rate: 0.1}",
        "optimizer: {name: adamw, ema_decay: 0.9}",
        "optimizer: {name: fused_ema_adamw, ema_decay: 1.5}",
        "optimizer: {name: adam}",
        "optimizer: {lr: 1e-4x}",
        "train: {steps: 0}",
        "train: {precision: fp4}",
        "parallel: {master_port: 70000}",
        "model: {moe: {num_experts: 4, topk: 1}}",
    ],
)
def test_the_schema_refuses_what_the_models_refuse(text):
    with pytest.raises(ConfigError):
        Config(**yaml.safe_load(text))
    assert complaints(yaml.safe_load(text))
