"""Pretraining rows. They come from Megatron's GPTDataset, so both releases are tried."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.data.batches.split import split_tokens
from launcher.data.preparing import prepare
from launcher.data.storage.indexed import IndexedFile, IndexedWriter
from launcher.errors import UserError
from tests.data.support import END, PAD, alpaca, as_lists, documents_seen, steps_of

pytestmark = pytest.mark.engine

TEXT = {"sft": False, "seq_length": 4}
A, B, C, D, E, F = b"abcdef"


def rows_of(data, count):
    return [{key: rows[0] for key, rows in step[0].items()} for step in steps_of(data, count)]


def test_rows_run_through_the_documents_and_lose_no_token(bench):
    data = bench.open(bench.write("ab\ncdef\n", "a.txt"), no_shuffle=True, **TEXT)
    first, second, again = rows_of(data, 3)
    assert (first["input_ids"], first["labels"]) == ([A, B, END, C], [B, END, C, D])
    assert (second["input_ids"], second["labels"]) == ([D, E, F, PAD], [E, F, END, -100])
    assert first["position_ids"] == [0, 1, 2, 3] and "segment_ids" not in first
    assert again == first and data.steps_per_epoch == 2


def test_documents_are_isolated_by_position_not_by_token_id(bench):
    path = bench.write("a<|end|>b\ncdef\n", "a.txt")
    options = {"sft": False, "seq_length": 6, "no_shuffle": True, "return_document_ids": True}
    (row,) = rows_of(bench.open(path, reset_attention_mask=True, **options), 1)
    assert row["segment_ids"] == [1, 1, 1, 1, 2, 2] and row["document_ids"] == [0, 1]
    assert row["labels"] == [END, B, END, -100, D, E]
    assert row["position_ids"] == [0, 1, 2, 3, 4, 5]
    (row,) = rows_of(bench.open(path, reset_position_ids=True, **options), 1)
    assert row["position_ids"] == [0, 1, 2, 3, 0, 1] and "segment_ids" not in row


@pytest.mark.parametrize(("length", "labels"), [(5, [B, END, -100, D, E]), (3, [B, END, -100])])
def test_eod_mask_loss_leaves_out_what_follows_a_documents_end(bench, length, labels):
    options = {"sft": False, "seq_length": length, "no_shuffle": True, "eod_mask_loss": True}
    (row,) = rows_of(bench.open(bench.write("ab\ncdef\n", "a.txt"), **options), 1)
    assert row["labels"] == labels and "segment_ids" not in row


def test_each_epoch_is_shuffled_anew_whatever_the_runs_length(bench):
    path = bench.write("".join(f"document {number}\n" for number in range(30)), "a.txt")
    short, long = (bench.open(path, steps=steps, **TEXT) for steps in (5, 5000))
    count = int(short.steps_per_epoch)
    rows = rows_of(short, 2 * count)
    assert rows == rows_of(long, 2 * count)
    assert steps_of(short, 3, first_sample=count - 1) == steps_of(short, count + 2)[-3:]
    epochs = [[row["input_ids"] for row in part] for part in (rows[:count], rows[count:])]
    assert sorted(epochs[0]) != sorted(epochs[1])
    tokens = [sorted(token for row in epoch for token in row) for epoch in epochs]
    assert tokens[0] == tokens[1]


def test_a_few_long_documents_give_validation_rows_from_all_over(bench):
    letters = [chr(code) for code in range(65, 95)]
    path = bench.write("".join(letter * 20_000 + "\n" for letter in letters), "a.txt")
    data = bench.open(path, sft=False, split=None, eval_batches=1000)
    rows = [as_lists(step[0]) for step in data.evaluation_steps("validation")["a.txt"]]
    assert len(rows) == pytest.approx(0.02 * 600_000 / 64, rel=0.1)
    assert len({row["input_ids"][0][0] for row in rows}) > 20
    # No label jumps from one held-out piece to the next.
    for row in rows:
        for token, label in zip(row["input_ids"][0], row["labels"][0], strict=True):
            assert label in (token, END, -100) or token == END


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(
    st.lists(st.integers(0, 3000), min_size=1, max_size=30).filter(any),
    st.tuples(st.integers(1, 99), st.integers(0, 30), st.integers(0, 30)),
)
def test_the_parts_hold_each_token_once(lengths, weights):
    uses = [np.zeros(length, int) for length in lengths]
    for weight, spans in zip(
        weights, split_tokens(np.array(lengths), weights).values(), strict=True
    ):
        for document, start, length in zip(
            spans.documents, spans.starts, spans.lengths, strict=True
        ):
            uses[document][start : start + length] += 1
        wanted = sum(lengths) * weight / sum(weights)
        assert abs(spans.lengths.sum() - wanted) <= 0.7 * wanted + 32
    assert (np.concatenate(uses) == 1).all()


def test_short_documents_are_never_split_between_parts():
    for spans in split_tokens(np.full(5000, 97), (90, 5, 5)).values():
        assert set(spans.lengths) == {97}


def test_the_demo_has_a_useful_validation_part(bench):
    data = bench.open(None, sft=False, split=None, eval_batches=1000, return_document_ids=True)
    steps = data.evaluation_steps("validation")["demo"]
    assert len(steps) > 100
    assert len({int(step[0]["document_ids"][0, 0]) for step in steps}) >= 8


@pytest.mark.parametrize("batch_rows", [1, 2, 3, 99])
def test_documents_keep_their_order_across_batches(bench, monkeypatch, batch_rows):
    monkeypatch.setattr("launcher.data.tokenizing.reading.BATCH_ROWS", batch_rows)
    monkeypatch.setattr("launcher.data.tokenizing.documents.is_long", str.isupper)
    texts = list("abcDefgHIjk")
    shown = bench.shown([{"text": text} for text in texts], sft=False)
    assert shown == [f"{text}<|end|>" for text in texts]


def test_a_weighted_blend_of_text(bench):
    paths = [bench.write(letter * 2000, f"{letter}.txt") for letter in "ab"]
    data = bench.open(paths, weights=[1, 3], split=[9, 1, 0], return_document_ids=True, **TEXT)
    assert sorted(documents_seen(data, 8)) == [0, 0, 1, 1, 1, 1, 1, 1]
    validation = data.evaluation_steps("validation")
    assert {name: int(steps[0][0]["labels"][0, 0]) for name, steps in validation.items()} == {
        "a.txt": A,
        "b.txt": B,
    }


def test_val_path_is_evaluated_whole(bench):
    path, held_out = bench.write("abc", "a.txt"), bench.write("def\nd", "val.txt")
    steps = bench.open(path, val_path=held_out, **TEXT).evaluation_steps("validation")["val.txt"]
    assert [step[0]["labels"][0].tolist() for step in steps] == [[E, F, END, D], [END, *[-100] * 3]]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_our_files_are_the_bytes_of_megatrons_builder(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    documents = [[1, 2, 3], [], [65000] * 70]
    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    with IndexedWriter(tmp_path / "ours", dtype) as writer:
        for document in documents:
            writer.add(document)
            builder.add_document(document, [len(document)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in ("bin", "idx"):
        ours, theirs = (tmp_path / f"{name}.{suffix}" for name in ("ours", "theirs"))
        assert ours.read_bytes() == theirs.read_bytes()
    assert [ids.tolist() for ids in IndexedFile(tmp_path / "theirs")] == documents


def test_prepared_text_trains_as_the_raw_file_does(bench):
    path = bench.write("".join(f"document {number}\n" for number in range(30)), "a.txt")
    prepared = prepare(str(bench.folder / "out" / "corpus"), bench.request(path, **TEXT))
    assert sorted(file.name for file in (bench.folder / "out").iterdir()) == [
        "corpus_text_document.bin",
        "corpus_text_document.idx",
    ]
    indexed = bench.open(prepared.path, name="indexed", **TEXT)
    assert steps_of(indexed, 20) == steps_of(bench.open(path, **TEXT), 20)
    with pytest.raises(UserError, match="finetune=none"):
        bench.open(prepared.path, name="indexed")
    with pytest.raises(UserError, match="dataset=indexed"):
        bench.open(prepared.path, **TEXT)


def test_mindspeed_files_with_empty_documents_and_padding_are_read(bench):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    columns = {
        "input_ids": [[1, 2, 3, 4, 5, 0], [6, 7]],
        "attention_mask": [[1, 1, 1, 2, 2, 0], [1, 1]],
        "labels": [[-100, 2, 3, -100, 5, -100], [-100, 7]],
    }
    for key, rows in columns.items():
        prefix = bench.folder / f"chat_packed_{key}_document"
        builder = IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
        builder.end_document()
        for row in rows:
            builder.add_item(torch.tensor(row))
        builder.end_document()
        builder.finalize(f"{prefix}.idx")
    path = str(bench.folder / "chat")
    batch = bench.first_batch(path, name="indexed", neat_pack=True, seq_length=8)
    assert batch["input_ids"] == [[1, 2, 3, 4, 5, 6, 7, PAD]]
    assert batch["labels"] == [[2, 3, -100, 5, -100, 7, -100, -100]]
    assert batch["segment_ids"] == [[1, 1, 1, 2, 2, 3, 3, 0]]

    prepare(path, bench.request([alpaca("q", "a")] * 2, neat_pack=True))
    theirs = {key: IndexedDataset(f"{path}_packed_{key}_document") for key in columns}
    assert theirs["attention_mask"][0].tolist() == [1] * 6 + [2] * 6
    assert theirs["labels"][0].tolist() == [-100, -100, -100, -100, A, END] * 2
    assert theirs["input_ids"][0].dtype == np.int32
