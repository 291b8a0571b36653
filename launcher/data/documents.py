"""Tokenises pretraining text into one .bin/.idx pair."""

from pathlib import Path

from launcher.data.cache import Facts
from launcher.data.indexed import TEXT_SUFFIX, IndexedWriter, token_type
from launcher.data.long_text import encode_long_document, is_long
from launcher.data.readers.records import BadRow, Record, check_unicode
from launcher.data.reading import Reading, batched
from launcher.data.tokenizer import Tokenizer
from launcher.errors import UserError

# Many plain lines this short are more likely wrapped prose than documents.
SHORT_LINE_CHARACTERS = 80
MANY_LINES = 1000


def write_documents(prefix: Path | str, reading: Reading, tokenizer: Tokenizer) -> Facts:
    options = reading.request.dataset
    lines = line_characters = seen = 0

    def text_of(record: Record) -> str:
        nonlocal lines, line_characters, seen
        if isinstance(record.value, str):
            if options.columns:
                raise UserError(f"{record.where}: plain text has no fields for dataset.columns.")
            lines += 1
            line_characters += len(record.value)
            return check_unicode(record.value)
        fields = reading.fields(record)
        if reading.columns.form(fields) != "text":
            problem = "this is a conversation. Add finetune=sft to train on its answers"
            raise BadRow(problem) if seen else UserError(f"{record.where}: {problem}.")
        seen += 1
        text = fields.text("text", required=True)
        reading.tally.add_unused(fields.unread(), record.where)
        if not text or text.isspace():
            reading.tally.add("empty", record.where)
            return ""
        return text

    with IndexedWriter(f"{prefix}{TEXT_SUFFIX}", token_type(tokenizer.vocab_size)) as writer:
        for texts in batched(filter(None, reading.convert(text_of)), len):
            short_ones = iter(tokenizer.encode_documents([t for t in texts if not is_long(t)]))
            for text in texts:
                writer.add(
                    encode_long_document(tokenizer, text) if is_long(text) else next(short_ones)
                )
        if not writer.lengths:
            raise reading.nothing_left()
    short = lines > MANY_LINES and line_characters < lines * SHORT_LINE_CHARACTERS
    if short and options.document == "line":
        reading.tally.remarks.append(
            "each of its short lines is taken as a document. For running text, "
            "set dataset.document=paragraph or dataset.document=file."
        )
    return reading.tally.facts()
