"""Reads a file of training data as prompts, each with the answer that training would learn."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.cli.generating.prompts import Prompt, warn_of_unused_fields
from launcher.data.chat.conversation import read_conversation
from launcher.data.chat.marks import is_marked_bad
from launcher.data.chat.pairs import answer_fields, read_pair
from launcher.data.chat.template import ChatTemplate
from launcher.data.readers import read_file
from launcher.data.readers.fields import Columns, Fields
from launcher.data.readers.records import BadRow, Record
from launcher.data.tokenizing.tokenizer import ByteTokenizer
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    # Its place among the file's rows, from 1.
    row: int
    prompt: Prompt
    expected: str


def read_questions(
    path: Path, template: ChatTemplate | None, options: DatasetOptions, limit: int | None
) -> list[Question]:
    """Without a `template`, the model continues plain text."""
    columns, questions, left_out = Columns(options, conversations=True), [], []
    for_reading = template or ChatTemplate.stand_in(ByteTokenizer())
    with closing(read_file(path, options, columns)) as records:
        for row, record in enumerate(records, start=1):
            try:
                question = _question(row, record, columns, for_reading)
                if question and template is None and len(question.prompt.conversation.turns) > 1:
                    raise BadRow("it has several turns, but the model continues plain text")
            except BadRow as problem:
                raise UserError(f"{record.where}: {problem}.") from None
            if question is None:
                left_out.append(record.where)
            else:
                questions.append(question)
            if len(questions) == limit:
                break
    if left_out:
        log.warning(
            "Rows whose answer is a tool call, or is marked as not to be trained, are left out: "
            "%s, first at %s.",
            *(f"{len(left_out):,}", left_out[0]),
        )
    if not questions:
        raise UserError(f"{path}: there is no row with an answer in it.")
    warn_of_unused_fields(path, [question.prompt for question in questions])
    return questions


def _question(
    row: int, record: Record, columns: Columns, template: ChatTemplate
) -> Question | None:
    if isinstance(record.value, BadRow):
        raise record.value
    fields = None if isinstance(record.value, str) else Fields(record, columns)
    if fields and (names := answer_fields(fields)) and all(map(fields.peek, names)):
        conversation = read_pair(fields, names, template).chosen
    elif fields is None or (form := columns.form(fields)) == "text":
        raise BadRow("this is plain text, but --answers needs rows with a prompt and an answer")
    elif is_marked_bad(fields):
        return None
    else:
        conversation = read_conversation(fields, form, template)
    if not conversation.turns or conversation.turns[-1].calls:
        return None
    *asked, answer = conversation.turns
    if not asked:
        raise BadRow("is an answer to no prompt", answer.origin)
    conversation.unused.extend(fields.unread())
    return Question(row, Prompt(replace(conversation, turns=asked), record.where), answer.text)
