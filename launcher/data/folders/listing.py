"""The files that an entry names, on disk, on the hub or in a store, before any of them is read."""

import glob
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from launcher.data.folders.remote import RemoteData
from launcher.data.readers.opening import CONTAINER_OF_SUFFIX, container_by_name
from launcher.errors import UserError, did_you_mean, first_few
from launcher.files.hub_datasets import HubDataset
from launcher.options.dataset import DatasetOptions
from launcher.options.hub_path import HubPath, is_hub_path
from launcher.options.store_url import is_store_url

# What the hub and the datasets library put beside the data.
NOT_DATA = re.compile(
    r"(readme|license)(\..*)?|(config|dataset_(infos?|dict))\.json", re.IGNORECASE
)
WILDCARD = re.compile(r"[*?\[]")
GLOB_TOKEN = re.compile(r"\*\*/|\*\*|\[!?\]?[^\]]*\]|.", re.DOTALL)
GLOB_MEANINGS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class Listing:
    """Names are relative to `root`, and in the order in which they are read."""

    entry: str
    key: str
    kind: Literal["file", "folder", "glob"]
    root: Path
    # With those that are no data, such as a README.
    names: list[str]
    # Those that the entry matches itself, not through their folder. They may have any suffix.
    named: frozenset[str] = frozenset()
    # Brings files from the hub or a store to `root`.
    fetch: Callable[[Sequence[str]], None] = lambda names: None
    # Links to folders, which are not searched: they may lead in a circle.
    links: Sequence[str] = ()

    def local(self, name: str) -> Path:
        self.fetch([name])
        return self.root / name

    def find(self, name: str) -> str | None:
        """A file's name as it is spelled here, in any letter case."""
        return next((found for found in self.names if found.lower() == name.lower()), None)

    def read_json(self, name: str) -> Any:
        path = self.local(name)
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"{path}: cannot be read as JSON: {error}.") from None

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.key}: {self.entry} {problem}")

    def unfollowed_links(self) -> str:
        return (
            f"has links to folders, which are not followed: {first_few(self.links)}. To read one, "
            f"name it in {self.key}, as in {self.key}={shlex.quote(str(self.root / self.links[0]))}"
        )

    def data_files(self) -> tuple[list[str], list[str]]:
        """The files that we can read, and those whose suffix we do not know."""
        readable: list[str] = []
        unknown: list[str] = []
        bookkeeping = self._bookkeeping()
        for name in (name for name in self.names if name not in bookkeeping):
            if name in self.named:
                readable.append(name)
            elif not NOT_DATA.fullmatch(PurePosixPath(name).name):
                (readable if container_by_name(Path(name)) else unknown).append(name)
        if not readable:
            problem = f"holds no {', '.join(CONTAINER_OF_SUFFIX)} file."
            if any(name.endswith(".py") for name in unknown):
                problem += " Its loading script is never run."
            if self.links:
                problem += f" It {self.unfollowed_links()}"
            raise self.error(problem)
        return readable, unknown

    def _bookkeeping(self) -> set[str]:
        """In each folder from `save_to_disk`, all but the shards. `map` leaves its caches there."""
        paths = {name: PurePosixPath(name.lower()) for name in self.names}
        with_arrow = {path.parent for path in paths.values() if path.suffix == ".arrow"}
        others: set[str] = set()
        for name, state in paths.items():
            if state.name == "state.json" and state.parent in with_arrow:
                beside = {path.name: n for n, path in paths.items() if path.parent == state.parent}
                for shard in self._shards(name):
                    if beside.pop(shard.lower(), None) is None:
                        raise self.error(f"lacks {shard}, which {name} lists. Copy it again.")
                others.update(beside.values())
        return others

    def _shards(self, state: str) -> list[str]:
        try:
            return [str(shard["filename"]) for shard in self.read_json(state)["_data_files"]]
        except (KeyError, TypeError):
            raise self.error(f"has a {state} that lists no `_data_files`.") from None


def list_entry(entry: str, key: str, options: DatasetOptions, may_fetch: bool = True) -> Listing:
    if is_hub_path(entry):
        return _list_hub(entry, key, options.commits, may_fetch)
    if is_store_url(entry):
        return _list_store(entry, key, options.cache_dir, may_fetch)
    if os.path.isdir(entry):
        names, links = _names_under(Path(entry), Path(entry))
        return Listing(entry, key, "folder", Path(entry), names, links=links)
    is_file = os.path.exists(entry)
    matches = [entry] if is_file else sorted(glob.glob(entry, recursive=True))
    if not matches:
        raise _not_found(entry, key)
    root = Path(entry).parent if is_file else Path(_fixed_folder(entry))
    names, links, named = [], [], set()
    for match in map(Path, matches):
        if match.is_dir():
            files, linked = _names_under(match, root)
            names += files
            links += linked
        elif match.is_file():
            names.append(str(match.relative_to(root)))
            named.add(names[-1])
        else:
            raise UserError(
                f"{key}: {match} is not a regular file. The data is read twice, so save it to a "
                "file first."
            )
    kind: Literal["file", "glob"] = "file" if is_file else "glob"
    # The glob itself may have led into a link.
    searched = {str(folder) for name in names for folder in Path(name).parents} if links else set()
    links = [link for link in dict.fromkeys(links) if link not in searched]
    return Listing(entry, key, kind, root, [*dict.fromkeys(names)], frozenset(named), links=links)


def glob_matcher(pattern: str, any_case: bool = False) -> Callable[[str], Any]:
    """`*` stays within a folder, and `**` crosses folders."""

    def translated(token: str) -> str:
        if len(token) > 2 and token.startswith("["):
            members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
            return f"[{'^' * token.startswith('[!')}{members}]"
        return GLOB_MEANINGS.get(token) or re.escape(token)

    expression = "".join(map(translated, GLOB_TOKEN.findall(pattern)))
    try:
        return re.compile(expression, re.IGNORECASE if any_case else 0).fullmatch
    except re.error:
        return pattern.__eq__


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _names_under(folder: Path, root: Path) -> tuple[list[str], list[str]]:
    """Its files, and its links to folders."""
    files, links = [], []
    for path in sorted(folder.rglob("*")):
        if _is_hidden(str(path.relative_to(folder))):
            continue
        if not path.is_dir():
            files.append(str(path.relative_to(root)))
        elif path.is_symlink():
            links.append(str(path.relative_to(root)))
    return files, links


def _fixed_folder(pattern: str) -> str:
    """The folder above a glob's first wildcard."""
    return os.path.dirname(WILDCARD.split(pattern)[0])


def _not_found(entry: str, key: str) -> UserError:
    if os.path.exists(f"{entry}.idx") or glob.glob(f"{glob.escape(entry)}_*_document.idx"):
        return UserError(f"{key}: {entry} is the prefix of .bin/.idx files. Use dataset=indexed.")
    path = Path(entry)
    has_parent = os.path.isdir(path.parent)
    hint = did_you_mean(path.name, os.listdir(path.parent) if has_parent else [])
    if not has_parent and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", entry):
        hint = f" For a data set on the hub, write {key}=hf://datasets/{entry}"
    return UserError(f"{key}: found no file at {entry}.{hint}")


def _list_hub(entry: str, key: str, pins: Iterable[str], may_fetch: bool) -> Listing:
    address = HubPath.parse(entry)
    dataset = HubDataset(address.repository, key=key, may_fetch=may_fetch)
    commit = address.commit_among(pins) or dataset.commit(address.revision)
    inside = address.inside
    listed = dataset.names(commit, _fixed_folder(inside) if WILDCARD.search(inside) else inside)
    listed = [name for name in listed if not _is_hidden(name)]
    fetch = partial(dataset.fetch, commit)
    return _remote_listing(entry, key, inside, listed, dataset.snapshot(commit), fetch)


def _list_store(entry: str, key: str, cache_dir: str | None, may_fetch: bool) -> Listing:
    data = RemoteData(entry, key, cache_dir, may_fetch)
    inside = data.inside
    fixed = _fixed_folder(inside) if WILDCARD.search(inside) else inside
    # The folders that the entry itself names may be hidden.
    listed = [name for name in data.names_at(fixed) if not _is_hidden(name.removeprefix(fixed))]
    if not listed:
        hint = " For the prefix of .bin/.idx files, use dataset=indexed." * ("." not in inside)
        raise UserError(f"{key}: found no file at {entry}.{hint}")
    return _remote_listing(entry, key, inside, listed, data.root, data.fetch)


def _remote_listing(
    entry: str,
    key: str,
    inside: str,
    listed: list[str],
    cached: Path,
    fetch_all: Callable[[list[str]], None],
) -> Listing:
    """`inside` is a file, folder or glob among `listed`, which `fetch_all` brings to `cached`."""
    every = sorted(listed, key=PurePosixPath)

    def listing(kind: Any, folder: str, names: list[str], named: Iterable[str] = ()) -> Listing:
        start = f"{folder}/" if folder else ""

        def fetch(wanted: Sequence[str]) -> None:
            fetch_all([start + name for name in wanted])

        names, named = ([name.removeprefix(start) for name in each] for each in (names, named))
        return Listing(entry, key, kind, cached / folder, names, frozenset(named), fetch)

    under = [name for name in every if name.startswith(f"{inside}/") or not inside]
    if under or not inside:
        return listing("folder", inside, under)
    if inside in every:
        return listing("file", os.path.dirname(inside), [inside], named=[inside])
    is_named, is_within = glob_matcher(inside), glob_matcher(f"{inside}/**")
    if not (names := [name for name in every if is_named(name) or is_within(name)]):
        raise UserError(f"{key}: found no file at {entry}.{did_you_mean(inside, every)}")
    data = (n for n in names if not (NOT_DATA.fullmatch(Path(n).name) or n.endswith(".py")))
    return listing("glob", _fixed_folder(inside), names, named=filter(is_named, data))
