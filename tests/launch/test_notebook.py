"""launcher.Config and launcher.run as a notebook uses them."""

import json
import sys
from pathlib import Path

import pytest

import launcher
from launcher.cli.compose import compose_config
from launcher.errors import UserError
from tests.launch.commands import launch
from tests.support import callbacks, manual
from tests.support.configs import losses, metrics

ROWS = [{"instruction": f"Was ist {n} plus 1?", "output": f"Es wäre {n + 1}."} for n in range(40)]


@pytest.mark.parametrize(
    "choice", ["finetune=lora", "finetune=dpo", "optimizer=muon", "schedule=wsd"]
)
def test_a_name_picks_what_the_command_line_would(choice):
    section, name = choice.split("=")
    assert launcher.Config(**{section: name}) == compose_config([choice])


@pytest.mark.slow
def test_rows_train_as_their_file_does(tmp_path, train):
    import datasets

    (tmp_path / "file.json").write_text(json.dumps(ROWS))
    as_tensors = datasets.Dataset.from_list(ROWS).with_format("torch")
    sources = {"file": {"name": "files", "path": tmp_path / "file.json"}, "list": ROWS}
    for name, dataset in (sources | {"dataset": as_tensors}).items():
        train(
            launcher.Config(
                finetune="sft", dataset=dataset, train={"steps": 2}, run_dir=tmp_path / name
            )
        )
    assert losses(tmp_path / "list") == losses(tmp_path / "dataset") == losses(tmp_path / "file")

    splits = {"train": ROWS[:30], "validation": ROWS[30:]}
    both = datasets.DatasetDict({name: datasets.Dataset.from_list(splits[name]) for name in splits})
    found = [
        train(
            launcher.Config(
                finetune="sft", dataset=each, train={"steps": 2}, run_dir=tmp_path / name
            )
        )
        for name, each in (("both", both), ("two", {"path": ROWS[:30], "val_path": ROWS[30:]}))
    ]
    assert found[0]["val_loss"] == found[1]["val_loss"] is not None

    with (tmp_path / "list/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert [row["loss"] for row in launcher.read_metrics(tmp_path / "list")] == losses(
        tmp_path / "file"
    )


@pytest.mark.slow
def test_a_dataset_gives_the_rows_that_the_notebook_sees():
    datasets = pytest.importorskip("datasets")

    def shouted(batch):
        return {"instruction": batch["instruction"], "output": [*map(str.upper, batch["output"])]}

    def path_of(rows):
        return launcher.Config(dataset=rows).dataset.path

    rows = [row | {"input": "a note", "ids": [1, 2]} for row in ROWS]
    whole, loud = (
        datasets.Dataset.from_list(rows),
        [row | {"output": row["output"].upper()} for row in ROWS],
    )
    assert path_of(whole.with_transform(shouted)) == path_of(loud)
    assert path_of(whole.with_format("numpy", columns=list(ROWS[0]))) == path_of(ROWS)
    assert path_of(whole.with_format("torch")) == path_of(rows)
    splits = datasets.DatasetDict({f"split_{number}": whole for number in range(9)})
    assert len(list(Path(path_of(splits)).iterdir())) == 9


def test_the_same_rows_have_the_same_path_and_others_another():
    first, again, other = (launcher.Config(dataset=rows) for rows in (ROWS, list(ROWS), ROWS[1:]))
    assert first == again and first.dataset.path != other.dataset.path


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"dataset": [ROWS[0], "text"]}, "row 1 is no dict"),
        ({"dataset": [{"image": b"x"}]}, "row 0: Object of type bytes"),
        ({"train": {"loss": lambda losses, batch: None}}, "defined at the top"),
        ({"train": {"callbacks": [callbacks.Empty()]}}, "not an instance"),
    ],
)
def test_what_no_rank_could_get_is_refused(values, said):
    with pytest.raises(UserError, match=said):
        launcher.Config(**values)


def test_a_modules_class_is_stored_by_its_name():
    config = launcher.Config(train={"callbacks": [callbacks.Empty]})
    assert config.train.callbacks == ("tests.support.callbacks:Empty",)


MORE_CELLS = """
import os, signal
assert seen == [row["loss"] for row in metrics] and len(seen) == summary["step"] > 1

def doubled(losses, batch):
    return 2 * losses.sum(), (batch["labels"] >= 0).sum()

class Interrupt(launcher.Callback):
    def on_step(self, training):
        if training.step == 1:
            signal.raise_signal(signal.SIGINT)

before, own = dict(os.environ), {"loss": doubled, "callbacks": [Interrupt]}
config = launcher.Config(finetune="lora", dataset=rows, train=own, run_dir="second")
try:
    launcher.run(config)
except KeyboardInterrupt:
    assert len(launcher.read_metrics("second")) == 2
else:
    raise AssertionError("the interruption was lost")
assert launcher.run(config)["status"] == "finished" and os.environ == before
assert abs(launcher.read_metrics("second")[0]["loss"] - 2 * seen[0]) < 1e-5
try:
    launcher.run(launcher.Config(train=own, parallel={"nproc": 2}))
except launcher.errors.UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_the_manuals_notebook_and_more_cells_run_in_one_process(tmp_path):
    example = manual.example("configs.md", "class Watch")
    example = example.replace("model=model, ", "")
    ended = launch(tmp_path, "-c", example + MORE_CELLS, program=[sys.executable])
    assert "__main__:doubled: other ranks cannot import" in ended.stdout
    assert f"To go on: call launcher.run again, with run_dir='{tmp_path}/second'" in ended.stderr
    assert [row["step"] for row in metrics(tmp_path / "second")][:3] == [1, 2, 3]
