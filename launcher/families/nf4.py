"""Which weights `finetune.lora.base_precision=nf4` holds in four bits, and their size. No torch.

Each row is cut into blocks of its own, and the last is padded with zeros. So fusing matrices, or
splitting them by rows or between two blocks, changes no value.
"""

import math
from collections.abc import Sequence
from importlib.util import find_spec

from launcher.errors import UserError
from launcher.families.tensors import TensorSpec
from launcher.options.finetune import LoraOptions

KEY = "finetune.lora.base_precision"
# As bitsandbytes' default. A block has four bits for each value, and one scale in fp32.
BLOCK = 64
BLOCK_BYTES = BLOCK // 2 + 4
MISSING_PACKAGE = f"{KEY}: nf4 needs pip install bitsandbytes (the nf4 extra)."


def has_nf4_base(lora: LoraOptions | None) -> bool:
    return lora is not None and lora.base_precision == "nf4"


def is_quantisable(tensor: TensorSpec) -> bool:
    """The weights that could have an adapter, whether or not `targets` gives them one."""
    return tensor.lora_target is not None


def blocks_in(columns: int) -> int:
    return math.ceil(columns / BLOCK)


def nf4_bytes(shape: Sequence[int]) -> int:
    return math.prod(shape[:-1]) * blocks_in(shape[-1]) * BLOCK_BYTES


def lacks_package(base_precision: str | None) -> bool:
    return base_precision == "nf4" and find_spec("bitsandbytes") is None


def require_package(base_precision: str | None) -> None:
    if lacks_package(base_precision):
        raise UserError(MISSING_PACKAGE)
