"""The address of a file or folder in a store that fsspec reads, such as s3://bucket/runs/a."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from launcher.options.hub_path import is_hub_path

SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]*://")


def is_store_url(path: str) -> bool:
    return SCHEME.match(path) is not None and not is_hub_path(path)


def checked_store_url(url: str) -> str:
    """No message quotes it, as it may hold a secret."""
    scheme, _, path = url.partition("://")
    if re.search(r"[@?]", path):
        raise ValueError(
            "a URL with a login or a query would be stored and shown. Give credentials as the "
            "store's client takes them, such as in AWS_ACCESS_KEY_ID"
        )
    if "::" in path or not path.strip("/") or {".", ".."} & set(path.split("/")):
        raise ValueError(f"write it as {scheme}://BUCKET/PATH, with no ::, . or .. in it")
    if scheme == "file" and not path.startswith("/"):
        raise ValueError("a file URL has three slashes, as in file:///mnt/backup/run")
    return url


def _mirror_url(url: Any) -> str:
    if not isinstance(url, str) or not is_store_url(url):
        raise ValueError("give a URL, such as s3://BUCKET/runs/NAME or file:///mnt/backup/NAME")
    checked_store_url(url)
    if re.search(r"[*\[\0]", url):
        raise ValueError("it names one folder, so it cannot hold * or [")
    if url.startswith(("memory://", "http://", "https://")):
        raise ValueError(
            "checkpoints cannot be stored at that kind of URL. For an S3 server of your own, "
            "write s3://BUCKET/PATH and set AWS_ENDPOINT_URL"
        )
    return url.rstrip("/")


MirrorUrl = Annotated[
    str, Field(json_schema_extra={"format": "path"}), BeforeValidator(_mirror_url)
]
