"""The one update step: norm, finite check, unscale, clip, L2, update, copy back."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.errors import ConfigError
from launcher.optim.algorithm import Algorithm, Step, load_algorithm
from launcher.optim.kernels import build_kernels
from launcher.optim.kernels.base import Kernel, Slot, SlotWithState, sum_type
from launcher.options.optimizer import OptimizerOptions

__all__ = ["Slot", "Updater"]

logger = logging.getLogger(__name__)


class Treatment(NamedTuple):
    """How the options single out one parameter."""

    lr_scale: float
    weight_decay: float
    layer_adapted: bool


def treatment_of(options: OptimizerOptions, name: str, full_ndim: int) -> Treatment:
    decayed = options.is_decayed(name, full_ndim)
    weight_decay = getattr(options, "weight_decay", 0.0) if decayed else 0.0
    group = options.group_of(name)
    if group and group.weight_decay is not None:
        weight_decay = group.weight_decay
    lr_scale = group.lr_scale if group else 1.0
    return Treatment(lr_scale, weight_decay, options.is_layer_adapted(name, full_ndim))


def check_patterns(options: OptimizerOptions, names: Sequence[str]) -> None:
    """Refuse patterns that would have no effect."""

    def matches(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in names)

    examples = f"The names are like {', '.join(dict.fromkeys([*names[:2], *names[-2:]]))}."
    problems = []
    chosen = [options.group_of(name) for name in names] if options.groups else []
    for index, group in enumerate(options.groups):
        key = f"optimizer.groups.{index}.match: {group.match!r}"
        if not matches(group.match):
            problems.append(f"{key} matches no trained parameter. {examples}")
        elif not any(group is other for other in chosen):
            problems.append(f"{key} matches only parameters that earlier groups have taken.")
    for key, patterns in options.exclusions().items():
        idle = [pattern for pattern in patterns if not matches(pattern)]
        # A stock list such as [bias, norm] may hold more than one model has.
        if idle and len(idle) < len(patterns):
            logger.warning("optimizer.%s: no trained parameter matches %s.", key, idle)
        elif idle:
            problems.append(f"optimizer.{key}: no trained parameter matches {idle}. {examples}")
    if problems:
        raise ConfigError(problems)


def new_state(algorithm: Algorithm, key: str, weight: Tensor) -> Tensor:
    state = torch.zeros_like(weight, requires_grad=False)
    algorithm.initial_state(key, state, weight.detach())
    return state


class Work(NamedTuple):
    """Parameters that share a kernel and every setting."""

    kernel: Kernel
    step: Step
    layer_adapted: bool


def gradient_norm(sums: np.ndarray, grad_scale: float) -> float:
    return math.sqrt(sums[:, 0].sum()) * abs(grad_scale)


def apply_update(work: Work, sums: np.ndarray, grad_scale: float, norm: float) -> None:
    """`sums` has the whole parameter's Kernel.sums for each piece; `norm` is the whole model's."""
    kernel, step = work.kernel, work.step
    algorithm = kernel.algorithm
    l2, clip = algorithm.options.l2_regularization, algorithm.options.clip_grad
    of_grad = grad_scale * (min(1.0, clip / (norm + 1e-6)) if clip else 1.0)
    of_weight = l2 + (step.weight_decay if algorithm.adds_decay_to_gradient else 0.0)
    factors = np.empty((len(kernel.pieces), 2))
    factors[:] = of_grad, of_weight
    if work.layer_adapted:
        for row, (grad_square, weight_square, product) in enumerate(sums.tolist()):
            # The norm of the gradient after clipping and L2, without another pass or collective.
            square = of_grad**2 * grad_square + 2 * of_grad * l2 * product + l2**2 * weight_square
            factors[row] *= algorithm.trust_ratio(
                math.sqrt(weight_square), math.sqrt(max(square, 0.0)), step.weight_decay
            )
    kernel.apply(step, factors)


class Updater:
    """Updates this rank's slots, with one collective and one host sync a step.

    `all_names` lists every trainable name in the world, in the same order on all ranks, and
    `sum_over_ranks` all-reduces a tensor on `device` in place. `device` defaults to the slots'.
    Build it once the weights are loaded, because the EMA starts as a copy of them.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        options: OptimizerOptions,
        *,
        global_batch_size: int,
        all_names: Sequence[str] | None = None,
        sum_over_ranks: Callable[[Tensor], None] | None = None,
        device: torch.device | None = None,
    ) -> None:
        names = [slot.name for slot in slots] if all_names is None else list(all_names)
        if len({slot.name for slot in slots}) < len(slots):
            raise ValueError("two slots have the same name")
        check_patterns(options, names)
        algorithm = load_algorithm(options, global_batch_size)
        self.options = options
        self.update_count = 0
        self.state: dict[str, dict[str, Tensor]] = {
            slot.name: {key: new_state(algorithm, key, slot.weight) for key in options.state_keys()}
            for slot in slots
        }
        self._sum_over_ranks = sum_over_ranks

        alike: dict[Treatment, list[SlotWithState]] = defaultdict(list)
        for slot in slots:
            treatment = treatment_of(options, slot.name, slot.full_ndim)
            alike[treatment].append(SlotWithState(slot, self.state[slot.name]))
        row_of = {name: row for row, name in enumerate(names)}
        self._kernels = [
            (kernel, treatment, np.array([row_of[piece.slot.name] for piece in kernel.pieces]))
            for treatment, pieces in alike.items()
            for kernel in build_kernels(algorithm, pieces)
        ]
        local = [piece.slot for kernel, _, _ in self._kernels for piece in kernel.pieces]
        device = device or (slots[0].weight.device if slots else torch.device("cpu"))
        self._sums = torch.zeros(len(names), 3, dtype=sum_type(device), device=device)
        self._rows = torch.tensor([row_of[slot.name] for slot in local], device=device)
        # A replica is multiplied by 0, which still lets a value that is not finite through.
        self._counted = torch.tensor([[float(slot.counted)] for slot in local]).to(self._sums)

    @torch.no_grad()
    def step(self, lr: float, grad_scale: float = 1.0) -> float:
        """Update with the gradient `grad * grad_scale`, and return its norm before clipping.

        When the norm is not finite, nothing has changed.
        """
        self._sums.zero_()
        if self._kernels:
            local = [kernel.sums(treatment.layer_adapted) for kernel, treatment, _ in self._kernels]
            self._sums.index_copy_(0, self._rows, torch.cat(local).mul_(self._counted))
        if self._sum_over_ranks:
            self._sum_over_ranks(self._sums)
        sums = self._sums.cpu().numpy()
        norm = gradient_norm(sums, grad_scale)
        if not math.isfinite(norm):
            return norm
        self.update_count += 1
        for kernel, treatment, rows in self._kernels:
            step = Step(lr * treatment.lr_scale, treatment.weight_decay, self.update_count)
            apply_update(Work(kernel, step, treatment.layer_adapted), sums[rows], grad_scale, norm)
        return norm
