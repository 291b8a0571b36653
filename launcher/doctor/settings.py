"""The overrides that `doctor --train` takes. Its checks set all other keys themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from launcher.errors import ConfigError, UserError, nearest_choice
from launcher.launch.cluster import find_placement
from launcher.options.values import Values, get_key, is_under
from launcher.schema import Config

# These go into every run as they are.
PASSED_ON = (
    "env",
    "plugins",
    "train.seed",
    "parallel.disable_gloo_group",
    "megatron.deterministic_mode",
)
TAKEN = (
    *("train.device", "train.precision", "parallel.nproc", "parallel.timeout_minutes", "optimizer"),
    *PASSED_ON,
)
PRECISIONS = ("fp32", "bf16", "fp16", "fp8")
DEFAULT_OPTIMIZER = {"name": "fused_ema_adamw", "lr": 0.001, "clip_grad": 1.0}
DEFAULT_TIMEOUT_MINUTES = 3.0


def refuse_other_keys(given_keys: Sequence[str]) -> None:
    def problem(key: str) -> str:
        meant = nearest_choice(key, TAKEN, cutoff=0.85)
        hint = f"Did you mean {meant}?" if meant else f"It takes {', '.join(TAKEN)}."
        return f"{key}: doctor chooses its own models, data and layouts. {hint}"

    if others := [key for key in given_keys if not is_under(key, TAKEN)]:
        raise ConfigError(map(problem, others))


@dataclass(frozen=True)
class Settings:
    """What the user asked for, before the machine has been looked at."""

    device: str
    precision: str
    # None: every device.
    nproc: int | None
    timeout_minutes: float
    optimizer: Values
    passed_on: Values
    # For the report: the given keys and their values, without those of variables.
    given: Values

    @classmethod
    def of(cls, config: Config, given_keys: Sequence[str]) -> Self:
        if (placement := find_placement()) is not None:
            raise UserError(
                f"this command starts its own ranks on one node, but {placement.started_by} "
                "started it as one task of a job. Run it once, as a plain command"
            )
        values, parallel = config.model_dump(mode="json"), config.parallel

        def if_given(key: str, default: Any) -> Any:
            is_given = any(is_under(given, [key]) for given in given_keys)
            return get_key(values, key) if is_given else default

        given = {key: if_given(key, None) for key in TAKEN} | {"env": sorted(config.env) or None}
        return cls(
            device=config.train.device,
            precision=config.train.precision,
            nproc=parallel.nproc if "parallel.nproc" in given_keys else None,
            timeout_minutes=if_given("parallel.timeout_minutes", DEFAULT_TIMEOUT_MINUTES),
            optimizer=if_given("optimizer", DEFAULT_OPTIMIZER),
            passed_on={
                key: value for key in PASSED_ON if (value := get_key(values, key)) is not None
            },
            given={key: value for key, value in given.items() if value is not None},
        )

    @property
    def precisions(self) -> tuple[str, ...]:
        """Those to check, the most exact first."""
        return PRECISIONS if self.precision == "auto" else (self.precision,)
