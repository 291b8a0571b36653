"""Tokens that change on disk in mid-run stop it, and a blend holds no file open."""

import os
import resource
import shutil
from pathlib import Path

import pytest

from launcher.data.preparing import prepare
from launcher.errors import TrainingError
from tests.data.support import alpaca, documents_seen, steps_of
from tests.launch.commands import SMALL, launch, started

TEXT = [{"text": f"document {number} " * 50} for number in range(40)]
CHATS = [alpaca(f"q{number}", "a" * 40) for number in range(200)]


def zero(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def cut(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("damage", "said"), [(zero, "written to"), (cut, "cut short")])
@pytest.mark.parametrize("kind", ["text", "index", "labels", "indexed"])
def test_a_damaged_file_stops_the_steps(bench, kind, damage, said, workers):
    source, options = (CHATS, {}) if kind == "labels" else (TEXT, {"sft": False})
    if kind == "indexed":
        source = prepare(str(bench.folder / "own"), bench.request(source, **options)).path
        options["name"] = "indexed"
    data = bench.open(source, workers=workers, **options)
    steps_of(data, 1)
    column = data.sources[0].labels or data.sources[0].tokens
    path = column.index_path if kind == "index" else column.data_path
    damage(path)
    with pytest.raises(TrainingError, match=f"^{path}: was {said}"):
        steps_of(data, 1)


def test_a_write_during_a_read_is_noticed(bench, monkeypatch):
    data = bench.open(CHATS)
    read = data.training[0].row

    def read_after_damage(*place):
        zero(data.sources[0].tokens.data_path)
        return read(*place)

    monkeypatch.setattr(data.training[0], "row", read_after_damage)
    with pytest.raises(TrainingError, match="was written to"):
        steps_of(data, 1)


def test_touching_deleting_and_replacing_do_no_harm(bench):
    expected = steps_of(bench.open(TEXT, sft=False), 3)
    data = bench.open(TEXT, sft=False)
    path = data.sources[0].tokens.data_path
    os.utime(path, (1, 1))
    assert steps_of(data, 1) == expected[:1]
    shutil.rmtree(bench.cache)
    assert steps_of(data, 2) == expected[:2]
    path.parent.mkdir(parents=True)
    path.write_text("another file")
    assert steps_of(data, 3) == expected


@pytest.mark.slow
def test_a_run_names_the_file_and_resumes_on_a_new_cache(bench):
    given = [*SMALL, "dataset=files", f"dataset.path={bench.write(TEXT)}", "run_dir=run"]
    given += [f"dataset.cache_dir={bench.cache}", "checkpoint.every=5", "schedule=const"]
    with started(bench.folder, *given, "train.steps=100000") as command:
        command.wait_for(lambda: list(bench.folder.glob("run/checkpoints/step_*/manifest.json")))
        [path] = bench.cache.glob("text-*/*.bin")
        zero(path)
        ended = command.ended()
    assert ended.status == 1 and f"Error: {path}: was written to" in ended.stderr
    assert "Traceback" not in ended.output
    step = max(int(p.name[5:]) for p in bench.folder.glob("run/checkpoints/step_*[0-9]"))
    assert "built again" in launch(bench.folder, "resume", "run", f"train.steps={step + 1}").output


@pytest.mark.slow
@pytest.mark.parametrize("sft", [False, True])
def test_a_blend_of_a_thousand_sources_within_1024_descriptors(bench, sft):
    rows = ([alpaca(str(n)) if sft else {"text": f"text {n}"}] for n in range(1000))
    paths = [bench.write(row, f"{n}.jsonl") for n, row in enumerate(rows)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        data = bench.open(paths, sft=sft, global_batch_size=1000, return_document_ids=True)
        seen = documents_seen(data, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(seen) == list(range(1000))


def test_open_data_holds_no_descriptor(bench):
    data = bench.open(TEXT, sft=False)
    steps_of(data, 1)
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert not [path for path in held if path.startswith(str(bench.cache))]
