"""`train.precision=fp8` from end to end. Every run is held to CUDA's conditions."""

from collections import Counter
from functools import cache

import pytest
import torch

from launcher.planning.flops import fp8_flops_per_token
from launcher.planning.plan import make_plan
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.support.fp8 import E4M3, E5M2, AsOnCuda, hoppers_kernels

pytestmark = [pytest.mark.engine, pytest.mark.slow]

BASE = "train.precision=fp8 model.num_layers=2 optimizer.name=fused_ema_adamw optimizer.lr=0.002"
SEQUENCE = "parallel.tensor=2 parallel.sequence=true"
OVERLAPPED = (
    "parallel.nproc=2 parallel.distributed_optimizer=true parallel.overlap_grad_reduce=true "
    "parallel.overlap_param_gather=true"
)
UNPADDED = "finetune.name=sft dataset.seq_length=128 finetune.no_pad_to_seq_lengths=true"
LORA = "finetune.name=lora dataset.seq_length=128"
EXPERTS = "model.moe.num_experts=4 model.moe.shared_ffn_hidden_size=32 model.moe.shared_gate=true"
LATENT = (
    "model.latent_attention.key_value_rank=32 model.latent_attention.rope_head_size=16 "
    "model.head_size=32 model.mtp.num_layers=1"
)


def config_for(folder, *settings):
    return small_config(folder, *" ".join([BASE, *settings]).split())


def train_as_on_cuda(config, rank, keeps_weights=True):
    from launcher.model.linear import fp8
    from tests.support.ranks import run_training

    with hoppers_kernels(), AsOnCuda() as seen, pytest.MonkeyPatch.context() as patch:
        if not keeps_weights:
            patch.setattr(fp8, "_kept", lambda weight, name, make: make())
        run_training(config, rank)
    return seen.in_fp8, seen.wider, seen.casts


@pytest.fixture(scope="module")
def run(one_rank, two_ranks, tmp_path_factory):
    @cache
    def trained(settings, keeps_weights=True):
        config = config_for(tmp_path_factory.mktemp("run"), "train.steps=4", settings)
        pool = one_rank if config.parallel.world_size == 1 else two_ranks
        pool.call(train_as_on_cuda, config, keeps_weights)
        return config.run_dir

    return trained


def test_the_layers_three_matmuls_are_fp8_and_a_weight_is_cast_once_a_step(one_rank, tmp_path):
    # 40 tokens in each of 4 micro-batches, which is no width of the model.
    config = config_for(tmp_path, "train.steps=1 train.eval_batches=0 dataset.seq_length=20")
    ((in_fp8, wider, casts),) = one_rank.call(train_as_on_cuda, config)
    expected, weights = Counter(), [(192, 64), (64, 64), (256, 64), (64, 128)] * 2
    for outputs, inputs in weights * 4:
        expected[E4M3, torch.bfloat16, 40, inputs, outputs] += 1
        expected[E5M2, torch.bfloat16, 40, outputs, inputs] += 1
        expected[E5M2, torch.float32, outputs, 48, inputs] += 1
    assert Counter(in_fp8) == expected
    assert wider and all(config.model.vocab_size in sizes for sizes in wider)
    assert sorted(shape for shape in casts if shape[0] != 40) == sorted(weights)

    plan, elements = make_plan(config, "cpu"), sum(rows * columns for rows, columns in weights)
    assert plan.memory.parts["fp8_weights"] == 2 * elements
    assert fp8_flops_per_token(config) == 6 * elements


def test_experts_multiply_in_fp8_and_their_router_does_not(one_rank, tmp_path):
    config = config_for(tmp_path, "train.steps=1 train.eval_batches=0 model.moe.num_experts=5")
    ((_, wider, casts),) = one_rank.call(train_as_on_cuda, config)
    inner = config.model.moe.ffn_hidden_size
    stacks = Counter(shape for shape in casts if len(shape) == 3)
    assert stacks == {(5, 2 * inner, 64): 2, (5, 64, inner): 2}
    assert {5 in sizes for sizes in wider if config.model.vocab_size not in sizes} == {True}


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ("", "parallel.tensor=2"),
        (UNPADDED, f"{SEQUENCE} train.recompute=full"),
        ("", "parallel.pipeline=2"),
        (LATENT, "parallel.context=2 parallel.context_algorithm=all_to_all"),
        (LORA, SEQUENCE),
        (f"{EXPERTS} model.bias=true", "parallel.expert=2"),
        (f"{EXPERTS} {LORA}", SEQUENCE),
    ],
)
@pytest.mark.both_releases
def test_it_stays_near_one_rank_in_bf16(run, settings, layout):
    found, expected = run(f"{settings} {layout}"), run(f"{settings} train.precision=bf16")
    for line, reference in zip(metrics(found), metrics(expected), strict=True):
        assert line["loss"] == pytest.approx(reference["loss"], rel=0.005)
        assert line["grad_norm"] == pytest.approx(reference["grad_norm"], rel=0.05)
    assert losses(found) != losses(expected)


def test_no_kept_weight_is_stale(run):
    """Weights change in the update, as they are gathered in forward, and for the EMA's loss."""
    settings = f"{EXPERTS} {OVERLAPPED} train.eval_every=2"
    kept, fresh = (
        [
            {key: line[key] for key in line if "loss" in key}
            for line in metrics(run(settings, keeps))
        ]
        for keeps in (True, False)
    )
    assert kept == fresh and kept[1]["val_loss"] != kept[1]["val_loss_ema"]


@pytest.mark.both_releases
def test_it_resumes_exactly_and_saves_what_bf16_does(run, train, tmp_path):
    # Not by `run`, which hides some of the kernels that `train` uses.
    train(config_for(tmp_path / "whole", "train.steps=4"))
    for more in ("train.stop_after_steps=2", ""):
        train(config_for(tmp_path / "parts", "train.steps=4", more))
    found = saved_tensors(tmp_path / "parts")
    torch.testing.assert_close(found, saved_tensors(tmp_path / "whole"), rtol=0, atol=0)
    in_bf16 = saved_tensors(run(" train.precision=bf16"))
    assert {key: each.dtype for key, each in found.items()} == {
        key: each.dtype for key, each in in_bf16.items()
    }


@pytest.mark.parametrize("layout", ["", "parallel.tensor=2"])
def test_the_validation_loss_is_within_two_percent_of_bf16s(train, tmp_path, layout):
    settings = f"train.steps=40 train.micro_batch_size=8 train.eval_every=0 {layout}"
    found, expected = (
        train(config_for(tmp_path / precision, settings, f"train.precision={precision}"))
        for precision in ("fp8", "bf16")
    )
    assert found["val_loss"] == pytest.approx(expected["val_loss"], rel=0.02)
    assert found["val_loss"] < losses(tmp_path / "fp8")[0] - 1.5
