"""Tokenises pretraining text into one .bin/.idx pair."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from launcher.data.kinds import OtherKindError
from launcher.data.readers.fields import Fields
from launcher.data.readers.records import BadRow, Record, check_unicode
from launcher.data.storage.cache import Facts
from launcher.data.storage.indexed import TEXT_SUFFIX, IndexedWriter, token_type
from launcher.data.tokenizing.long_text import encode_long_document, is_long
from launcher.data.tokenizing.reading import Reading, batched
from launcher.data.tokenizing.tokenizer import Tokenizer, Tokens
from launcher.errors import UserError

# Many plain lines this short are more likely wrapped prose than documents.
SHORT_LINE_CHARACTERS = 80
MANY_LINES = 1000


def write_documents(prefix: Path | str, reading: Reading, tokenizer: Tokenizer) -> Facts:
    options = reading.request.dataset
    lines = line_characters = seen = 0
    eos = tokenizer.special_tokens.get("eos_token")

    def text_of(record: Record) -> str:
        nonlocal lines, line_characters, seen
        if isinstance(record.value, str):
            if options.columns:
                raise UserError(f"{record.where}: plain text has no fields for dataset.columns.")
            lines += 1
            line_characters += len(record.value)
            return check_unicode(record.value)
        fields = Fields(record, reading.columns)
        if reading.columns.form(fields) != "text":
            if seen or lines:
                raise BadRow("this is a conversation, but the rows before it are plain text")
            raise OtherKindError(
                f"{record.where}: this is a conversation",
                f"Add {reading.request.override_for('conversations')} to train on its answers",
            )
        seen += 1
        fields.refuse_media()
        text = fields.text("text", required=True)
        if options.is_read_as_now and eos and text.rstrip().endswith(eos):
            # A chat template leaves a line break after the end token.
            text = text.rstrip()
        if unread := fields.unread():
            reading.tally.add_unused(unread, record.where)
        if not text or text.isspace():
            reading.tally.add("empty", record.where)
            return ""
        return text

    with IndexedWriter(f"{prefix}{TEXT_SUFFIX}", token_type(tokenizer.vocab_size)) as writer:
        for tokens in _encoded(filter(None, reading.convert(text_of)), tokenizer):
            writer.add(tokenizer.without_doubles(tokens) if options.is_read_as_now else tokens)
        if not writer.lengths:
            raise reading.nothing_left()
    short = lines > MANY_LINES and line_characters < lines * SHORT_LINE_CHARACTERS
    if short and options.document == "line":
        reading.tally.remarks.append(
            "each of its short lines is taken as a document. For running text, "
            "set dataset.document=paragraph or dataset.document=file."
        )
    return reading.tally.facts()


def _encoded(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Tokens]:
    """While the tokenizer's threads work on one batch, this one writes and reads the others."""
    waiting: Iterable[Tokens] = ()
    with ThreadPoolExecutor(1) as background:
        for batch in batched(texts, len):
            short_ones = [text for text in batch if not is_long(text)]
            encoding = background.submit(tokenizer.encode_documents, short_ones)
            yield from waiting
            waiting = _in_order(batch, encoding, tokenizer)
            if len(short_ones) < len(batch):
                # No second long text is read while this one is in memory.
                yield from waiting
        yield from waiting


def _in_order(
    batch: list[str], encoding: Future[list[Tokens]], tokenizer: Tokenizer
) -> Iterator[Tokens]:
    short_ones = iter(encoding.result())
    for text in batch:
        yield encode_long_document(tokenizer, text) if is_long(text) else next(short_ones)
