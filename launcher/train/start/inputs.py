"""What a run reads and may first have to fetch or build: pretrained weights and the data cache."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from launcher.errors import UserError
from launcher.files.hub import tokenizer_folder
from launcher.files.vocabulary import listed_tokens
from launcher.options.model import TokenizerOptions
from launcher.planning.plan import missing_paths
from launcher.schema import Config
from launcher.store.manifest import (
    Manifest,
    checkpoint_folders,
    find_checkpoint,
    holds_run_weights,
    read_manifest,
    resumed_manifest,
)
from launcher.weights.origin import Origin

if TYPE_CHECKING:
    from launcher.data.batches.loader import Data
    from launcher.data.request import DataRequest

SAMPLED_BLOCKS, BLOCK_BYTES = 256, 4096


def require_vocabulary(config: Config) -> None:
    """`plan` can do without the tokenizer. A run cannot."""
    if config.model.vocab_size is None:
        reason = next((text for text in config.warnings if "vocab_size" in text), "give it.")
        raise UserError(f"model.vocab_size: {reason}")


def data_request(config: Config, workers: int | None = None, **details: Any) -> "DataRequest":
    from launcher.data.request import DataRequest

    changes: dict[str, Any] = {"tokenizer": tokenizer_at_hand(config)}
    if workers is not None:
        changes["dataset"] = config.dataset.model_copy(update={"workers": workers})
    return DataRequest.from_config(config.model_copy(update=changes), **details)


def tokenizer_at_hand(config: Config) -> TokenizerOptions:
    """A run that has begun has its own copy, which stands in for a tokenizer that is gone."""
    options, parent = config.tokenizer, config.checkpoint.branch_from
    runs = [config.run_dir, parent and Path(parent).parent.parent]
    copies = (Path(run, "tokenizer") for run in runs if run)
    if (own := next(filter(Path.is_dir, copies), None)) is None:
        return options
    gone = {}
    if options.path is not None:
        try:
            tokenizer_folder(options.path, "tokenizer.path")
        except UserError:
            gone["path"] = str(own)
    if "tokenizer.chat_template" in dict(missing_paths(config)):
        gone["chat_template"] = str(own / "chat_template.jinja")
    start = starting_manifest(config) if gone else None
    used = {} if start is None else start.config["tokenizer"]
    changes = {key: path for key, path in gone.items() if used.get(key) == getattr(options, key)}
    return options.model_copy(update=changes)


def build_data_cache(config: Config, trains: bool = True) -> None:
    """Tokenise what the cache lacks. The ranks warn of skipped rows, into the run's log."""
    from launcher.data.batches.loader import open_corpus

    require_vocabulary(config)
    open_corpus(data_request(config, trains=trains), warn=False)


def cached_data(config: Config) -> "Data | None":
    """The run's data at its start, if opening it needs no tokenising or long read."""
    # Even the imports would slow `plan` down, so they are kept for when the data is of use.
    if config.dataset.name == "demo":
        return None
    if config.model.vocab_size is None or any(missing_paths(config)):
        return None
    from launcher.data.batches.loader import open_data
    from launcher.data.batches.positions import Bookmark
    from launcher.data.storage.cache import NotCachedError, looking_only
    from launcher.train.start.data_position import saved_position

    request = data_request(config, workers=0)
    try:
        with looking_only():
            data = open_data(request, build=False)
            if (start := starting_manifest(config)) and start.progress.get("samples"):
                data.go_on_from(Bookmark.from_json(saved_position(start, data)))
    except (NotCachedError, UserError):
        # Faults in the data are for the run to report: it may see other files than this machine.
        return None
    return data


def check_weights_folder(config: Config) -> list[str]:
    """Refuses a folder of pickled weights. One with only a config is enough to plan with."""
    source = config.first_weights
    if source.kind != "huggingface" or not (folder := Path(source.path)).is_dir():
        return []
    from launcher.weights.huggingface.entries import weight_files

    try:
        weight_files(source.path)
    except UserError:
        if any(path.suffix in (".bin", ".pt", ".pth", ".safetensors") for path in folder.iterdir()):
            raise
        return [f"model.path: {folder} holds no weights, which the run will need."]
    return []


def check_teacher(config: Config) -> None:
    """Refuses what its start would, as far as that shows without weights and without torch."""
    from launcher.weights import reference

    teacher = config.finetune.teacher
    if teacher is None or teacher.key in dict(missing_paths(config)):
        return
    of_teacher = reference.reference_config(config)
    ours, theirs = (listed_tokens(each.tokenizer.path) for each in (config, of_teacher))
    # A tokenizer's settings can add tokens that its file lacks, so only conflicts count here.
    reference.require_same_tokens(config, ours, ours | theirs)


def fetch_weights(origin: Origin | None) -> None:
    """Download a Hugging Face model's weights, and check their names, shapes and types."""
    if origin is not None:
        from launcher.weights.huggingface.continued_adapter import ContinuedAdapter
        from launcher.weights.huggingface.reading import open_pretrained

        open_pretrained(origin.model, origin.description)
        if origin.continued is not None:
            ContinuedAdapter(origin.model, origin.continued)


def weights_fingerprint(origin: Origin) -> str:
    """Of small blocks from all over its files, which tell two trainings of one model apart."""
    from launcher.weights.huggingface.entries import weight_files

    digest = xxhash.xxh3_128()
    for path in weight_files(origin.source.path):
        size = path.stat().st_size
        with path.open("rb") as file:
            for number in range(SAMPLED_BLOCKS):
                file.seek(size * number // SAMPLED_BLOCKS)
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()


def is_first_weights(config: Config, evaluated: Path | str) -> bool:
    """Whether `eval` was given a Hugging Face model, in place of a run or a checkpoint."""
    return str(evaluated) == config.model.path and not holds_run_weights(Path(evaluated))


def fetch_reference(config: Config, start: Manifest | None) -> None:
    """Download and check a named reference. A resumed run seldom needs it, and sees to that."""
    from launcher.data.tokenizing.tokenizer import load_tokenizer
    from launcher.weights import reference

    has_tokenizer = not any(key.startswith("tokenizer.") for key, _ in missing_paths(config))
    if start is None and reference.named_reference(config):
        of_reference = reference.reference_config(config)
        if config.finetune.teacher is not None and has_tokenizer:
            # Before a download that may take an hour.
            ours = load_tokenizer(tokenizer_at_hand(config), config.dataset.cache_dir)
            reference.require_same_vocabulary(config, ours, of_reference)
        with reference.blaming_the_key(config):
            fetch_weights(Origin.of(of_reference).huggingface_root())


def starting_manifest(config: Config, evaluated: str | None = None) -> Manifest | None:
    """Of the checkpoint that is evaluated, or that the run goes on from."""
    if evaluated is not None and is_first_weights(config, evaluated):
        return None
    path = evaluated or config.run_dir
    if path is None or not (evaluated or checkpoint_folders(Path(path))):
        parent = config.checkpoint.branch_from
        return read_manifest(Path(parent)) if parent and Path(parent).is_dir() else None
    return find_checkpoint(Path(path), False)[1] if evaluated else resumed_manifest(Path(path))


def pretrained_model(config: Config, start: Manifest | None) -> Origin | None:
    """The Hugging Face model whose weights the ranks will read, if any.

    A checkpoint replaces it, unless that leaves frozen weights out.
    """
    if start is not None and not start.progress["frozen_digests"] and config.finetune.lora is None:
        return None
    return Origin.of(config, start).huggingface_root()
