"""A second derivative is right, or refused. It must never be left out in silence."""

import ast
from pathlib import Path

import pytest
import torch

import launcher
from launcher.devices.kernels import kernels_for, portable
from launcher.devices.kernels.cpu import bf16, in_place
from launcher.devices.kernels.trial import trial_arguments
from tests.devices.test_kernels import in_float64

CPU = torch.device("cpu")


ROWS = ("rms_norm", "swiglu", "geglu", "rotate")
KERNELS = {
    **{f"Numba's {name}": getattr(bf16, name) for name in ROWS},
    **{f"in-place {name}": getattr(in_place, name) for name in (*ROWS, "clamped_swiglu")},
}


def second_derivatives(kernel, arguments, times=1):
    inputs = [each for each in arguments if getattr(each, "requires_grad", False)]
    output = arguments[0]
    for _ in range(times):
        output = kernel(output, *arguments[1:])
    gradients = torch.autograd.grad(output.double().sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(each.double().square().sum() for each in gradients), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", KERNELS)
def test_second_derivatives_are_torchs(name, dtype):
    _, operation = name.split()
    arguments = trial_arguments(operation, CPU, dtype)
    # Twice, so that the norm's input depends on its weight.
    times = 2 if operation == "rms_norm" else 1
    found = second_derivatives(KERNELS[name], arguments, times)
    formula = getattr(portable, operation)
    expected = second_derivatives(formula, in_float64(arguments), times)
    rounded = second_derivatives(formula, arguments, times)
    for ours, exact, torchs in zip(found, expected, rounded, strict=True):
        # In fp32 both errors are a few roundings, whose ratio changes with the processor.
        limit = 1e-5 * exact.norm() if dtype == torch.float32 else 3 * (torchs - exact).norm()
        assert (ours - exact).norm() < limit < 0.1 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_refuses_to_build_a_graph_of_its_gradient(dtype):
    arguments = trial_arguments("sink_attention", CPU, dtype)
    output = kernels_for(CPU, dtype).sink_attention(*arguments)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(output.sum(), arguments[0], create_graph=True)


def test_every_hand_written_backward_refuses_or_has_them():
    decorators = {
        f"{path.name}: {node.name}": [ast.unparse(each) for each in method.decorator_list]
        for path in Path(launcher.__file__).parent.rglob("*.py")
        if "autograd.Function" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ClassDef)
        and "torch.autograd.Function" in map(ast.unparse, node.bases)
        for method in node.body
        if getattr(method, "name", None) == "backward"
    }
    guards = {"first_order", "higher_orders_by_formula"}
    unguarded = [name for name, found in decorators.items() if guards.isdisjoint(found)]
    # Their backward is the identity, or itself a rotation, or torch's operators on the inputs.
    assert sorted(unguarded) == [
        "chunk.py: _Reaching",
        "normed_heads.py: NormedAndTurned",
        "rotation.py: Rotation",
        "sparse.py: _WithLoss",
        "weight_gradient.py: _Witnessed",
    ]
