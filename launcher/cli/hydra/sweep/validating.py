"""Expands a sweep and validates its jobs, before the first one starts."""

import logging
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.cli.compose import validate
from launcher.cli.hydra.loader import fill_defaults
from launcher.cli.hydra.overrides import override_key, parse_override, quote_override
from launcher.cli.hydra.request import Request, resolve
from launcher.cli.hydra.sweep.composing import JobComposer
from launcher.errors import ConfigError, UserError
from launcher.hiding import shown_override
from launcher.launch.cluster import find_placement
from launcher.launch.keys import with_absolute_paths
from launcher.options.sweep import SweepOptions
from launcher.options.values import is_under
from launcher.report.comparing.measures import LOSS_KEYS
from launcher.schema import Config
from launcher.sweep.halving import brackets
from launcher.sweep.slots import JobSlot, divide_machine
from launcher.sweep.slurm import check_sbatch_values, job_needs, passing_on_cores

HYDRA_DEFAULT_SWEEP_DIR = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"
MOST_JOBS = 10_000
Grid = list[tuple[list[str], Config]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """A validated sweep, with the launcher's settings fitted to its jobs."""

    master: DictConfig
    swept_keys: tuple[str, ...]
    is_grid: bool
    # For another sweeper than the grid, one job from its search space.
    grid: Grid
    options: SweepOptions
    # Empty unless jobs run side by side on this machine.
    slots: list[JobSlot]


def validated_sweep(request: Request) -> Sweep:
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
    if not is_grid and (key := next((k for k in swept_keys if is_under(k, LOSS_KEYS)), None)):
        raise UserError(
            f"{key}: it changes what the loss measures, so a search for the lowest loss cannot "
            "choose it. Try its values in a grid, without hydra/sweeper"
        )
    grid = _validated_grid(request, master, overrides, swept_keys, is_grid)
    sizes = {config.train.most_evaluated_rows for _, config in grid}
    if len(sizes) > 1 and not any(key.startswith("train.eval_") for key in swept_keys):
        log.warning(
            "train.eval_batches follows the batch size, so the jobs may be scored on different "
            "rows. Give train.eval_rows in its place."
        )
    configs, options = [config for _, config in grid], _options(master, grid, is_grid)
    _fit_launcher(master, configs)
    slots = _fit_side_by_side(request, master, configs, options.parallel, is_grid)
    return Sweep(master, swept_keys, is_grid, grid, options, slots)


def _options(master: DictConfig, grid: Grid, is_grid: bool) -> SweepOptions:
    """Each job's validation has checked them."""
    options = SweepOptions(**master.sweep)
    if options.halving is not None:
        if not is_grid:
            raise UserError(
                "sweep.halving: it needs a grid, and this sweeper proposes its own jobs"
            )
        if any(config.train.stop_after_share for _, config in grid):
            raise UserError("train.stop_after_share: sweep.halving sets it for each rung")
        brackets({number: config for number, (_, config) in enumerate(grid)})
    return options


def job_config(composed: DictConfig, overrides: list[str]) -> Config:
    problems: list[str] = []
    values = resolve(composed, [override_key(line) for line in overrides], problems)
    config = validate(values, problems)
    for warning in config.warnings:
        _warn_once(warning)
    return with_absolute_paths(config).model_copy(update={"sweep": SweepOptions()})


@cache
def _warn_once(warning: str) -> None:
    log.warning("%s", warning)


def job_label(overrides: list[str], swept_keys: tuple[str, ...]) -> str:
    swept = [line for line in overrides if override_key(line) in swept_keys]
    return " ".join(map(shown_override, swept or overrides))


def sweep_root(master: DictConfig) -> str | None:
    is_custom = str(master.hydra.sweep._get_node("dir")) != HYDRA_DEFAULT_SWEEP_DIR
    try:
        root = master.get("run_dir") or (master.hydra.sweep.dir if is_custom else None)
    except OmegaConfBaseException as error:
        raise UserError(f"run_dir: {str(error).splitlines()[0]}") from error
    return None if root is None else os.path.expanduser(root)


def goes_to_slurm(master: DictConfig) -> bool:
    return bool(master.hydra.launcher._target_.endswith(".SlurmLauncher"))


def runs_here(master: DictConfig) -> bool:
    return bool(master.hydra.launcher._target_.endswith((".BasicLauncher", ".JoblibLauncher")))


def launcher_settings(master: DictConfig) -> dict[str, Any]:
    try:
        settings: Any = OmegaConf.to_container(master.hydra.launcher, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"hydra.launcher: {str(error).splitlines()[0]}") from error
    return dict(settings)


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
        if parsed.key_or_group.startswith("sweep.") and parsed.is_sweep_override():
            problems.append(
                f"{parsed.key_or_group}: it cannot be swept. Give one value for the whole sweep."
            )
    return problems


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
        if (count := math.prod(map(_choices_in, parsed))) > MOST_JOBS:
            raise UserError(
                f"-m: the grid has {count:,} jobs, and the limit is {MOST_JOBS:,}. "
                "Give fewer values, or search with hydra/sweeper=optuna"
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


def _choices_in(override: Override) -> int:
    """Counted without listing a range."""
    if isinstance(value := override.value(), RangeSweep):
        span = (value.stop or 0) - (value.start or 0)
        if not (value.step and math.isfinite(count := span / value.step)):
            raise UserError(f"{override.key_or_group}: this range never ends")
        return max(math.ceil(count), 0)
    return sum(1 for _ in override.sweep_string_iterator()) if override.is_sweep_override() else 1


def _validated_grid(
    request: Request, master: DictConfig, overrides: list[str], keys: tuple[str, ...], is_grid: bool
) -> Grid:
    jobs = _expand(request, overrides, is_grid)
    grid, jobs_by_problem, roots = [], defaultdict(list), set()
    composer = JobComposer(request.loader, master)
    for number, job in enumerate(jobs):
        try:
            config = job_config(composer.compose(job, number), job)
        except ConfigError as error:
            for problem in error.problems:
                # One point of a search space may be wrong by chance. A wrong key never is.
                if is_grid or "unknown key" in problem or not problem.startswith(keys):
                    jobs_by_problem[problem].append(job_label(job, keys))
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


def _fit_launcher(master: DictConfig, configs: list[Config]) -> None:
    """A launcher asks for the same resources for all jobs, and may refer to these keys."""
    nodes = {config.parallel.nnodes for config in configs}
    if len(nodes) > 1 or (nodes - {1} and not goes_to_slurm(master)):
        raise UserError(
            "parallel.nnodes: the jobs of a sweep take one node each, or, under "
            "hydra/launcher=slurm, the same number of nodes"
        )
    if configs:
        sizes = {"nnodes": nodes.pop(), "nproc": max(c.parallel.nproc for c in configs)}
        OmegaConf.update(master, "parallel", sizes, force_add=True)
    if configs and goes_to_slurm(master):
        needs = job_needs(configs, launcher_settings(master))
        OmegaConf.update(master, "job_needs", needs, force_add=True)
    if goes_to_slurm(master):
        settings = launcher_settings(master)
        check_sbatch_values(settings, sweep_root(master) or ".")
        if command := passing_on_cores(settings):
            if master.hydra.launcher.setup is None:
                master.hydra.launcher.setup = []
            master.hydra.launcher.setup.insert(0, command)


def _fit_side_by_side(
    request: Request, master: DictConfig, configs: list[Config], parallel: int | None, is_grid: bool
) -> list[JobSlot]:
    """joblib's workers run the jobs, also under sweep.parallel."""
    hydra = master.hydra
    if parallel is not None:
        if not hydra.launcher._target_.endswith(".BasicLauncher"):
            raise UserError(
                "sweep.parallel: this hydra/launcher has its own setting for how many jobs run "
                "at a time. Leave out sweep.parallel or hydra/launcher"
            )
        if "hydra.sweeper.n_jobs" in request.given_keys and hydra.sweeper.n_jobs < parallel:
            raise UserError(
                "sweep.parallel: hydra.sweeper.n_jobs proposes fewer jobs at a time. Raise that, "
                "or leave it out"
            )
        if "n_jobs" in hydra.sweeper:
            hydra.sweeper.n_jobs = max(hydra.sweeper.n_jobs, parallel)
        hydra.launcher = ConfigStore.instance().load("hydra/launcher/joblib.yaml").node
        hydra.launcher.n_jobs, hydra.launcher.batch_size = parallel, 1
    if not hydra.launcher._target_.endswith(".JoblibLauncher"):
        return []
    from joblib import effective_n_jobs

    if hydra.launcher.n_jobs == 0:
        raise UserError("hydra.launcher.n_jobs: it cannot be 0")
    if is_grid:
        most = min(len(configs), hydra.sweeper.max_batch_size or len(configs))
    else:
        most = hydra.sweeper.get("n_jobs") or MOST_JOBS
    hydra.launcher.n_jobs = count = min(effective_n_jobs(hydra.launcher.n_jobs), most)
    if count == 1:
        return []
    given = {*hydra.job.env_set, *(name for config in configs for name in config.env)}
    return divide_machine(count, configs, given, may_share=parallel is None)
