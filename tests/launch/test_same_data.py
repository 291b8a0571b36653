"""Allowing a key allows what that key changes, and a result stands only for the data it had."""

import json
import shutil
from pathlib import Path

import pytest

from launcher.__main__ import main
from launcher.cli.compose import compose_config
from launcher.errors import UserError
from launcher.launch.keys import with_absolute_paths
from launcher.sweep.fairness import fail_jobs_of_other_data, refuse_other_start
from launcher.sweep.folder import SweepFolder
from launcher.sweep.table import ranked_rows
from tests.compatibility.release import recorded, same_losses, unpack, with_new_checksum
from tests.launch.commands import contents, metrics
from tests.launch.runs import QUICK, SHAPE

FILES = (*SHAPE, "dataset=files", "dataset.path=train.jsonl", "dataset.val_path=val.jsonl")
STOPPED = (*FILES, "train.steps=4", "train.stop_after_steps=2", "train.eval_every=2", "run_dir=run")


def write(name, word, form=lambda text: {"text": text}):
    rows = (json.dumps(form(f"{word} {number} " * 6)) + "\n" for number in range(40))
    Path(name).write_text("".join(rows))


def allowing(*keys):
    return f"checkpoint.allow_changes=[{','.join(keys)}]"


@pytest.fixture(autouse=True)
def _files(runs):
    write("train.jsonl", "apple")
    write("val.jsonl", "pear")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dataset.on_bad_row", "skip"),
        ("dataset.val_path", "val.jsonl"),
        ("dataset.seq_length", "16"),
        ("tokenizer.path", "null"),
    ],
)
@pytest.mark.slow_after(1)
def test_allowing_another_key_is_no_consent_to_other_content(runs, key, value):
    runs.start(*STOPPED)
    write("train.jsonl", "plum")
    before = contents(Path("run"))
    with pytest.raises(UserError, match=rf"^dataset.path: the content.*\[{key},dataset.path\]"):
        runs.resume("run", f"{key}={value}", allowing(key))
    assert contents(Path("run")) == before
    assert runs.resume("run", f"{key}={value}", allowing(key, "dataset.path"))["step"] == 4


def test_a_key_that_changes_the_tokens_needs_only_its_own_consent(runs):
    runs.start(*STOPPED)
    rows = Path("train.jsonl").read_text()
    Path("moved.jsonl").write_text(rows)
    changes = ("dataset.format=text", "dataset.path=moved.jsonl", "dataset.seq_length=16")
    assert (
        runs.resume("run", *changes, allowing("dataset.format", "dataset.seq_length"))["step"] == 4
    )


def test_consent_to_other_training_data_is_none_to_other_validation_data_or_template(runs):
    def conversation(text):
        return {"instruction": "Say it", "output": text}

    template = Path("chat.jinja")
    shipped = Path(__file__).parents[2] / "launcher/data/tokenizing/byte_chat_template.jinja"
    template.write_text(shipped.read_text())
    for name in ("train.jsonl", "val.jsonl"):
        write(name, "apple", conversation)
    runs.start(
        *STOPPED, "finetune=sft", "tokenizer.chat_template=chat.jinja", "dataset.seq_length=96"
    )
    write("val.jsonl", "plum", conversation)
    template.write_text("Hello" + template.read_text())
    with pytest.raises(UserError, match=r"^dataset.val_path, tokenizer.chat_template: the content"):
        runs.resume("run", allowing("dataset.path"))


def test_moved_files_need_no_consent_and_other_files_do(runs):
    runs.start(*FILES, "train.steps=4", "run_dir=unbroken")
    runs.start(*STOPPED)
    Path("train.jsonl").rename("moved.jsonl")
    write("other.jsonl", "plum")
    with pytest.raises(UserError, match=r"dataset.path: \S*train.jsonl -> \S*other.jsonl"):
        runs.resume("run", "dataset.path=other.jsonl")
    runs.resume("run", "dataset.path=moved.jsonl")
    assert metrics(Path("run")) == metrics(Path("unbroken"))


@pytest.mark.slow
def test_a_stored_run_knows_its_data_by_its_tokens(runs, tmp_path):
    stored = unpack(tmp_path / "stored")
    run, text = stored / "dense", stored / "text.txt"
    shutil.copy(text, "moved.txt")
    text.write_text(text.read_text() + "One more line.\n")
    with pytest.raises(UserError, match="has changed"):
        runs.resume(run, "dataset.on_bad_row=skip", allowing("dataset.on_bad_row"))
    runs.resume(run, "dataset.path=moved.txt")
    assert metrics(run) == same_losses(recorded("stopped_runs")["dense"]["losses"])


@pytest.mark.parametrize("stored_as", ["now", "without checkpoints", "without digests"])
@pytest.mark.slow_after(1)
def test_a_finished_run_answers_only_for_the_data_that_it_had(runs, stored_as, caplog):
    line = (*FILES, "train.steps=1", "run_dir=run")
    loss = runs.start(*line)["loss"]
    if stored_as == "without checkpoints":
        shutil.rmtree("run/checkpoints")
    if stored_as == "without digests":
        path = Path("run/checkpoints/step_1/manifest.json")
        manifest = json.loads(path.read_text())
        del manifest["progress"]["data_digests"]
        path.write_text(with_new_checksum(json.dumps(manifest)))
        summary = json.loads(Path("run/summary.json").read_text())
        del summary["data_digests"], summary["data_fingerprint"]
        Path("run/summary.json").write_text(json.dumps(summary))
    # Other bytes, and the same rows.
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace('": "', '":"'))
    assert runs.start(*line)["loss"] == loss
    for change in (
        lambda: write("train.jsonl", "plum"),
        lambda: Path("train.jsonl").write_text("{"),
    ):
        change()
        with pytest.raises(UserError, match=r"dataset.path: the content has changed.*is finished"):
            runs.start(*line, allowing("dataset"))
    Path("train.jsonl").unlink()
    assert runs.start(*line)["loss"] == loss
    assert "cannot be checked for changes" in caplog.text


def test_eval_scores_the_runs_own_validation_data_or_data_that_is_named(runs):
    loss = runs.start(*STOPPED)["val_loss"]
    write("train.jsonl", "plum")
    assert runs.evaluate("run")["val_loss"] == pytest.approx(loss, abs=1e-6)
    write("val.jsonl", "plum")
    for unrelated in ([], ["dataset.on_bad_row=skip"]):
        with pytest.raises(UserError, match=r"dataset.val_path: the content has changed"):
            runs.evaluate("run", *unrelated)
    assert runs.evaluate("run", "dataset.val_path=val.jsonl")["val_loss"] != pytest.approx(loss)


def _under_another_python(config, rank, path):
    from pydoc_data.topics import topics

    from launcher.train.session import evaluate

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(topics, "assert", "Another release has reworded this.")
        return evaluate(config, rank, path)


def test_eval_of_a_demo_run_under_another_python_is_refused(runs, one_rank):
    from launcher.cli.eval import evaluation_config

    runs.start(*SHAPE, "train.steps=1", "run_dir=run")
    run = Path("run").absolute()
    with pytest.raises(UserError, match=r"each release of Python has its own.*dataset=demo"):
        one_rank.call(_under_another_python, evaluation_config(run, [], "raw"), run)
    named = evaluation_config(run, ["dataset=demo"], "raw")
    assert one_rank.call(_under_another_python, named, run)[0]["step"] == 1


def test_a_sweep_ranks_no_jobs_together_that_had_other_data(runs, capsys):
    line = [*QUICK, *FILES, "train.steps=1"]
    sweep = SweepFolder(Path("sweep").absolute(), ("train.seed",))
    sweep.path.mkdir()
    for seed in range(3):
        config = with_absolute_paths(compose_config([*line, f"train.seed={seed}"]))
        (number,) = sweep.claim([([f"train.seed={seed}"], config)])
        if seed == 2:
            write("train.jsonl", "plum")
        runs.go(config.model_copy(update={"run_dir": str(sweep.folder_of(number))}))
    fail_jobs_of_other_data(sweep)
    statuses = {row["job"]: row["status"] for row in ranked_rows(sweep)}
    assert statuses == {0: "finished", 1: "finished", 2: "failed"}

    before = contents(sweep.path)
    assert main(["-m", *line, "train.seed=3,4", "run_dir=sweep"]) == 2
    assert "dataset.path: the content has changed" in capsys.readouterr().err
    assert contents(sweep.path) == before


def test_a_moved_file_is_no_consent_to_other_content_elsewhere(runs):
    runs.start(*STOPPED)
    write("train.jsonl", "plum")
    Path("val.jsonl").rename("moved.jsonl")
    for consent in ([], [allowing("dataset.val_path")]):
        with pytest.raises(UserError, match=r"^dataset.path: the content has changed"):
            runs.resume("run", "dataset.val_path=moved.jsonl", *consent)


def test_a_job_does_not_start_from_a_later_step_than_the_others(runs):
    def job(seed):
        line = [*QUICK, "checkpoint.init_from=run", "train.steps=1", f"train.seed={seed}"]
        config = with_absolute_paths(compose_config(line))
        (number,) = sweep.claim([(line, config)])
        config = config.model_copy(update={"run_dir": str(sweep.folder_of(number))})
        refuse_other_start(sweep, config)
        return runs.go(config)

    runs.start(*STOPPED)
    sweep = SweepFolder(Path("sweep").absolute(), ("train.seed",))
    sweep.path.mkdir()
    first, _ = job(0), job(1)
    runs.resume("run")
    assert job(0)["loss"] == first["loss"]
    with pytest.raises(UserError, match=r"job 0 took step_2 of .*run, which is now at step_4"):
        job(2)
