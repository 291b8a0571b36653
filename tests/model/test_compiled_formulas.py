"""The formulas that only a compiled layer uses, against plain torch."""

import pytest
import torch
from torch.nn import functional

from launcher.devices.kernels import compiled, fp8_values, grouped, portable, traced
from launcher.devices.kernels.trial import try_kernel
from launcher.model.attention.normed_heads import NormedAndTurned
from launcher.model.experts.dispatcher import Sorting


@pytest.mark.parametrize("queries", [1, 3])
def test_normed_heads_and_their_gradients_are_autograds(queries):
    torch.manual_seed(0)
    heads = torch.randn(5, 2, 2, queries + 2, 8, requires_grad=True)
    gains = [torch.randn(8, requires_grad=True) for _ in range(2)]
    angles = torch.randn(5, 2, 1, 4)
    rope = 1.2 * angles.cos(), 1.2 * angles.sin()  # YaRN lengthens what it turns
    parts = heads[..., :queries, :].flatten(2, 3), heads[..., queries, :]
    expected = [
        portable.rotate(functional.rms_norm(part, [8], gain, 0.1), *rope)
        for part, gain in zip(parts, gains, strict=True)
    ]
    found = NormedAndTurned.apply(heads, *gains, *rope, 0.1)
    torch.testing.assert_close(list(found), expected)
    upstream = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(
        *(torch.autograd.grad(each, [heads, *gains], upstream) for each in (found, expected))
    )


@pytest.mark.parametrize("choices", [1, 3])
def test_counting_gives_the_order_of_a_stable_sort(choices):
    experts = torch.rand(40, 7, generator=torch.Generator().manual_seed(0)).topk(choices).indices
    experts += experts >= 2  # so that one expert gets no rows
    sorting, counts = Sorting.by_counting(experts, 8)
    torch.testing.assert_close(sorting, Sorting.by(experts))
    assert counts.tolist() == experts.flatten().bincount(minlength=8).tolist()


@pytest.mark.parametrize("choices", [1, 3])
def test_a_tokens_rows_are_summed(choices):
    rows, places = torch.randn(12, 4), torch.randperm(12).view(-1, choices)
    expected = functional.embedding_bag(places, rows, mode="sum")
    torch.testing.assert_close(traced.KERNELS.sum_of_rows(rows, places), expected)


@pytest.mark.parametrize("width", [24, 96, 3072, 16 * 257])
@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("last", [-900.0, torch.inf, torch.nan])
def test_a_compiled_scale_is_the_plain_one(width, dim, last, monkeypatch):
    values = torch.randn(3, width).bfloat16()
    values[-1, -1] = last
    expected = fp8_values.scale_for(values, fp8_values.E4M3, dim)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    found = fp8_values.scale_for(values, fp8_values.E4M3, dim)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("vocabulary", [1001, 1025, 2048, 3500])
def test_the_loss_by_pieces_is_cross_entropy(vocabulary, monkeypatch):
    logits = 30 * torch.randn(4, vocabulary)
    logits[0, 1000:] = -torch.inf  # as a padded vocabulary has
    labels, weights = torch.tensor([3, 1000, 0, vocabulary - 1]), torch.rand(4)
    expected = functional.cross_entropy(logits.requires_grad_(), labels, reduction="none")
    expected.backward(weights)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    overwritten = logits.detach().clone()
    torch.testing.assert_close(portable.softmax_loss_(overwritten, labels, weights), expected)
    torch.testing.assert_close(overwritten, logits.grad)


@pytest.mark.slow
def test_the_experts_gradients_are_added_by_a_compiled_kernel():
    try_kernel(
        "add_grouped_matmul", compiled.add_grouped_matmul(), torch.device("cpu"), torch.bfloat16
    )


def test_an_empty_groups_unwritten_product_is_not_added(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    totals, products = torch.ones(3, 1, 1), torch.tensor([2.0, torch.nan, 4.0]).view(3, 1, 1)
    grouped.add_unless_empty(totals, products, torch.tensor([5, 5, 9]))
    assert totals.flatten().tolist() == [3, 1, 5]
