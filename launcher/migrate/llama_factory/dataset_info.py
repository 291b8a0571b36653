"""An entry of dataset_info.json, as a path and the names of its columns."""

import os
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from launcher.data.chat.turns import ROLES
from launcher.data.readers import read_file
from launcher.data.readers.fields import MEDIA, Columns, is_empty
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions

DEFAULT_COLUMNS: dict[str, str | None] = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
# By form: our name for each of its columns.
_BESIDE = {name: name for name in ("system", "tools")}
OUR_COLUMNS = {
    "text": {"prompt": "text"},
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"}
    | {"history": "history", **_BESIDE},
    "sharegpt": {"messages": "conversations", **_BESIDE},
    "messages": {"messages": "messages", **_BESIDE},
}
TAG_ROLES = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
}
# The name of no column, for one that the files have and LLaMA-Factory passes over.
NOT_READ = "not_read"
PEEKED_ROWS = 1000


class DatasetEntry(BaseModel):
    """With LLaMA-Factory's defaults. If `columns` is given, no other column is read."""

    file_name: str | None = None
    hf_hub_url: str | None = None
    cloud_file_name: str | None = None
    formatting: str = "alpaca"
    ranking: bool = False
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: int | None = None
    columns: dict[str, str | None] = DEFAULT_COLUMNS
    tags: dict[str, str | None] = {}

    def path(self, folder: Path) -> str | None:
        """None for a script, or for a data set on another hub."""
        if self.hf_hub_url:
            return "/".join(filter(None, ["hf://datasets", self.hf_hub_url, self.folder]))
        if self.cloud_file_name:
            return self.cloud_file_name
        return self.file_name and os.path.abspath(folder / self.file_name)

    def form(self, stage: str) -> str:
        if stage == "pt" or self.formatting == "alpaca":
            return "text" if stage == "pt" else "alpaca"
        return "messages" if self.tags.get("role_tag") == "role" else "sharegpt"

    def our_columns(self, stage: str, filled: set[str]) -> dict[str, str]:
        """Our name to theirs. `filled` are the columns that its rows have."""
        names = OUR_COLUMNS[self.form(stage)]
        if self.ranking:
            names = {theirs: ours for theirs, ours in names.items() if theirs != "response"}
            names |= {"chosen": "chosen", "rejected": "rejected"}
        read = {ours: name for theirs, ours in names.items() if (name := self.columns.get(theirs))}
        unread = filled.intersection(names.values()) - {*read, *read.values()}
        return read | dict.fromkeys(sorted(unread), NOT_READ)

    def problem(self, stage: str, filled: set[str]) -> str | None:
        """Why its rows would not be read as in LLaMA-Factory."""
        tags = self.tags
        if media := [name for name in MEDIA if self.columns.get(name)]:
            return f"it has {media[0]}, and only text is trained"
        if self.formatting not in ("alpaca", "sharegpt", "openai"):
            return f"its formatting is {self.formatting}"
        if self.ranking != (stage in ("dpo", "rm")):
            return f"its ranking does not suit the stage {stage}"
        if self.num_samples is not None:
            return "num_samples draws rows at random. See dataset.weights and dataset.max_rows"
        if stage == "pt" and (self.formatting != "alpaca" or self.columns.get("query") in filled):
            return "a document is one column, named as columns.prompt"
        keys = tags.get("role_tag", "from"), tags.get("content_tag", "value")
        if keys not in (("from", "value"), ("role", "content")):
            return "a turn has the keys from and value, or role and content"
        odd = [tag for tag, role in TAG_ROLES.items() if ROLES.get(tags.get(tag) or role) != role]
        if tags.get("function_tag") not in (None, "function_call", "tool_call", "function"):
            odd.append("function_tag")
        return f"its {odd[0]} is not a role that the launcher knows" if odd else None


def filled_columns(path: str) -> set[str]:
    """Those of a local file's first rows. A fault in the file is for the run to report."""
    filled: set[str] = set()
    options = DatasetOptions()
    if os.path.isfile(path):
        records = read_file(Path(path), options, Columns(options, conversations=True))
        with suppress(UserError), closing(records):
            for record in islice(records, PEEKED_ROWS):
                if isinstance(row := record.value, dict):
                    filled |= {name for name, value in row.items() if not is_empty(value)}
    return filled
