"""On a CUDA device, training matches the CPU's. `make test-gpu` runs these."""

import pytest
import torch

from tests.support.configs import losses, saved_tensors, small_config
from tests.support.ranks import RankPool

pytestmark = pytest.mark.gpu

CUDA = ("train.device=cuda", "optimizer.name=fused_ema_adamw", "optimizer.lr=0.002")
PACKED = "finetune.name=sft dataset.neat_pack=true dataset.seq_length=256 model.num_query_groups=2"


@pytest.fixture(scope="module")
def gpu():
    pool = RankPool(1, "cuda")
    yield pool
    pool.close()


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2), ("fp16", 2e-2)]
)
@pytest.mark.parametrize("settings", ["", PACKED, "model.moe.num_experts=4", "finetune.name=lora"])
def test_losses_match_the_cpus(gpu, one_rank, tmp_path, settings, precision, tolerance):
    on_cuda = (*CUDA, *settings.split(), "train.loss_scale=128")
    one_rank.train(small_config(tmp_path / "cpu", *on_cuda, "train.device=cpu"))
    gpu.train(small_config(tmp_path / "cuda", *on_cuda, f"train.precision={precision}"))
    assert losses(tmp_path / "cuda") == pytest.approx(losses(tmp_path / "cpu"), abs=tolerance)


def test_resume_with_dropout(gpu, tmp_path):
    settings = (*CUDA, "model.dropout=0.1", "train.precision=fp32", "checkpoint.async_save=true")
    gpu.train(small_config(tmp_path / "whole", *settings))
    gpu.train(small_config(tmp_path / "parts", *settings, "train.stop_after_steps=3"))
    gpu.train(small_config(tmp_path / "parts", *settings))
    parts, whole = saved_tensors(tmp_path / "parts"), saved_tensors(tmp_path / "whole")
    torch.testing.assert_close(parts, whole, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_no_kernel_fails_its_trial(dtype):
    from launcher.devices.kernels import kernels_for, portable

    kernels = kernels_for(torch.device("cuda", 0), dtype)
    assert [outcome for outcome in kernels.outcomes if "trial" in outcome.why] == []
    assert (kernels.packed_attention is portable.packed_attention) == (dtype == torch.float32)


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.nproc=2 parallel.distributed_optimizer=true parallel.overlap_grad_reduce=true "
        "parallel.overlap_param_gather=true",
        "parallel.tensor=2 parallel.sequence=true",
        "parallel.pipeline=2 parallel.virtual_pipeline=2",
        "parallel.context=2",
    ],
)
def test_two_gpus_match_one(gpu, tmp_path, layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    gpu.train(small_config(tmp_path / "one", *CUDA, "train.precision=fp32"))
    pair = RankPool(2, "cuda")
    try:
        pair.train(small_config(tmp_path / "two", *CUDA, "train.precision=fp32", *layout.split()))
    finally:
        pair.close()
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-3)
