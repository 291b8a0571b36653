"""A sweep from start to end: its folder, its signals, its table and its exit status."""

import logging
import shutil
from pathlib import Path
from types import FrameType

from hydra.errors import HydraException

from launcher.checkpoint.run_folder import make_folder, read_summary
from launcher.cli.hydra.request import Request
from launcher.cli.hydra.sweep.launching import SweepStopped, Task, launch_jobs
from launcher.cli.hydra.sweep.validating import Sweep, goes_to_slurm, sweep_root, validated_sweep
from launcher.errors import TrainingError, UserError
from launcher.launch.preflight import input_sections, prepare_for_submission
from launcher.launch.processes import StopSignals
from launcher.options.values import is_under
from launcher.report import write_report
from launcher.report.comparing.study import Study
from launcher.report.runs import read_sweep
from launcher.report.terminal import print_study
from launcher.sweep.fairness import fail_jobs_of_other_data, refuse_changed_data
from launcher.sweep.folder import SweepFolder
from launcher.sweep.table import CSV_NAME, print_jobs, ranked_rows, with_costs, write_csv

log = logging.getLogger(__name__)


def sweep(request: Request) -> int:
    validated = validated_sweep(request)
    master = validated.master
    if goes_to_slurm(master):
        _prepare_before_queueing(validated)
    folder = SweepFolder(make_folder(sweep_root(master)), validated.swept_keys)
    master.hydra.sweep.dir = str(folder.path).replace("${", "\\${")
    refuse_changed_data(folder)
    with folder.opened(), _SweepSignals(folder, goes_to_slurm(master)) as signals:
        task, crash = Task(folder), None
        try:
            launch_jobs(request, validated, task)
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


def _prepare_before_queueing(sweep: Sweep) -> None:
    """Fetch and build for the jobs that are not finished. A refusal leaves no folder."""
    if shutil.which("srun") is None:
        raise UserError("hydra/launcher: Slurm's srun is not on this machine's PATH")
    root = sweep_root(sweep.master)
    folders: list[Path | None] = [None] * len(sweep.grid)
    if root is not None:
        folders = SweepFolder(Path(root), sweep.swept_keys).known_folders(sweep.grid)
    configs = [
        config.model_copy(update={"run_dir": folder and str(folder)})
        for (_, config), folder in zip(sweep.grid, folders, strict=True)
        if folder is None or read_summary(folder).get("status") != "finished"
    ]
    try:
        prepare_for_submission(configs)
    except UserError as error:
        if sweep.is_grid or not any(is_under(key, input_sections()) for key in sweep.swept_keys):
            raise
        # One point of a search space may be wrong by chance.
        log.warning("%s", error)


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
    fail_jobs_of_other_data(folder)
    if not (rows := ranked_rows(folder)):
        return
    study = Study(read_sweep(folder.path))
    write_csv(folder, with_costs(rows, study))
    print_jobs(rows)
    print_study(study)
    written = [folder.path / CSV_NAME]
    if any(row["step"] for row in rows):
        written.append(write_report(folder.path))
    log.info("Wrote %s.", " and ".join(map(str, written)))


def _launcher_error(error: Exception) -> UserError | TrainingError:
    if isinstance(error, UserError | TrainingError):
        return error
    kind = UserError if isinstance(error, HydraException) else TrainingError
    return kind(f"the sweep's launcher or sweeper failed: {type(error).__name__}: {error}")
