"""Arrow files, `save_to_disk` folders and zstd give the tokens of the same rows in JSON Lines."""

import codecs
import gzip
import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from backports import zstd

from launcher.errors import UserError
from tests.data.folders import parts_of
from tests.data.support import alpaca, assistant, json_lines, user

ROWS = [alpaca(f"Frage {number}", f"Käse {number} 中") for number in range(300)]


def arrow(rows, new_writer=pyarrow.ipc.new_stream, compression=None):
    table, sink = pyarrow.Table.from_pylist(rows), pyarrow.BufferOutputStream()
    options = pyarrow.ipc.IpcWriteOptions(compression=compression)
    with new_writer(sink, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=280)
    return sink.getvalue().to_pybytes()


def packed(text, encoding="utf-8"):
    return pyarrow.compress(text.encode(encoding), "zstd", asbytes=True)


def with_long_window(text):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(text.encode()) + compressor.flush()


SKIPPED_FRAME = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"
FILES = {
    "stream.arrow": lambda: arrow(ROWS),
    "FILE.ARROW": lambda: arrow(ROWS, pyarrow.ipc.new_file),
    "lz4.feather": lambda: arrow(ROWS, pyarrow.ipc.new_file, "lz4"),
    "misnamed.parquet": lambda: arrow(ROWS),
    "file.arrow.gz": lambda: gzip.compress(arrow(ROWS, pyarrow.ipc.new_file)),
    "titles.arrow": lambda: arrow([{k.title(): v for k, v in row.items()} for row in ROWS]),
    "a.jsonl.zst": lambda: packed(json_lines(ROWS)),
    "A.JSONL.ZSTD": lambda: packed(json_lines(ROWS).replace("\n", "\r\n"), "utf-16"),
    "array.json.zst": lambda: packed(json.dumps(ROWS, indent=1), "utf-8-sig"),
    "frames.jsonl.zst": lambda: b"".join(SKIPPED_FRAME + packed(json_lines([r])) for r in ROWS),
    "long.jsonl.zst": lambda: with_long_window(json_lines(ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_a_folder_gives_the_tokens_of_the_clean_one(bench, name):
    bench.write(FILES[name](), f"set/{name}")
    assert bench.source(str(bench.folder / "set")).fingerprint == bench.source(ROWS).fingerprint


@pytest.mark.parametrize("name", ["stream.arrow", "FILE.ARROW", "a.jsonl.zst"])
def test_a_cut_off_file_is_named(bench, name):
    path = bench.write(FILES[name]()[:-40], name)
    with pytest.raises(UserError, match=f"{name}.*cannot be read"):
        bench.source(path)


def test_a_damaged_offset_in_an_arrow_file_is_refused(bench):
    content = arrow([{"text": "a" * 77}, {"text": "b"}])
    offsets = b"\0\0\0\0" + b"M\0\0\0" + b"N\0\0\0"
    path = bench.write(content.replace(offsets, b"\0\0\0\0\0\0\0\x7fN\0\0\0"), "a.arrow")
    with pytest.raises(UserError, match=r"a\.arrow: cannot be read as Arrow"):
        bench.source(path, sft=False)


@pytest.mark.parametrize("container", ["arrow", "parquet"])
def test_columns_of_one_name_are_refused_only_where_they_would_be_read(bench, container):
    def shown(*names):
        table, path = pyarrow.table([["a"]] * len(names), names), bench.folder / f"a.{container}"
        writer = pyarrow.ipc.new_file if container == "arrow" else pyarrow.parquet.ParquetWriter
        with writer(path, table.schema) as file:
            file.write_table(table)
        return bench.shown(str(path), sft=False)

    assert shown("", "text", "") == ["a<|end|>"]
    with pytest.raises(UserError, match=f"a.{container}: there are two columns named text"):
        shown("text", "text")
    with pytest.raises(UserError, match=r"row 1: the row has the fields .*Title.*needs one of"):
        shown("Title", "", "")


def test_a_stray_nul_does_not_turn_a_short_file_into_utf_16(bench):
    path = bench.write(packed("Café\0\nTwo\n"), "a.txt.zst")
    assert bench.shown(path, sft=False) == ["Café\0<|end|>", "Two<|end|>"]


def test_a_bad_row_is_named_by_its_number(bench):
    path = bench.write(arrow([*ROWS, alpaca("q", None)]), "a.arrow")
    with pytest.raises(UserError, match=r"a\.arrow, row 301: field output"):
        bench.source(path)


def test_a_saved_dataset_is_read_without_the_caches_that_map_left(bench):
    datasets = pytest.importorskip("datasets")
    folder = bench.folder / "set"
    datasets.Dataset.from_list(ROWS).save_to_disk(folder, num_shards=3)
    datasets.load_from_disk(folder).map(lambda row: {"output": "other"})
    assert list(folder.glob("cache-*.arrow"))
    state = folder / "state.json"
    state.write_bytes(codecs.BOM_UTF8 + state.read_bytes().replace(b"\n", b"\r\n"))
    for path in (folder, bench.folder / "se*"):
        assert bench.source(str(path)).fingerprint == bench.source(ROWS).fingerprint
    (folder / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(UserError, match=r"lacks data-00001-of-00003\.arrow"):
        bench.source(str(folder))


def test_a_saved_dataset_dict_gives_each_split_to_its_part(bench):
    datasets = pytest.importorskip("datasets")
    names = ("train", "valid", "test", "unsupervised")
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in names}
    datasets.DatasetDict(splits).save_to_disk(folder := bench.folder / "set")
    assert parts_of(bench, folder) == {
        "train": ["train"],
        "validation": ["valid"],
        "test": ["test"],
    }
    parts = parts_of(bench, folder, "dataset.parts.train=[train,unsupervised]")
    assert parts["train"] == ["train", "unsupervised"]
    assert parts_of(bench, folder / "test") == {"train": ["test"]}


def test_turns_that_the_library_stored_as_json_are_decoded(bench):
    datasets = pytest.importorskip("datasets")
    rows = [{"messages": [user("a"), assistant("b", loss=False), user("c"), assistant("d")]}]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(rows, features=features).save_to_disk(bench.folder / "set")
    assert bench.shown(str(bench.folder / "set")) == bench.shown(rows)
