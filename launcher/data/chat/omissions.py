"""What a template leaves out: a text, call or tool makes the row bad, another field is named."""

from collections.abc import Iterator
from typing import NamedTuple

from launcher.data.chat.locating import RenderedMessages
from launcher.data.chat.template import FUNCTION, Message
from launcher.data.chat.tools import TOOLS_HINT
from launcher.data.chat.turns import Turn
from launcher.data.readers.records import BadRow

CALL_KEYS, FUNCTION_KEYS = ("id", "type", "function"), ("name", "arguments")


class Detail(NamedTuple):
    """A field that only a template can make use of."""

    role: str
    # "", or the path from a message to its calls or to their functions.
    level: str
    key: str


def check_nothing_is_lost(whole: RenderedMessages, turns: list[Turn]) -> None:
    _check_calls(whole, turns)
    for place, turn in enumerate(turns):
        if turn.text.strip() and turn.reply is None and place not in whole.texts:
            hint = f". {TOOLS_HINT}" if turn.calls or turn.role == "tool" else ""
            what = "thought" if turn.text.startswith("<think>") else "text"
            raise BadRow(f"the chat template leaves out this turn's {what}{hint}", turn.origin)
    if whole.tools and whole.template.attempt(whole.messages, **whole.variables) == whole.text:
        raise BadRow(f"the chat template leaves out the tools. {TOOLS_HINT}", "tools")


def _check_calls(whole: RenderedMessages, turns: list[Turn]) -> None:
    """Each call gets a name of its own, as the real one may stand in a text or another call."""
    if not any(turn.calls for turn in turns):
        return
    renamed, origins = [], {}
    for place, message in enumerate(whole.messages):
        calls = []
        for number, call in enumerate(message.get("tool_calls", ())):
            name = f"{FUNCTION}{place}x{number}x"
            calls.append(call | {"function": call["function"] | {"name": name}})
            origins[name] = turns[place].origin, call["function"]["name"]
        renamed.append(message | {"tool_calls": calls} if calls else message)
    text = whole.attempt(renamed)
    for name, (origin, real_name) in origins.items():
        # A template may refuse a name that is not among the tools.
        if name not in text if text else real_name not in whole.text:
            raise BadRow(f"the chat template leaves out this tool call. {TOOLS_HINT}", origin)


def details_of(turns: list[Turn]) -> Iterator[tuple[Detail, str]]:
    """Each with its path in the row. A reply's name and id say nothing new if they follow order."""
    unanswered: list[Message] = []
    for turn in turns:
        implied = {}
        if turn.calls:
            unanswered = list(turn.calls)
        elif turn.role == "tool" and unanswered:
            call = unanswered.pop(0)
            implied = {"name": call["function"]["name"], "tool_call_id": call.get("id")}
        role = turn.own_role or turn.role
        for key, value in turn.details.items():
            if implied.get(key) != value:
                yield Detail(role, "", key), f"{turn.origin}.{key}"
        for call in turn.calls:
            for level, item, usual in (
                (".tool_calls[]", call, CALL_KEYS),
                (".tool_calls[].function", call["function"], FUNCTION_KEYS),
            ):
                for key in item:
                    if key not in usual:
                        yield Detail(role, level, key), f"{turn.origin}{level}.{key}"


def unshown(whole: RenderedMessages, details: set[Detail]) -> set[Detail]:
    """Those without which the text is the same."""

    def is_same_without(removed: set[Detail]) -> bool:
        return whole.attempt([_without(m, removed) for m in whole.messages]) == whole.text

    if not details or is_same_without(details):
        return details
    # Only a field that the template names can be shown apart from the others.
    named = {detail for detail in details if detail.key in whole.template.fields}
    groups = [{detail} for detail in named] + [details - named]
    return {detail for group in groups if group and is_same_without(group) for detail in group}


def _without(message: Message, removed: set[Detail]) -> Message:
    def kept(item: Message, level: str) -> Message:
        role = message["role"]
        return {k: v for k, v in item.items() if Detail(role, level, k) not in removed}

    calls = [
        kept(call, ".tool_calls[]") | {"function": kept(call["function"], ".tool_calls[].function")}
        for call in message.get("tool_calls", ())
    ]
    return kept(message, "") | ({"tool_calls": calls} if calls else {})
