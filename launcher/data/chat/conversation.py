"""Alpaca, ShareGPT, OpenAI and prompt/completion rows, as one kind of conversation."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.data.readers.fields import OLDER_TOOLS, Fields, as_text, kind_of
from launcher.data.readers.json_files import parse_json
from launcher.data.readers.records import BadRow, check_unicode, plain_key, shorten

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
}
LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>[\r\n]*", re.DOTALL)


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    # The field it came from, for messages.
    origin: str
    # From `reasoning_content`. A thought that is written inline is still part of `text`.
    thought: str = ""
    calls: tuple[dict[str, Any], ...] = ()
    trained: bool = True
    # `name` and `tool_call_id`, which some templates show.
    details: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]]
    # Turns after the last answer were left out, as nothing can be learned from them.
    had_trailing_turns: bool = False


def read_conversation(fields: Fields, form: str) -> Conversation:
    if form == "alpaca":
        turns = _alpaca(fields)
    elif form == "sharegpt":
        turns = _turn_list(fields, "conversations")
    elif fields.get("messages") or not fields.has("completion"):
        turns = _turn_list(fields, "messages")
    else:
        prompt = [replace(turn, trained=False) for turn in _side(fields, "prompt", "user")]
        turns = prompt + _side(fields, "completion", "assistant")
    system = fields.text("system")
    if system and not (turns and turns[0].role == "system" and turns[0].text == system):
        if turns and turns[0].role == "system":
            raise BadRow("differs from the conversation's own system turn", fields.label("system"))
        turns.insert(0, Turn("system", system, fields.label("system")))
    answers = [
        place for place, turn in enumerate(turns) if turn.role == "assistant" and turn.trained
    ]
    if not answers:
        origin = turns[-1].origin if turns else None
        raise BadRow("the conversation has no assistant turn to train on", origin)
    end = answers[-1] + 1
    return Conversation(turns[:end], _tools(fields, form), had_trailing_turns=end < len(turns))


def _alpaca(fields: Fields) -> list[Turn]:
    turns = []
    label = fields.label("history")
    for place, pair in enumerate(_as_list(fields.get("history"), label)):
        origin = f"{label}[{place}]"
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("must be a pair, [question, answer]", origin)
        turns.append(Turn("user", as_text(pair[0], f"{origin}[0]"), origin))
        turns.append(Turn("assistant", as_text(pair[1], f"{origin}[1]"), origin))
    question = "\n".join(filter(None, (fields.text("instruction"), fields.text("input"))))
    answer = fields.text("output", required=True)
    if not question:
        raise BadRow("is empty, and so is the input", fields.label("instruction"))
    return [
        *turns,
        Turn("user", question, fields.label("instruction")),
        Turn("assistant", answer, fields.label("output")),
    ]


def _side(fields: Fields, name: str, role: str) -> list[Turn]:
    if isinstance(fields.get(name), list):
        return _turn_list(fields, name)
    return [Turn(role, fields.text(name, required=True), fields.label(name))]


def _as_list(value: Any, origin: str) -> list[Any]:
    """A list, or the same as JSON text, which is how tables and ShareGPT's tools hold it."""
    if isinstance(value, str):
        value = parse_json(value, origin) if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise BadRow(f"must be a list, not {kind_of(value)}", origin)
    return value or []


def _as_object(value: Any, origin: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"must be an object, not {kind_of(value)}", origin)
    return {plain_key(key): item for key, item in value.items() if item is not None}


def _turn_list(fields: Fields, name: str) -> list[Turn]:
    label = fields.label(name)
    turns: list[Turn] = []
    for place, item in enumerate(_as_list(fields.get(name), label)):
        turn = _turn(_as_object(item, f"{label}[{place}]"), f"{label}[{place}]")
        # ShareGPT writes what the assistant says and what it calls as separate turns.
        only_calls = turn.calls and not (turn.text or turn.thought)
        follows_answer = turns and turns[-1].role == "assistant"
        if only_calls and follows_answer and turns[-1].trained == turn.trained:
            turns[-1] = replace(turns[-1], calls=turns[-1].calls + turn.calls)
        else:
            turns.append(turn)
    if not turns:
        raise BadRow("has no turns", label)
    return turns


def _turn(item: dict[str, Any], origin: str) -> Turn:
    role_key = "from" if "from" in item else "role"
    text_key = "value" if "value" in item or role_key == "from" else "content"
    if text_key not in item and "content" in item:
        text_key = "content"
    written_role = plain_key(str(item.get(role_key, "")))
    if written_role not in ROLES:
        problem = f"unknown role {shorten(item[role_key])}" if role_key in item else "is missing"
        raise BadRow(f"{problem}. The roles are {', '.join(ROLES)}", f"{origin}.{role_key}")
    role, content, text_origin = ROLES[written_role], item.get(text_key), f"{origin}.{text_key}"
    if written_role == "function_call":
        text, calls = _sharegpt_calls(content, text_origin)
    else:
        listed = _as_list(item.get("tool_calls"), f"{origin}.tool_calls")
        listed = listed or ([item["function_call"]] if "function_call" in item else [])
        calls = tuple(_call(call, f"{origin}.tool_calls[{at}]") for at, call in enumerate(listed))
        text = "" if content is None and calls else _content(content, role, text_origin)
    thought_key = next(
        (key for key in ("reasoning_content", "reasoning", "thinking") if key in item), ""
    )
    thought = as_text(item.get(thought_key, ""), f"{origin}.{thought_key}")
    if role != "assistant" and (calls or thought):
        raise BadRow("only the assistant can call tools or think", origin)
    if item.get("weight", 1) not in (0, 1):
        raise BadRow("must be 0 or 1", f"{origin}.weight")
    details: dict[str, str] = {
        key: as_text(item[key], f"{origin}.{key}")
        for key in ("name", "tool_call_id")
        if key in item
    }
    return Turn(role, text, origin, thought, calls, item.get("weight", 1) == 1, details)


def _content(content: Any, role: str, origin: str) -> str:
    has_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    is_text = has_parts and content and all(part["type"] == "text" for part in content)
    if role == "tool" and isinstance(content, dict | list) and not is_text:
        return to_json(content, origin)
    if not has_parts:
        return as_text(content, origin)
    for place, part in enumerate(content):
        if part["type"] not in ("text", "input_text", "output_text"):
            raise BadRow(
                f"only text can be trained, not {shorten(part['type'])}", f"{origin}[{place}]"
            )
    return "".join(
        as_text(part.get("text"), f"{origin}[{at}].text") for at, part in enumerate(content)
    )


def _sharegpt_calls(value: Any, origin: str) -> tuple[str, tuple[dict[str, Any], ...]]:
    text = ""
    if isinstance(value, str):
        if thought := LEADING_THOUGHT.match(value):
            text = check_unicode(thought[0], origin)
        value = parse_json(value[len(text) :], origin)
    return text, tuple(
        _call(call, origin) for call in (value if isinstance(value, list) else [value])
    )


def _call(value: Any, origin: str) -> dict[str, Any]:
    """In OpenAI's layout, with the arguments as an object, which is what templates expect."""
    call = _as_object(value, origin)
    function = _as_object(call["function"], f"{origin}.function") if "function" in call else call
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"{origin}.arguments") if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise BadRow(f"must be an object, not {kind_of(arguments)}", f"{origin}.arguments")
    to_json(arguments, f"{origin}.arguments")
    name = as_text(function.get("name"), f"{origin}.name")
    identity = {"id": as_text(call["id"], f"{origin}.id")} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tools(fields: Fields, form: str) -> list[dict[str, Any]]:
    label = fields.label("tools")
    listed = _as_list(fields.get("tools"), label)
    if not listed and form == "messages":
        label = OLDER_TOOLS
        listed = _as_list(fields.get(OLDER_TOOLS), label)
    tools = []
    for place, tool in enumerate(listed):
        origin = f"{label}[{place}]"
        _as_object(tool, origin)
        to_json(tool, origin)
        tools.append({"type": "function", "function": tool} if "name" in tool else tool)
    return tools


def to_json(value: Any, origin: str | None = None) -> str:
    try:
        return check_unicode(json.dumps(value, ensure_ascii=False), origin)
    except TypeError as error:
        raise BadRow(f"cannot be written as JSON: {error}", origin) from None


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """Only system, user and assistant text is left, with tags as Hermes and Qwen write them."""
    turns: list[Turn] = []
    previous_role = ""
    for turn in conversation.turns:
        calls = [_tagged("tool_call", to_json(call["function"])) for call in turn.calls]
        if turn.role != "tool":
            turns.append(replace(turn, text="\n".join(filter(None, [turn.text, *calls])), calls=()))
        elif previous_role == "tool":
            text = turns[-1].text + "\n" + _tagged("tool_response", turn.text)
            turns[-1] = replace(turns[-1], text=text)
        else:
            turns.append(Turn("user", _tagged("tool_response", turn.text), turn.origin))
        previous_role = turn.role
    if conversation.tools:
        tools = _tagged("tools", "\n".join(map(to_json, conversation.tools)))
        if turns[0].role == "system":
            turns[0] = replace(turns[0], text=f"{turns[0].text}\n\n{tools}")
        else:
            turns.insert(0, Turn("system", tools, "tools"))
    return replace(conversation, turns=turns, tools=[])


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
