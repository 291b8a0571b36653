"""Training runs, and what they leave behind. The probes reach the engine's loop only here."""

import json
import math
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from launcher.engine.rank import Rank
from launcher.model.inputs.micro_batch import IGNORED_LABEL
from launcher.optim import kernels
from launcher.planning.flops import flops_per_token
from launcher.schema import Config
from launcher.store.manifest import find_checkpoint
from launcher.store.tensors import CheckpointReader
from launcher.train import session
from launcher.train.loop import Loop
from launcher.train.ranks.stopping import StopRequest
from launcher.train.state.local_model import LocalModel
from launcher.train.state.progress import Progress
from launcher.train.step.passes import Passes

# They fill a row of the packed run, and end where no kernel's block does.
SAMPLE_LENGTHS = (101, 37, 118)


def train(config: Config, rank: Rank) -> list[dict[str, Any]]:
    """The lines of a whole run's metrics.jsonl, on rank 0."""
    kernels.compile_small_updates()
    session.train(config, rank, StopRequest())
    if rank.index:
        return []
    lines = Path(str(config.run_dir), "metrics.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def take_steps(config: Config, rank: Rank) -> dict[str, Any]:
    """A run that writes nothing, because this model's checkpoint can take gigabytes."""
    kernels.compile_small_updates()
    synchronize, lines = torch.get_device_module(rank.device).synchronize, []
    with closing(session.open_rank_data(config, rank)) as data:
        state = LocalModel(config, rank)
        loop = Loop(state, data, Progress(data.fingerprint), Path(str(config.run_dir)))
        with closing(loop.saver):
            stream = data.train_steps(0)
            for step in range(1, data.total_steps + 1):
                started = time.perf_counter()
                totals, line = loop.train_step(step, next(stream))
                synchronize()
                lines.append(line | loop.advance(totals, time.perf_counter() - started))
    compiled = [each.compiled_layers for each in state.chunks if each.compiled_layers]
    outcomes = [outcome for each in compiled for outcome in each.outcomes()]
    return {"lines": lines, "compiled": outcomes, "flops_per_token": flops_per_token(config)}


def checkpoint_difference(config: Config, rank: Rank, first_run: str, second_run: str) -> float:
    """The largest difference between the newest checkpoints of two runs."""
    first, second = (
        CheckpointReader(*find_checkpoint(Path(run))) for run in (first_run, second_run)
    )
    if first.manifest.shapes != second.manifest.shapes:
        return math.inf
    largest = [(first.read(key) - second.read(key)).abs().max() for key in first.manifest.shapes]
    return float(torch.stack(largest).max())


def change_by_other_samples(config: Config, rank: Rank) -> dict[str, float]:
    """How far a sample's loss moves when the others in its row are replaced."""
    passes, lengths = Passes(LocalModel(config, rank)), torch.tensor(SAMPLE_LENGTHS)
    segment_ids = torch.repeat_interleave(lengths)[None] + 1
    generator = torch.Generator().manual_seed(config.train.seed)
    tokens, other_tokens, labels = torch.randint(256, (3, *segment_ids.shape), generator=generator)

    def change(sample: int, segments: torch.Tensor) -> float:
        is_own = segment_ids == sample
        batch = {
            "labels": labels.masked_fill(~is_own, IGNORED_LABEL),
            "position_ids": torch.cat([torch.arange(length) for length in SAMPLE_LENGTHS])[None],
            "lengths": lengths.sum()[None],
            "segment_ids": segments,
        }
        before, after = (
            passes.evaluate([batch | {"input_ids": ids}]).loss_sum
            for ids in (tokens, tokens.where(is_own, other_tokens))
        )
        return abs(after - before)

    samples = range(1, len(SAMPLE_LENGTHS) + 1)
    return {
        "kept_apart": sum(change(sample, segment_ids) for sample in samples),
        "together": sum(change(sample, torch.ones_like(segment_ids)) for sample in samples),
    }
