"""Multi-token prediction, against equations 21 to 25 of DeepSeek-V3's report in plain torch."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn import functional

from launcher.families.config_json import config_from_shape
from launcher.families.registry import FAMILIES
from launcher.weights.seeded import draw
from tests.support.configs import metrics, saved_tensors, small_config
from tests.weights.huggingface.runs import PLAIN_STEP, batches_of, samples_of

pytestmark = pytest.mark.engine

LAYERS, DEPTHS, WEIGHT = 2, 2, 0.7
SETTINGS = (
    *(f"model.num_layers={LAYERS}", "model.init_std=0.1", "model.tie_embeddings=false"),
    *(f"model.mtp.num_layers={DEPTHS}", f"model.mtp.loss_weight={WEIGHT}"),
    *("finetune.name=sft", "dataset.seq_length=192", "train.global_batch_size=4"),
    *("train.eval_batches=0", "model.max_positions=192"),
)
EXTRAS = ("enorm", "hnorm", "eh_proj", "final_layernorm")
OVERLAPPED = (
    "parallel.nproc=4 parallel.distributed_optimizer=true parallel.overlap_grad_reduce=true "
    "parallel.overlap_param_gather=true"
)


def llama_of(config, weights):
    """A function of `weights`, whose last layers are the transformer blocks of the depths."""
    shape = config_from_shape(config.model) | {"num_hidden_layers": LAYERS + DEPTHS}
    llama = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**shape)
    )
    for name, tensor in config.description.tensors.items():
        if name.startswith("mtp."):
            _, _, depth, rest = name.split(".", 3)
            if rest.startswith(EXTRAS):
                continue
            tensor = replace(tensor, name=f"decoder.layers.{LAYERS + int(depth)}.{rest}")
        stored = FAMILIES["llama"].stored_as(tensor)
        for theirs, values in zip(stored.names, stored.split(weights[name]), strict=True):
            module = llama.get_submodule(theirs.removesuffix(".weight"))
            del module.weight
            module.weight = values
    return llama.model


def plain_losses(config, weights, samples):
    """The main loss, each depth's sum over the main loss's count, and the depths' true mean."""
    llama, epsilon = llama_of(config, weights), config.model.norm_epsilon
    head = weights[config.description.output.name]

    def block(number, hidden):
        rope = llama.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
        return llama.layers[number](hidden, position_embeddings=rope)

    def norm(name, hidden):
        return functional.rms_norm(hidden, hidden.shape[-1:], weights[f"{name}.weight"], epsilon)

    sums, counts = torch.zeros(1 + DEPTHS), torch.zeros(1 + DEPTHS)
    for sample in samples:
        ids, labels = sample["input_ids"], sample["labels"][0]
        hidden = llama.embed_tokens(ids)
        for number in range(LAYERS):
            hidden = block(number, hidden)
        hidden = llama.norm(hidden)
        for depth in range(1 + DEPTHS):
            if depth:
                place = f"mtp.layers.{depth - 1}"
                later_tokens = norm(f"{place}.enorm", llama.embed_tokens(ids[:, depth:]))
                both = torch.cat([later_tokens, norm(f"{place}.hnorm", hidden[:, :-1])], dim=2)
                hidden = block(LAYERS + depth - 1, both @ weights[f"{place}.eh_proj.weight"].T)
                hidden = norm(f"{place}.final_layernorm", hidden)
            sums[depth] += functional.cross_entropy(
                hidden[0] @ head.T, labels[depth:], reduction="sum"
            )
            counts[depth] += (labels[depth:] != -100).sum()
    return sums[0] / counts[0], sums[1:] / counts[0], sums[1:].sum() / counts[1:].sum()


def in_hundreds(losses, batch):
    """The usual mean, from a count that is not that of the labels."""
    return losses.sum() / 100, (batch["labels"] != -100).sum() / 100


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "settings",
    [
        "dataset.neat_pack=true",
        "finetune.name=none dataset.seq_length=32 train.recompute=full",
        "parallel.tensor=2 finetune.no_pad_to_seq_lengths=true",
        "parallel.tensor=2 parallel.sequence=true model.tie_embeddings=true",
        "parallel.context=2 dataset.neat_pack=true",
        f"parallel.context=2 train.loss={__name__}:in_hundreds",
        "parallel.pipeline=2",
        f"parallel.pipeline=2 {OVERLAPPED}",
        "parallel.pipeline=2 parallel.tensor=2 model.tie_embeddings=true",
        f"parallel.pipeline=2 {OVERLAPPED} model.tie_embeddings=true",
    ],
)
def test_the_losses_and_gradients_are_those_of_the_formula(tmp_path, train, settings):
    config = small_config(tmp_path, *SETTINGS, *PLAIN_STEP, *settings.split())
    train(config)
    tensors, seed = config.description.tensors, config.train.seed
    weights = {name: draw(tensor, seed).requires_grad_() for name, tensor in tensors.items()}
    (step,) = batches_of(config)
    main, by_depth, mean_ahead = plain_losses(config, weights, samples_of(step))
    (main + WEIGHT / DEPTHS * by_depth.sum()).backward()

    (line,) = metrics(tmp_path)
    assert (line["loss"], line["mtp_loss"]) == pytest.approx(
        (main.item(), mean_ahead.item()), abs=1e-5
    )
    saved = saved_tensors(tmp_path)
    steps = {name: weight - saved[f"model/{name}"] for name, weight in weights.items()}
    gradients = {name: weight.grad for name, weight in weights.items()}
    torch.testing.assert_close(steps, gradients, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ("model.num_layers=4", "parallel.pipeline=2 parallel.virtual_pipeline=2"),
        ("model.moe.num_experts=4 model.moe.balancing_bias=true", "parallel.pipeline=2"),
        ("finetune.name=lora", "parallel.pipeline=2 train.recompute=full"),
    ],
)
def test_other_layouts_follow_one_rank(tmp_path, train, settings, layout):
    for name, more in ("one", ""), ("two", layout):
        train(
            small_config(tmp_path / name, *SETTINGS, "train.steps=3", *f"{settings} {more}".split())
        )
    for key in ("loss", "mtp_loss", "grad_norm"):
        one, two = ([line[key] for line in metrics(tmp_path / name)] for name in ("one", "two"))
        assert two == pytest.approx(one, abs=1e-4)


@pytest.mark.slow
def test_a_later_run_keeps_the_layers_or_leaves_them_out(tmp_path, train):
    train(small_config(tmp_path / "first", *SETTINGS, "train.steps=1"))
    start = (f"checkpoint.init_from={tmp_path / 'first'}", "train.steps=1")
    train(small_config(tmp_path / "kept", *start))
    train(small_config(tmp_path / "left", *start, "model.mtp.num_layers=0"))
    (kept,), (left,) = metrics(tmp_path / "kept"), metrics(tmp_path / "left")
    assert kept["loss"] == left["loss"]
    assert "mtp_loss" in kept and "mtp_loss" not in left
