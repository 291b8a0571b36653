"""The widths that `train.precision=fp8` can take."""

from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from itertools import count

from launcher.families.blocks import Block
from launcher.families.tensors import Role, TensorSpec
from launcher.rules.draft import Draft
from launcher.rules.model import described_blocks

# CUDA's FP8 matmuls take only multiples of this, for both sides of a weight.
FP8_MULTIPLE = 16
ROPE_HEAD_SIZE = "model.latent_attention.rope_head_size"
# A key comes after those that it must suit.
WIDTH_KEYS = (
    *("model.hidden_size", "model.ffn_hidden_size"),
    *("model.moe.ffn_hidden_size", "model.moe.shared_ffn_hidden_size"),
    *("model.latent_attention.query_rank", "model.latent_attention.key_value_rank", ROPE_HEAD_SIZE),
    *("model.head_size", "model.latent_attention.value_head_size"),
    *("model.delta_net.num_value_heads", "model.delta_net.value_head_size"),
)


def multiplies_in_fp8(tensor: TensorSpec) -> bool:
    """The weights of the layers' linear layers do. A shared expert's `gate_weight` is none."""
    is_weight = tensor.name.rpartition(".")[2] == "weight"
    return tensor.role is Role.MATRIX and len(tensor.shape) == 2 and is_weight


def unfit_widths(blocks: Iterable[Block], tensor_ranks: int) -> dict[tuple[int, str], int]:
    """Those on one tensor rank that FP8 cannot take, by their block's number and their name."""
    return {
        (number, f"{tensor.name.removesuffix('.weight')}'s {side}"): width
        for number, block in enumerate(blocks)
        for tensor in filter(multiplies_in_fp8, all_tensors(block))
        for side, width in zip(("output", "input"), tensor.local_shape(tensor_ranks), strict=True)
        if width % FP8_MULTIPLE
    }


def all_tensors(block: Block) -> Iterator[TensorSpec]:
    yield from block.tensors()
    if experts := block.experts():
        yield from (tensor.under(experts.prefix) for tensor in experts.tensors)


def check_widths(draft: Draft) -> None:
    if draft.train.precision != "fp8":
        return
    draft.known("model.head_size")
    blocks, ranks = described_blocks(draft), draft.parallel.tensor
    is_split_refused = any(size % ranks for each in blocks for size in each.split_sizes().values())
    if is_split_refused or not (unfit := unfit_widths(blocks, ranks)):
        return
    remedies = [] if draft.is_pretrained else [", ".join(_nearest_widths(draft))]
    if fewer := [n for n in range(1, ranks) if ranks % n == 0 and not unfit_widths(blocks, n)]:
        remedies.append(f"parallel.tensor={fewer[-1]}")
    (_, name), width = next(iter(unfit.items()))
    draft.refuse(
        "train.precision",
        f"fp8 needs widths that are multiples of {FP8_MULTIPLE}"
        f"{' on each tensor rank' * (ranks > 1)}, and {name} has {width}. "
        f"Use {'; or '.join(filter(None, [*remedies, 'train.precision=bf16']))}",
    )


def _nearest_widths(draft: Draft) -> Iterator[str]:
    """For each key that is at fault, the nearest values below and above at which it is not."""
    draft, ranks = copy(draft), draft.parallel.tensor
    for key in WIDTH_KEYS:
        if draft.get(key.rpartition(".")[0]) is None or (value := draft.get(key)) is None:
            continue
        step, least = _step_of(draft, key), _least_of(draft, key)
        unfit = partial(_unfit_with, draft, key)
        left_to_others = unfit(value * FP8_MULTIPLE * ranks)
        if value >= least and unfit(value) <= left_to_others:
            continue
        start = max(value - value % step, least - step)
        ways: list[Iterable[int]] = [range(start, least - 1, -step), count(start + step, step)]
        found = (next((n for n in way if unfit(n) <= left_to_others), 0) for way in ways)
        nearest = list(filter(None, found))
        yield f"{key}={' or '.join(map(str, nearest))}"
        # The later keys need mend only what is left.
        draft.set(key, nearest[-1])


def _step_of(draft: Draft, key: str) -> int:
    """What the other rules ask the key to be a multiple of."""
    if key == "model.delta_net.num_value_heads":
        return int(draft.get("model.delta_net.num_key_heads"))
    if key.endswith(("model.head_size", "rope_head_size")):  # rope turns pairs
        return 2
    return draft.parallel.tensor if key.endswith("ffn_hidden_size") else 1


def _least_of(draft: Draft, key: str) -> int:
    has_rope_part = key == "model.head_size" and draft.get("model.latent_attention") is not None
    return int(draft.get(ROPE_HEAD_SIZE)) if has_rope_part else 1


def _unfit_with(draft: Draft, key: str, value: int) -> set[tuple[int, str]]:
    changed = copy(draft)
    changed.set(key, value)
    return set(unfit_widths(described_blocks(changed), draft.parallel.tensor))
