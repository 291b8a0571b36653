"""A data set on the hub: its commit, the names of its files, and those files in the hub's cache."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import UserError, first_few
from launcher.files import hub
from launcher.files.atomic import write_atomically
from launcher.files.hub_download import DownloadError, download_files, list_files, repository_folder

COMMIT = re.compile(r"[0-9a-f]{40}")
# One command opens a data set several times, and asks only once where its branch stands.
REMEMBER_COMMIT_SECONDS = 30

# For each file under `refs`: when the hub was asked for it.
asked_at: dict[Path, float] = {}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubDataset:
    """Without `may_fetch`, the hub is never contacted. `key` is named in errors."""

    repository: str
    key: str
    may_fetch: bool = True

    def snapshot(self, commit: str) -> Path:
        return repository_folder(self.repository, "dataset") / "snapshots" / commit

    def commit(self, revision: str) -> str:
        """Where a branch or tag stands now, or where it last stood if the hub is out of reach."""
        if COMMIT.fullmatch(revision):
            return revision
        ref = repository_folder(self.repository, "dataset") / "refs" / revision
        cached = None
        with suppress(OSError):
            cached = ref.read_text().strip()
        is_fresh = time.time() - asked_at.get(ref, 0) < REMEMBER_COMMIT_SECONDS
        if cached and (is_fresh or not self.may_fetch or hub.is_offline()):
            return cached
        with self._explained(revision):
            try:
                commit = self._list(revision)[0]
            except DownloadError as error:
                if not cached or error.kind not in ("silent", "other"):
                    raise
                log.warning(
                    "%s: the hub gave no answer (%s), so the cached commit %s of %s is read.",
                    *(self.key, error, cached[:12], self.repository),
                )
                commit = cached
        with suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(ref, commit)
            asked_at[ref] = time.time()
        return commit

    def names(self, commit: str) -> list[str]:
        """Every file of the commit, whether it is in the cache or not."""
        snapshot = self.snapshot(commit)
        if (names := hub.files_on_hub(snapshot, ["*"])) is not None:
            return names
        with self._explained(commit):
            try:
                return self._list(commit)[1]
            except DownloadError as error:
                if error.kind not in ("silent", "other") or not snapshot.is_dir():
                    raise
        if self.may_fetch:
            log.warning(
                "%s: the cache has no list of the files of %s, so those in %s are taken for all.",
                *(self.key, self.repository, snapshot),
            )
        return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]

    def fetch(self, commit: str, names: Sequence[str]) -> None:
        snapshot = self.snapshot(commit)
        if missing := [name for name in names if not (snapshot / name).exists()]:
            with self._explained(commit), self._contacting():
                log.info("Fetching %s from %s.", first_few(missing), self.repository)
                download_files(self.repository, commit, missing)

    def _list(self, revision: str) -> tuple[str, list[str]]:
        with self._contacting():
            commit, names = list_files(self.repository, revision)
        hub.note_files(self.snapshot(commit), names)
        return commit, names

    @contextmanager
    def _contacting(self) -> Iterator[None]:
        if not self.may_fetch:
            raise DownloadError("unfetched", "")
        with hub.contacting():
            yield

    @contextmanager
    def _explained(self, revision: str) -> Iterator[None]:
        try:
            yield
        except DownloadError as error:
            problems = {
                "gated": "is gated. Accept its terms on the hub, then run `hf auth login`",
                "unknown": "is no data set that you can see on the hub. "
                "A private one needs `hf auth login`",
                "revision": f"has no revision {revision}",
                "unfetched": "is not in the hub's cache on this node. If the nodes do not share "
                "that cache, set dataset.no_shared_storage=true",
            }
            problem = problems.get(error.kind) or (
                f"could not be fetched from the hub: {str(error).rstrip('.')}. Try again, or fill "
                "the cache with `python -m launcher preview` on a machine that reaches the hub"
            )
            raise UserError(f"{self.key}: {self.repository} {problem}.") from None
