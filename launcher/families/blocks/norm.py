"""RMSNorm and LayerNorm."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.families.blocks.base import FP32, Block, Keeping
from launcher.families.tensors import Constant, Role, TensorSpec


@dataclass(frozen=True)
class NormBlock(Block):
    """A norm over the last `width` values."""

    builder = "launcher.model.spec:norm_spec"
    follows_config = ("width", "is_layer_norm", "is_zero_centered")

    width: int
    is_layer_norm: bool
    # The gain is one plus the weight.
    is_zero_centered: bool

    def tensors(self) -> Iterator[TensorSpec]:
        gain = Constant(0 if self.is_zero_centered else 1)
        yield TensorSpec("weight", (self.width,), Role.NORM, gain)
        if self.is_layer_norm:
            yield TensorSpec("bias", (self.width,), Role.NORM, Constant(0))

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        return {"norms": self.kept_for(keeping.stream_width(self.width), keeping)}

    def kept_for(self, values: float, keeping: Keeping) -> float:
        """Bytes that normalising so many values keeps."""
        if keeping.has_fused_rms_norm or self.is_layer_norm:
            return values * keeping.value_bytes
        return values * FP32 * (1 if keeping.lora else 2)
