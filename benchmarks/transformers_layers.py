"""Fine-tuning on transformers' own layers, in our loop and in a plain one, on the same rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks import sft
from benchmarks.contenders import (
    Step,
    compare,
    compare_memory,
    ours,
    peak_gigabytes,
    race,
    torch_update,
)
from benchmarks.harness import Result

ROUNDS = 6
BATCHINGS = ("one row at a time", "padded", "padding-free")


@contextmanager
def plain_loop(
    device: str, sections: dict[str, Any], batching: str, keeps_freed_memory: bool
) -> Iterator[Step]:
    """On the tokens and labels that we train on. Weights are fp32, and bf16 means autocast."""
    import torch
    from transformers import AutoModelForCausalLM

    from launcher import Config
    from launcher.data.batches.loader import open_data
    from launcher.data.request import DataRequest
    from launcher.engine.on_cpu import keep_freed_memory

    if keeps_freed_memory:
        keep_freed_memory()
    model = AutoModelForCausalLM.from_pretrained(sft.MODEL, dtype=torch.float32).to(device).train()
    update = torch_update(model)
    whole_steps = sections | {"train": sections["train"] | {"micro_batch_size": sft.BATCH}}
    steps = open_data(DataRequest.from_config(Config(**whole_steps))).train_steps()

    def step() -> int:
        (batch,) = next(steps)
        lengths, count = batch["lengths"], (batch["labels"] >= 0).sum().to(device)
        is_real = torch.arange(batch["labels"].shape[1]) < lengths[:, None]
        places: list[Any] = {
            "one row at a time": [(row, slice(length)) for row, length in enumerate(lengths)],
            "padded": [(slice(None), slice(max(lengths)))],
            "padding-free": [is_real],
        }[batching]
        for place in places:
            ids, positions, labels = (
                torch.atleast_2d(batch[key][place]).contiguous().to(device)
                for key in ("input_ids", "position_ids", "labels")
            )
            with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
                loss = model(
                    ids,
                    position_ids=positions if batching == "padding-free" else None,
                    labels=labels,
                    shift_labels=labels,
                    num_items_in_batch=count,
                    use_cache=False,
                ).loss
            update(loss) if place is places[-1] else loss.backward()
        return int(lengths.sum())

    yield step


def cases(device: str) -> Iterator[Result]:
    """Keeping freed memory makes the peer faster and larger, so it does that only when timed."""
    rows = sft.sample_rows(ROUNDS)
    with sft.our_sections(rows, sft.micro_batch(device)) as sections:
        sections["model"]["implementation"] = "transformers"
        peers: dict[str, Any] = {each: (plain_loop, sections, each, True) for each in BATCHINGS}
        costs = race(device, {"ours": (ours, sections), **peers}, ROUNDS)
        our_peak = peak_gigabytes(device, (ours, sections), ROUNDS + 1)
        for batching in BATCHINGS:
            name, case = f"a plain loop, {batching}", "SFT on transformers' layers"
            yield compare(f"{case}, real tokens/s", name, costs["ours"], costs[batching], 1.0)
            peak = peak_gigabytes(device, (plain_loop, sections, batching, False), ROUNDS + 1)
            yield compare_memory(f"{case}, peak memory", name, our_peak, peak, None)
