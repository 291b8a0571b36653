"""Write a run's model as a Hugging Face folder, with its config and tokenizer.

The adapters of a LoRA run are merged into the weights, unless you give --adapter.
"""

import argparse
import math
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.pruning import regular_checkpoints
from launcher.checkpoint.run_folder import run_folder_of
from launcher.cli.arguments import (
    add_ignore_spec_flag,
    add_weights_flag,
    command_parser,
    count_argument,
    number_argument,
)
from launcher.cli.saved_run import find_model
from launcher.errors import UserError
from launcher.store.manifest import WEIGHT_SECTIONS, Manifest, find_checkpoint, step_in_name
from launcher.weights.huggingface.entries import ADAPTER_BASE
from launcher.weights.origin import Origin


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "export", __doc__, "RUN_DIR OUT_DIR [options]", example="runs/first my-model --dtype bf16"
    )
    add = parser.add_argument
    add(
        "run",
        type=_path,
        metavar="RUN_DIR",
        help="a run, whose newest checkpoint is taken, or a checkpoint folder such as "
        "RUN_DIR/checkpoints/best. For a sweep or a Slurm launch, name a job's folder, such as "
        "SWEEP_DIR/0",
    )
    add(
        "output",
        type=_path,
        metavar="OUT_DIR",
        help="the folder to write. It must be new or empty, unless you give --overwrite",
    )
    add_weights_flag(parser)
    add(
        "--average",
        type=count_argument,
        default=1,
        metavar="N",
        help="write the mean of the last N checkpoints that the run has kept, up to the one that"
        " you name. Earlier ones that were saved only as the best, or by "
        "checkpoint.every_minutes, are left out. A LoRA run's adapters are merged first",
    )
    add(
        "--adapter", action="store_true", help="write a LoRA run's adapters alone, in PEFT's format"
    )
    add(
        "--no-base",
        action="store_true",
        help="with --adapter, for a run whose base is in nf4: do not write the dequantised base "
        "beside the adapter",
    )
    add(
        "--dtype",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="the type of the written weights. auto, the default, keeps the base model's type if"
        " no weight would be rounded, and is fp32 otherwise. bf16 is half the size of fp32",
    )
    is_size = number_argument(float, "a number above 0", lambda value: 0 < value < math.inf)
    add(
        "--shard-gb",
        type=is_size,
        default=4.0,
        metavar="GB",
        help="the size of the largest file of weights (default: 4)",
    )
    add(
        "--overwrite",
        action="store_true",
        help="replace the model and tokenizer files in OUT_DIR. Other files stay",
    )
    add(
        "--base",
        metavar="PATH",
        help="where the run's model.path is now, if it has moved. After checkpoint.init_from, "
        "give the earlier run's base model",
    )
    add_ignore_spec_flag(parser)
    return parser


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    checkpoint, manifest = find_model(
        options.run, options.weights, options.base, options.ignore_spec
    )
    _check_request(options, checkpoint, manifest)
    earlier = _earlier_checkpoints(options, checkpoint, manifest)
    from launcher.cli.exporting import export_model

    export_model(options, [*earlier, (checkpoint, manifest)])
    what = "adapter" if options.adapter else "weights"
    if manifest.names(WEIGHT_SECTIONS["ema"]):  # without an EMA, "raw" tells nothing
        what = f"{options.weights} {what}"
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
            "--average: LoRA adapters cannot be averaged at the same rank. Leave out "
            "--adapter to average the merged weights"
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
        raise UserError(
            "--adapter: this run's base weights were random, so export it merged, without --adapter"
        )
    if options.no_base and not (options.adapter and Origin.of_checkpoint(manifest).base_precision):
        raise UserError("--no-base: it needs --adapter, and a run with a base in nf4")
    if options.adapter and config["model"].get("mup"):
        raise UserError(
            "--adapter: PEFT has no place for µP's multipliers, so export it merged, without "
            "--adapter"
        )
    output, run_dir = options.output.resolve(), run_folder_of(checkpoint)
    inputs = [checkpoint, run_dir / "tokenizer", config["model"]["path"], options.base]
    inputs.append(config["model"].get("adapter"))
    # The model that an earlier run started from may have tensors to carry over.
    with suppress(UserError):
        inputs.append(Origin.of_checkpoint(manifest).first_model_path())
    if {output, output / ADAPTER_BASE} & {Path(path).resolve() for path in inputs if path}:
        raise UserError(f"{options.output}: the run itself needs this folder. Choose another")
