"""Starts a rank, or an agent, from a fork server, and keeps that server for the next like job."""

import json
import os
import select
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.launch.fork_server import LONGEST_MESSAGE, STDERR, STDOUT
from launcher.patches import select_patches
from launcher.schema import Config

# Each holds a few hundred MB.
MOST_SERVERS = 2


class _Server:
    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-P", "-m", "launcher.launch.fork_server", str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                [*command, *arguments],
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()


# By all that a server's imports can depend on. The last one is the latest in use.
_servers: dict[str, _Server] = {}


def end_servers() -> None:
    while _servers:
        _servers.popitem()[1].end()


def _server_for(module: str, scratch: Path, config: Config, environment: dict[str, str]) -> _Server:
    patches = [patch.name for patch in select_patches(config, "cpu")]
    place = os.getcwd(), sorted(os.sched_getaffinity(0)), sorted(environment.items())
    key = repr(
        [module, place, patches, config.train.device, config.plugins, config.train.callbacks]
    )
    server = _servers.pop(key, None)
    if server is not None and server.process.poll() is not None:
        server.end()
        server = None
    while len(_servers) >= MOST_SERVERS:
        _servers.pop(next(iter(_servers))).end()
    _servers[key] = server or _Server([module, str(scratch), json.dumps(patches)], environment)
    return _servers[key]


class WarmProcess:
    """As much of `subprocess.Popen` as the supervisor uses."""

    def __init__(
        self, module: str, scratch: Path, config: Config, environment: dict[str, str]
    ) -> None:
        self.returncode: int | None = None
        self._server = _server_for(module, scratch, config, environment)
        self._has_forked = False
        self._fork: psutil.Process | None = None
        # `poll` reports a server that has just died.
        with suppress(ConnectionError):
            socket.send_fds(self._server.channel, [os.fsencode(scratch)], [STDOUT, STDERR])

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        start = time.monotonic()
        while self.returncode is None:
            left = None if timeout is None else max(0, start + timeout - time.monotonic())
            if not select.select([self._server.channel], [], [], left)[0]:
                raise subprocess.TimeoutExpired("a forked process", timeout or 0)
            self._read_answer()
        return self.returncode

    def _read_answer(self) -> None:
        answer = b""
        with suppress(ConnectionError):
            answer = self._server.channel.recv(LONGEST_MESSAGE)
        if not answer:
            # The server has died, and a fork ends with its parent.
            self.returncode = self._server.process.wait()
        elif self._has_forked:
            self.returncode = int(answer)
        else:
            self._has_forked = True
            with suppress(psutil.NoSuchProcess):
                self._fork = psutil.Process(int(answer))

    def kill(self) -> None:
        if self.poll() is None and not self._has_forked:
            self._server.process.kill()
        elif self._fork is not None:
            with suppress(psutil.Error):
                self._fork.kill()
