"""`plan --sbatch`: the batch script of a sweep, which is not submitted."""

import os
import time
from importlib.util import find_spec

from hydra.types import RunMode
from omegaconf import OmegaConf

from launcher.cli.hydra.overrides import override_key
from launcher.cli.hydra.request import Request
from launcher.cli.hydra.sweep.validating import (
    goes_to_slurm,
    launcher_settings,
    sweep_root,
    validated_sweep,
)
from launcher.errors import UserError
from launcher.sweep.slurm import batch_script


def sbatch_script(arguments: list[str]) -> str:
    """The batch script that these arguments would submit, by default under hydra/launcher=slurm."""
    if find_spec("submitit") is None:
        raise UserError("--sbatch: it needs pip install hydra-submitit-launcher")
    request = Request(arguments)
    request.flags.multirun = False
    request.refuse_other_flags()
    # Until Slurm's launcher is picked, its keys do not exist.
    request.flags.overrides = [
        line
        for line in request.flags.overrides
        if not override_key(line).startswith("hydra.launcher.")
    ]
    composed = request.compose(RunMode.MULTIRUN)[0]
    chosen = composed.hydra.launcher._target_
    if chosen.endswith(".BasicLauncher") and "hydra/launcher" not in request.given_keys:
        wants_gpus = OmegaConf.select(composed, "train.device") not in ("cpu", "npu")
        arguments = [*arguments, f"hydra/launcher={'slurm' if wants_gpus else 'slurm_cpu'}"]
    validated = validated_sweep(Request(arguments))
    master = validated.master
    if not goes_to_slurm(master):
        raise UserError("hydra/launcher: --sbatch shows a Slurm job. Pick slurm or slurm_cpu")
    root = os.path.abspath(sweep_root(master) or time.strftime("runs/%Y-%m-%d_%H-%M-%S"))
    master.hydra.sweep.dir = root.replace("${", "\\${")
    jobs = len(validated.grid)
    if validated.is_grid:
        jobs = min(jobs, master.hydra.sweeper.max_batch_size or jobs)
    return batch_script(launcher_settings(master), jobs)
