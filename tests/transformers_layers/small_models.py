"""A small random model of any causal type in transformers, shrunk from its default config."""

import re

import torch
import transformers

from tests.weights.huggingface.models import save_tokenizer

LAYERS, VOCABULARY, MOST_PARAMETERS = 4, 128, 20e6
# By the whole of a key. The first pattern that matches wins.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|n_embed|embedding_size|emb_dim|embedding_dim|lru_width": 32,
    r"(input|output)_embedding_size|word_embed_proj_dim|attention_hidden_size|\w+_embed_dim": 32,
    r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_blocks": LAYERS,
    r"\w*attention_heads|n_heads?|num_heads|\w*_(num|n)_(\w+_)?heads|mamba_heads": 4,
    r"\w*key_value_heads|num_kv_heads|kv_n_heads|num_query_groups": 4,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"\w*qk_head_dim": 16,
    r"\w*head_(dim|size)|kv_channels|dim_head|d_head|mamba_d_state|\w*state_size": 8,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|dff|d_inner|dim_ff": 48,
    r"\w*_rank|hidden_size_per_layer_input": 16,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|window_size|index_topk|\w*chunk_size": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(pad|bos|eos)_token_id": 0,
}
# What some types need beyond that, for their sizes to agree.
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "blenderbot": {"max_position_embeddings": 256},
    "xlm": {"causal": True},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 64},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "kv_channels": 16}
    | {"n_mamba_heads": 4, "mamba_headdim": 16, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "gemma3n_text": {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4},
}


def _shrunk(config_class, defaults):
    """The keys to give the class."""
    counts = {defaults.get(key) for key in ("num_hidden_layers", "n_layer", "num_layers")}
    changes = {}
    for key, value in defaults.items():
        size = next((size for name, size in SIZES.items() if re.fullmatch(name, key)), None)
        is_needed = value is None and re.search("experts|key_value_heads|head_dim$", key)
        if key in config_class.sub_configs and isinstance(value, dict):
            own_class = config_class.sub_configs[key]
            if own_class is transformers.AutoConfig:
                own_class = transformers.CONFIG_MAPPING[value["model_type"]]
            label = {"model_type": value["model_type"]} if value.get("model_type") else {}
            changes[key] = _shrunk(own_class, value) | label
        elif size is not None and (type(value) is int or is_needed):
            changes[key] = size
        elif re.search("drop|jitter", key) and isinstance(value, float):
            changes[key] = 0.0
        elif isinstance(value, list) and len(value) in counts and len(value) > LAYERS:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            changes[key] = ([kinds[0]] * LAYERS + kinds)[-LAYERS:]
    if "is_decoder" in defaults:
        changes |= {"is_decoder": True, "is_encoder_decoder": False}
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    is_derived = [key for key in changes if isinstance(getattr(config_class, key, None), property)]
    own = OWN.get(config_class.model_type, {})
    return {key: changes[key] for key in changes if key not in is_derived} | own


def small_config_of(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrunk(config_class, config_class().to_dict()) | changes)


def save_small_model(folder, model_type, **changes):
    """Gives it as transformers loads it again, in training mode."""
    config, auto = small_config_of(model_type, **changes), transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(small_config_of(model_type, **changes)).num_parameters()
    assert size < MOST_PARAMETERS, f"{size:,} parameters"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        # Far enough from zeros and ones that every path matters.
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    loaded = auto.from_pretrained(folder, dtype=torch.float32)
    # Loading forgets which parameters the class freezes, such as a table of sines.
    for name, parameter in model.named_parameters():
        loaded.get_parameter(name).requires_grad = parameter.requires_grad
    loaded.config.get_text_config().use_cache = loaded.config.use_cache = False
    return loaded.train()
