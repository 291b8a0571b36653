"""Each family against transformers, in each layout.

A covering subset runs by default. WHOLE_MATRIX=1 runs every family in every layout.
"""

import os
from contextlib import closing

import pytest
import torch

from launcher.data.batches.loader import open_data
from launcher.data.request import DataRequest
from tests.support import probes
from tests.support.configs import losses, metrics
from tests.weights.huggingface.models import (
    LATER,
    load_model,
    logits_of,
    read_tensors,
    sample_ids,
    save_model,
)
from tests.weights.huggingface.runs import (
    PLAIN_STEP,
    batches_of,
    export,
    loss_and_backward,
    pretrained_config,
    samples_of,
)

pytestmark = pytest.mark.engine

LAYOUTS = {
    "one_rank": ["parallel.nproc=1"],
    "tensor": ["parallel.tensor=2"],
    "sequence": ["parallel.tensor=2", "parallel.sequence=true"],
    "pipeline": ["parallel.pipeline=2"],
    "expert": ["parallel.expert=2"],
    "context": ["parallel.context=2"],
    "all_to_all": ["parallel.context=2", "parallel.context_algorithm=all_to_all"],
    "data": [
        *("parallel.nproc=2", "parallel.distributed_optimizer=true"),
        *("parallel.overlap_grad_reduce=true", "parallel.overlap_param_gather=true"),
    ],
    "neat_pack": ["dataset.neat_pack=true"],
    "recompute": ["train.recompute=full"],
    "selective": ["train.recompute=selective"],
    "packed_context": ["dataset.neat_pack=true", "parallel.context=2"],
}
# Beside one rank. Between them, each kind of block meets each way of splitting it.
COVERING = {
    "deepseek_v3": ["tensor", "packed_context", "expert"],
    "deepseek_v2": ["pipeline", "selective"],
    "glm4_moe": ["data", "recompute"],
    "qwen2_moe": ["tensor"],
    "mixtral": ["neat_pack"],
    "gemma2": ["tensor", "context"],
    "gemma3_text": ["sequence", "pipeline"],
    "gpt_oss": ["tensor", "packed_context", "expert"],
    "phi3": ["packed_context", "tensor"],
    "qwen3_next": ["tensor", "neat_pack", "packed_context"],
    "qwen3_5_text": ["tensor", "all_to_all"],
    "qwen3_5_moe_text": ["pipeline"],
    "smollm3": ["tensor", "pipeline"],
    "olmo3": ["tensor", "sequence", "packed_context", "recompute"],
    "olmo3_biases": ["tensor", "data"],
    "minimax_m2": ["tensor"],
    "deepseek_v32": ["context"],
    "glm_moe_dsa": ["tensor", "pipeline", "packed_context"],
    "gemma4_text": ["tensor", "sequence", "pipeline", "recompute"],
    "gemma4_experts": ["tensor"],
}


def has_experts(variant):
    return any("experts" in key for key in LATER[variant][1])


def can_run(variant, layout):
    if layout == "expert":
        return has_experts(variant)
    if layout == "sequence":  # experts imply it
        return not has_experts(variant)
    return not (layout == "all_to_all" and "index_topk" in LATER[variant][1])


def cases():
    if os.environ.get("WHOLE_MATRIX"):
        return [(each, layout) for each in LATER for layout in LAYOUTS if can_run(each, layout)]
    others = [(each, layout) for each, layouts in COVERING.items() for layout in layouts]
    return [(each, "one_rank") for each in LATER] + others


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("variant", LATER)
def test_the_logits_are_those_of_transformers(tmp_path, one_rank, variant):
    ids = sample_ids(length=80)
    expected = logits_of(save_model(tmp_path, variant), ids)
    assert expected.std() > 0.5
    (logits,) = one_rank.call(probes.logits, pretrained_config(None, tmp_path), ids)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_longrope_goes_by_each_samples_own_length(tmp_path, one_rank):
    """The original context is 24."""
    model, ids = save_model(tmp_path, "phi3"), sample_ids(length=49)[:1]
    packing = {
        "segment_ids": torch.tensor([[1] * 24 + [2] * 25]),
        "position_ids": torch.tensor([[*range(24), *range(25)]]),
    }
    (logits,) = one_rank.call(probes.logits, pretrained_config(None, tmp_path), ids, packing)
    expected = torch.cat([logits_of(model, each) for each in ids.split([24, 25], dim=1)], dim=1)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("variant", "layout"), cases())
@pytest.mark.both_releases
def test_the_gradients_are_those_of_transformers(tmp_path, train, variant, layout):
    """transformers takes each sample by itself, however we pack or split the rows."""
    model = save_model(tmp_path / "base", variant)
    unbalanced = ["model.moe.aux_loss_coeff=0"] if has_experts(variant) else []
    overrides = (*PLAIN_STEP, *unbalanced, *LAYOUTS[layout])
    config = pretrained_config(tmp_path / "run", tmp_path / "base", *overrides)
    train(config)
    (step,) = batches_of(config)
    assert losses(tmp_path / "run") == pytest.approx(
        [loss_and_backward(model, samples_of(step))], abs=1e-4
    )

    trained = dict(load_model(export(tmp_path / "run", tmp_path / "out")).named_parameters())
    for name, parameter in model.named_parameters():
        if ".indexer." in name:  # transformers gives it no gradient, and a fine-tune freezes it
            parameter.grad = torch.zeros_like(parameter)
        # 1e-4, and less for a tensor whose gradient is small.
        tolerance = 1e-4 * parameter.grad.abs().max().clamp(0.01, 1).item()
        gradient = parameter - trained[name]
        torch.testing.assert_close(
            gradient,
            parameter.grad,
            rtol=0,
            atol=tolerance,
            msg=lambda text, name=name: f"{name}: {text}",
        )


@pytest.mark.slow
@pytest.mark.parametrize("variant", LATER)
def test_a_trained_export_gives_our_validation_loss(tmp_path, train, variant):
    save_model(tmp_path / "base", variant)
    overrides = ("optimizer.lr=1e-2", "train.eval_batches=1")
    config = pretrained_config(tmp_path / "run", tmp_path / "base", *overrides)
    train(config)
    folder = export(tmp_path / "run", tmp_path / "out")
    assert read_tensors(folder).keys() == read_tensors(tmp_path / "base").keys()
    with closing(open_data(DataRequest.from_config(config))) as data:
        ((step,),) = data.evaluation_steps("validation").values()
    expected = loss_and_backward(load_model(folder), samples_of(step))
    assert metrics(tmp_path / "run")[-1]["val_loss"] == pytest.approx(expected, abs=1e-4)
