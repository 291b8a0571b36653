"""Optimizers whose saved state is matched to parameters by name, not by position."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from launcher.errors import UserError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

NamedParameters = Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]] | Mapping[str, Tensor]
Device = torch.device | str | None


class NamedStateError(UserError, ValueError):
    """Every problem with the names of parameters, or with saved state."""

    def __init__(self, title: str, problems: list[str]) -> None:
        super().__init__(title, problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n  ".join([f"{self.args[0]}:", *self.problems])


class Names:
    """A tied tensor goes by the first of its names, and answers to the others too."""

    def __init__(self) -> None:
        self.of_tensor: dict[Tensor, str] = {}
        self.tensors: dict[str, Tensor] = {}

    def take_all(self, named: NamedParameters) -> list[dict[str, Any]]:
        """Plain torch groups, from pairs or from groups with `named_params`."""
        entries: list[Any] = list(named.items() if isinstance(named, Mapping) else named)
        if not all(isinstance(entry, dict) for entry in entries):
            entries = [{"named_params": entries}]
        groups = self.take(entries)
        if not self.tensors:
            raise NamedStateError("Can't build the optimizer", ["there are no parameters"])
        return groups

    def take(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        of_tensor, tensors = dict(self.of_tensor), dict(self.tensors)
        problems: list[str] = []
        plain = []
        for group in groups:
            settings = dict(group)
            pairs = settings.pop("named_params" if "named_params" in group else "params", ())
            members: dict[Tensor, None] = {}
            for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
                if problem := _problem_with(pair, tensors):
                    problems.append(problem)
                    continue
                name, tensor = pair
                if tensor in of_tensor and tensor not in members:
                    problems.append(f"{name} is tied to {of_tensor[tensor]}, of another group")
                tensors[name] = tensor
                of_tensor.setdefault(tensor, name)
                members[tensor] = None
            if not {"named_params", "params"} & set(group):
                problems.append("a group has no named_params")
            plain.append(settings | {"params": list(members)})
        if problems:
            raise NamedStateError("Can't take these parameters", list(dict.fromkeys(problems)))
        self.of_tensor, self.tensors = of_tensor, tensors
        return plain


def _problem_with(pair: Any, taken: Mapping[str, Tensor]) -> str | None:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Tensor)):
        return "expected (name, tensor) pairs, as model.named_parameters() gives"
    name, tensor = pair
    if not isinstance(name, str) or not name.strip():
        return f"the name {name!r} is empty or not text"
    if name in taken:
        return f"duplicate name {name}"
    return f"{name} is an empty tensor" if tensor.numel() == 0 else None


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, Tensor) else None


class NamedState(torch.optim.Optimizer):
    """Adds names to the state_dict, and loads by them."""

    names: Names
    kind: str
    # What the state of a parameter must hold, unless it is empty.
    needed_keys: tuple[str, ...] = ()
    # Loaded onto another device. The next step fetches it.
    _state_is_away = False

    def _plain_state_dict(self) -> dict[str, Any]:
        return super().state_dict()

    def _install(self, state: dict[Tensor, Any], settings: list[dict[str, Any]]) -> None:
        raise NotImplementedError

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def __getstate__(self) -> dict[str, Any]:
        # Hooks and a scheduler's wrapper of `step` belong to this object alone.
        return {key: value for key, value in vars(self).items() if not _is_transient(key)}

    def state_dict(self) -> dict[str, Any]:
        saved = self._plain_state_dict()
        parameters = self._parameters()
        names = [self.names.of_tensor[parameter] for parameter in parameters]
        return saved | {
            "format_version": FORMAT_VERSION,
            "optimizer": self.kind,
            "names": dict(enumerate(names)),
            # What loading checks against. State need not be shaped like its parameter.
            "shapes": {name: _shape(p) for name, p in zip(names, parameters, strict=True)},
            "state_shapes": {
                names[index]: {key: _shape(value) for key, value in state.items()}
                for index, state in saved["state"].items()
            },
        }

    def load_state_dict(self, state_dict: dict[str, Any], map_location: Device = None) -> None:
        """Load by name, or list every problem and change nothing.

        With `map_location` the state waits on that device until the next step.
        """
        title = "Can't load the optimizer's state"
        if absent := [key for key in ("names", "state", "param_groups") if key not in state_dict]:
            raise NamedStateError(title, [f"it has no {key!r}" for key in absent])
        if problems := list(self._problems(state_dict)):
            raise NamedStateError(title, problems)
        parameter_of = {i: self.names.tensors[name] for i, name in state_dict["names"].items()}
        state = {parameter_of[index]: entry for index, entry in state_dict["state"].items()}
        self._install(state, self._saved_settings(state_dict["param_groups"], parameter_of))
        if map_location is not None:
            self._move_state(map_location)
        self._state_is_away = map_location is not None

    def _problems(self, saved: dict[str, Any]) -> Iterator[str]:
        if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            yield f"its format is version {saved['format_version']}, not {FORMAT_VERSION}"
        if saved.get("optimizer", self.kind) != self.kind:
            yield f"it is the state of {saved['optimizer']}, not of {self.kind}"
        found: set[Tensor] = set()
        for index, name in saved["names"].items():
            parameter = self.names.tensors.get(name)
            if parameter is None:
                yield f"unexpected: {name}"
            elif parameter in found:
                yield f"unexpected: {name}, a second entry for {self.names.of_tensor[parameter]}"
            else:
                found.add(parameter)
                yield from self._entry_problems(saved, saved["state"].get(index, {}), name)
        for parameter in self._parameters():
            if parameter not in found:
                yield f"missing: {self.names.of_tensor[parameter]}"
        for index in saved["state"].keys() - saved["names"].keys():
            yield f"unexpected: state {index!r}, which has no name"

    def _entry_problems(
        self, saved: dict[str, Any], entry: dict[str, Any], name: str
    ) -> Iterator[str]:
        parameter = self.names.tensors[name]
        shape = _shape(parameter)
        saved_shape = saved.get("shapes", {}).get(name, shape)
        if saved_shape != shape:
            yield f"misshapen: {name} was saved as {saved_shape}, and is {shape}"
            return
        recorded = saved.get("state_shapes", {}).get(name, {})
        for key in dict.fromkeys([*recorded, *(self.needed_keys if entry else ())]):
            if key not in entry:
                yield f"missing: {key} of {name}"
        for key, value in entry.items():
            if recorded and key not in recorded:
                yield f"unexpected: {key} of {name}"
            elif isinstance(value, Tensor) and key != "step":
                expected = recorded.get(key, shape if value.ndim else [])
                if _shape(value) != expected:
                    yield f"misshapen: {key} of {name} is {_shape(value)}, not {expected}"

    def _saved_settings(
        self, saved_groups: list[dict[str, Any]], parameter_of: dict[int, Tensor]
    ) -> list[dict[str, Any]]:
        """For each group, the settings on which the saved groups of its parameters agree."""
        settings = []
        for group in self.param_groups:
            members = set(group["params"])
            sources = [
                saved
                for saved in saved_groups
                if any(parameter_of.get(index) in members for index in saved["params"])
            ]
            agreed = {}
            for key, value in (sources[0] if sources else {}).items():
                if key in ("params", "param_names"):
                    continue
                if all(source is sources[0] or source.get(key) == value for source in sources):
                    agreed[key] = copy.deepcopy(value)
                else:
                    logger.warning("A group keeps its own %s: it was saved with several.", key)
            settings.append(agreed)
        return settings

    def _move_state(self, device: Device) -> None:
        for parameter, state in self.state.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and key != "step":
                    state[key] = value.to(parameter.device if device is None else device)

    def _fetch_state(self) -> None:
        if self._state_is_away:
            self._move_state(None)
            self._state_is_away = False


def _is_transient(attribute: str) -> bool:
    return attribute in ("step", "_opt_called") or attribute.startswith("_optimizer_")


class NamedOptimizer(NamedState):
    """Named state for any torch optimizer. `optimizer_builder` gets plain parameter groups."""

    def __init__(
        self,
        named_params_or_groups: NamedParameters,
        optimizer_builder: Callable[[Any], torch.optim.Optimizer],
    ) -> None:
        self.names = Names()
        self.optimizer = optimizer_builder(self.names.take_all(named_params_or_groups))
        self.kind = type(self.optimizer).__name__
        self._share()

    def _share(self) -> None:
        """Use the wrapped optimizer's own groups and state, so that schedulers reach them."""
        shared = ("defaults", "state", "param_groups")
        self.__setstate__({key: getattr(self.optimizer, key) for key in shared})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        names = copy.copy(self.names)
        self.optimizer.add_param_group(*names.take([param_group]))
        self.names = names

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._fetch_state()
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def _plain_state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def _install(self, state: dict[Tensor, Any], settings: list[dict[str, Any]]) -> None:
        groups = self.optimizer.state_dict()["param_groups"]
        by_position = {i: state[p] for i, p in enumerate(self._parameters()) if p in state}
        self.optimizer.load_state_dict(
            {
                # torch would otherwise go on updating the caller's tensors.
                "state": copy.deepcopy(by_position),
                "param_groups": [own | saved for own, saved in zip(groups, settings, strict=True)],
            }
        )
        self._share()
