"""Shapes that no family has, with each optimizer, against one rank."""

import pytest
import torch

from tests.support.configs import metrics, saved_tensors, small_config

pytestmark = [pytest.mark.engine, pytest.mark.slow]

COMMON = (
    "train.steps=3 model.init_std=0.1 model.post_norms=true model.attention_sinks=true "
    "model.layer_types=[sliding,linear,full] model.num_layers=3 model.sliding_window=7 "
    "model.attention_soft_cap=3 model.logit_soft_cap=4 model.mtp.num_layers=1"
)
LATENT = "model.latent_attention.key_value_rank=8 model.latent_attention.query_rank=12"
EXPERTS = (
    "model.moe.num_experts=4 model.moe.shared_ffn_hidden_size=16 model.moe.shared_gate=true "
    "model.moe.balancing_bias=true model.moe.sequence_aux_loss_coeff=0.1 model.bias=true"
)
SHARDED = "parallel.distributed_optimizer=true"


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        (f"{LATENT} optimizer.name=lars", f"parallel.tensor=2 parallel.nproc=4 {SHARDED}"),
        (f"{LATENT} optimizer.name=sgd finetune.name=lora", "parallel.tensor=2"),
        (
            f"{EXPERTS} optimizer.name=rmsprop optimizer.epsilon=1e-4",
            f"parallel.expert=2 {SHARDED}",
        ),
        (
            # A smaller eps would turn rounding into steps, which then send a token elsewhere.
            f"{EXPERTS} optimizer.name=fused_ema_adamw optimizer.eps=1e-2 "
            "model.attention_gate=true",
            "parallel.tensor=2 parallel.pipeline=2 parallel.layers_per_stage=[2,1]",
        ),
    ],
)
def test_a_layout_follows_one_rank(tmp_path, train, settings, layout):
    for name, more in ("one", ""), ("split", layout):
        train(small_config(tmp_path / name, *f"{COMMON} {settings} {more}".split()))
    for line, expected in zip(metrics(tmp_path / "split"), metrics(tmp_path / "one"), strict=True):
        keys = [key for key in expected if "loss" in key or "load" in key or key == "grad_norm"]
        assert [line[key] for key in keys] == pytest.approx(
            [expected[key] for key in keys], abs=1e-4
        )
    split, one = saved_tensors(tmp_path / "split"), saved_tensors(tmp_path / "one")
    torch.testing.assert_close(split, one, rtol=0, atol=1e-4)
