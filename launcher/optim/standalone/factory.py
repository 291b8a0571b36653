"""The launcher's optimizers as a torch.optim.Optimizer, for any model."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from launcher.errors import ConfigError, did_you_mean
from launcher.optim.algorithm import load_algorithm
from launcher.optim.kernels.base import Slot
from launcher.optim.standalone.named import NamedParameters, NamedState, Names
from launcher.optim.update import Updater, check_patterns, gradient_norm, rule_of
from launcher.options.optimizer import (
    OptimizerOptions,
    optimizer_names,
    optimizer_options_class,
    parse_optimizer,
)

logger = logging.getLogger(__name__)

# lr="auto" can't know the model here, so it is the rate for new weights of this width.
ASSUMED_WIDTH = 1024
# These hold for the whole optimizer. Any other option may differ from group to group.
_NOT_BY_GROUP = frozenset({"name", "lr_scale", "clip_grad", "groups", "offload"})


def build_optimizer(
    named_params_or_groups: NamedParameters,
    options: OptimizerOptions | Mapping[str, Any],
    global_batch_size: int = 1,
) -> "Optimizer":
    """From `(name, tensor)` pairs or groups with `named_params`, and an optimizer section."""
    return Optimizer(named_params_or_groups, parse_optimizer(options), global_batch_size)


class Optimizer(NamedState):
    """Reads `lr` and its other settings from `param_groups` in every step."""

    needed_keys = ("step",)

    def __init__(
        self, named: NamedParameters, options: OptimizerOptions, global_batch_size: int
    ) -> None:
        load_algorithm(options, global_batch_size)
        if options.offload:
            raise ConfigError(["offload: build_optimizer keeps the state beside its parameters."])
        if any(group.final_lr is not None for group in options.groups):
            raise ConfigError(["groups: final_lr needs a schedule, and build_optimizer has none."])
        self.options = options
        self.kind = options.name
        self.global_batch_size = global_batch_size
        # Of the last step, before clipping. When it is not finite, that step was skipped.
        self.grad_norm: float | None = None
        self.names = Names()
        self._versions: dict[Tensor, int] = {}
        groups = self.names.take_all(named)
        check_patterns(options, list(self.names.of_tensor.values()))
        lr = options.auto_lr("new", ASSUMED_WIDTH) if options.lr == "auto" else options.lr
        defaults = {key: value for key, value in options if key not in _NOT_BY_GROUP}
        self._has_groups = False
        super().__init__(groups, defaults | {"lr": lr * options.lr_scale})
        self._has_groups = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        names = copy.copy(self.names)
        if self._has_groups:
            [param_group] = names.take([param_group])
        self._check_group(param_group, names)
        super().add_param_group(param_group)
        self.names = names

    def _check_group(self, group: dict[str, Any], names: Names) -> None:
        classes = map(optimizer_options_class, optimizer_names())
        known = {key for options_class in classes for key in options_class.model_fields}
        # Other keys are the user's own labels, as torch allows.
        problems = [
            f"{key}: a parameter group of {self.kind} can't set this."
            + did_you_mean(key, self.defaults)
            for key in group
            if key not in (*self.defaults, "name", "params") and key in known
        ]
        problems += [
            f"{names.of_tensor[parameter]}: {parameter.dtype} is not a real floating type."
            for parameter in group["params"]
            if parameter.is_complex()
        ]
        if problems:
            raise ConfigError(problems)
        load_algorithm(self._options_of(self.defaults | group), self.global_batch_size)

    def _options_of(self, group: dict[str, Any]) -> OptimizerOptions:
        settings = {
            key: group[key] for key in self.defaults if key in type(self.options).model_fields
        }
        settings["lr"] = float(group["lr"])
        return parse_optimizer(dict(self.options) | settings)

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float = 1.0) -> Any:
        """Update with the gradient `grad * grad_scale`. `.grad` itself is left as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update(grad_scale)
        return loss

    def _update(self, grad_scale: float) -> None:
        self._fetch_state()
        # Gradients come in new storage, or not at all, so the work is laid out anew each step.
        updates = [
            (updater, float(group["lr"]))
            for group in self.param_groups
            for updater in self._updaters_of(group)
        ]
        sums = _to_host([updater.sums() for updater, _ in updates])
        self.grad_norm = gradient_norm(torch.cat(sums).numpy(), grad_scale) if updates else 0.0
        if self.skipped:
            # A loss scaler overflows on purpose now and then.
            level = logging.WARNING if grad_scale == 1 else logging.DEBUG
            logger.log(level, "The gradient is not finite, so this step was skipped.")
            return
        for (updater, lr), own_sums in zip(updates, sums, strict=True):
            updater.apply(own_sums.numpy(), self.grad_norm, lr, grad_scale)
            for slot in updater.slots:
                parameter = self.names.tensors[slot.name]
                self.state[parameter].update(updater.state[slot.name], step=updater.update_count)
                if slot.model_weight is not None:
                    self.state[parameter]["master_weight"] = slot.weight
                    self._versions[parameter] = parameter._version

    @property
    def skipped(self) -> bool:
        return self.grad_norm is not None and not math.isfinite(self.grad_norm)

    def _updaters_of(self, group: dict[str, Any]) -> Iterator[Updater]:
        """One for each count of earlier updates, device and type among those with a gradient."""
        options = self._options_of(group)
        states: dict[str, Any] = {}
        alike: dict[tuple[int, torch.device, torch.dtype], list[Slot]] = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                slot = self._slot_of(parameter, parameter.grad.to_dense(), options)
                states[slot.name] = state = self.state.get(parameter, {})
                alike[state.get("step", 0), parameter.device, parameter.dtype].append(slot)
        for (count, _, _), slots in alike.items():
            updater = Updater(
                slots, options, global_batch_size=self.global_batch_size, earlier_state=states
            )
            updater.update_count = count
            yield updater

    def _slot_of(self, parameter: Tensor, grad: Tensor, options: OptimizerOptions) -> Slot:
        weight, model_weight = parameter.detach(), None
        if parameter.dtype != _state_type(parameter):
            weight, model_weight = self._master_of(parameter), parameter.detach()
        slot = Slot(self.names.of_tensor[parameter], weight, grad, model_weight, grad.ndim, True)
        if rule_of(options, slot.parameter).whole_matrices:  # that works in the gradient's memory
            slot.grad = torch.empty_like(weight).copy_(grad)
        return slot

    def _master_of(self, parameter: Tensor) -> Tensor:
        """The fp32 weight behind a bf16 or fp16 one, which keeps updates too small for those."""
        master = self.state.get(parameter, {}).get("master_weight")
        if master is None:
            return parameter.detach().float()
        if self._versions.get(parameter) != parameter._version:
            # Something else wrote to the parameter, and the elements that it changed must win.
            master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))
        return master

    def _install(self, state: dict[Tensor, Any], settings: list[dict[str, Any]]) -> None:
        # Not torch's own loading, which would round the state to a bf16 parameter's type.
        loaded = {
            parameter: {
                key: int(value)
                if key == "step"
                else torch.empty_like(parameter, dtype=_state_type(parameter)).copy_(value)
                for key, value in entry.items()
            }
            for parameter, entry in state.items()
        }
        self.state = defaultdict(dict, loaded)
        self._versions.clear()
        for group, saved in zip(self.param_groups, settings, strict=True):
            group.update(saved)

    def ema_state_dict(self) -> dict[str, Tensor]:
        """The averaged weights by name. A parameter that was never updated is its own average."""
        if not any(self._options_of(group).has_ema for group in self.param_groups):
            remedy = "Set ema_decay" if "ema_decay" in self.defaults else "Use fused_ema_adamw"
            raise ConfigError([f"{self.kind} keeps no average. {remedy}."])
        return {
            name: self.state.get(parameter, {}).get("ema_params", parameter).detach()
            for name, parameter in self.names.tensors.items()
        }

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Inside, the model has its averaged weights. Afterwards it has its own again, exactly."""
        averages = self.ema_state_dict()
        own = {parameter: parameter.data for parameter in self._parameters()}
        try:
            for parameter, data in own.items():
                average = averages[self.names.of_tensor[parameter]]
                parameter.data = torch.empty_like(data).copy_(average)
            yield
        finally:
            for parameter, data in own.items():
                parameter.data = data


def _state_type(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _to_host(tables: list[Tensor]) -> list[Tensor]:
    """With one host sync when all are on one device."""
    if len({table.device for table in tables}) == 1:
        return list(torch.cat(tables).cpu().double().split([len(table) for table in tables]))
    return [table.cpu().double() for table in tables]


def step_unless_overflowed(optimizer: torch.optim.Optimizer, grad_scale: float) -> bool:
    if isinstance(optimizer, Optimizer):
        optimizer.step(grad_scale=grad_scale)
        return not optimizer.skipped
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    grads = [p.grad.mul_(grad_scale) for p in parameters if p.grad is not None]
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    if not torch.nn.utils.get_total_norm(values, math.inf).isfinite():
        return False
    optimizer.step()
    return True
