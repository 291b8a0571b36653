"""A linear layer by itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.families.blocks.base import Block, Keeping
from launcher.families.tensors import Normal, Role, TensorSpec


@dataclass(frozen=True)
class ProjectionBlock(Block):
    """It has no bias and no adapter, and every tensor rank holds all of it."""

    builder = "launcher.model.spec:projection_spec"

    inputs: int
    outputs: int
    std: float

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec("weight", (self.outputs, self.inputs), Role.MATRIX, Normal(self.std))

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        is_frozen = keeping.lora is not None
        width = 0 if is_frozen else keeping.stream_width(self.inputs)
        return {"projection": width * (1 if keeping.multiplies_in_fp8 else keeping.value_bytes)}
