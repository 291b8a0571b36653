"""A row's fields under our names, and which form they make."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import Any

from launcher.data.readers.json_files import parse_json
from launcher.data.readers.records import BadRow, Record, check_unicode, plain_key
from launcher.errors import shorten
from launcher.options.dataset import COLUMN_NAMES, PAIR_COLUMNS, DatasetOptions

# Each form with the fields that give it away. The first that fits is taken.
FORMS = (
    ("messages", ("messages",)),
    ("sharegpt", ("conversations",)),
    ("alpaca", ("instruction",)),
    ("messages", ("prompt", "completion")),
    ("alpaca", ("input", "output")),
    ("text", ("text",)),
)
# What OpenAI called `tools` at first.
OLDER_TOOLS = "functions"
TEMPLATE_VARIABLES = "chat_template_kwargs"
# Fields beside a conversation that bear on how it is trained, or whether.
SIDE_FIELDS = (
    *("label", "kto_tag", "chosen", "rejected", "chosen_messages", "rejected_messages"),
    *(
        "preferred_output",
        "non_preferred_output",
        "response",
        "rejected_response",
        "rejected_tools",
    ),
    *("question", "query", "documents", TEMPLATE_VARIABLES),
)
# The two answers of a preference pair.
OPENAI_ANSWERS = ("preferred_output", "non_preferred_output")
ANSWER_FIELDS = (PAIR_COLUMNS, ("chosen_messages", "rejected_messages"), OPENAI_ANSWERS)
# ms-swift writes a row as for SFT, and adds the other answer.
SWIFT_ANSWERS = (
    ("messages", "rejected_messages"),
    *((name, "rejected_response") for name in ("messages", "conversations", "response", "output")),
)
# Where OpenAI's pairs keep their prompt.
OPENAI_PROMPT = {"messages": "input.messages", "tools": "input.tools"}
MEDIA = ("images", "videos", "audios")
# Beside plain text, the singular is as likely to say where the text was found.
MEDIA_OF_CONVERSATIONS = (
    *MEDIA,
    *(kind + ending for kind in ("image", "video", "audio") for ending in ("", "_url", "_path")),
    *(f"rejected_{kind}" for kind in MEDIA),
)
ONLY_TEXT = "only text can be trained, so this field's content would be lost"


class Columns:
    """Applies `dataset.columns` and `dataset.format`."""

    def __init__(
        self, options: DatasetOptions, conversations: bool, additional: Iterable[str] = ()
    ) -> None:
        self.format = options.format
        self.conversations = conversations
        self.renamed = options.columns
        taken = {plain_key(theirs) for theirs in self.renamed.values()}
        # Our name to theirs. A column that was given another meaning loses its usual one.
        names = (*COLUMN_NAMES, OLDER_TOOLS) if conversations else COLUMN_NAMES
        self.keys = {name: name for name in names if name not in taken}
        self.keys |= {ours: plain_key(theirs) for ours, theirs in self.renamed.items()}
        self.used = {*self.keys.values(), *map(plain_key, additional)}
        if conversations:
            # One that the user has put to a use of their own means nothing to us.
            self.keys = {name: name for name in SIDE_FIELDS if name not in self.used} | self.keys
        self.is_read_as_now = options.is_read_as_now
        self.use_chat_template = options.use_chat_template
        media = MEDIA_OF_CONVERSATIONS if conversations else MEDIA if self.format == "auto" else ()
        self.media = [name for name in media if name not in self.used and self.is_read_as_now]
        self.nested = [key for key in taken if "." in key]
        self.used |= {key.partition(".")[0] for key in self.nested}
        self.wanted = self.used | {*self.keys.values(), *self.media}

    def is_message(self, value: Any) -> bool:
        """Whether this is a turn of a conversation, which makes no row by itself."""
        keys = set(map(plain_key, value)) if isinstance(value, dict) else set()
        is_turn = keys >= {"role", "content"} or keys >= {"from", "value"}
        return is_turn and not self.header_score(keys)

    def rows_inside(self, row: Any) -> list[dict[str, Any]]:
        """Those in a wrapper such as {"data": [...]}. Any other row has none."""
        if not isinstance(row, dict) or any(plain_key(key) in self.used for key in row):
            return []
        lists = [value for value in row.values() if isinstance(value, list) and value]
        are_objects = len(lists) == 1 and all(isinstance(item, dict) for item in lists[0])
        return lists[0] if are_objects and self.header_score(lists[0][0]) else []

    def is_wanted(self, key: str) -> bool:
        return plain_key(key) in self.wanted

    def header_score(self, cells: Iterable[str]) -> int:
        keys = set(map(plain_key, cells))
        keys |= {key for key in self.nested if key.partition(".")[0] in keys}
        names = {ours for ours, theirs in self.keys.items() if theirs in keys & self.used}
        if any(names.issuperset(marks) for _, marks in FORMS):
            return len(names)
        pairs = (*ANSWER_FIELDS, *SWIFT_ANSWERS)
        is_pair = any(keys.issuperset(map(self.keys.get, answers)) for answers in pairs)
        return 2 if is_pair else 0

    def form(self, fields: "Fields") -> str:
        if not self.conversations and self.format == "auto" and fields.has("text"):
            return "text"
        forms = [form for form, marks in FORMS if all(map(fields.has, marks))]
        # In a table of mixed rows, the columns of the other forms are there but empty.
        filled = [form for form, marks in FORMS if all(fields.peek(mark) for mark in marks)]
        if self.format != "auto":
            forms = [form for form in forms if form == self.format]
        if forms:
            return next((form for form in filled if form in forms and form != "text"), forms[0])
        for ours, theirs in self.renamed.items():
            if not fields.has(ours):
                raise BadRow(f"is missing, but dataset.columns.{ours} names it", theirs)
        if not self.conversations and any(fields.values.keys() >= {*p} for p in ANSWER_FIELDS):
            raise BadRow("this is a preference pair. Add finetune=dpo to train on it")
        expected = "; ".join(
            " and ".join(marks) for form, marks in FORMS if self.format in ("auto", form)
        )
        example = "instruction=NAME dataset.columns.output" if self.conversations else "text"
        raise BadRow(
            f"the row has the fields {shorten([*fields.written])}, but needs one of: {expected}. "
            f"Name your columns, as in dataset.columns.{example}=NAME"
        )


class Fields:
    def __init__(self, record: Record, columns: Columns) -> None:
        assert isinstance(record.value, dict)
        self.columns = columns
        self.where = record.where
        self.from_table = record.from_table
        implied = OPENAI_PROMPT if columns.conversations and _is_openai_pair(record.value) else {}
        nested = [*columns.nested, *implied.values()]
        self.written = _opened(record.value, nested, columns.renamed) if nested else record.value
        self.values = {plain_key(key): value for key, value in self.written.items()}
        # Our name to theirs, for this row.
        self.keys = columns.keys | {
            ours: theirs
            for ours, theirs in implied.items()
            if theirs in self.values
            and ours not in columns.renamed
            and theirs not in columns.nested
        }
        self.read: set[str] = set()
        if len(self.values) < len(self.written):
            keys = [plain_key(key) for key in self.written]
            for key in columns.used:
                if keys.count(key) > 1:
                    raise BadRow("is given twice, in different spellings", key)

    def refuse_media(self) -> None:
        for name in self.columns.media:
            # A table spells an empty list.
            if not is_empty(value := self.values.get(name)) and value != "[]":
                way_out = ". To ignore it, set dataset.format=text"
                if self.columns.conversations:
                    way_out = (
                        f". To train without it, set 'finetune.dataset_additional_keys=[{name}]'"
                    )
                raise BadRow(f"{ONLY_TEXT}{way_out}", name)

    def has(self, name: str) -> bool:
        return self.keys.get(name) in self.values

    def get(self, name: str) -> Any:
        """A field's value. The field then counts as used."""
        if name in self.keys:
            self.read.add(self.keys[name])
        return self.peek(name)

    def unread(self) -> list[str]:
        """The fields that hold something and were not used, as the file spells them."""
        return [
            key
            for key, value in self.written.items()
            if plain_key(key) not in self.read and not is_empty(value)
        ]

    def peek(self, name: str) -> Any:
        value = self.values.get(self.keys[name]) if name in self.keys else None
        # pandas writes NaN for an empty cell.
        return None if isinstance(value, float) and math.isnan(value) else value

    def label(self, name: str) -> str:
        """The field's name in the user's file."""
        return self.columns.renamed.get(name) or self.keys.get(name, name)

    def text(self, name: str, required: bool = False) -> str:
        value = self.get(name)
        if value is None and not required:
            return ""
        if not self.has(name):
            raise BadRow("is missing", self.label(name))
        return as_text(value, self.label(name))


def _is_openai_pair(row: dict[str, Any]) -> bool:
    """Its `input` holds messages, where that of an Alpaca row is a text."""
    if OPENAI_ANSWERS[0] not in map(plain_key, row):
        return False
    path = OPENAI_PROMPT["messages"]
    return path in map(plain_key, _opened(row, [path], {}))


def _opened(row: dict[str, Any], paths: list[str], renamed: dict[str, str]) -> dict[str, Any]:
    """The row with each object or list on these paths replaced by its items, under dotted names."""
    opened: dict[str, Any] = {}
    for key, value in row.items():
        items = None
        if any(path.startswith(f"{plain_key(key)}.") for path in paths):
            items = value
            # A table holds them as JSON.
            with suppress(BadRow):
                items = parse_json(value) if isinstance(value, str) else value
        if isinstance(items, list):
            items = dict(enumerate(items))
        if isinstance(items, dict):
            opened |= _opened({f"{key}.{k}": item for k, item in items.items()}, paths, renamed)
        if not isinstance(items, dict) or plain_key(key) in map(plain_key, renamed.values()):
            opened[key] = value
    return opened


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return check_unicode(value, field)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal | date | time) and value == value:
        return getattr(value, "spelling", str(value))
    raise BadRow(f"must be text, not {kind_of(value)}", field)


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", dict: "an object", list: "a list"}
    return kinds.get(type(value)) or shorten(value)
