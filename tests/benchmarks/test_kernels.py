"""`make bench ARGS=kernels`."""

from importlib.util import find_spec

import pytest
import torch

from benchmarks import kernels
from benchmarks.kernels.counting import Counter

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs torch for CUDA")


def test_views_launch_nothing_and_a_closed_operator_launches_what_it_runs():
    from launcher.devices.kernels import traced

    total, left, right = torch.zeros(4, 6), torch.ones(4, 5), torch.ones(5, 6)
    with Counter() as counter:
        (left.t()[1:] + 1).sort()
        traced.add_matmul(total, left, right)
    assert [(each.name, each.launches) for each in counter.calls[:2]] == [("add", 1), ("sort", 7)]
    assert counter.calls[0].bytes_moved == 2 * 16 * 4
    assert counter.calls[2:] and not any("launcher" in each.name for each in counter.calls)
    assert not total.any()


def loads_of_swiglu(has_constant_width):
    from benchmarks.kernels.inductor import compiling_for_h100
    from launcher.devices.kernels import portable

    with compiling_for_h100(), Counter() as counter:
        torch.compile(portable.swiglu, dynamic=not has_constant_width)(torch.empty(4096, 6144))
    (call,) = counter.calls
    return max(build.load_bytes["in_ptr0"] for build in call.kernel.builds)


@needs_triton
@pytest.mark.slow
@pytest.mark.both_releases
def test_a_width_that_is_no_constant_shows_as_narrow_loads():
    assert [kernels.in_new_process(loads_of_swiglu, each) for each in (True, False)] == [16, 4]


@needs_triton
@pytest.mark.slow
@pytest.mark.both_releases
def test_a_compiled_layer_launches_less_and_loads_16_bytes():
    from benchmarks.kernels.layer import tally_layer

    compiled, plain = (
        kernels.in_new_process(tally_layer, kernels.sections("dense", on)) for on in (True, False)
    )
    # Both have 12 matmuls, and attention's 6 kernels.
    assert 18 < compiled.launches <= 0.75 * plain.launches
    checked = [each for each in compiled.built if each.parts]
    assert {part for each in checked for part in each.parts} == {"rope", "SwiGLU"}
    assert {(each.load_bytes, each.divides_in_64_bits) for each in checked} == {(16, False)}
