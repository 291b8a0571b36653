"""One turn of a conversation, read from a message in any of the usual spellings."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from launcher.data.chat.marks import TRAIN_MARKS, take_mark, take_ranges
from launcher.data.chat.template import THOUGHT_KEYS, ChatTemplate
from launcher.data.readers.fields import MEDIA, ONLY_TEXT, Fields, as_text, is_empty, kind_of
from launcher.data.readers.json_files import parse_json
from launcher.data.readers.records import BadRow, check_unicode, plain_key
from launcher.errors import shorten

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "chatbot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
    "tool_response": "tool",
}
CALLING_ROLES = ("function_call", "tool_call")
TEXT_PARTS = ("text", "input_text", "output_text")
THOUGHT_PARTS = ("reasoning", "thinking")
LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>[\r\n]*", re.DOTALL)


@dataclass(frozen=True)
class Turn:
    # system, user, assistant, tool, or another that the template names.
    role: str
    text: str
    # The field it came from, for messages.
    origin: str
    # From `reasoning_content`. A thought that is written inline is still part of `text`.
    thought: str = ""
    calls: tuple[dict[str, Any], ...] = ()
    trained: bool = True
    # All further fields, such as `name`. The template may show them.
    details: dict[str, Any] = field(default_factory=dict)
    # The role as written, where the template has a place for that, such as `developer`.
    own_role: str = ""
    # A tool's reply that is an object or a list. `text` is its JSON.
    reply: Any = None
    # The content was null, which some templates tell from an empty text.
    is_null: bool = False
    # Ranges of the text that are not trained, counted back from its end.
    untrained: tuple[tuple[int, int], ...] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.calls or "function_calls" in self.details)


@dataclass
class _Content:
    text: str = ""
    thought: str = ""
    calls: tuple[dict[str, Any], ...] = ()
    reply: Any = None
    untrained: list[tuple[int, int]] = field(default_factory=list)
    # What its parts say of training, where they all say the same.
    mark: bool | None = None


def as_list(value: Any, origin: str) -> list[Any]:
    """A list, or the same as JSON text, which is how tables and ShareGPT's tools hold it."""
    if isinstance(value, str):
        value = parse_json(value, origin) if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise BadRow(f"must be a list, not {kind_of(value)}", origin)
    return value or []


def as_object(value: Any, origin: str) -> dict[str, Any]:
    """A copy with plain keys and no nulls."""
    if not isinstance(value, dict):
        raise BadRow(f"must be an object, not {kind_of(value)}", origin)
    given = [(plain_key(key), item) for key, item in value.items() if item is not None]
    if len(found := dict(given)) < len(given):
        raise BadRow("has a field twice, in different spellings", origin)
    return found


def to_json(value: Any, origin: str | None = None) -> str:
    try:
        return check_unicode(json.dumps(value, ensure_ascii=False), origin)
    except TypeError as error:
        raise BadRow(f"cannot be written as JSON: {error}", origin) from None


def _part_type(part: Any) -> str:
    fields = part.items() if isinstance(part, dict) else ()
    return next((plain_key(str(v)) for k, v in fields if v and plain_key(k) == "type"), "")


class TurnReader:
    """Reads the turns of one row. `unused` gathers the fields that have no effect."""

    def __init__(self, template: ChatTemplate, fields: Fields) -> None:
        self.template, self.is_read_as_now = template, fields.columns.is_read_as_now
        self.unused: list[str] = []

    def read(self, value: Any, origin: str) -> Turn:
        item = as_object(value, origin)
        role_key = "from" if "from" in item else "role"
        text_key = "value" if "value" in item or role_key == "from" else "content"
        if text_key not in item and "content" in item:
            text_key = "content"
        written_role = self._role(item.pop(role_key, None), f"{origin}.{role_key}")
        role = ROLES.get(written_role, written_role)
        written, text_origin = item.pop(text_key, None), f"{origin}.{text_key}"

        calls = self._listed_calls(item, origin)
        thought = self._thought(item, origin)
        if written_role in CALLING_ROLES:
            content = self._written_calls(written, text_origin)
        elif written is None and (calls or (item.keys() - {"name"}) & self._content_fields()):
            content = _Content()
        else:
            content = self._content(written, role, text_origin)
        if thought and content.thought and thought != content.thought:
            raise BadRow("has one thought in its content and another beside it", origin)
        thought, calls = thought or content.thought, content.calls + calls
        if role != "assistant" and (calls or thought):
            raise BadRow("only the assistant can call tools or think", origin)

        trained = self._is_trained(item, content, role, origin)
        size = len(content.text)
        details = {key: value for key, value in item.items() if not is_empty(value)}
        for key in filter(details.get, MEDIA if self.is_read_as_now else ()):
            raise BadRow(ONLY_TEXT, f"{origin}.{key}")
        # Beside `from` and `value`. The template would find ours under these names.
        for key in ("role", "content"):
            if details.pop(key, None) is not None:
                self.unused.append(f"{origin}.{key}")
        for key in details.keys() & {"name", "tool_call_id"}:
            details[key] = as_text(details[key], f"{origin}.{key}")
        has_place = role not in ("user", "assistant") and written_role in self.template.roles
        return Turn(
            role,
            content.text,
            origin,
            thought,
            calls,
            trained,
            details,
            own_role=written_role if has_place else "",
            reply=content.reply,
            is_null=bool(calls) and not isinstance(written, str) and not content.text,
            untrained=tuple((size - start, size - end) for start, end in content.untrained),
        )

    def _content_fields(self) -> set[str]:
        """Fields that stand in for the content, for a template that reads them."""
        return self.template.fields & {
            "function_calls",
            "tool_responses",
            "content_blocks",
            "tools",
        }

    def _role(self, written: Any, origin: str) -> str:
        role = plain_key(str(written))
        if written is None or (role not in ROLES and role not in self.template.roles):
            problem = "is missing" if written is None else f"unknown role {shorten(written)}"
            known = [*ROLES, *sorted(self.template.roles - ROLES.keys())]
            raise BadRow(f"{problem}. The roles are {', '.join(known)}", origin)
        return role

    def _is_trained(self, item: dict[str, Any], content: _Content, role: str, origin: str) -> bool:
        keys = [key for key in item if key in TRAIN_MARKS]
        mark = take_mark(item, origin, self.is_read_as_now and role == "assistant")
        if role != "assistant":
            # Only the assistant is trained, whatever the row asks.
            self.unused += [f"{origin}.{key}" for key in keys if mark and key not in item]
            return True
        ranges = take_ranges(item, len(content.text), origin)
        content.untrained += ranges or []
        return False not in (mark, content.mark)

    def _thought(self, item: dict[str, Any], origin: str) -> str:
        thought = ""
        for key in THOUGHT_KEYS:
            text = as_text(item.pop(key), f"{origin}.{key}") if key in item else ""
            if text and thought and text != thought:
                self.unused.append(f"{origin}.{key}")
            thought = thought or text
        return thought

    def _content(self, written: Any, role: str, origin: str) -> _Content:
        if isinstance(written, list) and all(map(_part_type, written)):
            is_text = written and all(_part_type(part) in TEXT_PARTS for part in written)
            if role != "tool" or is_text:
                parts = [as_object(part, f"{origin}[{at}]") for at, part in enumerate(written)]
                return self._parts(parts, role, origin)
        if role == "tool" and isinstance(written, dict | list):
            return _Content(to_json(written, origin), reply=written)
        return _Content(as_text(written, origin))

    def _parts(self, parts: list[dict[str, Any]], role: str, origin: str) -> _Content:
        content, marks, masks_more_than_text = _Content(), [], False
        for place, part in enumerate(parts):
            where, kind = f"{origin}[{place}]", plain_key(str(part.pop("type")))
            if kind not in (*TEXT_PARTS, *THOUGHT_PARTS, "tool_call"):
                raise BadRow(f"only text can be trained, not {shorten(kind)}", where)
            mark = take_mark(part, where, self.is_read_as_now) if role == "assistant" else None
            marks.append(mark)
            key = next((key for key in ("text", "value", "content", kind) if key in part), "text")
            if kind == "tool_call":
                # The call is the part's value, or the part itself.
                value, part = (part.pop(key), part) if key in part else (part, {})
                content.calls += self._written_calls(value, where).calls
            elif kind in THOUGHT_PARTS:
                content.thought += as_text(part.pop(key, None), f"{where}.{key}")
            else:
                start = len(content.text)
                content.text += as_text(part.pop(key, None), f"{where}.{key}")
                if mark is False:
                    content.untrained.append((start, len(content.text)))
            masks_more_than_text |= mark is False and kind not in TEXT_PARTS
            self.unused += [f"{where}.{key}" for key, value in part.items() if not is_empty(value)]
        if set(marks) == {False}:
            content.mark, content.untrained = False, []
        elif masks_more_than_text:
            raise BadRow(
                "a thought or a tool call cannot be left untrained by itself. Mark its whole turn",
                origin,
            )
        return content

    def _listed_calls(self, item: dict[str, Any], origin: str) -> tuple[dict[str, Any], ...]:
        listed = as_list(item.pop("tool_calls", None), f"{origin}.tool_calls")
        if not listed and "function_call" in item:
            listed = [item.pop("function_call")]
        return tuple(self._call(c, f"{origin}.tool_calls[{at}]") for at, c in enumerate(listed))

    def _written_calls(self, value: Any, origin: str) -> _Content:
        """Calls in the place of a text, as objects or as JSON."""
        text = ""
        if isinstance(value, str):
            if thought := LEADING_THOUGHT.match(value):
                text = check_unicode(thought[0], origin)
            value = parse_json(value[len(text) :], origin)
        listed = value if isinstance(value, list) else [value]
        return _Content(text, calls=tuple(self._call(call, origin) for call in listed))

    def _call(self, value: Any, origin: str) -> dict[str, Any]:
        """In OpenAI's layout, with the arguments as an object, which is what templates expect."""
        call = as_object(value, origin)
        if call.keys() & TRAIN_MARKS.keys() and take_mark(call, origin) is False:
            raise BadRow(
                "a tool call cannot be left untrained by itself. Mark its whole turn", origin
            )
        identity = {"id": as_text(call.pop("id"), f"{origin}.id")} if "id" in call else {}
        if call.pop("type", "function") not in ("function", "tool_call"):
            self.unused.append(f"{origin}.type")
        if "function" in call:
            function = as_object(call.pop("function"), f"{origin}.function")
        else:
            function, call = call, {}
        key = next((key for key in ("arguments", "parameters", "args") if key in function), "")
        arguments = function.pop(key, {})
        if isinstance(arguments, str):
            arguments = parse_json(arguments, f"{origin}.arguments") if arguments.strip() else {}
        if not isinstance(arguments, dict):
            raise BadRow(f"must be an object, not {kind_of(arguments)}", f"{origin}.arguments")
        to_json(arguments, f"{origin}.arguments")
        name = as_text(function.pop("name", None), f"{origin}.name")
        function = {"name": name, "arguments": arguments} | function
        return {**identity, "type": "function", "function": function} | call
