"""The address of a data set on the hub: hf://datasets/OWNER/NAME[@REVISION][/PATH]."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

NAME = r"\w[\w.-]*/\w[\w.-]*"
# As in the hub's own client, these revisions need no %2F for their slashes.
REVISION = r"refs/convert/\w+|refs/pr/\d+|[^/:]+"
ADDRESS = re.compile(rf"hf://datasets/({NAME})(?:@({REVISION}))?(?:/(.*))?", re.ASCII)
PIN = re.compile(rf"{NAME}@[^:]+:[0-9a-f]{{40}}", re.ASCII)


def is_hub_path(path: str) -> bool:
    return path.lower().startswith("hf://")


@dataclass(frozen=True)
class HubPath:
    repository: str
    revision: str
    # A file, a folder or a glob. Empty for the whole data set.
    inside: str

    @classmethod
    def parse(cls, path: str) -> Self:
        match = ADDRESS.fullmatch(path[:5].lower() + path[5:])
        if match is None or ".." in unquote(path).replace("@", "/").split("/"):
            raise ValueError(f"write {path} as hf://datasets/OWNER/NAME[@REVISION][/PATH]")
        return cls(match[1], unquote(match[2] or "main").strip("/"), (match[3] or "").strip("/"))

    def pin(self, commit: str) -> str:
        """An item of `dataset.commits`."""
        return f"{self.repository}@{self.revision}:{commit}"

    def commit_among(self, pins: Iterable[str]) -> str | None:
        start = self.pin("")
        return next((pin.removeprefix(start) for pin in pins if pin.startswith(start)), None)
