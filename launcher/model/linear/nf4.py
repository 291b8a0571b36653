"""Frozen linear layers in four bits.

Such a layer's `weight` is a placeholder. It has the weight's shape and type, which Megatron and the
parameter table ask for, and the memory of one NaN, so that any use of its values shows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher.devices.kernels.nf4 import Nf4, dequantised, quantised
from launcher.engine.stacks import is_placeholder, parts_of


@contextmanager
def placeholders_in(layer_types: Any, device: torch.device) -> Iterator[None]:
    """Inside, such a layer gives its weight's memory back as soon as it has taken it."""

    def replace(layer: nn.Module, name: str, weight: Any) -> nn.Parameter | None:
        if not isinstance(layer, layer_types) or name != "weight" or weight is None:
            return None
        one_value = torch.full((), torch.nan, dtype=weight.dtype, device=device)
        placeholder = nn.Parameter(one_value.expand(weight.shape))
        vars(placeholder).update(vars(weight), is_placeholder=True)
        return placeholder

    with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
        yield


def allocate(model_chunk: nn.Module, is_in_nf4: Callable[[str], bool]) -> None:
    """Memory for each placeholder, not yet filled. A stack of experts goes by its first one."""
    for name, weight in model_chunk.named_parameters():
        if not is_placeholder(weight):
            continue
        if parts := parts_of(weight):
            experts, layer, _ = name.rsplit(".", 2)
            name = f"{experts}.local_experts.0.{layer}.weight"
        if not is_in_nf4(name):
            weight.data = weight.new_empty(weight.shape)
            del vars(weight)["is_placeholder"]
            continue
        codes, scales = Nf4.empty(weight.shape, weight.device)
        vars(weight).update(nf4_codes=codes, nf4_scales=scales)
        for part, own_codes, own_scales in zip(parts, codes, scales, strict=True) if parts else ():
            vars(part).update(nf4_codes=own_codes, nf4_scales=own_scales)


def is_used_by(weight: Any) -> bool:
    return hasattr(weight, "nf4_codes")


def fill(weight: Any, values: Tensor) -> None:
    codes, scales = quantised(values.view(weight.shape))
    weight.nf4_codes.copy_(codes)
    weight.nf4_scales.copy_(scales)


def values_of(weight: Any, like: Tensor) -> Tensor:
    """Any weight, ready to multiply `like`. Keep no reference: backward asks again."""
    if not is_used_by(weight):
        return weight
    return dequantised(weight.nf4_codes, weight.nf4_scales, weight.shape[-1], like.detach())
