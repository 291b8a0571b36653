"""Hands the jobs to Hydra's sweeper and launcher. A job is known by its config, not its number."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from launcher.cli.hydra.overrides import quote_override
from launcher.cli.hydra.request import Request
from launcher.cli.hydra.sweep.validating import (
    Grid,
    Sweep,
    goes_to_slurm,
    job_config,
    job_label,
    runs_here,
)
from launcher.errors import UserError
from launcher.launch.messages import log_to_terminal
from launcher.launch.processes import become_pool_worker
from launcher.launch.warm import end_servers
from launcher.options.values import Values, with_keys
from launcher.report.ranking import WORST
from launcher.schema import Config
from launcher.sweep.folder import SweepFolder
from launcher.sweep.halving import WHOLE_RUN, Halving
from launcher.sweep.job import run_job
from launcher.sweep.mirrors import restore_jobs
from launcher.sweep.output import labelled_output
from launcher.sweep.slots import JobSlot, free_slot
from launcher.sweep.table import ranked_rows

# These list the jobs by their place in the grid, which need not be the number of their folder.
LAUNCHER_LOGGERS = (
    "hydra._internal.core_plugins.basic_launcher",
    "hydra_plugins.hydra_joblib_launcher",
    "hydra_plugins.hydra_submitit_launcher",
)

log = logging.getLogger(__name__)


def _this_process() -> tuple[str, int]:
    return os.uname().nodename, os.getpid()


class SweepStopped(BaseException):
    """Not an Exception, because sweepers catch those and go on."""


@dataclass
class Task:
    """The function that Hydra calls for each job. Launchers pickle it to other processes."""

    sweep: SweepFolder
    # For a grid, validated before the first job: by each job's overrides, its number, its
    # config's values and its implied keys.
    planned: dict[tuple[str, ...], tuple[int, Values, Values]] = field(default_factory=dict)
    sweep_process: tuple[str, int] = field(default_factory=_this_process)
    # Under sweep.halving, the share of their steps after which the jobs pause.
    share: float = WHOLE_RUN
    starts_warm: bool = False
    # For jobs that run side by side: the machine's shares, and the folder of their locks.
    slots: tuple[list[JobSlot], Path] | None = None

    def __call__(self, composed: DictConfig) -> float:
        log_to_terminal()
        here = _this_process() == self.sweep_process
        if self.sweep.asked_to_stop() is not None:
            if here:
                raise SweepStopped
            return WORST
        hydra = HydraConfig.get()
        overrides: Any = OmegaConf.to_container(hydra.overrides.task, resolve=False)
        if (planned := self.planned.get(tuple(overrides))) is not None:
            number, values, implied = planned
            if self.share < WHOLE_RUN:
                values = with_keys(values, {"train.stop_after_share": self.share})
            config = Config.restore(values, implied)
        else:
            try:
                config = job_config(composed, overrides)
            except UserError as error:
                [number] = self.sweep.claim([(overrides, None)], hydra.job.num)
                log.error("job %d was refused: %s", number, error)
                self.sweep.record_failure(number, str(error), 2)
                return WORST
            [number] = self.sweep.claim([(overrides, config)], hydra.job.num)
        with ExitStack() as stack:
            if self.slots is not None:
                slot = stack.enter_context(free_slot(*self.slots))
                stack.enter_context(env_override(slot.variables(config)))
                stack.enter_context(labelled_output(f"[job {number}] "))
            log.info("== Job %d: %s", number, job_label(overrides, self.sweep.swept_keys))
            return run_job(self.sweep, number, config, here, self.starts_warm)


def launch_jobs(request: Request, sweep: Sweep, task: Task) -> None:
    task.starts_warm = runs_here(sweep.master) and sys.platform == "linux"
    with ExitStack() as stack:
        stack.callback(end_servers)
        if sweep.slots:
            locks = stack.enter_context(tempfile.TemporaryDirectory(prefix="launcher-slots-"))
            task.slots = sweep.slots, Path(locks)
        _launch(request, sweep, task)


def _launch(request: Request, sweep: Sweep, task: Task) -> None:
    master = sweep.master
    callbacks = Callbacks(master)
    context = HydraContext(config_loader=request.loader, callbacks=callbacks)
    parts: dict[str, Any] = {"hydra_context": context, "task_function": task, "config": master}
    # Each job's folder is found by its config, so Hydra must not make one by its number.
    place = f"hydra.sweep.dir={quote_override(f'run_dir={task.sweep.path}', False)[8:]}"
    master.hydra.overrides.hydra.extend([place, "hydra.sweep.subdir=''"])
    for name in LAUNCHER_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    log.info("Sweeping in %s", task.sweep.path)
    if ".hydra_submitit_launcher." in master.hydra.launcher._target_:
        folder = master.hydra.launcher.submitit_folder
        log.info("The jobs' output goes to %s", folder)
        _close_to_others(Path(folder.partition("%")[0]))
    callbacks.on_multirun_start(config=master, config_name=request.config_name)
    if not sweep.is_grid:
        typed: Any = OmegaConf.to_container(master.hydra.overrides.task, resolve=False)
        sweeper = Plugins.instance().instantiate_sweeper(**parts)
        _protect_workers(getattr(getattr(sweeper, "sweeper", sweeper), "launcher", None))
        sweeper.sweep(arguments=typed)
    else:
        launcher = Plugins.instance().instantiate_launcher(**parts)
        _protect_workers(launcher)
        for jobs in _batches(task, sweep):
            size = master.hydra.sweeper.max_batch_size or len(jobs) or 1
            for first in range(0, len(jobs), size):
                for result in launcher.launch(jobs[first : first + size], initial_job_idx=first):
                    _ = result.return_value
    callbacks.on_multirun_end(config=master, config_name=request.config_name)


def _close_to_others(folder: Path) -> None:
    """submitit stores each job there with its overrides, and so with any secret among them."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.name == ".submitit":
        folder.chmod(0o700)


def _protect_workers(launcher: Any) -> None:
    """If Ctrl-C killed one of joblib's idle workers, it would kill the busy ones, unsaved."""
    if (settings := getattr(launcher, "joblib", None)) is not None:
        settings.update(initializer=become_pool_worker, initargs=(os.getpid(), list(os.environ)))


def _batches(task: Task, sweep: Sweep) -> Iterator[list[list[str]]]:
    """The overrides of the jobs to launch. Each batch has ended before the next is asked for."""
    jobs = _plan(task, sweep.grid, goes_to_slurm(sweep.master) and not sweep.options.halving)
    if sweep.options.halving is None:
        yield [overrides for overrides, _ in jobs.values()]
        return
    configs = {number: config for number, (_, config) in jobs.items()}
    restore_jobs(task.sweep, configs)
    for due in Halving(task.sweep, configs, sweep.options.halving).rounds():
        if task.sweep.asked_to_stop() is not None:
            return
        task.share = due.share
        count = f"{len(due.jobs)} of {len(jobs)} jobs"
        log.info("== Halving: %s go on to %.0f%% of their steps.", count, 100 * due.share)
        yield [jobs[number][0] for number in due.jobs]


def _plan(task: Task, grid: Grid, skip_finished: bool) -> dict[int, tuple[list[str], Config]]:
    """Give each job its folder, and leave out repeats of one config."""
    numbers = task.sweep.claim(grid)
    rows = ranked_rows(task.sweep) if skip_finished else []
    finished = {row["job"] for row in rows if row["status"] == "finished"}
    jobs: dict[int, tuple[list[str], Config]] = {}
    for number, (overrides, config) in zip(numbers, grid, strict=True):
        values = config.model_dump(mode="json") | {"run_dir": None}
        task.planned[tuple(overrides)] = (number, values, config.implied)
        label = job_label(overrides, task.sweep.swept_keys)
        if number in jobs:
            log.warning("%s is the same config as job %d, so it runs once.", label, number)
        elif number in finished:
            log.info("Job %d (%s) is already finished.", number, label)
        else:
            jobs[number] = overrides, config
    return jobs
