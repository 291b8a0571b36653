"""How long a run would take: from a device's peak and an assumed MFU, or from a measured speed."""

from dataclasses import dataclass
from typing import NamedTuple

from launcher.errors import UserError
from launcher.planning.accelerators import ACCELERATORS
from launcher.planning.layout_search import pipeline_idle_share
from launcher.planning.plan import Plan
from launcher.planning.step_cost import RECOMPUTED_FLOPS

# Those that `plan` assumes when none is named.
USUAL_ACCELERATORS = {"cuda": "H100", "npu": "910B"}
# In 16 bits. Narrow layers and experts have smaller matmuls, and more work between them.
DENSE_MFU, NARROW_MFU, MIXTURE_MFU = (0.30, 0.50), (0.20, 0.40), (0.15, 0.30)
NARROW_BELOW = 2048
# FP8 doubles the peak, but not the speed of attention, the loss or the casts.
FP8_GAIN = 1.3


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Speed:
    """That of all ranks together. The peak and the MFU are None where no device is known."""

    tokens_per_s: Interval
    is_measured: bool
    accelerator: str | None = None
    peak_teraflops: float | None = None
    mfu: Interval | None = None

    def seconds_for(self, tokens: int) -> Interval:
        return Interval(tokens / self.tokens_per_s.high, tokens / self.tokens_per_s.low)


def estimate_speed(
    plan: Plan, accelerator: str | None, mfu: float | None, tokens_per_s: float | None
) -> Speed | None:
    """`mfu` or `tokens_per_s` stand in for the assumed MFU. None: nothing tells the speed."""
    if accelerator is not None:
        if problem := _misfit(accelerator, plan):
            raise UserError(f"--accelerator: {problem}")
    elif tokens_per_s is not None:
        return Speed(Interval(tokens_per_s, tokens_per_s), is_measured=True)
    else:
        accelerator = USUAL_ACCELERATORS.get(plan.device)
        if accelerator is None or _misfit(accelerator, plan):
            if mfu is not None:
                raise UserError(
                    f"--mfu: no peak is known for {plan.precision} on {plan.device}. "
                    "Give --accelerator, or --tokens-per-s"
                )
            return None
    peak = ACCELERATORS[accelerator].peak_teraflops(plan.precision)
    tokens_at_peak = plan.config.parallel.world_size * peak * 1e12 / plan.flops_per_token
    if tokens_per_s is not None:
        mfu = tokens_per_s / tokens_at_peak
        if mfu > 1:
            raise UserError(
                f"--tokens-per-s: {plan.config.parallel.world_size} x {accelerator} can reach at "
                f"most {tokens_at_peak:,.0f}. For a speed from another number of ranks, give --mfu"
            )
    shares = _assumed_mfu(plan, accelerator) if mfu is None else Interval(mfu, mfu)
    speeds = Interval(*(share * tokens_at_peak for share in shares))
    return Speed(speeds, mfu is not None, accelerator, peak, shares)


def _misfit(name: str, plan: Plan) -> str | None:
    accelerator = ACCELERATORS[name]
    if accelerator.device != plan.device:
        return f"the {name} needs train.device={accelerator.device}, not {plan.device}"
    if plan.precision == "fp32":
        return (
            "its peak FLOP/s is known only for bf16, fp16 and FP8. For fp32, give --tokens-per-s "
            "alone"
        )
    if plan.precision == "fp8" and not accelerator.has_fp8:
        return f"the {name} has no FP8. Use train.precision=bf16"
    return None


def _assumed_mfu(plan: Plan, name: str) -> Interval:
    config, accelerator = plan.config, ACCELERATORS[name]
    usual = NARROW_MFU if config.model.hidden_size < NARROW_BELOW else DENSE_MFU
    if config.model.moe is not None:
        usual = MIXTURE_MFU
    factor = 1 - pipeline_idle_share(config)
    if config.train.recompute == "full":
        factor /= RECOMPUTED_FLOPS
    if plan.precision == "fp8":
        factor *= FP8_GAIN * accelerator.teraflops / accelerator.peak_teraflops("fp8")
    return Interval(*(factor * share for share in usual))
