"""One entry of `dataset.path`, as tokens on disk."""

import logging
from dataclasses import dataclass, field

from launcher.data.cache import Facts
from launcher.data.indexed import IndexedFile

logger = logging.getLogger(__name__)

NOTES = {
    "skipped": "skipped as bad",
    "cut": "cut to dataset.seq_length",
    "dropped": "dropped, with no token left to train on",
    "empty": "left out as empty",
    "empty_answer": "with an empty answer",
    "trailing": "with turns after the last answer, which are left out",
    "system_merged": "with the system text put before the first user turn, as the template has "
    "no place for it",
}


@dataclass(frozen=True)
class Source:
    name: str
    tokens: IndexedFile
    fingerprint: str
    facts: Facts
    # Conversations only. The labels are unshifted.
    labels: IndexedFile | None = None
    additional: dict[str, IndexedFile] = field(default_factory=dict)

    def count(self, event: str) -> int:
        return self.facts.get("counts", {}).get(event, 0)

    def warn(self) -> None:
        """Tell the user of rows that were changed or left out."""
        for event, text in NOTES.items():
            if count := self.count(event):
                rows = f"{count:,} row{'s' * (count > 1)}"
                first = self.facts["examples"][event].removesuffix(".")
                logger.warning("%s: %s %s. First: %s.", self.name, rows, text, first)
        for remark in self.facts.get("remarks", ()):
            logger.warning("%s: %s", self.name, remark)
