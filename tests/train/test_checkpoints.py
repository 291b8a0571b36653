import json
import resource
import shutil
import signal

import pytest
import torch

from launcher.errors import TrainingError, UserError
from launcher.files.metrics import MEASURED_KEYS
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.support.ranks import run_training

pytestmark = pytest.mark.engine

EMA = "optimizer.name=fused_ema_adamw optimizer.lr=0.002"
SHARDED = "parallel.nproc=2 parallel.distributed_optimizer=true"
OVERLAPPED = f"{SHARDED} parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true"


def config(folder, settings=""):
    return small_config(folder, *f"{EMA} train.steps=8 {settings}".split())


def steps_kept(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def assert_identical(found, expected):
    def without_timing(folder):
        lines = metrics(folder)
        return [{k: v for k, v in line.items() if k not in MEASURED_KEYS} for line in lines]

    assert without_timing(found) == without_timing(expected)
    torch.testing.assert_close(saved_tensors(found), saved_tensors(expected), rtol=0, atol=0)


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(config(folder, "checkpoint.every=3 checkpoint.keep=null"))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "checkpoint.async_save=true checkpoint.every=1",
        "optimizer.name=lars optimizer.lr=1 parallel.tensor=2",
        f"train.precision=bf16 {OVERLAPPED}",
        f"train.precision=fp16 train.initial_loss_scale=1e6 {SHARDED}",
        "train.precision=fp16 optimizer.name=rmsprop optimizer.lr=1e-4 parallel.pipeline=2",
        "parallel.tensor=2 parallel.sequence=true train.recompute=full",
        "parallel.pipeline=2 parallel.virtual_pipeline=2",
        "parallel.pipeline=2 parallel.layers_per_stage=[3,1]",
        "parallel.context=2",
        f"model.moe.num_experts=4 parallel.expert=2 {SHARDED}",
        "finetune.name=lora finetune.lora.dropout=0.1 dataset.seq_length=128",
    ],
)
@pytest.mark.slow_after(1)
@pytest.mark.both_releases
def test_resume_changes_nothing(train, tmp_path, settings):
    settings += " model.dropout=0.1 train.eval_every=2"
    train(config(tmp_path / "whole", settings))
    stopped = train(config(tmp_path / "parts", f"{settings} train.stop_after_steps=3"))
    assert (stopped["status"], stopped["step"]) == ("stopped", 3)
    assert train(config(tmp_path / "parts", settings))["status"] == "finished"
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    first, *_, last = [
        line["val_loss"] for line in metrics(tmp_path / "whole") if "val_loss" in line
    ]
    assert last < first


@pytest.mark.slow
def test_resume_of_packed_rows_across_an_epoch_with_workers(train, tmp_path):
    rows = [
        {"instruction": f"Count to {n}", "output": " ".join(map(str, range(n)))} for n in range(40)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = (
        f"finetune.name=sft dataset.name=files dataset.path={tmp_path}/rows.json model.dropout=0.1 "
        "dataset.neat_pack=true dataset.seq_length=192 dataset.workers=1 dataset.split=[9,1,0]"
    )
    train(config(tmp_path / "whole", settings))
    assert sum(line["tokens"] for line in metrics(tmp_path / "whole")) > 2 * len(json.dumps(rows))
    train(config(tmp_path / "parts", f"{settings} train.stop_after_steps=3"))
    train(config(tmp_path / "parts", settings))
    assert_identical(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (SHARDED, ""),
        (SHARDED, "parallel.tensor=2"),
        ("parallel.tensor=2", "parallel.pipeline=2 train.micro_batch_size=4"),
        ("parallel.pipeline=2", SHARDED),
    ],
)
@pytest.mark.slow_after(1)
def test_resume_in_another_layout(train, tmp_path, unbroken, saved, resumed):
    train(config(tmp_path, f"{saved} train.stop_after_steps=3"))
    train(config(tmp_path, resumed))
    assert losses(tmp_path) == pytest.approx(losses(unbroken), abs=1e-4)
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(unbroken), rtol=0, atol=1e-4)


def test_evaluating_the_ema_does_not_disturb_training(train, tmp_path, unbroken):
    train(config(tmp_path, "train.eval_every=1"))
    assert all(line["val_loss_ema"] != line["val_loss"] for line in metrics(tmp_path))
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(unbroken), rtol=0, atol=0)


def test_torch_distributed_checkpoint_reads_our_files(train, tmp_path):
    from torch.distributed import checkpoint

    train(config(tmp_path, f"{SHARDED} train.steps=1"))
    ours = saved_tensors(tmp_path)
    theirs = {key: torch.empty_like(tensor) for key, tensor in ours.items()}
    reader = checkpoint.HuggingFaceStorageReader(str(tmp_path / "checkpoints/step_1"))
    checkpoint.load(theirs, storage_reader=reader, no_dist=True)
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    sections = {key.rpartition("/")[0] for key in ours}
    assert sections == {"model", "ema_model", "optimizer/exp_avg", "optimizer/exp_avg_sq"}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": lambda folder: flip_a_byte(next(folder.glob("*.safetensors"))),
    "missing": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "cut": lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"x"),
    "manifest": lambda folder: flip_a_byte(folder / "manifest.json"),
}


def train_and_listen(config, rank):
    import logging.handlers

    heard = logging.handlers.BufferingHandler(1000)
    logging.getLogger("launcher").addHandler(heard)
    run_training(config, rank)
    logging.getLogger("launcher").removeHandler(heard)
    return [record.getMessage() for record in heard.buffer]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow_after(1)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    one_rank, tmp_path, unbroken, damage
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    DAMAGE[damage](run / "checkpoints/step_8")
    (messages,) = one_rank.call(train_and_listen, config(run))
    assert any("step_8" in message and "Using step_6" in message for message in messages)
    assert_identical(run, unbroken)
    assert steps_kept(run) == ["step_6", "step_8", "step_8.damaged"]


def test_a_run_with_no_whole_checkpoint_does_not_start_again(train, tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for folder in (run / "checkpoints").iterdir():
        DAMAGE["cut"](folder)
    with pytest.raises(UserError, match="every checkpoint is damaged"):
        train(config(run))
    assert metrics(run) == metrics(unbroken)


def train_on_a_full_disk(config, rank):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rank.index == rank.world_size - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, before[1]))
    try:
        return run_training(config, rank)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.slow_after(1)
def test_a_full_disk_leaves_the_last_checkpoint(two_ranks, tmp_path, unbroken, in_background):
    settings = (
        f"{SHARDED} checkpoint.keep=1 checkpoint.every=3 checkpoint.async_save={in_background}"
    )
    two_ranks.train(config(tmp_path, f"{settings} train.stop_after_steps=3"))
    with pytest.raises(TrainingError, match="step 6: the checkpoint could not be written"):
        two_ranks.call(train_on_a_full_disk, config(tmp_path, settings))
    assert steps_kept(tmp_path) == ["step_3"]
    two_ranks.train(config(tmp_path, settings))
    assert steps_kept(tmp_path) == ["step_8"]
    assert losses(tmp_path) == pytest.approx(losses(unbroken), abs=1e-4)


def test_diverging_stops_and_keeps_a_good_checkpoint(train, tmp_path):
    settings = (
        "optimizer.name=sgd optimizer.lr=auto schedule.name=stepped schedule.boundaries=[1] "
        "schedule.values=[0.01,1e30] checkpoint.every=1 checkpoint.keep=1"
    )
    with pytest.raises(TrainingError, match=r"step 4: the (loss|gradient's norm) is (nan|inf)"):
        train(config(tmp_path, settings))
    before_the_blow_up = saved_tensors(tmp_path / "checkpoints/step_2")
    assert max(float(tensor.abs().max()) for tensor in before_the_blow_up.values()) < 10


def test_an_overflow_uses_its_batch_and_changes_no_state(train, tmp_path):
    scaled = "train.precision=fp16 train.initial_loss_scale=1e9 train.stop_after_steps=2"
    train(config(tmp_path / "skipped", scaled))
    train(config(tmp_path / "still", "optimizer.lr=0 train.steps=1"))
    lines = metrics(tmp_path / "skipped")
    assert [(line["skipped"], line["loss_scale"]) for line in lines] == [(True, 1e9), (True, 5e8)]
    assert lines[0]["loss"] != lines[1]["loss"]
    skipped, still = saved_tensors(tmp_path / "skipped"), saved_tensors(tmp_path / "still")
    for key, tensor in skipped.items():
        assert torch.equal(tensor, still[key]) if "model/" in key else not tensor.any()


def test_a_static_loss_scale_is_undone(train, tmp_path, unbroken):
    train(config(tmp_path, "train.loss_scale=1024"))
    assert {line["loss_scale"] for line in metrics(tmp_path)} == {1024}
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(unbroken), rtol=0, atol=1e-6)


def test_changed_data_is_refused_unless_allowed(train, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    files = f"dataset.name=files dataset.path={text}"
    train(config(tmp_path / "run", f"{files} train.stop_after_steps=2"))
    text.write_text(text.read_text().replace("fox", "cat"))
    with pytest.raises(UserError, match=r"dataset\.path: the content has changed"):
        train(config(tmp_path / "run", f"{files} checkpoint.allow_changes=[dataset.no_shuffle]"))
    assert (
        train(config(tmp_path / "run", f"{files} checkpoint.allow_changes=[dataset]"))["step"] == 8
    )


def test_resume_without_the_optimizer_state(train, tmp_path, unbroken):
    train(config(tmp_path, "train.stop_after_steps=3"))
    train(config(tmp_path, "checkpoint.load_optimizer=false"))
    assert losses(tmp_path)[:4] == losses(unbroken)[:4]
    assert losses(tmp_path)[4] != losses(unbroken)[4]


def evaluate(config, rank, path, weights):
    from launcher.train.session import evaluate

    return evaluate(config, rank, path, weights)


@pytest.mark.parametrize(("weights", "key"), [("raw", "val_loss"), ("ema", "val_loss_ema")])
@pytest.mark.slow_after(1)
def test_eval_and_init_from_see_the_saved_weights(two_ranks, tmp_path, unbroken, weights, key):
    expected = metrics(unbroken)[-1][key]
    result, _ = two_ranks.call(evaluate, config(unbroken, "parallel.tensor=2"), unbroken, weights)
    assert result["val_loss"] == pytest.approx(expected, abs=1e-5)
    assert result["perplexity"] == pytest.approx(torch.tensor(expected).exp().item(), rel=1e-4)
    start = f"checkpoint.init_from={unbroken} checkpoint.init_weights={weights}"
    summary = two_ranks.train(
        config(tmp_path, f"{start} {SHARDED} optimizer.name=sgd train.steps=2")
    )
    assert summary["initial_val_loss"] == pytest.approx(expected, abs=1e-5)
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2]
    with pytest.raises(UserError, match="has no EMA weights"):
        two_ranks.call(evaluate, config(tmp_path, SHARDED), tmp_path, "ema")


def test_init_from_a_lora_run_merges_its_adapters(train, tmp_path):
    data = "dataset.seq_length=128 model.num_layers=2"
    adapted = train(config(tmp_path / "lora", f"finetune.name=lora {data}"))
    start = f"finetune.name=sft dataset.seq_length=128 checkpoint.init_from={tmp_path}/lora"
    summary = train(config(tmp_path / "full", f"{start} train.steps=1"))
    assert summary["initial_val_loss"] == pytest.approx(adapted["val_loss"], abs=1e-5)


def test_adapters_stay_with_the_step_that_they_started_from(train, tmp_path):
    train(config(tmp_path / "base", "train.stop_after_steps=1"))
    lora = f"finetune.name=lora dataset.seq_length=128 checkpoint.init_from={tmp_path}/base"
    train(config(tmp_path / "lora", f"{lora} train.stop_after_steps=1"))
    train(config(tmp_path / "base", "train.stop_after_steps=2"))
    assert train(config(tmp_path / "lora", f"{lora} train.stop_after_steps=2"))["step"] == 2
    shutil.rmtree(tmp_path / "base/checkpoints/step_1")
    assert train(config(tmp_path / "lora", f"{lora} train.stop_after_steps=3"))["step"] == 3
    shutil.rmtree(tmp_path / "lora/checkpoints/base")
    with pytest.raises(UserError, match="step_1: no such folder"):
        train(config(tmp_path / "lora", lora))


def test_a_time_limit_saves_and_stops(train, tmp_path):
    summary = train(config(tmp_path, "train.time_limit_minutes=1e-9 parallel.pipeline=2"))
    assert (summary["status"], summary["step"], summary["signal"]) == ("stopped", 1, None)
    assert steps_kept(tmp_path) == ["step_1"]
