"""The state in checkpoints. Every rank writes its share, and one rename publishes them all."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from launcher.checkpoint.best import best_name, link_best
from launcher.checkpoint.mirror.index import local_index_version
from launcher.checkpoint.pruning import prune_checkpoints
from launcher.engine.parameters import Box
from launcher.engine.replicas import data_group_of
from launcher.errors import TrainingError
from launcher.files.atomic import flush_to_disk
from launcher.optim.update import Updater
from launcher.store.manifest import (
    Manifest,
    note_saved_step,
    write_manifest,
)
from launcher.store.tensors import CheckpointReader, write_pieces
from launcher.train.state.local_model import LocalModel

log = logging.getLogger(__name__)


def state_section(state_key: str) -> str:
    """The section of a checkpoint that holds this key of the optimizer's state."""
    return "ema_model" if state_key == "ema_params" else f"optimizer/{state_key}"


def _names_by_section(updater: Updater) -> dict[str, list[str]]:
    """The parameters of all ranks that have state in each section."""
    names: dict[str, list[str]] = {}
    for name, rule in updater.rules.items():
        for key in rule.state_keys:
            names.setdefault(state_section(key), []).append(name)
    return names


class Saver:
    """All ranks call its methods together."""

    def __init__(self, run_dir: Path, state: LocalModel, updater: Updater) -> None:
        self.root = run_dir / "checkpoints"
        self.state, self.updater, self.rank = state, updater, state.rank
        self.options = state.config.checkpoint
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: tuple[Manifest, Future[dict[str, dict[str, Any]]]] | None = None
        self._has_surplus = True
        # Whether the last pruning had to leave a checkpoint, and what the mirror held by then.
        self._awaits_copy = False
        self._copied: tuple[int, int] | None = None

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending[1].done()

    def save(self, step: int, total_steps: int, progress: dict[str, Any]) -> None:
        self.publish()
        pieces = self.rank.together(lambda: self._pieces(step))
        partial = self._partial_folder(step)
        self._on_first_rank(step, lambda: self._make_partial_folder(partial))
        sections = {"model": self.state.saved_names} | _names_by_section(self.updater)
        shapes = {
            f"{section}/{name}": self.state.full_shapes[name]
            for section, names in sections.items()
            for name in names
        }
        config = self.state.config.model_dump(mode="json")
        if (origin := self.state.origin).source.kind == "run":
            config["checkpoint"]["init_from"] = origin.first_place or origin.source.path
        manifest = Manifest(step, total_steps, config, progress, shapes, {})
        if self.options.async_save:
            writing = self._writer.submit(write_pieces, partial, self.rank.index, pieces)
            self._pending = manifest, writing
        else:
            # In this thread, which has the device: one file's tensors leave it at a time.
            self._finish(manifest, lambda: write_pieces(partial, self.rank.index, pieces))

    def publish(self) -> None:
        """Wait for the checkpoint that is being written, if any, and make it visible."""
        if self._pending is not None:
            (manifest, writing), self._pending = self._pending, None
            self._finish(manifest, writing.result)

    def _finish(self, manifest: Manifest, write: Callable[[], dict[str, dict[str, Any]]]) -> None:
        written = self.rank.together(lambda: self._guarded(manifest.step, write))
        files = {
            name: facts for part in self.rank.gather_json(written) for name, facts in part.items()
        }
        self._on_first_rank(manifest.step, lambda: self._rename(replace(manifest, files=files)))
        self._has_surplus = True

    def prune(self) -> None:
        """Within a run, call it only once the newest weights have given a finite loss."""
        if self.rank.index > 0 or not (self._has_surplus or self._awaits_copy):
            return
        copied = local_index_version(self.root.parent)
        if self._has_surplus or copied != self._copied:
            self._awaits_copy = prune_checkpoints(self.root.parent, self.options)
        self._has_surplus, self._copied = False, copied

    def close(self) -> None:
        self._writer.shutdown()

    def _pieces(self, step: int) -> dict[str, list[Box]]:
        pieces = {}
        shards = [shard for shard in self.state.shards if shard.counted]
        if shards and not torch.stack([s.weight.sum() for s in shards]).isfinite().all():
            raise TrainingError(f"step {step}: the weights are not finite, so they were not saved.")
        for shard in shards:
            states = self.updater.state[shard.name].items()
            tensors = {"model": shard.weight} | {state_section(k): v for k, v in states}
            for section, values in tensors.items():
                pieces[f"{section}/{shard.name}"] = shard.boxes(self._held(values))
        for entry in self.state.table:
            if entry.tensor.is_buffer and not entry.is_replica and data_group_of(entry).rank() == 0:
                pieces[f"model/{entry.name}"] = list(entry.pieces(self._held(entry.parameter)))
        return pieces

    def _held(self, values: torch.Tensor) -> torch.Tensor:
        """Training goes on under a background write, so that needs a copy."""
        return values.to("cpu", copy=True) if self.options.async_save else values

    def _partial_folder(self, step: int) -> Path:
        return self.root / f".step_{step}.partial"

    def _make_partial_folder(self, partial: Path) -> None:
        for leftover in self.root.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)

    def _rename(self, manifest: Manifest) -> None:
        partial = self._partial_folder(manifest.step)
        write_manifest(partial, manifest)
        flush_to_disk(partial)
        partial.rename(self.root / f"step_{manifest.step}")
        link_best(self.root.parent, best_name(manifest))
        flush_to_disk(self.root)
        note_saved_step(self.root.parent, manifest.step)
        flush_to_disk(self.root.parent)
        log.debug("Saved step %d.", manifest.step)

    def _on_first_rank(self, step: int, work: Callable[[], None]) -> None:
        self.rank.together(lambda: self._guarded(step, work) if self.rank.index == 0 else None)

    def _guarded(self, step: int, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (OSError, SafetensorError) as error:
            shutil.rmtree(self._partial_folder(step), ignore_errors=True)
            raise TrainingError(
                f"step {step}: the checkpoint could not be written to {self.root}: {error}. "
                "Earlier checkpoints are untouched."
            ) from error


def load_optimizer_state(reader: CheckpointReader, state: LocalModel, updater: Updater) -> None:
    """Reads this rank's shards of it, unless the checkpoint is of another optimizer."""
    saved_name, options = reader.manifest.config["optimizer"]["name"], updater.options
    lacking = {
        section
        for section, names in _names_by_section(updater).items()
        if not all(f"{section}/{name}" in reader for name in names)
    }
    # Another algorithm's state can have the same key and another meaning.
    if saved_name != options.name or lacking - {"ema_model"}:
        if state.rank.index == 0:
            log.warning("The optimizer has changed, so its state starts anew.")
        return
    if lacking and state.rank.index == 0:
        log.warning("The checkpoint has no EMA, so it starts from the checkpoint's weights.")
    for shard in state.shards:
        for key, values in updater.state[shard.name].items():
            if (section := state_section(key)) not in lacking:
                for piece in shard.boxes(values):
                    piece.values.copy_(reader.read_box(f"{section}/{shard.name}", piece.box))
    updater.update_count = reader.manifest.progress["updates"]
