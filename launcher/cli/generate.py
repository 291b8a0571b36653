"""Answer prompts with a run, a checkpoint or a Hugging Face model. Nothing is written to disk.

Without --prompt and --file it reads the prompts from the terminal, as a chat. A model that was
trained on plain text continues them.
"""

import argparse
import logging
import math
import re
from pathlib import Path

from pydantic import ValidationError

from launcher.cli.arguments import number_argument, source_parser
from launcher.cli.saved_run import find_model, huggingface_config, is_huggingface, is_peft_adapter
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions
from launcher.options.values import with_keys
from launcher.schema import Config
from launcher.store.manifest import WEIGHT_SECTIONS

DEFAULT_NEW_TOKENS = 256
READING_KEY = re.compile(r"dataset\.(columns\.\w+|encoding|document)=(.+)")

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    options, overrides = _parser().parse_known_args(arguments)
    options.reading = _reading_options(overrides, bool(options.file))
    _check_flags(options)
    # What can be refused without torch is, as its import takes seconds.
    if is_huggingface(options.source):
        configs = _huggingface_configs(options)
    else:
        configs = []
        folder, manifest = find_model(
            Path(options.source), options.weights, options.base, options.ignore_spec
        )

    from launcher.cli.generating import session, sources

    session.quieten_transformers()
    if configs:
        source, *others = map(sources.of_huggingface, configs)
        base = next(iter(others), None)
    else:
        source = sources.of_checkpoint(folder, manifest, options.weights, options.base)
        base = source.before_training() if options.compare else None
        if base and (earlier := manifest.config["checkpoint"]["init_from"]):
            log.info("The base is %s, which this run started from.", earlier)
    session.generate(options, source, base)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = source_parser("generate", __doc__, "SOURCE [--prompt TEXT]... [options]")
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be given many times")
    add(
        "--file",
        action="append",
        default=[],
        type=lambda text: Path(text).expanduser(),
        help="prompts: one a line, or rows of training data, less their last answers",
    )
    add("--system", metavar="TEXT", help="the system text of prompts that have none")
    add("--weights", choices=WEIGHT_SECTIONS, default="raw", help="default: raw")
    add("--compare", action="store_true", help="also show the base model's answer")
    add(
        "--base",
        metavar="PATH",
        help="where a run's or adapter's base is now; for another model, the one to compare with",
    )
    add("--json", action="store_true", help="print a line of JSON for each prompt")
    add(
        "--max-new-tokens",
        type=number_argument(int, "a count", lambda value: value > 0),
        default=DEFAULT_NEW_TOKENS,
        metavar="N",
        help=f"default: {DEFAULT_NEW_TOKENS}",
    )
    is_temperature = number_argument(
        float, "0, or 0.001 or more", lambda v: v == 0 or 1e-3 <= v < math.inf
    )
    add("--temperature", type=is_temperature, metavar="T", help="sample; default: greedy")
    is_share = number_argument(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
    add("--top-p", type=is_share, metavar="P", help="default: the base model's")
    is_seed = number_argument(int, "a number from 0", lambda value: 0 <= value < 2**63)
    add("--seed", type=is_seed, metavar="N", help="makes sampling repeatable")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--chat", dest="is_chat", action="store_const", const=True, help="use the chat template")
    either("--plain", dest="is_chat", action="store_const", const=False, help="continue plain text")
    add("--device", choices=("auto", "cpu", "cuda", "npu"), default="auto", help="default: auto")
    add(
        "--dtype",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="auto: fp32 on CPU, and bf16 elsewhere",
    )
    add("--ignore-spec", action="store_true", help="as for export")
    return parser


def _reading_options(overrides: list[str], has_file: bool) -> DatasetOptions:
    """How --file is read. The keys are those that its errors advise."""
    keys = {}
    for word in overrides:
        if (match := READING_KEY.fullmatch(word)) is None:
            raise UserError(
                f"{word}: generate takes prompts as --prompt TEXT, and no keys but "
                "dataset.columns.NAME, dataset.encoding and dataset.document. See generate --help"
            )
        if not has_file:
            raise UserError(f"{word}: it needs --file")
        keys[match[1]] = match[2]
    try:
        return DatasetOptions(**with_keys({}, keys))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(["dataset", *map(str, problem["loc"][:1])])
        raise UserError(f"{key}: {problem['msg'].removeprefix('Value error, ')}") from None


def _check_flags(options: argparse.Namespace) -> None:
    for flag, value in (("--top-p", options.top_p), ("--seed", options.seed)):
        if value is not None and not options.temperature:
            raise UserError(f"{flag}: answers are greedy without --temperature")
    for path in options.file:
        if not path.exists():
            raise UserError(f"--file: {path} does not exist")


def _huggingface_configs(options: argparse.Namespace) -> list[Config]:
    """That of the source, and of the model to compare it with."""
    if options.weights == "ema":
        raise UserError("--weights: only a run has EMA weights")
    if is_peft_adapter(options.source):
        adapted = huggingface_config(options.source, {"model": {"path": options.base}})
        bare = adapted.model.model_copy(update={"adapter": None})
        return [adapted, *[adapted.model_copy(update={"model": bare})] * options.compare]
    if options.compare and options.base is None:
        raise UserError("--compare: a Hugging Face model does not name its base. Add --base MODEL")
    if options.base is not None and not options.compare:
        raise UserError("--base: for a Hugging Face model it needs --compare")
    return [huggingface_config(path) for path in (options.source, options.base) if path]
