"""No default leaves most of a folder out, or trains on what is named as held out."""

import re

import pytest

from launcher.errors import UserError
from tests.data.folders import advice_in, folder_of, parts_of

ARTICLES = [f"article_{number}.jsonl" for number in range(12)]


@pytest.mark.parametrize(
    ("names", "glob"),
    [
        ([*ARTICLES, "Dog training.jsonl"], ""),
        ([*ARTICLES, "Dog training/1.jsonl"], ""),
        ([*ARTICLES, "Val Kilmer.jsonl"], ""),
        ([*ARTICLES, "Dog training.jsonl", "Blind_test.jsonl"], "/*"),
        ([*(f"holdout/{name}" for name in ARTICLES), "1.jsonl"], ""),
        ([*(f"Test {name}" for name in ARTICLES), "Dog training.jsonl"], ""),
        ([f"{t}.jsonl" for t in ("Dog training", "Val Kilmer", "Test cricket", "Cat", "Fish")], ""),
        (["moby_dick.jsonl", "night_train.jsonl"], ""),
        ([*(f"dev/{name}" for name in ARTICLES), "notes.jsonl"], ""),
    ],
)
@pytest.mark.slow_after(3)
def test_a_keyword_that_may_be_chance_is_asked_about(bench, names, glob):
    path = folder_of(bench, names) + glob
    with pytest.raises(UserError, match="To train on every file") as error:
        parts_of(bench, path)
    every, by_names = re.findall(r"dataset\.parts\.train=\w+", str(error.value))
    assert sorted(parts_of(bench, path, every)["train"]) == sorted(names)
    assert len(parts_of(bench, path, by_names)["train"]) < len(names)


def test_one_large_file_outweighs_small_splits(bench):
    folder = folder_of(bench, ["train.jsonl", "test.jsonl"])
    bench.write([{"text": "words"}] * 100, "set/corpus.jsonl")
    with pytest.raises(UserError, match=r"corpus\.jsonl\) in no split"):
        parts_of(bench, folder)


@pytest.mark.parametrize("name", ["article_test.jsonl", "test-data.jsonl", "test/Dogs.jsonl"])
def test_a_split_beside_many_shards_is_no_chance(bench, name):
    assert parts_of(bench, folder_of(bench, [*ARTICLES, name]))["test"] == [name]


@pytest.mark.parametrize("glob", ["", "/*"])
def test_other_spellings_are_held_out_too(bench, glob):
    path = folder_of(bench, ["a.jsonl", "holdout.jsonl", "valSet.jsonl"]) + glob
    expected = {"train": ["a.jsonl"], "validation": ["valSet.jsonl"], "test": ["holdout.jsonl"]}
    assert parts_of(bench, path) == expected
    assert len(parts_of(bench, path, "dataset.parts.train=all")["train"]) == 3


def test_a_folder_of_mostly_unknown_suffixes_is_refused(bench):
    names = ["index.jsonl", *(f"AA/wiki_{number:02}" for number in range(12))]
    folder = folder_of(bench, names)
    with pytest.raises(UserError, match=r"12 files.*no known suffix") as error:
        parts_of(bench, folder)
    assert sorted(parts_of(bench, folder, advice_in(error.value))["train"]) == sorted(names)


def test_a_folder_that_is_mostly_behind_a_link_is_refused(bench):
    folder = folder_of(bench, ["index.jsonl"])
    (bench.folder / "set/more").symlink_to(folder_of(bench, ARTICLES, "elsewhere"))
    with pytest.raises(UserError, match="links to folders"):
        parts_of(bench, folder)
