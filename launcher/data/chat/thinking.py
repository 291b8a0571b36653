"""The thinking block of each answer, and how much of it the generation prompt supplies.

Templates drop earlier thoughts, and all text before a </think>. So they are shown no thought, and
each answer's block is put in afterwards.
"""

import re
from typing import NamedTuple

from launcher.data.chat.template import ANSWER, THOUGHT, ChatTemplate, shared_start
from launcher.data.readers.records import BadRow

LONGEST_EMPTY_BLOCK = 64


class Prefills(NamedTuple):
    """What stands between the assistant's header and an answer without a thought."""

    # In the generation prompt: as the run is set, with thinking on, and with thinking off.
    prompt: str = ""
    when_on: str = ""
    when_off: str = ""
    # In a conversation that ends with the answer.
    written: str = ""


class ThinkBlock:
    def __init__(self, template: ChatTemplate) -> None:
        self.is_used, self.tags = template.has_think_block, template.think_tags
        start, end = re.escape(self.tags.start), re.escape(self.tags.end)
        self.trailing = re.compile(rf"({start}\s*)?({end}\s*)?\Z")
        self.leading = re.compile(rf"(\s*)((?:{start}\s*)?{end}|{start}\s*)(\s*)")
        self.inline = re.compile(rf"\s*{start}(.*?){end}[\r\n]*", re.DOTALL)
        self.first_character_of_tag = re.compile(rf"(?={start}|{end}).")
        found = re.search(rf"({start}\s*){THOUGHT}(\s*{end}\s*){ANSWER}", template.with_thought)
        self.opening, self.closing = found.groups() if found else self.tags[2:4]

    def tags_before(self, text: str, end: int) -> str:
        """The tags of an open or empty block that ends at `end`."""
        floor = max(0, end - LONGEST_EMPTY_BLOCK)
        found = self.trailing.search(text, floor, end) if self.is_used else None
        return found[0] if found else ""

    def is_closed(self, prefill: str) -> bool:
        return self.tags.end in prefill

    def empty_at(self, text: str, start: int) -> tuple[int, int]:
        """Where the template's own empty block lies, if one follows a header ending at `start`."""
        found = self.leading.match(text, start) if self.is_used else None
        if not found:
            return start, start
        # Further line breaks belong to what follows, such as a call.
        spaces = shared_start(found[3], self.closing.partition(self.tags.end)[2])
        return found.start(2), found.end(2) + spaces

    def for_answer(self, thought: str, mode: bool | None, prefills: Prefills) -> tuple[str, int]:
        """The block, and how many of its characters the generation prompt supplies."""
        prefill = prefills.prompt
        if thought:
            prefill = prefills.when_on if self.is_closed(prefill) else prefill
            if self.is_closed(prefill):
                raise BadRow(
                    "the chat template's generation prompt leaves no room for a thought. "
                    "Set dataset.enable_thinking=false to remove thoughts"
                )
            return self._opened(prefill) + thought + self.closing, len(prefill)
        if not prefill and mode is None and self.is_closed(prefills.when_off):
            prefill = prefills.when_off
        written = prefills.written if self.is_closed(prefills.written) else ""
        if written.startswith(prefill or (self.tags.start if mode else "")):
            return written, len(prefill)
        if self.is_closed(prefill):
            return prefill, len(prefill)
        return self._opened(prefill) + (self.tags.empty_closing or self.closing), len(prefill)

    def _opened(self, prefill: str) -> str:
        return self.opening if self.opening.startswith(prefill) else prefill
