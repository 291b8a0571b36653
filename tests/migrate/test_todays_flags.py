"""The flags of today's models, and of long runs, against transformers and Megatron's own code."""

from types import SimpleNamespace

import pytest

from launcher.errors import ConfigError
from launcher.optim.schedules import group_schedules_of
from launcher.options.values import get_key
from tests.migrate.flags import ROPE, script

SPECS = "--spec mindspeed_llm.tasks.models.spec."
PLAIN = f"{ROPE} --disable-bias-linear --normalization RMSNorm --attention-dropout 0"
EXPERTS = f"{PLAIN} --swiglu --num-experts 8 --moe-ffn-hidden-size 16"
LATENT = (
    f"{PLAIN} --multi-latent-attention --qk-layernorm --kv-lora-rank 12 --q-lora-rank 10 "
    "--qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 6 --max-position-embeddings 256"
)
PIPELINE = "--pipeline-model-parallel-size"
CARRIED = [
    (
        f"{LATENT} {SPECS}deepseek_spec layer_spec",
        {
            "model.head_size": 12,
            "model.qk_norm": False,
            "model.latent_attention.query_rank": 10,
            "model.latent_attention.value_head_size": 6,
        },
    ),
    (
        f"{LATENT} --rope-scaling-type yarn --rope-scaling-factor 40 --rope-scaling-mscale 0.7 "
        "--rope-scaling-mscale-all-dim 0.7 --rope-scaling-original-max-position-embeddings 64",
        {"model.rope_scaling.factor": 40, "model.rope_scaling.mscale_all_dim": 0.7},
    ),
    (
        # Without latent attention MindSpeed-LLM takes the factor from the two lengths.
        f"{PLAIN} --rope-scaling-type yarn --rope-scaling-factor 40 --max-position-embeddings 256 "
        "--rope-scaling-original-max-position-embeddings 64",
        {"model.rope_scaling.type": "yarn", "model.rope_scaling.factor": 4},
    ),
    (
        f"{EXPERTS} --n-shared-experts 2 --shared-expert-gate --first-k-dense-replace 2",
        {
            "model.moe.shared_ffn_hidden_size": 32,
            "model.moe.shared_gate": True,
            "model.moe.dense_layers": [0, 1],
        },
    ),
    (f"{EXPERTS} --moe-layer-freq '([0]*1+[1]*3)*2'", {"model.moe.dense_layers": [0, 4]}),
    (f"{EXPERTS} --moe-layer-freq 4", {"model.moe.dense_layers": [1, 2, 3, 5, 6, 7]}),
    (
        f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
        "--moe-router-load-balancing-type none --seq-aux --moe-aux-loss-coeff 1e-4 "
        "--moe-router-topk 4 --n-group 4 --topk-group 2 --routed-scaling-factor 2.5",
        {
            "model.moe.balancing_bias": True,
            "model.moe.aux_loss_coeff": 0,
            "model.moe.sequence_aux_loss_coeff": 1e-4,
            "model.moe.top_groups": 2,
            "model.moe.scale": 2.5,
        },
    ),
    (
        f"{PLAIN} --mtp-num-layers 1 --mtp-loss-scaling-factor 0.3",
        {"model.mtp.num_layers": 1, "model.mtp.loss_weight": 0.3},
    ),
    (
        f"{PLAIN} --window-size 7,0 --window-attn-skip-freq 2",
        {"model.sliding_window": 8, "model.layer_types": ["sliding", "full"]},
    ),
    (
        f"{PLAIN} {SPECS}gemma2_spec layer_spec --post-norm --gelu-tanh --add-rmsnorm-offset "
        "--interleave-sliding-window 8 --query-pre-attn-scalar 16 --attn-logit-softcapping 50 "
        "--output-logit-softcapping 30",
        {
            "model.post_norms": True,
            "model.activation": "geglu",
            "model.layer_types": ["sliding", "full"],
            "model.attention_scale": 0.25,
            "model.attention_soft_cap": 50,
            "model.logit_soft_cap": 30,
        },
    ),
    (
        f"{PLAIN} {SPECS}qwen3_next_spec layer_spec --full-attention-interval 4 --mamba-d-conv 3",
        {
            "model.layer_types": ["linear", "linear", "linear", "full"],
            "model.attention_gate": True,
            "model.delta_net.conv_size": 3,
        },
    ),
    (
        f"{EXPERTS} {PIPELINE} 2 --noop-layers 0,6,7 --first-k-dense-replace 2",
        {"model.num_layers": 5, "parallel.layers_per_stage": [3, 2], "model.moe.dense_layers": [0]},
    ),
    (
        "--optimizer muon --muon-momentum 0.8 --muon-extra-scale-factor 0.2",
        {"optimizer.name": "muon", "optimizer.momentum": 0.8, "optimizer.scale": "match_rms_adamw"},
    ),
    ("--bf16 --fp8-format hybrid", {"train.precision": "fp8"}),
    (
        f"{PLAIN} --context-parallel-size 2 --context-parallel-algo ulysses_cp_algo",
        {"parallel.context_algorithm": "all_to_all"},
    ),
    (
        f"{LATENT} --enable-dsa-indexer --index-topk 16 --index-n-heads 4 --index-topk-freq 4 "
        "--index-skip-topk-offset 3 --apply-rope-no-in-complex --use-sparse-flash-attn",
        {
            "model.indexer.top_k": 16,
            "model.indexer.num_heads": 4,
            "model.indexer.shared_layers": [3, 4, 5, 7],
            "model.indexer.rope_interleaved": True,
            "model.indexer.loss_weight": 1.0,
        },
    ),
    (
        f"{LATENT} --enable-dsa-indexer --index-topk-pattern CSCSCCSS --noop-layers 2,3",
        {"model.indexer.shared_layers": [1, 4, 5]},
    ),
    (
        f"{EXPERTS} --qk-layernorm {SPECS}minimax_spec layer_spec",
        {"model.family": "minimax_m2", "model.qk_norm": False},
    ),
    ("--eod-mask-loss", {"dataset.eod_mask_loss": True}),
    ("--swap-optimizer", {"optimizer.offload": True}),
    ("--profile --profile-step-start 4 --profile-step-end 6", {"logging.profile": [5, 6]}),
]


@pytest.mark.parametrize(("flags", "expected"), CARRIED, ids=[case[0][-50:] for case in CARRIED])
@pytest.mark.slow_after(7)
def test_flags_reach_the_config(run, flags, expected):
    result = run(script(flags))
    assert result.status == 0, result.account
    values = result.config().model_dump(mode="json")
    assert {key: get_key(values, key) for key in expected} == expected


def test_a_layer_pattern_is_never_run(run, tmp_path):
    result = run(script(f'{EXPERTS} --moe-layer-freq \'[open("{tmp_path}/made","w")]*8\''))
    assert "--moe-layer-freq" in result.yaml
    assert not (tmp_path / "made").exists()


def test_a_node_count_that_cannot_hold_the_layout_is_asked_for(run):
    result = run(script(f"--tensor-model-parallel-size 4 {PIPELINE} 8"))
    assert (result.status, result.values["parallel"]["nnodes"]) == (0, "???")
    assert "a multiple of 4" in result.yaml
    with pytest.raises(ConfigError, match=r"parallel\.nnodes"):
        result.config()
    assert result.config("parallel.nnodes=4", "parallel.master_addr=first").parallel.pipeline == 8


def test_dpos_other_reference_is_imported_too(run):
    flags = "--stage dpo --load /sft --finetune --ref-model /base --hidden-dropout 0"
    result = run(script(f"{flags} --attention-dropout 0"))
    assert result.values["finetune"]["preference"]["reference"] == "/base-imported"
    assert "launcher import /base /base-imported" in result.account


@pytest.mark.parametrize("samples", [100, 333])
def test_a_ramp_gives_each_step_megatrons_batch_size(run, samples):
    from megatron.core import num_microbatches_calculator as calculators

    if (ramp := getattr(calculators, "RampupBatchsizeNumMicroBatchesCalculator", None)) is None:
        pytest.skip("not in Megatron 0.21")
    text = script(f"--rampup-batch-size 16 16 {samples} --global-batch-size 64")
    sizes, consumed = run(text).config().train.batch_sizes, 0
    theirs = ramp(64, 2, 8, False, 1, 16, 16, samples)
    for step in range(1, 20):
        theirs.update(consumed, True)
        assert sizes.at(step) == theirs.get_current_global_batch_size()
        consumed += sizes.at(step)


def test_the_embeddings_own_rates_are_megatrons(run):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    flags = "--lr-decay-style cosine --min-lr 1e-5 --decoupled-lr 5e-3 --decoupled-min-lr 4e-4"
    result = run(script(flags))
    assert result.status == 0
    (ours,) = group_schedules_of(result.config(), 100, 100).values()
    theirs = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]), 0.0, 1e-3, 1e-5, 0, 100, "cosine", 0.0, 0.0, 1, "constant"
    )
    for step in range(100):
        expected = theirs.get_lr({"max_lr": 5e-3, "min_lr": 4e-4})
        assert ours(step) == pytest.approx(expected, rel=1e-9)
        theirs.step(1)
