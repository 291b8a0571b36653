"""What can happen to a source's rows, by the names under which it is counted."""

import re
from collections import Counter
from collections.abc import Iterable

from launcher.data.storage.cache import Facts

# Each is told in a warning.
WARNINGS = {
    "skipped": "skipped as bad",
    "marked_bad": "left out, as `label` or `kto_tag` is false",
    "all_marked": "left out, as every answer is marked as not to be trained",
    "cut": "cut to dataset.seq_length",
    "dropped": "dropped, with no token left to train on",
    "empty": "left out as empty",
    "empty_answer": "with an empty answer",
    "trailing": "with turns after the last answer, which are left out",
    "same_answers": "whose two answers have the same tokens, so that neither can be preferred",
    "differs_earlier": "whose two conversations differ before their last answers, which alone "
    "are scored",
    "other_prompts": "left out, as the two answers are to different prompts",
    "prompt_from_text": "without a prompt, so the common start of the two texts is the user's turn",
    "system_merged": "with the system text put before the first user turn, as the template has "
    "no place for it",
}
# Raise this when the same rows come to give other tokens or labels.
LABELS_VERSION = 2
# A field without effect is counted under this prefix and its name.
UNUSED = "unused:"
MOST_UNUSED_FIELDS = 50
OTHER_FIELDS = "further fields"
LONGEST_NAME = 80


def field_name(path: str) -> str:
    """The same for every turn of every row, and safe to print."""
    name = re.sub(r"\[\d+\]", "[]", path)[:LONGEST_NAME]
    return name if name.isprintable() and name.strip() else repr(name)


class Tally:
    """Counts what happened to rows, with the first example of each thing."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        # About the source as a whole.
        self.remarks: list[str] = []
        self.unused: set[str] = set()

    def add(self, event: str, where: str) -> None:
        self.counts[event] += 1
        self.examples.setdefault(event, where)

    def add_unused(self, paths: Iterable[str], where: str) -> None:
        """Count the fields of one row that have no effect."""
        names = list(dict.fromkeys(map(field_name, paths)))
        for name in names:
            if len(self.unused) < MOST_UNUSED_FIELDS:
                self.unused.add(name)
        for name in dict.fromkeys(n if n in self.unused else OTHER_FIELDS for n in names):
            self.add(UNUSED + name, where)

    def facts(self) -> Facts:
        return {"counts": self.counts, "examples": self.examples, "remarks": self.remarks}
