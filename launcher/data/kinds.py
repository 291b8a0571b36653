"""A run trains on text or on conversations. This says what to do about data of the other kind."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from launcher.data.chat.pairs import answer_fields
from launcher.data.folders.remote import local_indexed_entry
from launcher.data.folders.selection import Selection, select_files
from launcher.data.readers import read_file
from launcher.data.readers.fields import Columns, Fields
from launcher.data.readers.records import BadRow
from launcher.data.request import DataRequest
from launcher.data.storage.indexed import indexed_prefixes
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions
from launcher.options.objective import RowKind

FINETUNE_OF_KIND = {"text": "none", "conversations": "sft", "pairs": "dpo"}


class OtherKindError(UserError):
    """Its advice holds where all of the run's data is of that other kind."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem}. {advice}.")
        self.problem = problem


@contextmanager
def advising_on_blends(request: DataRequest) -> Iterator[None]:
    """Where the entries are of both kinds, the advice keeps those of one."""
    try:
        yield
    except OtherKindError as error:
        options = request.dataset
        entries = {*options.paths, *options.val_paths}
        others = _entries_of_other_kind(request) if len(entries) > 1 else set()
        if not others or others == entries:
            raise
        kinds: list[RowKind] = (
            ["conversations", "text"] if request.conversations else ["text", "conversations"]
        )
        switches: list[list[str]] = [[], [request.override_for(kinds[1])]]
        ways = [
            f"For the {kind} alone, add {shlex.join(switch + _keeping(kept, request))}"
            for kind, switch, kept in zip(kinds, switches, (entries - others, others), strict=True)
            if kept.intersection(options.paths)
        ]
        raise UserError(
            f"{error.problem}. A run cannot mix text and conversations.\n" + "\n".join(ways)
        ) from None


def finetune_for(options: DatasetOptions) -> str:
    """The `finetune` that suits the first row of the data. What else is wrong is said later."""
    if options.name == "indexed":
        held = _held(next(iter(options.val_paths + options.paths), ""), options)
        return FINETUNE_OF_KIND[next(iter(held), "text")]
    with suppress(UserError, StopIteration):
        own, given = select_files(options, trains=False)
        kind = _first_kind(next(iter(given + own)), options, conversations=False)
        return FINETUNE_OF_KIND[kind or "text"]
    return "none"


def _held(entry: str, options: DatasetOptions) -> dict[RowKind, str]:
    return indexed_prefixes(local_indexed_entry(entry, options.cache_dir))


def _keeping(kept: set[str], request: DataRequest) -> list[str]:
    """The overrides that leave the other entries out."""
    options, overrides = request.dataset, []
    for key, entries in (("path", options.paths), ("val_path", options.val_paths)):
        if not kept.issuperset(entries):
            overrides.append(f"dataset.{key}={_as_list([e for e in entries if e in kept])}")
    if options.weights and not kept.issuperset(options.paths):
        pairs = zip(options.paths, options.weights, strict=True)
        overrides.append(
            f"dataset.weights={_as_list([f'{w:.15g}' for e, w in pairs if e in kept])}"
        )
    if options.weight_schedule and not kept.issuperset(options.paths):
        overrides.append("dataset.weight_schedule=null")
    return overrides


def _as_list(items: Sequence[str]) -> str:
    quoted = (f'"{item}"' if "," in item else item for item in items)
    return f"[{','.join(quoted)}]" if items else "null"


def _entries_of_other_kind(request: DataRequest) -> set[str]:
    options = request.dataset
    if options.name == "indexed":
        other = "text" if request.conversations else "conversations"
        held = {entry: _held(entry, options) for entry in options.paths + options.val_paths}
        return {entry for entry in held if other in held[entry] and request.kind not in held[entry]}
    other_kinds = ("text",) if request.conversations else ("conversations", "pairs")
    own, given = select_files(options, trains=request.trains)
    return {
        selection.listing.entry
        for selection in own + given
        if _first_kind(selection, options, request.conversations) in other_kinds
    }


def _first_kind(
    selection: Selection, options: DatasetOptions, conversations: bool
) -> RowKind | None:
    """That of its first row. `conversations` decides on one that has a text and turns too."""
    file = selection.listing.local(next(filter(None, selection.parts.values()))[0])
    columns, of_pairs = Columns(options, conversations), Columns(options, conversations=True)
    # What else is wrong with a file is said when its turn comes.
    with suppress(UserError), closing(read_file(file, options, of_pairs)) as records:
        for record in records:
            if isinstance(record.value, str):
                return "text"
            if inside := of_pairs.rows_inside(record.value):
                record = replace(record, value=inside[0])
            if isinstance(record.value, dict):
                with suppress(BadRow):
                    if answer_fields(Fields(record, of_pairs)):
                        return "pairs"
                    is_text = columns.form(Fields(record, columns)) == "text"
                    return "text" if is_text else "conversations"
    return None
