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


def experts_spec(mixture: Any, experts: Any, submodules: Any, router: Any, **options: Any) -> Any:
    """A mixture of experts, in the form that this release builds. `options` are the mixture's."""
    from megatron.core.transformer.moe.moe_layer import MoESubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec

    if is_old_release():
        parts = MoESubmodules(experts=ModuleSpec(experts, submodules=submodules), router=router)
        return ModuleSpec(mixture, options, parts)
    parts = MoESubmodules(experts=partial(experts, submodules=submodules), router=router)
    return partial(mixture, submodules=parts, **options)


def forget_expert_metrics() -> None:
    """Megatron keeps them in a global that is sized for the first model in the process."""
    if is_old_release():
        from megatron.core.transformer.moe.moe_utils import get_moe_layer_wise_logging_tracker

        get_moe_layer_wise_logging_tracker().clear()
    else:
        from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker

        destroy_moe_metrics_tracker()
