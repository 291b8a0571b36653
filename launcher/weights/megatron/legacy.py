"""Megatron's `torch` format: a file for each rank, with local names, numbers and shards."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import UserError
from launcher.files.megatron_folder import RANK_FILE_NAME
from launcher.weights.megatron.archive import Archive, SavedTensor
from launcher.weights.megatron.names import LayerNumbers, is_weight, our_name
from launcher.weights.megatron.pickles import blaming, entries, is_count, printable
from launcher.weights.megatron.saved import Shards, arguments_in, iteration_in, no_ema, not_floats

_EXPERT = re.compile(r"(.*\.mlp\.experts)\.([0-9]{1,9})\.(.*)")
_STACKED_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.weight([12])")
MOST_RANKS = 100_000


class _Rank(NamedTuple):
    """One of a pipeline stage's ranks that saved a file."""

    tensor: int
    expert: int
    # Which group of experts it has, and which shard of each of them.
    expert_group: int
    expert_shard: int


class LegacyCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        first = Archive(min(folder.glob(f"mp_rank_*/{RANK_FILE_NAME}")))
        with blaming(first.path):
            content = entries(first.content)
            self.arguments, self.iteration = arguments_in(content), iteration_in(content)
        self._tensor, self._stages, self._expert = (
            self._size(f"{split}_model_parallel_size", 1)
            for split in ("tensor", "pipeline", "expert")
        )
        self._ranks = self._ranks_of_a_stage()
        paths = [self._path(stage, rank) for stage in range(self._stages) for rank in self._ranks]
        if missing := [path for path in paths if not path.exists()]:
            more = f", as are {len(missing) - 1} more of its {len(paths)} files" * (
                len(missing) > 1
            )
            raise UserError(f"{missing[0]} is missing{more}.")

    def _size(self, name: str, default: int) -> int:
        size = self.arguments.get(name) or default
        if not is_count(size):
            raise UserError(f"{self.folder}: its {name} is impossible.")
        return int(size)

    def _ranks_of_a_stage(self) -> list[_Rank]:
        tensor, expert = self._tensor, self._expert
        shards = self._size("expert_tensor_parallel_size", tensor)
        if tensor * expert * self._stages > MOST_RANKS or tensor % shards:
            raise UserError(f"{self.folder}: Megatron saves no such layout in this format.")
        if self.arguments.get("moe_tp_extend_ep"):  # each tensor rank has whole experts of its own
            return [_Rank(n % tensor, n // tensor, n, 0) for n in range(tensor * expert)]
        return [
            _Rank(n % tensor, n // shards % expert, n // shards % expert, n % shards)
            for n in range(max(tensor, shards * expert))
        ]

    def _path(self, stage: int, rank: _Rank) -> Path:
        name = f"mp_rank_{rank.tensor:02}"
        name += f"_{stage:03}" * (self._stages > 1) + f"_{rank.expert:03}" * (self._expert > 1)
        return self.folder / name / RANK_FILE_NAME

    def shards(self, weights: str, num_experts: int) -> Shards:
        groups = 1 + max(rank.expert_group for rank in self._ranks)
        # (turn in the pipeline, stage) to name to shard number.
        chunks: dict[tuple[int, int], dict[str, dict[int, SavedTensor]]] = defaultdict(dict)
        for stage in range(self._stages):
            for rank in self._ranks:
                archive = Archive(self._path(stage, rank))
                with blaming(archive.path):
                    for turn, tensors in enumerate(self._chunks(archive, weights)):
                        placed = _placed(archive, tensors, rank, num_experts // groups)
                        for name, number, saved in placed:
                            chunks[turn, stage].setdefault(name, {}).setdefault(number, saved)
        shards: Shards = {}
        numbers = LayerNumbers()
        for place in sorted(chunks, key=self._order_of):
            for name, global_name in numbers.global_names(chunks[place]).items():
                found = chunks[place][name]
                # The last stage's copy of the embedding comes second.
                shards.setdefault(global_name, [found[number] for number in sorted(found)])
        return shards

    def _order_of(self, place: tuple[int, int]) -> tuple[int, int]:
        """In DualPipeV a micro-batch goes down the stages, and then back up."""
        turn, stage = place
        goes_back = turn % 2 and self.arguments.get("schedules_method") == "dualpipev"
        return turn, -stage if goes_back else stage

    def _chunks(self, archive: Archive, weights: str) -> list[dict[Any, Any]]:
        content, section = entries(archive.content), "ema_model" if weights == "ema" else "model"
        if iteration_in(content) != self.iteration:
            raise UserError(f"{archive.path} is of another iteration than the other ranks' files.")
        interleaved = takewhile(content.__contains__, (f"{section}{turn}" for turn in count()))
        keys = [section] if section in content else list(interleaved)
        if not keys:
            raise no_ema(self.folder) if weights == "ema" else ValueError("it holds no model")
        chunks = [entries(content[key]) for key in keys]
        if any("language_model" in chunk for chunk in chunks):
            raise UserError(
                f"{self.folder} holds one of Megatron's older models (--use-legacy-models). "
                "First run Megatron-LM's tools/checkpoint/convert.py --loader legacy --saver core."
            )
        return chunks


def _placed(
    archive: Archive, tensors: dict[Any, Any], rank: _Rank, local_experts: int
) -> Iterator[tuple[str, int, SavedTensor]]:
    """Each tensor's name, with its expert's global number, and which shard it is."""
    for their_name, record in tensors.items():
        if record is None or not is_weight(their_name):
            continue
        if (saved := archive.tensor(record)) is None:
            raise not_floats(archive.path, their_name)
        for name, part in _unstacked(our_name(their_name), saved, local_experts):
            if not (expert := _EXPERT.fullmatch(name)):
                yield name, rank.tensor, part
            elif int(expert[2]) < local_experts:
                number = rank.expert_group * local_experts + int(expert[2])
                yield f"{expert[1]}.{number}.{expert[3]}", rank.expert_shard, part
            else:
                raise UserError(
                    f"{archive.path} has {printable(their_name)}, but by its arguments a rank has "
                    f"{local_experts} expert(s)."
                )


def _unstacked(name: str, saved: SavedTensor, experts: int) -> Iterator[tuple[str, SavedTensor]]:
    """A grouped MLP's two matrices are views of [expert, inputs, outputs]."""
    if not (found := _STACKED_EXPERTS.fullmatch(name)) or not experts:
        yield name, saved
        return
    rows, columns = saved.shape
    inputs, outputs = (rows, columns // experts) if found[2] == "1" else (rows // experts, columns)
    stack = saved.reshaped((experts, inputs, outputs))
    for expert in range(experts):
        yield f"{found[1]}.{expert}.linear_fc{found[2]}.weight", stack.at(expert).transposed()
