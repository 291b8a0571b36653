"""Tokenises conversations, cuts them to length and stores them, one sequence a sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from launcher.data.batches.collate import IGNORED
from launcher.data.chat.conversation import read_conversation
from launcher.data.chat.cutting import tokens_to_keep, without_broken_units
from launcher.data.chat.marks import is_marked_bad, refuse_preference_pair
from launcher.data.chat.rendering import (
    ADDED_STOP,
    IN_CALL,
    TEMPLATE_TEXT,
    TRAINED,
    Rendered,
    Renderer,
)
from launcher.data.chat.template import ChatTemplate
from launcher.data.kinds import OtherKindError
from launcher.data.readers.fields import Fields
from launcher.data.readers.records import BadRow, Record
from launcher.data.storage.cache import Facts
from launcher.data.storage.indexed import IndexedColumns
from launcher.data.tokenizing.additional import AdditionalColumns
from launcher.data.tokenizing.long_text import Encoded, encode_in_windows, is_long
from launcher.data.tokenizing.reading import Reading, batched
from launcher.data.tokenizing.tokenizer import Tokenizer
from launcher.errors import UserError
from launcher.options.model import TokenizerOptions


@dataclass(frozen=True)
class Sample:
    where: str
    input_ids: np.ndarray
    # Unshifted.
    labels: np.ndarray
    # For each token, the turn whose text it is, or TEMPLATE_TEXT.
    turn: np.ndarray
    additional: list[np.ndarray]
    # For each token, whether it is part of the same character or tool call as the one before.
    continues: np.ndarray | None = None


@dataclass(frozen=True)
class RenderedRow:
    where: str
    rendered: Rendered
    additional: list[np.ndarray]


def _template_name(options: TokenizerOptions) -> str | None:
    given = options.chat_template
    if given is None:
        return f"that of {options.path}" if options.path else None
    return None if "{{" in given or "{%" in given else given


class Conversations:
    """One pass from a source's rows to samples."""

    def __init__(self, reading: Reading, tokenizer: Tokenizer) -> None:
        request = reading.request
        self.reading, self.tokenizer, self.tally = reading, tokenizer, reading.tally
        if request.dataset.use_chat_template is False and not tokenizer.chat_templates:
            self.template = ChatTemplate.stand_in(tokenizer)
        else:
            self.template = ChatTemplate.of(tokenizer, _template_name(request.tokenizer))
        self.renderer = Renderer(self.template, request.dataset)
        self.additional = AdditionalColumns(request.finetune, tokenizer)
        self.stops: set[str] = set()
        self.saw_own_kind = False

    def write(self, prefix: Path) -> Facts:
        facts = write_samples(prefix, self.samples(), self.reading)
        added = self.template.added_tokens
        return facts | {"stop_ids": sorted(added[token] for token in self.stops if token in added)}

    def samples(self) -> Iterator[Sample]:
        rows = chain.from_iterable(self.reading.convert(self._render))
        for batch in batched(rows, lambda row: len(row.rendered.text)):
            backend, texts = self.tokenizer.bare_backend, [row.rendered.text for row in batch]
            short_ones = iter(backend.encode_batch([text for text in texts if not is_long(text)]))
            for row, text in zip(batch, texts, strict=True):
                stretches: Iterable[Encoded] = (
                    encode_in_windows(backend, text)
                    if is_long(text)
                    else [Encoded.of(next(short_ones))]
                )
                yield _labelled(row, chain(self._bos(row.rendered), stretches))
        self.tally.remarks += self._remarks()

    def _bos(self, rendered: Rendered) -> list[Encoded]:
        """As an id, because its spelling would change how SentencePiece splits the first word."""
        tokenizer = self.tokenizer
        if not (rendered.is_bare and tokenizer.adds_bos):
            return []
        if rendered.text.startswith(tokenizer.special_tokens["bos_token"]):
            return []
        return [Encoded(np.array([tokenizer.bos_id], np.int32), *np.zeros((2, 1), np.int64))]

    def _fields(self, record: Record) -> tuple[Fields, str]:
        if not isinstance(record.value, str):
            fields = Fields(record, self.reading.columns)
            refuse_preference_pair(fields, self.reading.request.override_for("pairs"))
            if (form := self.reading.columns.form(fields)) != "text":
                self.saw_own_kind = True
                return fields, form
        if self.saw_own_kind:
            raise BadRow("this is plain text, but the rows before it are conversations")
        raise OtherKindError(
            f"{record.where}: this is plain text, not a conversation",
            f"Use {self.reading.request.override_for('text')}",
        )

    def _render(self, record: Record) -> list[RenderedRow]:
        """One for each side, or none if the row is left out."""
        fields, form = self._fields(record)
        if is_marked_bad(fields):
            self.tally.add("marked_bad", record.where)
            return []
        conversation = read_conversation(fields, form, self.template)
        if not conversation.turns:
            self.tally.add("all_marked", record.where)
            return []
        rendered, values = self.renderer.render(conversation), self.additional.read(fields)
        if conversation.had_trailing_turns:
            rendered.events.add("trailing")
        if any(turn.is_empty for turn in conversation.turns if turn.role == "assistant"):
            rendered.events.add("empty_answer")
        return self._counted(fields, conversation.unused, [rendered], values)

    def _counted(
        self, fields: Fields, unused: list[str], sides: list[Rendered], values: list[np.ndarray]
    ) -> list[RenderedRow]:
        """A row's samples, once what happened to the row has been noted."""
        for event in sorted({event for side in sides for event in side.events}):
            self.tally.add(event, fields.where)
        not_shown = [path for side in sides for path in side.unused]
        self.tally.add_unused(fields.unread() + unused + not_shown, fields.where)
        self.stops.update(*(side.stops for side in sides))
        return [RenderedRow(fields.where, side, values) for side in sides]

    def _remarks(self) -> Iterator[str]:
        for name in sorted(self.additional.look_like_numbers):
            yield (
                f"every value of {name} is a number in quotes, and is read as text. "
                f"Set finetune.additional_key_types.{name}=number or =text."
            )
        stops = self.renderer.stops
        if stops.falls_back_on_eos and self.reading.request.dataset.use_chat_template is not False:
            marker = stops.after_last.strip()
            ends = f"{marker!r}, which is no token of this tokenizer" if marker else "no token"
            yield (
                f"the chat template ends an answer with {ends}. "
                f"The model is trained to stop with {stops.eos} instead."
            )
        for token in sorted(self.stops - {*stops.tokens, stops.eos}):
            yield (
                f"some answers end with {token}. To stop there, an export needs its id in the "
                "eos_token_id of generation_config.json."
            )


def _by_token(rendered: Rendered, stretches: Iterable[Encoded]) -> Iterator[list[np.ndarray]]:
    """For each stretch: its tokens' ids, turns and bits, and which continue a character."""
    previous_end = 0
    for ids, starts, ends in stretches:
        # The bytes of one character all have its offsets.
        continues = starts < np.concatenate([[previous_end], ends[:-1]])
        previous_end = ends[-1] if len(ends) else previous_end
        starts = np.minimum(starts, len(rendered.text) - 1)
        ends = np.maximum(ends, starts + 1)
        # A token that reaches into an answer is trained, such as a word with its space.
        low, high = starts.min(initial=len(rendered.text)), ends.max(initial=0)
        trained_before = np.concatenate(
            [[0], np.cumsum(rendered.kind[low:high] & TRAINED, dtype=np.int32)]
        )
        trained = trained_before[ends - low] > trained_before[starts - low]
        first, last = rendered.turn[starts], rendered.turn[ends - 1]
        turn = np.where(first == last, first, TEMPLATE_TEXT)
        yield [ids, turn, rendered.kind[starts] | rendered.kind[ends - 1] | trained, continues]


def _labelled(row: RenderedRow, stretches: Iterable[Encoded]) -> Sample:
    rendered = row.rendered
    columns = zip(*_by_token(rendered, stretches), strict=True)
    ids, turn, kind, continues = map(np.concatenate, columns)
    del columns
    trained = (kind & TRAINED) > 0
    labels = np.where(trained, ids, IGNORED)
    continues[1:] |= (kind[1:] & kind[:-1] & IN_CALL) > 0
    if (kind & ADDED_STOP).any():
        # The template's own next token takes the stop as its label, so the ids stay the template's.
        added = np.flatnonzero(((kind[:-1] & ADDED_STOP) > 0) & ~trained[1:])
        labels[added + 1], continues[added + 1] = ids[added], continues[added]
        turn[added + 1] = TEMPLATE_TEXT
        ids, labels, turn, continues = (np.delete(a, added) for a in (ids, labels, turn, continues))
    return Sample(row.where, ids, labels, turn, row.additional, continues)


def write_samples(prefix: Path, samples: Iterable[Sample], reading: Reading) -> Facts:
    """A row's samples follow each other. Additional columns are stored under their numbers."""
    tally, writers = reading.tally, IndexedColumns(prefix)
    with writers:
        for row in zip(*[iter(samples)] * len(reading.request.sides), strict=True):
            where, masks = row[0].where, _kept_of_row(row, reading)
            kept = list(map(_kept_columns, row, masks))
            if any((columns["labels"] == IGNORED).all() for columns in kept):
                tally.add("dropped", where)
                continue
            if not all(keep.all() for keep in masks):
                tally.add("cut", where)
            if len(kept) == 2 and np.array_equal(kept[0]["input_ids"], kept[1]["input_ids"]):
                tally.add("same_answers", where)
            for columns in kept:
                writers.add(columns)
    if not writers.files:
        raise reading.nothing_left()
    return tally.facts()


def _kept_columns(sample: Sample, keep: np.ndarray) -> dict[str, np.ndarray]:
    columns = {"input_ids": sample.input_ids[keep], "labels": sample.labels[keep]}
    # Nothing comes before the first token to predict it from.
    columns["labels"][:1] = IGNORED
    for number, values in enumerate(sample.additional):
        for_each_token = values.dtype.kind == "f" and len(values) > 1
        columns[str(number)] = values[keep] if for_each_token else values
    return columns


def _kept_of_row(row: Sequence[Sample], reading: Reading) -> list[np.ndarray]:
    """The longest sample is cut as if alone. The other of a pair keeps that part of the prompt."""
    longest = max(reversed(row), key=lambda sample: len(sample.input_ids))
    of_longest = _kept_tokens(longest, reading)

    def kept(sample: Sample) -> np.ndarray:
        size = len(sample.input_ids)
        if sample is longest or of_longest.all():
            return of_longest[:size]
        is_prompt = (sample.labels == IGNORED) & (longest.labels[:size] == IGNORED)
        prompt = int(np.cumprod(is_prompt & (sample.input_ids == longest.input_ids[:size])).sum())
        rest = replace(
            sample,
            input_ids=sample.input_ids[prompt:],
            labels=sample.labels[prompt:],
            turn=sample.turn[prompt:],
            continues=None if sample.continues is None else sample.continues[prompt:],
        )
        spent = int(of_longest[:prompt].sum())
        return np.concatenate([of_longest[:prompt], _kept_tokens(rest, reading, spent)])

    return list(map(kept, row))


def _kept_tokens(sample: Sample, reading: Reading, spent: int = 0) -> np.ndarray:
    """A mask. `spent` tokens of the row are taken already."""
    request, length = reading.request, len(sample.input_ids)
    budget = request.seq_length - spent
    if request.finetune.no_cut_token:
        if request.max_positions is not None and length > request.max_positions:
            raise UserError(
                f"{sample.where}: the row has {length:,} tokens, but the model has only "
                f"{request.max_positions:,} positions, and finetune.no_cut_token is on."
            )
        return np.ones(length, bool)
    if length <= budget:
        return np.ones(length, bool)
    if request.finetune.cut_max_seqlen:
        keep = np.arange(length) < budget
    else:
        keep = tokens_to_keep(sample.labels != IGNORED, sample.turn, budget)
    return keep if sample.continues is None else without_broken_units(keep, sample.continues)
