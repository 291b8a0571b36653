"""Finds what the model writes in each assistant turn: all that follows the generation prompt.

The conversation is rendered up to the turn with a generation prompt, and again with the turn as its
last. The difference is then looked up in the whole conversation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from launcher.data.chat.locating import RenderedMessages, Span
from launcher.data.chat.stops import Stops
from launcher.data.chat.template import (
    ANSWER,
    QUESTION,
    THOUGHT_KEYS,
    ChatTemplate,
    Message,
    say,
    shared_end,
    shared_start,
)
from launcher.data.chat.thinking import Prefills, ThinkBlock
from launcher.data.chat.tools import TOOLS_HINT
from launcher.data.readers.records import BadRow

# How much of its header is looked for, where the text before a turn changes with later turns.
HEADER_CHARACTERS = 16
MOST_REMEMBERED_HEADERS = 256


@dataclass(frozen=True)
class Answer:
    """Positions in the whole conversation, in order."""

    # The end of the assistant's header.
    start: int
    # The template's own empty thinking block lies from `block` to `body`.
    block: int
    body: int
    # Before the tokens that close the turn.
    end: int
    prefills: Prefills
    # The body with its thought, where the template drops the thoughts of earlier turns.
    with_thought: str = ""
    # The token that closes this turn, if it is not the one that closes plain answers.
    closed_by: str = ""


@dataclass(frozen=True)
class _LastTurn:
    """A turn as the template shows it at the end of a conversation."""

    # Through the assistant's header.
    history: str
    # Between the header and the thinking block, such as a line break.
    lead_in: str
    body: str
    prefills: Prefills
    closed_by: str


class AnswerFinder:
    def __init__(self, template: ChatTemplate, stops: Stops, think: ThinkBlock) -> None:
        self.template, self.stops, self.think = template, stops, think
        # Rendering each turn apart is slow. Plain answers after the same header lie alike.
        self.by_header: dict[Any, Answer] = {}

    def find(self, whole: RenderedMessages) -> dict[int, Answer]:
        answers = {}
        floor = 0
        for place, message in enumerate(whole.messages):
            if message["role"] == "assistant":
                is_plain = place in whole.texts and len(message) == 2
                answer = self._plain(whole, place) if is_plain else self._built(whole, place, floor)
                answers[place], floor = answer, answer.end
            elif place in whole.texts and message["role"] not in ("system", "developer"):
                floor = max(floor, whole.texts[place][1])
        return answers

    def _plain(self, whole: RenderedMessages, place: int) -> Answer:
        start, end = whole.texts[place]
        header = None
        if place - 1 in whole.texts and (gap := whole.text[whole.texts[place - 1][1] : start]):
            header = (whole.messages[place - 1]["role"], gap, bool(whole.tools))
            header += (repr(whole.variables),)  # type: ignore[assignment]
        if header in self.by_header:
            return replace(_moved(self.by_header[header], start), end=end)
        last = self._as_last_turn(whole, place, whole.messages[place])
        lead = last.body.rpartition(whole.text[start:end].strip())[0]
        body = start - shared_end(lead, whole.text[max(0, start - len(lead)) : start])
        answer = self._at(whole.text, (body, end), last)
        if header and not last.closed_by and len(self.by_header) < MOST_REMEMBERED_HEADERS:
            self.by_header[header] = _moved(answer, -start)
        return answer

    def _built(self, whole: RenderedMessages, place: int, floor: int) -> Answer:
        message = whole.messages[place]
        last = self._as_last_turn(whole, place, message)
        if answer := self._look_up(whole.text, last, floor):
            return answer
        bare = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
        if bare != message:
            answer = self._look_up(whole.text, self._as_last_turn(whole, place, bare), floor)
            if answer:
                return replace(answer, with_thought=last.body, prefills=last.prefills)
        hint = f". {TOOLS_HINT}" if "tool_calls" in message else ""
        raise BadRow(
            f"the chat template shows turn {place + 1} in such a way that its answer cannot "
            f"be located{hint}"
        )

    def _look_up(self, text: str, last: _LastTurn, floor: int) -> Answer | None:
        for body in self._possible_starts(text, last, floor):
            if body >= floor and text.startswith(last.body, body):
                return self._at(text, (body, body + len(last.body)), last)
        return None

    def _possible_starts(self, text: str, last: _LastTurn, floor: int) -> Iterator[int]:
        if text.startswith(last.history):
            yield self.think.empty_at(text, len(last.history + last.lead_in))[1]
            yield self.think.empty_at(text, len(last.history))[1]
            return
        header = (last.history + last.lead_in)[-HEADER_CHARACTERS:]
        if self.template.header and last.history.endswith(self.template.header):
            header = self.template.header + last.lead_in
        found = text.find(header, max(0, floor - len(header) + 1))
        if found >= 0:
            yield self.think.empty_at(text, found + len(header))[1]
        if last.body:
            yield text.find(last.body, floor)

    def _at(self, text: str, body: Span, last: _LastTurn) -> Answer:
        block = body[0] - len(self.think.tags_before(text, body[0]))
        start = block - len(last.lead_in) if text.endswith(last.lead_in, 0, block) else block
        return Answer(start, block, *body, last.prefills, closed_by=last.closed_by)

    def _as_last_turn(self, whole: RenderedMessages, place: int, message: Message) -> _LastTurn:
        earlier = whole.messages[:place]
        if all(other["role"] != "user" for other in earlier):
            # A greeting has no generation prompt, so it is treated as the answer to a question.
            earlier = [*earlier, say("user", QUESTION)]
        text = whole.render([*earlier, message])
        prompt = whole.attempt(earlier, add_generation_prompt=True)
        prefill = self.think.tags_before(prompt, len(prompt))
        header = prompt.removesuffix(prefill)
        if not (header and self.template.has_prompt and text.startswith(header)):
            header = self._header_without_prompt(whole, earlier, text)
        # After a reply, some templates leave it to the model to write its own header.
        own_header = self.template.header
        writes_header = not prefill and earlier[-1]["role"] == "tool"
        writes_header &= text.startswith(own_header, len(header))
        block, body = self.think.empty_at(text, len(header) + len(own_header) * writes_header)
        prefills = Prefills(prefill, written=text[block:body])
        is_closed = self.think.is_closed(prefill)
        if self.think.is_used and (is_closed or not prefill):
            # Only the other mode's prompt can matter.
            mode = self.template.thinking(is_closed)
            other = whole.attempt(earlier, add_generation_prompt=True, **mode)
            tags = self.think.tags_before(other, len(other))
            prefills = prefills._replace(**{"when_on" if is_closed else "when_off": tags})
        written, closed_by = self.stops.split(text[body:])
        return _LastTurn(header, text[len(header) : block], written, prefills, closed_by)

    def _header_without_prompt(
        self, whole: RenderedMessages, earlier: list[Message], text: str
    ) -> str:
        """Where the template has no generation prompt for this place, a plain answer shows it."""
        before = whole.render([*earlier, say("assistant", ANSWER)]).rpartition(ANSWER)[0]
        before = before.removesuffix(self.template.lead)
        before = before.removesuffix(self.think.tags_before(before, len(before)))
        end = shared_start(before, text)
        # Two tokens that begin alike must not be told apart in their middle.
        opening = text.rfind("<", 0, end)
        token = self.template.token.match(text, opening) if opening >= 0 else None
        return text[: opening if token and token.end() > end else end]


def _moved(answer: Answer, by: int) -> Answer:
    return Answer(
        answer.start + by, answer.block + by, answer.body + by, answer.end + by, answer.prefills
    )
