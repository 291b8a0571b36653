"""The parameter table of this rank's chunks: each built tensor, matched to the description."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from launcher.engine.parameters import Entry, Span, split_spans
from launcher.errors import UserError
from launcher.families.description import EMBEDDING, LAYERS, MTP_LAYERS
from launcher.families.own_tensors import own_tensor
from launcher.families.tensors import Split, TensorSpec
from launcher.model.experts.grouped_linear import GroupedLinear
from launcher.model.gpt import Gpt
from launcher.schema import Config


def parameter_table(chunks: Sequence[Gpt], config: Config) -> list[Entry]:
    """An entry for each parameter and described buffer. One that is not described is an error."""
    if config.model.is_on_transformers:
        return list(chunks[0].entries())
    return [entry for chunk in chunks for entry in _entries(chunk, config)]


def global_name(chunk: Gpt, local_name: str) -> str:
    """Megatron numbers layers within a chunk, and experts within a rank."""
    if local_name in chunk.embedding_copies:
        return EMBEDDING
    if (match := re.fullmatch(rf"({LAYERS}|predictor.layers)\.(\d+)\.(.+)", local_name)) is None:
        return local_name
    layers, number, rest = match.groups()
    layer: Any = chunk.get_submodule(f"{layers}.{number}")
    if expert := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(.+)", rest):
        rest = f"mlp.experts.{layer.mlp.local_expert_indices[int(expert[1])]}.{expert[2]}"
    place = f"{LAYERS}.{layer.layer_number - 1}" if layers == LAYERS else f"{MTP_LAYERS}.{number}"
    return f"{place}.{rest}"


def _entries(chunk: Gpt, config: Config) -> Iterator[Entry]:
    group, described = parallel_state.get_tensor_model_parallel_group(), config.description.tensors
    for local_name, values, owner in (*_parameters(chunk), *_described_buffers(chunk, config)):
        name = global_name(chunk, local_name)
        tensor = described.get(name)
        fits = tensor is not None and tensor.local_shape(group.size()) == values.shape
        if not fits and config.model.spec is not None and isinstance(values, nn.Parameter):
            tensor, fits = _as_built(name, owner, values, config), True
        if tensor is None or not fits or tensor.is_buffer == isinstance(values, nn.Parameter):
            raise _mismatch(name, tensor, values)
        spans: tuple[Span, ...] = ()
        if (split := tensor.split) is not None:
            sizes = values.shape[split.dim], tensor.shape[split.dim]
            spans = split_spans(*sizes, group.rank(), split.sections if group.size() > 1 else 1)
        is_replica = local_name in chunk.embedding_copies or (split is None and group.rank() > 0)
        # Megatron marks the parameters that fewer data ranks share with allreduce=False.
        is_expert = ".local_experts." in local_name or not getattr(values, "allreduce", True)
        yield Entry(tensor, values, owner, spans, is_replica, is_expert)


def _parameters(chunk: Gpt) -> Iterator[tuple[str, Tensor, nn.Module]]:
    """Each with its local name and its module. Grouped experts are listed one by one."""
    for local_name, parameter in chunk.named_parameters():
        owner_name, _, attribute = local_name.rpartition(".")
        owner = chunk.get_submodule(owner_name)
        if not isinstance(owner, GroupedLinear):
            yield local_name, parameter, owner
            continue
        experts, _, layer_name = owner_name.rpartition(".")
        for index, layer in enumerate(owner.layers):
            name = f"{experts}.local_experts.{index}.{layer_name}.{attribute}"
            yield name, getattr(layer, attribute), layer


def _described_buffers(chunk: Gpt, config: Config) -> Iterator[tuple[str, Tensor, nn.Module]]:
    """They are put back into fp32, which the model's cast has taken them out of."""
    for local_name, values in list(chunk.named_buffers()):
        owner_name, _, attribute = local_name.rpartition(".")
        owner, name = chunk.get_submodule(owner_name), global_name(chunk, local_name)
        if name in config.description.tensors:
            setattr(owner, attribute, values.float())
            yield local_name, getattr(owner, attribute), owner


def unsaved_buffers(chunks: Sequence[Gpt], config: Config) -> list[str]:
    """Those that a module asks to have saved, and that the description does not know."""
    if config.model.is_on_transformers:
        return []
    names = (
        global_name(chunk, f"{module_name}.{attribute}")
        for chunk in chunks
        for module_name, module in chunk.named_modules()
        for attribute, _ in module.named_buffers(recurse=False)
        if attribute not in module._non_persistent_buffers_set
    )
    return [name for name in names if name not in config.description.tensors]


def _as_built(name: str, owner: nn.Module, parameter: Any, config: Config) -> TensorSpec:
    """A parameter of a user's spec that is new, or of another shape than the built-in one."""
    module_name, _, attribute = name.rpartition(".")
    dim: int | None
    if isinstance(owner, tensor_parallel.ColumnParallelLinear):
        dim = None if attribute == "lora_a" else 0
    elif isinstance(owner, tensor_parallel.RowParallelLinear):
        dim = 1 if attribute in ("weight", "lora_a") else None
    else:  # Megatron's convention
        is_split = getattr(parameter, "tensor_model_parallel", False)
        dim = parameter.partition_dim if is_split else None
    shape, split = list(parameter.shape), None
    if dim is not None:
        shape[dim] *= config.parallel.tensor
        is_gated = module_name.endswith("linear_fc1") and config.model.is_gated
        split = Split(dim, sections=2 if is_gated else 1)
    return own_tensor(name, tuple(shape), split, config.model, config.megatron)


def _mismatch(name: str, tensor: TensorSpec | None, values: Tensor) -> UserError:
    kind = "parameter" if isinstance(values, nn.Parameter) else "buffer"
    described = "no such tensor"
    if tensor is not None:
        described = (
            f"a {'buffer' if tensor.is_buffer else 'parameter'} of {list(tensor.shape)} in all"
        )
    return UserError(
        f"model: the layers have a {kind} {name} of {list(values.shape)} on this rank, but the "
        f"model's description has {described}."
    )
