"""Each file of a folder goes to its part, and held-out files are never trained on."""

import json
import logging
from pathlib import Path

import pytest

from launcher.cli import prepare
from launcher.cli.compose import compose_config
from launcher.cli.eval import _with_data
from launcher.data.batches.loader import open_data
from launcher.data.folders.selection import select_files
from launcher.data.kinds import finetune_for
from launcher.data.request import DataRequest
from launcher.errors import ConfigError, UserError
from launcher.options.dataset import DatasetOptions
from tests.data.folders import (
    CARD,
    CARD_FILES,
    CARD_PARTS,
    advice_in,
    folder_of,
    overrides_for,
    parts_in,
    parts_of,
)
from tests.data.support import alpaca, documents_seen

THREE = ["train.jsonl", "dev.jsonl", "test.jsonl"]
THREE_PARTS = {"train": ["train.jsonl"], "validation": ["dev.jsonl"], "test": ["test.jsonl"]}


def shard(split):
    return f"data/{split}-00000-of-00001.jsonl"


def library_parts(folder, *arguments):
    datasets = pytest.importorskip("datasets")
    files = datasets.load_dataset_builder(folder, *arguments, cache_dir=f"{folder}-cache")
    return {
        str(split): sorted(str(Path(path).relative_to(folder)) for path in paths)
        for split, paths in files.config.data_files.items()
    }


@pytest.mark.parametrize(
    "names",
    [
        THREE,
        [shard("train"), shard("validation"), shard("test"), "extra/train.jsonl"],
        ["my_training_set.jsonl", "x.val.jsonl", "eval2.jsonl", "testing 1.jsonl", "stray.jsonl"],
        ["a/train/1.jsonl", "a/train/2.jsonl", "valid_2/1.jsonl", "my-evaluation/x/1.jsonl"],
        ["contest.jsonl", "devices.jsonl", "pretrain.jsonl", "interval/1.jsonl"],
        ["c4-train.00000-of-01024.jsonl", "c4-validation.00000-of-00008.jsonl"],
    ],
)
def test_names_split_a_folder_as_in_the_datasets_library(bench, names):
    folder = folder_of(bench, names)
    assert parts_of(bench, folder) == library_parts(folder)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["TRAIN.JSONL", "Test.Jsonl"], {"train": ["TRAIN.JSONL"], "test": ["Test.Jsonl"]}),
        (["a.jsonl", "test.jsonl"], {"train": ["a.jsonl"], "test": ["test.jsonl"]}),
        (
            ["val/a.jsonl", "train.jsonl", "test.jsonl"],
            THREE_PARTS | {"validation": ["val/a.jsonl"]},
        ),
        (
            ["train.jsonl", "train_test.jsonl"],
            {"train": ["train.jsonl"], "test": ["train_test.jsonl"]},
        ),
        ([shard("en"), shard("test_en")], {"train": [shard("en")], "test": [shard("test_en")]}),
    ],
)
def test_where_the_library_would_train_on_held_out_files_or_on_nothing(bench, names, expected):
    assert parts_of(bench, folder_of(bench, names)) == expected


@pytest.mark.parametrize("inner", ["training_data", "train", "train_test_split"])
@pytest.mark.parametrize("glob", ["", "/*/*.jsonl"])
def test_a_files_own_keyword_wins_over_a_folders_train(bench, inner, glob):
    folder = folder_of(bench, [f"{inner}/{name}" for name in THREE])
    expected = {part: [f"{inner}/{name}"] for part, (name,) in THREE_PARTS.items()}
    assert parts_of(bench, f"{folder}{glob}") == expected


@pytest.mark.parametrize(
    ("names", "glob", "validated", "warning"),
    [
        (["a.jsonl", "testSet.jsonl"], "", False, "(testSet.jsonl) named like held-out"),
        (["a.jsonl", "holdout_2.jsonl"], "", False, "(holdout_2.jsonl) named like held-out"),
        (["val.jsonl", "test.jsonl"], "/*.jsonl", False, "named like held-out"),
        (["a.jsonl"], "", True, "val_loss is a loss on trained data"),
    ],
)
def test_training_on_what_may_be_held_out_is_warned_of(bench, names, glob, validated, warning):
    path = f"{folder_of(bench, names)}{glob}"
    config = compose_config(
        [*overrides_for(bench, path), *[f"dataset.val_path={path}"] * validated]
    )
    (selection,), _ = select_files(config.dataset)
    assert warning in str(selection.warnings)


def test_the_run_trains_on_the_training_files_alone_and_says_so(bench, warnings_shown, caplog):
    for split, count in (("train", 100), ("validation", 2), ("test", 3)):
        bench.write([alpaca(f"{split} {n}") for n in range(count)], f"set/{shard(split)}")
    logger = logging.getLogger("launcher.data")
    logger.setLevel(logging.INFO)
    logger.addHandler(caplog.handler)
    try:
        data = bench.open(str(bench.folder / "set"), split=None, epochs=1, return_document_ids=True)
    finally:
        logger.removeHandler(caplog.handler)
    sizes = {part: len(rows["set"]) for part, rows in data.parts.items()}
    assert sizes == {"train": 100, "validation": 2, "test": 3} and not warnings_shown
    assert sorted(documents_seen(data, data.total_steps)) == list(range(100))
    assert f"test: 1 file ({shard('test')})" in caplog.text


def test_split_cuts_only_the_parts_that_have_no_files(bench, warnings_shown):
    bench.write([alpaca()] * 100, "set/train.jsonl")
    bench.write([alpaca()] * 3, "set/test.jsonl")

    def sizes(*more):
        given = [*overrides_for(bench, bench.folder / "set"), "finetune=sft", *more]
        data = open_data(DataRequest.from_config(compose_config(given)))
        return [len(rows["set"]) for rows in data.parts.values()]

    assert sizes("dataset.split=[70,10,20]") == [90, 10, 3]
    assert sizes("dataset.split=[70,10,20]", advice_in(warnings_shown[0])) == [70, 10, 20]


def test_each_entry_of_a_blend_keeps_its_own_parts(bench):
    bench.write([alpaca()] * 10, "set/train.jsonl")
    bench.write([alpaca()] * 3, "set/dev.jsonl")
    paths = [str(bench.folder / "set"), bench.write([alpaca()] * 100)]
    data = bench.open(paths, split=None, weights=[1, 1])
    assert [len(rows) for rows in data.training] == [10, 98]
    assert {n: len(r) for n, r in data.parts["validation"].items()} == {"set": 3, "data.jsonl": 2}


def test_a_glob_holds_files_out_unless_it_names_nothing_else(bench):
    folder = folder_of(bench, [*THREE, "more.jsonl"], "test/set")
    expected = THREE_PARTS | {"train": ["more.jsonl", "train.jsonl"]}
    assert parts_of(bench, f"{folder}/*.jsonl") == expected
    for path in ("test*", "test.jsonl"):
        assert parts_of(bench, f"{folder}/{path}") == {"train": ["test.jsonl"]}


def test_val_path_takes_the_place_of_the_validation_files(bench):
    folder = folder_of(bench, THREE)
    other = folder_of(bench, ["train-b.jsonl", "test-b.jsonl"], "other")
    parts = parts_of(bench, folder, f"dataset.val_path={other}")
    assert parts == THREE_PARTS | {"validation": ["test-b.jsonl"]}
    assert parts_of(bench, folder, f"dataset.val_path={folder}") == THREE_PARTS


def test_a_file_of_val_path_inside_path_is_not_trained_on(bench):
    folder = folder_of(bench, ["a.jsonl", "b.jsonl"])
    parts = parts_of(bench, folder, f"dataset.val_path={folder}/b.jsonl")
    assert parts == {"train": ["a.jsonl"], "validation": ["b.jsonl"]}


def test_the_test_split_can_serve_for_validation(bench):
    parts = parts_of(bench, folder_of(bench, THREE), "dataset.parts.validation=test")
    assert parts == {"train": ["train.jsonl"], "validation": ["test.jsonl"]}


@pytest.mark.parametrize(
    ("names", "trained"),
    [
        ([shard("train_gen"), shard("train_sft"), shard("test_sft")], shard("train_gen")),
        ([shard("de"), shard("en")], shard("de")),
        (["test.jsonl"], "test.jsonl"),
    ],
)
def test_an_unclear_training_split_is_asked_for(bench, names, trained):
    folder = folder_of(bench, names)
    with pytest.raises(UserError, match="Name the one to train on") as error:
        parts_of(bench, folder)
    assert parts_of(bench, folder, advice_in(error.value))["train"] == [trained]


def test_an_unclear_validation_split_is_asked_for(bench):
    path, other = bench.write([{"text": "a"}]), folder_of(bench, [shard("de"), shard("en")])
    with pytest.raises(UserError, match="has the splits de, en") as error:
        parts_of(bench, path, f"dataset.val_path={other}")
    parts = parts_of(bench, path, f"dataset.val_path={other}", advice_in(error.value))
    assert parts["validation"] == [shard("en")]


def test_files_in_no_split_are_named(bench, warnings_shown):
    folder = folder_of(bench, ["notes.jsonl", "train_1.jsonl", "train_2.jsonl"])
    assert parts_of(bench, folder) == {"train": ["train_1.jsonl", "train_2.jsonl"]}
    [warning] = warnings_shown
    assert "1 file (notes.jsonl) in no split" in warning
    assert len(parts_of(bench, folder, advice_in(warning))["train"]) == 3


def test_undeclared_subsets_are_not_mixed_in_silence(bench, warnings_shown):
    folder = folder_of(bench, ["de/train/0.jsonl", "en/train/0.jsonl"])
    assert len(parts_of(bench, folder)["train"]) == 2
    assert parts_of(bench, folder, advice_in(warnings_shown[0])) == {"train": ["en/train/0.jsonl"]}


def test_a_test_split_without_answers_can_be_left_out(bench):
    folder = folder_of(bench, ["train.jsonl"])
    bench.write([{"text": None}], "set/test.jsonl")
    with pytest.raises(UserError, match=r"test\.jsonl, line 1") as error:
        parts_of(bench, folder)
    assert parts_of(bench, folder, advice_in(error.value)) == {"train": ["train.jsonl"]}


def test_subsets_are_read_as_the_readme_declares_and_never_mixed_unasked(bench):
    folder = folder_of(bench, CARD_FILES)
    bench.write(CARD.replace("2024", "'2024'"), "set/README.md")
    with pytest.raises(UserError, match="has the subsets en, 2024") as error:
        parts_of(bench, folder)
    assert parts_of(bench, folder, advice_in(error.value)) == library_parts(folder, "en")
    assert parts_of(bench, folder, "dataset.subset=2024") == library_parts(folder, "2024")
    assert len(parts_of(bench, folder, "dataset.subset=[en,2024]")["train"]) == 3
    assert len(parts_of(bench, folder, "dataset.parts.train=all")["train"]) == len(CARD_FILES)


@pytest.mark.parametrize(
    ("name", "encoding", "line_end"),
    [
        ("README.md", "utf-8", "\n"),
        ("readme.MD", "utf-8-sig", "\r\n"),
        ("README.md", "utf-16", "\r\n"),
        ("README.md", "cp1252", "\r"),
    ],
)
def test_the_default_subset_is_taken_however_the_readme_was_saved(bench, name, encoding, line_end):
    card = CARD.replace("config_name: en", "config_name: en\n  default: true") + "café\n"
    bench.write(card.replace("\n", line_end).encode(encoding), f"set/{name}")
    assert parts_of(bench, folder_of(bench, CARD_FILES)) == CARD_PARTS


def test_a_readme_header_that_was_pasted_with_its_fence(bench):
    bench.write(f"```yaml\n{CARD}```\n", "set/README.md")
    assert parts_of(bench, folder_of(bench, CARD_FILES), "dataset.subset=en") == CARD_PARTS


def test_overlapping_globs_of_a_readme_leak_nothing(bench):
    folder = folder_of(bench, CARD_FILES)
    bench.write(CARD.replace("en/a*", "en/*"), "set/README.md")
    assert parts_of(bench, folder, "dataset.subset=en") == CARD_PARTS
    bench.write(CARD.replace("en/a*", "en/b*"), "set/README.md")
    with pytest.raises(UserError, match="no file that is only in its split train") as error:
        parts_of(bench, folder, "dataset.subset=en")
    assert parts_of(bench, folder, "dataset.subset=en", advice_in(error.value)) == {
        "train": ["en/b.jsonl"]
    }


@pytest.mark.parametrize(
    ("card", "problem"),
    [
        ("configs:\n- data_files: a", "needs a config_name"),
        ("configs:\n- config_name: a\n\tb: c", r"README\.md, line 4: .*tab"),
    ],
)
def test_a_broken_readme_is_named(bench, card, problem):
    bench.write(f"---\n{card}\n---\n", "set/README.md")
    with pytest.raises(UserError, match=problem):
        parts_of(bench, folder_of(bench, THREE))


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("dataset.subset=en", "dataset.subset: the data has no subset en"),
        ("dataset.parts.train=trian", "dataset.parts.train: the data has no split trian"),
        ("dataset.parts.val=test", "val is not one of train, validation, test"),
        ("dataset.parts.test=all", "all cannot be combined"),
        ("dataset.parts={train:test,test:test}", "both trained on and held out"),
    ],
)
def test_a_name_without_effect_is_refused(bench, override, problem):
    with pytest.raises((UserError, ConfigError), match=problem):
        parts_of(bench, folder_of(bench, THREE), override)


def test_prepare_leaves_the_held_out_files_for_another_prefix(bench, warnings_shown):
    given = overrides_for(bench, folder_of(bench, THREE[:2]))
    prepare.main([str(bench.folder / "a"), *given])
    prepare.main([str(bench.folder / "b"), *given, advice_in(warnings_shown[0])])
    for prefix, text in (("a", "train.jsonl"), ("b", "dev.jsonl")):
        shown = bench.shown(str(bench.folder / prefix), sft=False, name="indexed")
        assert shown == [f"{text}<|end|>"]


@pytest.mark.parametrize("names", [THREE, THREE[1:]])
def test_eval_of_a_folder_takes_its_validation_split(bench, names):
    run = compose_config(["dataset=files", "dataset.path=old", "dataset.parts.train=train_sft"])
    values = run.model_dump(mode="json")
    values["dataset"] |= {"path": folder_of(bench, names), "cache_dir": str(bench.cache)}
    config = type(run)(**_with_data(values, ["dataset.path"]))
    assert parts_in(DataRequest.from_config(config, trains=False))["validation"] == ["dev.jsonl"]


@pytest.mark.parametrize(
    ("row", "finetune"),
    [
        ({"text": "words"}, "none"),
        ({"instruction": "q", "output": "a"}, "sft"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "dpo"),
    ],
)
def test_eval_tells_the_kind_of_rows_inside_a_wrapper_too(bench, row, finetune):
    for content in ([row], {"version": 1, "data": [row]}):
        path = bench.write(json.dumps(content), "rows.json")
        assert finetune_for(DatasetOptions(name="files", path=path)) == finetune


def test_prepare_blames_a_broken_link_and_not_its_own_output(bench):
    folder = folder_of(bench, ["a.jsonl"])
    Path(folder, "b.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match=r"b\.jsonl: cannot be read: No such file"):
        prepare.main([str(bench.folder / "out"), *overrides_for(bench, folder)])


@pytest.mark.parametrize("names", [["a.jsonl"], []])
def test_a_link_to_a_folder_is_named_and_read_as_advised(bench, caplog, names):
    folder = Path(folder_of(bench, names))
    folder.mkdir(exist_ok=True)
    (folder / "more").symlink_to(folder_of(bench, ["b.jsonl"], "elsewhere"))
    if names:
        assert parts_of(bench, folder) == {"train": names}
        message = caplog.text
    else:
        with pytest.raises(UserError) as error:
            parts_of(bench, folder)
        message = str(error.value)
    assert "not followed: more" in message
    caplog.clear()
    assert parts_of(bench, folder, advice_in(message)) == {"train": ["b.jsonl"]}
    assert parts_of(bench, f"{folder}/**") == {"train": [*names, "b.jsonl"]}
    assert "not followed" not in caplog.text
