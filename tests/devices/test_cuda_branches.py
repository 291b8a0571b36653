"""The code for CUDA alone, as far as a CPU can run it. Vendors' packages are mocks."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._triton import has_triton_package

from launcher import Config
from launcher.devices import hardware, variables
from launcher.devices.kernels import choose, compiled, cuda, flash, portable
from launcher.devices.kernels.trial import results_of, trial_arguments
from launcher.errors import UserError
from launcher.optim.kernels import CANDIDATES as UPDATE_CANDIDATES
from tests.support.attention import assert_close_in_16_bits
from tests.support.configs import losses, small_config

CPU = torch.device("cpu")
ATTENTION = [
    candidate for candidate in cuda.CANDIDATES if candidate.operation == "packed_attention"
]


def attend_between(bounds, query, key, value, scale):
    assert bounds.dtype == torch.int32 and query.is_contiguous() and query.dim() == 3
    assert query.dtype in (torch.bfloat16, torch.float16)
    segments = portable.Segments(tuple(bounds.diff().tolist()), CPU)
    heads = (part[:, None] for part in (query, key, value))
    return portable.packed_attention(*heads, segments, scale, 0.0)[:, 0].contiguous()


def install_mocks(patch, capability, engine_takes=lambda query: True):
    """Returns the list that each call of a mock is noted in."""
    calls = []

    def flash_forward(q, k, v, sinks, scoring, sequences):
        calls.append("flash")
        return attend_between(sequences.query_bounds, q, k, v, scoring.scale)

    def engine_layer(heads, size, *, num_gqa_groups, qkv_format, attn_mask_type, softmax_scale):
        def forward(q, k, v, *, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv):
            assert (q.shape[1:], k.shape[1]) == ((heads, size), num_gqa_groups)
            if not engine_takes(q):
                raise ValueError("No dot product attention backend is available")
            calls.append("engine")
            return attend_between(cu_seqlens_q, q, k, v, softmax_scale).flatten(1)

        assert (qkv_format, attn_mask_type) == ("thd", "padding_causal")
        return forward

    def accumulate(inputs, output_gradient, main_grad):
        calls.append("apex")
        main_grad.addmm_(output_gradient.t().float(), inputs.float())

    mocks = {
        "transformer_engine.pytorch": SimpleNamespace(DotProductAttention=engine_layer),
        "fused_weight_gradient_mlp_cuda": SimpleNamespace(wgrad_gemm_accum_fp32=accumulate),
    }
    # test_flash.py plays the operators below this.
    patch.setattr(flash._TorchFlash, "apply", flash_forward)
    for name, mock in mocks.items():
        patch.setitem(sys.modules, name, mock)
    patch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    patch.setenv("NVTE_UNFUSED_ATTN", "")
    patch.delenv("NVTE_UNFUSED_ATTN")
    return calls


@pytest.mark.parametrize(("capability", "used"), [((8, 0), "flash"), ((9, 0), "engine")])
def test_packed_rows_go_to_transformer_engine_from_hopper_on(monkeypatch, capability, used):
    calls = install_mocks(monkeypatch, capability)
    choose(ATTENTION, CPU, torch.bfloat16, with_trial=True)
    assert calls == [used]


def test_a_shape_that_transformer_engine_has_no_kernel_for_goes_to_torch(monkeypatch, caplog):
    calls = install_mocks(monkeypatch, (9, 0), engine_takes=lambda query: query.shape[-1] == 64)
    kernels = choose(ATTENTION, CPU, torch.bfloat16, with_trial=True)
    heads, segments = torch.randn(3, 9, 1, 2, 24).bfloat16(), portable.Segments((4, 5), CPU)
    for _ in range(2):
        found = kernels.packed_attention(*heads, segments, 0.2, 0.0)
        assert found.equal(portable.packed_attention(*heads, segments, 0.2, 0.0))
    assert calls == ["engine"]
    assert len(caplog.messages) == 1
    assert cuda.os.environ["NVTE_UNFUSED_ATTN"] == "0"


@pytest.mark.slow
@pytest.mark.parametrize(
    "operation",
    [
        "swiglu",
        "clamped_swiglu",
        "rotate",
        "softmax_loss_",
        "softmax_statistics",
        "softmax_gradient_",
    ],
)
@pytest.mark.parametrize("graphs_that_compile", [0, 1, 2])
def test_a_failure_to_compile_forward_or_backward_costs_only_speed(
    monkeypatch, caplog, operation, graphs_that_compile
):
    graphs, plain_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        if len(graphs) > graphs_that_compile:
            raise RuntimeError("out of registers")
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f, **more: plain_compile(f, backend=backend, **more)
    )
    found, expected = (
        results_of(operation, kernel, trial_arguments(operation, CPU, torch.float32))
        for kernel in (getattr(compiled, operation)(), getattr(portable, operation))
    )
    torch.testing.assert_close(found, expected)
    assert len(graphs) == (1 if operation.startswith("softmax") else 2)
    warned = [line for line in caplog.messages if line.startswith("Going on without compiled")]
    assert len(warned) == max(0, len(graphs) - graphs_that_compile)


def test_geglus_own_gradient(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    arguments = trial_arguments("geglu", CPU, torch.float32)
    results = (results_of("geglu", each, arguments) for each in (compiled.geglu(), portable.geglu))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_narrower_values_reach_the_packed_kernels_padded(monkeypatch, capability):
    calls = install_mocks(monkeypatch, capability)
    kernel = choose(ATTENTION, CPU, torch.bfloat16, with_trial=False).packed_attention
    torch.manual_seed(0)
    heads = [torch.randn(9, 1, 2, size) for size in (24, 24, 16)]
    assert_close_in_16_bits(
        lambda q, k, v, sinks, scoring, segments: kernel(q, k, v, segments, scoring.scale, 0.0),
        [*heads, None, portable.Scoring(0.2), portable.Segments((4, 5), CPU)],
    )
    assert len(calls) == 1


def train_on_cudas_kernels(config, rank):
    from launcher.devices import kernels
    from tests.support.ranks import run_training

    # torch remembers the answer, and this rank serves later tests.
    has_triton_package()
    with pytest.MonkeyPatch.context() as patch:
        calls = install_mocks(patch, (9, 0))
        patch.setitem(sys.modules, "triton", sys.modules.get("triton") or SimpleNamespace())
        patch.setattr(torch, "compile", lambda function, **options: function)
        patch.setattr(
            kernels.import_module(f"{kernels.__name__}.cpu"), "CANDIDATES", cuda.CANDIDATES
        )
        kernels.kernels_for.cache_clear()
        try:
            run_training(config, rank)
        finally:
            kernels.kernels_for.cache_clear()
    return set(calls)


@pytest.mark.slow
@pytest.mark.engine
def test_training_on_cudas_kernels_matches_the_cpus(one_rank, tmp_path):
    settings = "finetune.name=sft dataset.neat_pack=true dataset.seq_length=256 train.steps=3 "
    settings += "model.num_query_groups=2 train.precision=bf16"
    one_rank.train(small_config(tmp_path / "cpu", *settings.split()))
    called = one_rank.call(
        train_on_cudas_kernels, small_config(tmp_path / "cuda", *settings.split())
    )
    assert called == [{"engine", "apex"}]
    assert losses(tmp_path / "cuda") == pytest.approx(losses(tmp_path / "cpu"), abs=2e-2)


def test_the_one_pass_update_comes_before_the_vendors():
    assert next(each for each in UPDATE_CANDIDATES if each.device_type == "cuda").optimizer is None


@pytest.mark.parametrize(
    ("capability", "layout", "own_value", "value"),
    [
        ("9.0", {"tensor": 2}, None, "1"),
        ("8.0", {"context": 2}, None, "1"),
        ("Failed to initialize NVML", {"tensor": 2}, None, "1"),
        ("10.0", {"tensor": 2}, None, None),
        ("9.0", {"nproc": 2}, None, None),
        ("9.0", {"tensor": 2}, "8", None),
    ],
)
def test_one_connection_where_layers_are_split_before_blackwell(
    tmp_path, monkeypatch, capability, layout, own_value, value
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {capability}\necho {capability}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", own_value or "")
    found = variables.device_variables(Config(train={"device": "cuda"}, parallel=layout))
    assert found.get("CUDA_DEVICE_MAX_CONNECTIONS") == value


def test_a_torch_npu_that_fails_to_import_is_named(tmp_path, monkeypatch, caplog):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="installed, but fails: undefined symbol"):
        hardware.find_device("npu")
    monkeypatch.setattr(hardware, "has_driver", lambda kind: kind == "npu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert hardware.find_device("auto") == CPU
    assert "has a driver for NPU, but torch_npu is installed, but fails" in caplog.text
