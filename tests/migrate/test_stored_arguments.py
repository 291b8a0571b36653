"""A stored argument counts only as far as the program that stored it read it."""

import pytest

from launcher.migrate.stored_arguments import stored_model
from launcher.options.values import get_key

SHAPE = {
    "num_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "position_embedding_type": "rope",
    "seq_length": 32,
}
OLD_MEGATRON = {"use_legacy_models": False}
MINDSPEED = OLD_MEGATRON | {
    "is_instruction_dataset": False,
    "use_flash_attn": True,
    "pre_tockens": 65536,
    "sparse_mode": 0,
}
LLAMA3 = {"use_rope_scaling": True, "rope_scaling_factor": 32.0}
LINEAR = {"rotary_seq_len_interpolation_factor": 2}
FACTOR, WINDOW, CAP = (
    f"model.{key}" for key in ("rope_scaling.factor", "sliding_window", "attention_soft_cap")
)
CLAMP = "activation_func_tanh_clamp_scale"


@pytest.mark.parametrize(
    ("arguments", "key", "value", "warns"),
    [
        (LLAMA3, FACTOR, 32, False),
        (LLAMA3 | OLD_MEGATRON, FACTOR, 8, True),
        (LLAMA3 | MINDSPEED, FACTOR, None, True),
        (LINEAR, FACTOR, 2, False),
        (LINEAR | OLD_MEGATRON, FACTOR, None, True),
        (LINEAR | MINDSPEED, FACTOR, 2, False),
        (LINEAR | {"multi_latent_attention": True, "qk_layernorm": True}, FACTOR, None, True),
        (MINDSPEED | {"sliding_window": 8}, WINDOW, 9, True),
        (MINDSPEED | {"sliding_window": 32}, WINDOW, 32, False),
        (MINDSPEED | {"sparse_mode": 4, "pre_tockens": 8}, WINDOW, 9, True),
        (MINDSPEED | {"sparse_mode": 4}, WINDOW, None, False),
        (MINDSPEED | {"attn_logit_softcapping": 50.0}, CAP, None, True),
        ({"use_flash_attn": True, "attn_logit_softcapping": 50.0}, CAP, 50, False),
        ({CLAMP: 7.0}, f"megatron.{CLAMP}", 7, False),
        (
            {"num_experts": 4, "moe_router_load_balancing_type": "global_aux_loss"},
            "model.moe.aux_loss_coeff",
            0,
            True,
        ),
        (
            {"mtp_num_layers": 1, "window_size": [7, 0], "window_attn_skip_freq": 2},
            "model.mtp.num_layers",
            1,
            True,
        ),
    ],
)
def test_the_model_is_the_one_that_was_computed(arguments, key, value, warns):
    values, notes = stored_model(SHAPE | arguments, "checkpoint")
    assert (get_key(values, key), bool(notes)) == (value, warns)
