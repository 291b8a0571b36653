"""The whole update step on SmolLM2-135M's tensors, against torch's and Megatron's.

Every contender takes the norm, clips and updates, with its weights and gradients laid out as in
training. The share of the limit is the bytes that the step must move, over the rate of a
plain pass that reads and writes one buffer.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Result, alternate, lacks_bf16, median_ratio
from launcher.optim.algorithm import Step
from launcher.optim.update import Slot, Updater
from launcher.options.optimizer import parse_optimizer

ROUNDS = 15
# Its steps take seconds on a CPU.
MUON_ROUNDS = 5
LR = 1e-4
CLIP = 1.0
EMA_DECAY = 0.9999

LAYER = [(576,), (960, 576), (576, 576), (576,), (3072, 576), (576, 1536)]
SHAPES = [(49152, 576), *LAYER * 30, (576,)]

Work = Callable[[], object]


class Model:
    """Weights of their own, and gradients as views of one buffer, as Megatron keeps them."""

    def __init__(self, device: str, shapes: Sequence[tuple[int, ...]] = SHAPES) -> None:
        self.device = device
        self.weights = [torch.empty(shape, device=device).uniform_(-0.04, 0.04) for shape in shapes]
        sizes = [weight.numel() for weight in self.weights]
        self.buffer = torch.empty(sum(sizes), device=device).uniform_(-1e-3, 1e-3)
        for weight, grad in zip(self.weights, self.buffer.split(sizes), strict=True):
            weight.grad = grad.view_as(weight)
        self.copies = [weight.bfloat16() for weight in self.weights]

    def updater(self, name: str, with_copy: bool = False, **options: Any) -> Updater:
        slots = [
            Slot(str(index), weight, weight.grad, copy if with_copy else None, weight.ndim, True)
            for index, (weight, copy) in enumerate(zip(self.weights, self.copies, strict=True))
        ]
        section = parse_optimizer({"name": name, "clip_grad": CLIP, **options})
        return Updater(slots, section, global_batch_size=16)

    def ours(self, name: str, with_copy: bool = False, **options: Any) -> Work:
        updater = self.updater(name, with_copy, **options)
        return lambda: updater.step(LR)

    def theirs(
        self, optimizer: torch.optim.Optimizer, with_ema: bool = False, with_copy: bool = False
    ) -> Work:
        averages = [weight.clone() for weight in self.weights] if with_ema else []

        def step() -> None:
            torch.nn.utils.clip_grad_norm_(self.weights, CLIP, foreach=True)
            optimizer.step()
            if with_ema:
                torch._foreach_lerp_(averages, self.weights, 1 - EMA_DECAY)
            if with_copy:
                torch._foreach_copy_(self.copies, self.weights)

        return step

    def time(self, contenders: Mapping[str, Work], rounds: int = ROUNDS) -> dict[str, list[float]]:
        """With a plain pass among the contenders, to measure the memory's rate."""
        target = torch.zeros_like(self.buffer)
        # In place, because a CPU also reads the target of a copy, which would understate it.
        everyone = {**contenders, "pass": target.neg_}
        return alternate({name: self._waited(work) for name, work in everyone.items()}, rounds, 2)

    def _waited(self, work: Work) -> Work:
        synchronize = getattr(torch, self.device).synchronize
        return lambda: (work(), synchronize())


def _result(
    model: Model,
    case: str,
    seconds: Mapping[str, list[float]],
    peer: str,
    target: float | None,
    bytes_per_element: int,
    ours: str = "ours",
) -> Result:
    # The plain pass reads 4 bytes for each element and writes 4.
    share = median_ratio(seconds["pass"], seconds[ours]) * bytes_per_element / 8
    detail = {
        "ours_ms": round(1e3 * statistics.median(seconds[ours]), 2),
        "peer_ms": round(1e3 * statistics.median(seconds[peer]), 2),
        "memory_gb_per_s": round(
            2 * model.buffer.nbytes / statistics.median(seconds["pass"]) / 1e9, 1
        ),
        "share_of_bandwidth": round(share, 2),
    }
    return Result(case, peer, median_ratio(seconds[peer], seconds[ours]), target, detail)


def ema_adamw(model: Model, with_copy: bool) -> Iterator[Result]:
    torch_peer = "torch clip + fused AdamW + lerp" + (" + copy" if with_copy else "")
    fused = torch.optim.AdamW(model.weights, LR, fused=True)
    contenders = {
        "ours": model.ours("fused_ema_adamw", with_copy),
        torch_peer: model.theirs(fused, with_ema=True, with_copy=with_copy),
    }
    # Without Transformer Engine and Apex, Megatron builds torch's AdamW with its defaults.
    megatron_peer = "Megatron's fallback + lerp"
    if not with_copy:
        contenders[megatron_peer] = model.theirs(torch.optim.AdamW(model.weights, LR), True)
    seconds = model.time(contenders)
    on_cpu = model.device == "cpu"
    # The norm reads the gradient. The update reads it again, and reads and writes four tensors.
    if with_copy:
        case = "update: AdamW + EMA + bf16 copy"
        yield _result(model, case, seconds, torch_peer, 1.4 if on_cpu else None, 42)
    else:
        case = "update: AdamW + EMA, fp32"
        yield _result(model, case, seconds, torch_peer, 1.25 if on_cpu else None, 40)
        yield _result(model, case, seconds, megatron_peer, 5.0 if on_cpu else None, 40)


def _fastest(seconds: Mapping[str, list[float]], peers: Mapping[str, Work]) -> str:
    return min(peers, key=lambda name: statistics.median(seconds[name]))


def _sgd_and_lars(model: Model) -> Iterator[Result]:
    peers = {
        f"torch clip + {way} SGD": model.theirs(
            torch.optim.SGD(model.weights, LR, momentum=0.9, **{way: True})
        )
        for way in ("fused", "foreach")
    }
    seconds = model.time({"our sgd": model.ours("sgd"), "our lars": model.ours("lars"), **peers})
    yield _result(model, "update: sgd", seconds, _fastest(seconds, peers), 1.0, 24, ours="our sgd")
    yield _result(model, "update: lars", seconds, "our sgd", round(1 / 1.6, 3), 28, ours="our lars")


def _rmsprop(model: Model) -> Iterator[Result]:
    peers = {
        f"torch clip + {way} RMSprop": model.theirs(
            torch.optim.RMSprop(model.weights, 1e-6, momentum=0.9, foreach=way == "foreach")
        )
        for way in ("foreach", "plain")
    }
    seconds = model.time({"ours": model.ours("rmsprop"), **peers})
    yield _result(model, "update: rmsprop", seconds, _fastest(seconds, peers), 1.0, 32)


def _muon(model: Model) -> Iterator[Result]:
    """torch's Muon iterates in bf16 whatever it is given, so ours is that of a bf16 run."""
    embedding, *others = model.weights
    matrices = [weight for weight in others if weight.ndim == 2]
    rest = [embedding, *(weight for weight in others if weight.ndim == 1)]
    adamw = model.theirs(torch.optim.AdamW(rest, LR, fused=True))
    muon = torch.optim.Muon(matrices, LR, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    peer = "torch clip + Muon + fused AdamW + copy"
    contenders = {
        "ours": model.ours("muon", with_copy=True, adamw_for=["^0$"]),
        peer: lambda: (adamw(), muon.step(), torch._foreach_copy_(model.copies, model.weights)),
    }
    seconds = model.time(contenders, rounds=MUON_ROUNDS)
    detail = {
        f"{side}_ms": round(1e3 * statistics.median(seconds[name]), 2)
        for side, name in (("ours", "ours"), ("peer", peer))
    }
    ratio = median_ratio(seconds[peer], seconds["ours"])
    yield Result("update: muon, in bf16", peer, ratio, 1.0, detail)


def _kernel_alone(model: Model) -> Iterator[Result]:
    [(kernel, _)] = model.updater("fused_ema_adamw")._kernels
    factors = np.tile([1.0, 0.0], (len(SHAPES), 1))
    # Several launches a round, so that waiting for the device is not most of what is timed.
    repeats = 10
    target = torch.zeros_like(model.buffer)
    seconds = model.time(
        {
            "ours": lambda: [kernel.apply(Step(LR, 0.01, 9), factors) for _ in range(repeats)],
            "copies": lambda: [target.copy_(model.buffer) for _ in range(repeats)],
        }
    )
    share = median_ratio(seconds["copies"], seconds["ours"]) * 36 / 8
    detail = {"kernel": type(kernel).__name__}
    yield Result("update: the AdamW + EMA kernel alone", "copy bandwidth", share, 0.85, detail)


def cases(device: str) -> Iterator[Result]:
    model = Model(device)
    yield from ema_adamw(model, with_copy=False)
    yield from ema_adamw(model, with_copy=True)
    yield from _sgd_and_lars(model)
    yield from _rmsprop(model)
    if device == "cuda":
        yield from _kernel_alone(model)
    # Last, because our step leaves its own result in the gradients.
    if not lacks_bf16(device, "update: muon"):
        yield from _muon(model)
