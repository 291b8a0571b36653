"""Greedy answers to many prompts at once, each the same as if it had been asked alone."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import Cache

from launcher.cli.generating.answering import Answerer
from launcher.cli.scoring.flags import MOST_ANSWERS, TOKENS_IN_BATCH

# Rows leave a batch in groups, as that copies the cache.
ENDED_SHARE = 1 / 8
# Generation settings that do not care which tokens were the prompt, or how the cache is kept.
CONTINUABLE = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("use_cache", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
}

Answer = tuple[list[int], bool]


def answer_in_batches(
    answerer: Answerer, prompts: Sequence[list[int]], max_new_tokens: int, batch_size: int | None
) -> list[Answer]:
    """Each answer's tokens without its stop token, and whether the model ended it."""
    answers: dict[int, Answer] = {}
    with tqdm(total=len(prompts), unit="row", leave=False, disable=None) as bar:
        for rows in _batches(answerer, prompts, max_new_tokens, batch_size):
            for at, answer in _answer(answerer, [prompts[row] for row in rows], max_new_tokens):
                answers[rows[at]] = answer
                bar.update()
    return [answers[row] for row in range(len(prompts))]


def _batches(
    answerer: Answerer, prompts: Sequence[list[int]], max_new_tokens: int, size: int | None
) -> Iterator[list[int]]:
    """Prompts of like lengths go together. The longest come first, in case memory runs out."""

    def must_share(row: int) -> int | None:
        length = len(prompts[row])
        return None if _may_pad(answerer, length, max_new_tokens) else length

    by_length = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    for _, group in groupby(by_length, must_share):
        rows, start = list(group), 0
        while start < len(rows):
            fitting = TOKENS_IN_BATCH // (len(prompts[rows[start]]) + max_new_tokens)
            count = size or max(1, min(fitting, MOST_ANSWERS))
            yield rows[start : start + count]
            start += count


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
) -> Iterator[tuple[int, Answer]]:
    """Each prompt's place and its answer, as the answers end.

    `generate` would carry the rows that have ended until the last one does. So it is interrupted,
    and goes on with the other rows and their part of its cache.
    """
    model, width = answerer.model, max(map(len, prompts))
    # A repetition penalty also falls on the padding, so that is a token which the prompt has.
    padded = [ids[:1] * (width - len(ids)) + ids for ids in prompts]
    tokens = torch.tensor(padded, device=model.device)
    padding = tokens.new_tensor([[width - len(ids)] for ids in prompts])
    stops, end = answerer.stop_ids, width + answerer.room_after(width, max_new_tokens)
    is_plain = model.generation_config.to_diff_dict().keys() <= CONTINUABLE
    # What cannot take padding may not take a cache from outside either.
    may_interrupt = is_plain and _may_pad(answerer, width, max_new_tokens)
    criteria = [_EnoughHaveEnded(stops, width, model.device)] if may_interrupt else []
    places = list(range(len(prompts)))
    caches: dict[str, Cache] = {}
    while True:
        length = tokens.shape[1]
        output = model.generate(
            tokens,
            attention_mask=(torch.arange(length, device=model.device) >= padding).long(),
            max_new_tokens=end - length,
            do_sample=False,
            num_beams=1,
            stopping_criteria=criteria,
            return_dict_in_generate=True,
            **caches,
        )
        is_last = not may_interrupt or output.sequences.shape[1] == end
        unfinished = []
        for row, new in enumerate(output.sequences[:, width:].tolist()):
            stop = next((at for at, token in enumerate(new) if token in stops), None)
            if stop is None and not is_last:
                unfinished.append(row)
            else:
                yield places[row], (new[:stop], stop is not None)
        if not unfinished:
            return
        places, kept = [places[row] for row in unfinished], tokens.new_tensor(unfinished)
        tokens, padding = output.sequences[kept], padding[kept]
        # Its name differs between releases of transformers.
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        for cache in caches.values():
            cache.reorder_cache(kept)


class _EnoughHaveEnded:
    """A stopping criterion for all rows at once. `width` is where their answers begin."""

    def __init__(self, stops: set[int], width: int, device: torch.device) -> None:
        self._stops, self._width = torch.tensor(list(stops - {None}), device=device), width

    def __call__(self, tokens: Tensor, scores: Any, **_: Any) -> Tensor:
        has_ended = torch.isin(tokens[:, self._width :], self._stops).any(dim=1)
        return (has_ended.float().mean() >= ENDED_SHARE).expand(len(tokens))
