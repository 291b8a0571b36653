"""Write a run's weights as a Hugging Face model, with its config and tokenizer."""

import argparse
import logging
import math
from contextlib import suppress
from pathlib import Path

from launcher.cli.saved_model import (
    SavedModel,
    check_base_and_spec,
    has_base_tokenizer,
    load_family,
    open_weights,
)
from launcher.errors import UserError
from launcher.families.tensors import TensorSpec
from launcher.files.manifest import WEIGHT_SECTIONS, Manifest, find_checkpoint
from launcher.weights.origin import Origin

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m launcher export", description=__doc__)
    add = parser.add_argument
    add("run", type=_path, metavar="RUN_DIR", help="a run, or one of its checkpoint folders")
    add("output", type=_path, metavar="OUT_DIR")
    add("--weights", choices=WEIGHT_SECTIONS, default="raw")
    add("--adapter", action="store_true", help="a LoRA run as a PEFT adapter, not merged")
    add(
        "--dtype",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="auto: the base model's if that rounds no weight, else fp32",
    )
    add("--shard-gb", type=_gigabytes, default=4.0, metavar="GB", help="largest file (default: 4)")
    add("--overwrite", action="store_true", help="replace a model in OUT_DIR; other files stay")
    add("--base", metavar="PATH", help="where the run's model.path is now, if it has moved")
    add(
        "--ignore-spec",
        action="store_true",
        help="the run's model.spec computes the same as the standard layers",
    )
    options = parser.parse_args(arguments)
    checkpoint, manifest = find_checkpoint(options.run)
    _check_request(options, checkpoint, manifest)
    _export(options, checkpoint, manifest)
    what = f"{options.weights} {'adapter' if options.adapter else 'weights'}"
    print(f"Wrote the {what} of step {manifest.step} to {options.output}")
    return 0


def _path(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _gigabytes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def _check_request(options: argparse.Namespace, checkpoint: Path, manifest: Manifest) -> None:
    config = manifest.config
    model = config["model"]
    manifest.section_of(options.weights, "--weights", checkpoint)
    load_family(manifest, checkpoint)
    if options.adapter and not config["finetune"]["lora"]:
        raise UserError("--adapter: this run did not use finetune=lora")
    if options.adapter and not Origin.of_checkpoint(manifest).source.is_pretrained:
        raise UserError("--adapter: this run's base weights were random, so export it merged")
    check_base_and_spec(manifest, options.base, options.ignore_spec)
    output, run_dir = options.output.resolve(), checkpoint.resolve().parent.parent
    inputs = [checkpoint, run_dir / "tokenizer", model["path"], options.base]
    # The model that an earlier run started from may have tensors to carry over.
    with suppress(UserError):
        inputs.append(Origin.of_checkpoint(manifest).first_model_path())
    if output in [Path(path).resolve() for path in inputs if path]:
        raise UserError(f"{options.output}: the run itself needs this folder. Choose another")


def _export(options: argparse.Namespace, checkpoint: Path, manifest: Manifest) -> None:
    import torch

    from launcher.checkpoint.tensors import CheckpointReader
    from launcher.devices.precision import DTYPES
    from launcher.weights.huggingface import adapter, export, settings, tokenizer_files, writing
    from launcher.weights.huggingface.base import open_base
    from launcher.weights.source import saved_key

    saved, reader = SavedModel.of(manifest, options.base), CheckpointReader(checkpoint, manifest)
    origin, model, description = saved.origin, saved.model, saved.description
    finetune, lora, tokenizer = saved.finetune, saved.finetune.lora, saved.tokenizer
    original = model.path if tokenizer.path == saved.config["model"]["path"] else tokenizer.path

    with writing.new_folder(options.output, options.overwrite) as folder:
        tokenizer_files.write_tokenizer(folder, checkpoint.resolve().parent.parent, tokenizer)
        dtype = DTYPES.get(options.dtype)
        if options.adapter and lora:
            section = WEIGHT_SECTIONS[options.weights]

            def adapters(tensor: TensorSpec) -> torch.Tensor:
                return reader.read(saved_key(reader, section, tensor))

            adapter.write_adapter(folder, origin, lora, adapters, dtype or torch.float32)
            if origin.source.kind == "run":
                log.info("This adapter's base model is the export of %s.", origin.source.path)
            settings.warn_of_changes_from_base(origin.source, model)
            if finetune.is_instruction_dataset:
                settings.warn_of_stops_beyond_base(folder, model)
            return
        weights = open_weights(reader, options.weights, options.base).read
        base = open_base(origin, description, is_asked_for=options.base is not None)
        dtype = dtype or export.lossless_dtype(description, weights, base.config)
        shard_bytes = int(options.shard_gb * 1e9)
        mtp_layers = export.write_weights(
            folder, model, description, weights, base, dtype, shard_bytes
        )
        settings.write_settings(
            folder,
            model,
            dtype,
            base,
            mtp_layers=mtp_layers,
            has_base_tokenizer=has_base_tokenizer(manifest),
            original_tokenizer=original,
            is_chat=bool(finetune.is_instruction_dataset),
        )
