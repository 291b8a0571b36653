"""What a run folder accepts, on checkpoints that hold a manifest and no tensors."""

import json
from pathlib import Path

import pytest

from launcher.checkpoint.run_folder import load_config, locked, make_folder
from launcher.cli.compose import compose_config
from launcher.cli.eval import evaluation_config
from launcher.cli.resume import resumed_config
from launcher.errors import UserError
from launcher.files.atomic import checksum
from launcher.launch.changes import learning_changes
from launcher.launch.keys import with_absolute_paths
from launcher.launch.rate_change import describe_rate_change
from launcher.launch.resuming import begin_training, open_run
from launcher.options.optimizer import optimizer_names
from launcher.store.manifest import Manifest, write_manifest
from tests.launch.commands import contents

BASE = ("dataset=files", "dataset.path=a.txt", "run_dir=run")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def composed(*overrides):
    return with_absolute_paths(compose_config([*BASE, *overrides]))


def save(config, step, finished=False):
    with open_run(config) as run:
        begin_training(run.config)
    folder = Path(config.run_dir, f"checkpoints/step_{step}")
    folder.mkdir(parents=True)
    (folder / "weights").write_text("weights")
    files = {"weights": {"bytes": 7, "xxh3_128": checksum(folder / "weights")}}
    values = config.model_dump(mode="json")
    write_manifest(folder, Manifest(step, config.train.steps or step, values, {}, {}, files))
    if finished:
        record = {"format_version": 1, "status": "finished", "step": step}
        Path(config.run_dir, "summary.json").write_text(json.dumps(record))
    return Path(config.run_dir)


def is_finished(config):
    with open_run(config) as run:
        return run.finished is not None


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("optimizer=sgd", "optimizer.name: adamw -> sgd"),
        ("optimizer.lr=0.5", "optimizer.lr"),
        ("schedule=const", "schedule.name"),
        ("model.num_layers=2", "model.num_layers: 4 -> 2"),
        ("dataset.path=b.txt", "dataset.path"),
        ("train.seed=1", "train.seed"),
        ("train.global_batch_size=32", "train.global_batch_size"),
        ("train.precision=bf16", "train.precision"),
    ],
)
@pytest.mark.slow_after(2)
def test_a_change_to_what_is_learned_is_refused_until_it_is_allowed(change, key):
    run_dir = save(composed(), 5)
    before = contents(run_dir)
    with pytest.raises(UserError, match=key) as caught:
        is_finished(composed(change))
    assert contents(run_dir) == before
    advised = str(caught.value).split("'")[-2]
    assert not is_finished(composed(change, advised))
    assert not is_finished(composed(change, f"checkpoint.allow_changes=[{key.split('.')[0]}]"))


def test_allowing_one_key_does_not_allow_its_neighbour():
    save(composed(), 5)
    with pytest.raises(UserError, match=r"optimizer\.lr_scale"):
        is_finished(composed("optimizer.lr_scale=2", "checkpoint.allow_changes=[optimizer.lr]"))


def test_layout_logging_checkpoints_and_length_may_change():
    save(composed(), 5)
    free = ("parallel.pipeline=2", "logging.every=5", "checkpoint.keep=1", "train.epochs=3")
    assert not is_finished(composed(*free, "train.recompute=full", "env.A=1"))
    with pytest.raises(UserError, match="already at step 5"):
        is_finished(composed("train.steps=4"))


def test_a_run_is_finished_unless_it_is_made_longer_or_its_last_checkpoint_is_damaged():
    save(composed("train.epochs=2"), 5)
    run_dir = save(composed("train.epochs=2"), 10, finished=True)
    lengths = ("train.epochs=2", "train.steps=10", "train.epochs=3", "train.steps=11")
    assert [is_finished(composed(length)) for length in lengths] == [True, True, False, False]
    (run_dir / "checkpoints/step_10/weights").write_text("damaged")
    assert not is_finished(composed("train.epochs=2"))


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_overwritten():
    run_dir = save(composed(), 1000, finished=True)
    (run_dir / "checkpoints").rename("elsewhere")
    assert is_finished(composed())
    with pytest.raises(UserError, match="no checkpoint"):
        is_finished(composed("train.steps=2000"))


def test_resume_refills_what_the_new_layout_needs_and_nothing_else():
    run_dir = save(composed("train.epochs=1", "train.stop_after_steps=5"), 5)
    assert load_config(run_dir).train.micro_batch_size == 16
    config = resumed_config(run_dir, ["parallel.nproc=4", "train.steps=50"])
    assert (config.train.micro_batch_size, config.train.global_batch_size) == (4, 16)
    assert (config.train.steps, config.train.epochs, config.train.stop_after_steps) == (
        50,
        None,
        None,
    )
    config = resumed_config(run_dir, ["parallel.tensor=2"])
    assert (config.parallel.nproc, config.train.micro_batch_size) == (2, 16)
    with pytest.raises(UserError, match=r"parallel\.nproc"):
        resumed_config(run_dir, ["parallel.tensor=2", "parallel.nproc=1"])


def test_resume_keeps_a_permission_only_until_a_checkpoint_has_used_it():
    run_dir = save(composed(), 5)
    once = (
        "optimizer.lr=0.5",
        "checkpoint.allow_changes=[optimizer]",
        "checkpoint.load_optimizer=false",
    )
    begin_training(composed(*once))
    pending = resumed_config(run_dir, []).checkpoint
    assert (pending.allow_changes, pending.load_optimizer) == (("optimizer",), False)
    save(composed(*once), 6)
    spent = resumed_config(run_dir, []).checkpoint
    assert (spent.allow_changes, spent.load_optimizer) == ((), True)


def test_saved_text_is_not_read_as_an_interpolation():
    config = composed().model_copy(update={"env": {"PRICE": r"${oc.env:HOME} \${x} ${"}})
    assert resumed_config(save(config, 5), ["train.steps=2000"]).env == config.env


def test_a_longer_run_is_told_its_new_rate():
    rates = (
        "optimizer.lr=1",
        "schedule=polynomial",
        "schedule.warmup_mode=none",
        "schedule.final_lr=0",
    )
    save(composed(*rates, "train.steps=11"), 11)
    message = describe_rate_change(composed(*rates, "train.steps=21"), 11, 21, 100.0)
    assert "from 0 at step 11 to 0.45 at step 12, and ends at 0." in message


def test_eval_takes_one_rank_on_cpu_and_refuses_what_it_would_ignore():
    run_dir = save(composed("parallel.nproc=4", "parallel.tensor=2", "train.device=cpu"), 5)
    config = evaluation_config(run_dir, [], "raw")
    assert (config.parallel.world_size, config.dataset.split) == (1, (98, 2, 0))
    config = evaluation_config(run_dir, ["parallel.pipeline=2", "dataset.val_path=b"], "raw")
    assert (config.parallel.world_size, config.dataset.val_path) == (2, "b")
    with pytest.raises(UserError, match="eval does not train"):
        evaluation_config(run_dir, ["optimizer.lr=1"], "raw")
    with pytest.raises(UserError, match="no EMA weights"):
        evaluation_config(run_dir, [], "ema")


def test_a_newer_or_damaged_folder_is_named():
    run_dir = save(composed(), 5)
    (run_dir / "config.yaml").write_text("train:\n  setps: 3")
    with pytest.raises(UserError, match=r"config\.yaml: train\.setps"):
        load_config(run_dir)
    (run_dir / "run.json").write_text('{"format_version": 2}')
    for action in (lambda: load_config(run_dir), lambda: is_finished(composed())):
        with pytest.raises(UserError, match="format 2 is newer"):
            action()


def test_new_folders_of_one_second_differ_and_a_lock_excludes(tmp_path):
    assert len({make_folder(None) for _ in range(3)}) == 3
    lock = tmp_path / ".lock"
    with locked(lock), pytest.raises(UserError, match="in use by process"), locked(lock, 0):
        pass
    with locked(lock, 0):
        pass


def test_a_follower_follows_its_cause_from_resume_to_resume_unless_it_was_typed():
    run_dir = save(composed(), 5)
    for dropout in (0.1, 0.2):
        config = resumed_config(run_dir, [f"model.dropout={dropout}"])
        assert config.model.attention_dropout == dropout
        begin_training(config)
    begin_training(resumed_config(run_dir, ["model.attention_dropout=0.2"]))
    assert resumed_config(run_dir, ["model.dropout=0.3"]).model.attention_dropout == 0.2


def test_a_key_that_is_edited_in_the_saved_config_counts_as_typed():
    run_dir = save(composed(), 5)
    assert resumed_config(run_dir, ["parallel.pipeline=2"]).train.micro_batch_size == 8
    path = run_dir / "config.yaml"
    path.write_text(path.read_text().replace("micro_batch_size: 16", "micro_batch_size: 2"))
    assert resumed_config(run_dir, ["parallel.pipeline=2"]).train.micro_batch_size == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 2}', "format 2 is newer"), ('{"format_version": 1}', "it is damaged")],
)
def test_a_newer_or_damaged_record_of_implied_keys_is_named(text, message):
    run_dir = save(composed(), 5)
    (run_dir / "implied.json").write_text(text)
    with pytest.raises(UserError, match=rf"implied\.json: {message}"):
        resumed_config(run_dir, [])


def test_a_field_that_changes_nothing_may_be_left_out_on_resume():
    now = compose_config([]).model_dump(mode="json")
    fields = {"clone_scatter_output_in_embedding": False, "softmax_scale": 0.5}
    assert list(learning_changes(now | {"megatron": fields}, now)) == ["megatron.softmax_scale"]


@pytest.mark.parametrize("name", optimizer_names())
def test_every_optimizers_run_resumes_without_a_change(name):
    config = composed(f"optimizer={name}")
    assert resumed_config(save(config, 5), []) == config
    assert not is_finished(config)
