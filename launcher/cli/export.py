"""Write a run's weights as a Hugging Face model, with its config and tokenizer."""

import argparse
import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.checkpoint.stored_config import StoredConfig
from launcher.cli.saved_run import find_plugins_of
from launcher.errors import ConfigError, UserError
from launcher.families import FAMILIES, describe
from launcher.families.tensors import TensorSpec
from launcher.files.manifest import WEIGHT_SECTIONS, Manifest, find_checkpoint
from launcher.options.finetune import FinetuneOptions
from launcher.options.model import TokenizerOptions
from launcher.schema import import_plugins
from launcher.weights.origin import Origin

if TYPE_CHECKING:
    from launcher.checkpoint.tensors import CheckpointReader
    from launcher.weights.source import RunWeights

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
    _load_family(manifest, checkpoint)
    if options.adapter and not config["finetune"]["lora"]:
        raise UserError("--adapter: this run did not use finetune=lora")
    if options.adapter and not Origin.of_checkpoint(manifest).source.is_pretrained:
        raise UserError("--adapter: this run's base weights were random, so export it merged")
    if options.base is not None and not (model["path"] or config["checkpoint"]["init_from"]):
        raise UserError("--base: this run did not start from a model.path")
    if model["spec"] and not options.ignore_spec:
        raise UserError(
            f"model.spec: transformers has no {model['spec']}. "
            "If it computes the same as the standard layers, add --ignore-spec"
        )
    output, run_dir = options.output.resolve(), checkpoint.resolve().parent.parent
    inputs = [checkpoint, run_dir / "tokenizer", model["path"], options.base]
    # The model that an earlier run started from may have tensors to carry over.
    with suppress(UserError):
        inputs.append(Origin.of_checkpoint(manifest).first_model_path())
    if output in [Path(path).resolve() for path in inputs if path]:
        raise UserError(f"{options.output}: the run itself needs this folder. Choose another")


def _load_family(manifest: Manifest, checkpoint: Path) -> None:
    """The run's plugins are imported only if its family is not one of ours."""
    is_built_in = manifest.config["model"]["family"] in (None, *FAMILIES)
    if manifest.progress.get("family_plugin") or not is_built_in:
        find_plugins_of(checkpoint.resolve().parent.parent)
        if problems := import_plugins(manifest.config["plugins"]):
            raise ConfigError(problems)


def _export(options: argparse.Namespace, checkpoint: Path, manifest: Manifest) -> None:
    import torch

    from launcher.checkpoint.tensors import CheckpointReader
    from launcher.devices.precision import DTYPES
    from launcher.weights.huggingface import adapter, export, settings, tokenizer_files, writing
    from launcher.weights.huggingface.base import open_base
    from launcher.weights.source import saved_key

    # Only the sections needed, so that the run's data need not be here.
    config = StoredConfig.of(manifest.config).values
    origin = Origin.of_checkpoint(manifest, options.base)
    finetune = FinetuneOptions(**config["finetune"])
    longest = origin.model.max_positions or config["dataset"]["seq_length"]
    model, lora = origin.model.model_copy(update={"max_positions": longest}), finetune.lora
    description = describe(model, lora, origin.megatron)
    export.check_exportable(model, config["megatron"])
    export.check_standard_layers(description, manifest)
    reader = CheckpointReader(checkpoint, manifest)
    tokenizer = TokenizerOptions(**config["tokenizer"])
    original = model.path if tokenizer.path == config["model"]["path"] else tokenizer.path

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
        weights = _open_weights(reader, options).read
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
            has_base_tokenizer=_has_base_tokenizer(manifest),
            original_tokenizer=original,
            is_chat=bool(finetune.is_instruction_dataset),
        )


def _has_base_tokenizer(manifest: Manifest) -> bool:
    """Whether it is that of `model.path`, also if `checkpoint.init_from` has handed it on."""
    config, seen = manifest.config, set()
    with suppress(UserError):
        while not config["model"]["path"] and (earlier := config["checkpoint"]["init_from"]):
            folder, source = find_checkpoint(Path(earlier), verify=False)
            handed_on = str(folder.parent.parent / "tokenizer")
            if folder in seen or config["tokenizer"]["path"] != handed_on:
                break
            seen.add(folder)
            config = source.config
    return bool(config["tokenizer"]["path"] == config["model"]["path"])


def _open_weights(reader: "CheckpointReader", options: argparse.Namespace) -> "RunWeights":
    from launcher.weights.source import RunWeights

    try:
        return RunWeights(reader, options.weights, "--weights", options.base)
    except UserError as error:
        has_base = Origin.of_checkpoint(reader.manifest).source.is_pretrained
        hint = " If its model.path has moved, give --base." if has_base else ""
        raise UserError(f"{error}\nMerging needs the run's base model.{hint}") from None
