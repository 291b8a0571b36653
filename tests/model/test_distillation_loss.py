"""The distillation loss and its gradient against the formula, and the keys of stored rows."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.data.storage.teacher_store import rows_of
from launcher.model.loss import distillation
from launcher.model.loss.distillation import LossesOfLogits, StudentTargets, TeacherOutcomes

ALONE = SimpleNamespace(size=lambda: 1, rank=lambda: 0)


def plain_divergence(teacher_logits, student_logits, temperature, top_k):
    """Each position's KL(teacher, student). The teacher gives only tokens that the student has."""
    size = min(teacher_logits.shape[1], student_logits.shape[1])
    theirs = (teacher_logits[:, :size].double() / temperature).softmax(1)
    ours = (student_logits.double() / temperature).softmax(1)
    if top_k is None or top_k >= size:
        return (theirs * (theirs.log() - ours[:, :size].log())).sum(1)
    ids = theirs.topk(top_k).indices
    theirs, ours = (
        torch.cat([each.gather(1, ids), each.scatter(1, ids, 0).sum(1, keepdim=True)], dim=1)
        for each in (theirs, ours)
    )
    return (theirs * (theirs.log() - ours.log())).sum(1)


def targets_for(teacher_logits, labels, size, temperature, weight, top_k):
    kept = []
    size = min(size, teacher_logits.shape[1])
    outcomes = TeacherOutcomes(lambda *each: kept.append(each), top_k, size, temperature, ALONE)
    outcomes.losses_(teacher_logits.clone(), None)
    ids, values = map(torch.cat, zip(*kept, strict=True))
    places, terms = np.arange(len(labels)), torch.zeros(len(labels), 2)
    return StudentTargets(
        labels, lambda at: (ids[at], values[at]), places, terms, temperature, weight, ALONE
    )


@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(2, 40), st.integers(2, 40)),
    spread=st.sampled_from([0.1, 3.0, 20.0]),
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
    weight=st.sampled_from([0.0, 0.3, 1.0]),
    top_k=st.none() | st.integers(1, 45),
)
def test_losses_and_gradients_equal_the_formula(sizes, spread, temperature, weight, top_k):
    generator = torch.Generator().manual_seed(sum(sizes))
    theirs, ours = (spread * torch.randn(7, size, generator=generator) for size in sizes)
    labels = torch.randint(sizes[1], (7,), generator=generator)
    divergence = plain_divergence(theirs, ours.requires_grad_(), temperature, top_k)
    entropy = torch.nn.functional.cross_entropy(ours, labels, reduction="none")
    expected = weight * temperature**2 * divergence + (1 - weight) * entropy
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(distillation.BLOCK_ELEMENTS, "cpu", 100)
        targets = targets_for(theirs, labels, sizes[1], temperature, weight, top_k)
        found = LossesOfLogits.apply(ours, targets, torch.tensor([0.25]))
    torch.testing.assert_close(found, expected.float(), atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(each.sum() / 4, ours)[0] for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)
    assert (divergence <= plain_divergence(theirs, ours, temperature, None) + 1e-9).all()


def test_a_student_that_equals_its_teacher_has_nothing_to_learn():
    logits = 3 * torch.randn(5, 50, generator=torch.Generator().manual_seed(0))
    targets = targets_for(logits, torch.zeros(5, dtype=torch.long), 50, 2.0, 1.0, top_k=3)
    assert not targets.losses_(logits, torch.ones(5)).any()
    assert not logits.any()


def test_a_rows_key_is_that_of_its_content_without_padding():
    def key(width=4, **changes):
        row = {"input_ids": [5, 6, 7], "labels": [-100, 7, 8], "position_ids": [0, 1, 2]} | changes
        batch = {name: np.array([[*each, *[-100] * (width - 3)]]) for name, each in row.items()}
        return rows_of(batch | {"lengths": np.array([3])})[0].key

    assert key() == key(width=9)
    others = {"input_ids": [4, 6, 7], "labels": [6, 7, 8], "position_ids": [0, 0, 1]}
    others["segment_ids"] = [1, 2, 2]
    assert len({key(), *(key(**{name: values}) for name, values in others.items())}) == 5
