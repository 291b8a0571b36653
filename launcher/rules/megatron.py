"""Checks the `megatron` section against the installed release, without importing it."""

import ast
import importlib.util
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import did_you_mean
from launcher.releases import is_old_release
from launcher.rules.draft import Draft

CONFIG_CLASSES = {
    "model_parallel_config.py": "ModelParallelConfig",
    "transformer/transformer_config.py": "TransformerConfig",
}
SET_BY_OUR_KEYS = {
    "num_layers": "model.num_layers",
    "hidden_size": "model.hidden_size",
    "num_attention_heads": "model.num_heads",
    "num_query_groups": "model.num_query_groups",
    "kv_channels": "model.head_size",
    "ffn_hidden_size": "model.ffn_hidden_size",
    "hidden_dropout": "model.dropout",
    "attention_dropout": "model.attention_dropout",
    "normalization": "model.normalization",
    "layernorm_epsilon": "model.norm_epsilon",
    "gated_linear_unit|activation_func": "model.activation",
    "add_bias_linear": "model.bias",
    "add_qkv_bias": "model.qkv_bias",
    "qk_layernorm": "model.qk_norm",
    "init_method_std|init_method|output_layer_init_method|embedding_init_method": "model.init_std",
    "num_moe_experts|moe_(ffn_hidden_size|aux_loss_coeff|router_(topk|pre_softmax))": "model.moe",
    "fp16|bf16|(params|pipeline|autocast)_dtype|enable_autocast": "train.precision",
    "recompute_granularity|moe_layer_recompute": "train.recompute",
    "tensor_model_parallel_size|expert_tensor_parallel_size": "parallel.tensor",
    "pipeline_model_parallel_size": "parallel.pipeline",
    "virtual_pipeline_model_parallel_size": "parallel.virtual_pipeline",
    "context_parallel_size": "parallel.context",
    "expert_model_parallel_size": "parallel.expert",
    "sequence_parallel": "parallel.sequence",
    "num_layers_in_.*|pipeline_model_parallel_layout|account_for_.*": "parallel.layers_per_stage",
    "variable_seq_lengths": "finetune.variable_seq_lengths",
}
# Patterns of fields that could not take effect, with the reason.
SET_BY_THE_ENGINE = (
    ".*_func|timers|calculate_per_token_loss|perform_initialization|use_cpu_initialization"
    "|init_model_with_meta_device|gradient_accumulation_fusion|async_tensor_.*|.*cross_entropy.*"
    "|(hierarchical|hybrid|dynamic|min_dynamic)_context_.*|cp_comm_type|max_seq.*|.*_cp_layout"
    "|sequence_packing_.*|pad_packed_.*|.*gtp_.*|.*_shards|pipeline_model_parallel_comm_backend"
    "|(defer_embedding|delay)_wgrad_compute|wgrad_deferral_limit|barrier_with_L1_time|_.*"
    "|.*cuda_graph.*|.*inference.*|flash_decode|.*_prefill|test_mode|hetere?ogen.*|.*mup.*"
    "|moe_router_(enable_expert_bias|bias_update_rate)|moe_per_layer_logging|moe_token_dropping"
    "|moe_extended_tp|num_microbatches_with_partial_.*|moe_enable_routing_replay|.*_muon"
    "|moe_router_(quantile|qb)_.*|moe_virtual_.*|moe_expert_rank_.*|high_priority_.*"
    "|qk_clip.*|log_max_attention_logit|use_ring_exchange_p2p|disable_bf16_reduced_.*"
)
NEED_OTHER_LAYERS = (
    ".*fp[48].*|tp_(comm|only)_.*|use_te_.*|use_transformer_engine.*|.*kitchen.*|quant_recipe"
    "|.*offload.*|.*layers.*bf16|transformer_impl|attention_backend|flash_attention_version"
    "|.*mtp.*|.*mamba.*|(dsa|csa|gdn|gdp|linear|mhc)_.*|.*mhc.*|is_hybrid_model|mrope_section"
    "|multi_latent_attention|experimental_attention_.*|window_.*|softmax_type|qk_l2_norm"
    "|attn_logit_softcapping|attention_output_gate|attention_softmax_in_fp32|wide_residual"
    "|apply_query_key_layer_scaling|masked_softmax_fusion|(persist|memory_efficient)_layer_norm"
    "|apply_rope_fusion|fused_.*|use_fused_.*|rmsnorm_impl|batch_invariant_.*|symmetric_ar_type"
    "|.*grouped_(gemm|tensor|weight|bias).*|moe_(shared|shortcut|latent|megakernel|paged)_.*"
    "|moe_layer_freq|moe_.*(fusion|deepep|hybridep|flex|ncclep|hash|quantization).*|hash_moe_.*"
    "|apply_residual_connection_post_layernorm|moe_(dispatch_fwd|combine_bwd)_dtype|moe_use_norm_.*|moe_mlp_glu_.*"
    "|overlap_(moe|dispatch)_.*|ep_overlap_.*|disable_parameter_transpose_cache|residual_stream_.*"
)
NEED_INTERLEAVING = ("overlap_p2p_comm", "microbatch_group_size_per_vp_stage")
# Fields that change how a run executes, and not what its weights compute.
EXECUTION_FIELDS = (
    "recompute_.*|distribute_saved_.*|.*p2p.*|microbatch_group_.*|deallocate_.*|deterministic_mode"
)
SIMPLE_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
}


class FieldFacts(NamedTuple):
    annotation: ast.expr
    default: ast.expr | None

    def has_default(self, value: Any) -> bool:
        with suppress(ValueError):
            return self.default is not None and ast.literal_eval(self.default) == value
        return False

    def accepts(self, value: Any) -> bool:
        text = ast.unparse(self.annotation)
        bare = re.sub(r"^Optional\[(.*)\]$|^(.*) \| None$", r"\1\2", text)
        if value is None:
            return bare != text or "None" in text
        if bare.startswith("Literal["):
            return repr(value) in re.findall(r"'[^']*'|\d+", bare)
        return bare not in SIMPLE_TYPES or type(value) in SIMPLE_TYPES[bare]


@cache
def installed_fields() -> dict[str, FieldFacts]:
    """The fields of TransformerConfig, read from its source."""
    package = importlib.util.find_spec("megatron")
    fields = {}
    for root in (package and package.submodule_search_locations) or ():
        for file, class_name in CONFIG_CLASSES.items():
            path = Path(root, "core", file)
            for node in ast.parse(path.read_bytes()).body if path.exists() else ():
                if isinstance(node, ast.ClassDef) and node.name == class_name:
                    for line in node.body:
                        if isinstance(line, ast.AnnAssign):
                            name = ast.unparse(line.target)
                            fields[name] = FieldFacts(line.annotation, line.value)
    return fields


def check_fields(draft: Draft) -> None:
    for name, value in draft.megatron.items():
        key, facts = f"megatron.{name}", installed_fields().get(name)
        if facts is None:
            hint = did_you_mean(name, installed_fields(), prefix="megatron.")
            draft.problems.append(f"{key}: the installed Megatron has no such field.{hint}")
        elif reason := _reason_to_refuse(draft, name, value, facts):
            draft.refuse(key, reason)


def _reason_to_refuse(draft: Draft, name: str, value: Any, facts: FieldFacts) -> str | None:
    for pattern, our_key in SET_BY_OUR_KEYS.items():
        if re.fullmatch(pattern, name):
            return f"set {our_key} instead"
    if not facts.accepts(value):
        return f"{value!r} is not a {ast.unparse(facts.annotation)}"
    if re.fullmatch(SET_BY_THE_ENGINE, name):
        return "the launcher's own loop decides this, so it would have no effect"
    if name == "batch_p2p_comm" and value and draft.parallel.virtual_pipeline > 1:
        return "batched sends can mix up the interleaved pipeline's tensors"
    if facts.has_default(value) and "grouped" not in name:
        return None
    if re.fullmatch(NEED_OTHER_LAYERS, name) and draft.model.spec is None:
        return "the built-in layers do not read it. Supply layers that do through model.spec"
    if name.startswith("moe_") and draft.model.moe is None:
        return "the model has no experts"
    if name in NEED_INTERLEAVING and draft.parallel.virtual_pipeline == 1:
        return "it needs parallel.virtual_pipeline above 1"
    if name == "moe_router_load_balancing_type" and "global_aux_loss" in str(value):
        return "global_aux_loss keeps counts between steps, which checkpoints do not hold"
    if is_old_release() and _fails_on_old_release(draft, name, value):
        return "megatron-core 0.16 gets this wrong. Use Python 3.12, which has 0.21"
    needs = {
        "recompute_method": "full",
        "recompute_num_layers": "full",
        "distribute_saved_activations": "full",
        "recompute_modules": "selective",
    }
    if name in needs and draft.train.recompute != needs[name]:
        return f"it needs train.recompute={needs[name]}"
    return None


def _fails_on_old_release(draft: Draft, name: str, value: Any) -> bool:
    is_block = draft.megatron.get("recompute_method") == "block"
    if name == "recompute_method":  # the layers that it skips lose the experts' padding mask
        return is_block and bool(draft.model.moe and draft.finetune.is_instruction_dataset)
    if name == "recompute_num_layers" and not is_block:  # it reads past a chunk's last layer
        parallel = draft.parallel
        stages = parallel.layers_per_stage or [draft.known("model.num_layers") // parallel.pipeline]
        unit = max(value, 1) * parallel.virtual_pipeline
        return value > 1 and any(layers % unit for layers in stages)
    if name == "deallocate_pipeline_outputs":  # it frees a tensor that is still being sent
        return bool(draft.megatron.get("overlap_p2p_comm"))
    return name == "fp32_residual_connection"  # the first residual sum rounds to 16 bits again
