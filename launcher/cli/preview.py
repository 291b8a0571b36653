"""Show the first samples of the data as training will see them.

It takes the same overrides as training. Trained tokens are green, or in [[ ]]
where there is no colour. A summary then says how many rows were cut, dropped
or skipped, how long they are, and how much packing would save.
"""

import argparse
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import numpy as np
from rich.console import Console
from rich.text import Text

from launcher.cli.arguments import command_parser, number_argument
from launcher.cli.compose import compose_config
from launcher.data.batches.collate import IGNORED
from launcher.data.batches.packing import pack
from launcher.data.request import DataRequest
from launcher.data.source import Source
from launcher.data.sources import open_sources
from launcher.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from launcher.units import counted

DEFAULT_ROWS = 3
MOST_TOKENS_SHOWN = 2048
HISTOGRAM_BINS = 8
HISTOGRAM_WIDTH = 40
# A terminal would obey these.
VISIBLE_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}

logger = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "preview",
        __doc__,
        "[--rows N] [--json] [overrides]",
        example="experiment=finetune_cpu dataset.path=my.json",
    )
    add = parser.add_argument
    count = number_argument(int, "a count", lambda value: 0 <= value <= sys.maxsize)
    add(
        "--rows",
        type=count,
        metavar="N",
        help=f"how many samples to show (default: {DEFAULT_ROWS}, and all with --json)",
    )
    add(
        "--json",
        action="store_true",
        help="print a line of JSON for each sample, with its input_ids and labels, neither "
        "padded nor shifted. The summary goes to standard error",
    )
    return parser


def main(arguments: list[str]) -> int:
    options, overrides = make_parser().parse_known_args(arguments)
    config = compose_config(overrides)
    request = DataRequest.from_config(config)
    tokenizer = load_tokenizer(config.tokenizer, config.dataset.cache_dir)
    every_source = open_sources(request, tokenizer)
    sources = [source for source in every_source if source.part == "train"]

    console = Console(stderr=options.json, soft_wrap=True, highlight=False)
    columns = config.finetune.objective.columns if config.finetune.objective else ()
    if options.json:
        for _, row in islice(_rows(sources, request.sides, columns), options.rows):
            listed = {
                side: {"input_ids": ids.tolist(), "labels": labels.tolist(), **values}
                for side, (ids, labels, values) in row.items()
            }
            print(json.dumps(listed.get("", listed)))
    else:
        coloured = console.color_system is not None and not console.no_color
        console.print(_mark("Trained tokens look like this.", True, coloured))
        rows = DEFAULT_ROWS if options.rows is None else options.rows
        for number, (source, row) in enumerate(
            islice(_rows(sources, request.sides, columns), rows)
        ):
            for side, (ids, labels, values) in row.items():
                name = f"{number} {side}".strip()
                trained = int((labels != IGNORED).sum())
                size = f"{counted(len(ids), 'token')}, {trained:,} trained"
                title = f"\n--- {name} ({source.name}): {size}"
                title += "".join(f", {column} {value:g}" for column, value in values.items())
                console.print(Text(title, "bold"))
                console.print(_show(ids, labels, tokenizer, coloured))
    for source in every_source:
        console.print(Text("\n" + "\n".join(_summary(source, request))))
        # Beside JSON this would stand next to the warning that says the same.
        for unused in () if options.json else source.unused_fields():
            console.print(Text(f"Not used: {unused}"))
    for warning in config.warnings:
        logger.warning("%s", warning)
    for source in every_source:
        source.warn()
    return 0


def _rows(
    sources: list[Source], sides: Sequence[str], columns: Sequence[str]
) -> Iterator[tuple[Source, dict[str, tuple[np.ndarray, np.ndarray, dict[str, float]]]]]:
    """For each side of each row: its ids, its labels and the objective's columns."""
    for source in sources:
        tokens, labels = source.tokens, source.labels or source.tokens
        for first in range(0, len(tokens), len(sides)):
            values = {name: float(source.additional[name][first][0]) for name in columns}
            at = enumerate(sides, first)
            yield source, {side: (tokens[each], labels[each], values) for each, side in at}


def _mark(text: str, trained: bool, coloured: bool) -> Text:
    text = text.translate(VISIBLE_CONTROLS)
    if not coloured:
        return Text(f"[[{text}]]" if trained else text)
    # A trained line break would be invisible.
    return Text(text.replace("\n", "\\n\n"), "green") if trained else Text(text, "dim")


def _show(ids: np.ndarray, labels: np.ndarray, tokenizer: Tokenizer, coloured: bool) -> Text:
    shown = Text()
    start = 0
    for trained, run in groupby(
        labels[:MOST_TOKENS_SHOWN].tolist(), lambda label: label != IGNORED
    ):
        end = start + len(list(run))
        # A stop token that the template does not write is a label only.
        shown += _mark(tokenizer.decode((labels if trained else ids)[start:end]), trained, coloured)
        if trained and labels[end - 1] != ids[end - 1]:
            shown += _mark(tokenizer.decode(ids[end - 1 : end]), False, coloured)
        start = end
    if start < len(ids):
        shown += Text(f" ... and {counted(len(ids) - start, 'more token')}", "italic")
    return shown


def _summary(source: Source, request: DataRequest) -> Iterator[str]:
    lengths, length = source.tokens.lengths, request.seq_length
    total = len(source.tokens.values)
    counts = ", ".join(
        f"{source.count(event):,} {event}" for event in ("cut", "dropped", "skipped")
    )
    if marked := source.count("marked_bad") + source.count("all_marked"):
        counts += f", {marked:,} marked as not to be trained"
    unit = {"text": "document", "conversations": "sample", "pairs": "pair"}[request.kind]
    yield f"{source.name}: {counted(source.row_count, unit)}; {counts}"
    if source.labels is None:
        yield f"{total:,} tokens, about {counted(max(1, total // length), 'row')} of {length:,}"
    else:
        trained = int(np.count_nonzero(source.labels.values != IGNORED))
        yield f"{total:,} tokens, {trained:,} trained ({trained / total:.1%})"
    if request.kind == "pairs":
        chosen, rejected = lengths.reshape(-1, 2).T
        yield f"The chosen answer is longer in {(chosen > rejected).mean():.1%} of the pairs"
    elif request.conversations and not request.finetune.scores_rows:
        packed = np.array([lengths[row].sum() for row in pack(lengths.tolist(), length)])
        for name, rows in (("One sample a row", lengths), ("Packed", packed)):
            share = total / np.maximum(rows, length).sum(dtype=np.int64)
            yield f"{name}: {counted(len(rows), 'row')} of {length:,}, {share:.1%} real tokens"
    shortest, median, longest = np.percentile(lengths, [0, 50, 100])
    yield f"Lengths: shortest {shortest:,.0f}, median {median:,.0f}, longest {longest:,.0f}"
    yield from _histogram(lengths)


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    step = -(-int(lengths.max()) // HISTOGRAM_BINS)
    counts = np.bincount(np.maximum(lengths - 1, 0) // step)
    digits = len(f"{step * len(counts):,}")
    for number, count in enumerate(counts.tolist()):
        bar = "#" * -(-count * HISTOGRAM_WIDTH // int(counts.max()))
        low, high = number * step + 1, (number + 1) * step
        yield f"  {low:>{digits},} to {high:>{digits},}  {bar} {count:,}"
