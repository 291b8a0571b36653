from fnmatch import fnmatch

import huggingface_hub
import pytest

from launcher.errors import UserError
from launcher.store.hub import model_folder


class FakeHub:
    """Stands in for the client, and fills a cache as it does."""

    def __init__(self, cache):
        self.repository = cache / "models--acme--small"
        self.files = ["config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin"]
        self.main, self.requests, self.error = "first", 0, None
        self.is_offline = False

    def list_files(self, hub_id, revision):
        if self.is_offline:
            raise ConnectionError
        return self.files

    def download(self, hub_id, revision, allow_patterns):
        self.requests += 1
        if self.error:
            raise self.error
        snapshot = self.repository / "snapshots" / (revision or self.main)
        snapshot.mkdir(parents=True, exist_ok=True)
        if revision is None:
            (self.repository / "refs").mkdir(exist_ok=True)
            (self.repository / "refs" / "main").write_text(self.main)
        for name in () if self.is_offline else self.files:
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).touch()
        return str(snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    return hub


def test_a_local_folder_wins_over_the_hub(hub, tmp_path):
    (tmp_path / "acme/small").mkdir(parents=True)
    assert model_folder("acme/small", "model.path", ["*"]).resolve() == tmp_path / "acme/small"
    assert hub.requests == 0


@pytest.mark.parametrize("path", ["./gone", "../gone", "/no/where", "a/b/c", "my model", "x" * 300])
def test_a_missing_local_path_is_refused_without_the_network(hub, path):
    with pytest.raises(UserError, match=r"^tokenizer\.path: "):
        model_folder(path, "tokenizer.path", ["config.json"])
    assert hub.requests == 0


def test_a_file_is_not_taken_for_a_hub_id(hub, tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UserError, match="is a file"):
        model_folder("model.safetensors", "model.path", ["config.json"])


def test_the_hub_is_asked_once_even_when_an_optional_file_does_not_exist(hub):
    for _ in range(2):
        folder = model_folder("acme/small", "model.path", ["tokenizer.*", "merges.txt"])
    assert [path.name for path in folder.iterdir()] == ["tokenizer.json"]
    assert hub.requests == 1


def test_weights_come_from_the_revision_that_gave_the_config(hub):
    model_folder("acme/small", "model.path", ["config.json"])
    hub.main = "second"
    folder = model_folder("acme/small", "model.path", ["*.safetensors"])
    assert folder.name == "first" and (folder / "model.safetensors").exists()


def test_a_file_deleted_from_the_cache_is_fetched_again(hub):
    (model_folder("acme/small", "model.path", ["*.json"]) / "config.json").unlink()
    assert (model_folder("acme/small", "model.path", ["*.json"]) / "config.json").exists()


def test_a_file_that_was_out_of_reach_is_not_taken_for_absent(hub):
    model_folder("acme/small", "model.path", ["config.json"])
    for is_offline in (True, False):
        hub.is_offline = is_offline
        folder = model_folder("acme/small", "model.path", ["config.json", "tokenizer.json"])
        assert (folder / "tokenizer.json").exists() != hub.is_offline


def test_a_failed_download_names_the_key_and_the_cause(hub):
    hub.error = ConnectionError("no route\nlong advice")
    with pytest.raises(UserError, match=r"^model\.path: acme/small .*no route$"):
        model_folder("acme/small", "model.path", ["config.json"])
