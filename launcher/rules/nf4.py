"""What a base in four bits cannot be combined with."""

from launcher.families.nf4 import BLOCK, KEY, has_nf4_base, is_quantisable
from launcher.rules.draft import Draft
from launcher.rules.fp8 import all_tensors
from launcher.rules.model import described_blocks


def check_base(draft: Draft) -> None:
    if not has_nf4_base(draft.finetune.lora):
        return
    if draft.model.is_on_transformers:
        return draft.refuse(
            KEY, "nf4 needs the built-in layers, but this model runs on transformers' layers"
        )
    if draft.model.spec:
        return draft.refuse(KEY, "nf4 needs the built-in layers, which model.spec replaces")
    if draft.train.precision == "fp8":
        draft.refuse(KEY, "train.precision=fp8 would round the weights again. Use bf16")
    if (ranks := draft.parallel.tensor) > 1:
        _check_split(draft, ranks)


def _check_split(draft: Draft, ranks: int) -> None:
    """A block that two ranks share would get two scales, and the layout would change the model."""
    draft.known("model.head_size")
    widths = {
        tensor.shape[1]: tensor.name.removesuffix(".weight")
        for block in described_blocks(draft)
        for tensor in filter(is_quantisable, all_tensors(block))
        if tensor.split is not None and tensor.split.dim == 1
    }
    if cut := [width for width in widths if width % (BLOCK * ranks)]:
        fewer = (n for n in range(2, ranks) if ranks % n == 0)
        fitting = [n for n in fewer if not any(width % (BLOCK * n) for width in widths)]
        draft.refuse(
            "parallel.tensor",
            f"nf4 quantises blocks of {BLOCK} inputs, and {ranks} ranks cannot split the {cut[0]} "
            f"inputs of {widths[cut[0]]} into whole blocks. Use "
            f"parallel.tensor={max(fitting, default=1)}, and parallel.pipeline to split the model",
        )
