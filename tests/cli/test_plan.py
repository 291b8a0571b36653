import json
import subprocess
import sys

import pytest

from launcher.cli.plan import main, parse_size
from launcher.errors import UserError
from launcher.schema import Config

CLUSTER = [
    *("model=llama3_70b", "train.device=cuda", "parallel.nnodes=64", "parallel.nproc=8"),
    *("dataset.seq_length=8192", "train.global_batch_size=1024", "optimizer=fused_ema_adamw"),
]


@pytest.fixture
def plan(capsys):
    def as_json(*arguments):
        assert main(["--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return as_json


def test_a_cluster_is_planned_without_torch_and_nothing_is_written(tmp_path, pytestconfig):
    script = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); from launcher.__main__ import main;"
        "status = main(); sys.exit(status or {'torch', 'megatron.core'} & set(sys.modules) or 0)"
    )
    arguments = [pytestconfig.rootpath, "plan", *CLUSTER, "--device-memory", "80GB"]
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "70,553,706,496 parameters" in result.stdout
    assert "512 ranks on 64 nodes" in result.stdout
    assert "does not fit" in result.stdout and "For the first, add" in result.stdout
    assert not list(tmp_path.iterdir())


def test_json_holds_the_finished_config_and_whole_numbers(plan):
    result = plan("optimizer=sgd", "optimizer.lr_scale=2", "train.device=cpu")
    config = Config(**result["config"])
    assert config.model_dump(mode="json") == result["config"]
    assert result["peak_lr"] == 2 * config.optimizer.lr
    assert type(result["parameters"]) is type(result["memory_bytes_per_rank"]) is int
    assert result["memory_bytes_per_rank"] == sum(result["memory_parts"].values())
    assert result["patches"] and all(patch["reason"] for patch in result["patches"])


def test_the_device_decides_precision_and_patches(plan):
    cpu, npu = plan("train.device=cpu"), plan("train.device=npu")
    assert (cpu["precision"], npu["precision"]) == ("fp32", "bf16")
    assert cpu["patches"] != npu["patches"]


def test_the_text_says_when_the_device_is_assumed_and_gives_each_patch_a_reason(plan, capsys):
    patches = plan()["patches"]
    main(["--patches"])
    text = " ".join(capsys.readouterr().out.split())
    assert "assumed from this machine" in text
    assert all(f"{patch['name']}: {patch['reason']}" in text for patch in patches)
    main(["train.device=cuda"])
    assert "assumed from" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "overrides",
    [
        ["schedule.scale_by_batch=true"],
        ["schedule=stepped", "schedule.factors=[0.5,0.1]"],
        ["schedule=stepped", "schedule.factors=[0.5,0.1]", "schedule.scale_by_batch=true"],
        [
            "schedule=stepped",
            "optimizer.lr=auto",
            "schedule.values=[0.3,0.1]",
            "schedule.scale_by_batch=true",
        ],
    ],
)
def test_the_peak_rate_is_the_highest_of_the_real_schedule(plan, overrides):
    from launcher.optim import build_schedule

    result = plan("optimizer.lr=0.01", "train.global_batch_size=16", *overrides)
    rate = build_schedule(
        result["config"]["schedule"], lr=0.01, total_steps=100, global_batch_size=16
    )
    assert result["peak_lr"] == pytest.approx(max(map(rate, range(100))))


def test_paths_of_another_machine_are_warned_of_and_those_here_are_not(plan, tmp_path):
    (tmp_path / "a[1].txt").touch()
    (tmp_path / "b.idx").touch()
    paths = f"['{tmp_path}/a[1].txt','{tmp_path}/*.txt','/cluster/*.jsonl']"
    result = plan("dataset=files", f"dataset.path={paths}")
    assert result["warnings"] == ["dataset.path: /cluster/*.jsonl is not on this machine."]
    assert plan("dataset=indexed", f"dataset.path={tmp_path}/b")["warnings"] == []


def test_an_absent_tokenizer_gives_a_plan_that_says_what_it_assumed(plan):
    result = plan("tokenizer.path=/cluster/tokenizer", "--device-memory=1GB")
    assert result["config"]["model"]["vocab_size"] is None
    assert result["parameters"] == plan("model.vocab_size=32000")["parameters"]
    assert sum("/cluster/tokenizer" in warning for warning in result["warnings"]) == 1
    assert any("assume a vocabulary of 32000" in warning for warning in result["warnings"])


def test_adapters_and_idle_experts_are_counted_apart(plan):
    base, lora = plan(), plan("finetune=lora")
    assert lora["parameters"] == base["parameters"] > lora["trainable_parameters"] > 0
    experts = plan("model=qwen3_30b_a3b")
    assert round(experts["parameters"] / 1e9, 1) == 30.5
    assert 3.3e9 < experts["active_parameters"] < 3.4e9


@pytest.mark.parametrize(
    "overrides",
    [
        CLUSTER,
        [*CLUSTER, "model.num_layers=79", "finetune=sft", "dataset.neat_pack=true"],
        ["model=qwen3_30b_a3b", "train.device=cuda", "parallel.nproc=8", "parallel.nnodes=4"],
    ],
)
@pytest.mark.slow_after(1)
def test_a_listed_layout_is_valid_and_fits_when_its_overrides_are_added(plan, overrides):
    result = plan(*overrides, "--device-memory", "80GB")
    layouts = result["layouts"]
    assert len(layouts) > 3
    for layout in layouts[:: len(layouts) // 3]:
        again = plan(*overrides, *layout["overrides"])
        assert again["memory_bytes_per_rank"] == layout["memory_bytes_per_rank"] <= 72 * 2**30
        assert again["world_size"] == result["world_size"]
        assert again["tokens_per_step"] == result["tokens_per_step"]


def test_when_nothing_fits_it_says_what_to_try(capsys):
    assert main(["model=llama3_70b", "--device-memory", "24"]) == 0
    assert "No layout of 1 rank" in capsys.readouterr().out


def test_a_search_from_a_layout_that_cannot_be_says_how_to_start(plan):
    search = ["experiment=moe_64gpu", "model=deepseek_v2_lite", "--device-memory=40GB"]
    search += ["parallel.nnodes=3", "parallel.nproc=4", "train.global_batch_size=768"]
    with pytest.raises(UserError, match="does not divide") as refusal:
        main(search)
    advice = str(refusal.value).rpartition("Add ")[2].split()
    result = plan(*search, *advice)
    assert result["world_size"] == 12 and result["layouts"]


@pytest.mark.parametrize("mistake", ["parallel.nproc=0", "train.setps=3"])
def test_no_other_layout_is_advised_where_it_would_not_help(mistake):
    with pytest.raises(UserError) as refusal:
        main([mistake, "--device-memory=40GB"])
    assert "--device-memory" not in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("hydra.launcher.partition", "Each choice of hydra/launcher has its own keys."),
        ("hydra.verbos", "Did you mean hydra.verbose?"),
    ],
)
def test_an_unknown_key_of_hydra_is_refused_like_any_other(key, advice):
    with pytest.raises(UserError) as refusal:
        main([f"{key}=gpu"])
    assert str(refusal.value) == f"{key}: unknown key. {advice}"


def test_sizes_are_read_as_devices_are_sold():
    assert {parse_size(text) for text in ("80", "80G", "80gb", "80 GiB", "81920MB")} == {80 * 2**30}


@pytest.mark.parametrize("size", ["0", "lots", "nan", "80kg"])
def test_a_bad_size_is_refused(size, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--device-memory", size])
    assert "such as 80GB" in capsys.readouterr().err


def test_a_bad_config_is_refused():
    with pytest.raises(UserError, match=r"train\.steps"):
        main(["train.setps=3"])
