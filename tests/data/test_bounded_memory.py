"""A long run and a long row take bounded memory, and give the same order and the same tokens."""

import json
import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.checkpoint.migration import StoredConfig
from launcher.cli.compose import compose_config
from launcher.data.batches.order import RUN_STREAM, Order, permuted
from launcher.data.chat import locating
from launcher.data.tokenizing import long_text
from launcher.errors import UserError
from tests.data.support import alpaca, real_template
from tests.launch.commands import ROOT

FULL = {"full_shuffle_instruction_dataset": True}
PIECES = ["the ", "answer", " is", "  ", "\n\n", "é", "中", "😀", "1234567", "</s>", "<|end|>", "."]


def test_the_full_shuffle_of_a_billion_samples_takes_no_memory(bench):
    request = bench.request([alpaca()], steps=10**6, global_batch_size=1024, **FULL)
    tracemalloc.start()
    try:
        order = Order([1000], request)
        places = [order.locate(sample) for sample in range(1024)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    assert len(set(places)) == 1024 and len({place.epoch for place in places}) > 1000


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(-(2**70), 2**70))
def test_the_computed_shuffle_is_a_permutation(size, seed):
    assert sorted(permuted(place, size, seed, 1) for place in range(size)) == list(range(size))


def test_the_computed_shuffle_sees_each_row_once_an_epoch_and_follows_the_seed(bench):
    def rows(seed):
        request = bench.request([alpaca()], epochs=3, shuffle_table_rows=1, seed=seed, **FULL)
        order = Order([500], request)
        return [order.locate(sample).row for sample in range(1500)]

    assert Counter(rows(1)) == dict.fromkeys(range(500), 3) and rows(1) != rows(2)
    assert abs(np.corrcoef(rows(1)[:-1], rows(1)[1:])[0, 1]) < 0.1


def test_a_released_run_keeps_its_table_at_any_length(bench):
    config = bench.config([alpaca()], epochs=5000, seed=7, **FULL)
    values = config.model_dump(mode="json")
    del values["dataset"]["shuffle_table_rows"]
    kept = StoredConfig.of(values).earlier_defaults(config.implied)
    assert kept == {"dataset.shuffle_table_rows": None}
    request = bench.request([alpaca()], epochs=5000, seed=7, shuffle_table_rows=None, **FULL)
    order = Order([1000], request)
    released = np.random.RandomState([0, 7, RUN_STREAM, 0]).permutation(5_000_000)[:50]
    assert [order.locate(n)[1:] for n in range(50)] == [divmod(n, 1000) for n in released]


def test_the_table_limit_needs_the_full_shuffle():
    overrides = ["finetune=sft", "dataset.shuffle_table_rows=5"]
    with pytest.raises(UserError, match="it needs finetune") as error:
        compose_config(overrides)
    assert compose_config([*overrides, str(error.value).split()[-1].rstrip(".")])


def mixed_text(seed):
    draw = random.Random(seed)
    runs = [piece * draw.choice([1, 1, 1, 2, 40]) for piece in draw.choices(PIECES, k=600)]
    return "".join(runs) + "7" * 1001 + "a" * 1501 + draw.choice(PIECES)


@pytest.fixture
def small_windows(monkeypatch):
    def shrink():
        monkeypatch.setattr(long_text, "WINDOW_CHARACTERS", 256)
        monkeypatch.setattr(long_text, "OVERLAP_CHARACTERS", 64)
        monkeypatch.setattr(locating, "END_CHARACTERS", 16)

    return shrink


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("form", ["text", "whole", "cut"])
@pytest.mark.slow_after(6)
def test_windows_give_the_tokens_and_labels_of_the_whole(
    bench, merging_tokenizer, small_windows, form, merges, seed
):
    text = mixed_text(seed)
    options = {"tokenizer": merging_tokenizer if merges else None, "sft": form != "text"}
    rows = [{"text": "a"}, {"text": text}, {"text": text + "</s><|end|>"}, {"text": "b"}]
    if form != "text":
        rows = [alpaca(), alpaca(text, text[::-1]), alpaca("b")]
        options |= {"no_cut_token": form == "whole"}
        options |= {"chat_template": real_template("llama3")} if merges else {}
    whole = bench.source(rows, **options).fingerprint
    small_windows()
    assert long_text.is_long(text)
    assert bench.source(rows, cache_dir=str(bench.folder / "2"), **options).fingerprint == whole


@pytest.mark.parametrize("model", ["unigram", "unsplit", "digits"])
def test_windows_with_other_kinds_of_tokenizer(small_windows, model):
    splitters, trainers = tokenizers.pre_tokenizers, tokenizers.trainers
    is_unigram = model == "unigram"
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram() if is_unigram else tokenizers.models.BPE()
    )
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.pre_tokenizer = splitters.Metaspace(split=is_unigram)
    if model == "digits":
        backend.pre_tokenizer = splitters.Split(tokenizers.Regex(r"\d{1,3}| ?\w+"), "isolated")
    trainer = trainers.UnigramTrainer if is_unigram else trainers.BpeTrainer
    backend.train_from_iterator([mixed_text(9)], trainer(vocab_size=80, show_progress=False))
    small_windows()
    for text in map(mixed_text, range(3)):
        stretches = list(long_text.encode_in_windows(backend, text))
        assert len(stretches) > 1
        assert np.concatenate([each.ids for each in stretches]).tolist() == backend.encode(text).ids


PEAK_OF_PREVIEW = """
import re, sys
from launcher.cli import preview
preview.main(["--rows", "0", *sys.argv[1:]])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
def test_a_row_of_thirty_million_characters_takes_under_a_gigabyte(bench, merging_tokenizer):
    bench.source([{"text": "a"}], sft=False, tokenizer=merging_tokenizer)
    path = bench.write(json.dumps({"text": "The answer is the sum, 42 in all. " * 882_353}))
    overrides = ["dataset=files", f"dataset.path={path}", f"dataset.cache_dir={bench.cache}"]
    command = [sys.executable, "-c", PEAK_OF_PREVIEW, f"tokenizer.path={merging_tokenizer}"]
    done = subprocess.run([*command, *overrides], cwd=ROOT, capture_output=True, check=True)
    assert int(done.stdout.split()[-1]) * 1024 < 10**9
