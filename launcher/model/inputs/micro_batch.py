"""Lays a batch of rows out as this rank's model takes it.

Plain rows stay [rows, width]. Packed rows, and rows of variable length, become one row of samples
end to end; with variable lengths the padding is left out. Context ranks each take two chunks of
every sequence, one early and one late, which evens out their attention work.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.devices.kernels.portable import Segments

IGNORED_LABEL = -100


class Samples(NamedTuple):
    """The sequences of a micro-batch: its rows, or what is packed into them."""

    # [position, row]: which of them each token belongs to.
    numbers: Tensor
    # For each, its last position plus one. 0 for one of padding alone.
    spans: Tensor
    # How many are not padding alone.
    real_count: int


@dataclass(frozen=True)
class MicroBatch:
    # [rows, width], this context rank's share.
    input_ids: Tensor
    position_ids: Tensor
    # Where each of those lies in the loader's flattened batch; -1 for padding that we added.
    source: Tensor
    is_padding: Tensor | None
    # Indices into the flattened [position, row] hidden states, and their labels.
    labelled: Tensor
    labels: Tensor
    segments: Segments | None
    natural_order: Tensor | None
    # As the loader gave it.
    batch: Mapping[str, Tensor]
    # Only where the model asks for them.
    samples: Samples | None = None
    # For multi-token prediction: the same rows one token ahead, two tokens ahead, and so on.
    ahead: tuple["MicroBatch", ...] = ()
    # The inverse of `natural_order`.
    rank_order: Tensor | None = None
    # For each preference pair, how many positions the rejected sample takes from the chosen.
    shared_prompts: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Arranger:
    device: torch.device
    drops_padding: bool
    marks_padding: bool = False
    marks_samples: bool = False
    context_rank: int = 0
    context_ranks: int = 1
    # What a rank's share of a row must divide by.
    share_multiple: int = 1
    needs_equal_lengths: bool = False

    def arrange_step(
        self, batches: Sequence[Mapping[str, Tensor]], tokens_ahead: int = 0
    ) -> list[MicroBatch]:
        length = 0
        if self.needs_equal_lengths and self.drops_padding:
            length = max(sum(self._end_to_end(batch, 0)[1]) for batch in batches)
        return [self._with_ahead(batch, length, tokens_ahead) for batch in batches]

    def _with_ahead(self, batch: Mapping[str, Tensor], shortest: int, depth: int) -> MicroBatch:
        ahead = tuple(self.arrange(batch, shortest, shift) for shift in range(1, depth + 1))
        return replace(self.arrange(batch, shortest), ahead=ahead)

    def arrange(self, batch: Mapping[str, Tensor], shortest: int = 0, shift: int = 0) -> MicroBatch:
        """With a `shift`, each position has the token and label that many further in its sample."""
        rows, width = batch["input_ids"].shape
        if self.drops_padding or "segment_ids" in batch:
            source, lengths = self._end_to_end(batch, shortest)
            segments = Segments(tuple(lengths), self.device)
        else:
            source, lengths, segments = torch.arange(rows * width).view(rows, width), [width], None
        ids, labels, is_real = _shifted(batch, shift)
        whole_source, own = source, torch.arange(source.shape[1])
        natural_order = rank_order = None
        if self.context_ranks > 1:
            shares = [self._share(lengths, rank) for rank in range(self.context_ranks)]
            own = shares[self.context_rank]
            source = source[:, own]
            by_rank = torch.cat(shares)
            natural_order, rank_order = self._send(by_rank.argsort()), self._send(by_rank)

        def take(values: Tensor, padding: int) -> Tensor:
            if segments is None and natural_order is None:
                return values
            return values.take(source).masked_fill_(source < 0, padding)

        labels = take(labels, IGNORED_LABEL).t().flatten()
        labelled = (labels != IGNORED_LABEL).nonzero().squeeze(1)
        samples = None
        if self.marks_samples:
            numbers, spans = _samples(batch, whole_source, lengths)
            by_position = self._send(numbers[:, own].t().contiguous())
            samples = Samples(by_position, self._send(spans), int(spans.count_nonzero()))
        return MicroBatch(
            input_ids=self._send(take(ids, 0)),
            position_ids=self._send(take(batch["position_ids"], 0)),
            source=source,
            is_padding=self._send(~take(is_real, False)) if self.marks_padding else None,
            labelled=self._send(labelled),
            labels=self._send(labels[labelled]),
            segments=segments,
            natural_order=natural_order,
            batch=batch,
            samples=samples,
            rank_order=rank_order,
        )

    def _send(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cpu":
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def _end_to_end(self, batch: Mapping[str, Tensor], shortest: int) -> tuple[Tensor, list[int]]:
        """The source of each position of the one row, and the lengths of its sequences."""
        segment_ids = batch["segment_ids"] if "segment_ids" in batch else _is_real(batch)
        begins = torch.ones_like(segment_ids, dtype=torch.bool)
        begins[:, 1:] = segment_ids[:, 1:] != segment_ids[:, :-1]
        starts = begins.flatten().nonzero().squeeze(1)
        lengths = starts.diff(append=torch.tensor([segment_ids.numel()]))
        if self.drops_padding:
            kept = segment_ids.flatten()[starts] != 0
            kept[0] = True  # a batch of filler rows must still pass through the layers
            starts, lengths = starts[kept], lengths[kept]
        unit = 2 * self.context_ranks if self.context_ranks > 1 else 1
        padded = lengths + -lengths % unit
        padded[-1] += -padded.sum() % (unit * self.share_multiple)
        padded[-1] += max(0, shortest - int(padded.sum()))
        sequence = torch.repeat_interleave(padded)
        within = torch.arange(len(sequence)) - (padded.cumsum(0) - padded)[sequence]
        source = torch.where(within < lengths[sequence], starts[sequence] + within, -1)
        return source[None], padded.tolist()

    def _share(self, lengths: list[int], rank: int) -> Tensor:
        chunks = 2 * self.context_ranks
        sequences = torch.arange(sum(lengths)).split(lengths)
        return torch.cat(
            [each.view(chunks, -1)[[rank, chunks - 1 - rank]].flatten() for each in sequences]
        )


def _is_real(batch: Mapping[str, Tensor]) -> Tensor:
    return torch.arange(batch["input_ids"].shape[1]) < batch["lengths"][:, None]


def _shifted(batch: Mapping[str, Tensor], shift: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens and labels that lie `shift` positions further, and where there are any."""
    ids, labels, is_real = batch["input_ids"], batch["labels"], _is_real(batch)
    if shift == 0:
        return ids, labels, is_real
    is_real = torch.arange(ids.shape[1]) + shift < batch["lengths"][:, None]
    if (segment_ids := batch.get("segment_ids")) is not None:
        is_real &= segment_ids == segment_ids.roll(-shift, dims=1)
    return (
        ids.roll(-shift, dims=1).where(is_real, 0),
        labels.roll(-shift, dims=1).where(is_real, IGNORED_LABEL),
        is_real,
    )


def _samples(
    batch: Mapping[str, Tensor], source: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """The sequence of each position of `source`, and each sequence's span."""
    of_all_rows = torch.tensor(lengths * len(source))
    numbers = torch.repeat_interleave(of_all_rows)
    ends = ((batch["position_ids"] + 1) * _is_real(batch)).take(source) * (source >= 0)
    spans = torch.zeros_like(of_all_rows).scatter_reduce_(0, numbers, ends.flatten(), "amax")
    return numbers.view(source.shape), spans
