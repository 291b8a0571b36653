"""One epoch of pretraining text, through Megatron's GPTDataset. Only ranks import this module."""

from functools import cached_property
from types import SimpleNamespace

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import Split

from launcher.data.batches.split import Spans
from launcher.data.storage.indexed import IndexedFile


class SpanReader:
    """Shows GPTDataset each span as a document, so that a split can fall inside a real one."""

    def __init__(self, indexed: IndexedFile, spans: Spans) -> None:
        self.indexed = indexed
        self.spans = spans

    def get(self, span: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        if length is None:
            length = self.spans.lengths[span] - offset
        start = int(self.spans.starts[span]) + offset
        return self.indexed[int(self.spans.documents[span])][start : start + int(length)]


class EpochDataset(GPTDataset):
    """One pass over the spans, in the given order.

    Megatron's own indices shuffle all epochs together, so they depend on the run's length, and it
    caches them by path. These take a moment to compute, and are never stored.
    """

    def __init__(self, reader: SpanReader, order: np.ndarray, seq_length: int) -> None:
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=seq_length,
            # Its pad is no token's id: we mask by position.
            tokenizer=SimpleNamespace(vocab_size=None, pad=-1, eod=None, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
            # Without a blend, the config would announce mock data.
            blend=([reader.indexed.prefix], None),
            split="1,0,0",
        )
        super().__init__(reader, reader.indexed.prefix, order, None, Split.train, config)

    def _build_document_sample_shuffle_indices(self) -> tuple[np.ndarray, np.ndarray, range]:
        lengths = self.dataset.spans.lengths[self.indices]
        ends = np.cumsum(lengths)
        # Neighbouring rows share a token: the last label of one is the first input of the next.
        last = ends[-1] - 1
        firsts = np.append(np.arange(0, last, self.config.sequence_length), last)
        spans = np.searchsorted(ends, firsts, side="right")
        sample_index = np.stack([spans, firsts - (ends - lengths)[spans]], axis=1)
        return self.indices, sample_index, range(len(firsts) - 1)

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row's tokens with the one after it, its spans, and how much of each it holds."""
        tokens, spans = self._query_document_sample_shuffle_indices(index)[:2]
        lengths = self.dataset.spans.lengths[spans]
        lengths[-1] = self.sample_index[index + 1, 1] + 1
        lengths[0] -= self.sample_index[index, 1]
        return tokens[: lengths.sum()], spans, lengths

    def read_range(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same for the inputs from `start` to before `end`, wherever rows begin."""
        first, last = np.searchsorted(self._edges, [start, end], side="right") - 1
        spans, edges = self.indices[first : last + 1], self._edges[first : last + 2]
        taken = edges.clip(start, end + 1)
        offsets, lengths = (taken - edges)[:-1].tolist(), np.diff(taken)
        pieces = map(self.dataset.get, spans, offsets, lengths)
        return np.concatenate(list(pieces), dtype=np.int64), spans, lengths

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.append(0, np.cumsum(self.dataset.spans.lengths[self.indices]))
