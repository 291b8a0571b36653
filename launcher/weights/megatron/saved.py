"""What both of Megatron's formats give: the run's arguments, and each tensor's shards."""

from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from launcher.errors import UserError
from launcher.weights.megatron.pickles import Inert, entries, printable

_SCALARS = (type(None), bool, int, float, str)
MOST_CHARACTERS = 100_000


class SavedShard(Protocol):
    """A tensor, or one tensor rank's part of it, that is still on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> Tensor: ...


# By global name, in the order of the tensor ranks.
Shards = dict[str, list[SavedShard]]


class MegatronCheckpoint(Protocol):
    """One iteration's folder."""

    folder: Path
    iteration: int
    arguments: dict[str, Any]

    def shards(self, weights: str, num_experts: int) -> Shards:
        """`weights` is "raw" or "ema"."""
        ...


class Opaque:
    """An argument that is neither a number, a text nor a flat list of those."""


def arguments_in(content: dict[Any, Any]) -> dict[str, Any]:
    if content.get("args") is None:
        return {}
    return {
        name: _plain(value)
        for name, value in entries(content["args"]).items()
        if isinstance(name, str)
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Inert) and value.name in ("__builtin__.set", "builtins.set"):
        value = value.arguments[0] if value.arguments else []
    if isinstance(value, list | tuple | set):
        is_flat = all(map(_is_scalar, value)) and sum(len(str(v)) for v in value) < MOST_CHARACTERS
        return list(value) if is_flat else Opaque()
    return value if _is_scalar(value) else Opaque()


def _is_scalar(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < 1 << 62
    return isinstance(value, _SCALARS) and len(str(value)) < MOST_CHARACTERS


def iteration_in(content: dict[Any, Any]) -> int:
    """A `release` has none."""
    iteration = content.get("iteration")
    return iteration if type(iteration) is int and 0 <= iteration < 10**12 else 0


def not_floats(path: Path, name: str) -> UserError:
    return UserError(f"{path}: {printable(name)} is no tensor of fp32, bf16 or fp16 values.")


def no_ema(folder: Path) -> UserError:
    return UserError(
        f"--weights: {folder} has no ema_model, which MindSpeed's fused_ema_adamw saves."
    )
