"""Each label's loss, and whether it is the model's likeliest token. For evaluations only."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.model.inputs.micro_batch import MicroBatch
from launcher.model.loss.output_layer import OutputLayer


def losses_and_hits(chunk: Any, hidden: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """Both in fp32, from one computation of the logits. A hit is 1."""
    labelled, labels = hidden.flatten(0, 1).index_select(0, batch.labelled), batch.labels
    if (layer := chunk.output_layer) is None:
        # This model of transformers gives the logits itself.
        losses = nn.functional.cross_entropy(labelled.float(), labels, reduction="none")
        return losses, (labelled.argmax(dim=1) == labels).float()
    targets = _Judged(layer, labels, labelled.new_empty(len(labels), dtype=torch.float32))
    return layer.sweep(labelled, chunk.output_weight, targets)[0], targets.hits


@dataclass(frozen=True)
class _Judged:
    """Labels for the output layer, which fill `hits` as their losses are computed."""

    layer: OutputLayer
    labels: Tensor
    hits: Tensor

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, labels=self.labels[rows], hits=self.hits[rows])

    def losses_(self, logits: Tensor, weights: Tensor | None) -> Tensor:
        self.hits.copy_(_likeliest(logits, self.layer.group) == self.labels)
        return self.layer.cross_entropy_(logits, self.labels, weights)


def _likeliest(logits: Tensor, group: Any) -> Tensor:
    """Over all tensor ranks. Of equal logits the lowest id wins, as in greedy generation."""
    largest, ids = logits.max(dim=1)
    if group.size() == 1:
        return ids
    # fp32 holds every id exactly.
    own = torch.stack([largest.float(), (ids + group.rank() * logits.shape[1]).float()])
    gathered = own.new_empty(group.size() * len(own), len(ids))
    dist.all_gather_into_tensor(gathered, own, group)
    largest, ids = gathered.view(-1, *own.shape).unbind(1)
    return ids.gather(0, largest.argmax(dim=0, keepdim=True))[0].long()
