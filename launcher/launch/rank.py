"""One rank, from its start to its result. Run as a module, it is what the parent starts."""

import logging
import os
import shlex
import signal
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from launcher.checkpoint.restarts import History, record_restarts
from launcher.errors import UserError
from launcher.launch.job import Failure, Job, publish
from launcher.launch.keys import defined_by_caller, with_absolute_paths
from launcher.launch.meeting import mark_as_used, wait_while_used
from launcher.launch.messages import log_to_file, log_to_terminal
from launcher.launch.preflight import preflight
from launcher.launch.processes import PARENT_VARIABLE, STOP_SIGNALS, end_with_parent
from launcher.launch.rate_change import describe_rate_change
from launcher.launch.resuming import begin_training, open_run, with_implied
from launcher.options.traits import PER_NODE
from launcher.options.values import differences, show_value
from launcher.schema import Config, keys_with
from launcher.store.manifest import BEST
from launcher.train.ranks.pulse import Pulse
from launcher.train.ranks.stopping import StopRequest

# Network file systems take a while to show one node's new file to another.
VISIBILITY_SECONDS = 60

log = logging.getLogger("launcher.launch.rank")


def run_rank(
    job: Job, stop: StopRequest, fail: Callable[[Failure], NoReturn], scratch: Path | None = None
) -> dict[str, Any]:
    """`fail` is called while the ranks are still connected, so that the cause is heard first.

    `scratch` is where a parent listens.
    """
    name = os.environ["RANK"] if os.environ.get("WORLD_SIZE", "1") != "1" else None
    config, rank = None, None

    def advise(memory: str) -> str:
        from launcher.train.start.capacity import out_of_memory_advice

        if config is None or rank is None:
            return ""
        return out_of_memory_advice(config, rank.device, memory, trains=job.checkpoint is None)

    store = _store_of_rank_zero() if job.may_restart else None

    def on_joined(rank: Any) -> None:
        if store is not None and rank.index == 0:
            mark_as_used(*store)
        if job.rank_opens_folder:
            _compare(job, rank)

    with ExitStack() as connection:
        try:
            from launcher.engine.rank import start_rank

            config = job.config
            if store is not None and name != "0":
                wait_while_used(*store, 2 * config.parallel.timeout_minutes * 60)
            rank = connection.enter_context(start_rank(config, on_joined=on_joined))
            config = with_absolute_paths(config)
            if job.checkpoint is None:
                return _train(job, config, rank, stop, scratch)
            from launcher.train.session import evaluate

            config = config.on_device(rank.device.type)
            return evaluate(config, rank, Path(job.checkpoint), weights=job.weights)
        except (Exception, SystemExit) as error:
            fail(Failure.of(error, name, advise))


def _store_of_rank_zero() -> tuple[str, int] | None:
    """Where each task is one rank, no elastic agent keeps the store."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _agreed_history(own: History, rank: Any) -> History:
    """The longest, since a node that has returned has none."""
    source = max(enumerate(rank.gather_json(len(own.restarts))), key=lambda pair: pair[1])[0]
    history = History.from_json(
        rank.gather_json(asdict(own) if rank.index == source else None)[source]
    )
    return history if history.restarts else replace(own, name=history.name)


def _train(
    job: Job, config: Config, rank: Any, stop: StopRequest, scratch: Path | None
) -> dict[str, Any]:
    from launcher.train.session import train

    def tell_parent(history: History) -> None:
        if scratch is not None and history.run_dir is not None:
            publish(scratch / f"{rank.index}.history.json", asdict(history))

    history = job.history
    with ExitStack() as folder:
        if job.rank_opens_folder:
            tell_parent(history := _agreed_history(history, rank))
            config = config.model_copy(update={"run_dir": history.run_dir or config.run_dir})
            config, finished = _open_on_rank_zero(config, rank, folder, stop)
            if finished is not None:
                _wait_for_mirror(config, rank, folder)
                return finished
            tell_parent(history := replace(history, run_dir=config.run_dir))
        stop.started_at = history.started_at
        pulse = Pulse(scratch and scratch / f"{rank.index}.pulse", history.seconds_per_row)
        # When rank 0 is the one that hangs, another has to say so.
        folder.enter_context(log_to_file(Path(str(config.run_dir)), errors_only=rank.index > 0))

        def on_start(first_step: int, total_steps: int, steps_per_epoch: float) -> None:
            start = f"Resuming after step {first_step}" if first_step else "Training"
            log.info("%s in %s", start, config.run_dir)
            if message := describe_rate_change(config, first_step, total_steps, steps_per_epoch):
                log.info("%s", message)
            begin_training(config)
            record_restarts(Path(str(config.run_dir)), history)

        # config.yaml stays the same on every device, so that a sweep knows its job again.
        fitted = config.on_device(rank.device.type)
        summary = train(fitted, rank, stop, on_start, job.command, history, pulse)
        if rank.index == 0:
            _say_how_it_ended(summary, config)
        if job.rank_opens_folder:
            _wait_for_mirror(config, rank, folder)
        return {**summary, "run_dir": config.run_dir}


def _wait_for_mirror(config: Config, rank: Any, folder: ExitStack) -> None:
    """Closing the folder makes the last copy. All ranks stay for it, and share its outcome."""
    from launcher.train.ranks.waiting import patiently

    if config.checkpoint.mirror is not None:
        patiently(config, rank, None, folder.pop_all().close)


def _say_how_it_ended(summary: dict[str, Any], config: Config) -> None:
    run_dir = str(config.run_dir)
    if summary["stopped_early"]:
        log.info("Ended early, at step %d, as the evaluations stopped improving.", summary["step"])
    if (best := Path(run_dir, "checkpoints", BEST)).exists():
        metric = summary["best_metric"]
        found = f"{metric} {summary['best_value']:.4f}, at step {summary['best_step']}"
        if summary["best_step"] != summary["step"] and (last := summary.get(metric)) is not None:
            found += f", where the last evaluation gave {last:.4f}"
        log.info("The best was %s. Its checkpoint is %s", found, best)
        if metric.partition("/")[0].endswith("_ema"):
            log.info("That result is for the EMA weights, so add --weights ema to export or eval.")
    if summary["status"] == "finished":
        count = len(summary["warnings"])
        doubts = f" with {count} warning(s), which summary.json lists" if count else ""
        log.info("Finished%s. The run is in %s", doubts, run_dir)
    else:
        steps = f"step {summary['step']} of {summary['total_steps']}"
        how = f"python -m launcher resume {shlex.quote(run_dir)}"
        if defined_by_caller(config):  # No command can import those.
            how = f"call launcher.run again, with run_dir={run_dir!r}"
        log.info("Saved at %s. To go on: %s", steps, how)


def _compare(job: Job, rank: Any) -> None:
    changes = differences(
        rank.broadcast_json(job.values), job.values, keys_with(PER_NODE, job.values)
    )
    lines = [
        f"{key}: {show_value(first)} on rank 0, {show_value(own)} on rank {rank.index}"
        for key, (first, own) in changes.items()
    ]
    if unlike := next(filter(None, rank.gather_json(lines)), None):
        raise UserError("\n  ".join(["the ranks were started with different configs:", *unlike]))


def _open_on_rank_zero(
    config: Config, rank: Any, stack: ExitStack, stop: StopRequest
) -> tuple[Config, dict[str, Any] | None]:
    from launcher.train.ranks.waiting import on_first_rank

    def opened() -> list[Any]:
        run = stack.enter_context(open_run(config))
        return [run.config.run_dir, run.finished, run.settled]

    # A restore from the mirror may take longer than a collective is allowed to.
    run_dir, finished, settled = on_first_rank(config, rank, stop, opened)
    if config.parallel.nnodes > 1 and finished is None:
        _require_shared(Path(run_dir), rank, config.parallel.timeout_minutes * 60)
    return with_implied(config, settled).model_copy(update={"run_dir": run_dir}), finished


def _require_shared(folder: Path, rank: Any, timeout_seconds: float) -> None:
    name = f".seen-{uuid.uuid4().hex}"
    if rank.index == 0:
        (folder / name).touch()
    probe = folder / rank.broadcast_json(name)
    deadline = time.monotonic() + min(VISIBILITY_SECONDS, timeout_seconds / 2)
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    hosts = rank.gather_json(None if probe.exists() else os.uname().nodename)
    if rank.index == 0:
        probe.unlink()
    if blind := sorted(set(filter(None, hosts))):
        raise UserError(
            f"run_dir: {', '.join(blind)} cannot see {folder}. Every rank writes its share of a "
            "checkpoint there, so it must be on storage that all nodes share"
        )


def exit_now(status: int) -> NoReturn:
    """Leave without waiting for threads, or for ranks that will never answer."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def main(scratch: Path) -> None:
    end_with_parent(int(os.environ.pop(PARENT_VARIABLE)))
    stop = StopRequest()
    stop.listen()
    # The parent started us with these blocked, so that none could arrive before now.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    name, job = os.environ.get("RANK", "0"), Job.read(scratch)
    is_alone = job.values["parallel"]["nproc"] == 1
    log_to_terminal(job.log_level if name == "0" else logging.ERROR)

    def fail(failure: Failure) -> NoReturn:
        try:
            publish(scratch / f"{name}.failure.json", asdict(failure))
        except OSError:
            # On a full disk the parent can only see that this rank ended.
            log.error("%s", failure.as_error())
        exit_now(1)

    # A lone rank has no agent to do this. Until its pid is known, a stop signal ends it at once.
    if is_alone and (failure := preflight(job)) is not None:
        fail(failure)
    publish(scratch / f"{name}.pid.json", os.getpid())
    publish(scratch / f"{name}.result.json", run_rank(job, stop, fail, scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
