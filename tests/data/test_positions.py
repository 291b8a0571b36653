"""Each source's own position: no change of a run repeats or loses a token within an epoch."""

import json
import time
from collections import defaultdict
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from launcher.data.batches.course import Course
from launcher.data.batches.cuts import TokenCut
from launcher.data.batches.order import Blend, Order
from launcher.data.batches.positions import Bookmark, Extent
from launcher.errors import ConfigError
from tests.data.support import alpaca, of_length, steps_of

# Source N has the tokens from 1000 N on, each of them once.
DOCUMENTS = {1: [30, 2, 9, 41, 17], 2: [150], 3: [3] * 14, 4: [25, 60, 1, 5]}
TOKENS = {number: sum(lengths) - 1 for number, lengths in DOCUMENTS.items()}
INDEXED = {"sft": False, "vocab_size": 5000, "reader_version": 1}


def examples(count):
    checks = list(HealthCheck)
    return settings(
        derandomize=True,
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=checks,
    )


@pytest.fixture
def open_text(bench):
    for number, lengths in DOCUMENTS.items():
        builder = IndexedDatasetBuilder(f"{bench.folder}/{number}.bin", np.int32)
        tokens = 1000 * number + np.arange(sum(lengths))
        for document in np.split(tokens, np.cumsum(lengths)[:-1]):
            builder.add_document(document, [len(document)])
        builder.finalize(f"{bench.folder}/{number}.idx")

    def open_text(sources, mark=None, **options):
        paths = [f"{bench.folder}/{number}" for number in sources]
        return resumed(bench.open(paths, name="indexed", **INDEXED, **options), mark)

    return open_text


def resumed(data, mark):
    if mark is not None:
        data.go_on_from(Bookmark.from_json(json.loads(json.dumps(asdict(mark)))))
    return data


def rows_of(data, steps):
    """For each step, this rank's rows as their inputs and labels, without padding."""
    return [
        [
            (inputs[:length], labels[:length])
            for batch in step
            for inputs, labels, length in zip(
                batch["input_ids"], batch["labels"], batch["lengths"], strict=True
            )
        ]
        for step in steps_of(data, steps, data.course.start.samples)
    ]


@st.composite
def starts(draw):
    """One start of a run: its sources, data ranks, steps until it stops, and options."""
    sources = draw(st.lists(st.sampled_from(list(DOCUMENTS)), min_size=1, max_size=4, unique=True))
    sized = {"min_size": len(sources), "max_size": len(sources)}
    ranks = draw(st.sampled_from([1, 1, 2]))
    options = {
        "seq_length": draw(st.sampled_from([4, 4, 7, 16])),
        "global_batch_size": ranks * draw(st.integers(1, 3)),
        "micro_batch_size": 1,
        "seed": draw(st.sampled_from([1, 1, 1, 2])),
        "no_shuffle": draw(st.sampled_from([False, False, False, True])),
    }
    mixing = draw(st.sampled_from(["by size", "weights", "schedule"]))
    if mixing == "weights":
        options["weights"] = draw(st.lists(st.sampled_from([0.3, 1, 2, 7]), **sized))
    elif mixing == "schedule" and len(sources) > 1:
        steps = sorted({1, *draw(st.lists(st.integers(2, 40), max_size=5))})
        weights = st.lists(st.integers(0, 3), **sized).filter(any)
        options["weight_schedule"] = [[step, draw(weights)] for step in steps]
    return sources, ranks, draw(st.integers(1, 14)), options


def check_epochs(read, size):
    """So many items without a repeat are the whole of an epoch."""
    for first in range(0, len(read), size):
        epoch = read[first : first + size]
        assert len(set(epoch)) == len(epoch)


def check_text(open_text, history):
    mark, read = None, defaultdict(list)
    ends = {1000 * n + end - 1 for n, lengths in DOCUMENTS.items() for end in np.cumsum(lengths)}
    for sources, ranks, steps, options in history:
        layouts = ({"data_rank": rank, "data_ranks": ranks} for rank in range(ranks))
        by_rank = [open_text(sources, mark, layout=layout, **options) for layout in layouts]
        for step in zip(*(rows_of(data, steps) for data in by_rank), strict=True):
            for inputs, labels in (row for turn in zip(*step, strict=True) for row in turn):
                pairs = zip(inputs, labels, strict=True)
                assert all(label == token + 1 or token in ends for token, label in pairs)
                read[labels[0] // 1000] += labels
        course = by_rank[0].course
        mark = course.bookmark(course.start.step + steps)
        assert course.doubts == []
        usage = course.usage(mark.step)[: len(sources)]
        assert [each["tokens"] for each in usage] == [len(read[number]) for number in sources]
    for number, labels in read.items():
        check_epochs(labels, TOKENS[number])


@examples(25)
@given(st.lists(starts(), min_size=2, max_size=5))
def test_no_change_repeats_or_loses_a_token(open_text, history):
    check_text(open_text, history)


@pytest.mark.slow
@examples(200)
@given(st.lists(starts(), min_size=3, max_size=7))
def test_no_long_series_of_changes_does_so(open_text, history):
    check_text(open_text, history)


@examples(15)
@given(starts(), starts(), st.integers(1, 9))
def test_a_stop_without_a_change_keeps_the_order(open_text, first, second, stop):
    mark = open_text(first[0], **first[3]).course.bookmark(first[2])
    sources, _, _, options = second
    whole = open_text(sources, mark, **options)
    later = open_text(sources, whole.course.bookmark(mark.step + stop), **options)
    assert rows_of(later, 12) == rows_of(whole, stop + 12)[stop:]


@pytest.mark.parametrize("pack", [False, True])
@examples(10)
@given(history=st.lists(starts(), min_size=2, max_size=4))
def test_no_change_repeats_or_loses_a_conversation(bench, pack, history):
    sizes = {number: 5 * number + 2 for number in DOCUMENTS}
    mark, read = None, defaultdict(list)
    for sources, _, steps, options in history:
        paths = [
            bench.write([of_length(6 + (i * n) % 7) for i in range(sizes[n])], f"{n}.jsonl")
            for n in sources
        ]
        options = options | {"seq_length": 12 + 2 * options["seq_length"], "pack": pack}
        data = resumed(bench.open(paths, **options), mark)
        first, mark = (
            data.course.start.samples,
            data.course.bookmark(data.course.start.step + steps),
        )
        for row in data.documents_of(range(first, mark.samples)):
            read[int(row.source[0])] += row.numbers
    for number, samples in read.items():
        check_epochs(samples, sizes[number])


def test_a_schedule_deals_by_its_weights_and_equals_a_resume_with_new_ones(open_text):
    options = {"seq_length": 4, "global_batch_size": 4}
    planned = open_text([1, 2], weight_schedule=[[1, [3, 1]], [4, [1, 3]], [6, [0, 1]]], **options)
    steps = rows_of(planned, 7)
    of_first = [sum(inputs[0] < 2000 for inputs, _ in step) for step in steps]
    assert of_first == [3, 3, 3, 1, 1, 0, 0]
    mark = open_text([1, 2], weights=[3, 1], **options).course.bookmark(3)
    assert rows_of(open_text([1, 2], mark, weights=[1, 3], **options), 2) == steps[3:5]


def test_a_blend_that_never_changes_has_the_order_of_stored_runs(open_text):
    data = open_text([1, 2, 3], weights=[3, 1, 0.5], seq_length=4)
    assert all(data.course.locate(sample) == data.order.locate(sample) for sample in range(300))


def test_workers_follow_the_new_position(open_text):
    mark = open_text([1, 2], seq_length=4).course.bookmark(9)
    alone, helped = (open_text([2, 3], mark, seq_length=7, workers=count) for count in (0, 1))
    assert rows_of(helped, 5) == rows_of(alone, 5)


def test_a_length_in_tokens_or_epochs_counts_what_was_read(open_text):
    first = open_text([2], seq_length=4, global_batch_size=2, tokens=100)
    assert first.total_steps == 13
    mark, later = first.course.bookmark(5), {"seq_length": 10, "global_batch_size": 3}
    # 40 tokens are read, and 109 of the epoch are left.
    assert open_text([2], mark, tokens=100, **later).total_steps == 5 + 2
    assert open_text([2], mark, epochs=1, **later).total_steps == 5 + 4
    assert open_text([2], mark, epochs=1, seq_length=4, global_batch_size=1).total_steps == 5 + 28


def test_an_edited_source_goes_on_as_far_into_it_and_says_so(bench):
    rows = [alpaca(f"q{number}") for number in range(9)]
    mark = bench.open(rows, no_shuffle=True).course.bookmark(4)
    data = resumed(bench.open(rows[:-1], no_shuffle=True), mark)
    assert data.documents_of(range(4, 5))[0].numbers == [4]
    assert "data.jsonl: the rows to train on have changed" in data.course.doubts[0]


def test_an_order_without_positions_counts_its_tokens_and_warns_of_a_change(bench):
    paths = [bench.write([of_length(6 + n)] * 3, f"{n}.jsonl") for n in range(2)]
    options = {"full_shuffle_instruction_dataset": True, "epochs": 2}
    course = bench.open(paths, **options).course
    assert [each["tokens"] for each in course.usage(12)] == [36, 42]
    assert not resumed(bench.open(paths, **options), course.bookmark(3)).course.doubts
    assert resumed(bench.open(paths, weights=[1, 2], **options), course.bookmark(3)).course.doubts


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any), st.integers(0, 80))
@examples(40)
def test_a_blends_counts_are_those_of_dealing_place_by_place(weights, places):
    blend = Blend(weights)
    dealt = [blend.locate(place)[0] for place in range(places)]
    assert blend.counts(places) == [dealt.count(source) for source in range(len(weights))]


class HugeText:
    tokens = 2 * 10**9

    def cut(self, row_length):
        return TokenCut(self.tokens, row_length)


def test_large_sources_without_weights_take_turns_and_an_epoch_has_each_row_once(open_text):
    data = open_text([1, 2, 3], seq_length=4)
    course = Course(data.order, data.training, data.course.extents, data.request, None, 10)
    places = [course.locate(sample) for sample in range(data.order.rows)]
    assert course.start.stage.kind == "turns"
    assert sorted(places) == sorted(map(data.order.locate, range(data.order.rows)))


@pytest.mark.parametrize("weights", [None, [1 + number % 7 for number in range(500)]])
def test_a_position_after_a_trillion_tokens_of_500_sources_is_found_at_once(bench, weights):
    rows, batch = -(-HugeText.tokens // 4096), 1024
    names = [str(number) for number in range(500)]
    extents = [Extent(n, n, n, HugeText.tokens, HugeText.tokens, rows, 4096) for n in names]

    def course(weights, mark=None):
        options = {"seq_length": 4096, "global_batch_size": batch, "tokens": 2 * 10**12}
        request = bench.request(names, sft=False, weights=weights, **options)
        return Course(Order([rows] * 500, request), [HugeText()] * 500, extents, request, mark)

    started, step = time.process_time(), 10**12 // (4096 * batch) + 1
    mark = course(weights).bookmark(step)
    branch = course([1 + number % 3 for number in range(500)], mark)
    places = [branch.locate(mark.samples + row) for row in range(8)]
    assert time.process_time() - started < 5 and len(set(places)) == 8
    tokens = sum(each["tokens"] for each in branch.usage(step, estimate=True))
    assert tokens == pytest.approx(10**12, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"weight_schedule": [[2, [1, 1]]]}, "begin at step 1"),
        ({"weight_schedule": [[1, [1, 1]], [1, [1, 2]]]}, "must rise"),
        ({"weight_schedule": [1, 1]}, "write it as"),
        ({"weight_schedule": [[1, [0, 0]]]}, "no source has a weight"),
        ({"weight_schedule": [[1, [1]]]}, "1 weights from step 1, for 2 paths"),
        ({"weight_schedule": [[1, [1, 1]]], "weights": [1, 1]}, "dataset.weights is given too"),
        (
            {"weight_schedule": [[1, [1, 1]]], "padded_samples": True},
            "does not track how far each source",
        ),
        ({"tokens": 100}, "it is for plain text"),
        ({"tokens": 100, "steps": 3, "sft": False}, "train.steps is given too"),
    ],
)
def test_what_cannot_take_effect_is_refused(bench, options, problem):
    with pytest.raises(ConfigError, match=problem):
        bench.config(["a", "b"], **options)
