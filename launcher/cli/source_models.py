"""The flags and models of the commands that run SOURCE in transformers. No torch until `open`."""

import argparse
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from launcher.cli.arguments import add_ignore_spec_flag
from launcher.cli.saved_run import find_model, huggingface_config, is_huggingface
from launcher.errors import UserError
from launcher.files.peft import adapter_file, is_peft_adapter, was_trained_on_nf4
from launcher.options.dataset import DatasetOptions
from launcher.options.finetune import FinetuneOptions, LoraOptions
from launcher.options.values import Values, get_key, with_keys
from launcher.schema import Config

if TYPE_CHECKING:
    from launcher.cli.generating.sources import ModelSource

DEFAULT_NEW_TOKENS = 256
NEW_TOKENS_HELP = f"the most tokens in an answer (default: {DEFAULT_NEW_TOKENS})"
SYSTEM_HELP = "a system message for the prompts that have none"
READING_KEY = re.compile(r"dataset\.(columns\.\w+|encoding|document|format|quoted_cells)=(.+)")

log = logging.getLogger(__name__)


def add_model_flags(parser: Any) -> None:
    """`parser` may be a group of arguments."""
    add = parser.add_argument
    add(
        "--base",
        metavar="PATH",
        help="where the base model of a run or an adapter is now, if it has moved. For a Hugging"
        " Face model, the model to compare it with",
    )
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--chat",
        dest="is_chat",
        action="store_const",
        const=True,
        help="put prompts into the chat template. This is the default for a run that trained on "
        "conversations, and for a Hugging Face model that has a template. With eval --tasks, "
        "the default is --plain",
    )
    either(
        "--plain",
        dest="is_chat",
        action="store_const",
        const=False,
        help="continue prompts as plain text, without the chat template",
    )
    add(
        "--device",
        choices=("auto", "cpu", "cuda", "npu"),
        default="auto",
        help="where the model runs. It must fit on one device (default: auto, which takes CUDA, "
        "then NPU, then the CPU)",
    )
    add(
        "--dtype",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="the precision that it runs in (default: auto, which is fp32 on a CPU and bf16 "
        "elsewhere)",
    )
    add_ignore_spec_flag(parser)


def reading_options(overrides: Sequence[str], saved: Values | None = None) -> DatasetOptions:
    """How a file of prompts is read. The overrides all match `READING_KEY`."""
    keys = dict(word.removeprefix("dataset.").split("=", 1) for word in overrides)
    try:
        return DatasetOptions(**with_keys(saved or {}, keys))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(["dataset", *map(str, problem["loc"][:1])])
        raise UserError(f"{key}: {problem['msg'].removeprefix('Value error, ')}") from None


class SourceModels:
    """SOURCE and its base. What can be refused without torch is, as its import takes seconds.

    Where `options.compare` is None, the base is taken if SOURCE has a pretrained one.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.configs, self.manifest = options, [], None
        if is_huggingface(options.source):
            self.configs = _huggingface_configs(options)
        else:
            self.folder, self.manifest = find_model(
                Path(options.source), options.weights, options.base, options.ignore_spec
            )

    @property
    def continued_adapter(self) -> str | None:
        """The one that the run trained further. It may have been overwritten, so is not read."""
        config = self.manifest.config if self.manifest else {}
        return get_key(config, "finetune.lora.adapter")

    def open(self) -> tuple["ModelSource", "ModelSource | None"]:
        from launcher.cli.generating import session, sources

        options, manifest = self.options, self.manifest
        session.quieten_transformers()
        if manifest is None:
            source, *others = map(sources.of_huggingface, self.configs)
            base = next(iter(others), None)
        else:
            source = sources.of_checkpoint(self.folder, manifest, options.weights, options.base)
            earlier, compares = manifest.config["checkpoint"]["init_from"], options.compare
            if compares is None:
                compares = bool(earlier or manifest.config["model"]["path"])
            base = source.before_training() if compares else None
            if base and (adapter := self.continued_adapter):
                log.warning(
                    "The base is without %s, which this run started from. So part of the "
                    "difference comes from that adapter.",
                    adapter,
                )
            elif base and earlier:
                log.info("The base is %s, which this run started from.", earlier)
        if options.is_chat is not None:
            source = replace(source, is_chat=options.is_chat)
        return source, base and replace(base, is_chat=source.is_chat)


def _base_of(adapted: Config) -> Config:
    """The weights that its adapter was trained on."""
    changes: Values = {"model": adapted.model.model_copy(update={"adapter": None})}
    key = "model.adapter"
    if was_trained_on_nf4(adapter_file(str(adapted.model.adapter), key), key):
        changes["finetune"] = FinetuneOptions(name="lora", lora=LoraOptions(base_precision="nf4"))
    return adapted.model_copy(update=changes)


def _huggingface_configs(options: argparse.Namespace) -> list[Config]:
    """That of the source, and of the model to compare it with."""
    if options.weights == "ema":
        raise UserError("--weights: only a run has EMA weights")
    if is_peft_adapter(options.source):
        adapted = huggingface_config(options.source, {"model": {"path": options.base}})
        return [adapted] if options.compare is False else [adapted, _base_of(adapted)]
    if options.compare and options.base is None:
        raise UserError("--compare: a Hugging Face model does not name its base. Add --base MODEL")
    if options.base is not None and options.compare is False:
        raise UserError("--base: for a Hugging Face model it needs --compare")
    return [huggingface_config(path) for path in (options.source, options.base) if path]
