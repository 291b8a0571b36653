"""The description of a model of transformers, read off its modules. Tensors keep their names."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from launcher.errors import UserError
from launcher.families.blocks.base import Block, Keeping
from launcher.families.description import OUTPUT, Description, Layer, Repeated
from launcher.families.family import Family, Json
from launcher.families.stored import StoredAs
from launcher.families.tensors import Constant, Role, TensorSpec
from launcher.families.transformers_layers.building import in_fp32, skeleton, stored_tensors_of
from launcher.options.finetune import LoraOptions
from launcher.options.model import ModelOptions

# Any entry of `finetune.lora.targets` would do, as the rules insist on all of them.
ANY_LORA_TARGET = "linear_qkv"
# What a layer keeps for backward, over its matrices' inputs and outputs. Measured on Llama.
KEPT_BY_WIDTH = 1.15


@dataclass(frozen=True)
class WholeLayerBlock(Block):
    """One of transformers' layers. What it keeps and computes is estimated from its matrices."""

    own_tensors: tuple[TensorSpec, ...]
    attention_width: int
    # How many of a stack of experts one token passes through. 0 in a dense model.
    active_experts: int

    def tensors(self) -> Iterator[TensorSpec]:
        return iter(self.own_tensors)

    def is_stack(self, tensor: TensorSpec) -> bool:
        return bool(self.active_experts) and tensor.role is Role.MATRIX and len(tensor.shape) == 3

    def flops_without_weights(self, seq_length: int) -> float:
        return 6 * self.attention_width * seq_length

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        widths = [
            sum(each.shape[-2:]) * (self.active_experts if self.is_stack(each) else 1)
            for each in self.own_tensors
            if each.role is Role.MATRIX
        ]
        # Backward holds the gradients of one matrix's values at a time.
        scale = KEPT_BY_WIDTH * keeping.value_bytes
        return {f"matrix {number}": width * scale for number, width in enumerate(widths or [0])}


class WholeLayer(Layer):
    """Its one block lies in the slot that is the layer's name in transformers."""

    @cached_property
    def repeated_tensors(self) -> list[Repeated]:
        ((place, block),) = self.blocks.items()
        assert isinstance(block, WholeLayerBlock)
        return [
            Repeated(replace(each, shape=(1, *each.shape[1:])), each.shape[0], block.active_experts)
            if block.is_stack(each)
            else Repeated(each)
            for each in (own.under(place) for own in self._with_adapters(block.tensors()))
        ]

    def tensors(self, prefix: str) -> Iterator[TensorSpec]:
        """They have no prefix of ours."""
        for place, block in self.blocks.items():
            yield from (each.under(place) for each in self._with_adapters(block.tensors()))


class OwnNames(Family):
    """Stands in for a family, where an export asks what transformers calls a tensor."""

    def __init__(self, model: ModelOptions) -> None:
        built = skeleton(model)
        head = built.get_output_embeddings()
        self.head = next(name for name, module in built.named_modules() if module is head)

    def stored_as(self, tensor: TensorSpec) -> StoredAs:
        return StoredAs(tensor, (f"{self.head}.weight" if tensor.name == OUTPUT else tensor.name,))


def layers_of(built: Any) -> dict[str, nn.Module]:
    """By name: what the outermost lists of modules in its language model hold."""

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from child if isinstance(child, nn.ModuleList) else inside(child)

    found = set(inside(built.get_decoder())) or set(inside(built))
    # A list may also hold single norms or projections.
    found = {module for module in found if next(module.children(), None) is not None}
    return {name: module for name, module in built.named_modules() if module in found}


def shape_of(model: ModelOptions) -> Json:
    """The keys of `model` that mean something for such a model."""
    built = skeleton(model)
    config, (embedding, head) = built.config.get_text_config(decoder=True), _tables(built)
    width = _count(config, "hidden_size") or embedding.shape[1]
    heads = _count(config, "num_attention_heads") or 1
    return {
        "num_layers": len(layers_of(built)),
        "hidden_size": width,
        "num_heads": heads,
        # Only plans read it. It is even, as the rules ask of a head with rope.
        "head_size": 2 * -(-(_count(config, "head_dim") or width // heads) // 2),
        "vocab_size": min(len(embedding), len(head), _count(config, "vocab_size") or len(head)),
        "max_positions": _count(config, "max_position_embeddings"),
        "tie_embeddings": head is embedding,
    }


def _count(config: Any, key: str) -> int | None:
    """None also where the key has a value for each layer."""
    try:
        value = getattr(config, key, None)
    except (RuntimeError, ValueError, NotImplementedError):
        return None
    return value if isinstance(value, int) and value > 0 else None


def _tables(built: Any) -> tuple[Tensor, Tensor]:
    """The weights of the embedding and of the output layer."""
    modules = built.get_input_embeddings(), built.get_output_embeddings()
    embedding, head = (getattr(module, "weight", None) for module in modules)
    if embedding is None or head is None or not layers_of(built):
        raise UserError(
            f"model.path: {type(built).__name__} is not one embedding of tokens, a list of layers "
            "and one output layer"
        )
    return embedding, head


def describe_modules(model: ModelOptions, lora: LoraOptions | None) -> Description:
    built = skeleton(model)
    (embedding, head), tensors = _tables(built), stored_tensors_of(built)
    experts = _count(built.config.get_text_config(decoder=True), "num_experts_per_tok") or 0
    specs = {
        tensor: TensorSpec(
            name,
            tuple(in_fp32(tensor).shape),
            _role(built, name, tensor, has_experts=experts > 0),
            # Never drawn: the weights are always pretrained.
            Constant(0),
            is_buffer=not tensor.requires_grad,
        )
        for name, tensor in tensors.items()
    }
    last = [] if head is embedding else [replace(specs.pop(head), role=Role.OUTPUT)]
    first = replace(specs.pop(embedding), is_tied_output=head is embedding)
    adaptable, layers = _adaptable_weights(built), []
    for place, module in layers_of(built).items():
        own = []
        for tensor in dict.fromkeys(module.state_dict(keep_vars=True).values()):
            if tensor in specs and specs[tensor].name.startswith(f"{place}."):
                spec = specs.pop(tensor)
                is_target = tensor in adaptable and spec.role is Role.MATRIX
                name, target = spec.name.removeprefix(f"{place}."), ANY_LORA_TARGET
                own.append(replace(spec, name=name, lora_target=target if is_target else None))
        block = WholeLayerBlock(tuple(own), model.num_heads * model.head_size, experts)
        layers.append(WholeLayer({place: block}, lora))
    assert model.vocab_size is not None
    before = (first, *specs.values())
    return Description(model.hidden_size, model.vocab_size, before, tuple(layers), (*last,), lora)


def _role(built: Any, name: str, tensor: Tensor, has_experts: bool) -> Role:
    place, _, attribute = name.rpartition(".")
    owner = built.get_submodule(place)
    kind = type(owner).__name__.lower()
    if isinstance(owner, nn.Embedding) or owner is built.get_input_embeddings():
        return Role.EMBEDDING if tensor.ndim == 2 else Role.OTHER
    if "norm" in kind and not isinstance(owner, nn.Linear):
        return Role.NORM
    if attribute.endswith("bias"):
        return Role.BIAS
    if has_experts and ("router" in kind or place.endswith((".gate", ".router"))):
        return Role.ROUTER
    is_convolution = isinstance(owner, nn.modules.conv._ConvNd)
    return Role.MATRIX if tensor.ndim > 1 and not is_convolution else Role.OTHER


def _adaptable_weights(built: Any) -> set[Tensor]:
    """Those of linear layers that share theirs with no other module."""
    owners = Counter(each for module in built.modules() for each in module.parameters(False))
    linear = [module for module in built.modules() if isinstance(module, nn.Linear)]
    examples = {type(module): module for module in linear}
    plain = {kind for kind, example in examples.items() if kind is nn.Linear or _is_plain(example)}
    return {each.weight for each in linear if type(each) in plain and owners[each.weight] == 1}


def _is_plain(layer: nn.Linear) -> bool:
    """Whether a subclass of `nn.Linear` computes what that does."""
    generator = torch.Generator().manual_seed(0)
    shapes = {name: each.shape for name, each in layer.state_dict().items()}
    values = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    rows = torch.rand(1, 2, layer.weight.shape[1], generator=generator)
    expected = nn.functional.linear(rows, values["weight"], values.get("bias"))
    try:
        found = torch.func.functional_call(layer, values, rows)
        return found.shape == expected.shape and torch.allclose(found, expected)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
