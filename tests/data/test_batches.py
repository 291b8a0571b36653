from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.data.batches.order import Blend
from launcher.data.batches.packing import pack
from launcher.errors import ConfigError, UserError
from tests.data.support import (
    END,
    PAD,
    alpaca,
    as_lists,
    documents_seen,
    of_length,
    real_template,
    steps_of,
)

TOGETHER = {"global_batch_size": 2, "micro_batch_size": 2, "no_shuffle": True}
quick = settings(derandomize=True, max_examples=80, database=None, deadline=None)


def numbered(count):
    return [alpaca(f"q{number}", "a" * (1 + number % 7)) for number in range(count)]


def order_of(bench, count, steps, **options):
    data = bench.open(numbered(count), return_document_ids=True, **options)
    return documents_seen(data, steps)


def test_labels_are_shifted_and_padding_is_not_trained(bench):
    assert bench.first_batch([alpaca("q", "ab")], seq_length=8) == {
        "input_ids": [[259, ord("q"), END, 260, ord("a"), ord("b"), END, PAD]],
        "labels": [[-100, -100, -100, ord("a"), ord("b"), END, -100, -100]],
        "position_ids": [[0, 1, 2, 3, 4, 5, 6, 0]],
        "lengths": [7],
    }


def test_end_tokens_are_trained_when_they_also_pad(bench, merging_tokenizer):
    options = {"tokenizer": merging_tokenizer, "chat_template": real_template("mistral")}
    data = bench.open([alpaca()], seq_length=32, **options)
    batch = as_lists(next(data.train_steps())[0])
    (length,), end = batch["lengths"], data.tokenizer.eos_id
    assert batch["input_ids"][0][length - 1 :] == [end] * (33 - length)
    assert batch["labels"][0][length - 2 :] == [end] + [-100] * (33 - length)


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({}, 32),
        ({"no_pad_to_seq_lengths": True}, 16),
        ({"no_pad_to_seq_lengths": True, "pad_to_multiple_of": 7}, 14),
        ({"no_pad_to_seq_lengths": True, "layout": {"width_multiple": 6}}, 24),
        ({"no_cut_token": True}, 32),
        ({"no_cut_token": True, "seq_length": 10}, 16),
        ({"no_cut_token": True, "seq_length": 10, "pad_to_multiple_of": 5}, 15),
    ],
)
def test_width_of_a_micro_batch(bench, options, width):
    batch = bench.first_batch(
        [of_length(6), of_length(13)], **{"seq_length": 32} | TOGETHER | options
    )
    assert batch["lengths"] == [6, 13]
    assert len(batch["input_ids"][0]) == len(batch["labels"][1]) == width


def test_packing_takes_the_longest_that_fits():
    assert pack([5, 4, 3, 3, 2], 9) == [[0, 1], [2, 3, 4]]
    assert pack([2, 12, 3], 9) == [[2, 0], [1]]


@quick
@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_equals_the_plain_quadratic_method(lengths):
    waiting = sorted(range(len(lengths)), key=lambda sample: -lengths[sample])
    expected = []
    while waiting:
        row = []
        for sample in waiting:
            if sum(lengths[other] for other in [*row, sample]) <= 20:
                row.append(sample)
        waiting = [sample for sample in waiting if sample not in row]
        expected.append(row)
    assert sorted(pack(lengths, 20)) == sorted(expected)


def test_neat_packing_restarts_positions_and_no_label_crosses(bench):
    rows = [of_length(6), of_length(7)]
    neat = bench.first_batch(rows, seq_length=16, neat_pack=True)
    assert neat["segment_ids"] == [[1] * 7 + [2] * 6 + [0] * 3]
    assert neat["position_ids"] == [[*range(7), *range(6), 0, 0, 0]]
    alone = bench.first_batch(rows, seq_length=16, **TOGETHER)["labels"]
    assert neat["labels"] == [alone[1][:7] + alone[0][:9]]
    plain = bench.first_batch(rows, seq_length=16, pack=True)
    assert plain["input_ids"] == neat["input_ids"] and "segment_ids" not in plain
    assert plain["position_ids"][0][:13] == list(range(13))


def test_a_long_sample_gets_a_packed_row_to_itself(bench):
    rows = [of_length(6), of_length(30), of_length(7)]
    batch = bench.first_batch(rows, seq_length=16, pack=True, no_cut_token=True, **TOGETHER)
    assert batch["lengths"] == [13, 30]


def test_epochs_fix_the_steps_from_the_packed_rows(bench):
    options = {"seq_length": 16, "neat_pack": True, "return_document_ids": True}
    data = bench.open([of_length(8)] * 12, epochs=2, global_batch_size=4, **options)
    assert (data.total_steps, data.steps_per_epoch) == (3, 1.5)
    assert Counter(documents_seen(data, 3)) == dict.fromkeys(range(12), 2)
    assert bench.open(numbered(30), epochs=0.1).total_steps == 3


def test_each_epoch_is_a_new_permutation_from_the_seed(bench):
    order = order_of(bench, 10, 5, global_batch_size=4)
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert len({tuple(order[:10]), tuple(order[10:]), tuple(range(10))}) == 3
    assert order != order_of(bench, 10, 5, global_batch_size=4, seed=99)
    assert order == order_of(bench, 10, 5, global_batch_size=4, epochs=50)


def test_no_shuffle_and_padded_samples(bench):
    options = {"global_batch_size": 4, "no_shuffle": True}
    assert order_of(bench, 5, 3, **options) == [0, 1, 2, 3, 4] * 2 + [0, 1]
    padded = [0, 1, 2, 3, 4, 0, 1, 2]
    assert order_of(bench, 5, 4, padded_samples=True, **options) == padded * 2
    shuffled = order_of(bench, 5, 2, padded_samples=True, global_batch_size=4)
    assert sorted(shuffled) == sorted(padded) and shuffled != padded


def test_the_full_shuffle_mixes_epochs(bench):
    order = order_of(bench, 10, 30, epochs=3, full_shuffle_instruction_dataset=True)
    assert Counter(order) == dict.fromkeys(range(10), 3)
    assert len(set(order[:10])) < 10


def test_any_layout_and_a_resume_see_the_same_micro_batches(bench):
    options = {"global_batch_size": 8, "micro_batch_size": 2, "split": [4, 1, 0]}
    options |= {"no_pad_to_seq_lengths": True}
    whole = bench.open(numbered(25), **options)
    expected = steps_of(whole, 6)
    (validation,) = whole.evaluation_steps("validation")["data.jsonl"]
    assert steps_of(whole, 2, first_sample=32) == expected[4:]
    for rank in range(2):
        half = bench.open(numbered(25), layout={"data_rank": rank, "data_ranks": 2}, **options)
        assert steps_of(half, 6) == [step[rank::2] for step in expected]
        (ours,) = half.evaluation_steps("validation")["data.jsonl"]
        assert list(map(as_lists, ours)) == list(map(as_lists, validation[rank::2]))


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (10, 0), (100, 2), (999, 20)])
def test_the_default_split_rounds_to_the_nearest_row(bench, count, held_out):
    options = {"split": None, "global_batch_size": 8, "return_document_ids": True}
    data = bench.open(numbered(count), padded_samples=count == 100, **options)
    steps = data.evaluation_steps("validation").get("data.jsonl", [])
    rows = [
        row
        for step in steps
        for batch in step
        for row in zip(*as_lists(batch).values(), strict=True)
    ]
    validation = [row[-1][0] for row in rows if set(row[1]) != {-100}]
    assert len(validation) == held_out
    training = set(documents_seen(data, -(-count // 8)))
    assert sorted([*training, *validation]) == list(range(count))
    assert data.evaluation_steps("test") == {}


def test_val_path_eval_batches_and_the_test_part(bench):
    held_out = bench.write([alpaca("held", "out")] * 9, "val.jsonl")
    data = bench.open(numbered(10), val_path=held_out, split=[8, 0, 2], eval_batches=3)
    steps = data.evaluation_steps("validation")["val.jsonl"]
    assert len(steps) == 3 and "held" in data.tokenizer.decode(steps[0][0]["input_ids"][0])
    assert len(data.evaluation_steps("test")["data.jsonl"]) == 2
    assert data.steps_per_epoch == 8


def test_a_blend_follows_its_weights_and_validates_each_source(bench):
    paths = [bench.write(numbered(10), "small.jsonl"), bench.write(numbered(40), "large.jsonl")]
    options = {"split": [9, 1, 0], "return_document_ids": True}
    by_size = documents_seen(bench.open(paths, **options), 45)
    assert len(set(by_size)) == 45
    data = bench.open(paths, weights=[3, 1], **options)
    seen = Counter(documents_seen(data, 48))
    assert [count for number, count in seen.items() if number < 10] == [4] * 9
    assert [count for number, count in seen.items() if number >= 10] == [1] * 12
    assert list(data.evaluation_steps("validation")) == ["small.jsonl", "large.jsonl"]


@quick
@given(st.lists(st.integers(1, 50), min_size=2, max_size=7))
def test_every_start_of_a_blend_is_near_its_weights(weights):
    blend, taken = Blend(weights), [0] * len(weights)
    for place in range(60):
        source, before = blend.locate(place)
        assert before == taken[source]
        taken[source] += 1
        assert abs(taken[source] - (place + 1) * weights[source] / sum(weights)) <= 1.5


def test_additional_keys_reach_the_batch(bench):
    rows = [of_length(6, weight=0.5, hint="ab"), of_length(7, weight=2, hint="c")]
    options = {"dataset_additional_keys": ["weight", "hint"], "seq_length": 16}
    batch = bench.first_batch(rows, **options, **TOGETHER)
    assert batch["weight"] == [[0.5] * 6 + [0] * 10, [2] * 7 + [0] * 9]
    assert batch["hint"] == [[97, 98], [99, PAD]]
    assert batch["labels"] == bench.first_batch(rows, seq_length=16, **TOGETHER)["labels"]
    table = bench.write("instruction,output,Weight,hint\nq,a,0.5,ab\nq,aa,2,c\n", "a.csv")
    assert bench.first_batch(table, **options, **TOGETHER) == batch
    packed = bench.first_batch(rows, neat_pack=True, **options)
    assert packed["weight"] == [[2] * 7 + [0.5] * 6 + [0] * 3]


@pytest.mark.parametrize("more", [{}, {"weight": None}, {"weight": "heavy"}, {"weight": 1e99}])
def test_a_missing_or_unfit_additional_value_is_an_error(bench, more):
    with pytest.raises(UserError, match="line 2: field weight"):
        bench.open([alpaca(weight=1), alpaca(**more)], dataset_additional_keys=["weight"])


@pytest.mark.parametrize("cells", [("0,5", "1"), ("n/a", "1")])
def test_a_column_that_may_be_numbers_or_text_must_be_declared(bench, cells):
    table = bench.write("instruction;output;w\n" + "".join(f"q;a;{c}\n" for c in cells), "a.csv")
    options = {"dataset_additional_keys": ["w"], "on_bad_row": "skip", "no_shuffle": True}
    with pytest.raises(UserError, match=r"line .: field w: .*additional_key_types\.w=number"):
        bench.open(table, **options)
    as_text = bench.first_batch(table, additional_key_types={"w": "text"}, **options)
    assert as_text["w"] == [list(cells[0].encode())]
    as_number = bench.first_batch(table, additional_key_types={"w": "number"}, **options)
    assert as_number["w"][0][0] == 1


def test_numbers_in_quotes_are_text_with_a_warning(bench, warnings_shown):
    assert bench.first_batch([alpaca(w="7")], dataset_additional_keys=["w"])["w"] == [[ord("7")]]
    assert "number in quotes" in warnings_shown[0]


def test_additional_keys_cannot_take_the_batchs_own_names(bench):
    with pytest.raises(ConfigError, match="the name labels is reserved"):
        bench.config(None, dataset_additional_keys=["labels"])


def test_the_demo_fits_its_default_length_and_has_validation_rows(bench):
    source = bench.source(None)
    assert not source.count("cut") and len({ids.tobytes() for ids in source.tokens}) > 400
    assert len(source.tokens) == len({ids.tobytes() for ids in source.tokens})
    assert len(bench.open(None, split=None).evaluation_steps("validation")["demo"]) == 10
