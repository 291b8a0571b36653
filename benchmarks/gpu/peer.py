"""transformers at its best: compiled layers and loss, its fastest attention, and fused AdamW.

Its weights, gradients and optimizer state are bf16. That is less work than ours, which keeps the
last two and master weights in fp32. Under autocast its experts would multiply in fp32.
"""

import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.contenders import Step, torch_update
from benchmarks.harness import alternate
from launcher import Config
from launcher.families.config_json import config_from_shape
from launcher.options.finetune import HUGGING_FACE_TARGETS, LoraOptions


class Attention(NamedTuple):
    implementation: str
    # Only `sdpa` looks at it.
    backend: SDPBackend = SDPBackend.FLASH_ATTENTION

    def __str__(self) -> str:
        return (
            f"sdpa, {self.backend.name}" if self.implementation == "sdpa" else self.implementation
        )


class Adapted(nn.Module):
    """What PEFT computes with adapters in bf16. PEFT itself may not be installed."""

    def __init__(self, base: nn.Linear, lora: LoraOptions) -> None:
        super().__init__()
        like = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        self.base, self.scale = base, lora.alpha / lora.rank
        self.down = nn.Linear(base.in_features, lora.rank, **like)
        self.up = nn.Linear(lora.rank, base.out_features, **like)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.base(hidden) + self.up(self.down(hidden)) * self.scale


def add_adapters(model: nn.Module, lora: LoraOptions) -> None:
    model.requires_grad_(False)
    names = {name for target in lora.targets for name in HUGGING_FACE_TARGETS[target]}
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if name in names:
                setattr(parent, name, Adapted(child, lora))


def _build(device: str, config: Config, attention: Attention, **changes: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = config_from_shape(config.model) | {"use_cache": False} | changes
    setting = {"attn_implementation": attention.implementation}
    if config.model.moe is not None:
        setting["experts_implementation"] = "grouped_mm"
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**shape), dtype=torch.bfloat16, **setting
        )


def _attentions() -> list[Attention]:
    from transformers import utils

    found = [Attention("sdpa"), Attention("sdpa", SDPBackend.CUDNN_ATTENTION)]
    # Without the package, transformers would look for a kernel on the hub.
    found += [Attention("flash_attention_2")] * utils.is_flash_attn_2_available()
    found += [Attention("flash_attention_3")] * utils.is_flash_attn_3_available()
    return found


def _seconds_with(attention: Attention, config: Config, ids: Tensor) -> float:
    """Forward and backward of one layer, whose MLP is too narrow to matter."""
    narrow = {"num_hidden_layers": 1, "intermediate_size": 64, "moe_intermediate_size": 64}
    decoder = _build(ids.device.type, config, attention, **narrow, layer_types=None).model

    def passes() -> None:
        for _ in range(5):
            decoder(ids).last_hidden_state.sum().backward()
        torch.get_device_module(ids.device).synchronize()

    with sdpa_kernel(attention.backend):
        return statistics.median(alternate({"passes": passes}, rounds=5)["passes"])


def _fastest_attention(config: Config, ids: Tensor) -> Attention:
    seconds = {}
    for attention in _attentions():
        try:
            seconds[attention] = _seconds_with(attention, config, ids)
        except (RuntimeError, ImportError) as error:
            print(f"transformers cannot use {attention}: {error}", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


@contextmanager
def compiled_transformers(device: str, sections: dict[str, Any]) -> Iterator[Step]:
    config = Config(**sections)
    rows, length = config.train.micro_batch_size, config.dataset.seq_length
    passes = config.train.global_batch_size // rows
    batches = torch.randint(config.model.vocab_size, (passes, rows, length), device=device)
    attention = _fastest_attention(config, batches[0])
    print(f"transformers uses {attention}", file=sys.stderr)
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    model = _build(device, config, attention)
    if config.finetune.lora is not None:
        add_adapters(model, config.finetune.lora)
    # Layers share their graph, so this takes a layer's time to compile, and not a model's.
    # The shrunken form traces both passes, and leaves out only the minutes of writing C++.
    how = {"backend": "inductor" if device == "cuda" else "aot_eager", "dynamic": False}
    for part in (*model.model.layers, model.model.norm):
        part.compile(**how)
    model.loss_function = torch.compile(model.loss_function, **how)
    update = torch_update(model)

    def step() -> int:
        for ids in batches[:-1]:
            (model(ids, labels=ids).loss / passes).backward()
        update(model(batches[-1], labels=batches[-1]).loss / passes)
        return batches.numel()

    with sdpa_kernel(attention.backend):
        yield step
