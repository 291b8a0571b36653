"""Imports Megatron quietly, with the patches that must be in place by then."""

import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from io import StringIO
from types import ModuleType
from typing import Any

import torch

from launcher.devices.extensions import broken_extensions
from launcher.engine.patching import apply_patches, undo_patches
from launcher.errors import first_line
from launcher.patches import Patch
from launcher.releases import NEWEST_TESTED, OLDEST_TESTED, megatron_release

# All of them now, because a patch reaches only the modules that are loaded.
MEGATRON_MODULES = (
    "megatron.core.models.common.embeddings.language_model_embedding",
    "megatron.core.models.common.language_module.language_module",
    "megatron.core.transformer.transformer_block",
    "megatron.core.distributed",
    "megatron.core.pipeline_parallel.schedules",
    "megatron.core.transformer.moe.moe_layer",
    "megatron.core.transformer.moe.experts",
    # For a user's spec.
    "megatron.core.transformer.dot_product_attention",
)
EXTENSION_ENTRY_POINTS = {
    "transformer_engine": "transformer_engine.pytorch",
    "apex": "apex.normalization",
}

log = logging.getLogger(__name__)


def import_megatron(patches: Sequence[Patch]) -> None:
    if not OLDEST_TESTED <= megatron_release() <= NEWEST_TESTED:
        log.warning(
            "megatron-core %d.%d is untested; %d.%d to %d.%d are.",
            *(*megatron_release(), *OLDEST_TESTED, *NEWEST_TESTED),
        )
    # torch_npu's redirection prints a banner, and switches all warnings back on.
    with warnings.catch_warnings(record=True):
        apply_patches(patch for patch in patches if patch.phase == "before")
    # Its warnings are about optional packages and settings that the user cannot act on here.
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r"\w+ was called without `pg_collection`", FutureWarning)
    # Megatron blames the caller, which is our subclass.
    warnings.filterwarnings("ignore", "SequentialMLP is deprecated", FutureWarning)
    # Torch has new names for two collectives that Megatron and older torch know by the old ones.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    temporary = [patch for patch in patches if patch.phase == "during"]
    apply_patches(temporary)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            for module in MEGATRON_MODULES:
                import_module(module)
    finally:
        undo_patches(temporary)
    apply_patches(patch for patch in patches if patch.phase == "after")


def hidden(name: str) -> None:
    """None in sys.modules makes the import raise ImportError."""


@cache
def imported_once(name: str) -> ModuleType:
    """For a module that wraps torch's functions as it is imported, which cannot be undone."""
    # `with torch.device(...)` lists torch's constructors at its first use. Were they wrapped by
    # then, it would know none of them, and leave every tensor on the CPU.
    with torch.device("meta"):
        torch.empty(0)
    return import_module(name)


def hidden_if_broken(name: str) -> ModuleType | None:
    if find_spec(name) is None:
        return None
    try:
        import_module(EXTENSION_ENTRY_POINTS[name])
    except Exception as error:
        log.warning("Training without %s, which fails to import: %r", name, error)
        broken_extensions[name] = first_line(error)
        for loaded in [module for module in sys.modules if module.startswith(f"{name}.")]:
            del sys.modules[loaded]
        return None
    return sys.modules[name]


def without_triton_kernels(name: str) -> ModuleType:
    """A module from which any name can be imported. Our layers call none of them."""

    def missing(attribute: str) -> Callable[..., Any]:
        if attribute.startswith("__"):
            raise AttributeError(attribute)

        def refuse(*arguments: Any, **options: Any) -> Any:
            raise ModuleNotFoundError(f"{name}.{attribute} needs triton")

        return refuse

    module = ModuleType(name)
    vars(module)["__getattr__"] = missing
    return module


def without_compiling(compile_function: Callable[..., Any]) -> Callable[..., Any]:
    def unchanged(function: Any = None, **options: Any) -> Any:
        return unchanged if function is None else function

    return unchanged
