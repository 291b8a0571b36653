"""A bf16 step of each family on a row of 1024 tokens, against transformers under autocast."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import Entrant, compare, ours, race, transformers_model
from benchmarks.harness import Result, lacks_bf16
from launcher.families.config_json import shape_from_config

LENGTH = 1024
ROUNDS = {"cpu": 11, "cuda": 20}
# Narrow and shallow models, with the published ones' kinds of layer, head sizes and sparsity.
COMMON = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 128, "first_k_dense_replace": 1}
SMALL_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 6}
DELTA_NET = {"head_dim": 256, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
QWEN_EXPERTS = {**SMALL_EXPERTS, "num_experts": 64, "shared_expert_intermediate_size": 128}
CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v2": {**LATENT, **SMALL_EXPERTS, "q_lora_rank": None},
    "deepseek_v3": {**LATENT, **SMALL_EXPERTS, "q_lora_rank": 192, "n_routed_experts": 64},
    "glm4_moe": {**SMALL_EXPERTS, "n_routed_experts": 64},
    "qwen2_moe": {**QWEN_EXPERTS, "shared_expert_intermediate_size": 512},
    "mixtral": {},
    "qwen3_next": {**DELTA_NET, **QWEN_EXPERTS},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": {**DELTA_NET, **QWEN_EXPERTS},
    "gemma2": {},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 512},
    "gpt_oss": {"num_attention_heads": 16, "num_local_experts": 32, "intermediate_size": 512},
    "phi3": {"num_key_value_heads": 4},
}


def our_entrant(config: dict[str, Any], precision: str) -> Entrant:
    return ours, {
        "model": _shape(config),
        "dataset": {"seq_length": LENGTH},
        "train": {"global_batch_size": 1, "steps": 99, "precision": precision},
    }


def peer_entrants(config: dict[str, Any], precision: str) -> dict[str, Entrant]:
    """transformers in each setting that computes the model. sdpa has no soft caps or sinks."""
    needs_eager = config["model_type"] in ("gemma2", "gpt_oss")
    attention = {"attn_implementation": "eager" if needs_eager else "sdpa"}
    settings = {precision: attention}
    if "moe" in _shape(config):
        settings = {
            f"{precision}, {kind} experts": attention | {"experts_implementation": kind}
            for kind in ("grouped_mm", "eager")
        }
    return {
        f"transformers, {name}": (transformers_model, config, LENGTH, precision, setting)
        for name, setting in settings.items()
    }


def _shape(config: dict[str, Any]) -> dict[str, Any]:
    from transformers import AutoConfig

    return shape_from_config(AutoConfig.for_model(**config).to_dict())


def cases(device: str) -> Iterator[Result]:
    if lacks_bf16(device, "families"):
        return
    for family, own_fields in CONFIGS.items():
        config = COMMON | own_fields | {"model_type": family}
        peers = peer_entrants(config, "bf16")
        costs = race(device, {"ours": our_entrant(config, "bf16")} | peers, ROUNDS[device])
        best = min(peers, key=lambda name: statistics.median(costs[name]))
        yield compare(f"{family} in bf16, tokens/s", best, costs["ours"], costs[best], 1.0)
