"""The examples of the pages on optimizers, run as they stand."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from launcher.optim import Algorithm, kernels
from launcher.optim.algorithm import load_algorithm
from launcher.optim.kernels.base import StorageFormat
from launcher.optim.kernels.cpu import CpuKernel
from launcher.options import optimizer as optimizer_options
from launcher.options.optimizer import parse_optimizer
from tests.optim.formulas import NAMES, fill_grads, make_slots, updater_on
from tests.support import manual
from tests.support.configs import losses, saved_tensors

ROOT = Path(__file__).parents[2]
MANUAL = manual.page("optimizers.md")
BLOCKS = manual.blocks("own-optimizers.md")
ON_CPU = StorageFormat(torch.device("cpu"), torch.float32, None, torch.float32, flat=True)


def test_lars_trains_the_conv_net():
    scope = {}
    for language, code in BLOCKS:
        if language == "python" and not code.startswith("# my_"):
            exec(code, scope)
    predictions = scope["model"].eval()(scope["images"]).argmax(1)
    assert torch.equal(predictions, scope["labels"]) and scope["stepped"]


def test_the_table_of_rates_is_the_codes():
    for name in NAMES:
        row = re.search(rf"^\| `{name}` \| ([\d.e| -]+) \|$", MANUAL, re.MULTILINE)[1]
        rate = parse_optimizer({"name": name}).auto_lr
        expected = [rate(weights, 64) for weights in ("new", "pretrained", "lora")]
        assert [float(cell) for cell in row.split("|")] == expected


@pytest.fixture
def lion(tmp_path, monkeypatch):
    """The manual's package, in a folder of its own."""
    for _, code in BLOCKS:
        if code.startswith("# my_"):
            path = tmp_path / code.splitlines()[0].removeprefix("# ")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
    registry = optimizer_options.OPTIMIZERS
    monkeypatch.setattr(registry, "classes", dict(registry.classes))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("my_lion")
    yield yaml.safe_load((tmp_path / "my_conf/optimizer/lion.yaml").read_text())
    for module in ("my_lion", "my_lion.algorithm", "my_polar", "my_polar.algorithm"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("kernel", [None, kernels.MultiTensorKernel])
def test_a_plugins_optimizer_is_compiled_and_follows_its_paper(lion, kernel):
    assert kernels.choose_kernel(load_algorithm(parse_optimizer(lion), 1), ON_CPU) is CpuKernel
    [slot] = make_slots([(9, 7)])
    updater = updater_on(kernel, [slot], lion | {"clip_grad": None})
    weight, mean = slot.weight.clone(), 0
    for step in range(4):
        fill_grads([slot], step)
        updater.step(0.01)
        weight = weight - 0.01 * ((0.9 * mean + 0.1 * slot.grad).sign() + 0.1 * weight)
        mean = 0.99 * mean + 0.01 * slot.grad
    torch.testing.assert_close(slot.weight, weight)
    torch.testing.assert_close(updater.state["p0"]["exp_avg"], mean)


def test_a_plugins_optimizer_gets_an_average_unless_the_key_is_its_own(lion):
    [slot] = make_slots([(9, 7)])
    first = slot.weight.clone()
    updater = updater_on(None, [slot], lion | {"ema_decay": 0.75, "ema_warmup": False})
    fill_grads([slot], 0)
    updater.step(0.01)
    torch.testing.assert_close(updater.state["p0"]["ema_params"], first.lerp(slot.weight, 0.25))

    class OwnMeaning(type(updater.options)):
        ema_decay: float = 0.9

    assert not OwnMeaning().has_ema


def test_a_plugin_gets_whole_matrices_by_their_role(lion):
    importlib.import_module("my_polar")
    matrix, vector = slots = make_slots([(9, 7), (5,)])
    updater = updater_on(None, slots, {"name": "polar"})
    weight, mean = matrix.weight.double(), 0
    for step in range(3):
        fill_grads(slots, step)
        mean = 0.9 * mean + 0.1 * matrix.grad.double()
        updater.step(0.01)
        values, vectors = torch.linalg.eigh(mean.T @ mean)
        polar = mean @ vectors / values.sqrt() @ vectors.T
        weight = weight * (1 - 0.01 * 0.01) - 0.01 * 0.2 * 3 * polar
    torch.testing.assert_close(matrix.weight, weight.float())
    assert [*updater.state[matrix.name], *updater.state[vector.name]] == [
        "mean",
        "exp_avg",
        "exp_avg_sq",
    ]


@pytest.mark.slow
def test_a_plugins_optimizer_trains_and_is_saved(lion, tmp_path):
    [command] = [code for _, code in BLOCKS if "optimizer=lion" in code]
    short = ["run_dir=run", "train.steps=8", "train.eval_batches=0", "train.device=cpu"]
    done = subprocess.run(
        [sys.executable, *shlex.split(command)[1:], *short],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    first, *_, last = losses(tmp_path / "run")
    assert last < first - 0.1
    means = [tensor for key, tensor in saved_tensors(tmp_path / "run").items() if "exp_avg" in key]
    assert means and all(mean.any() for mean in means)


class Formula(Algorithm):
    def coefficients(self, step):
        return {"lr": step.lr}


class EveryOperation(Formula):
    def update(self, weight, grad, state, c):
        step = (1 - grad.abs()).clamp_min(-0.5).clamp_max_(0.25) / (2 / (weight * weight + 1))
        step += -grad.div(3).mul(c.lr).add(1, alpha=2)
        step *= 0.5
        step /= 3
        state["momentum_buffer"].copy_(weight)
        weight -= step


class OtherOperation(Formula):
    def update(self, weight, grad, state, c):
        weight -= torch.tanh(grad)


class Branch(Formula):
    def update(self, weight, grad, state, c):
        weight -= grad if c.lr == 0.1 else 0


@pytest.mark.parametrize("kernel", [CpuKernel, kernels.MultiTensorKernel])
def test_every_listed_operation_equals_torchs(kernel):
    algorithm = EveryOperation(parse_optimizer({"name": "sgd"}), 1)
    expected = kernels._trial(kernels.TensorByTensorKernel, algorithm, ON_CPU)
    torch.testing.assert_close(kernels._trial(kernel, algorithm, ON_CPU), expected)


@pytest.mark.parametrize("formula", [OtherOperation, Branch])
def test_any_other_formula_runs_on_real_tensors(formula, caplog):
    algorithm = formula(parse_optimizer({"name": "sgd"}), 1)
    assert kernels.choose_kernel(algorithm, ON_CPU) is kernels.TensorByTensorKernel
    [line] = caplog.messages
    assert "tensor by tensor" in line
