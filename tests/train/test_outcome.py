"""A run that cannot have worked says so, and what it advises helps."""

import errno
import json
import re
import shlex
import time

import pytest

from launcher.cli.compose import compose_config
from launcher.errors import TrainingError, UserError
from launcher.store.manifest import checkpoint_folders
from launcher.train.ranks.roll_call import describe_places
from tests.support.configs import metrics, small_config
from tests.support.ranks import run_training
from tests.weights.huggingface.models import save_model

pytestmark = pytest.mark.engine


def advised(message):
    return re.findall(r"[a-z_.]+=[\w.]*\w", message)[-1]


def read_summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def train_with_nan_from(config, rank, first_step, slow_disk=False):
    from launcher.train import loop
    from launcher.train.state import saving
    from launcher.train.step.passes import Passes

    plain_train, plain_write = Passes.train, saving.write_pieces

    def train(passes, batches, step, *more):
        if step >= first_step:
            next(entry.parameter for entry in passes.state.table).data.fill_(float("nan"))
        return plain_train(passes, batches, step, *more)

    def write(*arguments):
        time.sleep(slow_disk)
        return plain_write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.Passes, "train", train)
        patch.setattr(saving, "write_pieces", write)
        return run_training(config, rank)


@pytest.mark.parametrize(
    "scale", ["train.loss_scale=1e9", "train.initial_loss_scale=1e12", "parallel.nproc=2"]
)
@pytest.mark.slow_after(1)
def test_a_run_of_skipped_steps_fails_and_its_advice_trains(tmp_path, train, scale):
    settings = ["train.precision=fp16", "train.steps=3", "train.eval_batches=0", scale]
    settings += ["train.loss_scale=1e9"] * ("nproc" in scale)
    with pytest.raises(TrainingError, match="every step overflowed") as failure:
        train(small_config(tmp_path, *settings))
    summary = read_summary(tmp_path)
    assert (summary["status"], summary["skipped_steps"]) == ("failed", 3)
    assert summary["error"] == str(failure.value)
    assert "every step overflowed" in (tmp_path / "report.html").read_text()

    mended = train(small_config(tmp_path, *settings, advised(str(failure.value))))
    assert mended["status"] == "finished" and mended["skipped_steps"] < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "cause",
    [
        "megatron.embedding_init_method_std=1e5",
        # The loss is finite here, but not its gradient.
        "model.moe.num_experts=4 megatron.moe_z_loss_coeff=1e6 train.initial_loss_scale=128",
    ],
)
def test_values_beyond_fp16_train_with_the_advised_precision(tmp_path, train, cause):
    settings = ["train.precision=fp16", "train.steps=2", "train.eval_batches=0", *cause.split()]
    with pytest.raises(TrainingError, match="values overflow in fp16") as failure:
        train(small_config(tmp_path / "first", *settings))
    assert (metrics(tmp_path / "first")[0]["loss"] is None) == ("init_method" in cause)
    advice = re.findall(r"[a-z_.]+=\w+", str(failure.value))
    mended = train(small_config(tmp_path / "second", *settings, *advice))
    assert (mended["status"], mended["skipped_steps"]) == ("finished", 0)


def test_a_run_that_keeps_overflowing_ends_early_with_its_count(tmp_path, train):
    settings = "train.precision=fp16", "train.loss_scale=1e9", "train.eval_batches=0"
    with pytest.raises(TrainingError, match="25 steps in a row"):
        train(small_config(tmp_path, *settings, "train.steps=40", "train.global_batch_size=2"))
    assert read_summary(tmp_path)["skipped_steps"] == read_summary(tmp_path)["step"] == 25


@pytest.mark.parametrize(("first_step", "skipped"), [(1, 4), (3, 2)])
def test_a_run_that_ends_without_a_finite_loss_fails(tmp_path, one_rank, first_step, skipped):
    settings = "train.precision=fp16", "train.loss_scale=128", "train.eval_batches=0"
    config = small_config(tmp_path, *settings, "train.steps=4")
    with pytest.raises(TrainingError, match=r"overflow in fp16|the loss is nan"):
        one_rank.call(train_with_nan_from, config, first_step)
    summary = read_summary(tmp_path)
    assert (summary["status"], summary["skipped_steps"]) == ("failed", skipped)


@pytest.mark.slow
def test_many_skipped_steps_are_counted_across_a_resume_and_warned_of(tmp_path, train):
    settings = "train.precision=fp16", "train.initial_loss_scale=4194304", "train.eval_batches=0"
    train(small_config(tmp_path, *settings, "train.stop_after_steps=2"))
    summary = train(small_config(tmp_path, *settings))
    skipped = sum("skipped" in line for line in metrics(tmp_path))
    assert 2 < skipped == summary["skipped_steps"] < 10
    assert [text for text in summary["warnings"] if text.startswith(f"{skipped} of 10 steps")]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow_after(1)
def test_a_nan_keeps_the_checkpoint_that_is_being_written(tmp_path, one_rank, two_ranks, ranks):
    settings = "checkpoint.async_save=true", "checkpoint.every=2", f"parallel.nproc={ranks}"
    pool = one_rank if ranks == 1 else two_ranks
    with pytest.raises(TrainingError, match="step 3: the loss is nan"):
        pool.call(train_with_nan_from, small_config(tmp_path, *settings), 3, True)
    assert [folder.name for folder in checkpoint_folders(tmp_path)] == ["step_2"]
    assert pool.train(small_config(tmp_path, *settings))["status"] == "finished"


def train_until_the_disk_is_full(config, rank):
    from launcher.train.monitor.record import Monitor

    plain_record = Monitor.record

    def record(monitor, line, stands_out):
        if line["step"] == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        plain_record(monitor, line, stands_out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "record", record)
        return run_training(config, rank)


def test_a_disk_that_fills_between_saves_gives_a_short_error(tmp_path, one_rank):
    config = small_config(tmp_path, "checkpoint.every=2", "train.steps=4")
    with pytest.raises(TrainingError, match=f"cannot write in {tmp_path}: No space left"):
        one_rank.call(train_until_the_disk_is_full, config)
    one_rank.train(config)
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2, 3, 4]


def test_the_ranks_that_stand_out_are_named_first():
    places = {0: "", 1: "", 2: "read (rows.py, line 3)", 4: ""}
    assert describe_places(places, 5) == (
        "rank 3 is not answering; rank 2 is in read (rows.py, line 3); "
        "ranks 0, 1, 4 are waiting for others"
    )


@pytest.mark.parametrize(
    ("warmup", "is_too_long"),
    [("steps=2000", True), ("epochs=3", True), ("steps=9", False), ("epochs=1", False)],
)
def test_a_run_that_ends_during_its_warm_up_is_warned(warmup, is_too_long):
    from launcher.train.start.length_warnings import doubts_about_length

    config = compose_config([f"schedule.warmup_{warmup}", "train.steps=10"])
    doubts = doubts_about_length(config, 10, 5)
    assert any("during its warm-up" in doubt for doubt in doubts) == is_too_long


def test_few_pairs_get_no_advice_to_repeat_them(tmp_path):
    from launcher.train.start.length_warnings import doubts_about_length

    save_model(tmp_path, "qwen2")
    data = ["dataset=files", f"dataset.path={tmp_path}/pairs.json"]
    config = compose_config([f"model.path={tmp_path}", "finetune=dpo", *data])
    (warning,) = doubts_about_length(config, 5, 5)
    assert "more pairs" in warning and "train.epochs" not in warning


@pytest.mark.slow
def test_a_default_lora_on_few_rows_warns_and_its_advice_tunes(tmp_path, train, capsys):
    from launcher.cli.plan import main as plan

    save_model(tmp_path / "base", "qwen2")
    rows = [{"instruction": f"Say {number}.", "output": "Ok"} for number in range(30)]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    typed = shlex.split(
        f"model.path={tmp_path}/base finetune=lora dataset=files dataset.path={tmp_path}/chats.json"
        f" train.device=cpu dataset.seq_length=32 dataset.cache_dir={tmp_path}/cache"
    )
    short = train(compose_config([*typed, f"run_dir={tmp_path}/short"]))
    assert all(line["lr"] > 0 for line in metrics(tmp_path / "short"))
    assert short["weights"] == short["tokenizer"] == str(tmp_path / "base")
    (warning,) = (text for text in short["warnings"] if "hardly change" in text)
    page = (tmp_path / "short/report.html").read_text()
    assert warning in page and f"{short['initial_val_loss']:#.5g}" in page

    assert plan(["--json", *typed]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["total_steps"] == short["step"] == 4 and warning in planned["warnings"]

    longer = train(compose_config([*typed, advised(warning), f"run_dir={tmp_path}/longer"]))
    assert longer["val_loss"] < short["val_loss"] / 5 and not longer["warnings"]


@pytest.mark.slow
def test_a_fine_tune_that_got_worse_is_warned_of(tmp_path, train):
    train(small_config(tmp_path / "first"))
    start = f"checkpoint.init_from={tmp_path / 'first'}"
    summary = train(small_config(tmp_path / "second", start, "optimizer.lr=0.5"))
    assert summary["val_loss"] > summary["initial_val_loss"]
    assert [text for text in summary["warnings"] if "did not fall" in text]


@pytest.mark.parametrize("evaluation", ["train.eval_batches=0", "train.eval_batches=1"])
def test_a_run_that_ends_worse_than_guessing_is_warned_of(tmp_path, train, evaluation):
    summary = train(small_config(tmp_path, "train.steps=4", "optimizer.lr=10", evaluation))
    assert [text for text in summary["warnings"] if "guessing" in text]


def test_other_data_that_leaves_no_step_is_refused_and_the_advice_goes_on(tmp_path, train):
    def config(rows, *more):
        chats = [{"instruction": f"Say {number}.", "output": "Ok"} for number in range(rows)]
        (tmp_path / "chats.json").write_text(json.dumps(chats))
        typed = shlex.split(
            f"finetune=sft dataset=files dataset.path={tmp_path}/chats.json dataset.seq_length=32"
            f" train.device=cpu dataset.cache_dir={tmp_path}/cache run_dir={tmp_path}/run"
        )
        return compose_config([*typed, *more])

    train(config(40, "train.stop_after_steps=3"))
    allowed = "checkpoint.allow_changes=[dataset]"
    with pytest.raises(UserError, match=r"has 2 step\(s\), and it is already at step 3") as error:
        train(config(16, allowed))
    assert train(config(16, allowed, advised(str(error.value))))["step"] == 4


def test_a_sound_run_has_no_warnings_and_a_schedule_that_ends_early_has(tmp_path, train):
    summary = train(small_config(tmp_path / "sound", "train.steps=4"))
    assert summary["warnings"] == [] and summary["skipped_steps"] == 0
    assert summary["weights"].startswith("random") and summary["tokenizer"] == "built-in bytes"
    *_, before_last, last = (line["lr"] for line in metrics(tmp_path / "sound"))
    assert last == before_last / 2
    early = train(small_config(tmp_path / "early", "train.steps=4", "schedule.decay_steps=1"))
    assert [text for text in early["warnings"] if "learning rate is 0" in text]
