"""From a validated config to running ranks: processes, signals, nodes and sweeps."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.schema import Config


def run(config: "Config") -> dict[str, Any]:
    """Train in fresh processes, and return the run's summary with its `run_dir`.

    Raises UserError for a wrong config or wrong data, and TrainingError for any other failure.
    """
    from launcher.launch.start import run_from_python

    return run_from_python(config)
