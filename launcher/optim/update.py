"""The one update step: norm, finite check, unscale, clip, L2, update, copy back."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from launcher.engine.rank import Rank
from launcher.errors import ConfigError
from launcher.optim.algorithm import (
    DIRECTION,
    Algorithm,
    Direction,
    MatrixAlgorithm,
    Step,
    load_algorithm,
)
from launcher.optim.kernels import build_kernels
from launcher.optim.kernels.base import Kernel, Slot, SlotWithState, sum_type
from launcher.optim.matrices.exchange import WholeMatrices
from launcher.optim.offload import Host, offloaded_kernels
from launcher.options.optimizer import OptimizerOptions, ParameterFacts, ParameterGroup, UpdateRule

logger = logging.getLogger(__name__)


class Treatment(NamedTuple):
    """How the options single out one parameter."""

    lr_scale: float
    weight_decay: float
    layer_adapted: bool
    # Its group, if that has a schedule of its own.
    scheduled_group: ParameterGroup | None
    # µP's factor of the rate. Each step's decay stays what it is without it.
    width_scale: float = 1.0


def treatment_of(options: OptimizerOptions, name: str, full_ndim: int) -> Treatment:
    decayed = options.is_decayed(name, full_ndim)
    weight_decay = getattr(options, "weight_decay", 0.0) if decayed else 0.0
    group = options.group_of(name)
    if group and group.weight_decay is not None:
        weight_decay = group.weight_decay
    lr_scale = group.lr_scale if group else 1.0
    scheduled = group if group and group.final_lr is not None else None
    return Treatment(lr_scale, weight_decay, options.is_layer_adapted(name, full_ndim), scheduled)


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


def rule_of(options: OptimizerOptions, parameter: ParameterFacts) -> UpdateRule:
    rule = options.rule_with_ema(parameter)
    if rule.whole_matrices and len(parameter.shape) != 2:
        what = f"{parameter.name} of shape {list(parameter.shape)}"
        raise ConfigError([f"optimizer.name: {options.name} takes {what} for a matrix."])
    return rule


def gradient_norm(sums: np.ndarray, grad_scale: float) -> float:
    return math.sqrt(sums[:, 0].sum()) * abs(grad_scale)


class Updater:
    """Updates this rank's slots. The norm takes one collective and one host sync a step.

    Without a `rank` the slots are the whole model. With one, `all_parameters` are the trained
    parameters of all ranks, in the same order on each, and `model_type` is their type.
    With a `host`, the slots' weights are in its memory.

    Any state that `earlier_state` lacks starts anew. So build it once the weights are loaded,
    because the EMA starts as a copy of them.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        options: OptimizerOptions,
        *,
        global_batch_size: int,
        rank: Rank | None = None,
        all_parameters: Sequence[ParameterFacts] | None = None,
        model_type: torch.dtype | None = None,
        host: Host | None = None,
        earlier_state: Mapping[str, Mapping[str, Tensor]] | None = None,
        width_scales: Mapping[str, float] | None = None,
    ) -> None:
        if len({slot.name for slot in slots}) < len(slots):
            raise ValueError("two slots have the same name")
        self.slots, self.options, self.update_count = slots, options, 0
        self._width_scales = width_scales or {}
        # Of each parameter in `rules`, as the latest `step` found them.
        self.gradient_norms: np.ndarray | None = None
        self.rank = rank = rank or Rank.alone(slots[0].grad.device)
        parameters = all_parameters or [slot.parameter for slot in slots]
        self.rules = {parameter.name: rule_of(options, parameter) for parameter in parameters}
        self._algorithms = {
            rule: load_algorithm(options, global_batch_size, rule)
            for rule in dict.fromkeys(self.rules.values())
        }
        self.state = {
            slot.name: self._state_of(slot, (earlier_state or {}).get(slot.name, {}), host)
            for slot in slots
        }
        self._build_kernels(host)

        local = [piece.slot for kernel, _ in self._kernels for piece in kernel.pieces]
        self._row_of = {name: row for row, name in enumerate(self.rules)}
        rows = torch.tensor([self._row_of[slot.name] for slot in local], dtype=torch.int64)
        self._rows = rows.to(rank.device, non_blocking=True)
        # A replica is multiplied by 0, which still lets a value that is not finite through.
        counted = torch.tensor([[float(slot.counted)] for slot in local])
        self._counted = counted.to(rank.device, non_blocking=True)

        self._matrices = None
        # A rank that holds none of them may still work on some.
        if whole := [name for name, rule in self.rules.items() if rule.whole_matrices]:
            kinds = {name: (self.rules[name], self._treatment(name, 2)) for name in whole}
            held = [slot for slot in slots if slot.name in kinds]
            dtype = model_type or held[0].model_type
            # fp16 has too little range for the products of whole matrices.
            dtype = torch.float32 if dtype == torch.float16 else dtype
            self._matrices = WholeMatrices(held, kinds.__getitem__, rank, dtype)

    def _treatment(self, name: str, full_ndim: int) -> Treatment:
        plain = treatment_of(self.options, name, full_ndim)
        return plain._replace(width_scale=self._width_scales.get(name, 1.0))

    def _state_of(
        self, slot: Slot, earlier: Mapping[str, Tensor], host: Host | None
    ) -> dict[str, Tensor]:
        algorithm, weight = self._algorithms[self.rules[slot.name]], slot.weight.detach()

        def new(key: str) -> Tensor:
            state = host.memory.empty(len(weight)).zero_() if host else torch.zeros_like(weight)
            if key == "ema_params" and self.options.adds_ema:
                return state.copy_(weight)
            algorithm.initial_state(key, state, weight)
            return state

        keys = algorithm.kernel_keys()
        return {key: earlier[key] if key in earlier else new(key) for key in keys}

    def _build_kernels(self, host: Host | None) -> None:
        build = build_kernels if host is None else partial(offloaded_kernels, host)
        alike: dict[tuple[UpdateRule, Treatment], list[SlotWithState]] = defaultdict(list)
        for slot in self.slots:
            kind = self.rules[slot.name], self._treatment(slot.name, slot.full_ndim)
            alike[kind].append(SlotWithState(slot, self.state[slot.name]))
        # Those that read the gradient.
        self._kernels: list[tuple[Kernel, Treatment]] = []
        # Those that follow the transform of whole matrices.
        self._second_halves: list[tuple[Kernel, Treatment]] = []
        for (rule, treatment), pieces in alike.items():
            algorithm = self._algorithms[rule]
            if isinstance(algorithm, MatrixAlgorithm):
                self._second_halves += [(kernel, treatment) for kernel in build(algorithm, pieces)]
                algorithm = Direction(algorithm)
                pieces = [_for_direction(algorithm, piece) for piece in pieces]
            self._kernels += [(kernel, treatment) for kernel in build(algorithm, pieces)]

    def set_batch_size(self, global_batch_size: int) -> None:
        """For the next updates. RMSprop's decay, for one, follows it."""
        for algorithm in self._algorithms.values():
            algorithm.global_batch_size = global_batch_size

    @torch.no_grad()
    def step(
        self,
        lr: float,
        grad_scale: float = 1.0,
        norm_limit: float = math.inf,
        group_rates: Mapping[ParameterGroup, float] | None = None,
    ) -> float:
        """Update with the gradient `grad * grad_scale`, and return its norm before clipping.

        When the norm is not finite, or is above `norm_limit`, nothing has changed. Otherwise
        whole matrices' `grad` is gone. `group_rates` has the rate of each group with a `final_lr`.
        """
        sums = self.sums().cpu().numpy()
        self.gradient_norms = np.sqrt(sums[:, 0]) * abs(grad_scale)
        norm = gradient_norm(sums, grad_scale)
        if math.isfinite(norm) and norm <= norm_limit:
            self.apply(sums, norm, lr, grad_scale, group_rates)
        return norm

    def sums(self) -> Tensor:
        """The first half of `step`: each whole parameter's Kernel.sums, still on the device."""
        device = self.rank.device
        sums = torch.zeros(len(self.rules), 3, dtype=sum_type(device), device=device)
        if self._kernels:
            local = [kernel.sums(treatment.layer_adapted) for kernel, treatment in self._kernels]
            sums.index_copy_(0, self._rows, torch.cat(local).mul_(self._counted))
        self.rank.sum_over_ranks(sums)
        return sums

    def apply(
        self,
        sums: np.ndarray,
        norm: float,
        lr: float,
        grad_scale: float,
        group_rates: Mapping[ParameterGroup, float] | None = None,
    ) -> None:
        """The second half of `step`. `norm` is that of the whole model's gradient."""
        self.update_count += 1

        def step_of(treatment: Treatment) -> Step:
            group = treatment.scheduled_group
            rate = lr * treatment.lr_scale if group is None else (group_rates or {})[group]
            scale = treatment.width_scale
            return Step(rate * scale, treatment.weight_decay / scale, self.update_count)

        def transform(kind: tuple[UpdateRule, Treatment], matrices: Tensor) -> Tensor:
            algorithm = cast(MatrixAlgorithm, self._algorithms[kind[0]])
            return algorithm.transform(matrices, step_of(kind[1]))

        clip = self.options.clip_grad
        of_grad = grad_scale * (min(1.0, clip / (norm + 1e-6)) if clip else 1.0)
        for kernel, treatment in self._kernels:
            kernel.apply(step_of(treatment), self._factors(kernel, treatment, sums, of_grad))
        if self._matrices is not None:
            self._matrices.transform(transform)
        for kernel, treatment in self._second_halves:
            # Scaling, clipping and L2 went into the first half.
            kernel.apply(step_of(treatment), np.tile([1.0, 0.0], (len(kernel.pieces), 1)))

    def _factors(
        self, kernel: Kernel, treatment: Treatment, sums: np.ndarray, of_grad: float
    ) -> np.ndarray:
        """For each piece, the shares of its gradient and its weight in what the algorithm gets."""
        algorithm, decay = kernel.algorithm, treatment.weight_decay
        l2 = self.options.l2_regularization
        of_weight = l2 + (decay if algorithm.adds_decay_to_gradient else 0.0)
        factors = np.tile([of_grad, of_weight], (len(kernel.pieces), 1))
        for row, (slot, _) in enumerate(kernel.pieces if treatment.layer_adapted else ()):
            grad_square, weight_square, product = sums[self._row_of[slot.name]].tolist()
            # The norm of the gradient after clipping and L2, without another pass or collective.
            square = of_grad**2 * grad_square + 2 * of_grad * l2 * product + l2**2 * weight_square
            norms = math.sqrt(weight_square), math.sqrt(max(square, 0.0))
            factors[row] *= algorithm.trust_ratio(*norms, decay)
        return factors


def _for_direction(direction: Algorithm, piece: SlotWithState) -> SlotWithState:
    """What a kernel needs to turn the piece's gradient into its direction, in place."""
    tensors = piece.state | {DIRECTION: piece.slot.grad}
    state = {key: tensors[key] for key in direction.kernel_keys()}
    return SlotWithState(replace(piece.slot, model_weight=None), state)
