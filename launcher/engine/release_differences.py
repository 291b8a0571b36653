"""What is built differently on the two Megatron releases."""

from functools import partial
from typing import Any

from launcher.releases import is_old_release


def mlp_spec(mlp_class: Any, submodules: Any) -> Any:
    """0.16 builds an MLP from a ModuleSpec, and 0.21 calls a builder."""
    from megatron.core.transformer.spec_utils import ModuleSpec

    if is_old_release():
        return ModuleSpec(module=mlp_class, submodules=submodules)
    return partial(mlp_class.as_mlp_submodule, submodules=submodules)


def experts_spec(submodules: Any, router: Any) -> Any:
    """A mixture of experts that run one after another, in the form that this release builds."""
    from megatron.core.transformer.moe.experts import SequentialMLP
    from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec

    builder: Any = ModuleSpec if is_old_release() else partial
    experts = builder(SequentialMLP, submodules=submodules)
    return builder(MoELayer, submodules=MoESubmodules(experts=experts, router=router))


def forget_expert_metrics() -> None:
    """Megatron keeps them in a global that is sized for the first model in the process."""
    if is_old_release():
        from megatron.core.transformer.moe.moe_utils import get_moe_layer_wise_logging_tracker

        get_moe_layer_wise_logging_tracker().clear()
    else:
        from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker

        destroy_moe_metrics_tracker()
