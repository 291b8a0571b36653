"""Write a run's weights as a Hugging Face model, with its config and tokenizer."""

import argparse
import math
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.pruning import regular_checkpoints
from launcher.checkpoint.run_folder import run_folder_of
from launcher.cli.arguments import number_argument
from launcher.cli.saved_run import find_model
from launcher.errors import UserError
from launcher.store.manifest import WEIGHT_SECTIONS, Manifest, find_checkpoint, step_in_name
from launcher.weights.huggingface.entries import ADAPTER_BASE
from launcher.weights.origin import Origin


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m launcher export", description=__doc__)
    add = parser.add_argument
    add("run", type=_path, metavar="RUN_DIR", help="a run, or one of its checkpoint folders")
    add("output", type=_path, metavar="OUT_DIR")
    add("--weights", choices=WEIGHT_SECTIONS, default="raw")
    is_count = number_argument(int, "a whole number above 0", lambda value: value > 0)
    add(
        "--average",
        type=is_count,
        default=1,
        metavar="N",
        help="the mean of the last N checkpoints",
    )
    add("--adapter", action="store_true", help="a LoRA run as a PEFT adapter, not merged")
    add("--no-base", action="store_true", help="an nf4 run's adapter without the dequantised base")
    add(
        "--dtype",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="auto: the base model's if that rounds no weight, else fp32",
    )
    is_size = number_argument(float, "a number above 0", lambda value: 0 < value < math.inf)
    add("--shard-gb", type=is_size, default=4.0, metavar="GB", help="largest file (default: 4)")
    add("--overwrite", action="store_true", help="replace a model in OUT_DIR; other files stay")
    add("--base", metavar="PATH", help="where the run's model.path is now, if it has moved")
    add(
        "--ignore-spec",
        action="store_true",
        help="the run's model.spec computes the same as the standard layers",
    )
    options = parser.parse_args(arguments)
    checkpoint, manifest = find_model(
        options.run, options.weights, options.base, options.ignore_spec
    )
    _check_request(options, checkpoint, manifest)
    earlier = _earlier_checkpoints(options, checkpoint, manifest)
    from launcher.cli.exporting import export_model

    export_model(options, [*earlier, (checkpoint, manifest)])
    what = f"{options.weights} {'adapter' if options.adapter else 'weights'}"
    steps = ", ".join([*(str(each.step) for _, each in earlier), str(manifest.step)])
    which = f"mean {what} of steps" if earlier else f"{what} of step"
    print(f"Wrote the {which} {steps} to {options.output}")
    return 0


def _path(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _earlier_checkpoints(
    options: argparse.Namespace, checkpoint: Path, manifest: Manifest
) -> list[tuple[Path, Manifest]]:
    """Those that --average adds, oldest first."""
    if options.average == 1:
        return []
    if options.adapter:
        raise UserError(
            "--average: the mean of adapters is no adapter of that rank. Export it merged"
        )
    folders = regular_checkpoints(run_folder_of(checkpoint))
    before = [each for each in folders if (step_in_name(each) or 0) < manifest.step]
    if len(before) < options.average - 1:
        raise UserError(
            f"--average: the run has only {len(before) + 1} checkpoint(s) up to step "
            f"{manifest.step}. checkpoint.keep says how many a run keeps, and an older best "
            "one does not count"
        )
    earlier = [find_checkpoint(each) for each in reversed(before[: options.average - 1])]
    for folder, other in earlier:
        other.section_of(options.weights, "--weights", folder)
    return earlier


def _check_request(options: argparse.Namespace, checkpoint: Path, manifest: Manifest) -> None:
    config = manifest.config
    if options.adapter and not config["finetune"]["lora"]:
        raise UserError("--adapter: this run did not use finetune=lora")
    if options.adapter and not Origin.of_checkpoint(manifest).source.is_pretrained:
        raise UserError("--adapter: this run's base weights were random, so export it merged")
    if options.no_base and not (options.adapter and Origin.of_checkpoint(manifest).base_precision):
        raise UserError("--no-base: it needs --adapter, and a run with a base in nf4")
    if options.adapter and config["model"].get("mup"):
        raise UserError("--adapter: PEFT has no place for µP's multipliers, so export it merged")
    output, run_dir = options.output.resolve(), run_folder_of(checkpoint)
    inputs = [checkpoint, run_dir / "tokenizer", config["model"]["path"], options.base]
    inputs.append(config["model"].get("adapter"))
    # The model that an earlier run started from may have tensors to carry over.
    with suppress(UserError):
        inputs.append(Origin.of_checkpoint(manifest).first_model_path())
    if {output, output / ADAPTER_BASE} & {Path(path).resolve() for path in inputs if path}:
        raise UserError(f"{options.output}: the run itself needs this folder. Choose another")
