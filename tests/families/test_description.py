import math

import pytest

from launcher.cli.compose import compose_config
from launcher.families.tensors import is_adapter
from launcher.schema import Config
from tests.support.configs import described_shapes

OURS = {
    "num_layers": 3,
    "hidden_size": 48,
    "num_heads": 6,
    "ffn_hidden_size": 80,
    "vocab_size": 301,
}
THEIRS = {"num_hidden_layers": 3, "hidden_size": 48, "num_attention_heads": 6, "vocab_size": 301}
LLAMA = {"intermediate_size": 80, "num_key_value_heads": 2, "tie_word_embeddings": False}
GROUPED = {"num_query_groups": 2, "tie_embeddings": False}
FAMILIES = {
    "llama": (GROUPED, LLAMA),
    "qwen2": (GROUPED | {"qkv_bias": True}, LLAMA),
    "qwen3": (GROUPED | {"qk_norm": True, "head_size": 16}, LLAMA | {"head_dim": 16}),
    "qwen3_moe": (
        GROUPED | {"qk_norm": True, "moe": {"num_experts": 5, "ffn_hidden_size": 24}},
        LLAMA | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    ),
    "gpt2": (
        {"normalization": "layernorm", "activation": "gelu", "bias": True}
        | {"position_embedding": "learned", "max_positions": 70},
        {"n_inner": 80, "n_positions": 70},
    ),
}


def count(shapes):
    return sum(map(math.prod, shapes.values()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_count_equals_that_of_transformers(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    ours, theirs = FAMILIES[family]
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **THEIRS, **theirs))
    assert count(described_shapes(Config(model=OURS | ours))) == peer.num_parameters()


@pytest.mark.parametrize(
    ("name", "published"),
    [("gpt2_124m", 124_439_808), ("smollm2_135m", 134_515_008), ("llama3_70b", 70_553_706_496)],
)
def test_named_shapes_have_their_published_sizes(name, published):
    assert count(described_shapes(compose_config([f"model={name}"]))) == published


def test_adapters_sit_beside_their_targets_only():
    lora = {"rank": 4, "targets": ["linear_fc1"]}
    config = Config(model=OURS | {"num_layers": 1}, finetune={"name": "lora", "lora": lora})
    shapes = described_shapes(config)
    assert {name: shape for name, shape in shapes.items() if is_adapter(name)} == {
        "decoder.layers.0.mlp.linear_fc1.lora_a": (4, 48),
        "decoder.layers.0.mlp.linear_fc1.lora_b": (160, 4),
    }
