"""Sparse attention's indexer. tests/families/test_every_family.py has its logits and gradients."""

import inspect
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

from launcher.devices.kernels.blocked_attention import Scoring, chosen_attention, chosen_weights
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.weights.huggingface.models import load_model, read_tensors, save_model
from tests.weights.huggingface.runs import (
    PLAIN_STEP,
    batches_of,
    export,
    loss_and_backward,
    pretrained_config,
    samples_of,
)

pytestmark = pytest.mark.engine

WEIGHT = 0.7
SPARSE = (
    *("model.latent_attention.key_value_rank=16", "model.indexer.top_k=8"),
    *("model.indexer.num_heads=16", "model.indexer.head_size=8", "model.init_std=0.1"),
)
SHARED = "model.indexer.shared_layers=[1,3]"


def indexer_losses(model, ids):
    """Each indexer's sum over the tokens, by equation 4 of DeepSeek-V3.2's report."""
    attentions = [layer.self_attn for layer in model.model.layers if layer.self_attn.indexer]
    given, weights = [], []
    hooks = [
        each.register_forward_hook(lambda *call: weights.append(call[2][1])) for each in attentions
    ]
    hooks += [
        each.indexer.register_forward_pre_hook(
            lambda *call: given.append(call[2]), with_kwargs=True
        )
        for each in attentions
    ]
    with torch.no_grad():
        model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    for attention, inputs, of_heads in zip(attentions, given, weights, strict=True):
        with_gradients = inspect.unwrap(type(attention.indexer).forward)
        with mock.patch.object(
            modeling_glm_moe_dsa, "select_indexer_tokens", lambda s, *_, **__: s
        ):
            scores = with_gradients(attention.indexer, **inputs)
        target = of_heads.mean(1)
        log_shares = scores.masked_fill(target == 0, -torch.inf).log_softmax(2)
        yield (target * (target.log() - log_shares))[target > 0].sum()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.nproc=1",
        "parallel.tensor=2",
        "parallel.pipeline=2 train.recompute=full",
        "parallel.context=2 dataset.neat_pack=true",
        "parallel.nproc=2 parallel.distributed_optimizer=true parallel.overlap_grad_reduce=true "
        "parallel.overlap_param_gather=true model.indexer.top_k=128",
    ],
)
def test_its_loss_trains_the_indexer_and_nothing_else(tmp_path, train, layout):
    top_k = {"index_topk": 128} if "top_k" in layout else {}
    model = save_model(tmp_path / "base", "glm_moe_dsa", **top_k)
    model.set_attn_implementation("eager")
    overrides = (*PLAIN_STEP, f"model.indexer.loss_weight={WEIGHT}", *layout.split())
    config = pretrained_config(tmp_path / "run", tmp_path / "base", *overrides)
    train(config)
    samples = samples_of(batches_of(config)[0])
    tokens = sum(each["input_ids"].numel() for each in samples)
    by_sample = [torch.stack([*indexer_losses(model, each["input_ids"])]) for each in samples]
    by_layer = sum(by_sample) / tokens
    (WEIGHT * by_layer.sum()).backward()
    (line,) = metrics(tmp_path / "run")
    assert line["indexer_loss"] == pytest.approx(by_layer.mean().item(), abs=1e-4)
    assert line["loss"] == pytest.approx(loss_and_backward(model, samples), abs=1e-4)
    trained = dict(load_model(export(tmp_path / "run", tmp_path / "out")).named_parameters())
    for name, parameter in model.named_parameters():
        assert parameter.grad.abs().max() > 1e-3 or "indexer" not in name
        torch.testing.assert_close(parameter - trained[name], parameter.grad, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_fine_tune_freezes_it_and_pretraining_goes_on_training_it(tmp_path, one_rank):
    base, tuned, later = tmp_path / "base", tmp_path / "tuned", tmp_path / "later"
    save_model(base, "deepseek_v32")
    decay = ("optimizer.name=fused_ema_adamw", "optimizer.lr=1e-2", "optimizer.weight_decay=0.5")
    one_rank.train(pretrained_config(tuned, base, *decay))
    assert "indexer_loss" not in metrics(tuned)[0]
    source = (f"checkpoint.init_from={tuned}", "checkpoint.init_weights=ema")
    one_rank.train(small_config(later, *source, "train.steps=1"))
    before = read_tensors(base)
    frozen, trained = (read_tensors(export(run, run / "out")) for run in (tuned, later))
    for name in (name for name in before if "indexer" in name):
        assert frozen[name].equal(before[name]) and not trained[name].equal(before[name])


@pytest.mark.slow
@pytest.mark.both_releases
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.pipeline=2 parallel.virtual_pipeline=2",
        "parallel.tensor=2",
        "parallel.context=2",
    ],
)
def test_a_shared_choice_gives_the_losses_of_one_rank(tmp_path, train, layout):
    common = (*SPARSE, SHARED, "train.steps=3", "model.mtp.num_layers=1")
    train(small_config(tmp_path / "one", *common))
    train(small_config(tmp_path / "split", *common, *layout.split()))
    assert losses(tmp_path / "split") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)
    ours, expected = (saved_tensors(tmp_path / name) for name in ("split", "one"))
    assert any(name.startswith("model/mtp.") and "indexer" in name for name in ours)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def digits_in_bf16(config, rank, numbers):
    from launcher.model.layers.handovers import joined
    from launcher.train.state.local_model import LocalModel

    attention = LocalModel(config, rank).chunks[0].decoder.layers[0].self_attention
    choice, stream = attention.block.choice, torch.zeros(1, 1, 0, dtype=torch.bfloat16)
    return attention.from_digits(joined(stream, [choice], {choice: attention.as_digits(numbers)}))


def test_a_choice_is_handed_on_exactly_in_16_bits(one_rank):
    numbers = torch.tensor([[[0, 255, 256, 257, 4097, 65535, 65537, 2**24 - 1]]], dtype=torch.int32)
    (found,) = one_rank.call(digits_in_bf16, small_config(None, *SPARSE), numbers)
    assert found.tolist() == numbers.tolist()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def scores_in_blocks(config, rank):
    """On a rank, where Megatron can be imported."""
    from launcher.model.attention.indexer import Index

    length, count, generator = 1500, 20, torch.Generator().manual_seed(0)
    shapes = (2, 8), (2, 8), (2, 6), (12, 9), (1, 8)
    parts = [torch.randn(length, 1, *each, generator=generator).requires_grad_() for each in shapes]
    query, key, value, *of_index = parts
    scoring = Scoring(0.3)
    with LargestTensor() as largest:
        index = Index(*of_index)
        chosen = index.best_keys(count)
        output = chosen_attention(scoring, chosen, query, key, value)
        target = chosen_weights(scoring, chosen, query, key, value) / 2
        ours = torch.autograd.grad(
            output.square().sum() + index.divergence(chosen, target).sum(), parts
        )
    assert largest.size < length**2 / 3

    queries, weights = of_index[0][:, 0, :, :8], of_index[0][:, 0, :, 8:]
    scores = (weights * (queries @ of_index[1][:, 0, 0].T).relu()).sum(1)
    is_past = torch.ones(length, length, dtype=torch.bool).tril()
    best = scores.masked_fill(~is_past, -torch.inf).topk(count).indices
    hidden = ~(torch.zeros_like(is_past).scatter_(1, best, True) & is_past)
    whole = 0.3 * torch.einsum("qhd,khd->hqk", query[:, 0], key[:, 0])
    shares = whole.masked_fill(hidden, -torch.inf).softmax(2)
    loss = torch.einsum("hqk,khd->qhd", shares, value[:, 0]).square().sum()
    log_shares = scores.masked_fill(hidden, -torch.inf).log_softmax(1)
    loss -= (shares.detach().mean(0)[~hidden] * log_shares[~hidden]).sum()
    torch.testing.assert_close(ours, torch.autograd.grad(loss, parts), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_long_row_needs_no_whole_score_matrix(one_rank):
    one_rank.call(scores_in_blocks, small_config(None))
