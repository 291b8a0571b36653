"""Every key of the model's shape reaches the built model."""

import pytest
import torch

from launcher.errors import UserError
from tests.support import manual, probes
from tests.support.configs import described_shapes, losses, saved_tensors, small_config

pytestmark = pytest.mark.engine

IDS = torch.randint(0, 256, (2, 32), generator=torch.Generator().manual_seed(0))
# Large enough weights that attention is far from uniform.
LIVELY = "model.init_std=0.2"
SCALING = "model.rope_scaling.original_max_positions=16"
EXPERTS = "model.moe.num_experts=4"
LATENT = "model.latent_attention.key_value_rank=8"


def logits(ranks, settings, ids=IDS, **more):
    config = small_config(None, LIVELY, *settings.split())
    return ranks.call(probes.logits, config, ids, more)[-1]


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ("", "model.init_std=0.1"),
        ("", "model.norm_epsilon=0.01"),
        ("", "model.rope_theta=100"),
        ("", "model.rope_fraction=0.5"),
        ("", "model.qk_norm=true"),
        ("", "model.normalization=layernorm"),
        ("", "train.seed=1"),
        ("model.activation=gelu", "model.activation=gelu_tanh"),
        ("", SCALING),
        (SCALING, "model.rope_scaling.type=linear"),
        (SCALING, "model.rope_scaling.factor=2"),
        (SCALING, "model.rope_scaling.low_freq_factor=0.1"),
        (SCALING, "model.rope_scaling.high_freq_factor=2"),
        (EXPERTS, "model.moe.top_k=3"),
        (EXPERTS, "model.moe.normalize_top_k=false"),
        (EXPERTS, "megatron.moe_router_score_function=sigmoid"),
        # The families' tests cover the other blocks.
        (LATENT, "model.latent_attention.norm_epsilon=0.5"),
        (f"{LATENT} model.layer_types=full", "model.layer_types=sliding model.sliding_window=4"),
        (f"{EXPERTS} model.moe.num_groups=2", "model.moe.group_score_experts=1"),
        (f"{SCALING} model.rope_scaling.type=yarn", "model.rope_scaling.attention_factor=1"),
        ("", "megatron.softmax_scale=1.0"),
        ("", "megatron.rotary_interleaved=true"),
        ("", "megatron.no_rope_freq=2"),
        ("", "megatron.glu_linear_offset=1.0"),
        ("", "megatron.embedding_init_method_std=0.5"),
    ],
)
@pytest.mark.slow_after(5)
def test_a_key_changes_the_logits(one_rank, base, change):
    difference = logits(one_rank, f"{base} {change}") - logits(one_rank, base)
    assert 1e-4 < difference.abs().max() < 100


def built_shapes(config, rank):
    from launcher.train.state.local_model import LocalModel

    return {name: tuple(shape) for name, shape in LocalModel(config, rank).full_shapes.items()}


@pytest.mark.parametrize("layout", ["parallel.tensor=2", "parallel.pipeline=2"])
@pytest.mark.parametrize(
    "settings",
    [
        "model.num_layers=2 model.hidden_size=48 model.num_heads=6 model.num_query_groups=2 "
        "model.head_size=10 model.ffn_hidden_size=20 model.vocab_size=301 model.qkv_bias=true",
        "model.bias=true model.position_embedding=learned model.max_positions=40 "
        "model.activation=gelu model.normalization=layernorm model.tie_embeddings=false "
        "model.qk_norm=true",
        f"{EXPERTS} model.moe.ffn_hidden_size=12",
        "finetune.name=lora",
    ],
)
def test_the_built_model_has_the_planned_shapes(two_ranks, settings, layout):
    config = small_config(None, layout, *settings.split())
    planned = described_shapes(config)
    assert two_ranks.call(built_shapes, config) == [planned, planned]


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ("model.attention_dropout=0", "model.dropout=0.5"),
        ("", "model.attention_dropout=0.5"),
        (EXPERTS, "model.moe.aux_loss_coeff=1"),
    ],
)
def test_a_key_changes_training(train, tmp_path, base, change):
    for name, settings in ("base", base), ("changed", f"{base} {change}"):
        train(small_config(tmp_path / name, LIVELY, "train.steps=2", *settings.split()))
    assert losses(tmp_path / "changed") != pytest.approx(losses(tmp_path / "base"), abs=1e-4)


@pytest.mark.parametrize(
    "layout",
    ["", "parallel.context=2", "parallel.tensor=2 parallel.sequence=true", "parallel.pipeline=2"],
)
def test_a_packed_sample_cannot_see_the_one_before(one_rank, two_ranks, layout):
    first, other, second = IDS[0, :11], IDS[0, 11:22], IDS[1, :17]
    alone = logits(one_rank, "", second[None])[0]
    packing = {
        "segment_ids": torch.tensor([[1] * 11 + [2] * 17 + [0] * 4]),
        "position_ids": torch.tensor([[*range(11), *range(17), *range(4)]]),
        "lengths": torch.tensor([28]),
    }
    for before in (first, other):
        row = torch.cat([before, second, torch.zeros(4, dtype=torch.long)])[None]
        ranks = two_ranks if layout else one_rank
        found = logits(ranks, f"dataset.reset_attention_mask=true {layout}", row, **packing)
        torch.testing.assert_close(found[0, 11:28], alone, rtol=0, atol=1e-4)
    assert not torch.allclose(logits(one_rank, "", row)[0, 11:28], alone, atol=1e-2)


def stock_attention(config):
    from megatron.core.transformer.attention import SelfAttention

    from launcher.model.spec import layer_spec

    spec = layer_spec(config)
    spec.submodules.self_attention.module = SelfAttention
    return spec


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "settings",
    [
        "model.rope_fraction=0.5",
        "model.rope_fraction=0.5 megatron.rotary_interleaved=true megatron.no_rope_freq=2",
        "model.attention_gate=true model.num_query_groups=2",
    ],
)
@pytest.mark.both_releases
def test_our_attention_is_megatrons(one_rank, settings):
    stock = logits(one_rank, f"{settings} model.spec={__name__}:stock_attention")
    torch.testing.assert_close(logits(one_rank, settings), stock, rtol=0, atol=1e-4)


def plain_core(config):
    from launcher.model.attention.core import CoreAttention

    spec = stock_attention(config)
    spec.submodules.self_attention.submodules.core_attention = CoreAttention
    return spec


def warnings_of_building(config, rank):
    from unittest import mock

    from launcher.train.state import local_model

    with mock.patch.object(local_model.log, "warning") as warn:
        local_model.LocalModel(config, rank)
    return [call.args[0] % call.args[1:] for call in warn.call_args_list]


@pytest.mark.parametrize(("spec", "is_named"), [("plain_core", True), ("own_norm", False)])
def test_a_key_that_a_spec_may_ignore_is_named(one_rank, spec, is_named):
    settings = f"model.sliding_window=8 model.rope_scaling.type=yarn model.spec={__name__}:{spec}"
    (warnings,) = one_rank.call(warnings_of_building, small_config(None, *settings.split()))
    keys = "compute model.rope_scaling.attention_factor, model.sliding_window."
    assert any(keys in warning for warning in warnings) == is_named


def gradients_by_chunk_size(config, rank, elements):
    from launcher.model.loss import output_layer as loss
    from launcher.train.state.local_model import LocalModel
    from launcher.train.step.passes import Passes

    state, before = LocalModel(config, rank), dict(loss.CHUNK_ELEMENTS)
    loss.CHUNK_ELEMENTS["cpu"] = elements
    totals = Passes(state).train([probes.plain_batch(IDS, labels=IDS.roll(-1))], 1, 1.0)
    loss.CHUNK_ELEMENTS.update(before)
    return totals.loss, [shard.grad for shard in state.shards]


def test_the_loss_in_chunks_is_cross_entropy(one_rank):
    config = small_config(None, LIVELY)
    (whole,), (chunked,) = (
        one_rank.call(gradients_by_chunk_size, config, n) for n in (10**9, 2000)
    )
    expected = torch.nn.functional.cross_entropy(logits(one_rank, "").transpose(1, 2), IDS.roll(-1))
    assert chunked[0] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(chunked[1], whole[1])


class MixingNorm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.mix = torch.nn.Linear(hidden_size, hidden_size)

    def forward(self, hidden):
        return self.mix(torch.nn.functional.normalize(hidden, dim=-1))


def own_norm(config):
    from launcher.model.spec import layer_spec

    spec = layer_spec(config)
    spec.submodules.pre_mlp_layernorm = MixingNorm
    return spec


def stock_linear_layers(config):
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    from launcher.model.spec import layer_spec

    spec = layer_spec(config)
    spec.submodules.self_attention.submodules.linear_qkv = ColumnParallelLinear
    spec.submodules.self_attention.submodules.linear_proj = RowParallelLinear
    return spec


def manuals_spec(config):
    example = {}
    exec(manual.example("layers.md", "# my_layers.py"), example)
    return example["tanh_layer"](config)


def not_a_spec(config):
    return None


@pytest.mark.slow
def test_a_users_layer_trains_alike_in_every_layout_and_is_saved(train, tmp_path):
    runs = {"one": [], "tensor": ["parallel.tensor=2"], "pipeline": ["parallel.pipeline=2"]}
    for name, layout in runs.items():
        train(small_config(tmp_path / name, f"model.spec={__name__}:own_norm", *layout))
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    assert "model/decoder.layers.3.pre_mlp_layernorm.mix.bias" in saved_tensors(
        tmp_path / "pipeline"
    )


@pytest.mark.slow
@pytest.mark.both_releases
def test_our_linear_layers_train_as_megatrons(train, tmp_path):
    layout = ("parallel.tensor=2", "parallel.sequence=true", "model.qkv_bias=true")
    train(small_config(tmp_path / "ours", *layout))
    train(small_config(tmp_path / "stock", *layout, f"model.spec={__name__}:stock_linear_layers"))
    assert losses(tmp_path / "ours") == pytest.approx(losses(tmp_path / "stock"), abs=1e-5)


def test_a_wrong_spec_is_named(train, tmp_path):
    with pytest.raises(UserError, match=r"model.spec: .* must return a ModuleSpec"):
        train(small_config(tmp_path, f"model.spec={__name__}:not_a_spec"))


def test_the_manuals_layer_spec(train, tmp_path):
    spec = f"model.spec={__name__}:manuals_spec"
    train(small_config(tmp_path / "one", spec))
    train(small_config(tmp_path / "two", spec, "parallel.tensor=2", "parallel.sequence=true"))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    assert saved_tensors(tmp_path / "two")["model/decoder.layers.0.input_layernorm.slope"] != 4


PIPELINE = "parallel.pipeline=2 parallel.virtual_pipeline=2"
RECOMPUTE = "train.recompute=full"


@pytest.mark.parametrize(
    ("base", "fields"),
    [
        ("", "bias_activation_fusion=true bias_dropout_fusion=true deterministic_mode=true"),
        ("optimizer.weight_decay=0", "layernorm_zero_centered_gamma=true"),
        (PIPELINE, "overlap_p2p_comm=true"),
        (PIPELINE, "deallocate_pipeline_outputs=true"),
        (RECOMPUTE, "recompute_method=block recompute_num_layers=3"),
        (f"{RECOMPUTE} parallel.tensor=2", "distribute_saved_activations=true"),
        (f"{EXPERTS} train.recompute=selective", "recompute_modules=[moe]"),
        (f"{EXPERTS} parallel.expert=2", "moe_token_dispatcher_type=allgather"),
    ],
)
@pytest.mark.slow_after(2)
@pytest.mark.both_releases
def test_megatrons_speed_and_memory_fields_keep_the_losses(train, tmp_path, base, fields):
    settings = ["train.steps=3", *base.split()]
    train(small_config(tmp_path / "plain", *settings))
    train(small_config(tmp_path / "set", *settings, *(f"megatron.{f}" for f in fields.split())))
    assert losses(tmp_path / "set") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)


@pytest.mark.parametrize(
    ("base", "field"),
    [
        (EXPERTS, "moe_z_loss_coeff=1.0"),
        (EXPERTS, "moe_input_jitter_eps=0.5"),
        (EXPERTS, "moe_expert_capacity_factor=0.5"),
        (
            f"{EXPERTS} model.moe.aux_loss_coeff=1 model.moe.aux_loss_over=micro_batch",
            "moe_router_load_balancing_type=seq_aux_loss",
        ),
    ],
)
def test_megatrons_model_fields_change_the_losses(train, tmp_path, base, field):
    settings = ["train.steps=2", LIVELY, *base.split()]
    train(small_config(tmp_path / "plain", *settings))
    train(small_config(tmp_path / "set", *settings, f"megatron.{field}"))
    assert losses(tmp_path / "set") != pytest.approx(losses(tmp_path / "plain"), abs=1e-5)
