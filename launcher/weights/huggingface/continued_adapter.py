"""A PEFT adapter as the first values of a LoRA run's trained tensors. Checking it needs no torch.

Where it has no factors, both of ours are zero. Then neither gets a gradient, so the run trains
just what PEFT would.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.errors import first_few
from launcher.families.describing import describe
from launcher.families.description import OUTPUT
from launcher.families.tensors import TensorSpec, adapters_of, is_adapter
from launcher.files.peft import adapter_file
from launcher.options.finetune import LoraOptions
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.applied_adapter import AppliedAdapter
from launcher.weights.huggingface.naming import mtp_depth

if TYPE_CHECKING:
    from torch import Tensor


class ContinuedAdapter(AppliedAdapter):
    """That of `finetune.lora.adapter`, by the names of the run's tensors."""

    def __init__(self, model: ModelOptions, lora: LoraOptions) -> None:
        self._lora, self._described = lora, describe(model, lora).tensors
        base = [each for each in self._described.values() if not is_adapter(each.name)]
        key = "finetune.lora.adapter"
        super().__init__(adapter_file(str(lora.adapter), key), model, base, key)
        self._check_updates()
        self._check_wholes([each for each in base if mtp_depth(each.name) is None])

    def holds(self, name: str) -> bool:
        return name in self._wholes or (is_adapter(name) and name in self._described)

    def read(self, tensor: TensorSpec) -> Tensor:
        import torch

        if not is_adapter(tensor.name):
            return self.applied_to(tensor, torch.zeros(tensor.shape))
        module, _, factor = tensor.name.rpartition(".")
        weight = self._described[f"{module}.weight"]
        if weight.name not in self._updates:
            return torch.zeros(tensor.shape)
        (stored_as, updates), rank = self._updates[weight.name], self._lora.rank
        downs, ups = [], []
        for name, (rows, columns) in stored_as.shapes().items():
            downs.append(torch.zeros(rank, columns))
            ups.append(torch.zeros(rows, rank))
            if name in updates:
                down, up = updates[name].factors()
                downs[-1][: len(down)], ups[-1][:, : len(down)] = down, up
        if factor == "lora_b":
            return replace(stored_as, tensor=tensor).join(ups)
        if weight.lora_parts:
            return torch.cat(downs)
        if not all(each.equal(downs[0]) for each in downs):
            raise self._refusal(
                f"it has different lora_A matrices for {' and '.join(stored_as.names)}, but an "
                "expert shares one here"
            )
        return downs[0]

    def _check_updates(self) -> None:
        lora = self._lora
        for name, (_, updates) in self._updates.items():
            for theirs, update in updates.items():
                if not adapters_of(self._described[name], lora):
                    raise self._refusal(f"it adapts {theirs}, which gets no adapter here")
                if update.rank > lora.rank or not math.isclose(
                    update.scale, lora.alpha / lora.rank
                ):
                    raise self._refusal(
                        f"{theirs} has the rank {update.rank} and the scale {update.scale:g}, and "
                        f"the run {lora.rank} and {lora.alpha / lora.rank:g}. Under rank_pattern "
                        "and alpha_pattern, all layers must have one scale"
                    )

    def _check_wholes(self, tensors: list[TensorSpec]) -> None:
        """The tensors of `modules_to_save` must be just those of `also_train`."""
        if self._settings.get("bias", "none") != "none":
            raise self._refusal(f"bias={self._settings['bias']!r} trains biases")
        for tensor in tensors:
            held = list(self._wholes[tensor.name][1]) if tensor.name in self._wholes else []
            is_trained = tensor.is_trained(self._lora)
            if tensor.is_tied_output and bool(held) != (OUTPUT in self._wholes):
                raise self._refusal("modules_to_save unties the output layer from the embedding")
            if held and not self._settings.get("modules_to_save"):
                raise self._refusal(f"it replaces {first_few(held)} of its base")
            if held and not (is_trained or tensor.is_buffer):
                raise self._refusal(f"modules_to_save has {first_few(held)}, which stays frozen")
            if is_trained and not held:
                raise self._refusal(f"modules_to_save lacks {tensor.name}, but has others like it")

    def _advice(self) -> str:
        return "To merge it into the base and train new adapters, give it as model.adapter"
