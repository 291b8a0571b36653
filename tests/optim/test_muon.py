"""Muon against its formula in fp64 and against torch's, and whole matrices over made-up ranks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from launcher.engine.parameters import Entry, split_spans
from launcher.engine.rank import Rank
from launcher.errors import ConfigError
from launcher.families.tensors import Constant, Fusion, Role, Split, TensorSpec
from launcher.optim import build_optimizer, kernels, muon
from launcher.optim.kernels.base import Slot
from launcher.optim.matrices import assignment, exchange
from launcher.optim.matrices.assignment import Share, SplitMatrix, assign
from launcher.optim.matrices.exchange import WholeMatrices
from launcher.options.built_in_optimizers import MuonOptions
from launcher.planning import memory
from tests.optim.formulas import (
    fill_grads,
    make_slots,
    plain_step,
    updater_on,
)

SHAPES = [(24, 8), (8, 24), (8, 24), (9, 9), (1, 5), (7,), (3, 2, 2)]
VARIANTS = [
    {"weight_decay": 0.1, "decay_biases_and_norms": False, "ema_decay": 0.2},
    {"nesterov": False, "coefficients": "quintic", "scale": "spectral", "momentum": 0.5},
    {"clip_grad": 1.0, "l2_regularization": 0.01, "ns_steps": 3, "eps": 1e-3},
]


def errors_after_five_steps(slots, values, kernel=None):
    """Each weight's largest error, over its largest change."""
    updater = updater_on(kernel, slots, {"name": "muon", **values})
    first, weights = ([slot.weight.double() for slot in slots] for _ in range(2))
    states = [{} for _ in slots]
    for number in range(1, 6):
        fill_grads(slots, number)
        grads = [slot.grad.double() * 0.5 for slot in slots]
        norm = plain_step(updater.options, weights, grads, states, 0.05, number)
        assert updater.step(0.05, 0.5) == pytest.approx(norm)
    for slot, state in zip(slots, states, strict=True):
        keys = {"momentum_buffer"} if slot.weight.ndim == 2 else {"exp_avg", "exp_avg_sq"}
        assert updater.state[slot.name].keys() - {"ema_params"} == keys
        if "ema_decay" in values:
            average = updater.state[slot.name]["ema_params"]
            torch.testing.assert_close(average, state["s"].float(), rtol=0, atol=1e-5)
    return [
        (slot.weight - weight).abs().max() / (weight - start).abs().max()
        for slot, weight, start in zip(slots, weights, first, strict=True)
    ]


@pytest.mark.parametrize("kernel", [None, kernels.MultiTensorKernel, kernels.TensorByTensorKernel])
@pytest.mark.parametrize("values", VARIANTS, ids=str)
def test_five_steps_equal_the_formula(values, kernel):
    assert max(errors_after_five_steps(make_slots(SHAPES), values, kernel)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("copy_type", "tolerance"), [(None, 1e-4), (torch.float16, 1e-4), (torch.bfloat16, 5e-2)]
)
def test_matrices_that_are_multiplied_in_blocks(copy_type, tolerance):
    slots = make_slots([(600, 389), (384, 400)], copy_type)
    assert max(errors_after_five_steps(slots, {})) < tolerance
    if copy_type:
        assert all(slot.model_weight.equal(slot.weight.to(copy_type)) for slot in slots)


def test_a_matrix_without_gradient_only_decays_and_an_overflow_changes_nothing():
    [slot] = make_slots([(4, 6)])
    first, updater = slot.weight.clone(), updater_on(None, [slot], {"name": "muon"})
    slot.grad[0, 0] = torch.inf
    assert updater.step(0.1) == torch.inf and slot.weight.equal(first)
    slot.grad.zero_()
    updater.step(0.1)
    torch.testing.assert_close(slot.weight, first * (1 - 0.1 * 0.01))


def small_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(11, 16), "up": nn.Linear(16, 48), "down": nn.Linear(48, 16)}
    return nn.ModuleDict(layers | {"lm_head": nn.Linear(16, 11)}).to(dtype)


def give_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)


def test_any_torch_model_moves_as_under_torchs_muon_and_adamw():
    first, ours, theirs = small_model(), small_model(), small_model()
    optimizer = build_optimizer(ours.named_parameters(), {"name": "muon", "lr": 0.01})
    hidden = [theirs.up.weight, theirs.down.weight]
    peers = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(set(theirs.parameters()) - set(hidden), 0.01),
    ]
    for seed in range(3):
        give_gradients(ours, seed), give_gradients(theirs, seed)
        given_gradient = ours.up.weight.grad.clone()
        for each in (optimizer, *peers):
            each.step()
        assert ours.up.weight.grad.equal(given_gradient)
    for start, found, expected in zip(
        *(m.parameters() for m in (first, ours, theirs)), strict=True
    ):
        # torch iterates in bf16.
        tolerance = 3e-2 if expected in set(hidden) else 1e-4
        assert (found - expected).norm() < tolerance * (expected - start).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_its_named_state_and_its_average_are_restored(dtype):
    options = {"name": "muon", "lr": 0.01, "ema_decay": 0.5, "adamw_for": ["down"]}
    model, copy = small_model(dtype), small_model(dtype)
    whole, resumed = (build_optimizer(each.named_parameters(), options) for each in (model, copy))
    give_gradients(model, 0)
    whole.step()
    copy.load_state_dict(model.state_dict())
    resumed.load_state_dict(whole.state_dict())
    for each, optimizer in ((model, whole), (copy, resumed)):
        give_gradients(each, 1)
        optimizer.step()
    torch.testing.assert_close(copy.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(resumed.ema_state_dict(), whole.ema_state_dict(), rtol=0, atol=0)
    assert not whole.ema_state_dict()["up.weight"].to(dtype).equal(model.up.weight)
    assert "exp_avg" in whole.state[model.down.weight]
    assert "momentum_buffer" in whole.state[model.embed.weight]


@pytest.mark.parametrize(
    ("values", "message"), [({"adamw_for": ["haed"]}, "adamw_for"), ({"offload": True}, "offload")]
)
def test_what_would_have_no_effect_is_refused(values, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(small_model().named_parameters(), {"name": "muon", **values})


class ThreadPeers:
    """Ranks that are threads."""

    device = torch.device("cpu")

    def __init__(self, index, posts, barrier):
        self.index, self.world_size, self.posts, self.barrier = index, len(posts), posts, barrier
        self.collectives = 0

    def _gather(self, value):
        self.posts[self.index] = value
        self.barrier.wait()
        everyone = list(self.posts)
        self.barrier.wait()
        return everyone

    def gather_json(self, value):
        return list(map(json.loads, self._gather(json.dumps(value))))

    def all_to_all(self, sent, sent_sizes, sizes):
        self.collectives += 1
        parts = [parts[self.index] for parts in self._gather(sent.split(sent_sizes))]
        assert list(map(len, parts)) == sizes
        return torch.cat(parts)


def on_threads(count, work):
    posts, barrier = [None] * count, threading.Barrier(count)

    def run(index):
        try:
            return work(ThreadPeers(index, posts, barrier))
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


# Each with the rows of its matrices.
KINDS = [
    ((6, 4), None, None, [range(6)]),
    ((4, 6), Split(1), None, [range(4)]),
    ((8, 3), Split(0, 2), Fusion((4, 4), is_one_matrix=True), [range(8)]),
    ((8, 5), Split(0), Fusion((2, 1, 1), 2), [[0, 1, 4, 5], [2, 6], [3, 7]]),
]


def mixes_everything(matrices):
    return matrices.cumsum(-1).cumsum(-2).flip(-2) + matrices.shape[-2]


def local_slot(name, kind, whole, tensor_rank, tensor_ranks, cut, is_first):
    shape, split, fusion, _ = kind
    tensor = TensorSpec(name, shape, Role.MATRIX, Constant(0), split, fusion)
    local, spans = torch.empty(tensor.local_shape(tensor_ranks)), ()
    if split is not None:
        sizes = local.shape[split.dim], shape[split.dim]
        spans = split_spans(*sizes, tensor_rank, split.sections)
    entry, (start, end) = Entry(tensor, local, None, spans), (int(at * local.numel()) for at in cut)
    counted = is_first and (split is not None or tensor_rank == 0)
    slot = Slot(name, *torch.zeros(2, end - start), None, 2, counted, entry, start)
    for box in slot.boxes(slot.grad):
        box.values.copy_(whole[box.box])
    return slot


@settings(max_examples=25)
@given(
    kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=5),
    tensor_ranks=st.sampled_from([1, 2]),
    cuts=st.lists(st.floats(0, 1), max_size=2).map(sorted),
    is_sharded=st.booleans(),
    round_elements=st.sampled_from([1, 60, 10_000]),
)
def test_every_holder_gets_its_part_of_the_whole_result(
    kinds, tensor_ranks, cuts, is_sharded, round_elements
):
    generator, ranges = torch.Generator().manual_seed(0), list(pairwise([0, *cuts, 1]))
    wholes = [torch.randint(9, kind[0], generator=generator).float() for kind in kinds]
    transformed = []

    def work(peers):
        data_rank, tensor_rank = divmod(peers.index, tensor_ranks)
        slots = []
        if data_rank < len(ranges):  # one more rank holds nothing
            share = (ranges[data_rank], True) if is_sharded else ((0, 1), data_rank == 0)
            for number, kind in enumerate(kinds):
                place = wholes[number], tensor_rank, tensor_ranks, *share
                slots.append(local_slot(str(number), kind, *place))
        matrices = WholeMatrices(slots, lambda _: 0, peers, torch.float32)
        matrices.transform(lambda _, batch: transformed.extend(batch) or mixes_everything(batch))
        return slots, peers.collectives

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assignment, "ROUND_ELEMENTS", round_elements)
        ranks = on_threads(tensor_ranks * len(ranges) + 1, work)
    for whole, (*_, matrices) in zip(wholes, kinds, strict=True):
        for rows in map(list, matrices):
            whole[rows] = mixes_everything(whole[rows])
    for slots, collectives in ranks:
        assert collectives <= (2 if round_elements == 10_000 else 2 * len(kinds))
        for slot in slots:
            assert all(b.values.equal(wholes[int(slot.name)][b.box]) for b in slot.boxes(slot.grad))
    assert len(transformed) == sum(len(kind[-1]) for kind in kinds)


def test_equal_shapes_are_transformed_together():
    batches = []
    slots = make_slots([(4, 6)] * 5 + [(6, 4)] * 2)
    alone = Rank.alone(torch.device("cpu"))
    matrices = WholeMatrices(slots, lambda name: name == "p0", alone, torch.float32)
    matrices.transform(lambda _, batch: batches.append(tuple(batch.shape)) or batch)
    assert sorted(batches) == [(1, 4, 6), (2, 6, 4), (4, 4, 6)]


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50), st.integers(0, 7)), min_size=1),
    st.integers(1, 8),
)
def test_the_work_is_balanced_wherever_the_matrices_lie(cases, ranks):
    matrices = [
        SplitMatrix(
            str(n),
            (rows, columns),
            Fusion((rows,)),
            [Share(rank % ranks, True, [[0, 0, rows, columns]])],
        )
        for n, (rows, columns, rank) in enumerate(cases)
    ]
    tasks, loads = [task for each in assign(matrices, ranks) for task in each], [0] * ranks
    assert sorted(task.matrix for task in tasks) == sorted(matrices)
    for matrix, worker in tasks:
        loads[worker] += matrix.cost
    even = sum(loads) / ranks
    assert max(loads) <= max(1.05 * even, even + max(matrix.cost for matrix in matrices))


def test_the_plan_knows_the_buffers():
    assert memory.MATRIX_ROUND_ELEMENTS == assignment.ROUND_ELEMENTS == exchange.BATCH_ELEMENTS
    assert memory.CPU_MATRIX_BATCH_ELEMENTS == exchange.CPU_BATCH_ELEMENTS


@pytest.mark.parametrize("torch_loops", [True, False])
def test_bf16_is_iterated_in_fp32_only_where_torch_would_loop(monkeypatch, torch_loops):
    monkeypatch.setattr(muon, "torch_loops_in_bf16", lambda: torch_loops)
    matrices = torch.randn(2, 16, 48, generator=torch.Generator().manual_seed(0)).bfloat16()
    iterations = MuonOptions().iterations()
    exact = muon.orthogonalized(matrices.double(), iterations)
    found = muon.orthogonalized(matrices, iterations)
    assert found.dtype == torch.bfloat16
    assert (found - exact).norm() < 0.1 * exact.norm()
    is_rounded_once = torch.allclose(found.double(), exact, rtol=2**-8, atol=1e-5)
    assert is_rounded_once == torch_loops
