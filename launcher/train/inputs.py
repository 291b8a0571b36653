"""What a run reads and may first have to fetch or build: pretrained weights and the data cache."""

from pathlib import Path

from launcher.errors import UserError
from launcher.files.manifest import Manifest, checkpoint_folders, find_checkpoint
from launcher.schema import Config
from launcher.weights.origin import Origin


def require_vocabulary(config: Config) -> None:
    """`plan` can do without the tokenizer. A run cannot."""
    if config.model.vocab_size is None:
        reason = next((text for text in config.warnings if "vocab_size" in text), "give it.")
        raise UserError(f"model.vocab_size: {reason}")


def build_data_cache(config: Config) -> None:
    """Tokenise what the cache lacks. The ranks warn of skipped rows, into the run's log."""
    from launcher.data import DataRequest, open_corpus

    require_vocabulary(config)
    open_corpus(DataRequest.from_config(config), warn=False)


def fetch_weights(origin: Origin | None) -> None:
    """Download a Hugging Face model's weights, and check their names, shapes and types."""
    if origin is not None:
        from launcher.weights.huggingface.reading import HuggingFaceWeights

        HuggingFaceWeights(origin.model, origin.description)


def starting_manifest(config: Config, evaluated: str | None = None) -> Manifest | None:
    """Of the checkpoint that is evaluated, or that the run goes on from."""
    path = evaluated or config.run_dir
    if path is None or not (evaluated or checkpoint_folders(Path(path))):
        return None
    return find_checkpoint(Path(path), verify=False)[1]


def pretrained_model(config: Config, start: Manifest | None) -> Origin | None:
    """The Hugging Face model whose weights the ranks will read, if any.

    A checkpoint replaces it, unless that leaves frozen weights out.
    """
    if start is not None and not start.progress["frozen_digests"] and config.finetune.lora is None:
        return None
    return Origin.of(config, start).huggingface_root()
