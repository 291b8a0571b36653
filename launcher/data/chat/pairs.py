"""A preference row, in any of the usual forms, as two conversations."""

import os
import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from launcher.data.chat.conversation import (
    Conversation,
    alpaca_prompt,
    as_turns_if_transcript,
    conversation_of,
    history_of,
    one_side,
    turn_list,
)
from launcher.data.chat.template import ChatTemplate
from launcher.data.chat.turns import ROLES, Turn, TurnReader, as_list
from launcher.data.readers.fields import ANSWER_FIELDS, SWIFT_ANSWERS, Fields, is_empty
from launcher.data.readers.json_files import parse_json
from launcher.data.readers.records import BadRow

# The fields that may hold the prompt, each with its `dataset.format`. The first one is taken.
PROMPT_FIELDS = {
    "prompt": "messages",
    "conversations": "sharegpt",
    "messages": "messages",
    "instruction": "alpaca",
    "question": "auto",
    "query": "auto",
    "input": "alpaca",
}
# Beside one answer, SFT takes these before a `prompt`.
SFT_FIELDS = ("messages", "conversations", "instruction")
CONTENT_KEYS = ("content", "value", "text", "parts", "message", "tool_calls", "function_call")
# A message or a list of them, as a table's cell holds it. Other JSON may have a role too.
WRITTEN_MESSAGES = re.compile(
    rf"""\s*(\[\s*)?\{{(?=.*?["']({"|".join(CONTENT_KEYS)})["']\s*:)"""
    rf""".*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""",
    re.DOTALL,
)


class OtherPromptsError(BadRow):
    """The two answers are to different questions, so neither is preferred to the other."""


@dataclass(frozen=True)
class Pair:
    chosen: Conversation
    rejected: Conversation
    # What was done to the row, by the names in `launcher.data.tokenizing.notes`.
    events: tuple[str, ...]


def answer_fields(fields: Fields) -> tuple[str, str] | None:
    """The names of the row's two answers, if it has a field for either."""
    present = [names for names in ANSWER_FIELDS if any(map(fields.has, names))]
    filled = [names for names in present if any(map(fields.peek, names))]
    swift = [names for names in SWIFT_ANSWERS if all(map(fields.peek, names))]
    whole = [names for names in filled if fields.has(names[0])]
    return next(iter(whole + swift + filled + present), None)


def read_pair(fields: Fields, names: tuple[str, str], template: ChatTemplate) -> Pair:
    fields.refuse_media()
    reader, events = TurnReader(template, fields), []
    chosen, rejected = (_turns(fields, name, "assistant", reader) for name in names)
    prompt: list[Turn]
    if names in SWIFT_ANSWERS and _has_question(chosen):
        name, prompt = names[0], []
        rejected = _rejected_of_swift(chosen, rejected, fields, names[1])
    else:
        name, prompt = _prompt(fields, reader)
    are_whole = [
        _has_question(turns) and turns[-1].role == "assistant" for turns in (chosen, rejected)
    ]
    if any(are_whole) and not (_has_question(chosen) and _has_question(rejected)):
        whole, bare = map(fields.label, names if are_whole[0] else reversed(names))
        raise BadRow(f"holds a whole conversation, but {bare} only an answer", whole)
    if all(are_whole) and prompt:
        prompt = _unless_repeated(prompt, chosen, fields, name, reader)
    elif len(prompt) > len(chosen) and _said(prompt[-len(chosen) :]) == _said(chosen):
        # Some sets repeat the chosen conversation as `messages`.
        prompt = prompt[: -len(chosen)]
    prompt, (chosen, rejected) = as_turns_if_transcript(prompt, [chosen, rejected], fields)
    is_now = fields.columns.is_read_as_now
    are_texts = all(isinstance(fields.peek(side), str) for side in names)
    if is_running_text := not prompt and are_texts and len(chosen) == len(rejected) == 1:
        prompt, chosen, rejected = _split_common_start(chosen[0], rejected[0])
        if not is_now:
            events.append("prompt_from_text")
    sides = [prompt + turns for turns in (chosen, rejected)]
    first_scored = [len(turns) - 1 for turns in sides]
    if _said(chosen[:-1]) != _said(rejected[:-1]):
        if not is_now:
            events.append("differs_earlier")
        elif (shared := _shared_prompt(*sides)) is not None:
            first_scored = [shared, shared]
        else:
            raise OtherPromptsError(
                "its two conversations differ before the first answer, so they share no prompt"
            )
    form = PROMPT_FIELDS.get(name, "messages")
    first, second = (
        replace(
            conversation_of(_scoring_from(start, turns), fields, form, reader),
            is_running_text=is_running_text and is_now,
        )
        for start, turns in zip(first_scored, sides, strict=True)
    )
    return Pair(first, second, tuple(events))


def _rejected_of_swift(
    chosen: list[Turn], rejected: list[Turn], fields: Fields, name: str
) -> list[Turn]:
    """The whole conversation. A response replaces what follows the last question or reply."""
    tools = as_list(fields.get("rejected_tools"), "rejected_tools")
    if tools and tools != as_list(fields.peek("tools"), fields.label("tools")):
        raise BadRow("differs from tools, but both answers need one prompt", "rejected_tools")
    if name == "rejected_messages":
        return rejected
    asked = max(at for at, turn in enumerate(chosen) if turn.role in ("user", "tool"))
    return chosen[: asked + 1] + rejected


def _shared_prompt(chosen: list[Turn], rejected: list[Turn]) -> int | None:
    """How many turns they share, if it is the assistant with whom they part."""
    pairs = zip(_said(chosen[:-1]), _said(rejected[:-1]), strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if not chosen[shared].role == rejected[shared].role == "assistant":
        return None
    while shared and chosen[shared - 1].role == "assistant":
        shared -= 1
    return shared


def read_prompt(fields: Fields, template: ChatTemplate) -> Conversation | None:
    """What a row of any form asks: its conversation without the last answer, if it has one."""
    if (names := answer_fields(fields)) and all(map(fields.peek, names)):
        answered = read_pair(fields, names, template).chosen
    else:
        fields.refuse_media()
        reader = TurnReader(template, fields)
        name, turns = _prompt(fields, reader, first=SFT_FIELDS)
        while turns and turns[-1].role == "assistant":
            turns.pop()
        if not turns:
            return None
        turns, (answer,) = as_turns_if_transcript(turns, [[Turn("assistant", "", name)]], fields)
        answered = conversation_of(turns + answer, fields, PROMPT_FIELDS[name], reader)
    return replace(answered, turns=answered.turns[:-1])


def _turns(fields: Fields, name: str, role: str, reader: TurnReader) -> list[Turn]:
    value = fields.peek(name)
    if isinstance(value, str) and (written := WRITTEN_MESSAGES.match(value)):
        if written[1]:
            return turn_list(fields, name, reader)
        label = fields.label(name)
        return [reader.read(parse_json(fields.get(name), label), label)]
    return one_side(fields, name, role, reader)


def _prompt(
    fields: Fields, reader: TurnReader, first: tuple[str, ...] = ()
) -> tuple[str, list[Turn]]:
    """The field that holds it, and its turns. Without one it is part of both answers' fields."""
    columns = fields.columns
    names = [
        name for name in (*first, *PROMPT_FIELDS) if columns.format in ("auto", PROMPT_FIELDS[name])
    ]
    for name in sorted(names, key=lambda name: name not in columns.renamed):
        if name in columns.renamed and not fields.has(name):
            raise BadRow(f"is missing, but dataset.columns.{name} names it", fields.label(name))
        if is_empty(fields.peek(name)):
            continue
        if PROMPT_FIELDS[name] == "alpaca":
            return name, alpaca_prompt(fields)
        if name in ("conversations", "messages"):
            return name, turn_list(fields, name, reader)
        history = history_of(fields) if columns.is_read_as_now and name != "prompt" else []
        return name, history + _turns(fields, name, "user", reader)
    return "", []


def _said(turns: list[Turn]) -> list[tuple[Any, ...]]:
    return [(turn.role, turn.text.strip(), turn.thought, turn.calls) for turn in turns]


def _has_question(turns: list[Turn]) -> bool:
    return next((turn.role for turn in turns if turn.role != "system"), None) == "user"


def _unless_repeated(
    prompt: list[Turn], whole: list[Turn], fields: Fields, name: str, reader: TurnReader
) -> list[Turn]:
    """What is left to put before answers that come with their own questions."""
    asked, said = _said(prompt), _said(whole)
    without_system = [turn for turn in said if turn[0] != "system"]
    if asked in (said[: len(asked)], without_system[: len(asked)]):
        return []
    if not _holds_messages(fields.peek(name)):
        # As in TRL, a text gives way to the conversations.
        if asked[-1] not in said:
            reader.unused.append(fields.label(name))
        return []
    if name != "prompt" and asked[:-1] == said[:-1]:
        # The same conversation, with the rejected answer or a third.
        reader.unused.append(fields.label(name))
        return []
    overlap = max(
        size for size in range(len(asked) + 1) if asked[len(asked) - size :] == said[:size]
    )
    return prompt[: len(prompt) - overlap]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list | dict) or bool(WRITTEN_MESSAGES.match(str(value)))


def _split_common_start(chosen: Turn, rejected: Turn) -> tuple[list[Turn], ...]:
    """The common start of two texts is the question. A word stays whole, with its space."""
    end = len(os.path.commonprefix([chosen.text[:-1], rejected.text[:-1]]))  # noqa: RUF071
    if any(re.match(r"\w", turn.text[end:], re.ASCII) for turn in (chosen, rejected)):
        while end and chosen.text[end - 1].isascii() and chosen.text[end - 1].isalnum():
            end -= 1
    question = chosen.text[:end].removesuffix(" ")
    prompt = [Turn("user", question, chosen.origin)] if question.strip() else []
    return prompt, *(
        [replace(each, text=each.text[len(question) :])] for each in (chosen, rejected)
    )


def _scoring_from(start: int, turns: list[Turn]) -> list[Turn]:
    earlier, answer = turns[:start], turns[-1]
    if answer.role != "assistant":
        raise BadRow("must end with the assistant's answer", answer.origin)
    if not answer.trained:
        raise BadRow("is marked as not to be trained, but is the answer to score", answer.origin)
    if not any(turn.role == "user" for turn in earlier):
        raise BadRow(
            f"the pair has no prompt. It needs one of {', '.join(PROMPT_FIELDS)}, or a start that "
            "both answers share. Name your column, as in dataset.columns.prompt=NAME"
        )
    if earlier[-1].role == "assistant":
        raise BadRow("the prompt must not end with an answer of its own", earlier[-1].origin)
    return [*(replace(turn, trained=False) for turn in earlier), *turns[start:]]
