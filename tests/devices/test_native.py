"""The C kernels, against the doctor's formulas in fp64."""

import logging
import subprocess
import sys
from functools import cache, partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from launcher.devices.extensions import UnavailableError
from launcher.devices.kernels import choose, native, portable
from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.native import library
from launcher.devices.kernels.trial import results_of, trial_arguments
from launcher.doctor.probes import formulas
from tests.devices.test_kernels import CPU, in_float64
from tests.support.c_kernels import runnable_build

SIZES = st.integers(1, 70)
QUICKLY = settings(max_examples=40, deadline=None)


@pytest.fixture(scope="module", params=library.BUILDS, ids=str)
def dtype(request):
    """Each build, whether or not training would choose it on this processor."""
    with runnable_build(request.param):
        yield request.param


def among_nans(dtype, *shape, scale=1.0):
    """Random values that lie among NaNs, so that reading beyond them shows."""
    around = torch.full([size + 2 for size in shape], torch.nan, dtype=dtype)
    return around[(slice(1, -1),) * len(shape)].copy_(torch.randn(shape) * scale)


def assert_matches_formula(operation, arguments, share=2**-8):
    """Within `share` of the largest value in bf16, where rounding once can cost 2^-8."""
    if arguments[0].dtype == torch.float32:
        share *= 2**-11
    # The formula of rope turns whole heads only.
    formula = portable.rotate if operation == "rotate" else getattr(formulas, operation)
    expected = results_of(operation, formula, in_float64(arguments))
    found = results_of(operation, native.KERNELS[operation][1], arguments)
    for ours, theirs in zip(found, expected, strict=True):
        limit = share * max(1.0, float(theirs.abs().max()))
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=limit)


@QUICKLY
@given(
    st.tuples(*[SIZES | st.sampled_from([0, 300, 530, 801])] * 3),
    st.tuples(st.booleans(), st.booleans()),
)
# Beyond the largest blocks of matmul.c.
@example((2100, 40, 70), (True, False))
@example((520, 1030, 1570), (True, False))
def test_matmuls_of_any_shape_and_order(dtype, shape, are_transposed):
    values = partial(among_nans, dtype)
    height, _, width = shape
    torch.manual_seed(sum(shape))
    left, right = (
        # Whole numbers, so that sums are exact in any order.
        (values(*sides[::-1]).t() if is_transposed else values(*sides)).round_()
        for sides, is_transposed in zip((shape[:2], shape[1:]), are_transposed, strict=True)
    )
    exact, total = left.double() @ right.double(), torch.ones(height, width)
    out = values(height, width)
    assert native.matmuls.matmul(left, right, out=out).equal(exact.to(dtype))
    assert out._base.isnan().sum() == out._base.numel() - out.numel()
    native.matmuls.add_matmul(total, left, right)
    assert total.equal(exact.float() + 1)


@QUICKLY
@given(st.lists(SIZES | st.just(0), min_size=1, max_size=5).filter(any), SIZES, SIZES)
def test_grouped_matmuls(dtype, counts, inputs, outputs):
    torch.manual_seed(inputs)
    rows, upstream = (among_nans(dtype, sum(counts), width).round_() for width in (inputs, outputs))
    stack = among_nans(dtype, len(counts), outputs, inputs).round_()
    ends, totals = torch.tensor(counts).cumsum(0).int(), torch.ones(stack.shape)
    found = native.matmuls.grouped_matmul(rows, stack.mT, ends).split(counts)
    native.matmuls.add_grouped_matmul(totals, upstream, rows, ends)
    groups = zip(rows.double().split(counts), upstream.double().split(counts), strict=True)
    for group, (own_rows, own_upstream) in enumerate(groups):
        assert found[group].equal((own_rows @ stack[group].double().t()).to(dtype))
        assert totals[group].equal((own_upstream.t() @ own_rows).float() + 1)


@QUICKLY
@given(
    lengths=st.lists(st.integers(1, 70) | st.just(330), min_size=1, max_size=3),
    skipped_share=st.sampled_from([0, 0.6]),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    sizes=st.sampled_from([(64, 64), (7, 7), (48, 20), (2, 36)]),
    window=st.none() | SIZES,
    soft_cap=st.sampled_from([None, 1.5, 8.0, 50.0, 1e9]),
    has_sinks=st.booleans(),
)
def test_attention(dtype, lengths, skipped_share, heads, sizes, window, soft_cap, has_sinks):
    torch.manual_seed(sum(lengths))
    keys, is_packed = sum(lengths), len(lengths) > 1
    queries, rows = (keys, 1) if is_packed else (keys - int(keys * skipped_share), 2)
    shapes = [(queries, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])]
    arguments = [among_nans(dtype, size, rows, *rest).requires_grad_() for size, *rest in shapes]
    arguments += [
        torch.randn(heads[0]).to(dtype).requires_grad_() if has_sinks else None,
        Scoring(sizes[0] ** -0.5, window=window, soft_cap=soft_cap),
        portable.Segments(tuple(lengths), CPU) if is_packed else None,
    ]
    # The weights, the output and each gradient are rounded.
    assert_matches_formula("sink_attention", arguments, share=2**-5)


@pytest.mark.parametrize("soft_cap", [0.5, 4.0, 50.0, 1e4, 1e9])
def test_a_soft_cap_of_any_size(dtype, soft_cap):
    torch.manual_seed(0)
    heads = [among_nans(dtype, 40, 1, 2, 16).requires_grad_() for _ in range(3)]
    scoring = Scoring(0.25, soft_cap=soft_cap)
    assert_matches_formula("capped_attention", [*heads, None, scoring, None], share=2**-5)


def test_what_only_a_users_layer_would_pass(dtype):
    torch.manual_seed(0)
    heads, angles = among_nans(dtype, 5, 2, 3, 8).requires_grad_(), torch.randn(5, 2, 3, 4)
    for turned, by in [(heads, angles), (heads[:, 0], angles[:, 0, :1])]:
        assert_matches_formula("rotate", [turned, by.cos(), by.sin()], share=2**-6)
    strided = among_nans(dtype, 16)[::2].requires_grad_()
    assert_matches_formula("rms_norm", [heads, strided, 1e-2], share=2**-6)
    assert_matches_formula("rms_norm", [heads.bfloat16(), strided.float(), 1e-2], share=2**-6)
    # sgn's derivative is a tensor of zeros without memory.
    (gradient,) = torch.autograd.grad(native.rows.swiglu(heads).sgn().sum(), heads)
    assert not gradient.any()


@pytest.mark.parametrize("scale", [-0.25, 0.0, 2.0])
def test_attention_at_an_unusual_scale(dtype, scale):
    torch.manual_seed(0)
    heads = [among_nans(dtype, 40, 1, 2, 16).requires_grad_() for _ in range(3)]
    assert_matches_formula("attention", [*heads, scale, 0.0], share=2**-5)


@QUICKLY
@given(st.integers(1, 5), st.integers(1, 3), SIZES, st.integers(0, 3))
def test_operations_on_rows(dtype, positions, rows, pairs, unturned):
    torch.manual_seed(pairs)
    heads = among_nans(dtype, positions, rows, 2, 2 * pairs + unturned).requires_grad_()
    angles, weight = torch.randn(positions, 1, 1, pairs), among_nans(dtype, heads.shape[3])
    # The gradient from above is rounded too.
    assert_matches_formula("rotate", [heads, angles.cos(), angles.sin()], share=2**-7)
    assert_matches_formula("rms_norm", [heads, weight.requires_grad_(), 1e-2], share=2**-6)
    for operation in ("swiglu", "geglu"):
        gate_and_up = among_nans(dtype, positions, 2 * pairs, scale=1 + 30 * unturned)
        assert_matches_formula(operation, [gate_and_up.requires_grad_()], share=2**-7)


@QUICKLY
@given(st.integers(2, 70), st.sampled_from([1, 100]))
def test_the_loss_with_a_padded_vocabulary(dtype, vocabulary, scale):
    torch.manual_seed(vocabulary)
    logits = torch.randn(5, vocabulary + 3).mul(scale).to(dtype)
    logits[:, vocabulary:] = -torch.inf
    labels, exact = torch.randint(vocabulary, (5,)), logits.double()
    expected = torch.nn.functional.cross_entropy(exact, labels, reduction="none")
    losses = native.rows.softmax_loss_(logits, labels, None)
    torch.testing.assert_close(losses.double(), expected, rtol=1e-5, atol=1e-5)
    assert logits.equal(exact)
    assert_matches_formula("softmax_loss_", [logits, labels, torch.rand(5)])


@pytest.mark.parametrize("operation", native.KERNELS)
def test_threads_change_no_bit_and_a_nan_is_passed_on(dtype, operation, monkeypatch):
    def results(threads, first_value=None):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        arguments = trial_arguments(operation, CPU, dtype)
        if first_value is not None:
            values = arguments[operation.startswith("add_")].data
            values[(0,) * values.dim()] = first_value
        return results_of(operation, native.KERNELS[operation][1], arguments)

    monkeypatch.setattr(library, "VALUES_FOR_A_THREAD", 1)
    torch.testing.assert_close(results(3), results(1), rtol=0, atol=0)
    assert results(1, torch.nan)[0].isnan().any()


def test_threads_change_no_bit_where_they_cut_the_work_otherwise(dtype, monkeypatch):
    torch.manual_seed(0)
    # Three heads do not divide among two threads, and the threads set the width of a block.
    heads = [among_nans(dtype, 150, 1, count, 16).requires_grad_() for count in (3, 1, 1)]
    factors = among_nans(dtype, 600, 300).t(), among_nans(dtype, 600, 700)

    def results(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        total = torch.ones(300, 700)
        native.matmuls.add_matmul(total, *factors)
        return total, results_of("attention", native.attention.attention, [*heads, 0.25, 0.0])

    monkeypatch.setattr(library, "VALUES_FOR_A_THREAD", 1)
    for threads in (2, 5):
        torch.testing.assert_close(results(threads), results(1), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("operation", "index", "spoil"),
    [
        ("matmul", 1, lambda right: right[1:]),
        ("matmul", 1, torch.Tensor.half),
        ("swiglu", 0, torch.Tensor.double),
        ("add_matmul", 0, torch.Tensor.bfloat16),
        ("grouped_matmul", 2, lambda ends: ends + 1),
        ("add_grouped_matmul", 3, lambda ends: ends[[2, 1, 0, 3]]),
        ("attention", 2, lambda value: value[1:]),
        ("rms_norm", 1, lambda weight: weight[1:]),
        ("softmax_loss_", 1, lambda labels: labels - 1),
    ],
)
def test_tensors_that_do_not_fit_never_reach_c(dtype, operation, index, spoil):
    arguments = trial_arguments(operation, CPU, dtype)
    arguments[index] = spoil(arguments[index])
    with pytest.raises(ValueError, match="do not fit"):
        native.KERNELS[operation][1](*arguments)


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_load_once", cache(library._load_once.__wrapped__))
    return tmp_path / "megatron-launcher"


@pytest.mark.parametrize(
    ("compiler", "why"),
    [
        ("no-such-compiler", "there is no C compiler"),
        ("false", "false failed: exit status 1"),
        ("'cc", "No closing quotation"),
    ],
)
def test_without_a_compiler_that_works_torch_takes_over(
    dtype, new_machine, monkeypatch, caplog, compiler, why
):
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.WARNING):
        kernels = choose(native.CANDIDATES, CPU, dtype, with_trial=True)
    assert kernels.matmul is portable.matmul and len(caplog.records) == 1 and why in caplog.text
    with pytest.raises(UnavailableError, match=why):
        library.functions(dtype)


@pytest.mark.parametrize("capability", ["DEFAULT", "AVX2", "AVX512"])
def test_fp32_is_left_to_torch_on_other_processors_than_avx2(monkeypatch, capability):
    if not torch.cpu._is_avx2_supported():
        pytest.skip("needs a processor with AVX2")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    # The first use may be inside a user's layer, whose modes must not fail the trials.
    with torch.inference_mode(), torch.autocast("cpu"):
        kernels = choose(native.CANDIDATES, CPU, torch.float32, with_trial=False)
    for operation, (_, kernel) in native.KERNELS.items():
        assert (getattr(kernels, operation) is kernel) == (capability == "AVX2"), kernels.outcomes


@pytest.mark.slow
def test_the_library_is_compiled_once_and_needs_no_cache(dtype, new_machine, monkeypatch):
    new_machine.write_text("in the way")
    assert library._load(library.BUILDS[dtype]).rms_norm
    new_machine.unlink()
    library._load(library.BUILDS[dtype])
    monkeypatch.setenv("CC", "false")
    assert library._load(library.BUILDS[dtype]).rms_norm


@pytest.mark.slow
def test_a_cached_library_that_is_cut_short_is_compiled_again(dtype, new_machine, monkeypatch):
    if dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("needs a processor with AVX-512's bf16 instructions")
    monkeypatch.setenv("CC", " ")
    # In other processes, as one that has loaded the library would not read it again.
    load = [sys.executable, "-c", f"import torch, {library.__name__} as it; it.functions({dtype})"]
    subprocess.run(load, check=True)
    (cached,) = (new_machine / "kernels").iterdir()
    whole = cached.read_bytes()
    cached.write_bytes(whole[:9000])
    subprocess.run(load, check=True)
    assert cached.stat().st_size == len(whole)


@pytest.mark.parametrize("operation", ["attention", "packed_attention", "sink_attention"])
def test_attentions_output_may_be_changed_in_place(dtype, operation):
    kernel, arguments = native.KERNELS[operation][1], trial_arguments(operation, CPU, dtype)
    expected = results_of(operation, lambda *given: kernel(*given) * 0.5, arguments)
    found = results_of(operation, lambda *given: kernel(*given).mul_(0.5), arguments)
    assert all(map(torch.equal, found, expected))


def test_attention_runs_forward_once_if_its_output_is_left_alone(dtype, monkeypatch):
    names, run = [], native.attention._run
    monkeypatch.setattr(
        native.attention, "_run", lambda name, *rest: (names.append(name), run(name, *rest))
    )
    arguments = trial_arguments("attention", CPU, dtype)
    results_of("attention", native.attention.attention, arguments)
    assert names == ["attention_forward", "attention_backward"]
    with torch.inference_mode():
        assert native.attention.attention(*arguments).isfinite().all()
