"""The rotary position embedding of one attention block."""

import math
from dataclasses import dataclass, field

from launcher.options.blocks import RopeScaling


@dataclass(frozen=True)
class Rope:
    """It turns the first `width` values of each query and key head, by the token's position."""

    width: int
    theta: float
    scaling: RopeScaling | None = None
    # Only so many pairs are turned, the fastest, and the others stand still. None: all.
    turned_pairs: int | None = None
    # What it turns is multiplied by 1 + growth * log(1 + position // the original length).
    growth: float | None = None
    # All of it as text, which torch's compiler can look up. A pydantic model it cannot hash.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        settings = self.width, float(self.theta), self.scaling, self.turned_pairs, self.growth
        object.__setattr__(self, "key", repr(settings))


def yarn_temperature(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
