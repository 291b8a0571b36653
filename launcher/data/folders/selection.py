"""Gives each file of an entry to the training, validation or test part, or leaves it out."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from launcher.data.folders.declared import Subset, declared_subsets, saved_splits
from launcher.data.folders.listing import Listing, list_entry
from launcher.data.folders.split_names import (
    KEYWORDS,
    Splits,
    folder_splits,
    folders_with_splits,
    glob_splits,
    is_held_out,
    looks_held_out,
    part_hinted_in,
    part_named_in,
    with_titles,
)
from launcher.errors import UserError, did_you_mean, first_few
from launcher.options.dataset import EVERY_FILE, DatasetOptions
from launcher.options.hub_path import is_hub_path
from launcher.options.store_url import is_store_url

MOST_NAMES_SHOWN = 20
# From this many on, files are more likely a collection of texts than a data set's splits.
MANY_FILES = 10

logger = logging.getLogger(__name__)


@dataclass
class Selection:
    """One entry's files by part, and what the user should hear about that."""

    listing: Listing
    readable: list[str]
    parts: dict[str, list[str]] = field(default_factory=dict)
    splits: Splits = field(default_factory=dict)
    subsets: list[str] = field(default_factory=list)
    # The files' names made the splits, as nothing declares them.
    is_split_by_names: bool = False
    # Files with no known suffix.
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def files(self, part: str) -> list[Path]:
        """On this machine, so they are fetched if need be."""
        names = self.parts.get(part, [])
        self.listing.fetch(names)
        return [self.listing.root / name for name in names]

    def say(self) -> None:
        start = f"{self.listing.key}: {self.listing.entry}"
        shown = [f"{part}: {counted(names)}" for part, names in self.parts.items() if names]
        if any(0 < len(names) < len(self.readable) for names in self.parts.values()):
            logger.info("%s is read by its splits. %s.", start, "; ".join(shown))
        for note in self.notes:
            logger.info("%s %s", start, note)
        for warning in self.warnings:
            logger.warning("%s %s", start, warning)


def counted(names: Sequence[str]) -> str:
    return f"{len(names):,} file{'s' * (len(names) > 1)} ({first_few(names)})"


def _listed(names: Sequence[str]) -> str:
    return first_few(names, MOST_NAMES_SHOWN)


def select_files(
    options: DatasetOptions, may_fetch: bool = True, trains: bool = True
) -> tuple[list[Selection], list[Selection]]:
    """For each entry of `dataset.path`, and of `dataset.val_path`. No data file is fetched yet."""

    def selected(entry: str, key: str) -> Selection:
        return _with_splits(list_entry(entry, key, options, may_fetch), options)

    own = [selected(entry, "dataset.path") for entry in options.paths]
    given = [selected(entry, "dataset.val_path") for entry in options.val_paths]
    _refuse_unknown_names(own + given, options)
    for selection in given:
        _assign_to_validation(selection, options)
    validated = {path for selection in given for path in _real_paths(selection, "validation")}
    for selection in own:
        if not trains and selection.listing.entry in options.val_paths:
            # `eval` names its data twice, and has no use for the files to train on.
            same = given[options.val_paths.index(selection.listing.entry)]
            selection.parts = {"train": same.parts["validation"]}
            selection.readable, selection.notes, selection.warnings = [], [], []
        else:
            _assign(selection, options, validated)
    return own, given


def _with_splits(listing: Listing, options: DatasetOptions) -> Selection:
    readable, unknown = listing.data_files()
    selection = Selection(listing, readable, unknown=unknown)
    if unknown:
        selection.warnings.append(
            f"has {counted(unknown)} with no known suffix, left out. "
            "A glob reads files of any name."
        )
    if listing.links:
        selection.warnings.append(listing.unfollowed_links())
    takes_everything = options.parts.get("train") == (EVERY_FILE,) and not options.subset
    if listing.kind != "folder":
        selection.splits, selection.is_split_by_names = glob_splits(readable), True
    elif not takes_everything and (subsets := declared_subsets(listing)):
        _take_subsets(selection, subsets, options.subset or ())
    else:
        saved = saved_splits(listing, readable)
        selection.splits, selection.is_split_by_names = saved or folder_splits(readable), not saved
        folders = folders_with_splits(selection.splits.get("train", []))
        if len(folders) > 1 and not takes_everything:
            selection.warnings.append(
                f"has a training split in each of {_listed(folders)}, and they are mixed. "
                f"To read one, write {listing.key}={listing.entry.rstrip('/')}/{folders[-1]}"
            )
    if selection.is_split_by_names and options.is_read_as_now and not takes_everything:
        _hold_out_hinted(selection)
    return selection


def _hold_out_hinted(selection: Selection) -> None:
    splits = selection.splits
    parts = {name: part_hinted_in(name) or "train" for name in splits.get("train", ())}
    hinted = [name for name, part in parts.items() if part != "train"]
    if 0 < len(hinted) < len(parts):
        splits["train"] = []
        for name, part in parts.items():
            splits.setdefault(part, []).append(name)
        selection.warnings.append(
            f"has {counted(hinted)} named like held-out data, left out of training. To train on "
            f"every file, add dataset.parts.train={EVERY_FILE}"
        )


def _take_subsets(selection: Selection, subsets: list[Subset], wanted: Sequence[str]) -> None:
    names = selection.subsets = [subset.name for subset in subsets]
    chosen = [subset for subset in subsets if subset.name in wanted]
    if not chosen:
        chosen = [subset for subset in subsets if subset.is_default or len(subsets) == 1]
        if len(chosen) != 1:
            hint = did_you_mean(wanted[0], names) if wanted else ""
            raise selection.listing.error(
                f"has the subsets {_listed(names)}.{hint} Pick one, or a list, as in "
                f"dataset.subset={names[0]}"
            )
    if others := [subset for subset in subsets if subset not in chosen]:
        selection.notes.append(
            f"is read with the subset {' and '.join(subset.name for subset in chosen)}. "
            f"dataset.subset can also be {_listed([subset.name for subset in others])}."
        )
    for subset in chosen:
        if subset.unread_keys:
            selection.warnings.append(
                f"has settings in its README that are not used: {_listed(subset.unread_keys)}."
            )
        for split, files in subset.splits(selection.readable).items():
            selection.splits.setdefault(split, []).extend(files)
    if others:
        # The other subsets' files have been accounted for.
        selection.readable = _files_of(selection, selection.splits)


def _refuse_unknown_names(selections: list[Selection], options: DatasetOptions) -> None:
    """In a blend, a name need fit only one of the entries."""
    subsets = list(dict.fromkeys(name for each in selections for name in each.subsets))
    splits = list(dict.fromkeys(name for each in selections for name in each.splits))
    asked = [("subset", "subset", name, subsets) for name in options.subset or ()]
    for part, names in options.parts.items():
        asked += [(f"parts.{part}", "split", name, splits) for name in names if name != EVERY_FILE]
    for key, kind, name, known in asked:
        if name not in known:
            present = f"It has {_listed(known)}." if known else "No README declares any."
            raise UserError(f"dataset.{key}: the data has no {kind} {name}. {present}")


def _splits_for(part: str, splits: Splits, options: DatasetOptions) -> list[str]:
    """Those that `dataset.parts` gives the part, or else those whose names show it."""
    if part in options.parts:
        named = [split for split in splits if split in options.parts[part]]
        if named or not options.parts[part]:
            return named
    taken = {name for names in options.parts.values() for name in names}
    free = [split for split in splits if split not in taken]
    if exact := [split for split in free if split.lower() in KEYWORDS[part]]:
        return exact
    similar = [split for split in free if part_named_in(split) == part]
    if part == "train" and not similar:
        similar = [split for split in free if not is_held_out(split)]
    return similar if len(similar) == 1 else []


def _files_of(selection: Selection, splits: Iterable[str]) -> list[str]:
    files = {name for split in splits for name in selection.splits[split]}
    return [name for name in selection.readable if name in files]


def _real_paths(selection: Selection, part: str) -> list[str]:
    root = os.path.realpath(selection.listing.root)
    return [os.path.join(root, name) for name in selection.parts[part]]


def _assign_to_validation(selection: Selection, options: DatasetOptions) -> None:
    splits = selection.splits
    choices = (_splits_for(part, splits, options) for part in ("validation", "test"))
    chosen = next(filter(None, choices), None)
    if chosen is None and len(splits) > 1:
        raise selection.listing.error(
            f"has the splits {_listed(list(splits))}. Pick one, as in "
            f"dataset.parts.validation={list(splits)[-1]}"
        )
    files = _files_of(selection, chosen) if chosen else selection.readable
    if not files:
        raise selection.listing.error(f"has no file of its split {_listed(chosen or [])}.")
    selection.parts = {"validation": files}


def _assign(selection: Selection, options: DatasetOptions, validated: set[str]) -> None:
    splits = selection.splits
    has_doubts = selection.is_split_by_names and options.is_read_as_now
    if has_doubts:
        _refuse_mostly_unread(selection)
    if options.parts.get("train") == (EVERY_FILE,):
        selection.parts = {"train": selection.readable}
        return
    chosen = {part: _splits_for(part, splits, options) for part in KEYWORDS}
    if options.val_paths:
        chosen["validation"] = []
    selection.parts = {part: _files_of(selection, names) for part, names in chosen.items()}
    # A README's globs may overlap, and dataset.val_path may lie inside dataset.path.
    held_out = set(_files_of(selection, [split for split in splits if is_held_out(split)]))
    if set(chosen["train"]) & set(options.parts.get("train", ())):
        held_out = set()
    held_out.update(selection.parts["validation"], selection.parts["test"])
    pairs = zip(selection.parts["train"], _real_paths(selection, "train"), strict=True)
    training = {name: path for name, path in pairs if name not in held_out}
    unseen = [name for name, path in training.items() if path not in validated]
    selection.parts["train"] = unseen or list(training)
    if not training:
        raise _nothing_to_train_on(selection, chosen["train"])
    if has_doubts and not options.parts:
        _refuse_chance_keywords(selection, chosen["train"][0], validated)
    if not unseen:
        selection.warnings.append("is dataset.val_path too, so val_loss is a loss on trained data.")
    odd = [name for name in selection.parts["train"] if looks_held_out(Path(name).name)]
    if odd and len(selection.readable) > 1 and "train" not in options.parts:
        selection.warnings.append(
            f"has {counted(odd)} named like held-out data, but used for training."
        )
    _warn_of_unused(selection, chosen, options)


def _refuse_mostly_unread(selection: Selection) -> None:
    listing, limit = selection.listing, max(len(selection.readable), MANY_FILES - 1)
    if len(selection.unknown) > limit:
        raise listing.error(
            f"has {counted(selection.unknown)} with no known suffix, which is most of it. Name the "
            f"files to read with a glob that ends in *{Path(selection.readable[0]).suffix}, or "
            f"take them all with '{listing.key}={listing.entry.rstrip('/')}/**/*'"
        )
    linked = (
        name
        for link in listing.links
        for _, _, names in os.walk(listing.root / link)
        for name in names
    )
    if len(list(islice(linked, limit + 1))) > limit:
        raise listing.error(listing.unfollowed_links())


def _refuse_chance_keywords(selection: Selection, split: str, validated: set[str]) -> None:
    """A keyword may be just a word of a file's title."""
    listing, trained = selection.listing, selection.parts["train"]
    in_a_split = {name for files in selection.splits.values() for name in files}
    root = os.path.realpath(listing.root)
    others = [
        name
        for name in selection.readable
        if name not in selection.splits[split] and os.path.join(root, name) not in validated
    ]
    strays = [name for name in others if name not in in_a_split]
    held_out = [name for name in others if part_named_in(name)]
    is_named = all(map(part_named_in, trained))
    is_by_title = is_named and len(with_titles(trained, others)) == len(trained)
    most = [name for name in others if name in in_a_split]
    if strays and _outweigh(
        strays, trained if is_by_title and len(strays) > 1 else sorted(in_a_split), listing
    ):
        doubt = f"{counted(trained)} named for training, and {counted(strays)} in no split"
    elif is_named and not is_by_title:
        return
    elif len(most) >= max(MANY_FILES, len(trained) + 1):
        doubt = f"{counted(most)} named like held-out data, which is most of it"
    elif not is_named and len(trained) >= MANY_FILES and (titled := with_titles(held_out, trained)):
        doubt = f"{counted(titled)} that may be named like held-out data by chance"
    else:
        return
    raise listing.error(
        f"has {doubt}. To train on every file, add dataset.parts.train={EVERY_FILE}. "
        f"To go by the names, add dataset.parts.train={split}"
    )


def _outweigh(names: list[str], others: list[str], listing: Listing) -> bool:
    """In number or in bytes. Remote files are not fetched to be weighed."""
    if len(names) >= len(others) or is_hub_path(listing.entry) or is_store_url(listing.entry):
        return len(names) >= len(others)
    ours, theirs = (sum(map(os.path.getsize, map(listing.local, each))) for each in (names, others))
    return ours > theirs


def _nothing_to_train_on(selection: Selection, chosen: list[str]) -> UserError:
    if chosen:
        return selection.listing.error(
            f"has no file that is only in its split {_listed(chosen)}. "
            f"To read every file, add dataset.parts.train={EVERY_FILE}"
        )
    splits = sorted(selection.splits, key=is_held_out)
    return selection.listing.error(
        f"has the splits {_listed(splits)}. Name the one to train on, as in "
        f"dataset.parts.train={splits[0]}"
    )


def _warn_of_unused(
    selection: Selection, chosen: dict[str, list[str]], options: DatasetOptions
) -> None:
    for part, names in chosen.items():
        for split in (split for split in names if not selection.splits[split]):
            selection.warnings.append(f"has no file of its split {split}, for the {part} part.")
    used = {split for names in chosen.values() for split in names}
    if unused := [split for split in selection.splits if split not in used]:
        selection.notes.append(f"has splits that are not used: {_listed(unused)}.")
    in_a_split = {name for files in selection.splits.values() for name in files}
    if strays := [name for name in selection.readable if name not in in_a_split]:
        selection.warnings.append(
            f"has {counted(strays)} in no split, left out. "
            f"To train on every file, add dataset.parts.train={EVERY_FILE}"
        )
    # The default weights give way without a word.
    if options.split not in (None, (98, 2, 0)):
        for part, weight in zip(KEYWORDS, options.split, strict=True):
            if part != "train" and weight and selection.parts[part]:
                selection.warnings.append(
                    f"has {part} files, so dataset.split takes no {part} part from it. "
                    f"To take one in their place, add 'dataset.parts.{part}=[]'"
                )
