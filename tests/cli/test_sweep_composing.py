"""A grid's jobs share compositions. Each must come out as Hydra composes it alone."""

import random

import pytest
from hydra.core.hydra_config import HydraConfig

from launcher.cli.hydra.loader import ConfigLoader
from launcher.cli.hydra.request import Request
from launcher.cli.hydra.sweep import validating
from launcher.errors import ConfigError

EXPERIMENT = """\
vars: {width: 64, rates: [0.1, 0.2], pick: 0}
model:
  hidden_size: ${vars.width}
  num_heads: ${calc:${vars.width} // 16}
optimizer:
  lr_scale: ${calc:${vars.rates.0} + ${vars.pick}}
"""
SWEPT = (
    "optimizer=adamw,muon",
    "schedule=wsd,const",
    "optimizer.name=adamw,sgd",
    "optimizer.weight_decay=0,0.1,1e-2",
    "train.seed=range(3)",
    "++train.seed=4,5",
    "train.steps=5,null,7",
    "train.tokens=4096,8192",
    "vars.width=32,64",
    "vars.pick=0,1",
    "vars.rates=[1,2],[3,4]",
    "vars.rates.0=0.5,0.7",
    "model.moe.num_experts=2,4",
    "model.bias=true,false",
    "model.num_layers=1,'${vars.pick}',2",
    "env.WORD=a,'b c',1",
    "dataset.cache_dir=here,there",
)
FIXED = (
    "train.eval_every=${train.seed}",
    "env.OTHER=${oc.select:train.seed,none}",
    "env.JOB=${hydra:runtime.cwd}",
    "checkpoint.every='${calc:${vars.width} * 2}'",
    "model.moe=null",
    "train={seed:9}",
    "train.seed=8",
    "~optimizer.lr_scale",
)
WRONG = (
    "vars.width=64,0,wide",
    "vars.pick=0,-5",
    "vars.unused=1,2",
    "train.sed=1,2",
    "train.steps=3,-1,???",
    "optimizer.momentum=0.5,0.9",
    "model=tiny,none_such",
    "vars.rates.7=1,2",
)


class EachAlone:
    def __init__(self, loader, master):
        self._loader, self._master = loader, master

    def compose(self, overrides, number):
        composed = self._loader.load_sweep_config(self._master, overrides)
        composed.hydra.job.num = number
        return composed


@pytest.fixture(autouse=True)
def no_hydra_config(monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)


def outcome(arguments):
    try:
        grid = validating.validated_sweep(Request(["-m", *arguments])).grid
    except ConfigError as error:
        return error.problems
    return [(job, config.model_dump_json(), config.implied) for job, config in grid]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(8))
def test_a_grid_has_the_configs_and_errors_of_composing_each_job(tmp_path, monkeypatch, seed):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(EXPERIMENT)
    pick = random.Random(seed)
    lines = [*pick.sample(SWEPT, 2), *pick.sample(FIXED, 2)]
    lines += pick.sample(WRONG, 1) if seed % 3 == 1 else []
    pick.shuffle(lines)
    arguments = ["--config-dir", str(tmp_path), "experiment=mine", *lines]
    shared = outcome(arguments)
    monkeypatch.setattr(validating, "JobComposer", EachAlone)
    assert shared == outcome(arguments)
    is_refused = isinstance(shared[0], str)
    assert seed > 1 or is_refused == bool(seed), "the quick cases are one of each kind"


def test_hydra_composes_once_for_each_choice_of_groups(monkeypatch):
    calls, load = [], ConfigLoader.load_sweep_config
    monkeypatch.setattr(ConfigLoader, "load_sweep_config", lambda *a: calls.append(a) or load(*a))
    assert len(outcome(["optimizer.lr=1,2", "train.seed=range(5)", "optimizer=adamw,sgd"])) == 20
    assert len(calls) == 2
