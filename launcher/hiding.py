"""Keeps secrets out of all that is shown, stored for others to read, or sent.

No name tells a secret from a setting, so a variable's value is hidden unless it is known to be a
setting.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"
# The settings of the libraries that a run uses.
SETTING_NAME = re.compile(
    r"(OMP|MKL|KMP|MALLOC|NCCL|HCCL|GLOO|UCX|FI|CUDA|CUBLAS|CUDNN|NVTE|ASCEND|NPU|TRITON)_\w+"
    r"|(PY)?TORCH\w+|PYTHON\w+|(LD_LIBRARY_)?PATH|TMPDIR|XDG_CACHE_HOME|TOKENIZERS_PARALLELISM"
    r"|HF_(HOME|HUB_CACHE|ENDPOINT)"
    r"|WANDB_(MODE|PROJECT|ENTITY|NAME|RUN_ID|RUN_GROUP|JOB_TYPE|TAGS|DIR)"
)
SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASS|KEY|CREDENTIAL|AUTH(?!OR)", re.IGNORECASE)
SWITCH = re.compile(r".{0,3}|true|false", re.IGNORECASE)
# The user and password in a URL. A password may itself hold an @, and an S3 key a /.
URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s'\":]+:(?!\d+/)[^\s'\",]+|[^/\s'\"]+)@")
# As in a signed URL.
URL_QUERY = re.compile(r"(://[^\s'\"?]*)\?[^\s'\",\]]*=[^\s'\",\]]*")
# A shorter value turns up in text by chance, and replacing it would garble that.
SHORTEST_IN_TEXT = 8

# Value to name, for each variable that a config of this process has held.
_given: dict[str, str] = {}


def is_private(name: str, value: str) -> bool:
    if SWITCH.fullmatch(value):
        return False
    is_suspect = SECRET_NAME.search(name) or re.search(r"@|\?.*=|://[^/]*/.", value)
    return bool(is_suspect) or not SETTING_NAME.fullmatch(name)


def private_variables(variables: Mapping[str, Any]) -> dict[str, str]:
    """Those whose values must be hidden, and are not yet."""
    texts = {str(name): str(value) for name, value in variables.items() if value != HIDDEN}
    return {name: text for name, text in texts.items() if is_private(name, text)}


def with_hidden_variables(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's values as others may see them."""
    if not isinstance(variables := config.get("env"), Mapping):
        return dict(config)
    return {**config, "env": {**variables, **dict.fromkeys(private_variables(variables), HIDDEN)}}


def shown_override(line: str) -> str:
    """A command line's `key=value` as others may see it."""
    key, _, value = line.partition("=")
    section, _, name = key.lstrip("+~").removeprefix("hydra.job.").partition(".")
    if section in ("env", "env_set") and is_private(name, value.strip("'")):
        return f"{key}={HIDDEN}"
    return URL_QUERY.sub(r"\1", URL_LOGIN.sub("", line))


def hide_in_text(variables: Mapping[str, Any]) -> None:
    """From now on, `without_secrets` also takes out the private ones of these values."""
    _given.update({value: name for name, value in private_variables(variables).items()})


def without_secrets(text: str) -> str:
    """A message can quote anything. A secret in it becomes $NAME, and a URL loses its login."""
    of_shell = {value: name for name, value in os.environ.items() if SECRET_NAME.search(name)}
    secrets = {value: name for value, name in (of_shell | _given).items() if value in text}
    for value in sorted(secrets, key=len, reverse=True):
        # A path is left, so that a command in the message can still be run.
        if len(value) >= SHORTEST_IN_TEXT and not os.path.exists(value):
            text = text.replace(value, f"${secrets[value]}")
    return URL_LOGIN.sub("", text)
