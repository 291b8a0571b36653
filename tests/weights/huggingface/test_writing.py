import errno
import json

import pytest
import torch
from safetensors.torch import load_file

from launcher.errors import TrainingError, UserError
from launcher.weights.huggingface.writing import new_folder, write_shards


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_shards_keep_to_their_size_and_the_index_finds_every_tensor(tmp_path):
    tensors = {f"t{index}": torch.randn(size) for index, size in enumerate([40, 10, 10, 10, 5])}
    write_shards(tmp_path, tensors.items(), shard_bytes=80)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 300
    assert [file[6:20] for file in index["weight_map"].values()] == [
        f"0000{number}-of-00003" for number in (1, 2, 2, 3, 3)
    ]
    for name, file in index["weight_map"].items():
        assert torch.equal(load_file(tmp_path / file)[name], tensors[name])
        assert (tmp_path / file).stat().st_mode & 0o044 == tmp_path.stat().st_mode & 0o044


def test_a_folder_in_use_or_a_file_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target, overwrite in ((tmp_path, False), (tmp_path / "notes.txt", True)):
        with pytest.raises(UserError, match=str(target)), new_folder(target, overwrite):
            pass
    assert contents(tmp_path) == {"notes.txt": "mine"}


def test_overwriting_removes_the_old_model_and_nothing_else(tmp_path):
    old = ["config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    for name in (*old, "merges.txt", "adapter_config.json", "README.md"):
        (tmp_path / name).write_text("old")
    with new_folder(tmp_path, overwrite=True) as folder:
        (folder / "config.json").write_text("new")
    assert contents(tmp_path) == {"config.json": "new", "README.md": "old"}


@pytest.mark.parametrize("target", [".", "new"])
def test_a_full_disk_changes_nothing(tmp_path, target):
    (tmp_path / "config.json").write_text("old")
    with (
        pytest.raises(TrainingError, match="No space"),
        new_folder(tmp_path / target, overwrite=True) as folder,
    ):
        (folder / "config.json").write_text("new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert contents(tmp_path) == {"config.json": "old"}


def test_what_a_killed_export_left_does_not_block_the_next(tmp_path):
    (tmp_path / ".export.1.partial").mkdir()
    with new_folder(tmp_path, overwrite=False) as folder:
        (folder / "config.json").write_text("new")
    assert (tmp_path / "config.json").read_text() == "new"
