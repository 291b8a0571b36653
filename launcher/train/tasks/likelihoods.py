"""The log-probabilities of requests under the model that is being trained, in any layout."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from megatron.core import parallel_state
from torch import Tensor

from launcher.data.batches.collate import DEFAULT_PADDING_UNIT
from launcher.model.gpt import Gpt
from launcher.model.inputs.micro_batch import IGNORED_LABEL, MicroBatch
from launcher.model.loss.predictions import losses_and_hits
from launcher.schema import Config
from launcher.train.objectives.whole_rows import in_rows
from launcher.train.step.passes import Passes
from launcher.train.tasks.requests import Continuation, Response

# A row's input tokens, and the numbers of the requests that it serves.
Row = tuple[tuple[int, ...], list[int]]
FILLER: Row = ((0,), [])


def responses_to(requests: Sequence[Continuation], passes: Passes) -> list[Response]:
    """Every rank calls it, and gets them all."""
    # The last line takes what is computed for the fillers.
    sums = torch.zeros(len(requests) + 1, 2)
    with passes.uncompiled():
        for batches in _own_steps(requests, passes.state.config):
            found = passes.outputs(batches, _losses_and_misses, are_plain_rows=True)
            for batch, values in zip(batches, found, strict=False):
                sums[batch["requests"]] = values.cpu()
    sums = sums[:-1].to(passes.device)
    passes.state.rank.sum_over_ranks(sums)
    return [(-loss, misses == 0) for loss, misses in sums.tolist()]


def _own_steps(
    requests: Sequence[Continuation], config: Config
) -> Iterator[list[dict[str, Tensor]]]:
    """This replica's micro-batches. All replicas take equally many, of the same shapes."""
    # Choices of one token, such as A to D, have the same input.
    served = defaultdict(list)
    for number, request in enumerate(requests):
        served[request.tokens[:-1]].append(number)
    rows = sorted(served.items(), key=lambda row: -len(row[0]))

    parallel, train = config.parallel, config.train
    replicas, replica = parallel.data_parallel, parallel_state.get_data_parallel_rank()
    count = parallel.pipeline
    if parallel.interleaved_chunks:
        # The interleaved schedule takes only some counts.
        count = train.global_batch_size // (train.micro_batch_size * replicas)
    unit = math.lcm(
        config.dataset.pad_to_multiple_of or DEFAULT_PADDING_UNIT, parallel.width_multiple
    )
    start = 0
    while start < len(rows):
        longest = len(rows[start][0])
        width = longest + -longest % unit
        if config.model.position_embedding == "learned":
            width = longest + -longest % parallel.width_multiple
        # As many tokens as a micro-batch of training may have, so that they fit in memory.
        height = max(1, train.micro_batch_size * config.dataset.seq_length // width)
        height = min(height, math.ceil((len(rows) - start) / (replicas * count)))
        own = rows[start + replica : (start := start + height * count * replicas) : replicas]
        own += [FILLER] * (height * count - len(own))
        yield [_batch(own[at::count], requests, width) for at in range(count)]


def _batch(rows: Sequence[Row], requests: Sequence[Continuation], width: int) -> dict[str, Tensor]:
    """`requests` is [choice, row], and `choices` holds the labels of each."""
    depth = max(1, *(len(numbers) for _, numbers in rows))
    ids = torch.zeros(len(rows), width, dtype=torch.long)
    numbers = torch.full((depth, len(rows)), len(requests))
    choices = torch.full((depth, len(rows), width), IGNORED_LABEL)
    for row, (inputs, served) in enumerate(rows):
        ids[row, : len(inputs)] = torch.tensor(inputs)
        for choice, number in enumerate(served):
            tokens, scored = requests[number]
            numbers[choice, row] = number
            choices[choice, row, len(inputs) - scored : len(inputs)] = torch.tensor(
                tokens[-scored:]
            )
    lengths = torch.tensor([len(inputs) for inputs, _ in rows])
    positions = torch.arange(width).repeat(len(rows), 1)
    return {
        "input_ids": ids,
        "labels": choices[0],
        "position_ids": positions.where(positions < lengths[:, None], 0),
        "lengths": lengths,
        "requests": numbers,
        "choices": choices,
    }


def _losses_and_misses(chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Tensor:
    """[choice, row, 2]: the sum of the losses, and how many labels are not the likeliest token."""
    sums = []
    for labels in batch.batch["choices"]:
        own = labels.take(batch.source).masked_fill_(batch.source < 0, IGNORED_LABEL).t().flatten()
        places = (own != IGNORED_LABEL).nonzero().squeeze(1)
        choice = replace(
            batch, labelled=places.to(hidden.device), labels=own[places].to(hidden.device)
        )
        losses, hits = losses_and_hits(chunk, hidden, choice)
        sums.append(
            torch.stack([in_rows(each, choice).sum(dim=1) for each in (losses, 1 - hits)], 1)
        )
    return torch.stack(sums)
