"""Calls transformers' model on samples, in one of the few ways that the probes choose between."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class PlainHead(NamedTuple):
    """An output layer that ours can stand in for: a matrix, a factor, and then a tanh."""

    scale: float
    soft_cap: float | None


class _HeadReachedError(Exception):
    """Leaves the model's forward before it makes any logits."""


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@dataclass
class Runner:
    """Outputs are the hidden states that a plain head takes, or without one the logits."""

    model: Any
    head: PlainHead | None = None
    # How many tokens of several samples may share a row. 0: samples are never packed.
    row_length: int = 0
    # Whether the model's loss has a term beside cross-entropy.
    adds_loss: bool = False

    def call(self, ids: Tensor, **arguments: Any) -> Any:
        return self.model(input_ids=ids, use_cache=False, return_dict=True, **arguments)

    def outputs(self, ids: Tensor, **arguments: Any) -> Tensor:
        """[row, position, value]"""
        if self.head is None:
            return self.call(ids, **arguments).logits
        found = []

        def stop(hidden: Tensor) -> None:
            found.append(hidden)
            raise _HeadReachedError

        head = self.model.get_output_embeddings()
        with replaced_forward(head, stop), suppress(_HeadReachedError):
            self.call(ids, **arguments)
        return found[0] if self.head.scale == 1 else found[0] * self.head.scale

    def with_added_loss(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the model's loss if its cross-entropy were 0."""
        own = self.model.loss_function
        self.model.loss_function = lambda *_, **__: torch.zeros((), device=ids.device)
        try:
            output = self.call(ids, labels=ids)
        finally:
            self.model.loss_function = own
        return output.logits, output.loss

    def packed(self, rows: Sequence[Sequence[Tensor]]) -> Iterator[Tensor]:
        """Each sample's outputs. transformers sees a new sample where the positions start again."""
        width = max(sum(map(len, row)) for row in rows)
        filled = [[*row, row[0].new_zeros(width - sum(map(len, row)))] for row in rows]
        ids = torch.stack([torch.cat(row) for row in filled])
        positions = torch.cat([torch.arange(len(each)) for row in filled for each in row])
        positions = positions.view(ids.shape).to(ids.device, non_blocking=True)
        for row, outputs in zip(filled, self.outputs(ids, position_ids=positions), strict=True):
            yield from outputs.split(list(map(len, row)))[:-1]

    def apart(self, samples: Sequence[Tensor]) -> list[Tensor]:
        """Each sample's outputs, as if it were alone. Rows of one length go through together."""
        rows: list[list[int]] = []
        room = 0
        for number, sample in enumerate(samples):
            if len(sample) > room:
                rows.append([])
                room = self.row_length
            rows[-1].append(number)
            room -= len(sample)
        batches = defaultdict(list)
        for row in rows:
            length = sum(len(samples[number]) for number in row)
            # A row that is nearly full loses little by being padded.
            is_full = len(row) > 1 and 8 * length >= 7 * self.row_length
            batches[len(row) > 1, self.row_length if is_full else length].append(row)
        found: dict[int, Tensor] = {}
        for (is_packed, _), batch in batches.items():
            tokens = [[samples[number] for number in row] for row in batch]
            outputs: Any = (
                self.packed(tokens) if is_packed else self.outputs(torch.stack([*chain(*tokens)]))
            )
            found.update(zip(chain(*batch), outputs, strict=True))
        return [found[number] for number in range(len(samples))]
