"""What `generate` answers with: a run's weights, or a Hugging Face model's. Nothing is written."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from launcher.cli.saved_model import SavedModel, has_base_tokenizer
from launcher.data.tokenizing.tokenizer import ByteTokenizer, template_text
from launcher.errors import UserError, first_line
from launcher.families.config_json import language_config
from launcher.files.hub import tokenizer_folder
from launcher.options.dataset import DatasetOptions
from launcher.options.model import ModelOptions, TokenizerOptions
from launcher.schema import Config
from launcher.store.manifest import Manifest
from launcher.weights.huggingface.base import Base, settings_at, settings_path
from launcher.weights.huggingface.export import Weights
from launcher.weights.huggingface.loading import load_in_transformers
from launcher.weights.huggingface.settings import TOKEN_KEYS, settings_of
from launcher.weights.origin import Origin
from launcher.weights.source import FirstWeights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model whose weights are found, but not yet read."""

    name: str
    model: ModelOptions
    weights: Weights
    tokenizer: Any
    # Whether prompts go through the chat template, and the options that training rendered with.
    is_chat: bool
    rendering: DatasetOptions
    base: Base
    has_base_tokenizer: bool = True
    # Opens the weights that it was trained from. None for a Hugging Face model.
    open_first_weights: Callable[[], Weights] | None = None

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        settings = settings_of(
            self.model,
            dtype,
            self.base,
            self.tokenizer,
            mtp_layers=0,
            has_base_tokenizer=self.has_base_tokenizer,
            is_chat=self.is_chat,
        )
        return load_in_transformers(self.model, self.weights, settings, dtype).to(device)

    def before_training(self) -> "ModelSource":
        """It gets the same template and stops at the same tokens, so only the weights differ."""
        assert self.open_first_weights is not None
        try:
            return replace(self, weights=self.open_first_weights())
        except UserError as error:
            raise UserError(
                f"{error}\nThe comparison needs the run's first weights. If its model.path has "
                "moved, give --base."
            ) from None


def of_checkpoint(
    folder: Path, manifest: Manifest, weights: str, base_path: str | None
) -> ModelSource:
    saved = SavedModel(folder, manifest, weights, base_path)
    dataset = saved.config["dataset"]
    rendering = {
        key: dataset[key] for key in ("enable_thinking", "tools_as_text", "reader_version")
    }
    # A run on plain prompts continues plain text. With --chat it takes the template after all.
    is_plain = dataset["use_chat_template"] is False
    rendering["use_chat_template"] = dataset["use_chat_template"] or None
    return ModelSource(
        str(folder),
        saved.model,
        saved.open_weights().read,
        _run_tokenizer(saved.run_dir, saved.tokenizer),
        saved.finetune.is_instruction_dataset and not is_plain,
        DatasetOptions(**rendering),
        _base_of(saved),
        has_base_tokenizer(manifest),
        lambda: FirstWeights(saved.origin).read,
    )


def of_huggingface(config: Config) -> ModelSource:
    path = str(config.model.path)
    weights, base = FirstWeights(Origin.of(config)), _base_at(path)
    if not base.generation:
        # As in transformers, config.json then says where to stop.
        ids = {key: base.config[key] for key in TOKEN_KEYS if base.config.get(key) is not None}
        base = replace(base, generation=ids)
    tokenizer = _tokenizer_at(
        tokenizer_folder(str(config.tokenizer.path), "model.path"), AutoTokenizer
    )
    is_chat = bool(tokenizer.chat_template)
    name = config.model.adapter or path
    return ModelSource(name, config.model, weights.read, tokenizer, is_chat, DatasetOptions(), base)


def _base_of(saved: SavedModel) -> Base:
    """The one that an export would take its settings from."""
    try:
        path = settings_path(saved.origin)
        return Base() if path is None else _base_at(path)
    except UserError as error:
        if saved.base_path is not None:
            raise UserError(f"--base: {error}") from None
        log.warning(
            "%s. The base model's generation settings are not used. If it has moved, give --base.",
            str(error).rstrip("."),
        )
        return Base()


def _base_at(path: str) -> Base:
    config, generation = settings_at(path)
    return Base(language_config(config), generation)


def _run_tokenizer(run_dir: Path, options: TokenizerOptions) -> Any:
    if (saved := run_dir / "tokenizer").is_dir():
        return _tokenizer_at(saved, PreTrainedTokenizerFast)
    # The checkpoint was moved out of its run.
    if options.path is None:
        ours = ByteTokenizer()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=ours.backend, **ours.special_tokens)
        tokenizer.chat_template = ours.chat_templates["default"]
    else:
        tokenizer = _tokenizer_at(tokenizer_folder(options.path, "tokenizer.path"), AutoTokenizer)
    if options.chat_template is not None:
        tokenizer.chat_template = template_text(options.chat_template)
    return tokenizer


def _tokenizer_at(folder: Path, loader: Any) -> Any:
    try:
        return loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises errors of many kinds
        raise UserError(f"{folder}: cannot load a tokenizer: {first_line(error)}") from None
