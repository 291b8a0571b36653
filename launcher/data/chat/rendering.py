"""A conversation as the template's text, with what is trained and what is a turn's own text."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from launcher.data.chat.conversation import (
    LEADING_THOUGHT,
    Conversation,
    Turn,
    to_json,
    with_tools_as_text,
)
from launcher.data.chat.locating import Span, TurnPositions, unused_character
from launcher.data.chat.template import THINK_CLOSING, THINK_OPENING, ChatTemplate, Message, say
from launcher.data.readers.records import BadRow
from launcher.data.tokenizer import Tokenizer
from launcher.options.dataset import DatasetOptions

TEMPLATE_TEXT = -1
TOOLS_HINT = "Give a tokenizer.chat_template that knows tools, or set dataset.tools_as_text=true"
# What a template puts before an answer that has no thought.
OWN_BLOCK = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")


@dataclass
class Rendered:
    text: str
    # For each character: whether it is trained, and the turn whose text it is, or TEMPLATE_TEXT.
    trained: np.ndarray
    turn: np.ndarray
    system_merged: bool = False

    def splice(self, start: int, end: int, text: str, trained: bool) -> None:
        self.text = self.text[:start] + text + self.text[end:]
        self.trained, self.turn = (
            np.concatenate([values[:start], np.full(len(text), filler, values.dtype), values[end:]])
            for values, filler in ((self.trained, trained), (self.turn, TEMPLATE_TEXT))
        )


class Renderer:
    def __init__(self, tokenizer: Tokenizer, options: DatasetOptions) -> None:
        self.template = ChatTemplate(tokenizer, options.enable_thinking)
        self.enable_thinking = options.enable_thinking
        self.tools_as_text = options.tools_as_text

    def render(self, conversation: Conversation) -> Rendered:
        if self.tools_as_text:
            conversation = with_tools_as_text(conversation)
        turns = conversation.turns
        merged = not self.template.has_system and [t.role for t in turns[:2]] == ["system", "user"]
        if merged:
            turns = [replace(turns[1], text=f"{turns[0].text}\n\n{turns[1].text}"), *turns[2:]]
        turns = [self._with_thought_apart(turn) for turn in turns]
        # Templates with a <think> block drop earlier thoughts, and all text before a </think>.
        # So they are shown neither, and the blocks are put in afterwards.
        shield = "<"
        if self.template.has_think_block and any("think>" in turn.text for turn in turns):
            shield = unused_character(to_json([repr(conversation), *(t.text for t in turns)]))
        layout = self._lay_out(turns, conversation.tools, shield)
        answers = layout.answers()
        self._check_nothing_is_lost(layout, turns, answers)

        size = len(layout.text)
        rendered = Rendered(
            layout.text.replace(shield, "<"),
            np.zeros(size, bool),
            np.full(size, TEMPLATE_TEXT),
            merged,
        )
        for place, (start, end) in layout.texts.items():
            rendered.turn[start:end] = place
        for place, (start, end) in sorted(answers.items(), reverse=True):
            rendered.trained[start:end] = turns[place].trained
            if self.template.has_think_block:
                self._put_thought(rendered, start, turns[place])
        return rendered

    def _with_thought_apart(self, turn: Turn) -> Turn:
        if turn.role != "assistant":
            return turn
        thought = turn.thought.strip("\r\n") if turn.thought.strip() else ""
        if not self.template.has_think_block:
            if thought and not self.template.shows_thoughts:
                text = f"{THINK_OPENING}{thought}{THINK_CLOSING}{turn.text}"
                return replace(turn, text=text, thought="")
            return replace(turn, thought=thought)
        text = turn.text
        if inline := LEADING_THOUGHT.match(text):
            text, written = text[inline.end() :], inline[1].strip("\r\n")
            if written.strip() and thought and written != thought:
                raise BadRow("has one thought inline and another in reasoning_content", turn.origin)
            thought = thought or (written if written.strip() else "")
        return replace(turn, text=text.lstrip("\r\n"), thought=thought)

    def _message(self, turn: Turn, shield: str) -> Message:
        message = say(turn.role, turn.text, **turn.details)
        if turn.role == "assistant" and shield != "<":
            message["content"] = re.sub("<(?=/?think>)", shield, turn.text)
        if turn.calls:
            message["tool_calls"] = list(turn.calls)
        if turn.thought and not self.template.has_think_block:
            message |= {"reasoning_content": turn.thought, "thinking": turn.thought}
        return message

    def _lay_out(
        self, turns: list[Turn], tools: list[dict[str, Any]], shield: str
    ) -> TurnPositions:
        messages = [self._message(turn, shield) for turn in turns]
        try:
            return TurnPositions(self.template, messages, tools)
        except BadRow as problem:
            if not tools and not any(turn.calls or turn.role == "tool" for turn in turns):
                raise
            first_problem = problem
        for adapt in (_with_call_ids, _with_arguments_as_text):
            try:
                return TurnPositions(self.template, adapt(messages), tools)
            except BadRow:
                continue
        raise BadRow(f"{first_problem}. The row uses tools. {TOOLS_HINT}")

    def _check_nothing_is_lost(
        self, layout: TurnPositions, turns: list[Turn], answers: dict[int, Span]
    ) -> None:
        for place, turn in enumerate(turns):
            shown = layout.text[slice(*answers[place])] if place in answers else ""
            if any(not _names(shown, call["function"]) for call in turn.calls):
                raise BadRow(
                    f"the chat template leaves out this tool call. {TOOLS_HINT}", turn.origin
                )
            if turn.text.strip() and place not in layout.texts:
                hint = f". {TOOLS_HINT}" if turn.calls or turn.role == "tool" else ""
                raise BadRow(f"the chat template leaves out this turn's text{hint}", turn.origin)
            if "thinking" in layout.messages[place] and turn.thought.strip() not in shown:
                raise BadRow("the chat template leaves out this turn's thought", turn.origin)
        if layout.tools:
            try:
                ignores_tools = self.template.render(layout.messages) == layout.text
            except BadRow:
                ignores_tools = False
            if ignores_tools:
                raise BadRow(f"the chat template leaves out the tools. {TOOLS_HINT}", "tools")

    def _put_thought(self, rendered: Rendered, start: int, turn: Turn) -> None:
        own = OWN_BLOCK.search(rendered.text, max(0, start - 64), start)
        assert own is not None
        thought = "" if self.enable_thinking is False else turn.thought
        trained = turn.trained and bool(thought or self.enable_thinking)
        opening, closing = self.template.think_tags
        rendered.splice(own.start(), start, opening + thought + closing, trained)


def _names(shown: str, function: dict[str, Any]) -> bool:
    return function["name"] in shown or to_json(function["name"])[1:-1] in shown


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine letters or digits, and others a reply's name."""
    adapted = []
    unanswered: list[tuple[str | None, Message]] = []
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            unanswered = [
                (call.get("id"), call | {"id": f"c{place:05d}{number:03d}"})
                for number, call in enumerate(message["tool_calls"])
            ]
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            ids = [written for written, _ in unanswered]
            wanted = message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        adapted.append(message)
    return adapted


def _with_arguments_as_text(messages: list[Message]) -> list[Message]:
    def adapt(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": to_json(function["arguments"])}}

    return [
        message | {"tool_calls": list(map(adapt, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]
