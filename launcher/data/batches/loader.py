"""The micro-batches of a run, for one data-parallel rank."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from launcher.data.batches.collate import Arrays, Rows, collate, filler_like
from launcher.data.batches.course import Course
from launcher.data.batches.cuts import RowKey
from launcher.data.batches.order import Order
from launcher.data.batches.positions import Bookmark, Extent
from launcher.data.batches.sample_rows import SampleRows
from launcher.data.batches.split import evenly_spaced, split_samples, split_tokens
from launcher.data.batches.text_rows import TextRows
from launcher.data.batches.workers import Workers
from launcher.data.request import DataRequest
from launcher.data.source import Source
from launcher.data.sources import open_sources
from launcher.data.storage.cache import digest
from launcher.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from launcher.errors import UserError, first_few
from launcher.options.dataset import PARTS

if TYPE_CHECKING:
    import torch

Batch: TypeAlias = dict[str, "torch.Tensor"]


class RowAddress(NamedTuple):
    part: str
    source: str
    index_in_part: int


# The rows of a step that takes no place in the order of training. Fillers complete it.
ListedStep: TypeAlias = Sequence[RowAddress]


class RowDocuments(NamedTuple):
    """The documents in a row: by their ids over all sources, and by their numbers in its own."""

    source: str
    ids: list[int]
    numbers: list[int]


class Corpus(NamedTuple):
    """A run's tokens on disk, before they are split and ordered."""

    tokenizer: Tokenizer
    sources: list[Source]


def open_corpus(request: DataRequest, build: bool = True, warn: bool = True) -> Corpus:
    """The slow part of opening the data, which needs no Megatron.

    With `build`, files that are not in the cache yet are read and tokenised.
    """
    tokenizer = load_tokenizer(request.tokenizer, request.dataset.cache_dir)
    sources = open_sources(request, tokenizer, build, warn)
    for source in sources if build and warn else ():
        source.warn()
    return Corpus(tokenizer, sources)


def open_data(request: DataRequest, build: bool = True) -> "Data":
    """With `build`, files that are not in the cache yet are read and tokenised."""
    return Data(request, *open_corpus(request, build))


def _weights(source: Source, split: Sequence[float]) -> list[float]:
    """A part that has files of its own takes no share of those to train on."""
    if source.part != "train":
        return [part == source.part for part in PARTS]
    weights = dict(zip(PARTS, split, strict=True))
    for part in source.own_parts:
        weights["train"] += weights[part]
        weights[part] = 0
    return list(weights.values())


class Data:
    def __init__(self, request: DataRequest, tokenizer: Tokenizer, sources: list[Source]) -> None:
        self.request = request
        self.tokenizer = tokenizer
        self.sources = sources
        self.pad_id = tokenizer.pad_id if tokenizer.pad_id < request.vocab_size else 0
        self.parts: dict[str, dict[str, Rows]] = {part: {} for part in PARTS}
        self.source_of: dict[Rows, Source] = {}
        split = request.dataset.split
        first_id = 0
        for source in self.sources:
            self._add(source, _weights(source, split), first_id)
            first_id += source.row_count
        self.training = list(self.parts["train"].values())
        self.order = Order([len(rows) for rows in self.training], request)
        self.course = Course(self.order, self.training, self._extents(), request)
        self.steps_per_epoch = self.order.epoch_size / request.train.global_batch_size
        trained = [source for source in sources if source.part == "train"]
        groups = trained, sources[len(trained) :]
        self.fingerprint = digest([[source.fingerprint for source in group] for group in groups])
        self.description = self._describe(trained)
        self._fork_workers()

    @property
    def total_steps(self) -> int:
        return self.course.total_steps

    def go_on_from(self, bookmark: Bookmark) -> None:
        """Takes up the data where a checkpoint left it."""
        self.course = Course(self.order, self.training, self.course.extents, self.request, bookmark)
        # The workers know only the course that they were forked with.
        self.close()
        self._fork_workers()

    def _fork_workers(self) -> None:
        count = self.request.dataset.workers
        self.workers = Workers(self._load_step, count) if count else None

    def _extents(self) -> list[Extent]:
        kind, extents = self.request.kind, []
        paths = self.request.dataset.paths or ("demo",)
        for (name, rows), path in zip(self.parts["train"].items(), paths, strict=False):
            content, place = digest([kind, self.source_of[rows].fingerprint]), digest([kind, path])
            sizes = rows.units, rows.tokens, len(rows), rows.row_length
            extents.append(Extent(name, content, place, *sizes))
        return extents

    def _add(self, source: Source, weights: Sequence[float], first_id: int) -> None:
        parts: dict[str, Rows]
        if self.request.conversations:
            parts = {
                part: SampleRows(source, samples, self.request, first_id)
                for part, samples in split_samples(source.row_count, weights).items()
            }
        else:
            shuffle = not self.request.dataset.no_shuffle
            parts = {
                part: TextRows(
                    source.tokens, spans, self.request, first_id, shuffle and part == "train"
                )
                for part, spans in split_tokens(source.tokens.lengths, weights).items()
            }
        if weights[0] and not parts["train"]:
            raise UserError(f"dataset.split: leaves nothing of {source.name} to train on.")
        for part, rows in parts.items():
            if rows:
                self.parts[part][source.entry or source.name] = rows
                self.source_of[rows] = source

    def _describe(self, sources: list[Source]) -> str:
        names = first_few(source.name for source in sources)
        count = sum(source.row_count for source in sources)
        tokens = sum(len(source.tokens.values) for source in sources)
        rows = ", ".join(self._describe_part(part) for part in PARTS if self.parts[part])
        return f"{names}: {count:,} {self.document_noun}, {tokens:,} tokens; rows: {rows}"

    def _describe_part(self, part: str) -> str:
        sizes = list(map(len, self.parts[part].values()))
        scored = sum(min(size, self.request.train.most_evaluated_rows) for size in sizes)
        share = f"{scored:,} of " if part != "train" and scored < sum(sizes) else ""
        return f"{share}{sum(sizes):,} {part}"

    @property
    def document_noun(self) -> str:
        return self.request.kind if self.request.conversations else "documents"

    def train_steps(self, first_sample: int = 0) -> Iterator[list[Batch]]:
        """This rank's micro-batches for each step, without end."""
        return self.load(self.samples_of_steps(first_sample))

    def samples_of_steps(self, first_sample: int) -> Iterator[range]:
        sizes, start = self.request.train.batch_sizes, first_sample
        # Not 0 if a resume has changed the batch.
        shift = self.course.samples_after(0)
        while True:
            yield range(start, start := start + sizes.after_rows(start - shift))

    def documents_of(self, samples: range) -> list[RowDocuments]:
        """What these places in the order of training hold, over all ranks."""
        names, found = list(self.parts["train"]), []
        for source, epoch, index in map(self.course.locate, samples):
            rows = self.training[source]
            ids = rows.row(epoch, index)[0].document_ids
            found.append(RowDocuments(names[source], ids.tolist(), (ids - rows.first_id).tolist()))
        return found

    def evaluation_steps(self, part: Literal["validation", "test"]) -> dict[str, list[list[Batch]]]:
        """For each source, the steps that hold at most `eval_rows` rows from all over its part."""
        chosen = {name: self.evaluated_rows(part, name) for name in self.parts[part]}
        return {name: list(self.load(self.in_steps(rows))) for name, rows in chosen.items() if rows}

    def evaluated_rows(self, part: str, source: str) -> list[RowAddress]:
        size = len(self.parts[part][source])
        count = min(size, self.request.train.most_evaluated_rows)
        return [RowAddress(part, source, index) for index in evenly_spaced(count, size).tolist()]

    def trained_rows(self) -> Iterator[RowAddress]:
        """Each row that the run trains on after its last change, in the order of first use."""
        names, unseen = list(self.parts["train"]), self.order.rows
        is_seen = [bytearray(len(rows)) for rows in self.training]
        course = self.course
        for sample in range(
            course.start.stage.first_sample, course.samples_after(self.total_steps)
        ):
            source, _, index = course.locate(sample)
            assert isinstance(index, int), "rows that a frozen model scores are not packed"
            if not is_seen[source][index]:
                is_seen[source][index], unseen = True, unseen - 1
                yield RowAddress("train", names[source], index)
            if not unseen:
                return

    def in_steps(self, rows: Sequence[RowAddress]) -> list[ListedStep]:
        size = self.request.train.global_batch_size
        return [rows[at : at + size] for at in range(0, len(rows), size)]

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
            self.workers = None

    def load(self, tasks: Iterable[range | ListedStep]) -> Iterator[list[Batch]]:
        """This rank's micro-batches for each step. One of training is a range of samples."""
        import torch

        for step in self.workers.map(tasks) if self.workers else map(self._load_step, tasks):
            yield [
                {key: torch.from_numpy(value) for key, value in arrays.items()} for arrays in step
            ]

    def _load_step(self, task: range | ListedStep) -> list[Arrays]:
        request = self.request
        size = request.train.micro_batch_size
        rows_in_step = len(task) if isinstance(task, range) else request.train.global_batch_size
        batches = []
        for start in range(request.data_rank * size, rows_in_step, request.data_ranks * size):
            places = list(map(self._locate, task[start : start + size]))
            fillers = [(self._locate(task[0])[0], 0, 0) for _ in range(size - len(places))]
            with self._unchanged(part for part, _, _ in places + fillers):
                rows = [row for part, epoch, key in places for row in part.row(epoch, key)]
                rows += [filler_like(row) for part, *at in fillers for row in part.row(*at)]
                batches.append(collate(rows, request, self.pad_id))
        return batches

    def _locate(self, row: int | RowAddress) -> tuple[Rows, int, RowKey]:
        """The rows that hold it, its epoch and its index. A number is a place in training."""
        if isinstance(row, RowAddress):
            return self.parts[row.part][row.source], 0, row.index_in_part
        source, epoch, index = self.course.locate(row)
        return self.training[source], epoch, index

    @contextmanager
    def _unchanged(self, parts: Iterable[Rows]) -> Iterator[None]:
        """Checks their files before a read, for a cut, and after it, for what was read."""
        sources = [self.source_of[part] for part in dict.fromkeys(parts)]
        for source in sources:
            source.check_unchanged()
        try:
            yield
        finally:
            for source in sources:
                source.check_unchanged()
