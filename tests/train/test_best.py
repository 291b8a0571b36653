"""checkpoint.keep_best and train.early_stop."""

import json
import shutil

import pytest
import torch
import transformers

from launcher.checkpoint.run_folder import write_config
from launcher.cli import export
from launcher.errors import UserError
from launcher.launch.changes import refuse_changes
from launcher.report import write_report
from launcher.store.manifest import checkpoint_folders, find_checkpoint
from tests.launch.commands import launch, summary
from tests.report.test_page import Page
from tests.support.configs import losses, metrics, saved_tensors, small_config

pytestmark = pytest.mark.engine

VALIDATION = "the cat sat on a mat and the dog ate a bone."


@pytest.fixture
def overfitting(tmp_path):
    """The keys of a run that first learns which letters there are, and then one line by heart."""
    (tmp_path / "train.txt").write_text("a bad man met the cat and does not go to sea.\n" * 20)
    (tmp_path / "val.txt").write_text(f"{VALIDATION}\n")
    return [
        *("dataset.name=files", f"dataset.path={tmp_path / 'train.txt'}", "dataset.seq_length=64"),
        *(f"dataset.val_path={tmp_path / 'val.txt'}", "model.num_layers=1", "train.steps=40"),
        *("train.eval_every=4", "optimizer.lr=0.02", "schedule.name=const"),
    ]


def lowest(run_dir, key="val_loss"):
    return min((line[key], line["step"]) for line in metrics(run_dir) if key in line)


def kept(run_dir):
    return [folder.name for folder in checkpoint_folders(run_dir)]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("how", [[], ["parallel.nproc=2", "checkpoint.async_save=true"]])
def test_the_export_of_the_best_has_the_lowest_loss_also_after_a_resume(
    tmp_path, train, overfitting, how
):
    run, keys = tmp_path / "run", [*overfitting, "checkpoint.keep_best=true", "checkpoint.keep=1"]
    train(small_config(run, *keys, *how, "train.stop_after_steps=30"))
    ended = train(small_config(run, *keys, *how))
    value, step = lowest(run)
    assert 4 < step < 30 and value < ended["val_loss"] - 0.3
    assert (ended["best_step"], ended["best_value"]) == (step, value)
    assert ended["best_val_loss"] == value
    assert ended["best_val_token_accuracy"] == metrics(run)[step - 1]["val_token_accuracy"]
    assert kept(run) == ["step_40", f"step_{step}"]

    with pytest.raises(UserError, match="only 1 checkpoint"):
        export.main([str(run), str(tmp_path / "model"), "--average", "2"])
    export.main([str(run / "checkpoints/best"), str(tmp_path / "model")])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = torch.tensor([[*tokenizer(VALIDATION).input_ids, tokenizer.eos_token_id]])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model(ids, labels=ids).loss.item() == pytest.approx(value, abs=1e-4)
    page = Page(run / "report.html")
    assert page.charts["Loss"][f"best, step {step}"]["steps"] == [step]


def test_a_run_ends_when_it_has_stopped_gaining_wherever_it_was_resumed(
    tmp_path, train, overfitting
):
    keys = [*overfitting, "train.early_stop=2"]
    ended = train(small_config(tmp_path / "whole", *keys))
    _, step = lowest(tmp_path / "whole")
    assert (ended["status"], ended["stopped_early"], ended["step"]) == ("finished", True, step + 8)
    for stop in (
        f"train.stop_after_steps={step + 5}",
        "train.stop_after_share=0.15",
        "train.seed=1234",
    ):
        again = train(small_config(tmp_path / "broken", *keys, stop))
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    # As when it is killed before its summary is written.
    assert train(small_config(tmp_path / "broken", *keys))["step"] == again["step"] == step + 8


def test_any_validation_figure_can_decide(tmp_path, train, overfitting):
    keys = [*overfitting, "optimizer.name=fused_ema_adamw", "checkpoint.keep_best=true"]
    ended = train(small_config(tmp_path / "run", *keys, "checkpoint.best_metric=val_loss_ema"))
    assert (ended["best_value"], ended["best_step"]) == lowest(tmp_path / "run", "val_loss_ema")
    longer = ("train.steps=48", "checkpoint.best_mode=max")
    best = saved_tensors(tmp_path / "run/checkpoints/best")
    assert train(small_config(tmp_path / "run", *keys, *longer))["best_step"] in (44, 48)
    former = saved_tensors(tmp_path / f"run/checkpoints/former_best_step_{ended['best_step']}")
    torch.testing.assert_close(former, best, rtol=0, atol=0)
    with pytest.raises(UserError, match=r"gives no val_loss_emma\. Did you mean val_loss_ema"):
        train(small_config(tmp_path / "typo", *keys, "checkpoint.best_metric=val_loss_emma"))


def test_a_resume_cannot_go_by_a_figure_that_it_no_longer_measures(tmp_path, train, overfitting):
    keys = [*overfitting, "train.early_stop=9", "checkpoint.best_metric=val_loss_ema"]
    ema = ["optimizer.name=fused_ema_adamw", "train.stop_after_steps=4"]
    train(small_config(tmp_path / "run", *keys, *ema))
    anew = ["checkpoint.allow_changes=[optimizer]", "checkpoint.load_optimizer=false"]
    with pytest.raises(UserError, match="gives no val_loss_ema"):
        train(small_config(tmp_path / "run", *keys, *anew))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["checkpoint.best_metric=val_spread"], "best_mode: say whether"),
        (["checkpoint.best_metric=loss"], "name a validation metric"),
        (["train.early_stop=1", "train.eval_batches=0"], "turns off the evaluations"),
    ],
)
def test_what_could_not_take_effect_is_refused(keys, said):
    with pytest.raises(UserError, match=said):
        small_config(None, *keys)


def test_a_fine_tune_keeps_it_by_default_and_its_report_starts_at_step_zero(tmp_path, train):
    train(small_config(tmp_path / "base", "train.steps=1"))
    with pytest.raises(UserError, match="has kept no best checkpoint"):
        find_checkpoint(tmp_path / "base/checkpoints/best")
    tuning = ("finetune.name=lora", "dataset.seq_length=128", "train.steps=2")
    config = small_config(tmp_path / "run", *tuning, f"checkpoint.init_from={tmp_path}/base")
    ended = train(config)
    assert (tmp_path / "run/checkpoints/best").readlink().name == "step_2"
    # The launch writes the config, and these ranks are given theirs.
    write_config(tmp_path / "run", config)
    page = Page(write_report(tmp_path / "run"))
    assert page.charts["Loss"]["validation"]["steps"] == [0, 2]
    assert f"model {tmp_path}/base · finetune lora · dataset demo" in page.source
    trained = [each for key, each in saved_tensors(tmp_path / "run").items() if "model/" in key]
    assert ended["trained_parameters"] == sum(map(torch.numel, trained))
    assert "Trained parameters" in page.texts


def test_a_run_that_started_from_a_best_resumes_after_that_has_moved(tmp_path, train, overfitting):
    keys, best = [*overfitting, "checkpoint.keep_best=true"], tmp_path / "base/checkpoints/best"
    train(small_config(tmp_path / "base", *keys, "train.eval_every=1", "train.stop_after_steps=1"))
    start = [*overfitting, f"checkpoint.init_from={best}"]
    train(small_config(run := tmp_path / "run", *start, "train.stop_after_steps=1"))
    train(small_config(tmp_path / "base", *keys, "train.eval_every=1", "train.stop_after_steps=3"))
    assert best.readlink().name != "step_1"
    manifest = find_checkpoint(run)[1]
    refuse_changes(manifest, small_config(run, *start), run)
    other = small_config(run, *overfitting, f"checkpoint.init_from={best.resolve()}")
    with pytest.raises(UserError, match=r"checkpoint\.init_from: "):
        refuse_changes(manifest, other, run)


@pytest.mark.slow
def test_it_stands_wherever_a_checkpoint_can_and_comes_back_from_a_mirror(tmp_path, overfitting):
    keys = [key.replace(".name=", "=") for key in overfitting]
    keys += ["run_dir=run", "train.early_stop=2", f"checkpoint.mirror=file://{tmp_path}/mirror"]
    ended = launch(tmp_path, *keys)
    value, step = lowest(tmp_path / "run")
    assert f"The best was val_loss {value:.4f}, at step {step}, where the last" in ended.stderr
    shutil.rmtree(tmp_path / "run")
    assert "To train further, raise train.early_stop" in launch(tmp_path, *keys).stderr

    best = "run/checkpoints/best"
    assert json.loads(launch(tmp_path, "eval", best, "--json").stdout)["val_loss"] == value
    start = (*keys[:4], keys[3], f"checkpoint.init_from={best}", "train.steps=2", "run_dir=next")
    launch(tmp_path, *dict.fromkeys(start), "train.stop_after_steps=1")
    launch(tmp_path, *dict.fromkeys(start))
    assert summary(tmp_path / "next")["initial_val_loss"] == value
    launch(tmp_path, "resume", best, "run_dir=branch", "checkpoint.branch_steps=4")
    assert losses(tmp_path / "branch") == losses(tmp_path / "run")[: step + 4]

    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    launch(tmp_path, "resume", "copy", "train.early_stop=null", "checkpoint.mirror=null")
    assert summary(tmp_path / "copy")["step"] == 40
    assert (tmp_path / "copy/checkpoints/best").readlink().name == f"step_{step}"
