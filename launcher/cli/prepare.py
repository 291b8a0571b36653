"""Tokenise data into Megatron's .bin and .idx files.

Overrides name the data and the tokenizer, as in training. Train on the result
with dataset=indexed dataset.path=OUT_PREFIX, or with Megatron itself. Older
files are replaced only once the new ones are complete.
"""

import argparse
import json
import logging
import shlex

from launcher.cli.arguments import command_parser
from launcher.cli.compose import compose_config
from launcher.data.preparing import prepare
from launcher.data.request import DataRequest
from launcher.errors import UserError
from launcher.launch.processes import UnwindingSignals
from launcher.options.values import is_under
from launcher.schema import Config

logger = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "prepare",
        __doc__,
        "OUT_PREFIX [overrides]",
        example="out/web dataset=files dataset.path=web/ tokenizer.path=Qwen/Qwen3-0.6B",
    )
    parser.add_argument(
        "prefix",
        metavar="OUT_PREFIX",
        help="how the files' paths begin: for text, out/web gives out/web_text_document.bin",
    )
    return parser


def main(arguments: list[str]) -> int:
    parser = make_parser()
    if arguments and not arguments[0].startswith("-"):
        options, overrides = parser.parse_args(arguments[:1]), arguments[1:]
    else:
        options, overrides = parser.parse_known_args(arguments)
    key, equals, _ = options.prefix.partition("=")
    if equals and is_under(key, ("dataset", "finetune", "tokenizer", "model")):
        raise UserError(f"prepare takes OUT_PREFIX first, not the override {options.prefix}.")
    config = compose_config(overrides)
    for warning in config.warnings:
        logger.warning("%s", warning)
    with UnwindingSignals():
        prepared = prepare(options.prefix, DataRequest.from_config(config))
    print(f"Wrote {prepared.sequences:,} sequences, {prepared.tokens:,} tokens:")
    for path in prepared.files:
        print(f"  {path}")
    print(f"Train on them with: {shlex.join(_training_overrides(config, prepared.path))}")
    return 0


def _training_overrides(config: Config, path: str) -> list[str]:
    """With all that the files do not record."""
    dataset, finetune = config.dataset, config.finetune
    words = ["dataset=indexed", f"dataset.path={path}"]
    if "dataset.split" not in config.implied:
        words.append(f"dataset.split=[{','.join(f'{weight:.15g}' for weight in dataset.split)}]")
    if finetune.is_instruction_dataset:
        words.append(f"finetune={'sft' if finetune.name == 'none' else finetune.name}")
        words.append(f"dataset.seq_length={dataset.seq_length}")
        words += ["dataset.neat_pack=true"] * dataset.neat_pack
        words += ["finetune.no_cut_token=true"] * finetune.no_cut_token
        if (keys := finetune.dataset_additional_keys) and not finetune.objective:
            listed = json.dumps(keys, ensure_ascii=False, separators=(",", ":"))
            words.append(f"finetune.dataset_additional_keys={listed}")
    if (distill := finetune.distill) is not None:
        if not finetune.is_instruction_dataset:
            words += [f"finetune={finetune.name}", "finetune.is_instruction_dataset=false"]
        changed = distill.model_dump(exclude_defaults=True).items()
        words += [f"finetune.distill.{k}={'null' if v is None else v}" for k, v in changed]
    if config.plugins:
        words.append(f"plugins=[{','.join(config.plugins)}]")
    if config.tokenizer.path:
        words.append(f"tokenizer.path={config.tokenizer.path}")
    # Without it, an export would carry another template than the one that was trained.
    if config.tokenizer.chat_template:
        words.append(f"tokenizer.chat_template={config.tokenizer.chat_template}")
    return words
