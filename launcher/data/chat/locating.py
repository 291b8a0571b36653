"""Finds where each turn lies in a template's output, by position and never by its text.

The conversation is rendered a second time with marks around each turn's text. A turn that is more
than text, such as a tool call, is found by what changes when a plain answer takes its place.
"""

import re
from typing import Any

from launcher.data.chat.template import ANSWER, ChatTemplate, Message, say, shared_start
from launcher.data.readers.records import BadRow

Span = tuple[int, int]
# How much of its header is looked for, to find an answer that has no text.
HEADER_CHARACTERS = 16


def unused_character(text: str) -> str:
    for code in range(0xF0000, 0xF0100):
        if chr(code) not in text:
            return chr(code)
    raise BadRow("the row holds all of the private-use characters from U+F0000 to U+F00FF")


def _shared_end(first: str, second: str) -> int:
    return shared_start(first[::-1], second[::-1])


class TurnPositions:
    def __init__(
        self, template: ChatTemplate, messages: list[Message], tools: list[dict[str, Any]]
    ) -> None:
        self.template, self.messages, self.tools = template, messages, tools
        self.text = template.render(messages, tools)
        # Each message's text without the spaces around it, for those that the template shows.
        self.texts = self._texts_by_marks() or self._texts_by_difference()

    def _texts_by_marks(self) -> dict[int, Span] | None:
        mark = unused_character(self.text)
        marked = []
        for place, message in enumerate(self.messages):
            content = message["content"]
            if core := content.strip():
                before, _, after = content.partition(core)
                content = f"{before}{mark}{place}{mark}{core}{mark}{after}"
            marked.append(message | {"content": content})
        try:
            output = self.template.render(marked, self.tools)
        except BadRow:
            return None
        pieces = re.split(f"{mark}([0-9]+){mark}([^{mark}]*){mark}", output)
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
            if not message["content"].strip():
                continue
            changed = list(self.messages)
            changed[place] = message | {"content": ANSWER}
            before, found, after = self.template.render(changed, self.tools).partition(ANSWER)
            if not found:
                continue
            start, end = len(before), len(self.text) - len(after)
            if not (self.text.startswith(before) and self.text.endswith(after)):
                # Its text changed other parts too, so look for it after the previous turn.
                floor = max((span[1] for span in texts.values()), default=0)
                start = self.text.find(message["content"].strip(), floor)
                end = start + len(message["content"].strip())
                if start < 0:
                    start = shared_start(before, self.text)
                    end = len(self.text) - _shared_end(after, self.text[start:])
                    if message["role"] == "assistant":
                        raise BadRow("the chat template rewrites an answer, so it cannot be found")
            texts[place] = (start, end)
        return texts

    def answers(self) -> dict[int, Span]:
        """Each assistant turn, from after its header through its end-of-turn token."""
        spans = {}
        limit = len(self.text)
        for place in reversed(range(len(self.messages))):
            message = self.messages[place]
            if message["role"] == "assistant":
                is_text = place in self.texts and not message.keys() & {"tool_calls", "thinking"}
                spans[place] = self._plain(place, limit) if is_text else self._built(place, limit)
                limit = spans[place][0]
            elif message["role"] != "system" and place in self.texts:
                limit = min(limit, self.texts[place][0])
        return spans

    def _plain(self, place: int, limit: int) -> Span:
        start, end = self.texts[place]
        content = self.messages[place]["content"]
        leading = content[: len(content) - len(content.lstrip())]
        if self.template.keeps_spaces and self.text.endswith(leading, 0, start):
            start -= len(leading)
        return start, end + self.template.end_of_turn_length(self.text[end:limit])

    def _built(self, place: int, limit: int) -> Span:
        # As the last turn, so that no later one depends on it.
        earlier = self.messages[:place]
        real = self.template.render([*earlier, self.messages[place]], self.tools)
        plain = self.template.render([*earlier, say("assistant", ANSWER)], self.tools)
        before, _, after = plain.rpartition(ANSWER)
        start = shared_start(before, real)
        # Two tokens that begin alike must not be told apart in their middle.
        opening = real.rfind("<", 0, start)
        if (
            opening >= 0
            and (token := self.template.token.match(real, opening))
            and token.end() > start
        ):
            start = opening
        ending = self.template.end_of_turn_length(after)
        end = len(real) - min(len(after) - ending, _shared_end(after, real[start:]))
        if self.text.startswith(real[:end]):
            return start, end
        # What precedes the turn, or the token that ends it, differs when it is not the last.
        body = real[start:end]
        stop = after[:ending] if body.endswith(after[:ending]) else ""
        body = body.removesuffix(stop)
        header = "" if body else real[max(0, start - HEADER_CHARACTERS) : start]
        floor = max((span[1] for at, span in self.texts.items() if at < place), default=0)
        for lead in (header, ""):
            found = self.text.rfind(lead + (body if body or lead else stop), floor, limit)
            if found >= 0:
                end = found + len(lead) + len(body)
                ending = self.template.end_of_turn_length(self.text[end:limit]) if stop else 0
                return found + len(lead), end + ending
        raise BadRow("the chat template shows this turn in a way that cannot be labelled")
