"""This rank's part of the model, with its weights filled in."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from launcher.checkpoint.finding import open_checkpoint
from launcher.devices.precision import compute_dtype
from launcher.engine.parameters import Entry
from launcher.engine.rank import Rank
from launcher.engine.replicas import Replicas
from launcher.errors import UserError, first_few
from launcher.families.mup import rate_scale
from launcher.families.registry import plugin_of
from launcher.families.tensors import Role, is_adapter
from launcher.model.build import build_chunks
from launcher.model.linear import nf4
from launcher.model.spec_warnings import keys_left_to_spec
from launcher.model.table import parameter_table, unsaved_buffers
from launcher.optim.offload import Host
from launcher.optim.update import Slot, Updater, check_patterns
from launcher.options.optimizer import AdamOptions, ParameterFacts
from launcher.schema import Config
from launcher.store.manifest import WEIGHT_SECTIONS
from launcher.store.tensors import CheckpointReader
from launcher.train.state.accounting import check_nothing_is_missing, check_nothing_is_unused
from launcher.weights.origin import Origin
from launcher.weights.rounding import rounded_without_bias
from launcher.weights.seeded import derived_seed
from launcher.weights.sharing import make_once_and_share
from launcher.weights.source import FirstWeights, saved_key

PARALLEL_LINEAR = (tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)

log = logging.getLogger(__name__)


def _require_family_plugin(config: Config, checkpoint: CheckpointReader) -> None:
    """Without it, a built-in family of the same name would step in, and compute something else."""
    plugin, family = checkpoint.manifest.progress.get("family_plugin"), config.model.family
    is_same_name = family == checkpoint.manifest.config["model"]["family"]
    if plugin is not None and is_same_name and plugin_of(family) is None:
        raise UserError(
            f"plugins: {checkpoint.folder} was trained with the family {family} of {plugin}. "
            f"Add 'plugins=[{','.join([*config.plugins, plugin])}]'."
        )


class LocalModel:
    """Weights come from `section` of the checkpoint, if one is given. Frozen ones are in none.

    Rank 0 calls `inspect_first` when pretrained weights are about to be read. A model that
    `is_frozen` has neither gradients nor master weights.
    """

    def __init__(
        self,
        config: Config,
        rank: Rank,
        checkpoint: CheckpointReader | None = None,
        section: str = WEIGHT_SECTIONS["raw"],
        inspect_first: Callable[[FirstWeights], None] = lambda first: None,
        is_frozen: bool = False,
    ) -> None:
        self.config, self.rank = config, rank
        self.dtype = compute_dtype(config.train.precision, rank.device)
        # Layers of a user's spec may draw numbers as they are built.
        tensor_parallel.model_parallel_cuda_manual_seed(config.train.seed)
        torch.manual_seed(config.train.seed)
        self.chunks = build_chunks(config, rank.device, self.dtype)
        for chunk in self.chunks if is_frozen else ():
            chunk.requires_grad_(False)
        self.replicas = Replicas(self.chunks, config.parallel)
        self.table = rank.together(lambda: parameter_table(self.chunks, config))
        self._list_whole_model()
        self.origin = Origin.of(config, None if checkpoint is None else checkpoint.manifest)
        needs_first = checkpoint is None or len(self.saved_names) < len(self.full_shapes)
        first = self._open_first_weights() if needs_first else None
        self._check_accounts(checkpoint, first)
        if first is not None and self.origin.source.is_pretrained:
            rank.together(lambda: inspect_first(first) if rank.index == 0 else None)

        self._owned = {owned[0]: owned[1:] for owned in self.replicas.owned_ranges()}
        offloads = config.optimizer.offload and rank.device.type != "cpu"
        self.host = Host(rank.device) if offloads else None
        self._shards: dict[Entry, Slot] = {}
        if first is not None:
            unsaved = [entry for entry in self.table if checkpoint is None or not entry.is_saved]
            rank.together(lambda: self._fill_first(unsaved, first))
        if checkpoint is not None:
            rank.together(lambda: self._fill_saved(checkpoint, section))
            self.replicas.gather_weights()
        self.shards = [self._shards[entry] for entry in self.table if entry in self._shards]
        digests = rank.gather_json({} if first is None else first.digests)
        self.frozen_digests = {name: digest for part in digests for name, digest in part.items()}

    def _list_whole_model(self) -> None:
        """What all ranks have built. Under a `model.spec` that can differ from the description."""
        local = [
            (*entry.tensor.for_optimizer, entry.parameter.requires_grad, entry.is_saved)
            for entry in self.table
        ]
        by_name = {facts[0]: facts for part in self.rank.gather_json(local) for facts in part}
        self.full_shapes: dict[str, list[int]] = {}
        self.trained: dict[str, ParameterFacts] = {}
        self.saved_names: list[str] = []
        for name, shape, role, is_trained, is_saved in sorted(by_name.values()):
            self.full_shapes[name] = shape
            if is_trained:
                self.trained[name] = ParameterFacts(name, tuple(shape), role)
            if is_saved:
                self.saved_names.append(name)

    def _open_first_weights(self) -> FirstWeights:
        source, reader = self.origin.source, None
        if source.kind == "run":
            reader = open_checkpoint(Path(source.path), self.rank)
            _require_family_plugin(self.config, reader)
            self.origin = self.origin.at_step(reader.folder)
        return self.rank.together(lambda: FirstWeights(self.origin, reader))

    def _check_accounts(
        self, checkpoint: CheckpointReader | None, first: FirstWeights | None
    ) -> None:
        config, built = self.config, self.full_shapes
        check_nothing_is_missing(config, built)
        if checkpoint is not None:
            _require_family_plugin(config, checkpoint)
            saved = checkpoint.manifest.names(WEIGHT_SECTIONS["raw"])
            check_nothing_is_unused(config, built, saved, str(checkpoint.folder))
        if first is not None and (source := self.origin.source).is_pretrained:
            trained = first.trained_names
            if checkpoint is not None:
                # What the run has done without so far is no new loss.
                used = checkpoint.manifest.progress["frozen_digests"]
                trained = [name for name in trained if name in used]
            check_nothing_is_unused(config, built, trained, source.path)
            new = [name for name in built if first.is_new(name) and not is_adapter(name)]
            if new and checkpoint is None:
                is_frozen = config.finetune.lora and not set(new) <= set(self.trained)
                log.warning(
                    "%s has no %s. They start from new values%s.",
                    source.path,
                    first_few(new),
                    ", which LoRA leaves untrained" if is_frozen else "",
                )
            if first.new_tokens and checkpoint is None:
                log.warning(
                    "model.vocab_size: %s gets %d new token(s), which start at the mean.",
                    source.path,
                    first.new_tokens,
                )
        if config.model.spec is not None:
            own = sorted({key for chunk in self.chunks for key in keys_left_to_spec(chunk, config)})
            if left := sorted({key for part in self.rank.gather_json(own) for key in part}):
                log.warning(
                    "model.spec replaces the modules that compute %s. Make sure that your "
                    "modules implement that.",
                    ", ".join(left),
                )
        if unsaved := unsaved_buffers(self.chunks, config):
            log.warning("Checkpoints will not hold the buffers %s.", first_few(unsaved))

    def _fill_first(self, entries: list[Entry], first: FirstWeights) -> None:
        shared = []
        for entry in entries:
            is_ours = first.knows(entry.name) or isinstance(entry.module, PARALLEL_LINEAR)
            if is_ours or entry.tensor.role is Role.ADAPTER or entry.tensor.split is not None:
                shared.append(entry)
                continue
            # A user's own layer initialises itself, under a seed that no layout changes.
            if hasattr(entry.module, "reset_parameters"):
                module_name = entry.name.rpartition(".")[0]
                torch.manual_seed(derived_seed(self.config.train.seed, module_name))
                entry.module.reset_parameters()  # type: ignore[operator]
            self._fill(entry, entry.parameter.data.float())

        def read(entry: Entry) -> Tensor:
            values = first.read_unquantised(entry.tensor, is_frozen=not entry.is_saved)
            # The master weights are rounded too, or the first update would round to the nearest.
            if first.rounds_without_bias and not nf4.is_used_by(entry.parameter):
                return rounded_without_bias(values, entry.parameter.dtype)
            return values

        for entry, values in make_once_and_share(shared, read):
            self._fill(entry, values)

    def _fill_saved(self, checkpoint: CheckpointReader, section: str) -> None:
        for entry in (entry for entry in self.table if entry.is_saved):
            key = saved_key(checkpoint, section, entry.tensor)
            if entry.tensor.is_buffer:
                start, end = 0, entry.parameter.numel()
            else:
                # With a sharded optimizer the other data ranks read the rest, or all of it.
                start, end, _ = self._owned.get(entry.parameter, (0, 0, False))
            values = torch.zeros(end - start)
            for piece in entry.pieces(values, start):
                piece.values.copy_(checkpoint.read_box(key, piece.box))
            self._fill(entry, values, start)

    @torch.no_grad()
    def _fill(self, entry: Entry, values: Tensor, start: int = 0) -> None:
        """`values` are the local tensor's, in fp32, from flat index `start` on."""
        if nf4.is_used_by(entry.parameter):
            return nf4.fill(entry.parameter, values)
        values = values.view(-1)
        entry.parameter.view(-1)[start : start + len(values)].copy_(
            values.to(entry.parameter.dtype)
        )
        if entry.parameter in self._owned:
            first, end, is_first_data_rank = self._owned[entry.parameter]
            own_values = values[first - start : end - start]
            self._shards[entry] = self._shard(entry, own_values, first, is_first_data_rank)

    def _shard(self, entry: Entry, values: Tensor, start: int, is_first: bool) -> Slot:
        """The share that this rank updates. A 16-bit parameter only rounds its fp32 `values`."""
        end = start + len(values)
        own = entry.parameter.data.view(-1)[start:end]
        master = None
        if self.host is not None:
            master = self.host.memory.empty(len(values)).copy_(values)
        elif own.dtype != values.dtype:
            master = values.to(own.device, copy=True)
        return Slot(
            name=entry.name,
            weight=own if master is None else master,
            grad=vars(entry.parameter)["main_grad"].view(-1)[start:end],
            model_weight=None if master is None else own,
            # The optimizers exempt biases and norms as tensors of one dimension.
            full_ndim=1 if entry.tensor.role in (Role.BIAS, Role.NORM) else len(entry.full_shape),
            counted=is_first and not entry.is_replica,
            entry=entry,
            start=start,
        )

    def parameter_count(self, names: Iterable[str]) -> int:
        return sum(math.prod(self.full_shapes[name]) for name in names)

    @property
    def base_parameter_count(self) -> int:
        """Over all ranks, without adapters."""
        return self.parameter_count(name for name in self.full_shapes if not is_adapter(name))

    def build_updater(self) -> Updater:
        model, options = self.config.model, self.config.optimizer
        check_patterns(options, list(self.trained))
        if model.mup is not None and isinstance(options, AdamOptions):
            # Each gradient's values shrink with the width, and eps must not overtake them.
            options = options.model_copy(update={"eps": options.eps / model.width_multiplier})
        return Updater(
            self.shards,
            options,
            global_batch_size=self.config.train.global_batch_size,
            rank=self.rank,
            model_type=self.dtype,
            all_parameters=list(self.trained.values()),
            host=self.host,
            width_scales={
                name: rate_scale(model, options, each) for name, each in self.trained.items()
            },
        )

    @contextmanager
    def trained_weights(self) -> Iterator[None]:
        """Inside, a 16-bit model has the small changes of its master weights, as an export will."""
        is_needed = self.dtype != torch.float32 and self.config.model.rounding == "unbiased"
        if is_needed:
            self._copy_master_weights(rounded_without_bias)
        yield
        if is_needed:
            self._copy_master_weights()

    @contextmanager
    def ema_weights(self, updater: Updater) -> Iterator[None]:
        """The model holds the EMA inside. Swapping is exact, and needs no second copy of it."""
        self._swap_with_ema(updater)
        with self.trained_weights():
            yield
        self._swap_with_ema(updater)

    def _swap_with_ema(self, updater: Updater) -> None:
        for slot in self.shards:
            average, held = updater.state[slot.name]["ema_params"], slot.weight.clone()
            slot.weight.copy_(average)
            average.copy_(held)
        self._copy_master_weights()

    def _copy_master_weights(
        self, rounded: Callable[[Tensor, torch.dtype], Tensor] = lambda values, dtype: values
    ) -> None:
        for slot in self.shards:
            if slot.model_weight is not None:
                slot.model_weight.copy_(rounded(slot.weight, slot.model_weight.dtype))
        self.replicas.gather_weights()
