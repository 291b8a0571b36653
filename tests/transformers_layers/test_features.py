"""What else a run on transformers' layers can do, each against transformers, PEFT or torch."""

import json
import re
import shutil
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import save_file

from launcher.__main__ import main
from launcher.errors import UserError
from tests.cli.test_generate import in_transformers
from tests.support.configs import losses, metrics, saved_tensors
from tests.train.test_preference import plain_losses, write_pairs
from tests.transformers_layers.small_models import save_small_model
from tests.weights.huggingface.models import (
    load_model,
    logits_of,
    read_tensors,
    sample_ids,
    save_tokenizer,
)
from tests.weights.huggingface.runs import (
    NO_UPDATE,
    PLAIN_STEP,
    batches_of,
    export,
    loss_and_backward,
    plain_adamw_losses,
    pretrained_config,
    samples_of,
)

pytestmark = pytest.mark.engine

SHARDED = ("parallel.nproc=2", "parallel.distributed_optimizer=true")


@pytest.fixture
def config_of(tmp_path):
    def config_of(*overrides, name="run"):
        chosen = "model.implementation=transformers"
        return pretrained_config(tmp_path / name, tmp_path / "base", chosen, *overrides)

    return config_of


def steps_of(config):
    return [samples_of(step) for step in batches_of(config)]


def assert_step_was_the_gradient(tmp_path, model):
    trained = dict(load_model(export(tmp_path / "run", tmp_path / "out")).named_parameters())
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter - trained[name], parameter.grad, rtol=0, atol=2e-5)


@pytest.mark.slow_after(1)
@pytest.mark.both_releases
@pytest.mark.parametrize(
    ("model_type", "changes", "overrides"),
    [
        ("cohere", {}, []),
        ("falcon_h1", {}, ["train.recompute=full", *SHARDED]),
        ("gemma4_text", {"num_kv_shared_layers": 0}, ["train.recompute=full"]),
        ("opt", {"dropout": 0.3}, ["finetune.name=none", "dataset.seq_length=32"]),
        ("rwkv", {"rescale_every": 1}, ["train.eval_batches=1", "train.eval_every=1"]),
    ],
)
def test_three_steps_equal_a_plain_loop(tmp_path, train, config_of, model_type, changes, overrides):
    """There is no dropout. RWKV divides its weights in place when it is put to evaluating."""
    model = save_small_model(tmp_path / "base", model_type, **changes).train(model_type != "opt")
    train(config := config_of("optimizer.lr=1e-3", *overrides))
    expected = plain_adamw_losses(model, config, steps_of(config))
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)
    exported, ids = load_model(export(tmp_path / "run", tmp_path / "out")).train(), sample_ids()
    if model_type != "opt":
        torch.testing.assert_close(exported(ids).logits, model(ids).logits, rtol=0, atol=1e-3)


def way_of_running(config, rank):
    from launcher.train.state.local_model import LocalModel

    (chunk,) = LocalModel(config, rank).chunks
    return chunk.runner.row_length > 0, chunk.runner.head and tuple(chunk.runner.head)


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 4,
    "long_factor": [9.0] * 4,
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("model_type", "changes", "packs", "head"),
    [
        ("granite", {"logits_scaling": 4.0}, True, (0.25, None)),
        ("vaultgemma", {"final_logit_softcapping": 30.0}, True, (1, 30)),
        ("phi", {}, True, None),
        ("mamba", {}, False, (1, None)),
        # Only a long row shows that it turns all its samples by the longest one's length.
        ("olmo", {"rope_parameters": LONGROPE}, False, (1, None)),
    ],
)
def test_the_probes_find_how_a_model_may_run(
    tmp_path, one_rank, config_of, precision, model_type, changes, packs, head
):
    save_small_model(tmp_path / "base", model_type, **changes)
    (found,) = one_rank.call(way_of_running, config_of(f"train.precision={precision}"))
    assert found == (packs, head and pytest.approx(head))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("olmoe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("bamba", {"z_loss_coefficient": 0.01}),
    ],
)
def test_a_term_that_the_model_adds_to_its_loss_is_trained(
    tmp_path, train, config_of, model_type, changes
):
    model = save_small_model(tmp_path / "base", model_type, **changes)
    train(config := config_of(*PLAIN_STEP, *SHARDED, "dataset.neat_pack=true"))
    (samples,), total = steps_of(config), 0
    counts = [int((each["labels"] != -100).sum()) for each in samples]
    for each, count in zip(samples, counts, strict=True):
        ids, labels = each["input_ids"], each["labels"]
        total += model(ids, labels=ids, shift_labels=labels).loss * count / sum(counts)
    total.backward()
    (line,) = metrics(tmp_path / "run")
    assert line["added_loss"] > 0.1
    assert line["loss"] + line["added_loss"] == pytest.approx(total.item(), abs=1e-4)
    assert_step_was_the_gradient(tmp_path, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("deepseek_v4", ["optimizer.name=fused_ema_adamw", "train.precision=bf16"]),
        ("glm_moe_dsa", ["optimizer.name=muon"]),
        ("lfm2", ["finetune.name=lora", "finetune.lora.dropout=0.2", "optimizer.name=sgd"]),
    ],
)
def test_a_run_resumes_exactly_and_exports_its_average(
    tmp_path, train, config_of, model_type, overrides
):
    before = save_small_model(tmp_path / "base", model_type).state_dict()
    overrides = [*overrides, *SHARDED, "train.eval_batches=1", "optimizer.ema_decay=0.9"]
    train(config_of(*overrides, name="whole"))
    train(config_of(*overrides, "train.stop_after_steps=1"))
    train(config_of(*overrides))
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    whole, resumed = (saved_tensors(tmp_path / name) for name in ("whole", "run"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)

    after = load_model(export(tmp_path / "run", tmp_path / "out", "--weights", "ema")).state_dict()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved and not any(".indexer." in name for name in moved)
    assert all(before[name].is_floating_point() for name in moved)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["falcon", "falcon_mamba"])
def test_lora_equals_peft_and_exports_both_ways(tmp_path, train, config_of, model_type):
    """Falcon has a subclass of nn.Linear. Mamba reads one linear layer's weight without a call."""
    peft = pytest.importorskip("peft")
    base, lora = tmp_path / "base", ("finetune.name=lora", "finetune.lora.also_train=[norms]")
    save_small_model(base, model_type)
    train(config := config_of(*lora, "optimizer.lr=1e-2", "train.recompute=full"))
    merged, ids = load_model(export(tmp_path / "run", tmp_path / "merged")), sample_ids()
    assert (logits_of(merged, ids) - logits_of(load_model(base), ids)).abs().max() > 0.05
    saved = saved_tensors(tmp_path / "run")
    idle = [key for key in saved if re.match("model/.*lora_b", key) and not saved[key].any()]
    assert len(idle) == (0 if model_type == "falcon" else 4)

    # The first loss of a run from the merged weights is what the adapters have come to.
    start = f"checkpoint.init_from={tmp_path / 'run'}"
    train(config_of(*lora, "optimizer.lr=1e-2", "train.steps=4", name="longer"))
    train(onward := config_of(start, *NO_UPDATE, name="onward"))
    longer = config_of("train.steps=4")
    found = [losses(tmp_path / "longer")[3], *losses(tmp_path / "onward")]
    expected = [loss_and_backward(merged, steps_of(each)[-1]) for each in (longer, onward)]
    assert found == pytest.approx(expected, abs=1e-4)
    if model_type == "falcon":  # PEFT refuses adapters in Mamba's mixer.
        train(config_of(*lora, *NO_UPDATE, name="start"))
        adapter = export(tmp_path / "start", tmp_path / "adapter", "--adapter")
        model = peft.PeftModel.from_pretrained(load_model(base), adapter, is_trainable=True)
        expected = plain_adamw_losses(model, config, steps_of(config))
        assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granite", "gptj"])
def test_dpo_equals_a_plain_loop(tmp_path, train, config_of, model_type):
    model, pairs = save_small_model(tmp_path / "base", model_type), write_pairs(tmp_path / "p.json")
    config = config_of(
        *("finetune.name=dpo", "dataset.name=files", f"dataset.path={pairs}"),
        *("optimizer.lr=3e-4", "optimizer.weight_decay=0"),
        *[f"finetune.preference.reference={tmp_path / 'base'}"] * (model_type == "gptj"),
    )
    train(config)
    expected = plain_losses(model, deepcopy(model), config)
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)


def penalised(losses, batch, logits):
    is_trained = batch["labels"] >= 0
    return (logits.square().mean(-1) * is_trained).sum(), is_trained.sum()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["cohere", "phi"])
def test_a_users_loss_gets_the_models_logits(tmp_path, train, config_of, model_type):
    model = save_small_model(tmp_path / "base", model_type)
    train(config := config_of(*PLAIN_STEP, f"train.loss={__name__}:penalised"))
    (samples,) = steps_of(config)
    sums, counts = zip(
        *(penalised(None, each, model(each["input_ids"]).logits) for each in samples), strict=True
    )
    (sum(sums) / sum(counts)).backward()
    assert_step_was_the_gradient(tmp_path, model)


@pytest.mark.slow
def test_a_run_stands_without_its_base(tmp_path, train, config_of, capsys):
    save_small_model(tmp_path / "base", "jamba")
    config = config_of("train.eval_batches=1", "train.stop_after_steps=2")
    train(config)
    shutil.rmtree(tmp_path / "base")
    summary = train(config_of("train.eval_batches=1"))
    folder = export(tmp_path / "run", tmp_path / "out")
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(summary["val_loss"])
    expected = in_transformers(folder, [{"role": "user", "content": "Hello"}])
    for source in (tmp_path / "run", folder):
        asked = ("--prompt", "Hello", "--max-new-tokens", "8")
        assert main(["generate", str(source), *asked]) == 0
        assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), r"allow_unused=\[extra\]"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "wrong shape"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(128, 32)}), "ties: lm_head"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, train, config_of, change, problem):
    save_small_model(tmp_path / "base", "cohere")
    tensors = {name: each.clone() for name, each in read_tensors(tmp_path / "base").items()}
    change(tensors)
    save_file(tensors, tmp_path / "base/model.safetensors")
    with pytest.raises(UserError, match=problem):
        train(config_of())


@pytest.mark.slow
def test_auto_keeps_the_layers_that_a_run_began_on(tmp_path, train, config_of):
    save_small_model(tmp_path / "base", "llama")
    train(config_of("train.stop_after_steps=1"))
    assert train(config_of("model.implementation=auto"))["step"] == 3


@pytest.mark.slow
def test_an_encoder_is_refused(tmp_path, train, config_of):
    save_small_model(tmp_path / "base", "bert", is_decoder=False)
    with pytest.raises(UserError, match="lets a token see the later ones"):
        train(config_of())


REMOTE_CODE = """
import torch
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class OwnConfig(PretrainedConfig):
    model_type = "own"


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.unused = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(128))
        self.register_buffer("calls", torch.tensor([2**40 + 1]))

    def forward(self, hidden, ids):
        self.calls += self.training or ALWAYS_COUNTS
        routed = torch.zeros_like(hidden)
        for token in ids.unique().tolist():
            routed[ids == token] = self.experts[token](hidden[ids == token])
        return routed + self.mix(hidden).cumsum(1).tanh() * (self.calls % 4)


class OwnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.lm_head = torch.nn.Embedding(128, 8), torch.nn.Linear(8, 128, False)
        self.layers = torch.nn.ModuleList([Layer()])
        self.post_init()

    def forward(self, input_ids, **unused):
        hidden = self.layers[0](self.embed_tokens(input_ids), input_ids)
        return CausalLMOutput(logits=self.lm_head(hidden).asinh())
"""


def save_remote_model(folder, always_counts):
    folder.mkdir()
    (folder / "own.py").write_text(REMOTE_CODE.replace("ALWAYS_COUNTS", str(always_counts)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    save_tokenizer(folder)
    return model.eval()


@pytest.mark.slow
def test_remote_code_trains_once_it_is_trusted(tmp_path, train, config_of):
    """Its buffer counts training's passes, and most of its experts get no token."""
    model = save_remote_model(tmp_path / "base", always_counts=False)
    with pytest.raises(UserError, match=r"add model\.trust_remote_code=true"):
        config_of()
    overlapped = *SHARDED, "parallel.overlap_grad_reduce=true"
    train(config := config_of("model.trust_remote_code=true", *PLAIN_STEP, *overlapped))
    loss_and_backward(model, *steps_of(config))
    torch.optim.SGD(model.parameters(), lr=1).step()
    folder = export(tmp_path / "run", tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_buffer_that_always_changes_is_refused(tmp_path, train, config_of):
    save_remote_model(tmp_path / "base", always_counts=True)
    with pytest.raises(UserError, match=r"changes layers\.0\.calls in its forward pass"):
        train(config_of("model.trust_remote_code=true"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "keys", "tolerance"),
    [
        ("granite", [], 1e-4),
        ("lfm2", ["optimizer.offload=true"], 1e-4),
        ("phi", ["train.precision=fp16", "train.initial_loss_scale=128"], 1e-2),
    ],
)
def test_the_stand_in_npu_trains_as_the_cpu(
    tmp_path, train, train_on_npu, config_of, model_type, keys, tolerance
):
    save_small_model(tmp_path / "base", model_type)
    shared = "train.precision=fp32", "dataset.neat_pack=true", *SHARDED
    train(config_of(*shared, name="cpu"))
    train_on_npu(config_of(*shared, *keys, "train.device=npu"))
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "cpu"), abs=tolerance)
