"""Our sections as Megatron's TransformerConfig."""

from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import TransformerConfig
from torch.nn import functional

from launcher.devices.kernels import Kernels, kernels_for, traced
from launcher.errors import UserError
from launcher.families.standard import StandardBlocks
from launcher.options.model import GATED_ACTIVATIONS
from launcher.options.parallel import ParallelOptions
from launcher.rules.megatron.consequences import is_default
from launcher.schema import Config

ACTIVATIONS = {
    "swiglu": functional.silu,
    "geglu": partial(functional.gelu, approximate="tanh"),
    "clamped_swiglu": quick_gelu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def activation_fields(activation: str, limit: float | None) -> dict[str, Any]:
    is_clamped = activation == "clamped_swiglu"
    return {
        "activation_func": ACTIVATIONS[activation],
        "gated_linear_unit": activation in GATED_ACTIVATIONS,
        "activation_func_clamp_value": limit if is_clamped else None,
        "glu_linear_offset": float(is_clamped),
    }


def recomputes_core(config: Any) -> bool:
    return config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules


def kernels_of(tensor: torch.Tensor) -> Kernels:
    if torch.compiler.is_compiling():
        return traced.KERNELS
    return kernels_for(tensor.device, tensor.dtype)


def _uneven_stages(parallel: ParallelOptions) -> list[list[str]] | None:
    """Megatron's layout: a list for each chunk, in the order that a token meets them."""
    if parallel.layers_per_stage is None or parallel.pipeline == 1:
        return None
    chunks = parallel.virtual_pipeline
    layout = [
        ["decoder"] * (layers // chunks + (chunk < layers % chunks))
        for chunk in range(chunks)
        for layers in parallel.layers_per_stage
    ]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return layout


def build_transformer_config(config: Config, device: torch.device, dtype: torch.dtype) -> Any:
    model, parallel = config.model, config.parallel
    blocks = StandardBlocks(model, config.megatron)
    fields: dict[str, Any] = {
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_heads,
        "num_query_groups": model.num_query_groups,
        "kv_channels": model.head_size,
        "ffn_hidden_size": model.ffn_hidden_size,
        "hidden_dropout": model.dropout,
        "attention_dropout": model.attention_dropout,
        "normalization": "RMSNorm" if model.normalization == "rmsnorm" else "LayerNorm",
        "layernorm_epsilon": model.norm_epsilon,
        **activation_fields(model.activation, model.activation_limit),
        "add_bias_linear": model.bias,
        "add_qkv_bias": model.qkv_bias,
        "qk_layernorm": model.qk_norm,
        "attention_output_gate": model.attention_gate,
        "softmax_scale": blocks.attention_scale,
        "layernorm_zero_centered_gamma": blocks.norm().is_zero_centered,
        "init_method_std": model.init_std,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": parallel.tensor,
        "pipeline_model_parallel_size": parallel.pipeline,
        "virtual_pipeline_model_parallel_size": parallel.interleaved_chunks,
        "pipeline_model_parallel_layout": _uneven_stages(parallel),
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "sequence_parallel": parallel.sequence,
        # Interleaved stages can deadlock on exchanging shapes, so a step's rows get one length.
        "variable_seq_lengths": config.finetune.variable_seq_lengths
        and parallel.virtual_pipeline == 1,
        # Batched sends can swap the forward and backward tensors of two interleaved stages.
        "batch_p2p_comm": parallel.virtual_pipeline == 1,
        # It would make the host wait for the device at every send.
        "batch_p2p_sync": False,
        # Variable lengths need this dispatcher, even in a dense model.
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": False,
        "transformer_impl": "local",
        # The parameter table fills the weights.
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
    }
    if config.train.recompute != "none":
        fields["recompute_granularity"] = config.train.recompute
    if config.train.recompute == "full":
        fields |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    if (moe := model.moe) is not None:
        fields |= {
            "num_moe_experts": moe.num_experts,
            "moe_router_topk": moe.top_k,
            "moe_ffn_hidden_size": moe.ffn_hidden_size,
            "moe_router_pre_softmax": not moe.normalize_top_k,
            "moe_aux_loss_coeff": moe.aux_loss_coeff,
            "moe_router_dtype": "fp32",
        }
    fields_from_keys = dict(fields)
    for name, value in config.megatron.items():
        # A field that is written out at its default leaves what our own keys have set.
        if name not in fields or not is_default(name, value):
            fields[name] = value
    # Megatron refuses to split experts with biases, which ours can do.
    postpones_bias = model.bias and moe is not None and model.spec is None
    try:
        built = TransformerConfig(**fields | ({"add_bias_linear": False} if postpones_bias else {}))
    except (AssertionError, ValueError) as error:
        keys = ", ".join(f"megatron.{name}" for name in config.megatron) or "model"
        raise UserError(f"{keys}: Megatron refuses these settings: {error}") from error
    built.add_bias_linear, built.fields_from_keys = model.bias, fields_from_keys
    return built
