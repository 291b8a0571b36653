"""What a run reads and may first have to fetch or build: pretrained weights and the data cache."""

from pathlib import Path
from typing import Any

from launcher.errors import UserError
from launcher.files.manifest import Manifest, checkpoint_folders, find_checkpoint
from launcher.options.model import ModelOptions
from launcher.schema import Config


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


def fetch_weights(model: ModelOptions | None) -> None:
    """Download a Hugging Face model's weights, and check their names, shapes and types."""
    if model is not None:
        from launcher.weights.huggingface import open_weights

        open_weights(model)


def starting_manifest(config: Config, evaluated: str | None = None) -> Manifest | None:
    """Of the checkpoint that is evaluated, or that the run goes on from."""
    path = evaluated or config.run_dir
    if path is None or not (evaluated or checkpoint_folders(Path(path))):
        return None
    return find_checkpoint(Path(path), verify=False)[1]


def pretrained_model(config: Config, start: Manifest | None) -> ModelOptions | None:
    """The Hugging Face model whose weights the ranks will read, if any.

    A checkpoint replaces it, unless that holds only adapters, which need their base.
    """
    if start is not None and config.finetune.lora is None:
        return None
    model, source = config.model, config.checkpoint.init_from
    if start is not None and "model" not in config.checkpoint.allow_changes:
        earlier = start.config["checkpoint"]["init_from"]
        if earlier is not None and (source is None or Path(earlier).is_dir()):
            source = earlier
    seen = set()
    while source is not None and source not in seen:
        seen.add(source)
        saved: dict[str, Any] = find_checkpoint(Path(source), verify=False)[1].config
        if not saved["finetune"]["lora"]:
            return None
        model, source = ModelOptions(**saved["model"]), saved["checkpoint"]["init_from"]
    return model if model.path is not None else None
