"""What `export` writes, once its request has been checked."""

import argparse
import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from launcher.cli.saved_model import SavedModel, has_base_tokenizer
from launcher.devices.precision import DTYPES
from launcher.errors import UserError
from launcher.families.nf4 import require_package
from launcher.families.tensors import TensorSpec
from launcher.options.finetune import LoraOptions
from launcher.store.manifest import WEIGHT_SECTIONS, Manifest
from launcher.weights.huggingface import adapter, export, settings, tokenizer_files, writing
from launcher.weights.huggingface.base import is_misread_by_peft, open_base
from launcher.weights.huggingface.entries import ADAPTER_BASE
from launcher.weights.source import RunWeights, read_saved

WITH_NF4_BASE = (
    "This adapter was trained on %s in nf4, so it comes with those weights, dequantised. "
    "--no-base leaves them out."
)
WITHOUT_NF4_BASE = (
    "This adapter was trained on %s in nf4. In transformers, load that with BitsAndBytesConfig("
    'load_in_4bit=True, bnb_4bit_quant_type="nf4"). The weights then differ from those of the run '
    "only in routed experts, which it does not quantise, and where 64 does not divide a width."
)
MERGED_INTO_NF4 = (
    "The adapters are merged into the dequantised nf4 weights that they were trained on. "
    "Another program that quantises this model to nf4 rounds most of their change away."
)

log = logging.getLogger(__name__)


def export_model(options: argparse.Namespace, checkpoints: list[tuple[Path, Manifest]]) -> None:
    """`options` are the command's. All but the weights, which are averaged, is the last one's."""
    *earlier, saved = (SavedModel(*each, options.weights, options.base) for each in checkpoints)
    shapes = [
        {n: t.shape for n, t in each.description.tensors.items()} for each in (*earlier, saved)
    ]
    if any(each != shapes[-1] for each in shapes):
        raise UserError("--average: the model's tensors changed between these checkpoints")
    with writing.new_folder(options.output, options.overwrite) as folder:
        if options.adapter and (lora := saved.finetune.lora):
            _write_adapter(folder, saved, lora, options)
        else:
            readers = [each.open_weights().read for each in (*earlier, saved)]
            _write_model(folder, saved, partial(_mean, readers), options)
            if saved.origin.base_precision:
                log.warning(MERGED_INTO_NF4)


def _mean(readers: Sequence[export.Weights], tensor: TensorSpec) -> Tensor:
    """As the last one plus the mean difference, so that a frozen tensor keeps its bits."""
    last = readers[-1](tensor)
    if len(readers) == 1:
        return last
    return last.float() + sum(read(tensor).float() - last for read in readers[:-1]) / len(readers)


def _write_model(
    folder: Path, saved: SavedModel, weights: export.Weights, options: argparse.Namespace
) -> None:
    model, description, tokenizer = saved.model, saved.description, saved.tokenizer
    tokenizer_files.write_tokenizer(folder, saved.run_dir, tokenizer)
    base = open_base(saved.origin, description, is_asked_for=options.base is not None)
    dtype = DTYPES.get(options.dtype) or export.lossless_dtype(description, weights, base.config)
    shard_bytes = int(options.shard_gb * 1e9)
    mtp_layers = export.write_weights(folder, model, description, weights, base, dtype, shard_bytes)
    is_the_models = tokenizer.path == saved.config["model"]["path"]
    settings_for = partial(
        settings.settings_of,
        model,
        dtype,
        base,
        mtp_layers=mtp_layers,
        has_base_tokenizer=has_base_tokenizer(saved.reader.manifest),
        is_chat=bool(saved.finetune.is_instruction_dataset),
    )
    original = model.path if is_the_models else tokenizer.path
    settings.write_settings(folder, settings_for, base, original)


def _write_adapter(
    folder: Path, saved: SavedModel, lora: LoraOptions, options: argparse.Namespace
) -> None:
    tokenizer_files.write_tokenizer(folder, saved.run_dir, saved.tokenizer)
    origin, weights = saved.origin, None
    changed = settings.changes_from_base(origin.source, origin.model)
    # Whether PEFT would make another model of `model.path` than the run started from.
    is_other = changed or origin.source.kind == "run" or is_misread_by_peft(origin.model)
    if is_other and options.no_base:
        raise UserError("--no-base: this run's base differs from model.path in more than nf4")
    if is_other or (origin.base_precision and not options.no_base):
        weights = _weights_if_base_is_there(saved)
    if origin.base_precision and not is_other:
        log.warning(WITH_NF4_BASE if weights else WITHOUT_NF4_BASE, origin.model.path)
    if changed:
        log.warning(
            "An adapter holds no config, and this run differs from its base in %s. "
            "Load it on %s the run's values.",
            ", ".join(changed),
            f"the base in {ADAPTER_BASE}, which has" if weights else "a copy of that base with",
        )
    if weights:
        (folder / ADAPTER_BASE).mkdir()
        _write_model(folder / ADAPTER_BASE, saved, weights.read_base, options)
        base_name: str | None = str(options.output.absolute() / ADAPTER_BASE)
        log.info("This adapter's base model is written beside it, as %s.", base_name)
    elif base_name := saved.model.path:
        base_name = os.path.abspath(base_name) if os.path.isdir(base_name) else base_name
        if saved.finetune.is_instruction_dataset:
            settings.warn_of_stops_beyond_base(folder, base_name)
    trained = partial(read_saved, saved.reader, WEIGHT_SECTIONS[saved.weights])
    dtype = DTYPES.get(options.dtype) or torch.float32
    adapter.write_adapter(folder, origin, lora, trained, dtype, base_name)


def _weights_if_base_is_there(saved: SavedModel) -> RunWeights | None:
    require_package(saved.origin.base_precision)
    if saved.base_path is not None:
        return saved.open_weights()
    try:
        return RunWeights(saved.reader, saved.weights, "--weights")
    except UserError as error:
        log.warning(
            "%s\nSo the adapter is written without its base. Load it on an export of that.", error
        )
        return None
