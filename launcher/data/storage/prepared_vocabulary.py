"""Megatron's files do not name their tokenizer, so `prepare` notes some tokens beside them."""

import json
from contextlib import suppress
from pathlib import Path

from launcher.data.storage.indexed import IndexedFile
from launcher.data.tokenizing.tokenizer import BYTE_END_ID, BYTE_SPECIAL_TOKENS, Tokenizer
from launcher.errors import UserError

SUFFIX = ".vocabulary.json"
# The ids at the start of the file, which tell it from a later one under the same name.
FIRST_IDS = 256


def note_vocabulary(tokens: IndexedFile, tokenizer: Tokenizer, name: str | None) -> None:
    """The built-in tokenizer's files need no note, as their ids give them away."""
    if tokenizer.folder is not None:
        ids = tokens.values[:FIRST_IDS].tolist()
        # A base model and its instruct model may spell these otherwise.
        added = tokenizer.backend.get_added_tokens_decoder()
        spelled = [None if each in added else tokenizer.backend.id_to_token(each) for each in ids]
        note = {"tokenizer": Path(str(name)).name, "ids": ids, "tokens": spelled}
        Path(tokens.prefix + SUFFIX).write_text(json.dumps(note))


def refuse_other_tokenizer(tokens: IndexedFile, tokenizer: Tokenizer, largest_id: int) -> None:
    """Files from other tools have no note, and pass."""
    if tokenizer.folder is None:  # Without a tokenizer, a run takes the ids as they come.
        return
    writer = _other_writer(tokens, tokenizer)
    is_bytes = BYTE_END_ID <= largest_id < BYTE_END_ID + len(BYTE_SPECIAL_TOKENS)
    if is_bytes and tokenizer.eos_id != BYTE_END_ID and BYTE_END_ID in tokens[len(tokens) - 1]:
        writer = "the built-in byte tokenizer"
    if writer:
        raise UserError(
            f"{tokens.data_path}: was prepared with {writer}, and its ids mean other text to this "
            "run's tokenizer. Give prepare and the run the same tokenizer.path."
        )


def _other_writer(tokens: IndexedFile, tokenizer: Tokenizer) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads(Path(tokens.prefix + SUFFIX).read_bytes())
        if note["ids"] == tokens.values[:FIRST_IDS].tolist():
            pairs = zip(note["ids"], note["tokens"], strict=True)
            if any(token not in (None, tokenizer.backend.id_to_token(id_)) for id_, token in pairs):
                return f"the tokenizer of {note['tokenizer']}"
    return None
