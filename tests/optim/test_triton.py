"""Triton picks its interpreter at import, so each check without a GPU has a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from launcher.optim import kernels
from launcher.optim.algorithm import load_algorithm
from launcher.optim.kernels.base import StorageFormat
from launcher.optim.kernels.trace import trace
from launcher.options.optimizer import parse_optimizer
from tests.optim.formulas import NAMES, VARIANTS, check_against_formulas, make_slots

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")

# The first has whole aligned blocks and a ragged end. The last starts at an odd address.
SHAPES = [(45, 47), (3,), (), (33, 32)]
EXTRAS = {"clip_grad": 30, "l2_regularization": 0.02}


def interpret():
    from launcher.optim.kernels.cuda import TritonKernel

    for values in VARIANTS:
        check_against_formulas(TritonKernel, make_slots(SHAPES), values | EXTRAS)
    # The interpreter truncates to bf16 where a GPU rounds, so allow one last place.
    for dtype, tolerance in ((torch.bfloat16, 2**-7), (torch.float16, 0.0)):
        slots = make_slots(SHAPES, copy_type=dtype, grad_type=dtype)
        check_against_formulas(TritonKernel, slots, VARIANTS[2], copy_tolerance=tolerance)


def compile_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget

    from launcher.optim.kernels.cuda import WARPS, build_kernel

    for name in NAMES:
        program = trace(load_algorithm(parse_optimizer({"name": name}), 1))
        fp32_count = 1 + len(program.results)
        kernel = build_kernel((*[torch.float32] * fp32_count, torch.bfloat16), program)
        kinds = ["*i64", "*i32", "*fp32", *["fp32"] * len(program.coefficient_names)]
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)))
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": WARPS})
        assert compiled.asm["cubin"]
        # Without wide loads and stores it would be far from the memory's rate.
        assert compiled.asm["ptx"].count("ld.global.v4") >= fp32_count
        assert compiled.asm["ptx"].count("st.global.v4") >= fp32_count - 1


@pytest.mark.engine
@pytest.mark.parametrize(("check", "interpreted"), [("interpret", "1"), ("compile_for_sm_90", "0")])
@pytest.mark.slow
def test_the_kernel_without_a_gpu(check, interpreted, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", f"from tests.optim.test_triton import {check}; {check}()"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.gpu
@pytest.mark.parametrize("values", VARIANTS, ids=lambda values: values["name"])
@pytest.mark.parametrize("copy_type", [None, torch.bfloat16, torch.float16])
def test_the_kernels_follow_the_formulas_on_a_gpu(values, copy_type):
    from launcher.optim.kernels.cuda import TritonKernel

    for kernel in (TritonKernel, kernels.MultiTensorKernel, None):
        slots = make_slots([(1024, 515), *SHAPES], copy_type, device="cuda")
        check_against_formulas(kernel, slots, values | EXTRAS)


@pytest.mark.gpu
def test_triton_is_chosen_on_a_gpu():
    algorithm = load_algorithm(parse_optimizer({"name": "fused_ema_adamw"}), 1)
    layout = StorageFormat(torch.device("cuda"), torch.float32, torch.bfloat16, torch.float32, True)
    assert kernels.choose_kernel(algorithm, layout).__name__ == "TritonKernel"
