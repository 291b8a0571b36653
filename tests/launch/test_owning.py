"""A run owns what it needs, and nothing starts over or takes older weights unasked."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from launcher.__main__ import main
from launcher.cli.compose import compose_config
from launcher.cli.resume import branch_config
from launcher.errors import TrainingError, UserError
from launcher.launch.resuming import open_run
from launcher.store.manifest import checkpoint_folders
from tests.compatibility.release import recorded, same_losses, unpack
from tests.launch.commands import contents, metrics
from tests.launch.runs import SHAPE

STOPPED = ("train.steps=4", "train.stop_after_steps=2", "train.eval_every=2")


def exported(run, *flags):
    assert main(["export", str(run), "exported", "--overwrite", *flags]) == 0
    return {name: each.tolist() for name, each in load_file("exported/model.safetensors").items()}


def losses(run):
    return metrics(Path(run))


@pytest.fixture
def base(runs):
    """A run that has saved step 2, and prunes that when it goes on."""
    runs.start(*SHAPE, "train.steps=6", "checkpoint.every=2", STOPPED[1], "run_dir=base")


@pytest.fixture
def model(runs, base):
    """A Hugging Face folder."""
    assert main(["export", "base", "model"]) == 0


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "tuning",
    [
        ["finetune=lora", "checkpoint.init_from=base"],
        ["finetune=sft", "checkpoint.init_from=base/checkpoints/step_2"],
        ["finetune=dpo", "checkpoint.init_from=base"],
        ["finetune=dpo_lora", *SHAPE, "finetune.preference.reference=base"],
    ],
    ids=["lora", "sft", "dpo", "reference"],
)
def test_the_command_that_began_a_run_ends_it_after_the_run_beneath_is_gone(runs, base, tuning):
    line = [*tuning, "dataset.seq_length=160", "train.steps=4"]
    runs.start(*line, "run_dir=unbroken")
    runs.start(*line, STOPPED[1], "dataset.cache_dir=cache", "run_dir=run")
    shutil.rmtree("base")
    shutil.rmtree("cache")
    Path("run").rename("moved")
    runs.start(*line, "dataset.cache_dir=cache", "run_dir=moved")
    assert losses("moved") == losses("unbroken")
    assert exported("moved") == exported("unbroken")


@pytest.mark.slow
def test_a_chain_of_adapters_and_its_branch_outlive_pruning_and_their_parents(runs, base):
    lora = ("finetune=lora", "dataset.seq_length=160", *STOPPED)
    runs.start(*lora, "checkpoint.init_from=base", "run_dir=first")
    runs.resume("base")
    assert [each.name for each in checkpoint_folders(Path("base"))] == ["step_6", "step_4"]
    second = runs.start(*lora, "checkpoint.init_from=first", "run_dir=second")
    assert runs.evaluate("second")["val_loss"] == pytest.approx(second["val_loss"], abs=1e-6)
    step = Path("second/checkpoints/step_2").absolute()
    runs.go(branch_config(step, ["run_dir=branch", "train.stop_after_steps=3"]))
    runs.resume("second")
    expected = losses("second"), exported("second")
    for parent in ("base", "first", "second"):
        shutil.rmtree(parent)
    runs.resume("branch")
    assert (losses("branch"), exported("branch")) == expected


def test_a_base_on_another_disk_is_copied(runs, base, monkeypatch):
    from launcher.checkpoint.holding import hold

    def link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    hold(Path("base/checkpoints/step_2"), Path("held"))
    assert contents(Path("held/step_2")) == contents(Path("base/checkpoints/step_2"))


@pytest.mark.slow
def test_a_stored_adapter_takes_its_base_runs_new_place_and_then_holds_on_to_it(runs, tmp_path):
    stored = unpack(tmp_path / "stored")
    run = stored / "lora_on_run"
    before = exported(run)
    (stored / "sft").rename("elsewhere")
    assert exported(run, "--base", "elsewhere") == before
    runs.resume(run, "checkpoint.init_from=elsewhere", "train.stop_after_steps=3")
    shutil.rmtree("elsewhere")
    runs.resume(run)
    assert losses(run) == same_losses(recorded("stopped_runs")["lora_on_run"]["losses"])


@pytest.mark.slow
def test_a_full_fine_tune_needs_its_base_no_more(runs, model):
    Path("chat.jinja").write_text(Path("model/chat_template.jinja").read_text() + "{# mine #}")
    line = ["model=hf", "model.path=model", "finetune=sft", "tokenizer.chat_template=chat.jinja"]
    runs.start(*line, "train.steps=4", "run_dir=unbroken")
    stopped = runs.start(*line, *STOPPED, "run_dir=run")
    shutil.rmtree("model")
    os.remove("chat.jinja")
    assert runs.evaluate("run")["val_loss"] == pytest.approx(stopped["val_loss"], abs=1e-6)
    runs.resume("run", "train.stop_after_steps=3")
    with pytest.raises(UserError, match=r"tokenizer\.path"):
        runs.resume("run", "tokenizer.path=./typo", "checkpoint.allow_changes=[tokenizer]")
    runs.start(*line, "train.steps=4", "run_dir=run")
    assert losses("run") == losses("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_an_adapter_takes_its_models_new_place_with_one_override_and_no_other(runs, model, depth):
    line = ["finetune=lora", "model=hf", "model.path=model"]
    if depth == 2:
        runs.start(*line, "train.steps=1", "run_dir=first")
        line = ["finetune=lora", "checkpoint.init_from=first"]
    runs.start(*line, "train.steps=4", "run_dir=unbroken")
    runs.start(*line, *STOPPED, "run_dir=run")
    expected = exported("unbroken")
    Path("model").rename("moved")
    runs.resume("base")
    assert main(["export", "base", "other"]) == 0
    with pytest.raises(UserError, match="no longer what the adapters were trained on"):
        runs.resume("run", "model.path=other")
    runs.resume("run", "model.path=moved")
    assert losses("run") == losses("unbroken")
    assert exported("run") == expected
    with pytest.raises(UserError, match="is a finished run"):
        runs.resume("run", "model.path=other")


def _remove(run):
    shutil.rmtree(run / "checkpoints")


def _unmount(run):
    _remove(run)
    (run / "checkpoints").symlink_to("/not/mounted")


def _remove_after_a_kill(run):
    _remove(run)
    (run / "summary.json").unlink()


def _remove_after_a_kill_without_the_record(run):
    _remove_after_a_kill(run)
    (run / "saved.json").unlink()


@pytest.mark.parametrize(
    "lose", [_remove, _unmount, _remove_after_a_kill, _remove_after_a_kill_without_the_record]
)
@pytest.mark.slow_after(1)
def test_a_run_that_has_lost_its_checkpoints_is_refused(runs, lose):
    runs.start(*SHAPE, *STOPPED, "checkpoint.every=1", "run_dir=run")
    lose(run := Path("run"))
    before = contents(run)
    with pytest.raises(UserError, match=r"checkpoints (no longer holds|is a link)"):
        runs.resume(run)
    assert contents(run) == before


def test_so_is_a_branch_but_a_run_that_never_saved_starts_again(runs, base):
    branch = branch_config(Path("base/checkpoints/step_2").absolute(), ["run_dir=branch"])
    runs.go(branch)
    _remove_after_a_kill(Path("branch"))
    with pytest.raises(UserError, match="was saved at step 6"):
        runs.go(branch)
    Path("base/saved.json").write_text('{"format_version": 1, "step": 0}')
    _remove_after_a_kill(Path("base"))
    assert runs.resume("base")["step"] == 2


@pytest.mark.parametrize("harm", ["gone", "cut", "no manifest"])
@pytest.mark.slow_after(1)
def test_a_run_stands_for_its_last_weights_and_older_ones_must_be_named(runs, harm, capsys):
    runs.start(*SHAPE, "train.steps=2", "checkpoint.every=1", "run_dir=run")
    last = Path("run/checkpoints/step_2")
    if harm == "gone":
        shutil.rmtree(last)
    else:
        os.truncate(next(last.glob("*.safetensors" if harm == "cut" else "*.json")), 10)
    advice = r"name them: \S*run/checkpoints/step_1"
    with pytest.raises(UserError, match=advice):
        runs.start("checkpoint.init_from=run", "train.steps=1", "run_dir=next")
    with pytest.raises(UserError, match=advice):
        runs.evaluate("run")
    assert main(["export", "run", "out"]) == 2
    assert "run/checkpoints/step_1" in capsys.readouterr().err
    assert runs.evaluate("run/checkpoints/step_1")["step"] == 1
    assert runs.resume("run")["step"] == 2


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_new_run_on_a_full_disk_is_a_short_error_and_leaves_no_folder(
    runs, base, is_branch, monkeypatch
):
    def write(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    step = Path("base/checkpoints/step_2").absolute()
    config = branch_config(step, ["run_dir=new"]) if is_branch else compose_config(["run_dir=new"])
    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.raises(TrainingError, match=r"No space left.*Make room"), open_run(config):
        pass
    assert not Path("new").exists()
    assert main(["-m", "run_dir=sweep", "train.seed=1,2"]) == 1


def test_a_finished_run_that_was_stored_without_its_hold_gets_it_from_resume(runs, base):
    runs.start("finetune=lora", "checkpoint.init_from=base", "train.steps=1", "run_dir=run")
    shutil.rmtree("run/checkpoints/base")
    before = exported("run")
    runs.resume("run")
    runs.resume("base")
    assert exported("run") == before
