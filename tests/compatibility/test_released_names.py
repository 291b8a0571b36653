"""The manual's import paths, and release 0.1's keys and `plan --json` fields, still work."""

import json
import pkgutil
import sys
from functools import reduce

import pytest
import yaml

from launcher import Config
from launcher.__main__ import main
from launcher.cli.compose import compose_config
from tests.compatibility.release import FIXTURES, recorded
from tests.launch.commands import launch

PATHS = {
    "launcher": "Config run",
    "launcher.cli.compose": "compose_config",
    "launcher.errors": "ConfigError TrainingError UserError",
    "launcher.model.spec": "layer_spec",
    "launcher.optim": "Algorithm LossScaler MatrixAlgorithm NamedOptimizer build_optimizer "
    "build_schedule pool_batch_norm",
    "launcher.options.base": "BelowOne",
    "launcher.options.optimizer": "AdamOptions DecayOptions UpdateRule register_optimizer",
    "launcher.store.manifest": "find_checkpoint",
    "launcher.store.tensors": "CheckpointReader",
}
COMMANDS = ("resume", "plan", "prepare", "preview", "eval", "export", "report", "migrate", "doctor")
KEYS = yaml.safe_load((FIXTURES / "keys.yaml").read_text())
PLANS = recorded("plans")
# The rest are estimates and lists, which may get better.
EXACT_PLAN_FIELDS = (
    *("format_version", "device", "precision", "world_size", "data_parallel", "micro_batches"),
    *("tokens_per_step", "peak_lr", "parameters", "trainable_parameters", "active_parameters"),
)


@pytest.mark.slow
def test_every_path_imports(tmp_path):
    # In a process of its own, as a user's script is: here Megatron would come without its patches.
    lines = [f"from {module} import {', '.join(names.split())}" for module, names in PATHS.items()]
    launch(tmp_path, "-c", "\n".join(lines), program=[sys.executable])


def test_a_star_import_of_the_optimizers_gives_every_name():
    assert set(PATHS["launcher.optim"].split()) <= set(
        pkgutil.resolve_name("launcher.optim:__all__")
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_there(capsys, command):
    with pytest.raises(SystemExit) as exit:
        main([command, "--help"])
    assert exit.value.code == 0
    assert f"python -m launcher {command}" in capsys.readouterr().out


@pytest.mark.parametrize("case", KEYS["cases"])
@pytest.mark.slow_after(10)
def test_each_key_takes_its_value(released, monkeypatch, case):
    monkeypatch.chdir(released)
    values = KEYS["cases"][case]
    config = compose_config([f"{key}={as_override(value)}" for key, value in values.items()])
    dumped = config.model_dump(mode="json")
    for key, value in values.items():
        found = reduce(dict.__getitem__, key.split("."), dumped)
        if key == "optimizer.groups":
            # Groups have gained this key, which is off unless it is given.
            value = [group | {"final_lr": None} for group in value]
        # A word given for a whole section picks its group's file.
        assert (found["name"] if key in KEYS["groups"] else found) == value, key
    assert Config(**dumped) == config


def as_override(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_override, value)) + "]"
    return json.dumps(value) if not isinstance(value, str) else value


@pytest.mark.parametrize("group", KEYS["groups"])
@pytest.mark.slow_after(2)
def test_each_choice_of_a_group_composes(capsys, group):
    for choice in KEYS["groups"][group]:
        assert main([f"{group}={choice}", "--cfg", "job"]) == 0, capsys.readouterr().err


def assert_has_fields(found, expected, path):
    """Each field of `expected` is in `found`, with the same type."""
    assert expected is None or type(found) is type(expected), path
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{path}.{key}"
            assert_has_fields(found[key], value, f"{path}.{key}")
    elif isinstance(expected, list) and expected:
        assert found, path
        for item in found:
            assert_has_fields(item, expected[0], f"{path}[]")


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_keeps_the_fields_of_version_1(capsys, name):
    assert main(["plan", "--json", *PLANS[name]["arguments"].split()]) == 0
    found, expected = json.loads(capsys.readouterr().out), PLANS[name]["plan"]
    assert_has_fields(found, expected, "plan")
    for field in EXACT_PLAN_FIELDS:
        assert found[field] == expected[field], field
