"""A download from the hub in a process of its own, which is ended when no more bytes arrive.

The client has no overall timeout: it retries for minutes, in threads that cannot be interrupted.
"""

import json
import logging
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from launcher.errors import UserError
from launcher.progress import byte_progress
from launcher.units import bytes_text

# Longer than the client's default timeout, so that it gets one retry.
SILENCE_SECONDS = 15.0
LONGEST_STALL_SECONDS = 300.0
TIMEOUT_VARIABLE = "LAUNCHER_HUB_TIMEOUT"
POLL_SECONDS = 0.25
# The client reports 10 MiB at a time, which on a slow line would look like silence.
CHUNK_BYTES = 1 << 16
PARALLEL_FILES = 8
# Files that are too small to need a progress bar.
DESCRIPTIONS = ("readme.md", "state.json", "dataset_dict.json")

Message = dict[str, Any]

log = logging.getLogger(__name__)


class DownloadError(Exception):
    """Why a download failed. `kind` is "gated", "unknown", "revision", "silent" or "other"."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


@dataclass(frozen=True)
class Download:
    """A snapshot in the cache, and the names of all files that the hub has for its revision."""

    snapshot: Path
    listing: list[str]


def repository_folder(hub_id: str, repo_type: str = "model") -> Path:
    return Path(constants.HF_HUB_CACHE) / f"{repo_type}s--{hub_id.replace('/', '--')}"


def download(hub_id: str, patterns: list[str], revision: str | None) -> Download:
    """Fetch a model's files that match `patterns` into the hub's cache."""
    result = _carry_out("model", hub_id, patterns=patterns, revision=revision)
    return Download(Path(result["snapshot"]), result["listing"])


def list_files(hub_id: str, revision: str) -> tuple[str, list[str]]:
    """The commit of a data set's revision, and the names of its files."""
    result = _carry_out("listing", hub_id, revision=revision)
    return result["commit"], result["listing"]


def download_files(hub_id: str, commit: str, names: list[str]) -> None:
    """Fetch these files of a data set into the hub's cache."""
    _carry_out("files", hub_id, commit=commit, names=names)


def _carry_out(task: str, hub_id: str, **arguments: Any) -> Message:
    """The result of one of `TASKS`. Its progress is shown meanwhile."""
    request = {"task": task, "hub_id": hub_id, **arguments}
    with ExitStack() as stack:
        show = None
        for message in stack.enter_context(closing(_messages(request))):
            if "error" in message:
                raise DownloadError(*message["error"])
            if "result" in message:
                return message["result"]
            if total := message.get("total"):
                log.info("Downloading %s.", bytes_text(total))
                show = stack.enter_context(byte_progress(f"Fetching {hub_id}", total))
            if show is not None and "done" in message:
                show(message["done"])
    raise DownloadError("other", "the download's process ended without a result")


def _patience() -> float:
    """Not the client's own timeouts: images and mirrors often set those to hours."""
    text = os.environ.get(TIMEOUT_VARIABLE) or SILENCE_SECONDS
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UserError(f"{TIMEOUT_VARIABLE}: {text!r} is not a number of seconds above 0")


def _wait_for(seconds_so_far: float, patience: float) -> float:
    """Giving up discards the partial files, so a long download may stall for longer."""
    return max(patience, min(seconds_so_far / 2, LONGEST_STALL_SECONDS))


def _messages(request: Message) -> Generator[Message, None, None]:
    """What the download's process reports, until it ends or falls silent."""
    patience = _patience()
    repo_type = "model" if request["task"] == "model" else "dataset"
    blobs = repository_folder(request["hub_id"], repo_type) / "blobs"
    heard_at, partial_files, unread, complaint = time.monotonic(), _partial_files(blobs), b"", ""
    with _start(request) as process:
        assert process.stdout is not None
        started_at = heard_at
        while time.monotonic() - heard_at < (wait := _wait_for(heard_at - started_at, patience)):
            if select.select([process.stdout], [], [], POLL_SECONDS)[0]:
                if not (received := os.read(process.stdout.fileno(), 1 << 20)):
                    return
                *lines, unread = (unread + received).split(b"\n")
                for message in map(json.loads, lines):
                    if "complaint" in message:
                        complaint = f" ({message['complaint']})"
                    else:
                        yield message
                        heard_at = time.monotonic()
            # We may be waiting for the lock on a file that another process is fetching.
            elif (now := _partial_files(blobs)) != partial_files:
                if any(size > partial_files.get(name, 0) for name, size in now.items()):
                    heard_at = time.monotonic()
                partial_files = now
    reason = f"no data came for {round(wait, 1):g} s{complaint}. {TIMEOUT_VARIABLE} sets that wait"
    raise DownloadError("silent", reason)


def _start(request: Message) -> "subprocess.Popen[bytes]":
    """The process ends when its standard input is closed, so it never outlives this one."""
    search_path = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    settings = {"HF_HUB_CACHE": str(constants.HF_HUB_CACHE), "HF_ENDPOINT": constants.ENDPOINT}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env={**os.environ, **settings, "PYTHONPATH": search_path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdin is not None
    # A list of thousands of shards would be too long for a command line.
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()
    return process


def _partial_files(blobs: Path) -> dict[str, int]:
    sizes = {}
    for path in blobs.glob("*.incomplete"):
        # Opening makes a network file system ask for the present size.
        with suppress(OSError), path.open("rb") as file:
            sizes[path.name] = os.fstat(file.fileno()).st_size
    return sizes


class _Reporter(logging.Handler):
    """The download's side of the pipe. It takes the client's warnings too."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._sending = threading.Lock()

    def send(self, **message: Any) -> None:
        with self._sending, suppress(OSError):
            print(json.dumps(message), file=self._pipe, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if not record.getMessage().startswith("Retrying"):
            self.send(complaint=_first_line(record.getMessage()))


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300]


def _reporting_bar(reporter: _Reporter, one_for_each_file: bool = False) -> Any:
    """A progress bar for the client that draws nothing."""
    from tqdm import tqdm

    class Bar(tqdm):
        furthest, sent_at = 0, 0.0

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": False})

        def display(self, *_: Any, **__: Any) -> bool:
            return False

        def close(self) -> None:
            pass

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if one_for_each_file:
                Bar.furthest += int(n or 0)
            elif self.unit == "B":
                Bar.furthest = max(Bar.furthest, int(self.n))
            if n and time.monotonic() - Bar.sent_at > POLL_SECONDS:
                Bar.sent_at = time.monotonic()
                reporter.send(done=Bar.furthest)

    return Bar


def _fetch_model(
    reporter: _Reporter, hub_id: str, patterns: list[str], revision: str | None
) -> Message:
    from huggingface_hub import RepoFile, list_repo_tree, snapshot_download

    def file_sizes(commit: str) -> dict[str, int]:
        entries = list_repo_tree(hub_id, revision=commit, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

    sizes = None
    if revision is not None:
        sizes = file_sizes(revision)
        cached = repository_folder(hub_id) / "snapshots" / revision
        wanted = [name for name in sizes if any(fnmatch(name, pattern) for pattern in patterns)]
        reporter.send(total=sum(sizes[name] for name in wanted if not (cached / name).exists()))
    bar = _reporting_bar(reporter)
    snapshot = snapshot_download(hub_id, revision=revision, allow_patterns=patterns, tqdm_class=bar)
    return {"snapshot": snapshot, "listing": list(sizes or file_sizes(Path(snapshot).name))}


def _dataset_sizes(reporter: _Reporter, hub_id: str, commit: str) -> dict[str, int]:
    from huggingface_hub import RepoFile, list_repo_tree

    sizes = {}
    for entry in list_repo_tree(hub_id, repo_type="dataset", revision=commit, recursive=True):
        if isinstance(entry, RepoFile):
            sizes[entry.path] = entry.size
            if len(sizes) % 100 == 0:
                # A long list comes in many pages, which must not look like silence.
                reporter.send(listed=len(sizes))
    return sizes


def _list_dataset(reporter: _Reporter, hub_id: str, revision: str) -> Message:
    from huggingface_hub import dataset_info

    commit = str(dataset_info(hub_id, revision=revision, expand=["sha"]).sha)
    return {"commit": commit, "listing": list(_dataset_sizes(reporter, hub_id, commit))}


def _fetch_dataset_files(
    reporter: _Reporter, hub_id: str, commit: str, names: list[str]
) -> Message:
    from huggingface_hub import hf_hub_download

    if not all(name.lower().endswith(DESCRIPTIONS) for name in names):
        sizes = _dataset_sizes(reporter, hub_id, commit)
        reporter.send(total=sum(sizes.get(name, 0) for name in names))
    bar = _reporting_bar(reporter, one_for_each_file=True)

    def fetch(name: str) -> None:
        hf_hub_download(hub_id, name, repo_type="dataset", revision=commit, tqdm_class=bar)

    # Not in a `with`, which would wait for the other files after an error.
    pool = ThreadPoolExecutor(PARALLEL_FILES)
    for future in as_completed([pool.submit(fetch, name) for name in names]):
        future.result()
        reporter.send(done=bar.furthest)
    return {}


TASKS: dict[str, Callable[..., Message]] = {
    "model": _fetch_model,
    "listing": _list_dataset,
    "files": _fetch_dataset_files,
}


def _end_when_asked() -> None:
    import psutil

    while os.read(0, 1):
        pass
    with suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            # The client resumes from HASH.incomplete, but never from HASH.RANDOM.incomplete.
            if fnmatch(Path(file.path).name, "*.*.incomplete"):
                os.unlink(file.path)
    os._exit(1)


def main(request: Message) -> None:
    threading.Thread(target=_end_when_asked, daemon=True).start()
    reporter = _Reporter()
    from huggingface_hub import errors

    constants.DOWNLOAD_CHUNK_SIZE = CHUNK_BYTES
    logging.getLogger("huggingface_hub").handlers[:] = [reporter]
    try:
        reporter.send(result=TASKS[request.pop("task")](reporter, **request))
    except errors.RevisionNotFoundError as error:
        reporter.send(error=["revision", _first_line(str(error))])
    except errors.GatedRepoError:
        reporter.send(error=["gated", ""])
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reporter.send(error=["unknown", ""])
    except Exception as error:  # the HTTP library's errors share no base class with the client's
        reporter.send(error=["other", _first_line(str(error)) or type(error).__name__])
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.stdin.buffer.readline()))
