"""model.mup."""

from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers

from launcher.cli import export
from launcher.cli.eval import evaluation_config
from launcher.errors import UserError
from launcher.weights.huggingface.folding import without_multipliers
from tests.support.configs import losses, saved_tensors, small_config

MUP = "model.mup.base_hidden_size=64"
EXPERTS = (
    "model.moe.num_experts=4 model.moe.shared_ffn_hidden_size={width} model.moe.shared_gate=true"
)


def config_of(folder, *keys):
    return small_config(folder, *" ".join(keys).split())


def sizes_over_steps(config, rank):
    """The RMS of each module's output on a fixed batch, and of its change in each of 3 steps."""
    from launcher.train.loop import Loop
    from launcher.train.session import open_rank_data
    from launcher.train.state.local_model import LocalModel
    from launcher.train.state.progress import Progress

    with closing(open_rank_data(config, rank)) as data:
        loop = Loop(LocalModel(config, rank), data, Progress(""), Path(config.run_dir))
        stream, (chunk,), seen = data.train_steps(0), loop.state.chunks, {}
        probe = loop.passes.arranger.arrange(next(stream)[0])

        def note(name):
            def hook(module, inputs, output):
                seen[name] = (output if torch.is_tensor(output) else output[0]).detach().clone()

            return hook

        @torch.no_grad()
        def outputs():
            modules = {"embedding": chunk.embedding}
            for number, layer in enumerate(chunk.decoder.layers):
                modules |= {f"layer {number}": layer, f"attention {number}": layer.self_attention}
                modules[f"mlp {number}"] = layer.mlp
            hooks = [module.register_forward_hook(note(name)) for name, module in modules.items()]
            seen["logits"] = chunk.logits(chunk.eval()(probe))
            chunk.train()
            for hook in hooks:
                hook.remove()
            return dict(seen)

        sizes, first = {}, outputs()
        for step in (1, 2, 3):
            loop.train_step(step, next(stream))
            for name, values in outputs().items():
                sizes[name, step, "change"] = (values - first[name]).square().mean().sqrt().item()
                # At the start the logits shrink with the width, as µP means them to.
                if name != "logits":
                    sizes[name, step, "size"] = values.square().mean().sqrt().item()
        loop.saver.close()
    return sizes


MORE_HEADS = "model.num_heads={heads}"
SGD = f"optimizer.name=sgd optimizer.lr=0.1 optimizer.clip_grad=0 {MORE_HEADS}"
COORDINATE_CASES = {
    "adamw": f"optimizer.lr=3e-3 {MORE_HEADS}",
    "sgd, untied": f"{SGD} model.tie_embeddings=false",
    "muon, wider heads": "optimizer.name=muon optimizer.lr=1e-2",
    "ema, experts": f"optimizer.name=fused_ema_adamw optimizer.lr=3e-3 {EXPERTS} {MORE_HEADS}",
    "sgd, experts, normed heads": f"{SGD} {EXPERTS} model.qk_norm=true",
}


@pytest.mark.engine
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", COORDINATE_CASES)
def test_outputs_and_their_changes_keep_their_size_only_under_mup(tmp_path, one_rank, case):
    def growth(mup):
        by_width = []
        for width in (64, 1024):
            keys = COORDINATE_CASES[case].format(width=width, heads=width // 16)
            shape = f"model.hidden_size={width} model.num_layers=2 schedule.name=const"
            config = config_of(
                tmp_path, keys, shape, mup, "train.global_batch_size=4 train.micro_batch_size=4"
            )
            by_width += one_rank.call(sizes_over_steps, config)
        return {key: by_width[1][key] / size for key, size in by_width[0].items()}

    # The output layer's first values add a part to the logits' change that fades as 1 / sqrt(m).
    # With small ones, as the control has, that part hides no other.
    under_mup, without = growth(f"{MUP} model.init_std=0.02"), growth("")
    assert {key: value for key, value in under_mup.items() if not 0.5 < value < 2} == {}
    assert max(without.values()) > 8


WIDE = f"model.hidden_size=128 model.num_layers=2 train.steps=3 optimizer.eps=1e-5 {MUP}"


@pytest.mark.engine
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("trained", "layout"),
    [
        ("optimizer.name=muon", "parallel.tensor=2 parallel.sequence=true"),
        ("model.mtp.num_layers=1", "parallel.pipeline=2"),
        ("optimizer.name=muon model.moe.num_experts=4", "parallel.expert=2"),
        ("optimizer.name=fused_ema_adamw", "parallel.nproc=2 parallel.distributed_optimizer=true"),
        ("", "parallel.context=2"),
    ],
)
def test_each_layout_trains_as_one_rank(tmp_path, train, trained, layout):
    train(config_of(tmp_path / "alone", WIDE, trained))
    train(config_of(tmp_path / "split", WIDE, trained, layout))
    assert losses(tmp_path / "split") == pytest.approx(losses(tmp_path / "alone"), abs=1e-5)


@pytest.mark.engine
def test_at_the_base_width_it_is_the_standard_run(tmp_path, train):
    train(config_of(tmp_path / "plain"))
    train(config_of(tmp_path / "mup", MUP, "model.mup.base_head_size=16 model.init_std=0.02"))
    assert losses(tmp_path / "mup") == losses(tmp_path / "plain")


@pytest.mark.engine
def test_a_step_decays_a_matrix_as_much_at_any_width(tmp_path, train):
    """Without a gradient's part, which a huge eps removes, the step is the decay alone."""
    keys = "optimizer.eps=1e9 optimizer.lr=0.1 schedule.name=const checkpoint.every=1 train.steps=2"
    train(config_of(tmp_path, WIDE, keys))
    before, after = (saved_tensors(tmp_path / f"checkpoints/step_{step}") for step in (1, 2))
    name = "model/decoder.layers.0.mlp.linear_fc1.weight"
    torch.testing.assert_close(after[name], before[name] * (1 - 0.1 * 0.1))


def logits_of_run(config, rank):
    from launcher.checkpoint.finding import open_checkpoint
    from launcher.train.session import open_rank_data
    from launcher.train.state.local_model import LocalModel
    from launcher.train.step.passes import Passes

    state = LocalModel(config, rank, open_checkpoint(Path(config.run_dir), rank))
    with closing(open_rank_data(config, rank)) as data, torch.no_grad():
        batch, (chunk,) = next(data.train_steps(0))[0], state.chunks
        return batch["input_ids"], chunk.logits(chunk.eval()(Passes(state).arranger.arrange(batch)))


SHAPES = {
    "llama": "model.num_query_groups=2",
    "qwen2": "model.qkv_bias=true model.tie_embeddings=false",
    "qwen3_moe": "model.qk_norm=true model.moe.num_experts=4",
    "gpt2": "model.normalization=layernorm model.activation=gelu_tanh model.bias=true "
    "model.position_embedding=learned",
    "qwen3_next": "model.family=qwen3_next model.qk_norm=true model.norm_zero_centered=true "
    "model.attention_gate=true model.layer_types=[linear,full] model.moe.num_experts=4 "
    "model.moe.shared_ffn_hidden_size=32 model.moe.shared_gate=true",
    "deepseek_v2": "model.latent_attention.key_value_rank=16 model.latent_attention.query_rank=24 "
    "model.latent_attention.rope_head_size=8 model.norm_epsilon=1e-6 model.moe.num_experts=4 "
    "model.moe.normalize_top_k=false model.moe.shared_ffn_hidden_size=256",
    "olmo3": "model.family=olmo3",
}


@pytest.mark.engine
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("shape", SHAPES)
def test_plain_transformers_gives_the_runs_logits(tmp_path, one_rank, shape):
    # Large first weights, or attention would be even and its scale would not show.
    config = config_of(tmp_path / "run", WIDE, "model.init_std=0.2", SHAPES[shape])
    one_rank.train(config)
    ((ids, expected),) = one_rank.call(logits_of_run, config)
    export.main([str(tmp_path / "run"), str(tmp_path / "model")])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.config.model_type == shape
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_wide_models_zero_centred_norm_keeps_its_gain_in_16_bits():
    keys = "model.hidden_size=4096 model.norm_zero_centered=true model.tie_embeddings=false"
    config = config_of(None, MUP, keys, "model.vocab_size=384")
    values = torch.linspace(-0.3, 0.3, 4096)
    read = without_multipliers(config.model, config.description, lambda _: values)
    gain, output = (
        read(config.description.tensors[f"{name}.weight"]).bfloat16().float()
        for name in ("decoder.final_layernorm", "output_layer")
    )
    torch.testing.assert_close((1 + gain) * output, (1 + values) * values / 64, rtol=0.01, atol=0)


@pytest.mark.engine
def test_a_run_hands_it_on_with_its_weights(tmp_path, train):
    ended = train(config_of(tmp_path / "base", WIDE))
    start = f"checkpoint.init_from={tmp_path / 'base'} train.steps=1"
    assert train(config_of(tmp_path / "next", start))["initial_val_loss"] == ended["val_loss"]
    assert evaluation_config(tmp_path / "base", [MUP], "raw").model.mup.base_hidden_size == 64
    with pytest.raises(UserError, match="settings that they were trained with"):
        evaluation_config(tmp_path / "base", ["model.mup=null"], "raw")
    train(config_of(tmp_path / "plain", "train.steps=1"))
    with pytest.raises(UserError, match="was trained with other µP settings"):
        train(config_of(tmp_path / "wrong", f"checkpoint.init_from={tmp_path / 'plain'}", MUP))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("optimizer.name=lars", "no rules for lars"),
        ("optimizer.name=rmsprop", "no rules for rmsprop"),
        ("optimizer.adam_w_mode=false", "adam_w_mode: .* L2 would change with the width"),
        ("model.scale_embeddings=true", "grows with the width"),
    ],
)
def test_what_would_not_transfer_is_refused(keys, said):
    with pytest.raises(UserError, match=said):
        config_of(None, MUP, keys)


def test_the_automatic_rate_and_the_first_values_go_by_the_base_width():
    wide = config_of(None, MUP, "model.hidden_size=1024")
    assert wide.optimizer.lr == config_of(None).optimizer.lr
    matrix = wide.description.tensors["decoder.layers.0.mlp.linear_fc1.weight"]
    assert (wide.model.init_std, matrix.initialisation.std) == (0.08, 0.02)
