import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.devices.kernels import kernels_for, portable
from launcher.engine.stacks import ranges_by_part, stack_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_fast", [False, True])
@settings(max_examples=25, deadline=None)
@given(
    counts=st.lists(st.integers(0, 40), min_size=1, max_size=5).filter(any),
    inputs=st.integers(1, 40),
    outputs=st.integers(1, 40),
)
def test_grouped_matmuls_of_any_size(dtype, is_fast, counts, inputs, outputs):
    kernels = kernels_for(torch.device("cpu"), dtype) if is_fast else portable
    torch.manual_seed(inputs)
    # Small integers, so that every sum is exact in bf16 too.
    rows, upstream, weights, totals = (
        torch.randint(-2, 3, shape).to(dtype)
        for shape in [(sum(counts), inputs), (sum(counts), outputs)]
        + 2 * [(len(counts), outputs, inputs)]
    )
    ends, totals = torch.tensor(counts).cumsum(0, dtype=torch.int32), totals.float()
    group_of_row = torch.repeat_interleave(torch.tensor(counts))
    of_rows = weights[group_of_row].float()
    assert kernels.grouped_matmul(rows, weights.mT, ends).equal((of_rows * rows[:, None]).sum(2))
    backward = kernels.grouped_matmul(upstream, weights, ends)
    assert backward.equal((of_rows * upstream[:, :, None]).sum(1))
    expected = totals.index_add(0, group_of_row, (upstream[:, :, None] * rows[:, None]).float())
    kernels.add_grouped_matmul(totals, upstream, rows, ends)
    assert totals.equal(expected)


@given(st.integers(1, 4), st.integers(1, 5), st.integers(-3, 24), st.integers(0, 24))
def test_a_range_of_a_stack_is_cut_at_its_parts(count, size, start, length):
    parts = [torch.nn.Parameter(part) for part in torch.arange(count * size * 1.0).view(count, -1)]
    found = [
        value
        for part, first, end in ranges_by_part(stack_of(parts), start, start + length)
        for value in part[first:end].tolist()
    ]
    assert found == [index for index in range(count * size) if start <= index < start + length]
