from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.cli.compose import compose_config
from launcher.planning.flops import flops_per_token
from launcher.planning.layout_search import fitting_layouts, pipeline_idle_share
from launcher.planning.memory import estimate_memory
from launcher.planning.stages import balanced_shares, slowest_stage
from tests.support.configs import small_config

GIB = 2**30


def cluster(shape, nodes, rows, *overrides):
    return [
        *(f"model={shape}", "train.device=cuda", f"parallel.nnodes={nodes}", "parallel.nproc=8"),
        *("dataset.seq_length=4096", f"train.global_batch_size={rows}", *overrides),
    ]


def layouts_in_80_gib(overrides):
    return fitting_layouts(compose_config(overrides), "cuda", "bf16", 80 * GIB)


@pytest.mark.slow
@pytest.mark.parametrize("mtp_layers", [0, 1])
def test_deepseek_v3_is_laid_over_1024_devices_and_the_overrides_hold(mtp_layers):
    overrides = cluster("deepseek_v3", 128, 15360, f"model.mtp.num_layers={mtp_layers}")
    layouts = layouts_in_80_gib(overrides)
    for layout in (layouts[0], layouts[-1]):
        config = compose_config([*overrides, *layout.overrides])
        assert (config.parallel.world_size, config.train.global_batch_size) == (1024, 15360)
        assert estimate_memory(config, "cuda", "bf16").total == layout.memory_bytes <= 72 * GIB
    # As DeepSeek trained it: a deep pipeline and split experts, with whole layers and rows.
    best = layouts[0].config.parallel
    assert (best.tensor, best.context, best.pipeline) == (1, 1, 16) and best.expert >= 8
    assert pipeline_idle_share(layouts[0].config) < 0.1
    assert max(best.layers_per_stage) == 4 > best.layers_per_stage[-1] + mtp_layers


def test_a_model_that_fits_whole_is_not_split():
    best = layouts_in_80_gib(cluster("qwen3_600m", 1, 64))[0].config
    assert (best.parallel.data_parallel, best.train.recompute) == (8, "none")


def test_replicas_overlap_their_traffic_on_accelerators_unless_a_users_code_runs():
    overrides = cluster("qwen3_600m", 1, 64)
    best = compose_config([*overrides, *layouts_in_80_gib(overrides)[0].overrides]).parallel
    assert best.overlap_grad_reduce and best.overlap_param_gather
    own_loss = compose_config(overrides)
    own_loss = own_loss.model_copy(update={"plugins": ("mine",)})
    for config, device in ((own_loss, "cuda"), (compose_config(overrides), "cpu")):
        layouts = fitting_layouts(config, device, "bf16", 80 * GIB)
        assert layouts and not any(each.config.parallel.overlap_grad_reduce for each in layouts)


def test_stages_interleave_where_few_micro_batches_leave_them_idle():
    def four_stages(rows, *more):
        overrides = cluster("llama3_8b", 1, rows, "parallel.nproc=4", *more)
        layout = next(e for e in layouts_in_80_gib(overrides) if e.config.parallel.pipeline == 4)
        config = compose_config([*overrides, *layout.overrides])
        assert estimate_memory(config, "cuda", "bf16").total == layout.memory_bytes
        return config.parallel.virtual_pipeline

    assert four_stages(8) > 1
    assert four_stages(1024) == 1
    assert four_stages(6, "parallel.pipeline=4") == 1  # the schedule needs a multiple of the stages
    assert four_stages(8, "finetune.variable_seq_lengths=true") == 1


def test_a_delta_net_gets_the_context_ranks_that_divide_its_key_heads():
    overrides = cluster("qwen3_next_80b_a3b", 1, 8, "model.num_layers=4")
    found = layouts_in_80_gib([*overrides, "model.delta_net.num_key_heads=2"])
    assert {each.config.parallel.context for each in found} == {1, 2}


@pytest.mark.slow
def test_all_to_all_is_taken_where_it_sends_less():
    overrides = cluster("llama3_8b", 1, 8, "dataset.seq_length=8192")
    layouts = [each for each in layouts_in_80_gib(overrides) if each.config.parallel.tensor == 1]
    found = {each.config.parallel.context: each for each in reversed(layouts)}
    # With 32 heads and 8 key heads, it sends 40 / context heads to a rank, and all_gather sends 8.
    algorithms = {ranks: found[ranks].config.parallel.context_algorithm for ranks in (4, 8)}
    assert algorithms == {4: "all_gather", 8: "all_to_all"}
    assert compose_config([*overrides, *found[8].overrides]).parallel.exchanges_heads


def test_the_search_keeps_fp8_and_its_widths():
    def tensor_ranks(precision):
        keys = "parallel.nproc=4", "model.ffn_hidden_size=96", f"train.precision={precision}"
        layouts = fitting_layouts(small_config(None, *keys), "cuda", precision, GIB)
        assert {each.config.train.precision for each in layouts} == {precision}
        return {each.config.parallel.tensor for each in layouts}

    assert (tensor_ranks("bf16"), tensor_ranks("fp8")) == ({1, 2, 4}, {1, 2})


def two_stages(*overrides):
    config = small_config(None, "model.num_layers=8", "parallel.nproc=2", *overrides)
    splits = (layout.config.parallel for layout in fitting_layouts(config, "cpu", "fp32", GIB))
    return next(parallel.layers_per_stage for parallel in splits if parallel.pipeline == 2)


def test_stages_are_cut_by_what_their_layers_cost():
    assert two_stages() is None
    assert two_stages("model.mtp.num_layers=1") == (5, 3)
    experts = ["model.moe.num_experts=4", "model.moe.top_k=4"]
    assert two_stages(*experts) is None
    assert two_stages(*experts, "model.moe.dense_layers=[0,1,2]") == (5, 3)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.data())
def test_no_cut_has_a_cheaper_slowest_stage(costs, data):
    stages = data.draw(st.integers(1, len(costs)))
    shares = balanced_shares(costs, stages)
    assert (len(shares), sum(shares)) == (stages, len(costs)) and min(shares) >= 1
    assert slowest_stage(costs, shares) == min(
        max(sum(costs[start:end]) for start, end in pairwise([0, *cuts, len(costs)]))
        for cuts in combinations(range(1, len(costs)), stages - 1)
    )


def test_a_window_saves_the_flops_of_the_pairs_that_it_hides():
    length, window = 512, 64
    full = small_config(None, f"dataset.seq_length={length}")
    mixed = small_config(
        None,
        *(f"dataset.seq_length={length}", f"model.sliding_window={window}"),
        "model.layer_types=[sliding,full]",
    )
    hidden_pairs = sum(query - key >= window for query in range(length) for key in range(query))
    # Two matmuls in forward and four in backward, in half of the layers.
    saved = 6 * 2 * full.model.hidden_size * hidden_pairs / length * full.model.num_layers / 2
    assert flops_per_token(full) - flops_per_token(mixed) == pytest.approx(saved, rel=0.005)
