"""A real S3 server on loopback, moto's, behind a switch that makes it fail."""

import logging
import os
import threading
import uuid

import pytest


class Store:
    """`refuses(method, path)` chooses the requests that fail."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self._s3 = DomainDispatcherApplication(lambda service: create_backend_app("s3"))
        self.refuses, self.requests = None, []
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": "dummy/secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def _serve(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        self.requests.append((method, path))
        if self.refuses is not None and self.refuses(method, path):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("500 Internal Server Error", [("Content-Length", "0")])
            return []
        return self._s3(request, respond)

    def go_down(self):
        self.refuses = lambda method, path: True

    def come_back(self):
        self.refuses = None

    def new_bucket(self):
        """`files` is the test's own client."""
        import s3fs

        self.come_back()
        self.files = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        self.url = f"s3://bucket-{uuid.uuid4().hex}"
        self.files.mkdir(self.url)
        self.requests.clear()

    def contents(self):
        return {name: self.files.cat_file(name) for name in self.files.find(self.url)}

    def close(self):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture(scope="session")
def _store_server():
    pytest.importorskip("moto")
    server = Store()
    yield server
    server.close()


@pytest.fixture
def store(_store_server, monkeypatch):
    """With an empty bucket at `store.url`. No client of this test can reach another server."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in _store_server.variables.items():
        monkeypatch.setenv(name, value)
    _store_server.new_bucket()
    return _store_server
