"""Small random models made by transformers, in which any wrong mapping changes the logits."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

VOCABULARY = 101
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
}
# Of the 8 frequencies that this gives, some are kept, some are blended and some are stretched.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 6.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 5.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 6}
LLAMA_LIKE = {
    "llama3": ("llama", {"head_dim": 16, "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama_biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"rope_type": "linear", "factor": 3.0},
        },
    ),
    "mistral": ("mistral", {"head_dim": 10, "sliding_window": 128}),
    "qwen2": ("qwen2", {"head_dim": 6}),
    "qwen3": ("qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "qwen3_moe_unnormalised": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": False}),
    "gpt2": ("gpt2", {}),
}
# Every window is shorter than the tests' rows, and so is every original context.
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 6.0,
    "beta_slow": 0.5,
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.3, 2.0],
    "long_factor": [1.5, 4.0, 7.0],
}
LATENT = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 6,
    "v_head_dim": 10,
    "rope_scaling": {**YARN, "mscale": 0.9, "mscale_all_dim": 0.7},
}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "n_shared_experts": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
GEMMA = {
    "head_dim": 6,
    "query_pre_attn_scalar": 3,
    "sliding_window": 9,
    "final_logit_softcapping": 4.0,
    "pad_token_id": None,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
OLMO = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "pad_token_id": None,
}
DELTA_NET = {
    "head_dim": 8,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": 3,
    "full_attention_interval": 2,
}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 20}
# With many heads, no two keys have the same score of 0.
INDEXER = {"q_lora_rank": 14, "index_topk": 9, "index_n_heads": 24, "index_head_dim": 12}
GEMMA4 = {
    "head_dim": 6,
    "global_head_dim": 16,
    "sliding_window": 9,
    "final_logit_softcapping": 4.0,
    "pad_token_id": None,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.4,
        },
    },
}
LATER = {
    "deepseek_v2": (
        "deepseek_v2",
        {**LATENT, **GROUPED_EXPERTS, "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ("deepseek_v3", {**LATENT, **GROUPED_EXPERTS, "q_lora_rank": 14}),
    "deepseek_v3_other": (
        "deepseek_v3",
        {
            **LATENT,
            **GROUPED_EXPERTS,
            "q_lora_rank": 14,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "first_k_dense_replace": 0,
            "tie_word_embeddings": True,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {
            **GROUPED_EXPERTS,
            "head_dim": 16,
            "partial_rotary_factor": 0.25,
            "attention_bias": True,
            "use_qk_norm": True,
        },
    ),
    "qwen2_moe": (
        "qwen2_moe",
        {**EXPERTS, **WINDOW, "shared_expert_intermediate_size": 20, "mlp_only_layers": [1]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 9}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0}),
    "gemma3_text": (
        "gemma3_text",
        {
            **GEMMA,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 40.0,
            "rope_scaling": {"rope_type": "linear", "factor": 3.0},
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "head_dim": 16,
            "sliding_window": 9,
            "swiglu_limit": 1.1,
            "rope_scaling": {**YARN, "truncate": False},
        },
    ),
    "phi3": (
        "phi3",
        {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "partial_rotary_factor": 0.75,
            "sliding_window": 9,
            "rope_scaling": LONGROPE,
            "original_max_position_embeddings": 24,
            "pad_token_id": None,
        },
    ),
    "qwen3_next": (
        "qwen3_next",
        {**SHARED_EXPERT, **DELTA_NET, "norm_topk_prob": False, "mlp_only_layers": [1]},
    ),
    "qwen3_5_text": ("qwen3_5_text", {**DELTA_NET, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        {**SHARED_EXPERT, **DELTA_NET, "layer_types": ["full_attention", "linear_attention"]},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "smollm3_window": (
        "smollm3",
        {
            **WINDOW,
            "no_rope_layers": [0, 1],
            "attention_bias": True,
            "mlp_bias": True,
            "pad_token_id": None,
        },
    ),
    "olmo3": ("olmo3", {**OLMO, "head_dim": 16, "rope_scaling": YARN}),
    "olmo3_biases": ("olmo3", {**OLMO, "attention_bias": True, "num_key_value_heads": 8}),
    "seed_oss": ("seed_oss", {"head_dim": 6, "pad_token_id": None}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        {**LATENT, **GROUPED_EXPERTS, "q_lora_rank": 14, "mlp_layer_types": ["sparse", "sparse"]},
    ),
    "hy_v3": ("hy_v3", {**EXPERTS, "num_shared_experts": 2, "router_scaling_factor": 1.7}),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 8, "rotary_dim": 4},
    ),
    "deepseek_v32": ("deepseek_v32", {**LATENT, **GROUPED_EXPERTS, **INDEXER}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        {
            **LATENT,
            **GROUPED_EXPERTS,
            **INDEXER,
            "num_hidden_layers": 4,
            "index_topk_pattern": "FSSF",
        },
    ),
    "gemma4_experts": (
        "gemma4_text",
        {
            **GEMMA4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
    "gemma4_text": (
        "gemma4_text",
        {
            **GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": 2 * GEMMA4["layer_types"],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
            "vocab_size_per_layer_input": VOCABULARY,
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "pad_token_id": None,
            "rope_parameters": {
                **YARN,
                "original_max_position_embeddings": 24,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "mistral_window": ("mistral", {"sliding_window": 9, "head_dim": 16, "rope_scaling": YARN}),
    "qwen2_window": ("qwen2", {**WINDOW, "max_window_layers": 1, "head_dim": 6}),
    "qwen3_yarn": ("qwen3", {"head_dim": 16, "rope_scaling": {**YARN, "attention_factor": 1.4}}),
    "qwen3_moe_dense": ("qwen3_moe", {**EXPERTS, **WINDOW, "decoder_sparse_step": 2}),
}
VARIANTS = LLAMA_LIKE | LATER
GPT2 = {
    "vocab_size": VOCABULARY,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 256,
    "layer_norm_epsilon": 1e-3,
    **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
}
TEMPLATE = (
    "{% for turn in messages %}<turn>{{ turn.role[0] }}\n{{ turn.content }}<stop>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)


def make_config(variant, **changes):
    family, fields = VARIANTS[variant]
    fields = (GPT2 if family == "gpt2" else COMMON) | fields | changes
    fields = json.loads(json.dumps(fields))  # transformers writes into the rope settings
    return transformers.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, **fields)


def make_model(variant, **changes):
    model = transformers.AutoModelForCausalLM.from_config(make_config(variant, **changes))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        parameter.data = 1 + 0.3 * values if is_gain else 0.2 * values
        if name.endswith("A_log"):  # from heads that remember a whole row, to ones that forget
            parameter.data += torch.linspace(-5, 2, len(values))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2, generator=generator)
    return model.eval()


def save_tokenizer(folder):
    """A token for each printable character, and a turn that does not end with the end token."""
    tokens = ["<end>", "<turn>", "<stop>", "\n", *map(chr, range(32, 127))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(tokens[:3])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def save_model(folder, variant, dtype=torch.float32, **changes):
    """Saves in several shards. Returns the model as saved, in fp32."""
    model = make_model(variant, **changes)
    if dtype != torch.float32:
        model.to(dtype).save_pretrained(folder, max_shard_size="20KB")
        model = load_model(folder)
    else:
        model.save_pretrained(folder, max_shard_size="40KB")
    save_tokenizer(folder)
    return model


def load_model(folder, auto_class=transformers.AutoModelForCausalLM):
    model, report = auto_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def read_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def edit_config(folder, **changes):
    file = Path(folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def sample_ids(vocabulary=VOCABULARY, length=32):
    ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(1))
    ids[0, 0] = vocabulary - 1
    return ids


@torch.no_grad()
def logits_of(model, ids):
    return model(ids).logits


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
