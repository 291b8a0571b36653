"""Checks both ways that the built model and its weights belong together."""

import logging
import re
import shlex
from collections.abc import Collection

from launcher.errors import UserError, first_few
from launcher.families.description import MTP_LAYERS
from launcher.schema import Config

log = logging.getLogger(__name__)


def check_nothing_is_missing(config: Config, built: Collection[str]) -> None:
    """A `model.spec` may leave described tensors out. Anything else that does is a fault."""
    missing = [name for name in config.description.tensors if name not in built]
    if missing and config.model.spec is None:
        raise UserError(
            f"model: the config calls for {first_few(missing)}, but the built layers have no such "
            "tensor."
        )


def check_nothing_is_unused(
    config: Config, built: Collection[str], trained: Collection[str], source: str
) -> None:
    """`trained` are the tensors that `source` holds."""
    allowed = config.checkpoint.allow_unused or ()
    unused = sorted(name for name in trained if name not in built)
    # Layers beyond `model.mtp.num_layers` are left out on request.
    patterns = (*allowed, rf"^{MTP_LAYERS}\.") if config.model.mtp else allowed
    if refused := [name for name in unused if not any(re.search(each, name) for each in patterns)]:
        # One pattern serves every layer and expert.
        endings = dict.fromkeys(re.split(r"\.\d+\.", name)[-1] for name in refused)
        override = f"checkpoint.allow_unused=[{','.join([*map(_quoted, allowed), *endings])}]"
        raise UserError(
            f"model: the layers have no place for {first_few(refused)} of {source}, so what was "
            f"learned there would be lost. To leave them out, add {shlex.quote(override)}"
        )
    if unused:
        log.warning("Leaving out %s of %s.", first_few(unused), source)


def _quoted(pattern: str) -> str:
    return pattern if re.fullmatch(r"[\w.]+", pattern) else f'"{pattern}"'
