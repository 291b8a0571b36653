"""Whether two computations of a step agree, and the layer where they first do not."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.doctor.checks.training import LOSS_TOLERANCES, ROUTED_LOSS_TOLERANCE
from launcher.doctor.results import Result, verdict
from launcher.doctor.verify.cutting import LAYER

# Of each gradient's norm. The second is for a mixture, where a near tie can reroute a token.
GRADIENT_TOLERANCES = {
    "fp32": (2e-3, 2e-2),
    "fp16": (5e-2, 0.3),
    "bf16": (0.2, 0.4),
    "fp8": (0.5, 0.6),
}
# Some true gradients are zero, so none is measured against less than this share of the largest.
FLOOR = 1e-3
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")

Step = Mapping[str, Any]


def _gradient_errors(ranks: Sequence[Step], joins_experts: bool) -> dict[str, float]:
    squares: dict[str, list[float]] = {}
    for rank in ranks:
        for own_name, own in rank["gradients"].items():
            name = EXPERT_NUMBER.sub("*", own_name) if joins_experts else own_name
            squares[name] = [a + b for a, b in zip(squares.get(name, (0, 0)), own, strict=True)]
    floor = FLOOR**2 * max((size for _, size in squares.values()), default=0)
    errors = {name: math.sqrt(e / (max(size, floor) or 1)) for name, (e, size) in squares.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


def _first_other_layer(ranks: Sequence[Step], expected: Step, limit: float) -> str:
    for number, theirs in sorted(expected["layers"].items(), key=lambda item: int(item[0])):
        # Sorted, because each layout meets the tokens in another order.
        ours = sorted(value for rank in ranks for value in rank["layers"].get(number, ()))
        if len(ours) == len(theirs):
            error = math.dist(ours, sorted(theirs)) / (math.hypot(*theirs) or 1)
            if not error <= limit:
                return f"The first output that differs is layer {number}'s, by {error:.1e}."
    return ""


def _last_other_gradient(errors: Mapping[str, float], limit: float) -> str:
    """Backward begins at the last layer, and carries a fault to all before it."""
    wrong = [name for name, error in errors.items() if error > limit]
    if not wrong:
        return (
            "No layer's output is seen to differ, so look at the last norm, the head and the loss."
        )
    numbers = {name: int(found[1]) for name in wrong if (found := LAYER.search(name))}
    last = [name for name, number in numbers.items() if number == max(numbers.values())] or wrong
    name = max(last, key=errors.__getitem__)
    where = f"layer {numbers[name]}, at {name}" if numbers else name
    return f"No layer's output is seen to differ. In backward, it first differs in {where}."


def judge(
    title: str, ranks: Sequence[Step], expected: Step, precision: str, is_mixture: bool
) -> Result:
    """`ranks` are the parts of one step, each with its gradients' errors."""
    loss_limit = max(LOSS_TOLERANCES[precision], ROUTED_LOSS_TOLERANCE * is_mixture)
    limit = GRADIENT_TOLERANCES[precision][is_mixture]
    # An expert may have only a few tokens, so one that rounding reroutes can be all its gradient.
    errors = _gradient_errors(ranks, joins_experts=precision != "fp32")
    loss, worst = abs(ranks[0]["loss"] - expected["loss"]), max(errors.values(), default=0.0)
    # A model that is cut short can have a large loss, whose rounding grows with it.
    loss_limit *= max(1.0, expected["loss"] / 4)
    detail = (
        f"{title}: a loss of {expected['loss']:.4f} differs by {loss:.1e} (limit {loss_limit:.0e})"
    )
    measurements = {"loss_difference": loss}
    if errors:
        detail += f", gradients by at most {worst:.1e} of their norm (limit {limit:.0e})"
        measurements["gradient_difference"] = worst
    if not (is_right := loss <= loss_limit and worst <= limit):
        forward = _first_other_layer(ranks, expected, LOSS_TOLERANCES[precision] / 10)
        detail += f"\n{forward or _last_other_gradient(errors, limit)}"
    finite = {key: value for key, value in measurements.items() if math.isfinite(value)}
    return verdict(is_right, detail, **finite)
