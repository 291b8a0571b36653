"""Rows of pretraining text. Counting them needs no Megatron, and reading one does."""

from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from launcher.data.batches.collate import IGNORED, Row
from launcher.data.batches.order import DOCUMENT_STREAM, permutation
from launcher.data.batches.split import Spans
from launcher.data.request import DataRequest
from launcher.data.storage.indexed import IndexedFile

if TYPE_CHECKING:
    from launcher.data.batches.epoch_dataset import EpochDataset


class TextRows:
    def __init__(
        self, tokens: IndexedFile, spans: Spans, request: DataRequest, first_id: int, shuffle: bool
    ) -> None:
        self.spans = spans
        self.first_id = first_id
        self.masks_ends = request.dataset.reset_attention_mask or request.dataset.eod_mask_loss
        self.count = -(-max(int(spans.lengths.sum()) - 1, 0) // request.seq_length)
        self.was_cut = spans.starts + spans.lengths < tokens.lengths[spans.documents]
        self.shuffle = shuffle

        @lru_cache(maxsize=2)
        def dataset(epoch: int) -> "EpochDataset":
            from launcher.data.batches.epoch_dataset import EpochDataset, SpanReader

            size = len(spans.lengths)
            order = np.arange(size)
            if shuffle:
                order = permutation(size, request.train.seed, DOCUMENT_STREAM, epoch)
            return EpochDataset(SpanReader(tokens, spans), order, request.seq_length)

        self.dataset = dataset
        if request.dataset.workers:
            # Before the fork, so that the workers import nothing.
            import_module("launcher.data.batches.epoch_dataset")

    def __len__(self) -> int:
        return self.count

    def row(self, epoch: int, index: int) -> list[Row]:
        tokens, spans, lengths = self.dataset(epoch if self.shuffle else 0).read(index)
        labels = tokens[1:].copy()
        if len(spans) > 1:
            # What follows a cut is not what followed in the text.
            last_inputs = np.cumsum(lengths[:-1]) - 1
            labels[last_inputs if self.masks_ends else last_inputs[self.was_cut[spans[:-1]]]] = (
                IGNORED
            )
        lengths[-1] -= 1
        if not lengths[-1]:
            spans, lengths = spans[:-1], lengths[:-1]
        return [Row(tokens[:-1], labels, lengths, self.first_id + self.spans.documents[spans])]
