"""The model and the optimizer's state on this rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from launcher.checkpoint.finding import open_checkpoint
from launcher.checkpoint.tensors import CheckpointReader
from launcher.devices.precision import compute_dtype
from launcher.engine.parameters import Entry
from launcher.engine.rank import Rank
from launcher.engine.replicas import Replicas
from launcher.model.build import build_chunks, parameter_table
from launcher.optim.update import Updater
from launcher.schema import Config
from launcher.train.shards import Shard, make_shard
from launcher.weights.seeded import derived_seed
from launcher.weights.sharing import make_once_and_share
from launcher.weights.source import BaseWeights, check_shape

PARALLEL_LINEAR = (tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)


def _initialises_itself(entry: Entry, base: BaseWeights) -> bool:
    """True of a new, unsplit parameter of a user's own layer."""
    is_ours = base.knows(entry.name) or isinstance(entry.module, PARALLEL_LINEAR)
    return not is_ours and entry.split_dim is None


class LocalModel:
    """Weights come from `section` of the checkpoint, if one is given. Frozen ones are in none."""

    def __init__(
        self,
        config: Config,
        rank: Rank,
        checkpoint: CheckpointReader | None = None,
        section: str = "model",
    ) -> None:
        assert config.model.vocab_size is not None
        self.config, self.rank = config, rank
        self.dtype = compute_dtype(config.train.precision, rank.device)
        # Layers of a user's spec may draw numbers as they are built.
        tensor_parallel.model_parallel_cuda_manual_seed(config.train.seed)
        torch.manual_seed(config.train.seed)
        self.chunks = build_chunks(config, rank.device, self.dtype)
        self.replicas = Replicas(self.chunks, config.parallel)
        self.table = parameter_table(self.chunks, config.model.vocab_size)
        # The exact step that `init_from` gave, because that run may go on.
        self.base_checkpoint = config.checkpoint.init_from
        base = self._open_base(checkpoint)
        self.shards = rank.together(lambda: self._fill_weights(checkpoint, section, base))
        if checkpoint is not None:
            self.replicas.gather_weights()
        local = {e.name: (e.full_shape, e.parameter.requires_grad) for e in self.table}
        everywhere = {
            name: facts for part in rank.gather_json(local) for name, facts in part.items()
        }
        self.full_shapes = {name: shape for name, (shape, _) in sorted(everywhere.items())}
        self.trained_names = [name for name in self.full_shapes if everywhere[name][1]]
        digests = rank.gather_json({} if base is None else base.digests)
        self.frozen_digests = {name: digest for part in digests for name, digest in part.items()}

    def _open_base(self, checkpoint: CheckpointReader | None) -> BaseWeights | None:
        config, expected, source = self.config, None, None
        if checkpoint is not None and "model" not in config.checkpoint.allow_changes:
            expected = checkpoint.manifest.progress["frozen_digests"]
            earlier = checkpoint.manifest.config["checkpoint"]["init_from"]
            if earlier is not None and (self.base_checkpoint is None or Path(earlier).is_dir()):
                self.base_checkpoint = earlier
        if checkpoint is not None and config.finetune.lora is None:
            return None
        if self.base_checkpoint is not None:
            source = open_checkpoint(Path(self.base_checkpoint), self.rank)
            self.base_checkpoint = str(source.folder.absolute())
        return self.rank.together(lambda: BaseWeights(config, expected, source))

    @torch.no_grad()
    def _fill_weights(
        self, checkpoint: CheckpointReader | None, section: str, base: BaseWeights | None
    ) -> list[Shard]:
        owned = {parameter: share for parameter, *share in self.replicas.owned_ranges()}
        shards: dict[Entry, Shard] = {}

        def fill(entry: Entry, values: Tensor, start: int = 0) -> None:
            """`values` are the local tensor's, in fp32, from flat index `start` on."""
            entry.parameter.view(-1)[start : start + values.numel()].copy_(values.view(-1))
            if entry.parameter in owned:
                first, end, is_first = owned[entry.parameter]
                own_values = values.view(-1)[first - start : end - start]
                shards[entry] = make_shard(entry, own_values, first, bool(is_first))

        saved = [e for e in self.table if checkpoint is not None and e.parameter.requires_grad]
        if base is not None:
            first = [e for e in self.table if checkpoint is None or not e.parameter.requires_grad]
            own_layers = [entry for entry in first if _initialises_itself(entry, base)]
            for entry in own_layers:
                self._reset(entry)
                fill(entry, entry.parameter.data.float())
            shared = [entry for entry in first if not _initialises_itself(entry, base)]
            for entry, values in make_once_and_share(shared, base):
                fill(entry, values)
        for entry in saved:
            assert checkpoint is not None
            check_shape(checkpoint, f"{section}/{entry.name}", entry.full_shape)
            # With a sharded optimizer, the other data ranks read the rest.
            if entry.parameter in owned:
                start, end, _ = owned[entry.parameter]
                values, stored = (
                    torch.zeros(end - start),
                    checkpoint.open(f"{section}/{entry.name}"),
                )
                for piece in entry.pieces(values, start):
                    piece.values.copy_(stored[piece.box])
                fill(entry, values, start)
        return [shards[entry] for entry in self.table if entry in shards]

    def _reset(self, entry: Entry) -> None:
        """Under a seed that no layout changes."""
        if hasattr(entry.module, "reset_parameters"):
            torch.manual_seed(derived_seed(self.config.train.seed, entry.name.rpartition(".")[0]))
            entry.module.reset_parameters()  # type: ignore[operator]

    def build_updater(self) -> Updater:
        assert self.config.train.global_batch_size is not None
        return Updater(
            [shard.slot for shard in self.shards],
            self.config.optimizer,
            global_batch_size=self.config.train.global_batch_size,
            all_names=self.trained_names,
            sum_over_ranks=self.rank.sum_over_ranks if self.rank.world_size > 1 else None,
            device=self.rank.device,
        )

    @contextmanager
    def ema_weights(self, updater: Updater) -> Iterator[None]:
        """The model holds the EMA inside. Swapping is exact, and needs no second copy of it."""
        self._swap_with_ema(updater)
        yield
        self._swap_with_ema(updater)

    def _swap_with_ema(self, updater: Updater) -> None:
        for shard in self.shards:
            slot = shard.slot
            average, held = updater.state[slot.name]["ema_params"], slot.weight.clone()
            slot.weight.copy_(average)
            average.copy_(held)
            if slot.model_weight is not None:
                slot.model_weight.copy_(slot.weight)
        self.replicas.gather_weights()
