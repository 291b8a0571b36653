"""A sweep's folder: which job has which config, and how each one ended."""

import uuid
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from launcher.checkpoint import run_folder
from launcher.checkpoint.migration import StoredConfig
from launcher.errors import UserError
from launcher.hiding import hide_in_text, shown_override, with_hidden_variables, without_secrets
from launcher.launch.resuming import require_unused, with_implied
from launcher.launch.start import exit_status
from launcher.options.traits import INCIDENTAL, InRun
from launcher.options.values import Values, flatten, is_under, with_keys
from launcher.report import write_report
from launcher.schema import Config, config_keys, keys_with

INDEX_LOCK_NAME = ".index.lock"
STOP_NAME = ".stop"
INDEX_WAIT_SECONDS = 120
# Of new jobs' configs. Most of their time is spent waiting for the disk.
WRITERS = 8


@dataclass
class SweepJob:
    number: int
    overrides: list[str]
    # Empty when the config was refused, which only a sweeper's own proposal can be.
    config: Values
    error: str | None = None
    exit_status: int = 0
    # The start of the sweep that last asked for this job.
    start: str = ""
    # Whether sweep.halving has left it unfinished.
    is_pruned: bool = False

    def __post_init__(self) -> None:
        # Also as it is read, for a sweep that was stored with its secrets.
        hide_in_text(self.config.get("env", {}))
        self.overrides = list(map(shown_override, self.overrides))
        self.config = with_hidden_variables(self.config)
        self.error = self.error and without_secrets(self.error)


class _JobIndex:
    """Finds the job that has a config. INCIDENTAL keys count only if the sweep varies them."""

    def __init__(self, jobs: Iterable[SweepJob], sweep: "SweepFolder") -> None:
        self._sweep, self._swept_keys = sweep, sweep.swept_keys
        self._refused: list[SweepJob] = []
        self._known: list[tuple[SweepJob, StoredConfig, Values]] = []
        for job in jobs:
            self.add(job)

    def add(self, job: SweepJob, new: Config | None = None) -> None:
        """`new` is the config of a job whose folder is not written yet."""
        if not job.config:
            self._refused.append(job)
            return
        if new is not None:
            values = job.config | {"env": new.env}
            stored = StoredConfig(values, _untyped_defaults(job, new.implied))
        else:
            varies_env = any(is_under(key, ["env"]) for key in self._swept_keys)
            own = {"env": self._sweep.variables_of(job)} if varies_env else {}
            implied: Values = {}
            with suppress(UserError):
                implied = run_folder.read_implied(self._sweep.folder_of(job.number)) or {}
            stored = StoredConfig.of(job.config | own, _untyped_defaults(job, implied))
        self._known.append((job, stored, self._identity(stored.values)))

    def find(self, overrides: list[str], config: Config | None) -> SweepJob | None:
        if config is None:
            return next((job for job in self._refused if job.overrides == overrides), None)
        values = config.model_dump(mode="json")
        wanted, implied = self._identity(values), config.implied
        for job, _, identity in self._known:
            if identity == wanted:
                return job
        of_sweep = self.earlier_defaults(implied)
        for job, stored, identity in self._known:
            for earlier in (stored.earlier_defaults(implied), of_sweep):
                if earlier and identity == self._identity(with_keys(values, earlier)):
                    return job
        return None

    def earlier_defaults(self, implied: Values) -> Values:
        """Those of the release that began the sweep. New jobs keep them, to be ranked fairly."""
        return self._known[0][1].earlier_defaults(implied) if self._known else {}

    def _identity(self, values: Values) -> Values:
        return job_identity(values, self._swept_keys)


def _untyped_defaults(job: SweepJob, implied: Values) -> Values:
    """Of the keys that were implied, those that no rule fills from another key."""
    keys = config_keys(job.config)
    return {name: implied[name] for name in implied.keys() & keys if keys[name].trait(InRun)}


def job_identity(values: Values, swept_keys: tuple[str, ...]) -> Values:
    incidental = keys_with(INCIDENTAL, values)
    return {
        key: value
        for key, value in flatten(values).items()
        if value is not None and (is_under(key, swept_keys) or not is_under(key, incidental))
    }


@dataclass(frozen=True)
class SweepFolder:
    path: Path
    swept_keys: tuple[str, ...] = ()
    start: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextmanager
    def opened(self) -> Iterator[None]:
        if not run_folder.is_sweep(self.path):
            if run_folder.is_run(self.path):
                raise UserError(
                    f"run_dir: {self.path} is a single run. A sweep needs its own folder"
                )
            require_unused(self.path, "sweep")
        with run_folder.locked(self.path / run_folder.LOCK_NAME):
            with self._editing() as jobs:
                (self.path / STOP_NAME).unlink(missing_ok=True)
                for folder in (self.folder_of(job.number) for job in jobs):
                    if run_folder.hide_stored_variables(folder):
                        write_report(folder)
            yield

    def jobs(self) -> list[SweepJob]:
        record = run_folder.read_record(self.path / run_folder.SWEEP_NAME) or {}
        try:
            return [SweepJob(**fields) for fields in record.get("jobs", ())]
        except TypeError as error:
            raise UserError(f"{self.path / run_folder.SWEEP_NAME}: it is damaged") from error

    def variables_of(self, job: SweepJob) -> Values:
        """Only the job's own folder has the hidden values."""
        with suppress(UserError):
            return run_folder.read_stored_config(self.folder_of(job.number)).values["env"]
        return job.config.get("env", {})

    def folder_of(self, number: int) -> Path:
        return self.path / str(number)

    @contextmanager
    def _editing(self) -> Iterator[list[SweepJob]]:
        with run_folder.locked(self.path / INDEX_LOCK_NAME, INDEX_WAIT_SECONDS):
            jobs = self.jobs()
            yield jobs
            record = {"jobs": [vars(job) for job in jobs]}
            run_folder.write_record(self.path / run_folder.SWEEP_NAME, record)

    def known_folders(self, requests: Iterable[tuple[list[str], Config]]) -> list[Path | None]:
        """The folder that each config already has in this sweep. Nothing is changed."""
        index = _JobIndex(self.jobs(), self)
        found = (index.find(overrides, config) for overrides, config in requests)
        return [None if job is None else self.folder_of(job.number) for job in found]

    def claim(
        self, requests: Iterable[tuple[list[str], Config | None]], preferred: int = 0
    ) -> list[int]:
        """The number of the job that has each config. A new config gets the next free one."""
        numbers = []
        unwritten: dict[Path, Config] = {}
        with self._editing() as jobs, ThreadPoolExecutor(WRITERS) as writers:
            index = _JobIndex(jobs, self)
            for overrides, config in requests:
                overrides = list(map(shown_override, overrides))
                if is_new := (job := index.find(overrides, config)) is None:
                    taken = {job.number for job in jobs}
                    free = (n for n in count(preferred) if n not in taken)
                    number = next(n for n in free if not self.folder_of(n).exists())
                    if config is not None:
                        config = with_implied(config, index.earlier_defaults(config.implied))
                    values = {} if config is None else config.model_dump(mode="json")
                    job = SweepJob(number, overrides, values)
                    jobs.append(job)
                assert job is not None
                job.overrides, job.error, job.exit_status = overrides, None, 0
                job.start, job.is_pruned = self.start, False
                folder = self.folder_of(job.number)
                if config is not None and not run_folder.is_run(folder):
                    folder.mkdir(exist_ok=True)
                    unwritten.setdefault(folder, config.model_copy(update={"run_dir": str(folder)}))
                if is_new:
                    index.add(job, config)
                numbers.append(job.number)
            list(writers.map(run_folder.write_config, unwritten, unwritten.values()))
        return numbers

    def record_failure(self, number: int, message: str, exit_status: int) -> None:
        with self._editing() as jobs:
            for job in jobs:
                if job.number == number:
                    job.error, job.exit_status = without_secrets(message), exit_status

    def mark_pruned(self, numbers: Collection[int]) -> None:
        """Of the jobs of this start, those and no others."""
        with self._editing() as jobs:
            for job in jobs:
                if job.start == self.start:
                    job.is_pruned = job.number in numbers

    def exit_status(self) -> int:
        """That of the jobs of this start: a failure's before a refusal's, and then a signal's."""
        statuses = []
        for job in self.jobs():
            if job.start == self.start:
                statuses.append(job.exit_status)
                with suppress(UserError):
                    summary = run_folder.read_summary(self.folder_of(job.number))
                    statuses.append(exit_status(summary))
        return min(filter(None, statuses), default=0)

    def ask_to_stop(self, number: int) -> None:
        """Jobs in other processes, also on other hosts, look for this file."""
        (self.path / STOP_NAME).write_text(str(number))

    def asked_to_stop(self) -> int | None:
        with suppress(OSError, ValueError):
            return int((self.path / STOP_NAME).read_text())
        return None
