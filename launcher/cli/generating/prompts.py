"""The prompts of `generate`, and reading them from a file in any of the data's forms."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from launcher.data.chat.conversation import Conversation
from launcher.data.chat.pairs import read_prompt
from launcher.data.chat.template import ChatTemplate
from launcher.data.chat.turns import Turn
from launcher.data.readers import may_be_plain_text, read_file
from launcher.data.readers.fields import Columns, Fields
from launcher.data.readers.records import BadRow, check_unicode, plain_key
from launcher.data.tokenizing.notes import field_name
from launcher.errors import UserError, first_few, shorten
from launcher.options.dataset import DatasetOptions

# A row's own answers, which are left out as a matter of course.
ANSWERS = ("output", "completion")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    # Its last turn is to be answered, or to be continued as plain text.
    conversation: Conversation
    # For messages.
    where: str

    @classmethod
    def asking(cls, text: str, where: str, earlier: tuple[Turn, ...] = ()) -> Self:
        return cls(Conversation([*earlier, Turn("user", text, "")], []), where)

    @property
    def text(self) -> str:
        return self.conversation.turns[-1].text


def read_prompts(
    path: Path, template: ChatTemplate | None, options: DatasetOptions
) -> list[Prompt]:
    """A line of plain text is a prompt. A row is taken without its last answer."""
    if not (prompts := list(_prompts(path, template, options))):
        raise UserError(f"{path}: there is no prompt in it.")
    warn_of_unused_fields(path, prompts)
    return prompts


def warn_of_unused_fields(path: Path, prompts: list[Prompt]) -> None:
    if unused := {field_name(name) for each in prompts for name in each.conversation.unused}:
        log.warning("%s: these fields are not used: %s.", path, first_few(sorted(unused)))


def _prompts(
    path: Path, template: ChatTemplate | None, options: DatasetOptions
) -> Iterator[Prompt]:
    columns = _PromptColumns(options, may_be_plain_text(path))
    for record in read_file(path, options, columns):
        try:
            if isinstance(record.value, BadRow):
                raise record.value
            if isinstance(record.value, str):
                yield Prompt.asking(check_unicode(record.value), record.where)
            else:
                yield _of_row(Fields(record, columns), template)
        except BadRow as problem:
            raise UserError(f"{record.where}: {problem}.") from None


class _PromptColumns(Columns):
    """A table of prompts needs no column of answers."""

    def __init__(self, options: DatasetOptions, may_be_text: bool) -> None:
        super().__init__(options, conversations=True)
        self.may_be_text = may_be_text

    def header_score(self, cells: Any) -> int:
        # A prompt such as "Define these, input, text" is no header.
        if self.may_be_text and any(len(cell.split()) > 1 for cell in cells):
            return 0
        return sum(map(self.is_wanted, cells))


def _of_row(fields: Fields, template: ChatTemplate | None) -> Prompt:
    if template and (conversation := read_prompt(fields, template)):
        prompt = Prompt(conversation, fields.where)
    elif name := next(filter(fields.peek, ("prompt", "text")), None):
        prompt = Prompt.asking(fields.text(name), fields.where)
    else:
        needed = "messages, conversations, instruction, prompt" if template else "prompt"
        raise BadRow(
            f"the row has the fields {shorten([*fields.written])}, but needs something in "
            f"{needed} or text. Name your column with dataset.columns.prompt=NAME"
        )
    prompt.conversation.unused.extend(
        name for name in fields.unread() if plain_key(name) not in ANSWERS
    )
    return prompt
