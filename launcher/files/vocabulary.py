"""A tokenizer's vocabulary and its size, read without loading the tokenizer where that can be."""

from contextlib import suppress
from pathlib import Path

from launcher.errors import UserError
from launcher.files.hub import read_json, tokenizer_folder


def tokenizer_size(path_or_id: str, key: str = "tokenizer.path") -> int:
    """One more than the largest token id, added tokens included."""
    folder = tokenizer_folder(path_or_id, key)
    if not (folder / "tokenizer.json").exists():
        return _size_by_loading(folder, key)
    document = read_json(folder / "tokenizer.json", key)
    settings = folder / "tokenizer_config.json"
    added = read_json(settings, key).get("added_tokens_decoder") if settings.exists() else None
    try:
        vocabulary = document["model"]["vocab"]
        ids = [max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1]
        ids += [token["id"] for token in document.get("added_tokens") or ()]
        return 1 + max(*ids, *map(int, added or ()), 0)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{key}: {folder / 'tokenizer.json'} is not a tokenizer") from error


def listed_tokens(path_or_id: str | None) -> dict[int, str]:
    """Those in its tokenizer.json, by id. There are none if that cannot be read here."""
    from tokenizers import Tokenizer

    # The library raises bare Exceptions.
    with suppress(Exception):
        if path_or_id is not None:
            file = tokenizer_folder(path_or_id, "tokenizer.path") / "tokenizer.json"
            return {n: token for token, n in Tokenizer.from_file(str(file)).get_vocab().items()}
    return {}


def _size_by_loading(folder: Path, key: str) -> int:
    """Older formats need transformers itself, which takes seconds."""
    if not any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
        raise UserError(f"{key}: {folder} has no tokenizer.json")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"{key}: the tokenizer in {folder} can't be loaded: {error}") from error
    return 1 + max(tokenizer.get_vocab().values())
