"""The mirror's copying and restoring, on made-up checkpoints and a store that fails at will."""

import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.checkpoint.mirror.copying import Copier, MirrorTakenError
from launcher.checkpoint.pruning import prune_checkpoints, regular_checkpoints
from launcher.cli.compose import compose_config
from launcher.errors import ConfigError, UserError
from launcher.files.atomic import checksum
from launcher.files.remote import RemoteFolder, StoreError
from launcher.hiding import shown_override
from launcher.launch.mirror_start import meet_mirror
from launcher.options.checkpoint import CheckpointOptions
from launcher.store.manifest import (
    Manifest,
    checkpoint_folders,
    find_checkpoint,
    step_in_name,
    write_manifest,
)


@pytest.fixture(scope="module")
def without_flushing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


class FailingFolder(RemoteFolder):
    """The request with this number fails, before or after its effect. An upload is cut."""

    fails_in, has_effect = -1, False

    @contextmanager
    def _asking(self):
        self.fails_in -= 1
        if self.fails_in != 0 or self.has_effect:
            yield
        if self.fails_in == 0:
            raise StoreError("down")

    def upload(self, source, name):
        try:
            super().upload(source, name)
        except StoreError:
            if self.has_effect:
                Path(self._path(name)).write_bytes(source.read_bytes()[:3])
            raise


class Machine:
    def __init__(self, root, name, **options):
        self.run, url = root / name, f"file://{root}/mirror"
        self.options = CheckpointOptions(mirror=url, **{"keep": 1} | options)
        self.run.mkdir(exist_ok=True)
        meet_mirror(self.run, url, {}, lambda manifest, records: None)
        self.store = FailingFolder(url, "checkpoint.mirror")
        self.copier = Copier(self.run, self.store, self.options)

    @property
    def steps(self):
        return [step_in_name(folder) for folder in checkpoint_folders(self.run)]

    def save(self, by_clock=False, best=None):
        step = max(self.steps, default=0) + 1
        (folder := self.run / f"checkpoints/step_{step}").mkdir(parents=True)
        files = {}
        for name in ("a", "b"):
            size = (folder / name).write_text(f"{name} of step {step} in {self.run}")
            files[name] = {"bytes": size, "xxh3_128": checksum(folder / name)}
        progress = {"is_temporary": by_clock, "best": best and {"step": best}}
        config = {"checkpoint": {"keep": self.options.keep, "keep_best": True}}
        write_manifest(folder, Manifest(step, 99, config, progress, {}, files))
        with (self.run / "metrics.jsonl").open("a") as file:
            file.write(f"{step}\n")
        return step


@pytest.mark.slow
@pytest.mark.usefixtures("without_flushing")
@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 30), st.booleans(), st.booleans()), max_size=5))
def test_no_failure_loses_a_step_that_was_copied_or_pruned(failures):
    with tempfile.TemporaryDirectory() as scratch:
        root, safe_step = Path(scratch), 0
        machine = Machine(root, "run")
        for fails_in, has_effect, is_restarted in [(-1, False, False), *failures]:
            step = machine.save()
            machine.store.fails_in, machine.store.has_effect = fails_in, has_effect
            with suppress(StoreError):
                machine.copier.update()
                safe_step = step
            before = machine.steps
            prune_checkpoints(machine.run, machine.options)
            for pruned in set(before) - set(machine.steps):
                find_checkpoint(root / f"mirror/checkpoints/step_{pruned}")
            bare = Machine(root, "bare")
            restored = find_checkpoint(bare.run)[1].step
            assert restored >= safe_step
            lines = (bare.run / "metrics.jsonl").read_text().split()
            assert lines[:restored] == [str(n + 1) for n in range(restored)]
            shutil.rmtree(bare.run)
            if is_restarted:
                machine = Machine(root, "run")
        machine.store.fails_in = -1
        machine.copier.update()
        prune_checkpoints(machine.run, machine.options)
        machine.copier.update()
        assert [path.name for path in root.glob("mirror/checkpoints/*")] == [f"step_{step}"]


def test_the_mirror_keeps_by_the_runs_rules_what_a_restore_left_there(tmp_path):
    first = Machine(tmp_path, "first", keep=2, keep_every=2)
    for step in range(1, 6):
        first.save(by_clock=step == 5)
    first.copier.update()
    second = Machine(tmp_path, "second", keep=2, keep_every=2)
    assert second.steps == [5]
    second.save()
    prune_checkpoints(second.run, second.options)
    second.copier.update()
    assert list(map(step_in_name, checkpoint_folders(tmp_path / "mirror"))) == [6, 4, 2]


def test_the_earlier_of_two_writers_stops_and_prunes_nothing(tmp_path):
    first = Machine(tmp_path, "first")
    first.save()
    first.copier.update()
    second = Machine(tmp_path, "second")
    second.save()
    second.copier.update()
    first.save(), first.save()
    with pytest.raises(MirrorTakenError):
        first.copier.update()
    assert prune_checkpoints(first.run, first.options) and first.steps == [3, 2]
    assert "second" in (tmp_path / "mirror/checkpoints/step_2/a").read_text()


def test_a_damaged_checkpoint_is_not_copied_and_a_deleted_copy_is_made_again(tmp_path):
    machine = Machine(tmp_path, "run")
    machine.save()
    machine.copier.update()
    (tmp_path / "mirror/checkpoints/step_1/a").unlink()
    machine.save()
    file = machine.run / "checkpoints/step_2/b"
    file.write_text(file.read_text().upper())
    machine.copier.update()
    assert Machine(tmp_path, "bare").steps == [1]


@pytest.mark.parametrize("index", [{"records": {"../out": ""}}, {"checkpoints": 3}, {"url": None}])
def test_a_wrong_index_is_refused(tmp_path, index):
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror/mirror.json").write_text(
        json.dumps({"format_version": 1, "url": ""} | index)
    )
    with pytest.raises(UserError, match="is damaged"):
        Machine(tmp_path, "run")


@pytest.mark.parametrize("key", ["checkpoint.mirror", "dataset.path"])
@pytest.mark.parametrize(
    "url", ["s3://id:hunter/22@bucket/run", "s3://id:hunter22@bucket/a", "s3://b/a?sig=hunter22"]
)
def test_a_url_with_a_secret_is_refused_and_not_shown(key, url):
    with pytest.raises(ConfigError, match="a login or a query") as refusal:
        compose_config([f"{key}={url}"])
    assert "hunter" not in str(refusal.value) + shown_override(f"{key}={url}")


def test_the_newest_copy_always_comes_with_its_best(tmp_path):
    machine = Machine(tmp_path, "run")
    for _ in range(3):
        machine.save(best=1)
    assert [manifest.step for manifest in machine.copier.waiting()] == [1, 3, 2]
    machine.copier.update()
    machine.save(best=4)
    prune_checkpoints(machine.run, machine.options)
    assert machine.steps == [4]
    # As when step 4 is saved while step 3 is on its way.
    machine.copier.prune()
    assert Machine(tmp_path, "bare").steps == [3, 1]
    machine.copier.update()
    assert list(map(step_in_name, checkpoint_folders(tmp_path / "mirror"))) == [4]


@pytest.mark.parametrize(("best", "regular"), [(1, [6, 5, 3, 2]), (5, [6, 5, 3, 2, 1])])
def test_what_only_the_clock_or_the_best_has_left_is_not_averaged(tmp_path, best, regular):
    machine = Machine(tmp_path, "run", keep=2)
    for step in range(1, 7):
        machine.save(by_clock=step == 4, best=min(best, step))
    assert list(map(step_in_name, regular_checkpoints(machine.run))) == regular
