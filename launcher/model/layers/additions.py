"""What Megatron's layer has no slot for. It is added once the layer is built, from any spec."""

from functools import partial
from typing import Any

from megatron.core.transformer.spec_utils import build_module
from torch import Tensor, nn

from launcher.families.blocks import NormBlock
from launcher.families.blocks.rope import Rope
from launcher.families.description import Layer
from launcher.model.attention.self_attention import Attention
from launcher.model.experts.mixture import Mixture
from launcher.model.spec import MEGATRONS_SLOTS, block_spec

# The slot of each norm, and that of the block whose output it takes.
POST_NORMS = {"post_attention_layernorm": "self_attention", "post_mlp_layernorm": "mlp"}
# Their blocks take the layer's output and the `RowLayout`, and give a new output.
AFTER_THE_LAYER = ("embedding_gate", "output_scale")


def complete_layer(module: Any, layer: Layer, config: Any, model_rope: Rope | None) -> None:
    for slot, block in layer.blocks.items():
        if slot in MEGATRONS_SLOTS:
            continue
        sizes = (
            {"hidden_size": block.width, "eps": config.layernorm_epsilon}
            if isinstance(block, NormBlock)
            else {}
        )
        added = build_module(block_spec(config, block), config=config, **sizes)
        module.add_module(slot, added)
        if slot in POST_NORMS:
            module.get_submodule(POST_NORMS[slot]).register_forward_hook(partial(_normalise, added))
        elif slot in AFTER_THE_LAYER:
            module.register_forward_hook(partial(_follow, added), with_kwargs=True)
    for attention in module.modules():
        if isinstance(attention, Attention) and attention.block is None:
            attention.rope = getattr(layer.blocks.get("self_attention"), "rope", model_rope)
    if isinstance(getattr(module, "mlp", None), Mixture):
        module.register_forward_pre_hook(_hand_samples_to_router, with_kwargs=True)
        module.register_forward_hook(_hand_samples_again_in_backward)


def _normalise(
    norm: nn.Module, block: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, None]:
    output, bias = outputs
    return norm(output if bias is None else output + bias), None


def _follow(
    block: nn.Module, layer: nn.Module, arguments: Any, options: dict[str, Any], outputs: Any
) -> Any:
    return block(outputs[0], options["packed_seq_params"]), *outputs[1:]


def _hand_samples_to_router(module: Any, arguments: Any, options: dict[str, Any]) -> None:
    """Megatron's layer hands its MLP nothing but the padding."""
    module.mlp.router.samples = options["packed_seq_params"].samples


def _hand_samples_again_in_backward(module: Any, arguments: Any, outputs: Any) -> None:
    """In a pipeline, a recomputed mixture would otherwise meet those of a later micro-batch."""
    router, hidden = module.mlp.router, outputs[0]
    samples = router.samples
    if samples is not None and hidden.requires_grad:
        hidden.register_hook(lambda gradient: setattr(router, "samples", samples))
