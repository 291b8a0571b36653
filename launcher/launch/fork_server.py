"""A process that imports what a rank needs once, and forks a fresh rank for each request.

It starts with the ranks' own environment, and imports in their order and under their patches.
It never computes, touches a device or runs a user's code, so no rank inherits any of that.
"""

import atexit
import gc
import io
import json
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import psutil

from launcher.checkpoint.provenance import package_versions
from launcher.launch.job import Job
from launcher.launch.processes import PARENT_VARIABLE, end_with_parent
from launcher.options.values import get_key
from launcher.patches import PATCHES
from launcher.schema import Config
from launcher.train.callbacks.loading import callback_class

LONGEST_MESSAGE = 1 << 16
STDOUT, STDERR = 1, 2
RANK, AGENT = "launcher.launch.rank", "launcher.launch.agent"
# What a rank on the CPU imports once Megatron is patched.
TRAINING_MODULES = (
    "launcher.train.session",
    "launcher.data.batches.epoch_dataset",
    "launcher.report.page",
    "launcher.devices.kernels.cpu",
    "launcher.optim.kernels.cpu",
)


def cold_command(module: str, scratch: Path) -> list[str]:
    return [sys.executable, "-P", "-m", module, str(scratch)]


def _holds_in_a_fork(condition: Callable[[], bool]) -> bool:
    """Whatever `condition` does to its process is thrown away."""
    if (pid := os.fork()) == 0:
        try:
            _silence()
            os._exit(0 if condition() else 1)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _silence() -> None:
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (STDOUT, STDERR):
            os.dup2(nowhere.fileno(), descriptor)


def _import_users_code(scratch: Path) -> Config:
    """The plugins and callbacks, which a cold rank imports before torch."""
    config = Job.read(scratch).config
    for reference in config.train.callbacks:
        callback_class(reference)
    return config


def _keeps_the_environment(scratch: Path) -> bool:
    before = dict(os.environ)
    _import_users_code(scratch)
    return before == dict(os.environ)


def _may_import_megatron(scratch: Path) -> bool:
    """Not on an accelerator, whose extensions may start it as Megatron imports them.

    Nor if the user's code imports Megatron, since in a cold rank that comes before the patches.
    """
    from launcher.devices.hardware import find_device

    config = _import_users_code(scratch)
    return "megatron.core" not in sys.modules and find_device(config.train.device).type == "cpu"


def _warm_up(module: str, scratch: Path, cpu_patches: list[str]) -> None:
    import_module(module)
    import_module("launcher.engine.rank" if module == RANK else "torch.distributed.launcher.api")
    package_versions()
    if module == RANK and _holds_in_a_fork(lambda: _may_import_megatron(scratch)):
        from launcher.engine.imports import import_megatron

        # Each rank gives these warnings itself.
        logging.disable(logging.WARNING)
        import_megatron([patch for patch in PATCHES if patch.name in cpu_patches])
        logging.disable(logging.NOTSET)
        for name in TRAINING_MODULES:
            import_module(name)


def _is_safe_to_fork() -> bool:
    """A fork has none of its parent's threads, but has the locks that they held.

    Ask after a first fork, at which OpenBLAS ends the threads that numpy's import started.
    """
    return psutil.Process().num_threads() == 1 and not sys.modules["torch"].cuda.is_initialized()


def _serve(channel: socket.socket) -> Path:
    """Answers each request with a pid, and later with its exit status. Only a fork returns."""
    while True:
        request, streams, _, _ = socket.recv_fds(channel, LONGEST_MESSAGE, 2)
        if not request:
            os._exit(0)
        os.environ[PARENT_VARIABLE] = str(os.getpid())
        if (pid := os.fork()) == 0:
            os.dup2(streams[0], STDOUT)
            os.dup2(streams[1], STDERR)
        for stream in streams:
            os.close(stream)
        if pid == 0:
            return Path(os.fsdecode(request))
        channel.send(b"%d" % pid)
        channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become_like_a_new_process() -> None:
    os.setsid()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())
    # Python's own generator is seeded anew by the fork.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _has_users_code(job: Job) -> bool:
    keys = ("plugins", "model.spec", "train.loss", "train.callbacks")
    return any(get_key(job.values, key) for key in keys)


def main(descriptor: str, module: str, first_scratch: str, cpu_patches: str) -> None:
    end_with_parent(int(os.environ[PARENT_VARIABLE]))
    first_environment = dict(os.environ)
    gc.disable()
    try:
        _warm_up(module, Path(first_scratch), json.loads(cpu_patches))
        # torch has read its variables by now, so the user's code would set them in vain.
        is_warm = _holds_in_a_fork(lambda: _keeps_the_environment(Path(first_scratch)))
        is_warm = is_warm and _is_safe_to_fork()
    except Exception:
        # A cold rank meets the same error, and reports it.
        is_warm = False
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    _silence()
    with socket.socket(fileno=int(descriptor)) as channel:
        scratch = _serve(channel)
    if not is_warm:
        os.setsid()
        parent = {PARENT_VARIABLE: os.environ[PARENT_VARIABLE]}
        os.execve(sys.executable, cold_command(module, scratch), first_environment | parent)
    _become_like_a_new_process()
    sys.argv = [str(sys.modules[module].__file__), str(scratch)]
    has_users_code = _has_users_code(Job.read(scratch))
    sys.modules[module].main(scratch)
    if not has_users_code:
        # As multiprocessing ends a fork. Freeing all modules would take a third of a short job,
        # and only a user's code may count on it, as to close a file.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        sys.modules[module].exit_now(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
