"""Config to Plan: what a run would do, worked out without torch and without its cluster."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from launcher.families import nf4
from launcher.families.description import Repeated
from launcher.families.tensors import Role
from launcher.files.hub import HUB_ID
from launcher.options.hub_path import is_hub_path
from launcher.options.store_url import is_store_url
from launcher.patches import Patch, select_patches
from launcher.planning.flops import flops_per_token, fp8_flops_per_token
from launcher.planning.memory import Memory, estimate_memory, micro_batches
from launcher.planning.teacher import TeacherPlan, teacher_if_readable, with_teachers_pass
from launcher.schema import Config

# Stands in when the tokenizer is on another machine.
ASSUMED_VOCAB_SIZE = 32000
OFFLOAD_ON_CPU = (
    "optimizer.offload: on a CPU run it changes nothing, as all is on the host already."
)


@dataclass(frozen=True)
class Plan:
    """What a config would run: its size, batch, patches and memory."""

    config: Config
    device: str
    precision: str
    patches: list[Patch]
    micro_batches: int
    tokens_per_step: int
    peak_lr: float
    # Those of the model itself: LoRA's adapters count as trainable only.
    parameters: int
    trainable_parameters: int
    active_parameters: int
    mtp_parameters: int
    # Those that are held in four bits, and the bytes that they take with their scales.
    nf4_parameters: int
    nf4_bytes: int
    flops_per_token: float
    fp8_flops_per_token: float
    memory: Memory
    warnings: list[str]
    teacher: TeacherPlan | None = None


def with_vocabulary(config: Config) -> Config:
    """The config with a size for its vocabulary, assumed if need be."""
    size = config.model.vocab_size or ASSUMED_VOCAB_SIZE
    return config.model_copy(update={"model": config.model.model_copy(update={"vocab_size": size})})


def make_plan(config: Config, device: str) -> Plan:
    config = config.on_device(device)
    sized = with_vocabulary(config)
    train = config.train
    precision = train.precision
    if precision == "auto":
        precision = "fp32" if device == "cpu" else "bf16"
    description, lora = sized.description, config.finetune.lora
    tensors = list(description.repeated_tensors())
    ahead = (each for layer in description.mtp_layers for each in layer.repeated_tensors)
    in_nf4 = [e for e in tensors if nf4.has_nf4_base(lora) and nf4.is_quantisable(e.tensor)]
    idle = [OFFLOAD_ON_CPU] if config.optimizer.offload and device == "cpu" else []
    teacher = teacher_if_readable(sized, device, precision)
    return Plan(
        teacher=teacher,
        config=config,
        device=device,
        precision=precision,
        patches=select_patches(config, device),
        micro_batches=micro_batches(config),
        tokens_per_step=train.global_batch_size * config.tokens_in_row,
        peak_lr=peak_lr(config),
        parameters=sum(each.tensor.size * each.total for each in _own(tensors)),
        trainable_parameters=sum(
            each.tensor.size * each.total for each in tensors if each.tensor.is_trained(lora)
        ),
        active_parameters=sum(each.tensor.size * each.active for each in _own(tensors)),
        mtp_parameters=sum(each.tensor.size * each.total for each in _own(ahead)),
        nf4_parameters=sum(each.tensor.size * each.total for each in in_nf4),
        nf4_bytes=sum(nf4.nf4_bytes(each.tensor.shape) * each.total for each in in_nf4),
        flops_per_token=flops_per_token(sized),
        fp8_flops_per_token=fp8_flops_per_token(sized),
        memory=with_teachers_pass(estimate_memory(sized, device, precision), teacher),
        warnings=[*config.warnings, *_absent_here(config), *idle],
    )


def _own(tensors: Iterable[Repeated]) -> Iterator[Repeated]:
    """Without adapters and buffers."""
    return (
        each
        for each in tensors
        if each.tensor.role is not Role.ADAPTER and not each.tensor.is_buffer
    )


def peak_lr(config: Config) -> float:
    optimizer, batch_size = config.optimizer, config.train.global_batch_size
    return config.schedule.peak_rate(float(optimizer.lr), optimizer.lr_scale, batch_size)


def weights_origin(config: Config) -> str:
    origin = config.first_weights.path or f"random, from seed {config.train.seed}"
    if config.model.adapter:
        origin += f", merged with {config.model.adapter}"
    if (lora := config.finetune.lora) and lora.adapter:
        origin += f", with the adapter {lora.adapter}"
    if nf4.has_nf4_base(lora):
        origin += ", quantised to nf4"
    return origin


def tokenizer_origin(config: Config) -> str:
    return config.tokenizer.path or "built-in bytes"


def _absent_here(config: Config) -> Iterator[str]:
    """What the run needs and this machine lacks. The machine that trains may well have it."""
    if config.model.vocab_size is None:
        yield (
            f"The parameter count and the memory assume a vocabulary of {ASSUMED_VOCAB_SIZE}. "
            "Give model.vocab_size to make them right."
        )
    for key, path in missing_paths(config):
        if not any(path in warning for warning in config.warnings):
            yield f"{key}: {path} is not on this machine."
    for package in config.logging.trackers:
        if find_spec(package) is None:
            yield f"logging.{package}: it needs pip install {package}."
    if (lora := config.finetune.lora) and nf4.lacks_package(lora.base_precision):
        yield nf4.MISSING_PACKAGE
    if config.train.tasks and find_spec("lm_eval") is None:
        yield "train.tasks: it needs pip install 'lm-eval[hf]'."
    urls = (config.checkpoint.mirror or "", *config.dataset.paths, *config.dataset.val_paths)
    if any(url.startswith("s3://") for url in urls) and find_spec("s3fs") is None:
        yield "s3:// needs pip install s3fs."
    for reference in config.train.callbacks:
        # Only the top package is looked for, because importing one may import torch.
        package = reference.partition(":")[0].partition(".")[0]
        if package not in sys.modules and find_spec(package) is None:
            yield f"train.callbacks: there is no module {package} on this machine."


def missing_paths(config: Config) -> Iterator[tuple[str, str]]:
    """Each key and path that the run reads and this machine lacks."""
    dataset, tokenizer = config.dataset, config.tokenizer
    endings = [""]
    if dataset.name == "indexed":
        endings += [".idx", "_text_document.idx", "_packed_input_ids_document.idx"]
        endings += ["_packed_chosen_input_ids_document.idx"]
    for key, paths in (("dataset.path", dataset.paths), ("dataset.val_path", dataset.val_paths)):
        for path in paths:
            names = [path + ending for ending in endings]
            if not (is_hub_path(path) or is_store_url(path)) and not any(
                os.path.exists(name) or any(glob.iglob(name, recursive=True)) for name in names
            ):
                yield key, path
    others = {"checkpoint.init_from": config.checkpoint.init_from}
    others["train.tasks_include_path"] = config.train.tasks_include_path
    if not HUB_ID.fullmatch(config.model.path or ""):
        others["model.path"] = config.model.path
    if tokenizer.path != config.model.path and not HUB_ID.fullmatch(tokenizer.path or ""):
        others["tokenizer.path"] = tokenizer.path
    if (frozen := config.finetune.frozen) and not HUB_ID.fullmatch(frozen.path or ""):
        others[frozen.key] = frozen.path
    if "{" not in (tokenizer.chat_template or ""):
        others["tokenizer.chat_template"] = tokenizer.chat_template
    yield from ((key, path) for key, path in others.items() if path and not os.path.exists(path))
