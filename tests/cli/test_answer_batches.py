"""Batches that shrink as their answers end, against transformers on one prompt at a time."""

import os
from itertools import chain, combinations, takewhile

import pytest
import torch

from launcher.cli.generating.answering import Answerer
from launcher.cli.generating.sources import of_huggingface
from launcher.cli.saved_run import huggingface_config
from launcher.cli.scoring.batches import _batches, answer_in_batches
from tests.cli.test_eval_answers import FAMILIES, some_questions
from tests.weights.huggingface.models import VARIANTS, load_model, save_model


def opened(folder, variant):
    """Ours, transformers' own, and ten prompts."""
    save_model(folder, variant)
    answerer = Answerer(of_huggingface(huggingface_config(str(folder))), None)
    answerer.load(torch.float32, torch.device("cpu"))
    return answerer, load_model(folder), list(map(answerer.tokenizer.encode, some_questions(10)))


def greedy(model, ids, count, **settings):
    prompt = torch.tensor([ids])
    mask = torch.ones_like(prompt)
    output = model.generate(prompt, attention_mask=mask, max_new_tokens=count, **settings)
    return output[0, len(ids) :].tolist()


def until(stops, tokens):
    return list(takewhile(lambda token: token not in stops, tokens))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("variant", VARIANTS if os.environ.get("WHOLE_MATRIX") else FAMILIES)
def test_rows_that_end_leave_the_batch_and_change_no_answer(tmp_path, variant):
    answerer, model, prompts = opened(tmp_path, variant)
    endless = [greedy(model, ids, 12, eos_token_id=None, repetition_penalty=1.5) for ids in prompts]
    # A random model repeats itself, so it takes a search to make the answers end at many steps.
    pairs = map(list, combinations(sorted({*chain(*endless)}), 2))
    stops = max(pairs, key=lambda pair: len({len(until(pair, each)) for each in endless}))
    expected = [until(stops, each) for each in endless]
    answerer.model.generation_config.update(eos_token_id=stops, repetition_penalty=1.5)
    rows = []
    answerer.model.register_forward_hook(lambda *seen: rows.append(len(seen[2].logits)))

    assert answer_in_batches(answerer, prompts, 12, None) == [(e, len(e) < 12) for e in expected]
    if "longrope" not in str(model.config):  # whose prompts go one by one
        assert rows[0] == 10 > rows[-1] and len(rows) <= 12


def test_a_setting_that_counts_from_the_prompts_end_holds_in_a_batch(tmp_path):
    answerer, model, prompts = opened(tmp_path, "qwen3")
    stops = list(range(0, 256, 3))
    settings = {"eos_token_id": stops, "min_new_tokens": 2}
    answerer.model.generation_config.update(**settings)
    expected = [until(stops, greedy(model, ids, 40, **settings)) for ids in prompts]
    assert len(set(map(len, expected))) > 2
    assert [tokens for tokens, _ in answer_in_batches(answerer, prompts, 40, None)] == expected


def test_long_prompts_go_in_smaller_batches(tmp_path):
    answerer, *_ = opened(tmp_path, "qwen3")
    prompts = [[1] * length for length in [20_000] + [4_900] * 4 + [5] * 70]
    assert list(map(len, _batches(answerer, prompts, 100, None))) == [1, 4, 64, 6]
    assert list(map(len, _batches(answerer, prompts, 100, 70))) == [70, 5]
