"""Finds where each message's text lies in a template's output, by position and never by its words.

The conversation is rendered a second time with marks around each text.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from launcher.data.chat.template import ANSWER, ChatTemplate, Message, shared_end, shared_start
from launcher.data.readers.records import BadRow

Span = tuple[int, int]
# Of a long text, only this much of each end is rendered again, as each copy of it costs memory.
END_CHARACTERS = 1 << 16


def unused_character(text: str) -> str:
    for code in range(0xF0000, 0xF0100):
        if chr(code) not in text:
            return chr(code)
    raise BadRow("the row holds all of the private-use characters from U+F0000 to U+F00FF")


def text_of(message: Message) -> str:
    """Without the spaces around it. A tool's reply that is an object has none."""
    content = message["content"]
    return content.strip() if isinstance(content, str) else ""


@dataclass
class RenderedMessages:
    """One conversation as the template shows it."""

    template: ChatTemplate
    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    text: str = field(init=False)
    # By the message's number, for those that the template shows.
    texts: dict[int, Span] = field(init=False)

    def __post_init__(self) -> None:
        self.text = self.render(self.messages)
        self.texts = self._texts_by_marks() or self._texts_by_difference()
        for place, message in enumerate(self.messages):
            if isinstance(message["content"], dict | list) and message["content"]:
                self.texts[place] = self._object_by_difference(place)

    def render(self, messages: list[Message], **variables: Any) -> str:
        return self.template.render(messages, self.tools, **self.variables | variables)

    def attempt(self, messages: list[Message], **variables: Any) -> str:
        return self.template.attempt(messages, self.tools, **self.variables | variables)

    def _with_content(self, place: int, content: Any) -> str:
        changed = list(self.messages)
        changed[place] = changed[place] | {"content": content}
        return self.render(changed)

    def _texts_by_marks(self) -> dict[int, Span] | None:
        mark = unused_character(self.text)
        marked, whole_texts = [], {}
        for place, message in enumerate(self.messages):
            if core := text_of(message):
                before, _, after = message["content"].partition(core)
                if len(core) > 2 * END_CHARACTERS:
                    whole, core = core, core[:END_CHARACTERS] + core[-END_CHARACTERS:]
                    whole_texts[str(place), core] = whole
                message = message | {"content": f"{before}{mark}{place}{mark}{core}{mark}{after}"}
            marked.append(message)
        pieces = re.split(f"{mark}([0-9]+){mark}([^{mark}]*){mark}", self.attempt(marked))
        shown = zip(pieces[1::3], pieces[2::3], strict=True)
        pieces[2::3] = [whole_texts.get((number, core), core) for number, core in shown]
        texts: dict[int, Span] = {}
        position = len(pieces[0])
        for number, core, gap in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            texts.setdefault(int(number), (position, position + len(core)))
            position += len(core) + len(gap)
        del pieces[1::3]
        # A template that looks into the texts may have been misled by the marks.
        return texts if "".join(pieces) == self.text else None

    def _texts_by_difference(self) -> dict[int, Span]:
        texts: dict[int, Span] = {}
        for place, message in enumerate(self.messages):
            if not (core := text_of(message)):
                continue
            before, found, after = self._with_content(place, ANSWER).partition(ANSWER)
            if not found:
                continue
            start, end = len(before), len(self.text) - len(after)
            if not (self.text.startswith(before) and self.text.endswith(after)):
                # Its text changed other parts too, so look for it after the previous turn.
                floor = max((span[1] for span in texts.values()), default=0)
                start = self.text.find(core, floor)
                end = start + len(core)
                if start < 0:
                    start = shared_start(before, self.text)
                    end = len(self.text) - shared_end(after, self.text[start:])
                    if message["role"] == "assistant":
                        raise BadRow("the chat template rewrites an answer, so it cannot be found")
            texts[place] = (start, end)
        return texts

    def _object_by_difference(self, place: int) -> Span:
        emptied = self._with_content(place, type(self.messages[place]["content"])())
        start = shared_start(emptied, self.text)
        end = len(self.text) - shared_end(emptied[start:], self.text[start:])
        # A template that loops over an object, as if it were a list of parts, shows no value.
        if start >= end or not _shows_values(self.text[start:end], self.messages[place]["content"]):
            raise BadRow("the chat template leaves out a tool's reply")
        return start, end


def _shows_values(shown: str, value: Any) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return all(_shows_values(shown, item) for item in items)
    # A template may escape other characters, and spell true and null in its own way.
    word = (
        None if value is None or isinstance(value, bool) else re.search("[A-Za-z0-9]+", str(value))
    )
    return word is None or word[0] in shown
