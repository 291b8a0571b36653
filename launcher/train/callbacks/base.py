"""What a callback is, and what it may see and ask of the run. It needs no torch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from launcher.errors import did_you_mean, shorten
from launcher.files.metrics import is_metric_name
from launcher.schema import Config

if TYPE_CHECKING:
    from torch import Tensor

TensorKind = Literal["weight", "ema", "gradient"]
LOGGING_HOOKS = ("on_gradients", "on_step", "on_evaluation")


@dataclass
class Training:
    """The run, as a callback sees it."""

    config: Config
    folder: Path
    total_steps: int
    # The step that is being trained, or that was finished last.
    step: int
    # The last step that an earlier start recorded, which may be past its checkpoint.
    furthest_step: int = 0
    # In `on_end`: whether it has finished, and was not stopped.
    is_finished: bool = False
    # Every tensor's name in the whole model, and the names of those that are trained.
    names: Collection[str] = ()
    trained_names: Collection[str] = ()

    _read: Callable[[TensorKind, str], "Tensor"] | None = None
    _hook: str = ""
    _line: Mapping[str, Any] = field(default_factory=dict)
    _logged: dict[str, float] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)

    @property
    def metrics(self) -> Mapping[str, Any]:
        """The step's line of metrics.jsonl, so far."""
        return MappingProxyType({**self._logged, **self._line})

    def log(self, name: str, value: "float | Tensor") -> None:
        """Adds a figure to the step's line, and so to the trackers and the report."""
        if self._hook not in LOGGING_HOOKS:
            raise ValueError(f"log works in {', '.join(LOGGING_HOOKS)}, and not in {self._hook}")
        if not isinstance(name, str) or not is_metric_name(name.partition("/")[0]):
            raise ValueError(
                f"{shorten(name)} cannot name a metric. Use letters, digits and _, do not start "
                "with val_ or test_ or end in _ema, and avoid the keys of metrics.jsonl"
            )
        if not isinstance(value, Real) and not hasattr(value, "item"):
            raise TypeError(f"the metric {name} must be a number, not {shorten(value)}")
        self._logged[name] = float(value if isinstance(value, Real) else value.item())

    def save(self) -> None:
        """Asks for a checkpoint at the end of this step, or of the next if this one is over."""
        self._asked.add("save")

    def stop(self) -> None:
        """Asks to save and stop, as `save` does. The run can be resumed."""
        self._asked.add("stop")

    def weight(self, name: str, ema: bool = False) -> "Tensor":
        """A copy of the whole tensor, in fp32 on the CPU, however the ranks split it."""
        if ema and not self.config.optimizer.has_ema:
            raise ValueError(f"the optimizer {self.config.optimizer.name} keeps no EMA here")
        return self._whole("ema" if ema and name in self.trained_names else "weight", name)

    def gradient(self, name: str) -> "Tensor":
        """The same for the gradient of the step's mean loss, before clipping."""
        if self._hook != "on_gradients":
            raise ValueError("a gradient can be read only in on_gradients: the update uses it up")
        if name in self.names and name not in self.trained_names:
            raise ValueError(f"{name} is not trained, so it has no gradient")
        return self._whole("gradient", name)

    def _whole(self, kind: TensorKind, name: str) -> "Tensor":
        if name not in self.names:
            raise ValueError(f"the model has no {name}.{did_you_mean(name, self.names)}")
        if self._read is None:
            raise ValueError("a tensor can be read only inside a hook")
        return self._read(kind, name)


class Callback:
    """Code of your own that is called as a run goes, on its first rank only.

    Define the hooks that you need, and name the class in `train.callbacks`.
    """

    def on_start(self, training: Training) -> None:
        """Before the first step of each start, also of a resume."""

    def on_gradients(self, training: Training) -> None:
        """After backward, and before the update."""

    def on_step(self, training: Training) -> None:
        """After the update."""

    def on_evaluation(self, training: Training) -> None:
        """After an evaluation, whose figures are in `training.metrics`."""

    def on_record(self, training: Training) -> None:
        """When `training.metrics` is complete, and has been written to metrics.jsonl."""

    def on_save(self, training: Training, checkpoint: Path) -> None:
        """When a checkpoint is whole on disk."""

    def on_end(self, training: Training) -> None:
        """After the last checkpoint of a run that has finished or was stopped."""

    def close(self) -> None:
        """Last of all, also after a failure."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in a checkpoint, in JSON's types."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes that back on a resume, before `on_start`."""
