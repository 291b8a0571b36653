"""µP: how first values, rates and multipliers follow the width, and how an export loses the last.

The rules are those of table 8 in Yang et al., "Tensor Programs V", which Megatron follows too.
"""

import re
from dataclasses import replace

from launcher.families.tensors import Normal, Role, TensorSpec
from launcher.options.model import ModelOptions
from launcher.options.optimizer import OptimizerOptions, ParameterFacts

OPTIMIZERS_WITH_RULES = ("adamw", "fused_ema_adamw", "sgd", "muon")
# The default `init_std` times the root of the base width. It gives 0.02 at a width of 1024.
MUP_GAIN = 0.64
BEFORE_OUTPUT = re.compile(r"(decoder|mtp\.layers\.\d+)\.final_layernorm\.\w+")
# The modules that may make the queries. In a layer, the first that it has is the last to act.
QUERY_MAKERS = (
    "linear_q_up_proj",
    "linear_q_proj",
    "q_norm",
    "q_layernorm",
    "linear_qkv",
)


def at_width(tensor: TensorSpec, multiplier: float) -> TensorSpec:
    """The matrices that read the whole width start smaller as it grows."""
    if tensor.role in (Role.MATRIX, Role.ROUTER) and isinstance(tensor.initialisation, Normal):
        return replace(tensor, initialisation=Normal(tensor.initialisation.std * multiplier**-0.5))
    return tensor


def rate_scale(
    model: ModelOptions, optimizer: OptimizerOptions, parameter: ParameterFacts
) -> float:
    """What multiplies this parameter's rate."""
    if model.mup is None or parameter.role == Role.ADAPTER:
        return 1.0
    multiplier, shape = model.width_multiplier, parameter.shape
    # A router or a gate maps the width to a fixed number of values.
    is_readout = len(shape) == 2 and parameter.role in (Role.ROUTER, Role.OTHER)
    if optimizer.rule_for(parameter).whole_matrices:
        # Muon's step has a spectral norm of the root of the longer side. It must not grow.
        return float(multiplier**-0.5)
    if optimizer.name != "sgd":
        return 1 / multiplier if parameter.role == Role.MATRIX or is_readout else 1.0
    if is_readout:
        return 1 / multiplier
    if len(shape) == 1:
        # By its own length, because a norm of one head need not grow with the width.
        return shape[0] / model.mup.base_hidden_size
    return 1.0 if parameter.role == Role.MATRIX else multiplier


def folded_factors(model: ModelOptions, tensors: dict[str, TensorSpec]) -> dict[str, list[float]]:
    """What multiplies each row of a tensor, or all of them, in a model without the multipliers."""
    if model.mup is None:
        return {}
    # An own output layer comes first: in 16 bits, a zero-centred norm cannot hold a small gain.
    of_logits = [name for name, each in tensors.items() if each.role is Role.OUTPUT]
    of_logits = of_logits or list(filter(BEFORE_OUTPUT.fullmatch, tensors))
    factors = {name: [1 / model.width_multiplier] for name in of_logits}
    if model.attention_scale is not None:
        return factors
    of_queries = (model.mup.base_head_size / model.head_size) ** 0.5
    for attention in {name.partition(".self_attention.")[0] for name in tensors}:
        modules = (f"{attention}.self_attention.{maker}" for maker in QUERY_MAKERS)
        module = next((each for each in modules if f"{each}.weight" in tensors), None)
        for name in {f"{module}.weight", f"{module}.bias"} & tensors.keys():
            factors[name] = [of_queries]
            if (fusion := tensors[f"{module}.weight"].fusion) is not None:
                queries, *others = fusion.rows
                factors[name] = ([of_queries] * queries + [1.0] * sum(others)) * fusion.groups
    return factors
