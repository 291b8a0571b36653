"""`train.compile` against the same run in plain torch."""

import logging
import os
from contextlib import closing
from pathlib import Path

import pytest
import torch

from launcher.errors import UserError
from tests.support import users_layers
from tests.support.configs import metrics, saved_tensors, small_config
from tests.support.ranks import run_training
from tests.train.test_npu import (
    CHAT,
    DEEPSEEK,
    EXPERTS,
    GEMMA,
    GEMMA4,
    GPT_OSS,
    LAYOUTS,
    PACKED,
    PAIRS,
    SPARSE,
)

pytestmark = pytest.mark.engine

# SGD, under which the weights show a gradient of the wrong size.
BASE = "train.steps=3 train.global_batch_size=4 model.num_layers=2 optimizer.name=sgd"
VARYING = f"{CHAT} finetune.no_pad_to_seq_lengths=true"
LORA = f"{VARYING} finetune.name=lora finetune.lora.dropout=0.1"
WITH_INDUCTOR = {
    "dense": "",
    "dense, tensor": LAYOUTS["tensor"],
    "packed, context": f"{PACKED} {LAYOUTS['context']}",
    "experts, expert": f"{EXPERTS} {VARYING} parallel.expert=2",
    "lora, sequence": f"{CHAT} finetune.name=lora {LAYOUTS['sequence']}",
}
# These are traced and differentiated in the same way, but no kernels are built.
TRACED_ONLY = {
    "overlapped": f"{LAYOUTS['sharded']} train.recompute=selective model.qk_norm=true",
    "pipeline": f"{EXPERTS} parallel.pipeline=2 train.recompute=full",
    "interleaved": "model.num_layers=4 parallel.pipeline=2 parallel.virtual_pipeline=2",
    "all_to_all": f"{PACKED} {LAYOUTS['all_to_all']}",
    "context": LAYOUTS["context"],
    "pairs": f"{PAIRS} finetune.no_pad_to_seq_lengths=true",
    "deepseek": f"{DEEPSEEK} {CHAT} model.head_size=64 {LAYOUTS['sequence']}",
    "gemma": GEMMA,
    "gemma 4": f"{EXPERTS} model.family=gemma4_text model.qk_norm=true "
    "model.gemma4.keys_are_values=true model.gemma4.full_head_size=32",
    "growing queries": "model.query_growth=0.5 model.rope_scaling.type=yarn "
    "model.rope_scaling.original_max_positions=8",
    "gpt-oss": GPT_OSS.replace("optimizer.eps=1e-6", "model.head_size=64"),
    "a norm of all heads": f"model.family=olmo3 {LAYOUTS['sequence']}",
    "z-loss": f"{EXPERTS} megatron.moe_z_loss_coeff=0.1 train.loss_scale=64",
    "lora with dropout": LORA,
}
if os.environ.get("WHOLE_MATRIX"):
    # The test of `doctor --train` builds these on one rank too.
    WITH_INDUCTOR |= {"packed": PACKED, "experts": EXPERTS, "lora": LORA}
    TRACED_ONLY["tensor, expert"] = (
        f"{EXPERTS} {LAYOUTS['sequence']} parallel.expert=2 parallel.nproc=4"
    )


class Lines(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def train_and_count(config, rank, backend, fault=None):
    """The graphs that were compiled, and the warnings."""
    import torch._dynamo

    from launcher.model.compiling import layer

    torch.compiler.reset()
    layer._compiled.cache_clear()
    stats, heard, real = torch._dynamo.utils.counters["stats"], Lines(), torch.compile
    before, logger = stats["unique_graphs"], logging.getLogger("launcher.model.compiling")
    logger.addHandler(heard)
    with pytest.MonkeyPatch.context() as patch:
        if backend != "inductor":
            patch.setattr(
                torch, "compile", lambda f, options, **more: real(f, backend=backend, **more)
            )
        if fault:
            FAULTS[fault](patch, rank)
        try:
            run_training(config, rank)
        finally:
            logger.removeHandler(heard)
    return stats["unique_graphs"] - before, heard.lines


@pytest.fixture
def both(one_rank, two_ranks, four_ranks, tmp_path):
    """Trains plain and compiled, checks that they agree, and gives what rank 0 counted."""

    def train(settings, backend="aot_eager", fault=None, tolerance=1e-4):
        plain, compiled = (
            small_config(tmp_path / each, *f"{BASE} {settings} train.compile={each}".split())
            for each in ("false", "true")
        )
        pool = {1: one_rank, 2: two_ranks, 4: four_ranks}[plain.parallel.world_size]
        pool.train(plain)
        counted = pool.call(train_and_count, compiled, backend, fault)[0]
        for line, expected in zip(metrics(compiled.run_dir), metrics(plain.run_dir), strict=True):
            for key in (key for key in expected if "loss" in key or "load" in key or "norm" in key):
                assert line[key] == pytest.approx(expected[key], abs=tolerance), (line["step"], key)
        torch.testing.assert_close(
            saved_tensors(compiled.run_dir), saved_tensors(plain.run_dir), atol=tolerance, rtol=0
        )
        return counted

    return train


@pytest.mark.slow
@pytest.mark.parametrize("case", WITH_INDUCTOR)
def test_a_layer_is_one_graph_and_trains_as_plain_torch(both, case):
    # One to train, and one to evaluate.
    assert both(WITH_INDUCTOR[case], "inductor") == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=pytest.mark.both_releases if index in (0, 1, 6) else ())
        for index, name in enumerate(TRACED_ONLY)
    ],
)
def test_every_layout_and_block_is_traced_whole(both, case):
    graphs, warnings = both(TRACED_ONLY[case])
    assert graphs >= 2 and warnings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reason"), [(SPARSE, "sparse attention"), (GEMMA4, "pass on")]
)
def test_a_layer_that_is_not_compiled_says_why(both, settings, reason):
    graphs, warnings = both(f"{settings} model.num_query_groups=4")
    assert graphs == 0 and warnings and all(reason in each for each in warnings)


@pytest.mark.slow
@pytest.mark.both_releases
def test_fifty_steps_of_varying_length_compile_nothing_more(both):
    assert both(f"{VARYING} {EXPERTS} train.steps=50 optimizer.lr=1e-3") == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [f"{EXPERTS} {VARYING} {LAYOUTS['sequence']}", LAYOUTS["sharded"]]
)
def test_fp8_is_traced_whole(both, settings):
    # The plain layer's norms and gates round once, and the traced one's after each operator.
    assert both(f"{settings} train.precision=fp8", tolerance=5e-2) == (2, [])


def _loses_weight_gradients(patch, rank):
    from launcher.devices.kernels import Kernels, traced

    if rank.index == rank.world_size - 1:
        patch.setattr(traced, "KERNELS", Kernels(add_matmul=lambda total, left, right: None))


def _turns_backwards(patch, rank):
    from dataclasses import replace

    from launcher.devices.kernels import portable, traced

    wrong = replace(traced.KERNELS, rotate=lambda h, cos, sin: portable.rotate(h, cos, -sin))
    patch.setattr(traced, "KERNELS", wrong)


def _has_no_compiler(patch, rank):
    def backend(graph, inputs):
        raise RuntimeError("no working compiler")

    patch.undo()
    real = torch.compile
    patch.setattr(torch, "compile", lambda f, options, **more: real(f, backend=backend, **more))


def _is_turned_off(patch, rank):
    patch.setattr(torch, "compile", lambda function, **options: function)


def _has_few_graphs(patch, rank):
    from launcher.devices.kernels import compiled
    from launcher.model.compiling import layer

    patch.setattr(compiled, "MOST_GRAPHS", 2)
    patch.setattr(layer, "_token_dimensions", lambda *arguments: ())


def _cannot_record(patch, rank):
    from launcher.model.compiling import chunk

    def backend(graph, inputs):
        raise RuntimeError("operation not permitted when stream is capturing")

    def compile_(function, options, **more):
        return real(
            function, backend=backend if "triton.cudagraphs" in options else "aot_eager", **more
        )

    patch.undo()
    real = torch.compile
    patch.setattr(torch, "compile", compile_)
    patch.setattr(chunk, "_may_record_cuda_graphs", lambda config, device: True)


FAULTS = {
    "record": _cannot_record,
    "lost": _loses_weight_gradients,
    "rope": _turns_backwards,
    "compiler": _has_no_compiler,
    "off": _is_turned_off,
    "limit": _has_few_graphs,
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("fault", "settings", "why"),
    [
        ("off", "", "torch.compile is turned off"),
        ("lost", "", "the gradient of self_attention.linear_proj.weight differs"),
        ("lost", LAYOUTS["data"], "the trial failed on another rank"),
        ("rope", "model.init_std=0.1", "differs from plain torch's"),
        ("compiler", "train.recompute=selective", "no working compiler"),
        ("limit", VARYING, "limit"),
        (None, "model.dropout=0.1", "compiled attention has no dropout"),
        (None, f"{EXPERTS} megatron.moe_expert_capacity_factor=1.0", "Megatron's own dispatcher"),
        (None, f"{EXPERTS} megatron.moe_input_jitter_eps=0.1", "moe_input_jitter_eps"),
        (None, f"{LORA} {LAYOUTS['tensor']}", "needs parallel.sequence=true"),
    ],
)
def test_a_layer_that_cannot_be_compiled_runs_plain_with_one_line(both, fault, settings, why):
    _, (line,) = both(settings, fault=fault)
    assert line.startswith("Running layers 0, 1 uncompiled: ") and why in line


@pytest.mark.slow
def test_layers_stay_compiled_when_a_cuda_graph_cannot_be_recorded(both):
    graphs, (line,) = both("", fault="record")
    assert graphs >= 2 and line.startswith("Running layers 0, 1 without CUDA graphs: operation")


def may_record(config, rank):
    from launcher.model.compiling.chunk import _may_record_cuda_graphs

    return _may_record_cuda_graphs(config, torch.device("cuda"))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "records"), [("bf16", True), ("fp8", False)])
def test_weights_that_move_in_each_step_get_no_cuda_graphs(one_rank, precision, records):
    config = small_config(None, f"train.precision={precision}")
    assert one_rank.call(may_record, config) == [records]


def unaligned_on_cuda(config, rank):
    from launcher.model.compiling.chunk import _why_unaligned
    from launcher.train.state.local_model import LocalModel
    from launcher.train.step.passes import Passes

    (kind,) = Passes(LocalModel(config, rank)).state.chunks[0].compiled_layers.kinds
    return bool(_why_unaligned(kind, torch.device("cuda")))


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "is_unaligned"), [(4, False), (2, True)])
def test_gradients_that_a_gpu_could_not_load_widely_are_found(one_rank, heads, is_unaligned):
    """The layers share a graph, and two sinks put the next layer's gradients off by 8 bytes."""
    sinks = f"model.attention_sinks=true model.num_heads={heads} model.num_query_groups=2"
    config = small_config(None, *f"{BASE} {sinks} train.compile=true".split())
    assert one_rank.call(unaligned_on_cuda, config) == [is_unaligned]


@pytest.mark.slow
def test_only_the_kind_that_cannot_be_compiled_runs_plain(both):
    graphs, (line,) = both("model.layer_types=[linear,full]")
    assert graphs == 2 and line.startswith("Running layer 0 uncompiled: the delta net")


@pytest.mark.slow
def test_a_users_layer_that_probes_its_gradients_runs_plain(both):
    _, (line,) = both(users_layers.spec("attention", "probe_over_grad"))
    assert "uncompiled" in line


def probe_through_the_layers(config, rank):
    from launcher.train import session
    from launcher.train.state.local_model import LocalModel
    from launcher.train.step.passes import Passes

    torch.compiler.reset()
    with closing(session.open_rank_data(config, rank)) as data:
        state = LocalModel(config, rank)
        (batch, *_), (chunk,) = next(data.train_steps(0)), state.chunks
        hidden = chunk(Passes(state).arranger.arrange(batch))
        torch.autograd.grad(hidden.square().sum(), chunk.embedding.word_embeddings.weight)


@pytest.mark.slow
def test_a_backward_that_only_measures_is_refused(one_rank, tmp_path):
    config = small_config(Path(tmp_path), *BASE.split(), "train.compile=true")
    with pytest.raises(UserError, match="went through a compiled layer"):
        one_rank.call(probe_through_the_layers, config)
