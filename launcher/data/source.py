"""One entry of `dataset.path`, as tokens on disk."""

import logging
from dataclasses import dataclass, field

from launcher.data.storage.cache import Facts
from launcher.data.storage.indexed import IndexedFile
from launcher.data.tokenizing.notes import UNUSED, WARNINGS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    name: str
    tokens: IndexedFile
    fingerprint: str
    facts: Facts
    # Conversations only. The labels are unshifted.
    labels: IndexedFile | None = None
    additional: dict[str, IndexedFile] = field(default_factory=dict)
    # Only a source of the training part is split further.
    part: str = "train"
    # The entry of `dataset.path` that it comes from, and the parts that have their own files there.
    entry: str | None = None
    own_parts: tuple[str, ...] = ()
    # Of each .bin and .idx, by its name, as it was when it was opened.
    checksums: dict[str, str] = field(default_factory=dict)
    # Sequences 2i and 2i + 1 are one row where this is 2.
    samples_in_row: int = 1

    @property
    def row_count(self) -> int:
        """Its documents, conversations or pairs."""
        return len(self.tokens) // self.samples_in_row

    def check_unchanged(self) -> None:
        for column in (self.tokens, self.labels, *self.additional.values()):
            for file in () if column is None else column.mapped:
                file.check_unchanged(self.checksums[file.path.name])

    def count(self, event: str) -> int:
        return self.facts.get("counts", {}).get(event, 0)

    def unused_fields(self) -> list[str]:
        """Each field that has no effect, with its count and its first place."""
        return [
            f"{event.removeprefix(UNUSED)} ({_rows(count)}, first: {self.facts['examples'][event]})"
            for event, count in self.facts.get("counts", {}).items()
            if event.startswith(UNUSED)
        ]

    def warn(self) -> None:
        """Tell the user of rows that were changed or left out, and of fields without effect."""
        for event, text in WARNINGS.items():
            if count := self.count(event):
                first = self.facts["examples"][event].removesuffix(".")
                logger.warning("%s: %s %s. First: %s.", self.name, _rows(count), text, first)
        if unused := self.unused_fields():
            logger.warning("%s: these fields are not used: %s.", self.name, "; ".join(unused))
        for remark in self.facts.get("remarks", ()):
            logger.warning("%s: %s", self.name, remark)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count > 1)}"
