"""Every feature of the engine, on the stand-in NPU. A new feature gets a case here."""

import json
from functools import cache
from typing import Literal

import pytest
import torch

from launcher.errors import UserError
from launcher.options.finetune import FinetuneOptions, register_objective
from launcher.options.objective import FrozenModel, Objective
from tests.launch.commands import launch, summary
from tests.support import users_layers
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.support.stand_in import fused_calls, stand_in_variables
from tests.support.tasks import task_keys, write_tasks
from tests.weights.huggingface.models import save_model

pytestmark = pytest.mark.engine

# Heads of 64, because narrower ones do not reach the fused rope.
BASE = (
    "train.steps=3 train.global_batch_size=4 train.precision=fp32 model.num_layers=2 "
    "model.head_size=64 model.num_query_groups=2 optimizer.name=fused_ema_adamw "
    "optimizer.lr_scale=0.3"
)
SHARDED = "parallel.nproc=2 parallel.distributed_optimizer=true"
NF4 = "finetune.lora.base_precision=nf4"
OFFLOAD = "optimizer.offload=true"
EXPERTS = "model.moe.num_experts=4 model.moe.aux_loss_coeff=0.05"
CHAT = "finetune.name=sft dataset.seq_length=128"
PAIRS = "finetune.name=dpo dataset.seq_length=128 optimizer.lr=1e-3"
PACKED = f"{CHAT} dataset.neat_pack=true"
# Between them, every block that a Llama lacks.
DEEPSEEK = (
    f"{EXPERTS} model.num_query_groups=4 model.latent_attention.key_value_rank=16 "
    "model.latent_attention.query_rank=24 model.latent_attention.value_head_size=32 "
    "model.moe.dense_layers=[0] model.moe.shared_ffn_hidden_size=32 model.moe.shared_gate=true "
    "model.moe.score_function=sigmoid model.moe.num_groups=2 model.moe.balancing_bias=true "
    "model.moe.sequence_aux_loss_coeff=0.05 model.mtp.num_layers=1 model.rope_scaling.type=yarn"
)
GEMMA = (
    "model.sliding_window=8 model.layer_types=[sliding,full] model.sliding_rope_theta=100 "
    "model.post_norms=true model.norm_zero_centered=true model.activation=geglu "
    "model.scale_embeddings=true model.attention_soft_cap=5 model.logit_soft_cap=5 "
    "model.attention_gate=true"
)
SPARSE = (
    "model.num_query_groups=4 model.latent_attention.key_value_rank=16 model.indexer.top_k=8 "
    "model.indexer.head_size=32 model.indexer.shared_layers=[1] model.indexer.loss_weight=1"
)
GEMMA4 = (
    f"{EXPERTS} model.family=gemma4_text model.qk_norm=true model.gemma4.shared_layers=1 "
    "model.gemma4.layer_embedding_size=8 model.gemma4.keys_are_values=true"
)
GPT_OSS = (
    f"{EXPERTS} model.bias=true model.attention_sinks=true model.activation=clamped_swiglu "
    "model.sliding_window=8 model.layer_types=[sliding,full] optimizer.eps=1e-6 "
    "model.rope_fraction=0.0625 model.rope_scaling.type=longrope "
    "model.rope_scaling.original_max_positions=60 "
    "model.rope_scaling.short_factors=[1,2] model.rope_scaling.long_factors=[3,4]"
)
LAYOUTS = {
    "data": "parallel.nproc=2",
    "sharded": f"{SHARDED} parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true",
    "tensor": "parallel.tensor=2",
    "sequence": "parallel.tensor=2 parallel.sequence=true",
    "pipeline": "parallel.pipeline=2",
    "context": "parallel.context=2",
    "all_to_all": "parallel.context=2 parallel.context_algorithm=all_to_all",
}
# What is trained, and how it is carried out on the NPU. The CPU trains it on one rank.
CASES = {
    **{name: (f"optimizer.name={name}", "") for name in ("adamw", "sgd", "lars", "rmsprop")},
    "fused_ema_adamw": ("", ""),
    "experts balanced by sample": ("model.moe.num_experts=4", "parallel.expert=2"),
    **{name: ("", layout) for name, layout in LAYOUTS.items()},
    "interleaved": (
        "model.num_layers=4",
        "parallel.pipeline=2 parallel.virtual_pipeline=2",
    ),
    "mup": ("model.mup.base_hidden_size=32 model.mup.base_head_size=16", SHARDED),
    "lars, sharded": ("optimizer.name=lars", SHARDED),
    "classic": (
        "model.normalization=layernorm model.activation=gelu model.bias=true optimizer.eps=1e-6 "
        "model.position_embedding=learned model.tie_embeddings=false",
        "",
    ),
    "normalised heads": ("model.qk_norm=true model.rope_fraction=0.5", "train.recompute=selective"),
    "experts": (EXPERTS, "train.recompute=full"),
    "expert": (EXPERTS, "parallel.expert=2"),
    # With a smaller eps, Adam magnifies the rounding of a gradient that is nearly zero.
    "experts, tensor": (f"{EXPERTS} optimizer.eps=1e-6", "parallel.tensor=2"),
    "deepseek": (f"{DEEPSEEK} {PACKED}", "parallel.tensor=2"),
    "deepseek, pipeline": (DEEPSEEK, "parallel.pipeline=2 train.recompute=full"),
    "olmo3": ("model.family=olmo3 model.rope_layers=[true,false]", LAYOUTS["sequence"]),
    "gemma": (f"{GEMMA} {PACKED}", "parallel.context=2"),
    "gpt-oss": (f"{GPT_OSS} {PACKED}", "parallel.expert=2"),
    "gpt-oss, all_to_all": (f"{GPT_OSS} {PACKED}", LAYOUTS["all_to_all"]),
    "deepseek, all_to_all": (f"{DEEPSEEK} {PACKED}", LAYOUTS["all_to_all"]),
    "a batch that grows": (
        "train.global_batch_size=null train.batch_schedule=[[1,4],[3,8]] train.skip_spikes=10",
        SHARDED,
    ),
    "a step that is passed over": ("train.skip_steps=[2]", SHARDED),
    "a group's final rate": ('optimizer.groups=[{"match":"embed","final_lr":0.001}]', SHARDED),
    "packed": (PACKED, ""),
    "packed, context": (PACKED, "parallel.context=2"),
    "unpadded, pipeline": (f"{CHAT} finetune.no_pad_to_seq_lengths=true", "parallel.pipeline=2"),
    "lora": (f"{CHAT} finetune.name=lora", LAYOUTS["sequence"]),
    "lora with separate parts": (
        f"{CHAT} finetune.name=lora finetune.lora.separate_parts=true",
        LAYOUTS["sequence"],
    ),
    "nf4": (f"{CHAT} {EXPERTS} finetune.name=lora {NF4}", "parallel.expert=2"),
    "lora with whole tensors": (
        f"{CHAT} finetune.name=lora finetune.lora.also_train=[embedding,norms]",
        LAYOUTS["sequence"],
    ),
    "delta net": (f"{PACKED} model.layer_types=[linear,full]", LAYOUTS["sequence"]),
    "delta net, overlapped": (f"{PACKED} model.layer_types=[linear,full]", LAYOUTS["sharded"]),
    "delta net, context": (f"{PACKED} model.layer_types=[linear,full]", LAYOUTS["context"]),
    "sparse attention": (f"{SPARSE} {PACKED}", LAYOUTS["context"]),
    "gemma 4": (GEMMA4, LAYOUTS["pipeline"]),
    "own loss": (f"{CHAT} train.loss={__name__}:with_logit_penalty", "parallel.context=2"),
    "dpo": (PAIRS, "parallel.pipeline=2"),
    "dpo, overlapped": (PAIRS, LAYOUTS["sharded"]),
    "dpo with adapters": (f"{PAIRS} finetune.name=dpo_lora", "parallel.context=2"),
    "a plugin's objective": (
        f"{PAIRS} plugins=[{__name__}] finetune.name=by_length",
        LAYOUTS["sharded"],
    ),
    "muon": ("optimizer.name=muon optimizer.ema_decay=0.9", ""),
    "muon, experts": (f"optimizer.name=muon {EXPERTS}", "parallel.tensor=2"),
    "offload": ("", OFFLOAD),
    **{
        f"offload, {name}": (f"optimizer.name={name}", OFFLOAD)
        for name in ("adamw", "sgd", "rmsprop")
    },
    "offload, overlapped": ("", f"{OFFLOAD} {LAYOUTS['sharded']}"),
    "offload, lars": ("optimizer.name=lars", f"{OFFLOAD} {SHARDED}"),
    "offload, muon": ("optimizer.name=muon optimizer.ema_decay=0.9", f"{OFFLOAD} {SHARDED}"),
    "offload, lora": (f"{CHAT} finetune.name=lora", f"{OFFLOAD} parallel.pipeline=2"),
    "a user's recomputation": (
        users_layers.spec("attention", "probe_over_grad"),
        LAYOUTS["sharded"],
    ),
    "uncompiled, with a line": ("", "train.compile=true"),
    "records": ("", "dataset.return_document_ids=true logging.log_throughput=true"),
}


@register_objective
class ByLength(FinetuneOptions):
    name: Literal["by_length", "by_length_lora"] = "by_length"

    @property
    def objective(self):
        return Objective(self.losses, frozen=FrozenModel())

    def losses(self, answers):
        gains = (answers.log_probability - answers.frozen_log_probability) / answers.length
        return 1 - gains.sigmoid(), {"gain": gains}


def with_logit_penalty(losses, batch, logits):
    count = (batch["labels"] >= 0).sum()
    penalty = 1e-3 * (logits.square().mean(-1) * (batch["labels"] >= 0)).sum()
    return losses.sum() + penalty, count, {"penalty_loss": penalty}


def without_metrics(losses, batch):
    return losses.sum(), (batch["labels"] >= 0).sum()


def with_metrics(losses, batch):
    return *without_metrics(losses, batch), {"worst": (losses.amax(1).sum(), len(losses)), "one": 1}


def config_for(folder, device, *settings):
    words = " ".join([BASE, *settings]).split()
    return small_config(folder, *words, f"train.device={device}")


@pytest.fixture(scope="module")
def on_cpu(train, tmp_path_factory):
    @cache
    def trained(settings):
        folder = tmp_path_factory.mktemp("cpu")
        train(config_for(folder, "cpu", settings))
        return folder

    return trained


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=() if name in ("fused_ema_adamw", "packed") else pytest.mark.slow)
        for name in CASES
    ],
)
@pytest.mark.both_releases
def test_fp32_gives_the_cpus_losses_and_weights(on_cpu, train_on_npu, tmp_path, case):
    settings, layout = CASES[case]
    if NF4 in settings:
        pytest.importorskip("bitsandbytes")
    assert train_on_npu(config_for(tmp_path, "npu", settings, layout))["device"] == "npu"
    for line, expected in zip(metrics(tmp_path), metrics(on_cpu(settings)), strict=True):
        for key in (key for key in expected if "loss" in key):
            assert line[key] == pytest.approx(expected[key], abs=1e-4), (line["step"], key)
    torch.testing.assert_close(
        saved_tensors(tmp_path), saved_tensors(on_cpu(settings)), atol=1e-4, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 2e-2)])
@pytest.mark.parametrize("settings", ["", f"{PACKED} {EXPERTS}", DEEPSEEK, GEMMA, GPT_OSS])
@pytest.mark.both_releases
def test_16_bits_stay_near_the_cpu(on_cpu, train_on_npu, tmp_path, settings, precision, tolerance):
    train_on_npu(config_for(tmp_path, "npu", settings, f"train.precision={precision}"))
    assert losses(tmp_path) == pytest.approx(losses(on_cpu(settings)), abs=tolerance)


@pytest.mark.slow
def test_16_bit_adapters_stay_near_the_cpu(on_cpu, train_on_npu, tmp_path):
    settings = f"finetune.name=lora dataset.seq_length=128 {EXPERTS}"
    train_on_npu(config_for(tmp_path, "npu", settings, "train.precision=bf16"))
    assert losses(tmp_path) == pytest.approx(losses(on_cpu(settings)), abs=5e-2)


@pytest.mark.slow
def test_a_bf16_run_hands_on_the_weights_that_it_measured(train_on_npu, tmp_path):
    settings = f"{CHAT} train.precision=auto optimizer.lr=1e-3"
    first = train_on_npu(config_for(tmp_path / "first", "npu", settings, ""))
    later = f"{settings} checkpoint.init_from={tmp_path / 'first'}"
    second = train_on_npu(config_for(tmp_path / "second", "npu", later, ""))
    assert second["initial_val_loss"] == pytest.approx(first["val_loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["checkpoint.async_save=true", f"{SHARDED} train.precision=bf16"]
)
@pytest.mark.both_releases
def test_a_resumed_run_with_dropout_is_the_unbroken_one(train_on_npu, tmp_path, layout):
    settings = f"model.dropout=0.1 {layout}"
    train_on_npu(config_for(tmp_path / "whole", "npu", settings))
    train_on_npu(config_for(tmp_path / "parts", "npu", settings, "train.stop_after_steps=1"))
    train_on_npu(config_for(tmp_path / "parts", "npu", settings))
    parts, whole = saved_tensors(tmp_path / "parts"), saved_tensors(tmp_path / "whole")
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


@pytest.mark.slow
def test_recompute_repeats_the_devices_dropout(train_on_npu, tmp_path):
    for mode in ("none", "full"):
        settings = f"model.dropout=0.1 parallel.tensor=2 train.recompute={mode}"
        train_on_npu(config_for(tmp_path / mode, "npu", settings))
    assert losses(tmp_path / "full") == pytest.approx(losses(tmp_path / "none"), abs=1e-6)


def on_ascend_950(config, rank, precision):
    """The ranks have started in bf16, which every chip has."""
    from torch_npu import npu

    from launcher.devices.precision import require_precision

    train = config.train.model_copy(update={"precision": precision})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(npu, "get_device_name", lambda device=None: "Stand-in for Ascend950")
        require_precision(precision, rank.device)
        return syncs_in_each_step(config.model_copy(update={"train": train}), rank)


@pytest.mark.slow
@pytest.mark.both_releases
def test_fp8_needs_ascend_950_and_no_host_sync(on_cpu, two_npus, tmp_path):
    layout = f"{EXPERTS} parallel.tensor=2"
    with pytest.raises(UserError, match=r"train\.precision: fp8 needs Ascend 950"):
        two_npus.train(config_for(tmp_path, "npu", layout, "train.precision=fp8"))
    config = config_for(tmp_path / "fp8", "npu", layout, "train.precision=bf16")
    in_bf16 = two_npus.call(
        syncs_in_each_step, config_for(tmp_path / "bf16", "npu", layout, "train.precision=bf16")
    )
    assert [steps[-1] for steps in two_npus.call(on_ascend_950, config, "fp8")] == [
        steps[-1] for steps in in_bf16
    ]
    assert losses(tmp_path / "fp8") == pytest.approx(losses(on_cpu(EXPERTS)), abs=5e-2)


def syncs_in_each_step(config, rank):
    from torch_npu import _records

    from launcher.train.loop import Loop
    from tests.support.ranks import run_training

    steps, plain_step = [], Loop.train_step

    def counted_step(*arguments):
        _records.syncs.clear()
        result = plain_step(*arguments)
        steps.append(list(_records.syncs))
        return result

    Loop.train_step = counted_step
    try:
        run_training(config, rank)
    finally:
        Loop.train_step = plain_step
    return steps


# The host waits for the loss, and for the gradient's norm.
@pytest.mark.parametrize(
    ("settings", "syncs"),
    [
        ("train.precision=bf16", 2),
        pytest.param(f"optimizer.name=muon {SHARDED}", 2, marks=pytest.mark.slow),
        # And for each bucket's gradients. This model has one with weight decay, and one without.
        pytest.param(OFFLOAD, 4, marks=pytest.mark.slow),
        (f"{PACKED} finetune.name=lora model.dropout=0.1 train.recompute=full", 2),
        *(pytest.param(layout, 2, marks=pytest.mark.slow) for layout in LAYOUTS.values()),
        pytest.param(f"{EXPERTS} finetune.name=lora", 2, marks=pytest.mark.slow),
        pytest.param(f"{EXPERTS} parallel.tensor=2", 2, marks=pytest.mark.slow),
        pytest.param(DEEPSEEK, 2, marks=pytest.mark.slow),
        pytest.param(f"{PACKED} {GEMMA}", 2, marks=pytest.mark.slow),
        # Each of two layers waits once in a micro-batch, for the sizes of its all-to-all.
        pytest.param(f"{EXPERTS} parallel.expert=2", 2 + 2, marks=pytest.mark.slow),
    ],
)
def test_host_syncs_in_a_step(one_npu, two_npus, tmp_path, settings, syncs):
    config = config_for(tmp_path, "npu", settings, "train.steps=2 train.eval_batches=0")
    pool = one_npu if config.parallel.world_size == 1 else two_npus
    for _, second_step in pool.call(syncs_in_each_step, config):
        assert 2 <= len(second_step) <= syncs, second_step


@pytest.mark.slow
@pytest.mark.both_releases
@pytest.mark.parametrize(("top_k", "layout"), [(4, "tensor"), ("null", "context")])
def test_distillation_gives_the_cpus_losses_with_no_more_syncs(
    on_cpu, two_npus, tmp_path, top_k, layout
):
    teacher = f"finetune.distill.teacher={on_cpu('')} finetune.distill.top_k={top_k}"
    settings = f"{PACKED} finetune.name=distill {teacher} finetune.distill.temperature=2"
    cache = f"dataset.cache_dir={tmp_path / 'cache'}"
    config = config_for(tmp_path / "run", "npu", settings, cache, LAYOUTS[layout])
    for steps in two_npus.call(syncs_in_each_step, config):
        assert len(steps[-1]) == 2, steps[-1]
    assert losses(tmp_path / "run") == pytest.approx(losses(on_cpu(settings)), abs=1e-4)


@pytest.mark.parametrize("layout", ["", pytest.param(LAYOUTS["pipeline"], marks=pytest.mark.slow)])
def test_metrics_cost_no_host_sync(one_npu, two_npus, tmp_path, layout):
    def syncs(function):
        own = f"train.loss={__name__}:{function} train.steps=2 train.eval_batches=0"
        config = config_for(tmp_path / function, "npu", own, layout)
        ranks = (two_npus if layout else one_npu).call(syncs_in_each_step, config)
        return [len(second_step) for _, second_step in ranks]

    assert syncs("with_metrics") == syncs("without_metrics")
    assert all(line["worst"] > line["loss"] for line in metrics(tmp_path / "with_metrics"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["model=tiny", "model.moe.num_experts=2"])
@pytest.mark.both_releases
def test_the_command_trains_quietly_without_triton(tmp_path, model):
    """torch_npu prescribes a CPU build of torch, which brings no Triton."""
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    variables = stand_in_variables(reports=tmp_path)
    variables["PYTHONPATH"] += f":{tmp_path}"
    short = "train.steps=8", "train.global_batch_size=4", "train.eval_batches=1", "run_dir=run"
    ended = launch(
        tmp_path,
        "optimizer=fused_ema_adamw",
        "train.device=npu",
        model,
        *short,
        variables=variables,
    )
    assert summary(tmp_path / "run")["val_loss_ema"] < losses(tmp_path / "run")[0] - 0.5
    assert "npu, bfloat16" in ended.stderr
    assert [line for line in ended.stderr.splitlines() if "Warning" in line] == [
        "Warning: fused_ema_adamw runs on torch's multi-tensor operations "
        "(MindSpeed EMA AdamW: mindspeed is not installed)."
    ]
    assert fused_calls(tmp_path)["npu_fusion_attention SBH"] >= 8 * 4


@pytest.mark.slow
@pytest.mark.both_releases
def test_the_npu_recipe_on_two_ranks_and_a_small_pretrained_model(tmp_path):
    save_model(tmp_path / "base", "qwen3", torch.bfloat16, head_dim=64)
    rows = [{"instruction": f"Add {n} and 1.", "output": str(n + 1)} for n in range(16)]
    (tmp_path / "sums.json").write_text(json.dumps(rows))
    (reports := tmp_path / "reports").mkdir()
    ended = launch(
        tmp_path,
        *("experiment=finetune_npu", "model=hf", "model.path=base", "dataset.path=sums.json"),
        *("parallel.nproc=2", "parallel.tensor=2", "dataset.seq_length=64", "run_dir=run"),
        *("train.global_batch_size=4", "train.micro_batch_size=2", "optimizer.lr=0.01"),
        "dataset.val_path=sums.json",
        variables=stand_in_variables(devices=2, reports=reports),
    )
    result = summary(tmp_path / "run")
    assert result["val_loss"] < result["initial_val_loss"] - 1
    assert "Not using" not in ended.stderr
    # The trials make a few calls. Training makes one in each layer, micro-batch and rank.
    calls, passes = fused_calls(reports), 2 * 2 * 2 * result["step"]
    for name in ("npu_fusion_attention TND", "npu_rms_norm", "npu_swiglu", "npu_rotary_mul"):
        assert calls[name] >= passes, name


@pytest.mark.slow
@pytest.mark.both_releases
@pytest.mark.parametrize("how", [f"{OFFLOAD} parallel.tensor=2", SHARDED])
def test_callbacks_and_layer_stats_read_what_they_do_on_cpu(tmp_path, train, train_on_npu, how):
    keys = f"{BASE} optimizer.eps=1e-6 logging.layer_stats=2".split()
    keys += ["train.callbacks=[tests.support.callbacks:Reader]"]
    train(small_config(tmp_path / "cpu", *keys))
    train_on_npu(small_config(tmp_path / "npu", *keys, "train.device=npu", *how.split()))
    read = [torch.load(tmp_path / name / "read.pt") for name in ("npu", "cpu")]
    torch.testing.assert_close(*read, atol=2e-5, rtol=1e-3)
    found, expected = (
        {key: value for key, value in metrics(tmp_path / name)[1].items() if "_norm/" in key}
        for name in ("npu", "cpu")
    )
    assert len(expected) == 3 * 4 and found == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_tasks_and_token_accuracy_give_the_cpus_figures(train, train_on_npu, tmp_path):
    pytest.importorskip("lm_eval")
    keys = " ".join(task_keys(write_tasks(tmp_path / "tasks")))
    expected = train(config_for(tmp_path / "cpu", "cpu", keys))
    found = train_on_npu(config_for(tmp_path / "npu", "npu", keys, LAYOUTS["tensor"]))
    for key in ("val_likelihood/letters", "val_acc_ema/sums", "val_token_accuracy"):
        assert found[key] == pytest.approx(expected[key], abs=1e-4)
