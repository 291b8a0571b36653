"""Computes the prompt of a preference pair once, for both of its answers.

The rows of a batch are a chosen sample, its rejected one, and so on. The rejected sample enters
the layers without its prompt, and its attention takes the prompt's keys and values from the chosen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from launcher.families.registry import plugin_of
from launcher.model.inputs.micro_batch import IGNORED_LABEL, Arranger, MicroBatch
from launcher.schema import Config


def can_share_prompts(config: Config) -> bool:
    """Whether attention over whole samples is all that sees more than one token of a row."""
    model, moe, scaling = config.model, config.model.moe, config.model.rope_scaling
    has_own_layers = model.spec is not None or plugin_of(model.family) is not None
    has_own_layers |= model.is_on_transformers
    # Balancing counts tokens, and must count the same ones in every layout.
    balances = moe and (moe.aux_loss_coeff or moe.sequence_aux_loss_coeff or moe.balancing_bias)
    has_pairs = config.finetune.row_kind == "pairs"
    return (has_pairs and config.finetune.variable_seq_lengths) and not (
        config.parallel.context > 1
        or has_own_layers
        or balances
        or "linear" in model.layer_pattern
        or model.indexer is not None
        # It turns the prompt by the length of the whole sample.
        or (scaling is not None and scaling.type == "longrope")
    )


def arrange_pairs(arranger: Arranger, batches: Sequence[Mapping[str, Tensor]]) -> list[MicroBatch]:
    """For an arranger that drops padding. What follows a row's last label is left out too."""
    marked, shared = zip(*map(_with_needed_positions, batches), strict=True)
    arranged = zip(arranger.arrange_step(marked), shared, strict=True)
    return [replace(batch, shared_prompts=counts) for batch, counts in arranged]


def _with_needed_positions(
    batch: Mapping[str, Tensor],
) -> tuple[dict[str, Tensor], tuple[int, ...]]:
    """The batch with the positions that nothing needs marked as padding, and the shared counts."""
    ids, has_label = batch["input_ids"], batch["labels"] != IGNORED_LABEL
    positions = torch.arange(ids.shape[1])
    last = (positions * has_label).amax(dim=1, keepdim=True)
    is_needed = positions <= last
    # A labelled position stays in its row, so that each row has its own losses.
    is_prompt = (positions < last) & ~has_label
    is_shared = ((ids[0::2] == ids[1::2]) & is_prompt[0::2] & is_prompt[1::2]).cumprod(dim=1)
    is_needed[1::2] &= is_shared == 0
    return {**batch, "segment_ids": is_needed.long()}, tuple(is_shared.sum(dim=1).tolist())
