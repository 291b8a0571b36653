"""One pass over a source's rows: progress, bad rows, and batches for the tokenizer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from launcher.data import demo
from launcher.data.readers import for_rows, may_be_plain_text, read_file
from launcher.data.readers.fields import Columns
from launcher.data.readers.records import BadRow, Record
from launcher.data.request import DataRequest
from launcher.data.tokenizing.notes import WARNINGS, Tally
from launcher.errors import UserError
from launcher.progress import byte_progress

# Enough to keep the tokenizer's threads busy, and little enough to keep memory flat.
BATCH_CHARACTERS = 1 << 20
BATCH_ROWS = 4096

Item = TypeVar("Item")


class Reading:
    """With no files, it reads the demo."""

    def __init__(self, name: str, files: Sequence[Path], request: DataRequest) -> None:
        self.name, self.files, self.request = name, files, request
        additional = request.finetune.dataset_additional_keys
        self.columns = Columns(request.dataset, request.conversations, additional)
        self.tally = Tally()

    def convert(self, convert: Callable[[Record], Item]) -> Iterator[Item]:
        for record in islice(self.records(), self.request.dataset.max_rows):
            try:
                if isinstance(record.value, BadRow):
                    raise record.value
                item = convert(record)
            except BadRow as problem:
                message = f"{record.where}: {problem}."
                if self.request.dataset.on_bad_row == "error":
                    raise UserError(
                        f"{message} (dataset.on_bad_row=skip skips such rows.)"
                    ) from None
                self.tally.add("skipped", message)
            else:
                yield item

    def records(self) -> Iterator[Record]:
        if not self.files:
            yield from demo.records(self.request.kind)
            return
        try:
            sizes = [path.stat().st_size for path in self.files]
        except OSError as error:
            raise UserError(f"{error.filename}: cannot be read: {error.strerror}.") from None
        given = self.request.dataset
        of_rows = for_rows(given) if any(map(may_be_plain_text, self.files)) else given
        with byte_progress(f"Tokenising {self.name}", sum(sizes)) as show:
            done = 0
            for path, size in zip(self.files, sizes, strict=True):

                def on_progress(position: int, before: int = done) -> None:
                    show(before + position)

                options = given if may_be_plain_text(path) else of_rows
                for record in read_file(path, options, self.columns, on_progress):
                    yield from self._unwrapped(record)
                done += size

    def _unwrapped(self, record: Record) -> Iterable[Record]:
        """The rows inside a wrapper such as {"data": [...]}, or else the record itself."""
        if not (rows := self.columns.rows_inside(row := record.value)):
            return (record,)
        assert isinstance(row, dict)
        self.tally.add_unused((key for key in row if row[key] is not rows), record.where)
        return (Record(f"{record.where}, row {at}", item) for at, item in enumerate(rows, start=1))

    def nothing_left(self) -> UserError:
        counts, examples = self.tally.counts, self.tally.examples
        if counts["dropped"]:
            return UserError(
                f"{self.name}: no row has a token to train on within dataset.seq_length="
                f"{self.request.seq_length}; {counts['dropped']:,} were dropped, the first at "
                f"{examples['dropped']}. Raise dataset.seq_length."
            )
        if counts["skipped"]:
            return UserError(f"{self.name}: every row was skipped. First: {examples['skipped']}")
        for event in ("marked_bad", "all_marked", "other_prompts"):
            if counts[event]:
                return UserError(f"{self.name}: every row was {WARNINGS[event]}.")
        return UserError(f"{self.name}: there is no text in it.")


def batched(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
