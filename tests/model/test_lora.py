import json
import math
import re
import shlex

import pytest
import torch

from launcher.errors import UserError
from launcher.launch.resuming import open_run
from launcher.planning.plan import make_plan
from launcher.store.manifest import find_checkpoint
from launcher.train.monitor.outcome import collecting_warnings
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.weights.huggingface.models import load_model, logits_of, sample_ids, save_model
from tests.weights.huggingface.runs import (
    batches_of,
    export,
    loss_and_backward,
    plain_adamw_losses,
    pretrained_config,
)

# Plain SGD without clipping, so that a gradient of the wrong size shows.
SGD = ("optimizer.name=sgd", "optimizer.lr=0.2", "optimizer.clip_grad=null")
ADAMW = ("optimizer.lr=0.02", "optimizer.eps=1e-5")


def lora_config(run_dir, base, *overrides):
    lora = ("finetune.name=lora", "finetune.lora.rank=3", "finetune.lora.alpha=7.5")
    return pretrained_config(run_dir, base, *lora, *overrides)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, one_rank):
    """A base model's folder, and its LoRA run on one rank."""
    folders = {}

    def get(variant):
        if variant not in folders:
            folder = folders[variant] = tmp_path_factory.mktemp(variant)
            # The balancing loss depends on which tokens share a rank.
            changes = {"router_aux_loss_coef": 0.0} if "moe" in variant else {}
            changes |= {"num_hidden_layers": 4} if variant == "qwen2" else {}
            save_model(folder / "base", variant, **changes)
            one_rank.train(lora_config(folder / "run", folder / "base", *SGD))
        return folders[variant] / "base", folders[variant] / "run"

    return get


@pytest.mark.engine
def test_a_run_starts_at_the_base_loss_and_saves_only_adapters(reference):
    base, run = reference("llama_biases")
    first_step = batches_of(lora_config(None, base))[0]
    assert losses(run)[0] == pytest.approx(
        loss_and_backward(load_model(base), first_step), abs=1e-5
    )
    tensors = saved_tensors(run)
    assert all(key.endswith((".lora_a", ".lora_b")) for key in tensors)
    assert len(find_checkpoint(run)[1].names("model")) == 2 * 4 * 2
    assert all(tensor.abs().max() > 1e-3 for tensor in tensors.values())


@pytest.mark.engine
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("llama_biases", "parallel.tensor=2"),
        ("llama_biases", "parallel.tensor=2 parallel.sequence=true train.recompute=full"),
        ("llama_biases", "parallel.context=2"),
        ("qwen3", "parallel.pipeline=2 train.recompute=full"),
        ("qwen3", "train.recompute=selective"),
        (
            "qwen3",
            "parallel.nproc=2 parallel.distributed_optimizer=true "
            "parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true",
        ),
        ("qwen2", "parallel.pipeline=2 parallel.virtual_pipeline=2 train.micro_batch_size=1"),
        ("gpt2", "parallel.pipeline=2"),
        ("qwen3_moe", "parallel.tensor=2"),
        ("qwen3_moe", "parallel.expert=2"),
        ("deepseek_v3", "parallel.tensor=2 train.recompute=full"),
        ("gpt_oss", "parallel.tensor=2"),
    ],
)
@pytest.mark.slow_after(3)
def test_every_layout_trains_the_same_adapters(tmp_path, train, reference, variant, layout):
    base, expected = reference(variant)
    train(lora_config(tmp_path, base, *SGD, *layout.split()))
    for key in ("loss", "grad_norm"):
        found, wanted = ([line[key] for line in metrics(run)] for run in (tmp_path, expected))
        assert found == pytest.approx(wanted, abs=1e-4)
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(expected), rtol=0, atol=1e-4)


@pytest.mark.engine
@pytest.mark.slow
def test_bf16_stays_near_fp32(tmp_path, train, reference):
    base, expected = reference("qwen3")
    train(lora_config(tmp_path, base, *SGD, "train.precision=bf16", "parallel.tensor=2"))
    assert losses(tmp_path) == pytest.approx(losses(expected), rel=0.01)


def replicas_after_a_step(config, rank):
    from launcher.train.state.local_model import LocalModel
    from launcher.train.step.passes import Passes

    state = LocalModel(config, rank)
    for entry in state.table:
        if entry.name.endswith("lora_b"):
            entry.parameter.data.fill_(0.1)
    Passes(state).train(batches_of(config)[0], step=0, loss_scale=1.0)
    adapters = [entry for entry in state.table if entry.parameter.requires_grad]
    return {e.name: e.parameter.main_grad.clone() for e in adapters if e.tensor.split is None}


@pytest.mark.engine
@pytest.mark.parametrize("sequence", ["false", "true"])
def test_replicas_get_one_gradient_under_dropout(two_ranks, reference, sequence):
    base, _ = reference("qwen3")
    layout = ("parallel.tensor=2", f"parallel.sequence={sequence}")
    first, second = two_ranks.call(
        replicas_after_a_step, lora_config(None, base, *layout, "finetune.lora.dropout=0.3")
    )
    assert len(first) == 8
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    without, _ = two_ranks.call(replicas_after_a_step, lora_config(None, base, *layout))
    assert not any(torch.allclose(first[name], without[name]) for name in first)


@pytest.mark.engine
def test_resuming_is_exact_with_dropout_and_recompute_changes_nothing(tmp_path, train, reference):
    base, _ = reference("qwen3")
    common = ("optimizer.name=fused_ema_adamw", "finetune.lora.dropout=0.3", "parallel.tensor=2")
    train(lora_config(tmp_path / "whole", base, *common))
    for stop in (1, "null"):
        more = (f"train.stop_after_steps={stop}", "train.recompute=full")
        train(lora_config(tmp_path / "parts", base, *common, *more))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    tensors = [saved_tensors(tmp_path / name) for name in ("parts", "whole")]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "fused_ema_adamw", "lars", "rmsprop"])
def test_each_optimizer_trains_only_the_targets(tmp_path, train, reference, optimizer):
    base, _ = reference("qwen3")
    overrides = ("finetune.lora.targets=[linear_fc2]", "train.steps=8", "train.eval_batches=2")
    summary = train(lora_config(tmp_path, base, f"optimizer.name={optimizer}", *overrides))
    assert summary["val_loss"] < summary["initial_val_loss"]
    assert all(".linear_fc2.lora_" in key for key in saved_tensors(tmp_path))


@pytest.mark.parametrize("variant", ["llama_biases", "qwen3", "qwen3_moe", "gpt2"])
def test_the_merged_export_equals_the_adapter_in_peft(tmp_path, reference, variant):
    from peft import AutoPeftModelForCausalLM

    (base, run), ids = reference(variant), sample_ids()
    merged = load_model(export(run, tmp_path / "merged"))
    adapted = AutoPeftModelForCausalLM.from_pretrained(export(run, tmp_path / "peft", "--adapter"))
    assert (logits_of(merged, ids) - logits_of(load_model(base), ids)).abs().max() > 0.1
    torch.testing.assert_close(logits_of(merged, ids), logits_of(adapted, ids), rtol=0, atol=1e-4)
    theirs = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(merged.state_dict(), theirs, rtol=0, atol=1e-6)


def test_training_follows_peft_when_fused_layers_share_their_a(tmp_path, one_rank, reference):
    from peft import PeftModel

    base, _ = reference("llama_biases")
    overrides = (*ADAMW, "train.steps=4")
    config = lora_config(tmp_path / "run", base, *overrides)
    one_rank.train(config)
    one_rank.train(lora_config(tmp_path / "start", base, "train.steps=1", "optimizer.lr=1e-30"))
    start = export(tmp_path / "start", tmp_path / "adapter", "--adapter")
    model = PeftModel.from_pretrained(load_model(base), start, is_trainable=True)
    for layer in model.base_model.model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        attention.k_proj.lora_A = attention.v_proj.lora_A = attention.q_proj.lora_A
        mlp.up_proj.lora_A = mlp.gate_proj.lora_A
    expected = plain_adamw_losses(model, config, batches_of(config))
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)
    merged, ids = load_model(export(tmp_path / "run", tmp_path / "merged")), sample_ids()
    torch.testing.assert_close(logits_of(merged, ids), logits_of(model, ids), rtol=0, atol=1e-4)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("variant", "also_train", "layout"),
    [
        ("qwen3", "[output_layer,norms]", "parallel.pipeline=2 train.recompute=full"),
        ("qwen2", "[embedding]", "parallel.tensor=2 parallel.sequence=true train.recompute=full"),
        ("qwen3_moe", "[router,output_layer]", "parallel.expert=2"),
        ("gpt2", "[embedding,norms]", "parallel.nproc=2 parallel.distributed_optimizer=true"),
    ],
)
@pytest.mark.slow_after(1)
def test_whole_tensors_train_beside_the_adapters(tmp_path, train, variant, also_train, layout):
    peft = pytest.importorskip("peft")
    base = save_model(tmp_path / "base", variant, router_aux_loss_coef=0.0)
    settings = tmp_path / "base", *SGD, f"finetune.lora.also_train={also_train}"
    config = lora_config(tmp_path / "one", *settings)
    train(config)
    train(lora_config(tmp_path / "two", *settings, *layout.split(), "train.stop_after_steps=1"))
    train(lora_config(tmp_path / "two", *settings, *layout.split()))
    saved = saved_tensors(tmp_path / "one")
    torch.testing.assert_close(saved_tensors(tmp_path / "two"), saved, rtol=0, atol=1e-4)
    weights = [tensor for name, tensor in saved.items() if name.startswith("model/")]
    assert sum(map(torch.numel, weights)) == make_plan(config, "cpu").trainable_parameters

    merged = load_model(export(tmp_path / "one", tmp_path / "merged"))
    words = {"embedding": "embed|wte|wpe", "output_layer": "lm_head", "norms": "norm|ln_"}
    trained = "|".join(
        (words | {"router": r"mlp.gate\."})[word] for word in config.finetune.lora.also_train
    )
    before, after = base.state_dict(), merged.state_dict()
    for name in (name for name in before if not re.search("_proj|c_attn|c_fc", name)):
        is_tied = config.model.tie_embeddings and re.search("embed|wte|lm_head", name)
        assert before[name].equal(after[name]) != bool(is_tied or re.search(trained, name)), name
    if "moe" not in variant:
        adapted = peft.PeftModel.from_pretrained(
            base, export(tmp_path / "one", tmp_path / "peft", "--adapter")
        )
        ids = sample_ids()
        torch.testing.assert_close(
            logits_of(adapted, ids), logits_of(merged, ids), rtol=0, atol=1e-4
        )


@pytest.mark.engine
@pytest.mark.slow
def test_a_stop_token_that_the_base_never_learned_is_named_and_the_advice_mends_it(tmp_path, train):
    model = save_model(tmp_path / "base", "qwen2")
    (tmp_path / "chats.json").write_text(json.dumps([{"instruction": "Hi.", "output": "Ok"}] * 8))
    data = "dataset.name=files", f"dataset.path={tmp_path / 'chats.json'}"
    settings = tmp_path / "base", *data, *ADAMW, "train.steps=40", "dataset.seq_length=32"
    assert "also_train" not in str(train(lora_config(tmp_path / "sound", *settings))["warnings"])

    stop = 2
    model.lm_head.weight.data[[stop, -1, -2, -3]] = model.lm_head.weight.data[-1].clone()
    model.save_pretrained(tmp_path / "base")
    stuck = train(lora_config(tmp_path / "stuck", *settings))
    (warning,) = (text for text in stuck["warnings"] if "<stop>" in text)
    advice = shlex.split(warning.rpartition(" with ")[2].rstrip("."))
    mended = train(lora_config(tmp_path / "mended", *settings, *advice))
    # One label in three is the stop token, which shares its chance with three twins.
    assert stuck["loss"] > math.log(4) / 3 > 4 * mended["loss"]
    assert "also_train" not in str(mended["warnings"])

    # One step leaves the rows alike, but the token has been trained, and DPO has no need to.
    train(
        lora_config(tmp_path / "taught", *settings, *advice, "train.steps=1", "optimizer.lr=1e-3")
    )
    for start, is_warned in (("taught", False), ("stuck", True)):
        pairs = "finetune.name=dpo_lora", "train.steps=1", "dataset.seq_length=128"
        config = small_config(
            tmp_path / f"dpo_{start}", *pairs, f"checkpoint.init_from={tmp_path / start}"
        )
        assert ("also_train" in str(train(config)["warnings"])) == is_warned


@pytest.mark.engine
def test_an_adapter_names_the_stop_token_that_its_base_lacks(tmp_path, train):
    base = tmp_path / "base"
    save_model(base, "qwen2")
    (tmp_path / "chats.json").write_text(json.dumps([{"instruction": "Hi.", "output": "Ok"}] * 8))
    data = "dataset.name=files", f"dataset.path={tmp_path / 'chats.json'}", "dataset.seq_length=32"
    train(lora_config(tmp_path / "run", base, *data, "train.steps=1"))
    for stops, advice in (([0], ["[0, 2]"]), ([0, 2], [])):
        (base / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
        with collecting_warnings(shown := []):
            export(tmp_path / "run", tmp_path / f"adapter{len(stops)}", "--adapter")
        assert re.findall(r"eos_token_id=(.*) to generate", " ".join(shown)) == advice


@pytest.mark.engine
@pytest.mark.parametrize("change", ["finetune.lora.also_train=[norms]", "finetune.lora.rank=4"])
def test_a_change_of_the_trained_tensors_is_sent_to_a_new_run(reference, change):
    base, run = reference("llama_biases")
    config = lora_config(run, base, *SGD, change, "checkpoint.allow_changes=[finetune]")
    with pytest.raises(UserError, match=r"tensors cannot change.*init_from"), open_run(config):
        pass


@pytest.mark.engine
def test_the_adapters_of_layers_that_are_not_split_learn(tmp_path, train):
    """With both factors at zero, neither would ever get a gradient."""
    latent = ("model.latent_attention.key_value_rank=16", "model.latent_attention.query_rank=24")
    short = ("dataset.seq_length=128", "train.steps=2", "model.num_layers=1")
    train(small_config(tmp_path, "finetune.name=lora", *latent, *short))
    saved = saved_tensors(tmp_path)
    assert saved["model/decoder.layers.0.self_attention.linear_kv_down_proj.lora_b"].any()
    assert all(values.any() for values in saved.values())
