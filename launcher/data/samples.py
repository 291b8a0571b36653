"""Cuts labelled samples to length and stores them, one sequence a sample."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.data.additional import AdditionalColumns
from launcher.data.cache import Facts
from launcher.data.chat.conversation import read_conversation
from launcher.data.chat.cutting import tokens_to_keep
from launcher.data.chat.rendering import TEMPLATE_TEXT, Rendered, Renderer
from launcher.data.collate import IGNORED
from launcher.data.indexed import IndexedWriter, column_prefix
from launcher.data.readers.records import BadRow, Record
from launcher.data.reading import Reading, batched
from launcher.data.tokenizer import Tokenizer
from launcher.errors import UserError


@dataclass(frozen=True)
class Sample:
    where: str
    input_ids: np.ndarray
    # Unshifted.
    labels: np.ndarray
    # For each token, the turn whose text it is, or TEMPLATE_TEXT.
    turn: np.ndarray
    additional: list[np.ndarray]


def write_conversations(prefix: Path, reading: Reading, tokenizer: Tokenizer) -> Facts:
    return write_samples(prefix, _tokenise(reading, tokenizer), reading)


def _tokenise(reading: Reading, tokenizer: Tokenizer) -> Iterator[Sample]:
    renderer = Renderer(tokenizer, reading.request.dataset)
    additional = AdditionalColumns(reading.request.finetune, tokenizer)
    seen = False

    def render(record: Record) -> tuple[str, Rendered, list[np.ndarray]]:
        nonlocal seen
        fields = None if isinstance(record.value, str) else reading.fields(record)
        if fields is None or (form := reading.columns.form(fields)) == "text":
            problem = (
                "this is plain text, not a conversation. Use finetune=none, or with LoRA "
                "finetune.is_instruction_dataset=false"
            )
            raise BadRow(problem) if seen else UserError(f"{record.where}: {problem}.")
        seen = True
        conversation = read_conversation(fields, form)
        rendered, values = renderer.render(conversation), additional.read(fields)
        answers = [turn for turn in conversation.turns if turn.role == "assistant"]
        events = {
            "trailing": conversation.had_trailing_turns,
            "system_merged": rendered.system_merged,
            "empty_answer": any(not (turn.text.strip() or turn.calls) for turn in answers),
        }
        for event, happened in events.items():
            if happened:
                reading.tally.add(event, record.where)
        return record.where, rendered, values

    for batch in batched(reading.convert(render), lambda item: len(item[1].text)):
        encodings = tokenizer.bare_backend.encode_batch([rendered.text for _, rendered, _ in batch])
        for (where, rendered, values), encoding in zip(batch, encodings, strict=True):
            ids = np.array(encoding.ids, dtype=np.int32)
            starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
            starts = np.minimum(starts, len(rendered.text) - 1)
            ends = np.maximum(ends, starts + 1)
            # A token that reaches into an answer is trained, such as a word with its space.
            trained_before = np.concatenate([[0], np.cumsum(rendered.trained)])
            trained = trained_before[ends] > trained_before[starts]
            first, last = rendered.turn[starts], rendered.turn[ends - 1]
            turn = np.where(first == last, first, TEMPLATE_TEXT)
            yield Sample(where, ids, np.where(trained, ids, IGNORED), turn, values)
    for name in sorted(additional.look_like_numbers):
        reading.tally.remarks.append(
            f"every value of {name} is a number in quotes, and is read as text. "
            f"Set finetune.additional_key_types.{name}=number or =text."
        )
    if not (renderer.template.ending or renderer.template.ends_with_token):
        reading.tally.remarks.append(
            "the chat template puts no token at the end of an answer, so stopping is not trained."
        )


def write_samples(prefix: Path, samples: Iterable[Sample], reading: Reading) -> Facts:
    """Additional columns are stored under their numbers, whatever their names."""
    writers: list[IndexedWriter] = []
    with ExitStack() as stack:
        for sample in samples:
            keep = _kept(sample, reading)
            ids, labels = sample.input_ids[keep], sample.labels[keep]
            # Nothing comes before the first token to predict it from.
            labels[:1] = IGNORED
            if (labels == IGNORED).all():
                reading.tally.add("dropped", sample.where)
                continue
            if len(ids) < len(sample.input_ids):
                reading.tally.add("cut", sample.where)
            columns = [ids, labels]
            for values in sample.additional:
                for_each_token = values.dtype.kind == "f" and len(values) > 1
                columns.append(values[keep] if for_each_token else values)
            if not writers:
                names = ["input_ids", "labels", *map(str, range(len(sample.additional)))]
                for name, values in zip(names, columns, strict=True):
                    dtype = np.float32 if values.dtype.kind == "f" else np.int32
                    writer = IndexedWriter(column_prefix(prefix, name), dtype)
                    writers.append(stack.enter_context(writer))
            for writer, values in zip(writers, columns, strict=True):
                writer.add(values)
    if not writers:
        raise reading.nothing_left()
    return reading.tally.facts()


def _kept(sample: Sample, reading: Reading) -> np.ndarray:
    request, length = reading.request, len(sample.input_ids)
    if request.finetune.no_cut_token:
        if request.max_positions is not None and length > request.max_positions:
            raise UserError(
                f"{sample.where}: the row has {length:,} tokens, but the model has only "
                f"{request.max_positions:,} positions, and finetune.no_cut_token is on."
            )
        return np.ones(length, bool)
    if length <= request.seq_length or request.finetune.cut_max_seqlen:
        return np.arange(length) < request.seq_length
    return tokens_to_keep(sample.labels != IGNORED, sample.turn, request.seq_length)
