"""A user's own objective, `train.loss`. It sees whole rows, as the loader gave them."""

import inspect
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from launcher.errors import UserError
from launcher.model.micro_batch import MicroBatch
from launcher.model.spec import user_function


class UserObjective:
    def __init__(self, reference: str) -> None:
        self.reference = reference
        self.function = user_function(reference, "train.loss")
        signature = inspect.signature(self.function)
        self.wants_logits = "logits" in signature.parameters
        try:
            signature.bind(None, None, **({"logits": None} if self.wants_logits else {}))
        except TypeError as error:
            raise UserError(
                f"train.loss: {reference} must take (losses, batch), and may take logits."
            ) from error

    def __call__(self, chunk: Any, hidden: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The sum and the count. Every context rank gets the same, and its own share's gradient."""
        losses = chunk.token_losses(hidden, batch)
        local = losses.new_zeros(batch.source.numel()).index_copy(0, batch.labelled, losses)
        by_row = local.view(batch.source.shape[::-1]).t()
        extras = {"logits": _as_loaded(chunk.logits(hidden), batch)} if self.wants_logits else {}
        on_device = {key: values.to(hidden.device) for key, values in batch.batch.items()}
        result = self.function(_as_loaded(by_row, batch), on_device, **extras)
        if not (
            isinstance(result, tuple | list)
            and len(result) == 2
            and torch.is_tensor(result[0])
            and result[0].numel() == 1
            and torch.as_tensor(result[1]).numel() == 1
        ):
            raise UserError(
                f"train.loss: {self.reference} must return (sum, count), the sum as a tensor "
                "with one value."
            )
        count = torch.as_tensor(result[1]).detach().to(hidden.device, torch.float32)
        return result[0].float().reshape(()), count.reshape(())


def _as_loaded(values: Tensor, batch: MicroBatch) -> Tensor:
    """From this rank's [row, position, ...] to the loader's rows, with 0 for padding."""
    rows, width = batch.batch["input_ids"].shape
    is_loaded = batch.source >= 0
    whole = values.new_zeros(rows * width, *values.shape[2:]).index_copy(
        0, batch.source[is_loaded].to(values.device), values[is_loaded]
    )
    group = parallel_state.get_context_parallel_group()
    whole = tensor_parallel.reduce_from_tensor_model_parallel_region(whole, group=group)
    return whole.unflatten(0, (rows, width))
