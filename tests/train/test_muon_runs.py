"""Muon on the launcher's models, and the EMA that any optimizer may keep."""

import re

import pytest
import torch

from tests.optim.formulas import plain_step
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.train.test_layouts import OVERLAPPED, SEQUENCE, SHARDED, assert_same_training, run

__all__ = ["run"]
pytestmark = [pytest.mark.engine, pytest.mark.slow]

MUON = "optimizer.name=muon optimizer.lr=0.002 optimizer.ema_decay=0.5 model.num_layers=2"
DENSE = f"{MUON} model.num_query_groups=2 model.vocab_size=267"
EXPERTS = f"{MUON} model.moe.num_experts=4 model.moe.aux_loss_coeff=0.05"
HYBRID = (
    f"{EXPERTS} model.layer_types=[linear,full] model.attention_gate=true model.num_query_groups=2 "
    "model.moe.shared_ffn_hidden_size=32 model.moe.shared_gate=true model.tie_embeddings=false"
)
LATENT = (
    f"{MUON} model.latent_attention.key_value_rank=16 model.latent_attention.query_rank=24 "
    "model.latent_attention.value_head_size=12 model.mtp.num_layers=1"
)
LORA = f"{DENSE} finetune.name=lora optimizer.lr=0.01 dataset.seq_length=128"


def weights_and_gradients(config, rank):
    """The first weights, each step's rate and mean gradient, and the last weights."""
    from launcher.optim.update import Updater
    from tests.support.ranks import run_training

    plain_step, steps, weights = Updater.step, [], []

    def whole(slot, values):
        tensor = torch.zeros(slot.parameter.shape, dtype=torch.float64)
        for box in slot.boxes(values):
            tensor[box.box] = box.values
        return tensor

    def step(updater, lr, grad_scale, *more):
        slots = updater.slots
        weights.append({slot.name: whole(slot, slot.weight) for slot in slots})
        steps.append((lr, [whole(slot, slot.grad) * grad_scale for slot in slots]))
        return plain_step(updater, lr, grad_scale, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "step", step)
        run_training(config, rank)
    return weights[0], steps


def rows_of_matrices(name, weight, model):
    """From the names and Megatron's order of rows, not from the model's description."""
    if weight.ndim != 2 or re.search("embed|output_layer|router|gate_weight", name):
        return []
    groups, sizes = 1, [len(weight)]
    if re.search(r"linear_qkv\.(weight|lora_b)", name):
        groups, head = model.num_query_groups, model.head_size
        sizes = [model.num_heads // groups * head] * (1 + model.attention_gate) + [head, head]
    elif name.endswith("in_proj.weight"):
        net = model.delta_net
        groups, heads = net.num_key_heads, net.num_value_heads // net.num_key_heads
        sizes = [net.key_head_size] * 2 + [heads * net.value_head_size] * 2 + [heads] * 2
    return [part.flatten() for part in torch.arange(len(weight)).view(groups, -1).split(sizes, 1)]


@pytest.mark.parametrize("settings", [HYBRID, LATENT, LORA], ids=["hybrid", "latent", "lora"])
def test_five_steps_equal_the_formula_on_fused_and_expert_matrices(one_rank, tmp_path, settings):
    config = small_config(tmp_path, *settings.split(), "train.steps=5", "optimizer.lr=0.02")
    [(weights, steps)] = one_rank.call(weights_and_gradients, config)
    states = [{"matrices": rows_of_matrices(*each, config.model)} for each in weights.items()]
    for number, (lr, gradients) in enumerate(steps, start=1):
        plain_step(config.optimizer, list(weights.values()), gradients, states, lr, number)
    saved = saved_tensors(tmp_path)
    for (name, weight), state in zip(weights.items(), states, strict=True):
        torch.testing.assert_close(saved[f"model/{name}"], weight.float(), rtol=0, atol=1e-5)
        torch.testing.assert_close(
            saved[f"ema_model/{name}"], state["s"].float(), rtol=0, atol=1e-5
        )
        has_muon = f"optimizer/momentum_buffer/{name}" in saved
        assert has_muon == bool(state["matrices"]) != (f"optimizer/exp_avg/{name}" in saved)


LAYOUTS = {
    "data": (DENSE, "parallel.nproc=2"),
    "sharded": (DENSE, OVERLAPPED),
    "pipeline": (DENSE, "parallel.pipeline=2"),
    "tensor, sharded": (DENSE, f"{SHARDED} parallel.nproc=4 parallel.tensor=2"),
    "context": (DENSE, f"{SHARDED} parallel.context=2"),
    "expert, sharded": (HYBRID, f"{SHARDED} parallel.nproc=4 parallel.expert=2"),
    "hybrid, tensor": (HYBRID, SEQUENCE),
    "latent, tensor": (LATENT, SEQUENCE),
    "lora, tensor": (LORA, "parallel.tensor=2"),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_each_layout_trains_as_one_rank_does(run, case):
    settings, layout = LAYOUTS[case]
    assert_same_training(run(f"{settings} {layout}"), run(settings))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 2e-2)])
def test_16_bits_stay_near_fp32_and_resume_exactly(run, train, tmp_path, precision, tolerance):
    settings = f"{DENSE} {SHARDED} train.precision={precision}"
    assert losses(run(settings)) == pytest.approx(losses(run(DENSE)), abs=tolerance)
    train(small_config(tmp_path, *settings.split(), "train.stop_after_steps=4"))
    train(small_config(tmp_path, *settings.split()))
    torch.testing.assert_close(
        saved_tensors(tmp_path), saved_tensors(run(settings)), rtol=0, atol=0
    )


def test_a_run_goes_on_in_another_layout(run, train, tmp_path):
    train(small_config(tmp_path, *f"{DENSE} {SHARDED} train.stop_after_steps=4".split()))
    train(small_config(tmp_path, *DENSE.split(), "parallel.tensor=2"))
    assert losses(tmp_path) == pytest.approx(losses(run(DENSE)), abs=1e-4)


def evaluate_average(config, rank):
    from launcher.train.session import evaluate

    return evaluate(config, rank, config.run_dir, "ema")["val_loss"]


def test_an_average_disturbs_nothing_is_evaluated_and_may_begin_late(run, one_rank, tmp_path):
    sgd, ema = "optimizer.name=sgd train.eval_every=3", "optimizer.ema_decay=0.9"
    plain, averaged = run(sgd), run(f"{sgd} {ema}")
    assert losses(averaged) == losses(plain)
    last = metrics(averaged)[-1]
    [evaluated] = one_rank.call(evaluate_average, small_config(averaged, *sgd.split(), ema))
    assert evaluated == last["val_loss_ema"] != last["val_loss"]
    assert "val_loss_ema" not in metrics(plain)[-1]

    one_rank.train(small_config(tmp_path, *sgd.split(), "train.stop_after_steps=9"))
    before = saved_tensors(tmp_path)
    summary = one_rank.train(small_config(tmp_path, *sgd.split(), ema))
    assert any("has no EMA" in warning for warning in summary["warnings"])
    after, name = saved_tensors(tmp_path), "decoder.final_layernorm.weight"
    assert all(after[key].equal(values) for key, values in saved_tensors(plain).items())
    expected = before[f"model/{name}"].lerp(after[f"model/{name}"], 1 - 11 / 20)
    torch.testing.assert_close(after[f"ema_model/{name}"], expected)
