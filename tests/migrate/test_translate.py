"""From a script to a Config, by way of the printed YAML and Hydra."""

import contextlib
import io
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from launcher.cli import migrate, plan
from launcher.errors import ConfigError, UserError
from launcher.migrate import table
from launcher.migrate.render import render_account, render_yaml
from launcher.migrate.translate import translate
from launcher.options.values import get_key
from launcher.reference.schema import json_schema
from launcher.rules.megatron.allowed import ALLOWED
from tests.migrate.flags import ROPE, SFT, SHAPE, script

SCRIPTS = Path(__file__).parent / "scripts"


def transformers_count(family, **shape):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))
    return sum(parameter.numel() for parameter in model.parameters())


QWEN3_600M = {
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(
    ("name", "family", "shape", "adapters"),
    [
        ("gpt2_arrays", "gpt2", {}, 0),
        ("mixtral_slurm", "mixtral", {}, 0),
        ("qwen3_lora_blocks", "qwen3", QWEN3_600M, 28 * 8 * (1024 + 4096 + 2048 + 1024)),
    ],
)
def test_each_style_of_script_plans_with_the_parameters_of_transformers(
    run, capsys, name, family, shape, adapters
):
    result = run((SCRIPTS / f"{name}.sh").read_text())
    assert result.status == 0
    assert plan.main(["--json", *result.selection]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["parameters"] == transformers_count(family, **shape)
    assert planned["trainable_parameters"] == (adapters or planned["parameters"])
    assert any("dataset.path" in warning for warning in planned["warnings"])


def test_megatrons_defaults_stand_where_the_script_is_silent(run):
    config = run(script("")).config()
    model, optimizer = config.model, config.optimizer
    assert (model.dropout, model.attention_dropout) == (0.1, 0.1)
    assert (model.bias, model.qkv_bias, model.tie_embeddings) == (True, True, True)
    assert (model.position_embedding, model.normalization) == ("learned", "layernorm")
    assert (model.activation, model.ffn_hidden_size) == ("gelu", 256)
    assert (optimizer.weight_decay, optimizer.decay_biases_and_norms) == (0.01, False)
    assert (optimizer.betas, optimizer.clip_grad) == ((0.9, 0.999), 1.0)
    assert (config.schedule.name, config.schedule.warmup_steps) == ("polynomial", 0)
    assert (config.train.precision, config.dataset.split) == ("fp32", (969, 30, 1))


TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
MOE = "--num-experts 4 --disable-bias-linear"
CARRIED = [
    ("--num-query-groups 2", {"model.num_query_groups": 4}),
    ("--group-query-attention", {"model.num_query_groups": 1}),
    ("--swiglu --hidden-size=4096", {"model.ffn_hidden_size": 10880}),
    ("--hidden-dropout 0", {"model.dropout": 0, "model.attention_dropout": 0.1}),
    ("--disable-bias-linear --add-qkv-bias", {"model.bias": False, "model.qkv_bias": True}),
    ("--rotary-base 5e5 --rotary-percent 0.5", {"model.rope_theta": None}),
    (f"{ROPE} --rotary-base 5e5 --rotary-percent 0.5", {"model.rope_fraction": 0.5}),
    (f"{ROPE} --use-rope-scaling", {"model.rope_scaling.factor": 8}),
    (
        f"{ROPE} --rope-scaling-type llama3 --rope-scaling-factor 32 --high-freq-factor 2.0 "
        "--original-max-position-embeddings 4096.0",
        {"model.rope_scaling.factor": 32, "model.rope_scaling.original_max_positions": 4096},
    ),
    ("--apply-layernorm-1p", {"model.norm_zero_centered": True}),
    ("--vocab-size 1000 --padded-vocab-size 1024", {"model.vocab_size": 1024}),
    (f"{MOE} --moe-aux-loss-coeff 0.1", {"model.moe.aux_loss_over": "micro_batch"}),
    (MOE, {"model.moe.aux_loss_coeff": 0, "model.moe.normalize_top_k": True}),
    (f"{MOE} --moe-router-pre-softmax", {"model.moe.normalize_top_k": False}),
    (f"{MOE} --moe-router-pre-softmax --norm-topk-prob", {"model.moe.normalize_top_k": True}),
    (
        f"{MOE} --moe-aux-loss-coeff 0.1 --moe-router-load-balancing-type none --moe-layer-freq 1",
        {"model.moe.aux_loss_coeff": 0},
    ),
    ("--moe-router-topk 4 --moe-z-loss-coeff 0.1", {"model.moe": None, "megatron": {}}),
    ("--data-path 1 /a.bin 3 /b", {"dataset.path": ["/a", "/b"], "dataset.weights": [1, 3]}),
    ("--data-path 0.5,/a,0.5,/b", {"dataset.path": ["/a", "/b"], "dataset.name": "indexed"}),
    ("--data-path '/my data/a.jsonl'", {"dataset.path": "/my data/a.jsonl"}),
    ("--data-path /a.jsonl --json-keys body", {"dataset.columns": {"text": "body"}}),
    ("--data-path $HOME/a", {"dataset.path": str(Path.home() / "a")}),
    ("--split \"'99,1'\"", {"dataset.split": [99, 1, 0]}),
    ("--valid-data-path /v", {"dataset.val_path": "/v", "dataset.split": [100, 0, 0]}),
    ("--mock-data", {"dataset.name": "demo"}),
    ("--no-shuffle --no-shared-storage", {"dataset.no_shuffle": True}),
    ("--return-document-ids --reset-position-ids", {"dataset.return_document_ids": True}),
    ("--pack --no-cut-token", {"dataset.pack": False}),
    (f"{SFT} --neat-pack --padded-samples", {"dataset.pack": True, "finetune.name": "sft"}),
    (
        f'{SFT} --data-path /a.json --enable-thinking False --map-keys \'{{"prompt":"q"}}\'',
        {"dataset.enable_thinking": False, "dataset.columns": {"instruction": "q"}},
    ),
    (f"{SFT} --no-pad-to-seq-lengths --pad-to-multiple-of 16", {"dataset.pad_to_multiple_of": 16}),
    (
        f"{SFT} --dataset-additional-keys a b --cut-max-seqlen --full-shuffle-instruction-dataset",
        {"finetune.dataset_additional_keys": ["a", "b"], "finetune.cut_max_seqlen": True},
    ),
    (f"{SFT} --lora-r 4", {"finetune.name": "sft"}),
    (
        "--lora-target-modules linear_fc1",
        {"finetune.lora.rank": 16, "finetune.is_instruction_dataset": False},
    ),
    ("--optimizer-selection fused_ema_adamw --ema-decay 0.9", {"optimizer.ema_decay": 0.9}),
    ("--ema-decay 0.9 --sgd-momentum 0.5", {"optimizer.name": "adamw"}),
    ("--optimizer lars --eeta 0.01 --momentum 0.8", {"optimizer.eeta": 0.01}),
    ("--optimizer rmsprop --base-decay-exponent -10", {"optimizer.base_decay_exponent": -10}),
    (
        "--decoupled-lr 2e-3",
        {
            "optimizer.groups": [
                {"match": "word_embeddings|output_layer", "lr_scale": 2}
                | {"weight_decay": None, "final_lr": None}
            ]
        },
    ),
    ("--fp16 --initial-loss-scale 4096", {"train.initial_loss_scale": 4096}),
    ("--fp16 --loss-scale 12 --initial-loss-scale 4096", {"train.loss_scale": 12}),
    ("--sequence-parallel", {"parallel.sequence": False}),
    (f"{TP} 2 --sequence-parallel --disable-gloo-group", {"parallel.sequence": True}),
    (f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1", {"parallel.virtual_pipeline": 4}),
    (f"{PP} 2 --num-layer-list 3,5", {"parallel.layers_per_stage": [3, 5]}),
    (f"{PP} 4 --decoder-last-pipeline-num-layers 5", {"parallel.layers_per_stage": [1, 1, 1, 5]}),
    (
        f"{PP} 2 --num-layers 7 --account-for-loss-in-pipeline-split",
        {"parallel.layers_per_stage": [4, 3]},
    ),
    (
        "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
        {"train.recompute": "full", "megatron.recompute_num_layers": 2},
    ),
    ("--save /out --load /out/ --no-load-optim", {"checkpoint.load_optimizer": False}),
    ("--load /hf --enable-hf2mg-convert --no-load-optim", {"checkpoint.load_optimizer": True}),
    ("--wandb-project on", {"logging.wandb": True, "env.WANDB_PROJECT": "on"}),
    ("--lr 1e-4 --lr=2e-4 --seed 7", {"optimizer.lr": 2e-4, "train.seed": 7}),
]


@pytest.mark.parametrize(("flags", "expected"), CARRIED, ids=[case[0][-50:] for case in CARRIED])
@pytest.mark.slow_after(17)
def test_flags_reach_the_config(run, flags, expected):
    result = run(script(flags))
    assert result.status == 0, result.account
    values = result.config().model_dump(mode="json")
    assert {key: get_key(values, key) for key in expected} == expected


def test_the_global_batch_defaults_to_one_micro_batch_on_each_data_rank(run):
    text = script(f"{TP} 2 --train-samples 800").replace("--global-batch-size 16", "")
    train = run(text.replace("--train-iters 100", "")).config().train
    assert (train.global_batch_size, train.steps) == (8, 100)


@pytest.mark.parametrize(
    ("flags", "style", "warmup", "decay", "wsd"),
    [
        ("", "linear", 0, 100, None),
        ("--lr-decay-style constant --lr-warmup-iters 5", "constant", 5, 100, None),
        ("--lr-decay-style cosine --lr-warmup-fraction 0.1", "cosine", 10, 100, None),
        ("--lr-warmup-fraction 0.1 --lr-decay-iters 60", "linear", 6, 60, None),
        ("--lr-warmup-samples 64 --lr-decay-samples 3200", "linear", 4, 200, None),
        ("--lr-decay-style WSD --lr-wsd-decay-iters 30 --lr-warmup-iters 7", "WSD", 7, 100, 30),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_after_the_warm_up_the_rates_are_megatrons(run, flags, style, warmup, decay, wsd):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    from launcher.optim import build_schedule

    config = run(script(f"--min-lr 1e-4 {flags}")).config()
    ours = build_schedule(config.schedule, lr=config.optimizer.lr, total_steps=100)
    theirs = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),
        *(0.0, 1e-3, 1e-4, warmup, decay, style, 0.0, 0.0, 1, "constant"),
        wsd_decay_steps=wsd,
        lr_wsd_decay_style="exponential",
    )
    for step in range(100):
        if step < warmup:
            assert ours(step) == pytest.approx(1e-3 * (step + 1) / (warmup + 1))
        else:
            assert ours(step) == pytest.approx(theirs.get_lr({}), rel=1e-9)
        theirs.step(1)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--stage rm", "only pretraining, SFT and DPO"),
        ("--load /checkpoints/mcore", "launcher import /checkpoints/mcore"),
        ("--spec mindspeed_llm.tasks.models.spec.phi35_moe_spec layer_spec", "model.spec"),
        ("--multi-latent-attention", "as under --qk-layernorm"),
        ("--post-norm", "Gemma 2's --spec"),
        ("--full-attention-interval 4", "Qwen3-Next's --spec"),
        ("--quick-geglu", "as in gpt-oss"),
        ("--window-size 8,8", "EARLIER_TOKENS,0"),
        ("--noop-layers 3,8", "some of the 8 layers"),
        ("--fp8-format hybrid", "FP8 goes with --bf16"),
        ("--moe-router-enable-expert-bias --num-experts 4", "softmax router takes no bias"),
        ("--position-embedding-type alibi", "only these are supported"),
        ("--rope-scaling-type plm", "llama3, yarn and longrope"),
        ("--lr-decay-style inverse-square-root", "the styles are"),
        ("--optimizer lion", "the optimizers are"),
        ("--rampup-batch-size 4 5 100", "do not lead to --global-batch-size"),
        (f"--prompt-type alpaca {SFT} --data-path /a.json", "Jinja"),
        ("--hiden-size 64", "Did you mean --hidden-size?"),
        ("--seq-len 64", "not known"),
        ("--seed twelve", "not a whole number"),
        ("--seed", "no value"),
    ],
)
def test_what_would_change_the_run_exits_2_and_is_in_the_header(run, flags, advice):
    result = run(script(flags))
    assert result.status == 2
    assert flags.split()[0] in result.header
    assert flags.split()[0] in result.account
    assert advice in result.account
    assert result.values["model"]["num_layers"] == 8


def test_a_dpo_script_keeps_its_loss(run):
    flags = (
        "--stage dpo --is-pairwise-dataset --dpo-beta 0.2 --dpo-label-smoothing 0.1 --pref-ftx 0.5 "
        "--load /hf --ref-model /hf/ --enable-hf2mg-convert "
        "--hidden-dropout 0 --attention-dropout 0"
    )
    result = run(script(flags))
    finetune = result.config().finetune
    assert (result.status, finetune.name, finetune.preference.reference) == (0, "dpo", None)
    options = finetune.preference
    assert (options.beta, options.label_smoothing, options.sft_weight) == (0.2, 0.1, 0.5)
    result = run(script(f"{flags} --dpo-loss-type ipo --lora-target-modules linear_qkv"))
    finetune = result.config().finetune
    assert (result.status, finetune.name, finetune.preference.loss) == (0, "dpo_lora", "ipo")


def test_a_megatron_checkpoint_never_becomes_a_start_from_random_weights(run):
    for flags in ("--load /ckpt --no-load-optim", "--load /ckpt --save /ckpt --finetune"):
        result = run(script(flags))
        assert result.status == 0
        assert "python -m launcher import /ckpt /ckpt-imported" in result.account
        with pytest.raises(ConfigError, match="init_from: /ckpt-imported: no such folder"):
            result.config()
    assert "init_from" not in run(script("--load None")).yaml


def test_harmless_flags_and_source_lines_are_listed_and_exit_0(run):
    result = run(
        script(
            "--record-memory-history --swap-attention", "source /opt/cann/set_env.sh\npip install x"
        )
    )
    assert result.status == 0
    for text in (
        "--record-memory-history",
        "--swap-attention",
        "source /opt/cann/set_env.sh",
        "pip",
    ):
        assert text in result.header
        assert text in result.account


def test_a_config_that_the_launcher_refuses_is_reported_at_once(run):
    result = run(script(f"{PP} 3"))
    assert result.status == 2
    assert "3 does not divide model.num_layers" in result.account


def test_values_that_cannot_be_known_are_left_for_the_user(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = script("--data-path $1 --seed $(touch x) --save `touch y`/out --lr $RATE $MORE_ARGS $@")
    result = run(text)
    assert result.status == 0
    assert not (tmp_path / "x").exists() and not (tmp_path / "y").exists()
    with pytest.raises(ConfigError) as error:
        result.config()
    open_keys = {problem.partition(":")[0] for problem in error.value.problems}
    assert open_keys == {"dataset.path", "train.seed", "run_dir", "optimizer.lr"}
    filled = result.config("dataset.path=/a", "train.seed=1", "run_dir=out", "optimizer.lr=0.1")
    assert filled.train.seed == 1
    given = run(script("--data-path $1 --lr $RATE"), "/b", "--env", "RATE=0.5").config()
    assert (given.dataset.path, given.optimizer.lr) == ("/b", 0.5)


@pytest.mark.parametrize(
    ("flags", "before", "named"),
    [
        ("$(cat flags.txt)", "", "$(cat flags.txt)"),
        ("--use-fused-swiglu $(cat flags.txt)", "", "$(cat flags.txt)"),
        ("$MODEL", "source /etc/shared/model.sh", "$MODEL"),
        ("$EXTRA", 'EXTRA=""; [ -d /x ] && EXTRA="--swiglu"', "--swiglu"),
        ("--bf16\n  --swiglu \\\n  --seed 1", "", "old.sh:3: --swiglu --seed"),
        ("--bf16 \\ \n  --swiglu", "", "--swiglu"),
        ("--bf16 \\\n# --fp16 \\\n  --swiglu", "", "--swiglu"),
        ("--use-fused-rmsnorm\\\n--swiglu", "", "--use-fused-rmsnorm--swiglu"),
        ("--bf16 true", "", "'true' after --bf16"),
    ],
)
def test_flags_that_may_be_lost_are_never_lost_silently(run, flags, before, named):
    result = run(script(flags, before))
    assert result.status == 2
    assert named in result.account


def test_one_of_several_training_commands_is_picked(run):
    text = "python preprocess_data.py --lr 1\nfor r in 1 2; do" + script("--lr 0.$r") + "done"
    assert run(text).status == 2
    second = run(text, "--command", "2")
    assert (second.status, second.values["optimizer"]["lr"]) == (0, 0.2)
    with pytest.raises(UserError, match="has 2 training command"):
        run(text, "--command", "3")


def test_a_script_that_does_not_train_is_refused(run):
    with pytest.raises(UserError, match=r"no training command.*inference\.py"):
        run(f"torchrun inference.py {SHAPE}")
    assert run(f"torchrun pretrain_bert.py {SHAPE}").status == 2


def test_a_flood_of_flags_is_refused():
    with pytest.raises(UserError, match="too many"):
        translate(" ".join(f"--flag{n}" for n in range(50_000)), "stdin")


def test_nodes_come_from_torchrun_or_from_slurm(run):
    start = "torchrun --nnodes=2 --nproc-per-node=4 --node_rank 1 --rdzv_endpoint head:29400"
    parallel = run(f"{start} pretrain_gpt.py {SHAPE}").config().parallel
    assert (parallel.nnodes, parallel.nproc, parallel.node_rank) == (2, 4, 1)
    assert (parallel.master_addr, parallel.master_port) == ("head", 29400)
    batch = (
        "#SBATCH -N 2 --ntasks-per-node=1\n#SBATCH --gres=gpu:h100:4\n"
        "export MASTER_ADDR=$(hostname)\n"
        "srun --mpi=pmix torchrun --nnodes $SLURM_NNODES --node_rank $SLURM_NODEID "
        f"--nproc_per_node $SLURM_GPUS_ON_NODE pretrain_gpt.py {SHAPE}"
    )
    parallel = run(batch).config().parallel
    assert (parallel.nnodes, parallel.nproc, parallel.master_addr) == (2, 4, None)


def test_bare_flags_on_stdin(monkeypatch, capsys):
    flags = b"# mine\n--num-layers 2 \\\n--hidden-size 64\n--num-attention-heads 4"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(flags)))
    assert migrate.main([]) == 0
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["num_layers"], model["hidden_size"], model["num_heads"]) == (2, 64, 4)


def test_exports_go_to_env(run, monkeypatch):
    monkeypatch.setenv("LIBRARIES", "/usr/lib")
    before = "export A=1 NO=010 RANK=0\nLOCAL=2\nexport LIBRARIES=/opt:$LIBRARIES"
    config = run(script("", before).replace("torchrun", "B=true env C=1e3 torchrun")).config()
    assert config.env == {
        "A": "1",
        "NO": "010",
        "LIBRARIES": "/opt:/usr/lib",
        "B": "true",
        "C": "1e3",
    }


@pytest.mark.parametrize(
    "line",
    [
        "export HF_TOKEN=opensesame",
        "export WANDB_API_KEY=opensesame; export COPY=x$WANDB_API_KEY",
        "export https_proxy=http://me:opensesame@proxy.example:80",
        "export COPY=$MY_SECRET",
    ],
)
def test_a_secret_is_not_copied(run, monkeypatch, line):
    monkeypatch.setenv("MY_SECRET", "opensesame")
    result = run(script("--hub-token opensesame", f"{line}\nexport TOKENIZERS_PARALLELISM=0"))
    assert "opensesame" not in result.yaml + result.account
    assert "may be a secret" in result.account
    assert result.config().env == {"TOKENIZERS_PARALLELISM": "0"}


@pytest.mark.parametrize(
    "text",
    ["${oc.env:HOME}", "\\${a}\\", "a\nrun_dir: /x", 'a: b # "c"', "1e5", "null", "\x1b[2J\u2028é"],
)
def test_a_scripts_text_stays_text(run, text):
    result = run(script(f"--unknown '{text}' --seed $(x '{text}')", f"export NCCL_X='{text}'"))
    config = result.config("train.seed=1")
    assert (config.env, config.run_dir) == ({"NCCL_X": text}, None)
    assert all(line.isprintable() for line in result.yaml.split("\n"))


def test_a_comment_cannot_become_a_hydra_directive(run):
    result = run(script("", "source '/" + "x" * 95 + " @package model'"))
    assert result.config().model.num_layers == 8


NAMED = sorted(name for name in table.entries() if "*" not in name)
VALUES = ["", "0", "1", "2", "-1", "0.5", "1e400", "$U", "rope", "sft", "WSD", "a b", ",", "{}"]


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.sampled_from(["--bf16", SHAPE]),
    st.dictionaries(st.sampled_from(NAMED), st.sampled_from(VALUES), min_size=5, max_size=40),
)
def test_any_flags_give_valid_yaml_and_are_each_accounted_for(start, flags):
    text = start + "".join(f" --{name} {value}" for name, value in flags.items())
    draft = translate(text, "stdin")
    assert "defaults" in OmegaConf.create(render_yaml(draft, "stdin"))
    listed = re.findall(r"--([\w-]+)", render_account(draft, every_flag=True))
    assert set(flags) <= set(listed)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(SCRIPTS.glob("*.sh"))), st.integers(0, 2000), st.integers(1, 40))
def test_a_damaged_script_gives_yaml_or_a_user_error(path, start, length):
    text = path.read_text()
    with contextlib.suppress(UserError):
        draft = translate(text[:start] + text[start + length :], path.name)
        assert "defaults" in OmegaConf.create(render_yaml(draft, path.name))


def test_the_table_names_each_flag_once_with_one_fate():
    names = [entry.name for row in table.rows() for entry in table.entries_of(row)]
    assert sorted(names) == sorted(set(names))
    for row in table.rows():
        assert sum(map(bool, (row.key, row.rule, row.unneeded, row.unsupported))) == 1


def test_every_key_in_the_table_exists():
    known = set(re.findall(r'"(\w+)": \{', json.dumps(json_schema())))
    for key in (key for row in table.rows() for key in (row.key or row.rule or "").split()):
        section, *names = key.split(".")
        assert set(names) <= (set(ALLOWED) if section == "megatron" else known), key
