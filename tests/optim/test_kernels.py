import logging
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.devices import choosing
from launcher.devices.kernels import Kernels, kernels_for
from launcher.optim import kernels
from launcher.optim.algorithm import load_algorithm
from launcher.optim.kernels import UpdateCandidate, cpu, multi_tensor, vendor
from launcher.optim.kernels.base import StorageFormat
from launcher.optim.kernels.cpu import CpuKernel
from launcher.optim.kernels.multi_tensor import MultiTensorKernel, TensorByTensorKernel
from launcher.optim.update import Slot
from launcher.options.optimizer import parse_optimizer
from tests.optim.formulas import (
    NAMES,
    VARIANTS,
    check_against_formulas,
    fill_grads,
    make_slots,
    updater_on,
)

SHAPES = [(3,), (37, 5), (), (257, 259), (16,)]
EXTRAS = {"clip_grad": 30, "l2_regularization": 0.02}
ON_CPU = StorageFormat(torch.device("cpu"), torch.float32, None, torch.float32, flat=True)


@pytest.mark.parametrize("kernel", [CpuKernel, MultiTensorKernel, TensorByTensorKernel])
@pytest.mark.parametrize("values", VARIANTS, ids=lambda values: values["name"])
def test_each_kernel_follows_the_formulas(kernel, values, monkeypatch):
    monkeypatch.setattr(multi_tensor, "CPU_BUCKET_SIZE", 10_000)
    check_against_formulas(kernel, make_slots(SHAPES, torch.bfloat16), values | EXTRAS)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shapes=st.lists(st.lists(st.integers(1, 40), max_size=3), min_size=1, max_size=4),
    values=st.sampled_from(VARIANTS),
    copy_type=st.sampled_from([None, torch.bfloat16, torch.float16]),
    grad_type=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    clip=st.none() | st.floats(1, 100),
)
@pytest.mark.slow
def test_any_shapes_and_types_follow_the_formulas(shapes, values, copy_type, grad_type, clip):
    for kernel in (CpuKernel, MultiTensorKernel):
        slots = make_slots(shapes, copy_type, grad_type)
        check_against_formulas(kernel, slots, values | {"clip_grad": clip})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_copy_is_rounded_as_torch_rounds(dtype):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, -(1 + 2**-8)]
    weight = torch.tensor([*ties, 0.0, 1e-7, 65519.0, 65520.0, 3.4e38, math.nan] * 3)
    slot = Slot("w", weight.clone(), torch.zeros(33), torch.zeros(33, dtype=dtype), 1, True)
    updater_on(CpuKernel, [slot], {"name": "sgd"}).step(0.1)
    torch.testing.assert_close(slot.model_weight, weight.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_nothing_beside_a_slot_is_written():
    memory, copies = torch.ones(100), torch.ones(100).bfloat16()
    slot = Slot("w", memory[3:38], torch.ones(35), copies[3:38], 1, True)
    updater_on(CpuKernel, [slot], {"name": "sgd"}).step(1.0)
    assert memory.tolist() == copies.tolist() == [1] * 3 + [0] * 35 + [1] * 62


@pytest.mark.parametrize("name", NAMES)
def test_the_thread_count_changes_no_bit(name, monkeypatch):
    monkeypatch.setattr(cpu, "ELEMENTS_PER_THREAD", 1000)
    monkeypatch.setattr(kernels, "FEWEST_COMPILED_ON_CPU", 0)
    results = []
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            slots = make_slots([(700, 601), (33,), (129, 3)])
            updater = updater_on(None, slots, {"name": name} | EXTRAS)
            norms = []
            for step in range(2):
                fill_grads(slots, step)
                norms.append(updater.step(0.01))
            results.append((norms, [slot.weight.numpy().tobytes() for slot in slots]))
    finally:
        torch.set_num_threads(before)
    assert all(result == results[0] for result in results)


def test_a_moment_that_decays_away_reaches_zero():
    slot = Slot("w", torch.ones(20), torch.full((20,), 1e-35), None, 1, True)
    updater = updater_on(CpuKernel, [slot], {"name": "sgd"})
    updater.step(1.0)
    slot.grad.zero_()
    for _ in range(100):
        updater.step(1.0)
    assert not updater.state["w"]["momentum_buffer"].any()


def test_the_fallback_allocates_a_bucket_at_a_time(monkeypatch):
    monkeypatch.setattr(multi_tensor, "CPU_BUCKET_SIZE", 1000)
    sizes = []

    class Watched(MultiTensorKernel):
        def update(self, step, weights, grads, state):
            sizes.append(sum(grad.numel() for grad in grads))

    updater_on(Watched, make_slots([(500, 10), *[(300,)] * 10]), {}).step(0.1)
    assert max(sizes) <= 1000 and sum(sizes) == 8000


@pytest.mark.parametrize("name", NAMES)
def test_the_compiled_kernel_is_chosen_without_a_word(name, caplog):
    caplog.set_level(logging.INFO)
    algorithm = load_algorithm(parse_optimizer({"name": name}), 1)
    assert kernels.choose_kernel(algorithm, ON_CPU) is CpuKernel and not caplog.records


def test_a_kernel_that_cannot_be_used_costs_one_line(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_chosen", {})
    monkeypatch.setitem(sys.modules, "launcher.optim.kernels.cpu", None)
    check_against_formulas(None, make_slots(SHAPES), VARIANTS[0])
    assert not caplog.messages  # An update this small does without it anyway.
    monkeypatch.setattr(kernels, "FEWEST_COMPILED_ON_CPU", 0)
    check_against_formulas(None, make_slots(SHAPES), VARIANTS[0])
    [line] = caplog.messages
    assert "multi-tensor" in line and "compiled CPU update" in line
    assert kernels.update_outcomes()[0][:2] == ("compiled CPU update", False)


def test_fast_paths_are_reported_with_reasons():
    report = {name: (active, why) for name, active, why, _ in kernels.update_outcomes()}
    assert report["compiled CPU update"][0]
    assert report["MindSpeed EMA AdamW"] == (False, "there is no npu device") or hasattr(
        torch, "npu"
    )


def multi_tensor_adam(
    chunk_size, noop_flag, tensor_lists, lr, beta1, beta2, epsilon, step, mode, bias_correction,
    weight_decay, /,
):  # fmt: skip
    """A mock with the signature that Apex and Transformer Engine share."""
    assert noop_flag.dtype == torch.int32 and not noop_flag.any() and mode == 1
    assert isinstance(chunk_size, int) and type(bias_correction) is int
    for grad, weight, mean, square in zip(*tensor_lists, strict=True):
        mean.copy_(beta1 * mean + (1 - beta1) * grad)
        square.copy_(beta2 * square + (1 - beta2) * grad**2)
        root = (square / (1 - bias_correction * beta2**step)).sqrt() + epsilon
        weight -= lr * (mean / (1 - bias_correction * beta1**step) / root + weight_decay * weight)


def npu_apply_fused_ema_adamw(
    grad, var, m, v, s, step, lr, ema_decay, beta1, beta2, eps, mode, bias_correction, weight_decay
):
    """A mock with MindSpeed's signature, which answers with new tensors."""
    assert step.dtype == torch.int64 and step.shape == (1,) and type(bias_correction) is bool
    assert all(tensor.dtype == torch.float32 for tensor in (grad, var, m, v, s))
    var, m, v = var.clone(), m.clone(), v.clone()
    settings = (lr, beta1, beta2, eps, step.item(), mode, int(bias_correction), weight_decay)
    multi_tensor_adam(1, torch.zeros(1).int(), [[grad], [var], [m], [v]], *settings)
    return var, m, v, ema_decay * s + (1 - ema_decay) * var


@pytest.mark.parametrize(
    ("kernel", "module", "variants"),
    [
        (vendor.TransformerEngineKernel, "transformer_engine.pytorch.optimizers", VARIANTS[:2]),
        (vendor.ApexKernel, "amp_C", VARIANTS[:2]),
        (vendor.MindSpeedKernel, "mindspeed.ops.npu_apply_fused_ema_adamw", VARIANTS[2:4]),
    ],
)
def test_vendor_operators_are_called_as_published(kernel, module, variants, monkeypatch):
    mock = SimpleNamespace(
        multi_tensor_adam=multi_tensor_adam, npu_apply_fused_ema_adamw=npu_apply_fused_ema_adamw
    )
    monkeypatch.setitem(sys.modules, module, mock)
    for values in variants:
        check_against_formulas(kernel, make_slots(SHAPES, torch.bfloat16), values | EXTRAS)


def test_a_vendor_kernel_with_wrong_numbers_is_passed_over(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    apex = UpdateCandidate("Apex AdamW", "cpu", "vendor:ApexKernel", "adamw")
    monkeypatch.setattr(kernels, "CANDIDATES", (apex, *kernels.CANDIDATES))
    adamw, sgd = (load_algorithm(parse_optimizer({"name": name}), 1) for name in ("adamw", "sgd"))
    monkeypatch.setitem(sys.modules, "amp_C", SimpleNamespace(multi_tensor_adam=multi_tensor_adam))
    assert kernels.choose_kernel(adamw, ON_CPU) is vendor.ApexKernel
    assert kernels.choose_kernel(sgd, ON_CPU) is CpuKernel
    monkeypatch.setitem(sys.modules, "amp_C", SimpleNamespace(multi_tensor_adam=lambda *_: None))
    assert kernels.choose_kernel(adamw, ON_CPU) is CpuKernel
    [line] = caplog.messages
    assert line == "Not using Apex AdamW: it failed its trial: its update differs from torch's"
    assert [outcome.broken for outcome in kernels.update_outcomes("cpu")] == [True, False]


def test_one_switch_turns_off_the_layers_kernels_and_the_updates(monkeypatch):
    monkeypatch.setattr(choosing, "_uses_fast_kernels", True)  # restored afterwards
    choosing.turn_off_fast_kernels()
    adamw = load_algorithm(parse_optimizer({"name": "adamw"}), 1)
    assert kernels.choose_kernel(adamw, ON_CPU) is MultiTensorKernel
    layers = kernels_for.__wrapped__(torch.device("cpu"), torch.float32)
    assert layers == Kernels(outcomes=layers.outcomes)
