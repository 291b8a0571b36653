"""Rows of pretraining text. Counting them needs no Megatron, and reading one does."""

from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from launcher.data.batches.collate import IGNORED, Row
from launcher.data.batches.cuts import RowKey, TokenCut, TokenRanges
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
        # The last token is no row's input.
        self.units = self.tokens = max(int(spans.lengths.sum()) - 1, 0)
        self.row_length = request.seq_length
        self.was_cut = spans.starts + spans.lengths < tokens.lengths[spans.documents]
        self.seed = request.train.seed if shuffle else None

        @lru_cache(maxsize=2)
        def dataset(epoch: int, seed: int | None) -> "EpochDataset":
            from launcher.data.batches.epoch_dataset import EpochDataset, SpanReader

            size = len(spans.lengths)
            order = np.arange(size)
            if seed is not None:
                order = permutation(size, seed, DOCUMENT_STREAM, epoch)
            return EpochDataset(SpanReader(tokens, spans), order, request.seq_length)

        self.dataset = dataset
        if request.dataset.workers:
            # Before the fork, so that the workers import nothing.
            import_module("launcher.data.batches.epoch_dataset")

    def __len__(self) -> int:
        return len(self.cut(self.row_length))

    def cut(self, row_length: int) -> TokenCut:
        return TokenCut(self.tokens, row_length)

    def row(self, epoch: int, key: RowKey) -> list[Row]:
        assert not isinstance(key, np.ndarray)
        seed = key.seed if isinstance(key, TokenRanges) else self.seed
        dataset = self.dataset(0 if seed is None else epoch, seed)
        if not isinstance(key, TokenRanges):
            return [self._row_of(*dataset.read(key))]
        # Each piece keeps its own last label, and the next is a new document to the masks.
        pieces = [self._row_of(*dataset.read_range(*each)) for each in key.ranges]
        fields = ("input_ids", "labels", "segment_lengths", "document_ids")
        inputs, labels, lengths, ids = (
            np.concatenate([getattr(each, name) for each in pieces]) for name in fields
        )
        return [Row(inputs, labels, lengths, ids)]

    def _row_of(self, tokens: np.ndarray, spans: np.ndarray, lengths: np.ndarray) -> Row:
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
        return Row(tokens[:-1], labels, lengths, self.first_id + self.spans.documents[spans])
