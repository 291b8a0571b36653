"""Greedy answers to many prompts at once, each the same as if it had been asked alone."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from tqdm import tqdm

from launcher.cli.generating.answering import Answerer


def answer_in_batches(
    answerer: Answerer, prompts: Sequence[list[int]], max_new_tokens: int, batch_size: int
) -> list[tuple[list[int], bool]]:
    """Each answer's tokens without its stop token, and whether the model ended it."""
    answers: dict[int, tuple[list[int], bool]] = {}
    with tqdm(total=len(prompts), unit="row", leave=False, disable=None) as bar:
        for rows in _batches(answerer, prompts, max_new_tokens, batch_size):
            found = _answer(answerer, [prompts[row] for row in rows], max_new_tokens)
            answers |= dict(zip(rows, found, strict=True))
            bar.update(len(rows))
    return [answers[row] for row in range(len(prompts))]


def _batches(
    answerer: Answerer, prompts: Sequence[list[int]], max_new_tokens: int, size: int
) -> Iterator[list[int]]:
    """Prompts of like lengths go together. The longest come first, in case memory runs out."""

    def must_share(row: int) -> int | None:
        length = len(prompts[row])
        return None if _may_pad(answerer, length, max_new_tokens) else length

    by_length = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    for _, group in groupby(by_length, must_share):
        rows = list(group)
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def _may_pad(answerer: Answerer, length: int, max_new_tokens: int) -> bool:
    """Whether a longer prompt beside it leaves this one's answer as it is."""
    shape, settings = answerer.source.model, answerer.model.generation_config
    # Longrope takes its factors by the batch's last position.
    scaling = shape.rope_scaling
    end = length + max_new_tokens
    return not (
        (scaling and scaling.type == "longrope" and end > scaling.original_max_positions)
        or answerer.room_after(length, max_new_tokens) < max_new_tokens
        # Some of transformers' models, such as RWKV, ignore the attention mask.
        or shape.is_on_transformers
        # These count the padding as text.
        or settings.min_length
        or settings.no_repeat_ngram_size
    )


def _answer(
    answerer: Answerer, prompts: list[list[int]], max_new_tokens: int
) -> Iterator[tuple[list[int], bool]]:
    model, width = answerer.model, max(map(len, prompts))
    # A repetition penalty also falls on the padding, so that is a token which the prompt has.
    padded = [ids[:1] * (width - len(ids)) + ids for ids in prompts]
    mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
    output = model.generate(
        torch.tensor(padded, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=answerer.room_after(width, max_new_tokens),
        do_sample=False,
        num_beams=1,
    )
    stops = answerer.stop_ids
    for tokens in output[:, width:].tolist():
        end = next((at for at, token in enumerate(tokens) if token in stops), None)
        yield tokens[:end], end is not None
