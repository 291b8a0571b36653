"""Which code, command, devices and data made a run: an entry for each of its starts."""

import logging
import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.checkpoint.run_folder import read_record, write_record
from launcher.hiding import shown_override, without_secrets

PROVENANCE_NAME = "provenance.json"
REQUIRED = (
    "torch",
    "megatron-core",
    "hydra-core",
    "omegaconf",
    "pydantic",
    "transformers",
    "numba",
)
OPTIONAL = {
    "transformer-engine": "kernels on CUDA",
    "triton": "kernels on CUDA",
    "torch-npu": "train.device=npu; the npu extra",
    "hydra-submitit-launcher": "Slurm; the slurm extra",
    "tensorboard": "logging.tensorboard; the tensorboard extra",
    "wandb": "logging.wandb; the wandb extra",
    "mlflow": "logging.mlflow; the mlflow extra",
    "swanlab": "logging.swanlab; the swanlab extra",
    "bitsandbytes": "finetune.lora.base_precision=nf4; the nf4 extra",
    "s3fs": "s3:// in checkpoint.mirror and dataset.path; the s3 extra",
}
# Those whose release can change what a run computes.
COMPUTING = (
    "launcher",
    "torch",
    "megatron-core",
    "transformers",
    "transformer-engine",
    "triton",
    "torch-npu",
    "bitsandbytes",
)
GIT_SECONDS = 10

log = logging.getLogger(__name__)


@cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def package_versions() -> dict[str, str | None]:
    """None for a package that is not installed."""
    return {
        "launcher": _version("megatron-launcher") or "a checkout",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: _version(package) for package in (*REQUIRED, *OPTIONAL)},
    }


def _commit_of(folder: Path) -> str | None:
    """With "-dirty" after it if a tracked file has changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=GIT_SECONDS, check=True
        )
        return done.stdout.strip()
    return None


@cache
def _package_commit(module: str) -> str | None:
    """Only of a checkout. An installed package may lie inside some other repository."""
    spec = find_spec(module)
    root = (
        None
        if spec is None or not spec.origin
        else Path(spec.origin).parents[module.count(".") + 1]
    )
    return _commit_of(root) if root and (root / ".git").exists() else None


def own_command() -> list[str]:
    """Of a user's own script only the name, since we cannot tell its secrets from its settings."""
    program, *arguments = sys.argv or [""]
    if Path(program).parts[-2:] != ("launcher", "__main__.py"):
        return [without_secrets(program)]
    return ["python", "-m", "launcher", *(without_secrets(shown_override(a)) for a in arguments)]


def record_start(run_dir: Path, step: int, facts: dict[str, Any]) -> None:
    """`step` is the last one that is done. Warns if the last start had other code."""
    starts = (read_record(run_dir / PROVENANCE_NAME) or {}).get("starts", [])
    commits = {
        "launcher": _package_commit("launcher"),
        "megatron-core": _package_commit("megatron.core"),
        "working_directory": _commit_of(Path()),
    }
    now = datetime.now(UTC).isoformat(timespec="seconds")
    start = {"time": now, "step": step, "versions": package_versions(), "commits": commits, **facts}
    if step and starts and (changes := _changes(starts[-1], start)):
        log.warning("This run was last started with other code: %s.", "; ".join(changes))
    write_record(run_dir / PROVENANCE_NAME, {"starts": [*starts, start]})


def inherit_starts(parent: Path, run_dir: Path, step: int) -> None:
    """For a branch from that step: the starts that made its weights."""
    starts = (read_record(parent / PROVENANCE_NAME) or {}).get("starts", [])
    if earlier := [start for start in starts if start["step"] < step]:
        write_record(run_dir / PROVENANCE_NAME, {"starts": earlier})


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    pairs = {name: (before["versions"].get(name), now["versions"][name]) for name in COMPUTING}
    for name in ("launcher", "megatron-core"):
        pairs[f"{name}'s commit"] = before["commits"].get(name), now["commits"][name]
    return [
        f"{name} was {old or 'absent'}, and is {new or 'absent'}"
        for name, (old, new) in pairs.items()
        if old != new
    ]
