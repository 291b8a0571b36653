"""Loss scaling, which keeps small fp16 gradients from rounding to zero."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from launcher.errors import ConfigError, TrainingError

if TYPE_CHECKING:
    import torch

LARGEST_SCALE = 2.0**24


class LossScaler:
    """A static scale, or with "auto" one that halves on overflow and doubles after a calm run."""

    def __init__(
        self,
        loss_scale: float | Literal["auto"] = "auto",
        initial: float = 65536.0,
        growth_interval: int = 1000,
        most_overflows_in_a_row: int = 25,
    ) -> None:
        self.dynamic = loss_scale == "auto"
        scale = initial if self.dynamic else loss_scale
        if isinstance(scale, bool | str) or not 0 < scale < math.inf:
            raise ConfigError([f"loss_scale: {scale!r} is neither a number above 0 nor auto."])
        self.scale = float(scale)
        self.growth_interval = growth_interval
        self.most_overflows_in_a_row = most_overflows_in_a_row
        self._calm_steps = 0
        self._overflows_in_a_row = 0

    def update(self, overflowed: bool) -> None:
        if not overflowed:
            self._overflows_in_a_row = 0
            self._calm_steps += 1
            if self.dynamic and self._calm_steps >= self.growth_interval:
                self._calm_steps = 0
                self.scale = max(self.scale, min(self.scale * 2, LARGEST_SCALE))
            return
        self._calm_steps = 0
        # Coming down from a needlessly high start is no sign of divergence.
        if not (self.dynamic and self.scale > LARGEST_SCALE):
            self._overflows_in_a_row += 1
        if self._overflows_in_a_row >= self.most_overflows_in_a_row:
            advice = (
                "Lower the learning rate, or use bf16" if self.dynamic else "Lower it, or use auto"
            )
            raise TrainingError(
                f"The gradient overflowed in {self._overflows_in_a_row} steps in a row, "
                f"the last at a loss_scale of {self.scale:g}. {advice}."
            )
        if self.dynamic:
            self.scale = min(self.scale, max(self.scale / 2, 1.0))

    def step(self, optimizer: torch.optim.Optimizer) -> bool:
        """After `(loss * scaler.scale).backward()`: unscale, step, and adjust the scale.

        Returns whether the step was taken. Works with any torch optimizer.
        """
        from launcher.optim.standalone.factory import step_unless_overflowed

        taken = step_unless_overflowed(optimizer, 1 / self.scale)
        self.update(overflowed=not taken)
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "calm_steps": self._calm_steps,
            "overflows_in_a_row": self._overflows_in_a_row,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A static scale is the config's to set, also on resume.
        if self.dynamic:
            self.scale = float(state["scale"])
        self._calm_steps = int(state["calm_steps"])
        self._overflows_in_a_row = int(state["overflows_in_a_row"])
