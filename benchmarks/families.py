"""A bf16 step of each family on a row of 1024 tokens, against transformers under autocast."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from benchmarks.contenders import Contender, Step, ours, torch_update
from benchmarks.harness import Result, alternate, median_ratio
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


def _config(family: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(family, use_cache=False, **COMMON | CONFIGS[family])


def sections(family: str) -> dict[str, Any]:
    return {
        "model": shape_from_config(_config(family).to_dict()),
        "dataset": {"seq_length": LENGTH},
        "train": {"global_batch_size": 1, "steps": 99, "precision": "bf16"},
    }


@contextmanager
def transformers_model(device: str, family: str, setting: dict[str, str]) -> Iterator[Step]:
    import torch
    from transformers import AutoModelForCausalLM

    from launcher.engine.on_cpu import keep_freed_memory

    keep_freed_memory()
    model = AutoModelForCausalLM.from_config(_config(family), **setting).to(device)
    update, ids = torch_update(model), torch.randint(256, (1, LENGTH), device=device)

    def step() -> int:
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        update(loss)
        return LENGTH

    yield step


def _peer_settings(family: str) -> dict[str, dict[str, str]]:
    """Those that compute the model. sdpa has neither soft caps nor sinks."""
    attention = {"attn_implementation": "eager" if family in ("gemma2", "gpt_oss") else "sdpa"}
    if "moe" not in sections(family)["model"]:
        return {"dense": attention}
    kinds = ("grouped_mm", "eager")
    return {f"{kind} experts": attention | {"experts_implementation": kind} for kind in kinds}


def cases(device: str) -> Iterator[Result]:
    for family in CONFIGS:
        with ExitStack() as stack:
            contenders = {
                "ours": stack.enter_context(closing(Contender(ours, device, sections(family))))
            }
            for name, setting in _peer_settings(family).items():
                peer = Contender(transformers_model, device, family, setting)
                contenders[name] = stack.enter_context(closing(peer))
            seconds = alternate(contenders, ROUNDS[device])
        own = seconds.pop("ours")
        best = min(seconds, key=lambda name: statistics.median(seconds[name]))
        detail = {
            "tokens_per_s": LENGTH / statistics.median(own),
            "peer_tokens_per_s": LENGTH / statistics.median(seconds[best]),
            "peer_setting": best,
        }
        ratio = median_ratio(seconds[best], own)
        yield Result(f"{family} in bf16, tokens/s", "transformers", ratio, 1.0, detail)
