import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.errors import ConfigError
from launcher.optim import build_optimizer
from launcher.optim.update import Slot, Updater
from launcher.options.optimizer import ParameterFacts, parse_optimizer
from tests.optim.formulas import BATCH, NAMES, fill_grads, make_slots, updater_on

SHAPES = [(12, 7), (12,), (5, 8)]
CPU = torch.device("cpu")


def snapshot(updater, slots):
    state = [tensor for slot in slots for tensor in updater.state[slot.name].values()]
    copies = [slot.model_weight for slot in slots if slot.model_weight is not None]
    return [tensor.clone() for tensor in [*(slot.weight for slot in slots), *state, *copies]]


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_the_worked_example_of_ema_adamw():
    slot = Slot("w", torch.ones(1), torch.zeros(1), None, 1, True)
    updater = updater_on(None, [slot], {"name": "fused_ema_adamw"})
    for grad, weight, average in [
        (0.5, 0.899000002, 0.917363638),
        (-0.25, 0.871467299, 0.882941384),
    ]:
        slot.grad.fill_(grad)
        updater.step(0.1)
        assert slot.weight.item() == pytest.approx(weight, abs=2e-7)
        assert updater.state["w"]["ema_params"].item() == pytest.approx(average, abs=2e-7)


def test_a_slow_ema_of_bf16_weights_still_moves():
    slot = Slot("w", torch.ones(40), torch.ones(40), torch.ones(40).bfloat16(), 1, True)
    values = {"name": "fused_ema_adamw", "ema_decay": 0.9999, "ema_warmup": False}
    updater = updater_on(None, [slot], values | {"weight_decay": 0})
    expected = 1.0
    for n in range(1, 21):
        updater.step(0.01)
        expected = 0.9999 * expected + 0.0001 * (1 - 0.01 * n)
    moved = 1 - updater.state["w"]["ema_params"]
    torch.testing.assert_close(moved, torch.full((40,), 1 - expected), rtol=0.01, atol=0)


@pytest.mark.parametrize("decay", [0, 1])
def test_the_ends_of_ema_decay_are_exact(decay):
    [slot] = make_slots([(100,)])
    initial = slot.weight.clone()
    values = {"name": "fused_ema_adamw", "ema_decay": decay, "ema_warmup": False}
    updater = updater_on(None, [slot], values)
    fill_grads([slot], 0)
    updater.step(0.7)
    assert torch.equal(updater.state["p0"]["ema_params"], initial if decay else slot.weight)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_changes_nothing(name, bad):
    slots = make_slots(SHAPES, torch.float16)
    updater = updater_on(None, slots, {"name": name, "clip_grad": 1})
    fill_grads(slots, 0)
    updater.step(0.1)
    before = snapshot(updater, slots)
    slots[2].grad[-1, -1] = bad
    assert not math.isfinite(updater.step(0.1))
    assert updater.update_count == 1 and same(before, snapshot(updater, slots))


@pytest.mark.parametrize("name", NAMES)
def test_the_state_and_the_count_are_all_that_a_resume_needs(name):
    slots, resumed_slots = make_slots(SHAPES), make_slots(SHAPES, seed=1)
    updater, resumed = (updater_on(None, own, {"name": name}) for own in (slots, resumed_slots))
    for step in range(3):
        fill_grads(slots, step)
        updater.step(0.01)
    resumed.update_count = updater.update_count
    for slot, other in zip(slots, resumed_slots, strict=True):
        other.weight.copy_(slot.weight)
        for key in updater.state[slot.name]:
            resumed.state[slot.name][key].copy_(updater.state[slot.name][key])
    for own, own_slots in ((updater, slots), (resumed, resumed_slots)):
        fill_grads(own_slots, 3)
        own.step(0.01)
    assert same(snapshot(updater, slots), snapshot(resumed, resumed_slots))


def run_ranks(slots_by_rank, options, names, prepare, steps):
    """Threads stand in for ranks. Returns each rank's norms and its count of collectives."""
    count = len(slots_by_rank)
    barrier, offered = threading.Barrier(count, timeout=60), [None] * count
    collectives = [0] * count

    def sum_over_ranks(rank, tensor):
        collectives[rank] += 1
        offered[rank] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(offered))
        barrier.wait()

    updaters = [
        Updater(
            slots,
            options,
            global_batch_size=BATCH,
            all_parameters=[ParameterFacts(name, (1,), "other") for name in names],
            rank=SimpleNamespace(device=CPU, sum_over_ranks=partial(sum_over_ranks, rank)),
        )
        for rank, slots in enumerate(slots_by_rank)
    ]
    norms = []
    with ThreadPoolExecutor(count) as pool:
        for step in range(steps):
            prepare(step)
            norms.append(list(pool.map(lambda updater: updater.step(0.05), updaters)))
    return norms, collectives


# test_muon.py splits whole matrices.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "muon"])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(cuts=st.lists(st.integers(0, 136), min_size=1, max_size=3).map(sorted))
def test_any_split_over_ranks_gives_the_weights_of_one_rank(name, cuts):
    values = {"name": name, "clip_grad": 2, "l2_regularization": 0.01}
    whole, split = make_slots(SHAPES), make_slots(SHAPES)
    updater = updater_on(None, whole, values)
    slots_by_rank = []
    for low, high in pairwise([0, *cuts, 136]):
        slots, offset = [], 0
        for slot in split:
            own = slice(max(low - offset, 0), max(high - offset, 0))
            weight, grad = slot.weight.view(-1)[own], slot.grad.view(-1)[own]
            slots += [Slot(slot.name, weight, grad, None, slot.full_ndim, True)] * bool(len(weight))
            offset += slot.weight.numel()
        slots_by_rank.append(slots)
    tied = Slot("p0", split[0].weight.clone(), split[0].grad, None, 2, counted=False)
    slots_by_rank += [[tied], []]

    names = [slot.name for slot in whole]
    norms, collectives = run_ranks(
        slots_by_rank, updater.options, names, lambda step: fill_grads(split, step), steps=3
    )
    for step in range(3):
        fill_grads(whole, step)
        assert norms[step] == pytest.approx([updater.step(0.05)] * len(slots_by_rank), rel=1e-12)
    assert set(collectives) == {3}
    assert torch.equal(tied.weight, split[0].weight)
    for one, many in zip(whole, split, strict=True):
        torch.testing.assert_close(many.weight, one.weight, rtol=1e-6, atol=1e-7)


def test_an_overflow_in_one_replica_stops_every_rank():
    [first], [replica] = make_slots([(4,)]), make_slots([(4,)])
    replica.counted = False
    replica.grad[0] = math.inf
    [norms], _ = run_ranks([[first], [replica]], parse_optimizer({}), ["p0"], lambda _: None, 1)
    assert not any(map(math.isfinite, norms))


def test_groups_and_exclusions_single_out_parameters():
    names = ["embedding.weight", "layers.0.weight", "layers.0.bias", "router.weight", "norm.weight"]
    slots = [
        Slot(name, torch.ones(1), torch.ones(1), None, 1 if name[-4:] == "bias" else 2, True)
        for name in names
    ]
    slots[-1].full_ndim = 1
    values = {
        "name": "sgd",
        "weight_decay": 0.5,
        "decay_biases_and_norms": False,
        "exclude_from_weight_decay": "router",
        "groups": [{"match": "^emb", "lr_scale": 2}, {"match": "emb|norm", "weight_decay": 1}],
    }
    updater_on(None, slots, values).step(0.1)
    assert [slot.weight.item() for slot in slots] == pytest.approx([0.7, 0.85, 0.9, 0.9, 0.8])


def test_what_lars_does_not_adapt_it_does_not_decay():
    slots = [Slot(name, torch.ones(1), torch.full((1,), 2.0), None, 2, True) for name in "abc"]
    values = {"name": "lars", "weight_decay": 0.5, "eeta": 0.1}
    exclusions = {"exclude_from_layer_adaptation": ["a"], "exclude_from_weight_decay": ["b"]}
    updater_on(None, slots, values | exclusions).step(0.1)
    assert [slot.weight.item() for slot in slots] == pytest.approx([0.8, 0.99, 0.99])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"groups": [{"match": "embeding"}]}, r"groups.0.match: 'embeding' matches no.*p0"),
        ({"groups": [{"match": "p"}, {"match": "p1"}]}, "groups.1.match.*earlier groups"),
        ({"exclude_from_weight_decay": ["bias"]}, "exclude_from_weight_decay: no trained"),
        ({"name": "rmsprop", "base_decay_exponent": -2}, "rho"),
    ],
)
def test_an_option_without_effect_is_refused(values, message):
    with pytest.raises(ConfigError, match=message):
        named = {slot.name: slot.weight for slot in make_slots(SHAPES)}
        build_optimizer(named, values, global_batch_size=BATCH)


def test_a_gradient_of_another_shape_is_refused_before_a_kernel_reads_past_it():
    with pytest.raises(ValueError, match=r"w: .*\[3\].*\[4\]"):
        updater_on(None, [Slot("w", torch.ones(4), torch.ones(3), None, 1, True)], {})
