"""A group of parameters whose rate ends elsewhere than the others'."""

import pytest
import torch

from launcher.checkpoint.migration import StoredConfig
from launcher.cli.compose import compose_config
from launcher.errors import ConfigError, UserError
from launcher.launch.changes import learning_changes
from launcher.optim import build_optimizer
from tests.support.configs import saved_tensors, small_config

GROUP = "optimizer.groups=[{match: word_embeddings, final_lr: 0.004}]"


def test_a_group_goes_on_at_its_final_rate_once_the_others_have_stopped(train, tmp_path):
    settings = (
        "model.num_layers=1 train.steps=3 checkpoint.every=1 checkpoint.keep=3 optimizer.lr=1"
    )
    settings += " optimizer.name=sgd optimizer.momentum=0 optimizer.weight_decay=0"
    settings += " optimizer.clip_grad=0.01 schedule.final_lr=0"
    every = GROUP.replace("word_embeddings", "weight").replace("0.004", "0.5")
    moves = {}
    for name, group in (("one", GROUP), ("all", every)):
        train(small_config(tmp_path / name, *settings.split(), group))
        before, after = (saved_tensors(tmp_path / name / f"checkpoints/step_{n}") for n in (2, 3))
        moves[name] = {k: (after[k] - before[k]).norm() for k in after if k.startswith("model/")}
    moved = [key for key, distance in moves["one"].items() if distance]
    assert moved == ["model/embedding.word_embeddings.weight"]
    # Plain SGD moves by the rate times the clipped gradient.
    assert torch.stack(list(moves["all"].values())).norm() == pytest.approx(0.5 * 0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [("schedule=const", "has no final rate"), ("optimizer.lr=0.001", "above the group's peak")],
)
def test_a_final_rate_that_cannot_apply_is_refused(override, message):
    with pytest.raises(ConfigError, match=f"groups.final_lr: .*{message}"):
        compose_config([GROUP, override])


def test_an_optimizer_without_a_schedule_refuses_it():
    options = {"groups": [{"match": "weight", "final_lr": 0.0}]}
    with pytest.raises(ConfigError, match="needs a schedule"):
        build_optimizer(torch.nn.Linear(2, 2).named_parameters(), options)


def test_a_run_whose_groups_were_stored_without_a_final_rate_is_unchanged():
    group = {"match": "linear_qkv", "lr_scale": 0.5, "weight_decay": None}
    values = compose_config(["optimizer.groups=[{match: linear_qkv, lr_scale: 0.5}]"]).model_dump(
        mode="json"
    )
    written = values | {"optimizer": values["optimizer"] | {"groups": [group]}}
    stored = StoredConfig.of(written).values
    assert not learning_changes(stored, values)
    other = compose_config(["optimizer.groups=[{match: linear_qkv, lr_scale: 0.5, final_lr: 0}]"])
    assert learning_changes(stored, other.model_dump(mode="json"))


@pytest.mark.engine
def test_a_pattern_must_match_on_some_rank_only(train, tmp_path):
    def config(name, match):
        group = f"optimizer.groups=[{{match: {match}}}]"
        layout = "parallel.nproc=2", "parallel.pipeline=2"
        return small_config(tmp_path / name, "train.steps=1", *layout, group)

    assert train(config("last_stage", "final_layernorm"))["status"] == "finished"
    with pytest.raises(UserError, match="'embeding' matches no trained parameter"):
        train(config("none", "embeding"))
