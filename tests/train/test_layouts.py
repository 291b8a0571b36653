"""Every layout trains as one rank does."""

from functools import cache

import pytest
import torch

from tests.support.configs import metrics, saved_tensors, small_config

pytestmark = pytest.mark.engine

SHARDED = "parallel.nproc=2 parallel.distributed_optimizer=true"
OVERLAPPED = f"{SHARDED} parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true"
INTERLEAVED = "parallel.pipeline=2 parallel.virtual_pipeline=2"
SEQUENCE = "parallel.tensor=2 parallel.sequence=true"
ALL_TO_ALL = "parallel.context=2 parallel.context_algorithm=all_to_all"
EMA = "optimizer.name=fused_ema_adamw optimizer.lr=0.002"

# An odd vocabulary, grouped queries and normalised heads are where tensor parallelism goes wrong.
LLAMA = f"{EMA} model.vocab_size=267 model.num_query_groups=2 model.qk_norm=true"
CLASSIC = (
    f"{EMA} model.normalization=layernorm model.activation=gelu model.bias=true "
    "model.position_embedding=learned model.tie_embeddings=false optimizer.eps=1e-6"
)
EXPERTS = f"{EMA} model.moe.num_experts=4 model.moe.aux_loss_coeff=0.05"
CHAT = f"{EMA} finetune.name=sft dataset.seq_length=192"
UNPADDED = f"{CHAT} finetune.no_pad_to_seq_lengths=true"
PACKED = f"{CHAT} dataset.neat_pack=true"
ISOLATED = f"{EMA} dataset.reset_attention_mask=true dataset.reset_position_ids=true"
ONE_KEY_HEAD = (
    f"{UNPADDED} model.num_query_groups=1 model.sliding_window=24 model.layer_types=[sliding,full] "
    "model.attention_sinks=true model.attention_soft_cap=2 model.mtp.num_layers=1"
)
# Over two ranks, the middle key head serves queries of both.
THREE_KEY_HEADS = f"{EMA} model.num_heads=6 model.num_query_groups=3 model.head_size=16"
LATENT = f"{EMA} model.latent_attention.key_value_rank=16 model.latent_attention.value_head_size=8"


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    @cache
    def trained(settings, *more):
        folder = tmp_path_factory.mktemp("run")
        train(small_config(folder, *settings.split(), *more))
        return folder

    return trained


def assert_same_training(found, expected):
    ours, theirs = metrics(found), metrics(expected)
    assert len(ours) == len(theirs) == 10
    for line, reference in zip(ours, theirs, strict=True):
        assert line.keys() == reference.keys()
        assert line["tokens"] == reference["tokens"]
        assert line["grad_norm"] == pytest.approx(reference["grad_norm"], rel=1e-3)
        for key in (key for key in line if "loss" in key):
            assert line[key] == pytest.approx(reference[key], abs=1e-4), (line["step"], key)
    assert ours[-1]["loss"] < ours[0]["loss"]
    torch.testing.assert_close(saved_tensors(found), saved_tensors(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [SHARDED, "parallel.tensor=2", "parallel.pipeline=2"])
@pytest.mark.parametrize("name", ["adamw", "fused_ema_adamw", "sgd", "lars", "rmsprop"])
@pytest.mark.slow_after(3)
def test_each_optimizer_in_each_layout(run, name, layout):
    optimizer = f"optimizer.name={name} optimizer.lr_scale=0.2 optimizer.l2_regularization=0.001"
    assert_same_training(run(f"{optimizer} {layout}"), run(optimizer))


@pytest.mark.slow
def test_lars_sharded_over_four_ranks(run):
    lars = "optimizer.name=lars optimizer.weight_decay=0.01"
    layout = "parallel.nproc=4 parallel.tensor=2 parallel.distributed_optimizer=true"
    assert_same_training(run(f"{lars} {layout}"), run(lars))


LAYOUTS = {
    "data": "parallel.nproc=2",
    "overlapped": OVERLAPPED,
    "tensor": "parallel.tensor=2",
    "sequence": SEQUENCE,
    "pipeline": "parallel.pipeline=2",
    "interleaved": INTERLEAVED,
    "uneven": "parallel.pipeline=2 parallel.layers_per_stage=[1,3]",
    "context": "parallel.context=2",
    "recompute": "train.recompute=full",
    "selective": "train.recompute=selective",
    "expert": "parallel.expert=2",
    "expert_sharded": f"parallel.expert=2 {OVERLAPPED}",
    "context_tensor": f"parallel.context=2 {SEQUENCE} train.recompute=full",
    "interleaved_sharded": f"{OVERLAPPED} {INTERLEAVED} parallel.nproc=4",
    "context_pipeline": "parallel.context=2 parallel.pipeline=2",
    "all_to_all": ALL_TO_ALL,
    "all_to_all_tensor": f"{ALL_TO_ALL} {SEQUENCE} train.recompute=selective",
    "expert_tensor": "parallel.expert=2 parallel.tensor=2",
}
CASES = {
    "llama": (LLAMA, [name for name in LAYOUTS if "expert" not in name]),
    "classic": (CLASSIC, ["overlapped", "tensor", "sequence", "pipeline", "context"]),
    "experts": (
        EXPERTS,
        ["data", "expert", "expert_sharded", "tensor", "pipeline", "context", "expert_tensor"],
    ),
    "unpadded": (UNPADDED, ["data", "sequence", "pipeline", "interleaved", "context"]),
    "packed": (PACKED, ["data", "sequence", "pipeline", "context", "context_tensor", "recompute"]),
    "isolated": (ISOLATED, ["interleaved", "context", "all_to_all"]),
    "packed_experts": (f"{PACKED} {EXPERTS}", ["expert", "tensor", "context"]),
    "one_key_head": (ONE_KEY_HEAD, ["all_to_all"]),
    "three_key_heads": (THREE_KEY_HEADS, ["all_to_all"]),
    "latent": (LATENT, ["all_to_all"]),
}


@pytest.mark.parametrize(
    ("case", "layout"), [(case, layout) for case, (_, names) in CASES.items() for layout in names]
)
@pytest.mark.slow_after(5)
@pytest.mark.both_releases
def test_layout_matches_one_rank(run, case, layout):
    settings = CASES[case][0]
    assert_same_training(run(f"{settings} {LAYOUTS[layout]}"), run(settings))


@pytest.mark.parametrize("name", ["sgd", "lars", "rmsprop"])
@pytest.mark.slow_after(1)
def test_other_optimizers_with_experts(run, name):
    settings = f"optimizer.name={name} optimizer.lr_scale=0.2 model.moe.num_experts=4"
    assert_same_training(run(f"{settings} parallel.expert=2 {SHARDED}"), run(settings))


@pytest.mark.slow
def test_a_run_resumes_with_another_context_algorithm(train, run, tmp_path):
    for layout, last_step in (
        ("parallel.context=2", 3),
        (ALL_TO_ALL, 7),
        ("parallel.context=2", 10),
    ):
        words = f"{LLAMA} {layout} train.stop_after_steps={last_step}".split()
        train(small_config(tmp_path, *words))
    assert_same_training(tmp_path, run(LLAMA))


def heads_that_attention_gets(config, rank):
    from launcher.model.attention.core import CoreAttention
    from tests.support.ranks import run_training

    shapes, plain = set(), CoreAttention._run_kernel

    def noting(core, query, key, *rest):
        shapes.add((len(key), query.shape[2], key.shape[2]))
        return plain(core, query, key, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CoreAttention, "_run_kernel", noting)
        run_training(config, rank)
    return shapes


@pytest.mark.slow
def test_all_to_all_gives_a_rank_whole_rows_of_its_own_heads_only(two_ranks, tmp_path):
    config = small_config(tmp_path, *f"{LLAMA} {ALL_TO_ALL} train.steps=1".split())
    assert two_ranks.call(heads_that_attention_gets, config) == [{(32, 2, 1)}] * 2


def test_interleaving_with_as_many_unequal_micro_batches_as_stages(run):
    assert_same_training(run(f"{UNPADDED} {INTERLEAVED} train.micro_batch_size=4"), run(UNPADDED))


@pytest.mark.slow
def test_uneven_interleaved_stages(run):
    settings = f"{EMA} model.num_layers=5"
    layout = f"{INTERLEAVED} parallel.layers_per_stage=[2,3]"
    assert_same_training(run(f"{settings} {layout}"), run(settings))


@pytest.mark.parametrize("settings", [LLAMA, CHAT])
@pytest.mark.slow_after(1)
def test_micro_batch_size_changes_nothing(run, settings):
    assert_same_training(run(f"{settings} train.micro_batch_size=8"), run(settings))


def test_padding_changes_nothing(run):
    assert_same_training(run(UNPADDED), run(CHAT))


@pytest.mark.parametrize("mode", ["full", "selective"])
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.tensor=2",
        SEQUENCE,
        f"{SEQUENCE} finetune.name=lora finetune.is_instruction_dataset=false "
        "finetune.lora.dropout=0.2",
    ],
)
@pytest.mark.slow
@pytest.mark.both_releases
def test_recompute_repeats_the_same_dropout(run, layout, mode):
    settings = f"{EMA} model.dropout=0.1 {layout}"
    assert_same_training(run(f"{settings} train.recompute={mode}"), run(settings))


def test_no_extra_gloo_groups_still_checkpoints(run):
    found = run(f"{LLAMA} {SHARDED} parallel.disable_gloo_group=true checkpoint.async_save=true")
    assert_same_training(found, run(LLAMA))
