"""Convert a checkpoint of Megatron-LM or MindSpeed-LLM to a run folder.

It takes the weights but not the optimizer's state, and runs no code from the
checkpoint. Give the result to export, eval, generate or checkpoint.init_from.

Give the tokenizer as tokenizer.path=FOLDER_OR_HUB_ID, unless the run used the
NullTokenizer. The shape comes from the stored arguments. If a converter wrote
the checkpoint, add model.path=FOLDER_OR_HUB_ID for the model that it came from.
model.vocab_size=N leaves out the rows that pad the vocabulary, and
model.mtp=null leaves out multi-token prediction.
"""

import argparse
import logging
import math
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.cli.arguments import command_parser, folder_argument
from launcher.cli.compose import validate
from launcher.cli.hydra.request import Request
from launcher.errors import ConfigError, UserError
from launcher.launch.keys import with_absolute_paths
from launcher.migrate.stored_arguments import describe_a_model, stored_model
from launcher.options.values import Values, flatten, get_key, is_under, show_value, with_keys
from launcher.schema import Config

if TYPE_CHECKING:
    from launcher.weights.megatron.saved import MegatronCheckpoint

SECTIONS = ("tokenizer", "model", "megatron", "plugins")
OTHER_SHAPES = ("model", "model.path")

log = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "import",
        __doc__,
        "MEGATRON_DIR OUT_DIR [--weights raw|ema] [overrides]",
        example="/ckpt/qwen imported tokenizer.path=Qwen/Qwen3-8B",
    )
    add = parser.add_argument
    add(
        "source",
        metavar="MEGATRON_DIR",
        type=folder_argument,
        help="the folder that Megatron's --save named, for its latest iteration, or one "
        "iteration's folder, such as /ckpt/qwen/iter_0005000",
    )
    add(
        "output",
        metavar="OUT_DIR",
        type=folder_argument,
        help="the run folder to write. It must be new or empty",
    )
    add(
        "--weights",
        choices=("raw", "ema"),
        default="raw",
        help="the trained weights (raw, the default), or the moving average that MindSpeed's "
        "fused_ema_adamw kept (ema)",
    )
    return parser


def main(arguments: list[str]) -> int:
    options, overrides = make_parser().parse_known_args(arguments)
    _check_request(Request(overrides), options.output)
    config, step = _import(options, overrides)
    parameters = sum(
        math.prod(each.shape) for each in config.description.tensors.values() if not each.is_buffer
    )
    print(
        f"Imported the {options.weights} weights of iteration {step} to {options.output}: "
        f"{parameters:,} parameters.\n"
        "The optimizer's state and the data position were not taken. To train on, from step 0, use "
        f"checkpoint.init_from={shlex.quote(str(options.output))}"
    )
    return 0


def _check_request(request: Request, output: Path) -> None:
    request.refuse_other_flags()
    if others := [key for key in request.given_keys if not is_under(key, SECTIONS)]:
        raise ConfigError(
            f"{key}: import takes only keys of {', '.join(SECTIONS)}." for key in others
        )
    if os.path.lexists(output) and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"{output} exists. Choose a new or empty folder.")


def _import(options: argparse.Namespace, overrides: list[str]) -> tuple[Config, int]:
    from launcher.migrate.imported_run import write_imported_run
    from launcher.weights.megatron.finding import open_megatron_checkpoint
    from launcher.weights.megatron.reading import MegatronWeights, vocabulary_rows

    source = open_megatron_checkpoint(options.source)
    values = _values(source, overrides)
    shards = source.shards(options.weights, _expert_count(values))
    if get_key(values, "model.vocab_size") is None:
        values = with_keys(values, {"model.vocab_size": vocabulary_rows(source.folder, shards)})
    _check_size(values, len(shards), source)
    config = with_absolute_paths(validate(values | {"run_dir": str(options.output)}, []))
    weights = MegatronWeights(source.folder, shards, config.model, config.description)
    write_imported_run(config, source, weights.read)
    return config, source.iteration


def _values(source: "MegatronCheckpoint", overrides: list[str]) -> Values:
    """The config, but for the vocabulary."""
    given = Request(overrides).given_keys
    other_shapes = [key for key in given if key in OTHER_SHAPES]
    if describe_a_model(source.arguments):
        if other_shapes:
            raise UserError(
                f"{other_shapes[0]}: the checkpoint has its own shape. Give tokenizer.path alone."
            )
        values = _stored_values(source, overrides)
    elif other_shapes:
        values = _given_values(overrides)
    else:
        raise UserError(
            f"{source.folder} was converted and never trained, so its arguments do not describe "
            "its model. Give the Hugging Face model that it came from: model.path=FOLDER_OR_HUB_ID"
        )
    kind = source.arguments.get("tokenizer_type")
    if not (get_key(values, "tokenizer.path") or "tokenizer.path" in given):
        if kind != "NullTokenizer":
            raise UserError(
                "tokenizer.path: give the tokenizer that the model was trained with, as a Hugging "
                "Face folder or hub id. For the built-in bytes, give null."
            )
        log.warning(
            "The checkpoint was trained on token ids with no tokenizer (NullTokenizer). Without "
            "tokenizer.path, text is read as bytes."
        )
    return values


def _stored_values(source: "MegatronCheckpoint", overrides: list[str]) -> Values:
    stored, notes = stored_model(source.arguments, str(source.folder))
    for note in notes:
        log.warning("%s.", note)
    length, longest = source.arguments.get("seq_length"), get_key(stored, "model.max_positions")
    if type(length) is int and 1 < length <= (longest or length):
        stored["dataset"] = {"seq_length": length}
    request = Request(overrides, base=stored)
    values, problems = request.values()
    if problems:
        raise ConfigError(problems)
    for key, value in flatten(stored).items():
        if is_under(key, request.given_keys) and get_key(values, key) != value:
            log.warning("%s: the checkpoint was trained with %s.", key, show_value(value))
    return values


def _given_values(overrides: list[str]) -> Values:
    """The run keeps the shape of `model.path`, and no need of that folder."""
    request = Request(overrides)
    config = validate(*request.values()).model_dump(mode="json")
    changes: dict[str, Any] = {"model.name": "imported", "model.path": None}
    return with_keys({section: config[section] for section in SECTIONS}, changes)


def _expert_count(values: Values) -> int:
    count = get_key(values, "model.moe.num_experts")
    return count if isinstance(count, int) and count > 0 else 0


def _check_size(values: Values, tensors: int, source: "MegatronCheckpoint") -> None:
    """Describing a model of a billion layers would never end."""
    for key in ("model.num_layers", "model.moe.num_experts", "model.mtp.num_layers"):
        if isinstance(count := get_key(values, key), int) and count > tensors:
            raise UserError(f"{key}: it is {count}, but {source.folder} has {tensors} tensors.")
