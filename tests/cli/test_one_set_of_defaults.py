"""`Config(...)` in Python means what the same groups mean on the command line."""

import json

import pytest
import torch
import yaml

from launcher import Config
from launcher.checkpoint.run_folder import write_config
from launcher.cli.compose import compose_config
from launcher.cli.hydra.config_files import shipped_folder
from launcher.launch.resuming import open_run
from launcher.optim import build_optimizer, build_schedule
from launcher.options.built_in_optimizers import AdamWOptions

CHOICES = [
    (group, path.stem)
    for group in ("optimizer", "schedule", "finetune")
    for path in sorted((shipped_folder() / group).glob("*.yaml"))
]


@pytest.mark.parametrize(("group", "name"), CHOICES)
def test_a_choice_by_name_is_the_groups_file(group, name):
    section, words = {"name": name}, [f"{group}={name}"]
    if name.startswith("distill"):
        section["distill"] = {"teacher": "runs/teacher"}
        words.append("finetune.distill.teacher=runs/teacher")
    assert Config(**{group: section}) == compose_config(words)


def test_a_section_that_is_given_as_an_object_gets_them_too():
    given = Config(optimizer=AdamWOptions(lr=0.1, weight_decay=0.01))
    assert given == compose_config(["optimizer.lr=0.1", "optimizer.weight_decay=0.01"])
    assert Config(optimizer=given.optimizer) == given


def test_build_optimizer_and_build_schedule_keep_their_own():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = build_optimizer([("weight", weight)], {"name": "adamw", "lr": 1e-3})
    assert optimizer.options.clip_grad is None
    theirs = torch.optim.AdamW([weight]).defaults
    for key in ("betas", "weight_decay", "eps"):
        assert optimizer.defaults[key] == theirs[key]
    assert build_schedule({"name": "cosine"}, lr=0.5, total_steps=100)(0) == 0.5


@pytest.mark.parametrize("has_record", [True, False])
def test_a_run_that_began_without_them_goes_on_without(tmp_path, has_record):
    began = {
        "optimizer.clip_grad": None,
        "optimizer.weight_decay": 0.01,
        "optimizer.decay_biases_and_norms": True,
        "optimizer.betas": [0.9, 0.999],
        "schedule.warmup_mode": None,
    }
    typed = compose_config([f"{key}={json.dumps(value)}" for key, value in began.items()])
    write_config(tmp_path, Config.restore(typed.model_dump(mode="json"), began))
    if not has_record:
        (tmp_path / "implied.json").unlink()
    with open_run(Config(run_dir=tmp_path)) as run:
        assert (run.config.optimizer, run.config.schedule) == (typed.optimizer, typed.schedule)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["optimizer"]["clip_grad"] is None
