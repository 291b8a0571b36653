"""`eval --answers` on SmolLM2-135M-Instruct, against transformers' `generate` on sorted batches."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks import sft
from benchmarks.harness import Result, alternate, median_ratio

PROMPTS, NEW_TOKENS, ROUNDS = 128, 128, 1
PEER_BATCH_SIZES = (16, 64, 128)


def _questions() -> dict[str, list[str]]:
    chance = random.Random(0)
    sums = [[chance.randrange(100) for _ in range(2)] for _ in range(PROMPTS)]
    rows = sft.sample_rows(PROMPTS // sft.BATCH)[:PROMPTS]
    return {
        "sums": [f"What is {first} plus {second}?" for first, second in sums],
        "instructions": [f"{row['instruction']}\n{row.get('input', '')}".strip() for row in rows],
    }


def _in_sorted_batches(answerer: Any, prompts: list[list[int]], size: int) -> None:
    model, prompts = answerer.model, sorted(prompts, key=len)
    for start in range(0, len(prompts), size):
        rows = {"input_ids": prompts[start : start + size]}
        batch = answerer.tokenizer.pad(rows, padding_side="left", return_tensors="pt")
        model.generate(**batch.to(model.device), max_new_tokens=NEW_TOKENS, do_sample=False)


def cases(device: str) -> Iterator[Result]:
    import torch

    from launcher.cli.generating.answering import Answerer
    from launcher.cli.generating.prompts import Prompt
    from launcher.cli.generating.sources import of_huggingface
    from launcher.cli.saved_run import huggingface_config
    from launcher.cli.scoring.batches import answer_in_batches
    from launcher.devices.precision import compute_dtype

    answerer = Answerer(of_huggingface(huggingface_config(sft.MODEL)), system=None)
    answerer.load(compute_dtype("auto", torch.device(device)), torch.device(device))
    for name, questions in _questions().items():
        prompts = [answerer.encode(Prompt.asking(text, name)) for text in questions]
        answer_in_batches(answerer, prompts[:16], 2, None)  # warms up both sides
        contenders = {"ours": partial(answer_in_batches, answerer, prompts, NEW_TOKENS, None)}
        for size in PEER_BATCH_SIZES:
            contenders[f"batches of {size}"] = partial(_in_sorted_batches, answerer, prompts, size)
        seconds = alternate(contenders, ROUNDS, warmup_rounds=0)
        ours = seconds.pop("ours")
        best = min(seconds, key=lambda setting: sum(seconds[setting]))
        detail = {"seconds": min(ours)} | {key: min(each) for key, each in seconds.items()}
        ratio = median_ratio(seconds[best], ours)
        yield Result(f"answers to {name}", f"generate, {best}", ratio, detail=detail)
