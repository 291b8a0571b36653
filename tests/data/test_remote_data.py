"""Data at an fsspec URL gives the tokens of the same files on disk."""

import json
import logging
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from launcher.cli.compose import compose_config
from launcher.data.batches.loader import open_data
from launcher.data.folders import remote
from launcher.data.storage.indexed import IndexedWriter
from launcher.errors import UserError
from launcher.launch.keys import with_absolute_paths
from launcher.planning.plan import missing_paths
from launcher.train.start.inputs import data_request
from launcher.train.start.same_data import input_digests


@pytest.fixture
def corpus(store, tmp_path, monkeypatch):
    """In the folder `corpus`, and under that name in the store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "REMEMBER_SECONDS", 0)
    Path("corpus/.hidden").mkdir(parents=True)
    for name in ("train-0", "train-1 é", "validation", ".hidden/train-2"):
        rows = (json.dumps({"text": f"{name} has line {n}"}) for n in range(40))
        Path(f"corpus/{name}.jsonl").write_text("\n".join(rows))
    for prefix in ("web_text_document", "web2_text_document"):
        with IndexedWriter(f"corpus/.hidden/{prefix}", "uint16") as writer:
            for number in range(100):
                writer.add(range(len(prefix), 30 + number))
    store.files.put("corpus", f"{store.url}/corpus", recursive=True)
    store.requests.clear()


def request_for(kind, path):
    given = [f"dataset={kind}", f"dataset.path={path}", "dataset.cache_dir=cache", "train.steps=2"]
    config = with_absolute_paths(compose_config([*given, "dataset.seq_length=16"]))
    assert not list(missing_paths(config))
    return data_request(config)


def content(kind, path, build=True):
    request = request_for(kind, path)
    return open_data(request, build=build).fingerprint, input_digests(request, may_fetch=build)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("kind", "path", "downloads"),
    [
        ("files", "corpus", 3),
        ("files", "corpus/train-0.jsonl", 1),
        ("files", "corpus/train-*.jsonl", 2),
        ("files", "corpus/.hidden/train-2.jsonl", 1),
        ("indexed", "corpus/.hidden/web", 2),
        ("indexed", "corpus/.hidden/web_text_document.bin", 2),
    ],
)
def test_a_url_is_read_as_the_same_path_on_disk(store, corpus, kind, path, downloads):
    on_disk = content(kind, path)
    assert content(kind, f"{store.url}/{path}") == on_disk
    fetched = [path for method, path in store.requests if method == "GET" and "corpus/" in path]
    assert len(fetched) == downloads
    store.requests.clear()
    # As the other ranks do.
    assert content(kind, f"{store.url}/{path}", build=False) == on_disk
    assert store.requests == []
    assert content(kind, f"file://{Path.cwd()}/{path}") == on_disk


@pytest.mark.slow
def test_the_cache_follows_the_store_and_stands_in_while_it_is_down(store, corpus, caplog):
    url = f"{store.url}/corpus"
    before = content("files", url)
    file = Path("corpus/train-0.jsonl")
    file.write_text(file.read_text().replace("has", "had"))
    store.files.put_file(str(file), f"{url}/{file.name}")
    Path("corpus/train-1 é.jsonl").unlink()
    store.files.rm(f"{url}/train-1 é.jsonl")
    assert before != (after := content("files", url)) == content("files", "corpus")
    with pytest.raises(UserError, match="found no file at s3"):
        content("files", f"{url}/other.jsonl")
    with pytest.raises(UserError, match=r"found no s3.*\.bin"):
        content("indexed", f"{url}/other")
    store.go_down()
    with caplog.at_level(logging.WARNING):
        assert content("files", url) == after
    assert "The cached files" in caplog.text
    with pytest.raises(UserError, match=r"dataset\.path: s3.* failed"):
        content("files", f"{url}/validation.jsonl")


@pytest.mark.slow
def test_a_name_in_the_store_cannot_lead_out_of_the_cache(store, corpus, tmp_path):
    bucket, key = store.url.removeprefix("s3://"), "corpus/../../../../train-out.jsonl"
    store.files.call_s3("put_object", Bucket=bucket, Key=key, Body=b'{"text": "out"}')
    assert content("files", f"{store.url}/corpus") == content("files", "corpus")
    assert not list(tmp_path.rglob("train-out.jsonl"))


@pytest.mark.slow
def test_a_file_is_read_over_http_and_a_web_page_is_refused(corpus):
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url, path = f"http://127.0.0.1:{server.server_port}", "corpus/train-0.jsonl"
        try:
            assert content("files", f"{url}/{path}") == content("files", path)
            for page in (url, f"{url}/corpus"):
                with pytest.raises(UserError, match="is a web page"):
                    content("files", page)
        finally:
            server.shutdown()
