"""A second derivative is refused. It must never be left out in silence."""

import ast
from pathlib import Path

import pytest
import torch

import launcher
from launcher.devices.kernels import kernels_for
from launcher.devices.kernels.trial import trial_arguments

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "operation", ["rms_norm", "swiglu", "clamped_swiglu", "rotate", "sink_attention"]
)
def test_a_kernel_refuses_to_build_a_graph_of_its_gradient(operation, dtype):
    arguments = trial_arguments(operation, CPU, dtype)
    output = getattr(kernels_for(CPU, dtype), operation)(*arguments)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(output.sum(), arguments[0], create_graph=True)


def test_every_hand_written_backward_refuses():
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
    assert decorators
    assert [name for name, found in decorators.items() if "first_order" not in found] == []
