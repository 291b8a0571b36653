"""The real client, against a hub on loopback."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from huggingface_hub import constants

from launcher.errors import UserError
from launcher.files import hub_download
from launcher.files.hub import model_folder, tokenizer_folder
from launcher.weights.huggingface.entries import weight_files
from tests.support.hub import FIRST_COMMIT, MODEL, SECOND_COMMIT, serving

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    served = tmp_path / "served"
    served.mkdir()
    for name in (*FILES, "pytorch_model.bin"):
        (served / name).write_text(name)
    (served / "model.safetensors").write_bytes(bytes(1 << 20))
    monkeypatch.chdir(tmp_path)
    with serving(served, tmp_path / "home") as hub:
        hub.use_in_this_process(monkeypatch)
        yield hub


def cache_by_hand(hub, names):
    """As an older client leaves it: the files, and no list of what else there is."""
    repository = hub_download.repository_folder(MODEL)
    snapshot = repository / "snapshots" / FIRST_COMMIT
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(FIRST_COMMIT)
    for name in names:
        shutil.copy(hub.folder / name, snapshot)


def downloading_processes():
    children = (child for child in psutil.Process().children() if child.status() != "zombie")
    return [child for child in children if hub_download.__name__ in child.cmdline()]


def test_a_local_folder_wins_over_the_hub(hub, tmp_path):
    (tmp_path / "acme/small").mkdir(parents=True)
    assert model_folder("acme/small", "model.path", ["*"]).resolve() == tmp_path / "acme/small"
    assert not hub.requests


@pytest.mark.parametrize("path", ["./gone", "../gone", "/no/where", "a/b/c", "my model", "x" * 300])
def test_a_missing_local_path_is_refused_without_the_network(hub, path):
    with pytest.raises(UserError, match=r"^tokenizer\.path: "):
        model_folder(path, "tokenizer.path", ["config.json"])
    assert not hub.requests


def test_a_file_is_not_taken_for_a_hub_id(hub, tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UserError, match="is a file"):
        model_folder("model.safetensors", "model.path", ["config.json"])


def test_the_hub_is_asked_once_even_when_an_optional_file_does_not_exist(hub):
    model_folder(MODEL, "model.path", ["tokenizer.*", "merges.txt"])
    hub.requests.clear()
    folder = model_folder(MODEL, "model.path", ["tokenizer.*", "merges.txt"])
    assert [path.name for path in folder.iterdir()] == ["tokenizer.json"]
    assert not hub.requests


@pytest.mark.slow
def test_weights_come_from_the_revision_that_gave_the_config(hub):
    model_folder(MODEL, "model.path", ["config.json"])
    hub.main = SECOND_COMMIT
    [file] = weight_files(MODEL)
    assert file.parent.name == FIRST_COMMIT and file.stat().st_size == 1 << 20
    assert hub.downloads() == ["config.json", "model.safetensors"]


@pytest.mark.slow
def test_a_file_deleted_from_the_cache_is_fetched_again(hub):
    (model_folder(MODEL, "model.path", ["*.json"]) / "config.json").unlink()
    assert (model_folder(MODEL, "model.path", ["*.json"]) / "config.json").exists()


@pytest.mark.slow
def test_a_file_that_was_out_of_reach_is_not_taken_for_absent(hub, monkeypatch):
    model_folder(MODEL, "model.path", ["config.json", "tokenizer*.json"])
    for is_offline in (True, False):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        folder = tokenizer_folder(MODEL, "tokenizer.path")
        assert (folder / "chat_template.jinja").exists() != is_offline


def test_a_whole_model_in_an_older_clients_cache_needs_no_hub(hub):
    cache_by_hand(hub, [*FILES[:3], "model.safetensors"])
    assert weight_files(MODEL)[0].parent == tokenizer_folder(MODEL, "tokenizer.path")
    assert not hub.requests


@pytest.mark.slow
def test_a_part_of_a_tokenizer_in_an_older_clients_cache_is_completed(hub):
    cache_by_hand(hub, FILES[:3])
    assert (tokenizer_folder(MODEL, "tokenizer.path") / "chat_template.jinja").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fetch",
    [
        "import sys; from huggingface_hub.cli.hf import main; "
        "sys.argv[1:] = ['download', M]; main()",
        "import transformers as t; t.AutoTokenizer.from_pretrained(M); "
        "t.AutoModelForCausalLM.from_pretrained(M)",
    ],
    ids=["hf download", "transformers"],
)
def test_a_model_that_another_program_cached_needs_no_hub(hub, fetch):
    from tests.weights.huggingface.models import save_model

    shutil.rmtree(hub.folder)
    save_model(hub.folder, "qwen2")
    # It matches a tokenizer's patterns, but transformers leaves it.
    (hub.folder / "original").mkdir()
    (hub.folder / "original/tokenizer.model").touch()
    subprocess.run([sys.executable, "-c", f"M = {MODEL!r}; {fetch}"], check=True)
    hub.requests.clear()
    for name in ("config.json", "generation_config.json"):
        assert (model_folder(MODEL, "model.path", [name]) / name).exists()
    assert (tokenizer_folder(MODEL, "tokenizer.path") / "chat_template.jinja").exists()
    assert all(file.exists() for file in weight_files(MODEL))
    assert not hub.requests


def test_offline_an_uncached_model_is_refused_at_once(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"^model\.path: acme/small .*HF_HUB_OFFLINE"):
        weight_files(MODEL)
    cache_by_hand(hub, FILES)
    with pytest.raises(UserError, match=r"no safetensors of acme/small, and HF_HUB_OFFLINE"):
        weight_files(MODEL)
    assert not hub.requests


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "said"),
    [
        (MODEL, 500, "could not be fetched from the hub: .*500"),
        (MODEL, "gated", "is gated"),
        ("acme/other", None, "neither a folder nor a model"),
    ],
)
def test_a_failed_download_names_the_key_and_the_cause(hub, name, fault, said):
    hub.fault = fault
    with pytest.raises(UserError, match=rf"^model\.path: {name} .*{said}[^\n]*$"):
        model_folder(name, "model.path", ["config.json"])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["silent", "stalls"])
def test_a_silent_hub_is_given_up_once_and_nothing_is_left(hub, monkeypatch, fault):
    monkeypatch.setenv("LAUNCHER_HUB_TIMEOUT", "6")
    hub.fault = fault
    for is_first in (True, False):
        hub.requests.clear()
        with pytest.raises(UserError, match=r"^model\.path: acme/small .*no data came for 6 s"):
            weight_files(MODEL)
        assert bool(hub.requests) == is_first
    assert not downloading_processes()
    assert not list(hub.home.rglob("*.*.incomplete")) + list(hub.home.rglob("*.safetensors"))


@pytest.mark.slow
def test_a_slow_download_is_not_silence_for_its_owner_or_for_one_who_waits(hub, monkeypatch):
    monkeypatch.setenv("LAUNCHER_HUB_TIMEOUT", "6")
    hub.seconds_for_weights = 9
    with ThreadPoolExecutor() as pool:
        for [file] in pool.map(weight_files, [MODEL] * 2):
            assert os.path.getsize(file) == 1 << 20
    assert hub.downloads() == ["model.safetensors"]


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_wrong_timeout_is_named(hub, monkeypatch, value):
    monkeypatch.setenv("LAUNCHER_HUB_TIMEOUT", value)
    with pytest.raises(UserError, match=r"^LAUNCHER_HUB_TIMEOUT: "):
        weight_files(MODEL)
