"""`-m`: runs Hydra's sweeper and launcher, with a job known by its config and not its number."""

import inspect
import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.checkpoint.run_folder import make_folder, read_summary
from launcher.cli.compose import validate
from launcher.cli.hydra.loader import fill_defaults
from launcher.cli.hydra.overrides import override_key, parse_override, quote_override
from launcher.cli.hydra.request import Request, resolve
from launcher.errors import ConfigError, TrainingError, UserError
from launcher.launch.cluster import find_placement
from launcher.launch.keys import with_absolute_paths
from launcher.launch.messages import log_to_terminal
from launcher.launch.preflight import input_sections, prepare_for_submission
from launcher.launch.processes import StopSignals, become_pool_worker
from launcher.options.values import Values, is_under, with_keys
from launcher.schema import Config
from launcher.sweep.folder import SweepFolder
from launcher.sweep.job import WORST, run_job
from launcher.sweep.slurm import batch_script, job_needs
from launcher.sweep.table import CSV_NAME, print_table, ranked_rows, write_csv

HYDRA_DEFAULT_SWEEP_DIR = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"
# These list the jobs by their place in the grid, which need not be the number of their folder.
LAUNCHER_LOGGERS = (
    "hydra._internal.core_plugins.basic_launcher",
    "hydra_plugins.hydra_joblib_launcher",
    "hydra_plugins.hydra_submitit_launcher",
)
Grid = list[tuple[list[str], Config]]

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
            config = Config.restore(values, implied)
        else:
            try:
                config = _job_config(composed, overrides)
            except UserError as error:
                [number] = self.sweep.claim([(overrides, None)], hydra.job.num)
                log.error("job %d was refused: %s", number, error)
                self.sweep.record_failure(number, str(error), 2)
                return WORST
            [number] = self.sweep.claim([(overrides, config)], hydra.job.num)
        log.info("== Job %d: %s", number, _label(overrides, self.sweep.swept_keys))
        return run_job(self.sweep, number, config, here)


def _label(overrides: list[str], swept_keys: tuple[str, ...]) -> str:
    return " ".join([o for o in overrides if override_key(o) in swept_keys] or overrides)


def _job_config(composed: DictConfig, overrides: list[str]) -> Config:
    problems: list[str] = []
    values = resolve(composed, [override_key(line) for line in overrides], problems)
    config = validate(values, problems)
    for warning in config.warnings:
        _warn_once(warning)
    return with_absolute_paths(config)


@cache
def _warn_once(warning: str) -> None:
    log.warning("%s", warning)


@dataclass(frozen=True)
class Sweep:
    """A validated sweep, with the launcher's settings fitted to its jobs."""

    master: DictConfig
    swept_keys: tuple[str, ...]
    is_grid: bool
    # For another sweeper than the grid, one job from its search space.
    grid: Grid


def _validated_sweep(request: Request) -> Sweep:
    master, problems = request.compose(RunMode.MULTIRUN)
    fill_defaults(master)
    HydraConfig.instance().set_config(master)
    OmegaConf.set_readonly(master.hydra, False)
    overrides = _all_overrides(master)
    problems += _unsupported(master, overrides)
    if problems:
        raise ConfigError(problems)
    parsed = filter(None, map(parse_override, overrides))
    swept_keys = tuple(o.key_or_group for o in parsed if o.is_sweep_override())
    is_grid = master.hydra.sweeper._target_.endswith(".BasicSweeper")
    grid = _validated_grid(request, master, overrides, swept_keys, is_grid)
    _fit_launcher(master, [config for _, config in grid], is_grid)
    return Sweep(master, swept_keys, is_grid, grid)


def sweep(request: Request) -> int:
    validated = _validated_sweep(request)
    master = validated.master
    if _goes_to_slurm(master):
        _prepare_before_queueing(validated)
    folder = SweepFolder(make_folder(_root(master)), validated.swept_keys)
    master.hydra.sweep.dir = str(folder.path).replace("${", "\\${")
    with folder.opened(), _SweepSignals(folder, _goes_to_slurm(master)) as signals:
        task, crash = Task(folder), None
        try:
            _launch(request, master, task, validated.grid if validated.is_grid else None)
        except SweepStopped:
            pass
        except Exception as error:
            crash = error
        _finish(folder)
    if signals.received:
        return 128 + signals.received[0]
    if crash is not None:
        raise _launcher_error(crash) from crash
    return folder.exit_status()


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
    validated = _validated_sweep(Request(arguments))
    master = validated.master
    if not _goes_to_slurm(master):
        raise UserError("hydra/launcher: --sbatch shows a Slurm job. Pick slurm or slurm_cpu")
    root = os.path.abspath(_root(master) or time.strftime("runs/%Y-%m-%d_%H-%M-%S"))
    master.hydra.sweep.dir = root.replace("${", "\\${")
    jobs = len(validated.grid)
    if validated.is_grid:
        jobs = min(jobs, master.hydra.sweeper.max_batch_size or jobs)
    return batch_script(_launcher_settings(master), jobs)


def _launcher_settings(master: DictConfig) -> dict[str, Any]:
    try:
        settings: Any = OmegaConf.to_container(master.hydra.launcher, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"hydra.launcher: {str(error).splitlines()[0]}") from error
    return dict(settings)


def _prepare_before_queueing(sweep: Sweep) -> None:
    """Fetch and build for the jobs that are not finished. A refusal leaves no folder."""
    _require_srun()
    root = _root(sweep.master)
    folders: list[Path | None] = [None] * len(sweep.grid)
    if root is not None:
        folders = SweepFolder(Path(root), sweep.swept_keys).known_folders(sweep.grid)
    configs = [
        config.model_copy(update={"run_dir": folder and str(folder)})
        for (_, config), folder in zip(sweep.grid, folders, strict=True)
        if folder is None or (read_summary(folder) or {}).get("status") != "finished"
    ]
    try:
        prepare_for_submission(configs)
    except UserError as error:
        if sweep.is_grid or not any(is_under(key, input_sections()) for key in sweep.swept_keys):
            raise
        # One point of a search space may be wrong by chance.
        log.warning("%s", error)


def _require_srun() -> None:
    if shutil.which("srun") is None:
        raise UserError("hydra/launcher: Slurm's srun is not on this machine's PATH")


def _all_overrides(master: DictConfig) -> list[str]:
    """The sweeper's `params`, and then the command line's overrides, which win."""
    params: Any = OmegaConf.select(master, "hydra.sweeper.params") or {}
    typed: Any = OmegaConf.to_container(master.hydra.overrides.task, resolve=False)
    lines = [quote_override(f"{key}={value}", sweep=True) for key, value in params.items()]
    return [line for line in lines if override_key(line) not in map(override_key, typed)] + typed


def _unsupported(master: DictConfig, overrides: list[str]) -> list[str]:
    problems = []
    if (placement := find_placement()) is not None:
        problems.append(f"-m: a sweep starts its own ranks. Run it without {placement.started_by}.")
    if master.hydra.job.chdir:
        problems.append("hydra.job.chdir: the launcher stays in the working directory.")
    if str(master.hydra.sweep._get_node("subdir")) != "${hydra.job.num}":
        problems.append("hydra.sweep.subdir: job N goes to run_dir/N, and sweep.csv says which.")
    for parsed in filter(None, map(parse_override, overrides)):
        if parsed.key_or_group == "run_dir" and parsed.is_sweep_override():
            problems.append("run_dir: a sweep has one folder, and job N goes to run_dir/N.")
    return problems


def _root(master: DictConfig) -> str | None:
    is_custom = str(master.hydra.sweep._get_node("dir")) != HYDRA_DEFAULT_SWEEP_DIR
    try:
        root = master.get("run_dir") or (master.hydra.sweep.dir if is_custom else None)
    except OmegaConfBaseException as error:
        raise UserError(f"run_dir: {str(error).splitlines()[0]}") from error
    return None if root is None else os.path.expanduser(root)


def _expand(request: Request, overrides: list[str], is_grid: bool) -> list[list[str]]:
    """Every job of a grid. For another sweeper, one job from its search space."""
    parsed = OverridesParser.create(config_loader=request.loader).parse_overrides(overrides)
    if is_grid:
        for override in parsed:
            if override.is_sweep_override() and not override.is_discrete_sweep():
                raise UserError(
                    f"{override.key_or_group}: an interval needs hydra/sweeper=optuna. "
                    "A grid takes a,b,c or range(...)"
                )
        jobs = [job for batch in BasicSweeper.split_arguments(parsed, None) for job in batch]
        if not jobs:
            raise UserError("-m: a range or a glob is empty, so the sweep has no jobs")
        return jobs
    sample = []
    for override in parsed:
        key, value = override.get_key_element(), override.value()
        if isinstance(value, IntervalSweep):
            sample.append(f"{key}={value.start}")
        elif override.is_sweep_override():
            sample.append(f"{key}={next(override.sweep_string_iterator())}")
        else:
            sample.append(str(override.input_line))
    return [sample]


def _validated_grid(
    request: Request, master: DictConfig, overrides: list[str], keys: tuple[str, ...], is_grid: bool
) -> Grid:
    jobs = _expand(request, overrides, is_grid)
    grid, jobs_by_problem, roots = [], defaultdict(list), set()
    for number, job in enumerate(jobs):
        try:
            composed = request.loader.load_sweep_config(master, job)
            composed.hydra.job.num = number
            config = _job_config(composed, job)
        except ConfigError as error:
            for problem in error.problems:
                # One point of a search space may be wrong by chance. A wrong key never is.
                if is_grid or "unknown key" in problem or not problem.startswith(keys):
                    jobs_by_problem[problem].append(_label(job, keys))
        else:
            grid.append((job, config))
            roots.add(config.run_dir)
    problems = [
        problem if len(labels) == len(jobs) else f"{problem} ({_some(labels)})"
        for problem, labels in jobs_by_problem.items()
    ]
    if len(roots) > 1:
        problems.append("run_dir: it differs between jobs. Job N goes to run_dir/N by itself.")
    if problems:
        raise ConfigError(problems)
    return grid


def _some(labels: list[str]) -> str:
    return f"job {labels[0]}" + (f", and {len(labels) - 1} more" if len(labels) > 1 else "")


def _goes_to_slurm(master: DictConfig) -> bool:
    return bool(master.hydra.launcher._target_.endswith(".SlurmLauncher"))


def _fit_launcher(master: DictConfig, configs: list[Config], is_grid: bool) -> None:
    """A launcher asks for the same resources for all jobs, and may refer to these keys."""
    nodes = {config.parallel.nnodes for config in configs}
    if len(nodes) > 1 or (nodes - {1} and not _goes_to_slurm(master)):
        raise UserError(
            "parallel.nnodes: the jobs of a sweep take one node each, or, under "
            "hydra/launcher=slurm, the same number of nodes"
        )
    if configs:
        sizes = {"nnodes": nodes.pop(), "nproc": max(c.parallel.nproc for c in configs)}
        OmegaConf.update(master, "parallel", sizes, force_add=True)
    if configs and _goes_to_slurm(master):
        needs = job_needs(configs, _launcher_settings(master))
        OmegaConf.update(master, "job_needs", needs, force_add=True)
    if is_grid and OmegaConf.select(master, "hydra.launcher.n_jobs") == -1:
        # joblib would start a worker for each core, also for a grid of two jobs.
        master.hydra.launcher.n_jobs = min(len(configs), os.cpu_count() or 1)


def _launch(request: Request, master: DictConfig, task: Task, grid: Grid | None) -> None:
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
        log.info("The jobs' output goes to %s", master.hydra.launcher.submitit_folder)
    callbacks.on_multirun_start(config=master, config_name=request.config_name)
    if grid is None:
        typed: Any = OmegaConf.to_container(master.hydra.overrides.task, resolve=False)
        sweeper = Plugins.instance().instantiate_sweeper(**parts)
        _protect_workers(getattr(getattr(sweeper, "sweeper", sweeper), "launcher", None))
        sweeper.sweep(arguments=typed)
    else:
        launcher = Plugins.instance().instantiate_launcher(**parts)
        _protect_workers(launcher)
        jobs = _plan(task, grid, skip_finished=_goes_to_slurm(master))
        size = master.hydra.sweeper.max_batch_size or len(jobs) or 1
        for first in range(0, len(jobs), size):
            for result in launcher.launch(jobs[first : first + size], initial_job_idx=first):
                _ = result.return_value
    callbacks.on_multirun_end(config=master, config_name=request.config_name)


def _protect_workers(launcher: Any) -> None:
    """If Ctrl-C killed one of joblib's idle workers, it would kill the busy ones, unsaved."""
    settings = getattr(launcher, "joblib", None)
    if settings is not None and "backend_kwargs" in _joblib_parameters():
        settings.update(initializer=become_pool_worker, initargs=(os.getpid(),))


def _joblib_parameters() -> Container[str]:
    from joblib import Parallel

    return inspect.signature(Parallel).parameters


def _plan(task: Task, grid: Grid, skip_finished: bool) -> list[list[str]]:
    """Give each job its folder, and leave out repeats of one config."""
    numbers = task.sweep.claim(grid)
    finished = {row["job"] for row in ranked_rows(task.sweep) if row["status"] == "finished"}
    jobs: dict[int, list[str]] = {}
    for number, (overrides, config) in zip(numbers, grid, strict=True):
        values = with_keys(config.model_dump(mode="json"), {"run_dir": None})
        task.planned[tuple(overrides)] = (number, values, config.implied)
        label = _label(overrides, task.sweep.swept_keys)
        if number in jobs:
            log.warning("%s is the same config as job %d, so it runs once.", label, number)
        elif skip_finished and number in finished:
            log.info("Job %d (%s) is already finished.", number, label)
        else:
            jobs[number] = overrides
    return list(jobs.values())


class _SweepSignals(StopSignals):
    def __init__(self, folder: SweepFolder, leave_jobs_running: bool) -> None:
        super().__init__()
        self._folder, self._leave_jobs_running = folder, leave_jobs_running

    def _record(self, number: int, frame: FrameType | None) -> None:
        super()._record(number, frame)
        if self._leave_jobs_running:
            log.warning("The jobs go on under Slurm. scancel saves and stops them.")
            raise SweepStopped
        self._folder.ask_to_stop(self.received[0])
        if self.is_urgent():
            raise SweepStopped


def _finish(folder: SweepFolder) -> None:
    if not (rows := ranked_rows(folder)):
        return
    write_csv(folder, rows)
    print_table(rows)
    written = [folder.path / CSV_NAME]
    if any(row["step"] for row in rows):
        from launcher.report import write_report

        written.append(write_report(folder.path))
    log.info("Wrote %s.", " and ".join(map(str, written)))


def _launcher_error(error: Exception) -> UserError | TrainingError:
    if isinstance(error, UserError | TrainingError):
        return error
    kind = UserError if isinstance(error, HydraException) else TrainingError
    return kind(f"the sweep's launcher or sweeper failed: {type(error).__name__}: {error}")
