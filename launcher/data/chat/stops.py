"""How a template closes an answer, and so at which tokens generation must stop."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from launcher.data.chat.template import (
    ANSWER,
    ARGUMENT,
    QUESTION,
    THOUGHT,
    ChatTemplate,
    say,
    shared_start,
)
from launcher.data.source import Source
from launcher.data.tokenizing.tokenizer import Tokenizer
from launcher.errors import UserError


class Ending(NamedTuple):
    # Where the trained part of the template's text ends.
    end: int
    # The token that stops generation. It is empty where the assistant goes on.
    stop: str
    # The template does not write that token there, so it has to be added.
    is_missing: bool = False


class Closing(NamedTuple):
    """The text after an answer through the token that stops it. Empty if there is no such token."""

    text: str = ""
    stop: str = ""


class Stops:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.eos = template.special_tokens.get("eos_token", "")
        before, _, self.after_last = template.one_round.rpartition(ANSWER)
        two_rounds = template.attempt([say("user", QUESTION), say("assistant", ANSWER)] * 2)
        after_first = two_rounds.partition(ANSWER)[2].partition(QUESTION)[0] or self.after_last
        # The first of these closes the question.
        self.header_tokens = template.token.findall(before.partition(QUESTION)[2])[1:]
        shared = shared_start(after_first, self.after_last)
        last, earlier = (self._closing(text, shared) for text in (self.after_last, after_first))
        # gpt-oss closes earlier answers with the token that also closes a thought.
        if earlier.stop in template.with_thought.partition(THOUGHT)[2].partition(ANSWER)[0]:
            earlier = Closing()
        # GLM has no end-of-turn token: the model stops by writing the next role's header.
        self.stops_at_header = bool(earlier.stop) and not self.after_last.strip()
        # A token that follows each of several calls is part of the call, and stops nothing.
        two_calls = template.probe_call(count=2).partition(ARGUMENT)[2]
        self.between_calls = two_calls.rpartition(ARGUMENT)[0]
        call = self._closing_of_call()

        self.of_answer = last.stop or earlier.stop or self.eos
        self.of_call = call.stop or self.of_answer
        if not self.of_answer:
            raise template.refusal(
                "it does not end an answer with a token of this tokenizer, and the tokenizer has "
                "no eos_token. Give the tokenizer.path that the template was written for"
            )
        self.falls_back_on_eos = not (last.stop or earlier.stop)
        self.closings = sorted(
            (closing for closing in {last, earlier, call} if closing.stop),
            key=lambda closing: -len(closing.text),
        )
        self.tokens = list(dict.fromkeys([self.of_answer, *(c.stop for c in (earlier, call))]))
        self.tokens = [token for token in self.tokens if token]

    def ids(self) -> list[int]:
        """Of every token that ends an answer or a call. That of a last answer comes first."""
        added = self.template.added_tokens
        return [added[token] for token in self.tokens if token in added]

    def at_end_of(self, text: str) -> str:
        """The token with which a row's own text ends an answer, if it does."""
        tail = text.rstrip()
        return next(
            (stop for stop in (self.of_answer, self.eos) if stop and tail.endswith(stop)), ""
        )

    def split(self, last_turn: str) -> tuple[str, str]:
        """A conversation's last turn without what closes it, and the token that does if unusual."""
        if last_turn.endswith(self.after_last) and (self.after_last or self.stops_at_header):
            return last_turn.removesuffix(self.after_last), ""
        token = self._last_token(last_turn) if self.after_last.strip() else ""
        if token in self.between_calls:
            return last_turn, ""
        return last_turn.rstrip().removesuffix(token), token

    def ending(self, text: str, end: int, calls: bool, goes_on: bool, unusual: str) -> Ending:
        """For an answer that ends at `end`. With `goes_on`, the assistant has the next turn too."""
        start = _SPACES.match(text, end).end()  # type: ignore[union-attr]
        own = [Closing(unusual, unusual)] if unusual in self.template.added_tokens else []
        for closing in self.closings + own:
            if text.startswith(closing.text, start):
                return Ending(start + len(closing.text), closing.stop)
        if goes_on and (self.stops_at_header or not self.template.token.match(text, end)):
            return Ending(end, "")
        end = start if self.stops_at_header and start == len(text) else end
        return Ending(end, self.of_call if calls else self.of_answer, is_missing=True)

    def _closing(self, following: str, shared: int) -> Closing:
        """Only the first `shared` characters follow every answer, wherever it stands."""
        token, closing, end = self.template.token, Closing(), 0
        found = token.match(following) or token.search(following, 0, shared)
        while found:
            name = found[1]
            # With a line break before it, a further token closes the text and not the turn.
            is_apart = found[0] != name or found.end() > shared
            if end and (is_apart or (name in self.header_tokens and name != self.eos)):
                break
            end = found.end()
            if name in self.template.added_tokens:
                closing = Closing(following[:end].strip(), name)
            found = None if name == self.eos else token.match(following, end)
        return closing

    def _closing_of_call(self) -> Closing:
        """Where a call has a stop token of its own."""
        alone = self.template.probe_call()
        if self.stops_at_header and alone:
            answered = self.template.probe_call([say("tool", ANSWER, tool_call_id="c00000000")])
            found = self.template.token.match(answered, len(alone))
            token = found[1] if found and answered.startswith(alone) else ""
        else:
            token = self.split(alone)[1]
        return Closing(token, token) if token in self.template.added_tokens else Closing()

    def _last_token(self, text: str) -> str:
        tail = text.rstrip()[-_LONGEST_TOKEN:]
        tokens = self.template.token.findall(tail)
        return str(tokens[-1]) if tokens and tail.endswith(tokens[-1]) else ""


_SPACES = re.compile(r"\s*")
_LONGEST_TOKEN = 128


def trained_stop_ids(sources: Iterable[Source], tokenizer: Tokenizer) -> list[int]:
    """The ids of the stop tokens that these conversations train. Plain text has none."""
    ids: set[int] = set()
    for source in sources:
        if "stop_ids" in source.facts:
            ids.update(source.facts["stop_ids"])
        elif source.labels is not None:
            # Indexed files come without a record of them.
            try:
                possible = Stops(ChatTemplate.of(tokenizer)).ids()
            except UserError:
                possible = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
            ids.update(token for token in possible if token in source.labels.values)
    return sorted(ids)
