"""Ties a run to the commits of its data sets on the hub."""

from collections.abc import Iterable

from launcher.files.hub_datasets import HubDataset
from launcher.options.dataset import DatasetOptions
from launcher.options.hub_path import HubPath, is_hub_path


def pinned_commits(options: DatasetOptions, earlier: Iterable[str] = ()) -> list[str]:
    """The value for `dataset.commits`. The hub is asked only for what the run has not pinned."""
    known = [*options.commits, *earlier]
    pins: list[str] = []
    for key, entries in (("dataset.path", options.paths), ("dataset.val_path", options.val_paths)):
        for address in map(HubPath.parse, filter(is_hub_path, entries)):
            dataset = HubDataset(address.repository, key)
            commit = address.commit_among([*known, *pins]) or dataset.commit(address.revision)
            pins.append(address.pin(commit))
    return list(dict.fromkeys(pins))
