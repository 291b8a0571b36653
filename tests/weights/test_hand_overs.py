"""Each stage starts at the loss at which the last one ended, and an export gives that loss."""

import json
import shutil

import pytest
import torch

from launcher.cli.generating.sources import of_checkpoint
from launcher.cli.saved_model import has_base_tokenizer
from launcher.store.manifest import find_checkpoint
from tests.support import probes
from tests.support.configs import metrics, small_config
from tests.weights.huggingface.models import load_model, read_tensors, save_model
from tests.weights.huggingface.runs import CONSTANT_RATE, batches_of, export, samples_of

pytestmark = [pytest.mark.slow, pytest.mark.engine]

ROWS = [
    {"prompt": f"Say {word}.", "chosen": f"{word}, {word} and {word}.", "rejected": "No."}
    for word in ("apple", "quince", "fig", "melon")
]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32}
# With these rates, most weights move by less than the type can show.
RATES = {"bf16": 1.5e-5, "fp16": 2e-6}


class Stages:
    """Runs in one folder and precision, which train and validate on the same four rows."""

    def __init__(self, folder, train, precision):
        self.folder, self._train, self.precision = folder, train, precision
        answers = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
        for name, rows in (("pairs", ROWS), ("answers", answers)):
            (folder / f"{name}.json").write_text(json.dumps(rows))

    def config(self, name, finetune, *overrides):
        data = self.folder / ("pairs.json" if "dpo" in finetune else "answers.json")
        return small_config(
            self.folder / name,
            *(f"finetune.name={finetune}", f"train.precision={self.precision}", *CONSTANT_RATE),
            *("dataset.name=files", f"dataset.path={data}", f"dataset.val_path={data}"),
            *("dataset.seq_length=96", "train.global_batch_size=4", "train.steps=1"),
            *(["train.loss_scale=64"] if self.precision == "fp16" else []),
            *overrides,
        )

    def train(self, *settings):
        return self._train(self.config(*settings))

    def after(self, name):
        return f"checkpoint.init_from={self.folder / name}"

    def export(self, name, *flags):
        return export(self.folder / name, self.folder / "".join([name, "_out", *flags]), *flags)

    def scores(self, logits_of, config):
        """The summed log-probability of each answer, and the number of their tokens."""
        samples = samples_of(batches_of(config)[0])
        sums = [
            -torch.nn.functional.cross_entropy(
                logits_of(each["input_ids"])[0].float(), each["labels"][0], reduction="sum"
            ).item()
            for each in samples
        ]
        return sums, sum(int((each["labels"] != -100).sum()) for each in samples)

    def loss(self, logits_of, config):
        sums, tokens = self.scores(logits_of, config)
        return -sum(sums) / tokens


def in_transformers(model):
    return torch.no_grad()(lambda ids: model(ids).logits)


@pytest.fixture(scope="module", params=["bf16", "fp16"])
def tuned(request, tmp_path_factory, train):
    """A LoRA run on a bf16 model, whose small steps bf16 weights could not show."""
    stages = Stages(tmp_path_factory.mktemp("tuned"), train, request.param)
    save_model(stages.folder / "base", "qwen2", torch.bfloat16, **WIDE)
    stages.on_base = "model.name=hf", f"model.path={stages.folder / 'base'}"
    rate = f"optimizer.lr={RATES[request.param] * 6}"
    stages.summary = stages.train("lora", "lora", *stages.on_base, rate, "train.steps=8")
    stages.answers = stages.config("lora", "lora", *stages.on_base)
    return stages


def evaluated(config, rank):
    from launcher.train.session import evaluate

    return evaluate(config, rank, config.run_dir)["val_loss"]


def keeps_the_gain(summary):
    gain = summary["initial_val_loss"] - summary["val_loss"]
    return pytest.approx(summary["val_loss"], abs=gain / 5)


def test_rounding_to_the_nearest_would_lose_the_tuning(tuned):
    summary = tuned.train("nearest", "lora", tuned.after("lora"), "model.rounding=nearest")
    assert summary["initial_val_loss"] != keeps_the_gain(tuned.summary)


@pytest.mark.parametrize(
    ("finetune", "layout"), [("lora", ""), ("sft", ""), ("sft", "parallel.tensor=2")]
)
def test_a_run_starts_and_stays_at_a_lora_runs_loss(tuned, finetune, layout):
    still = "optimizer.lr=1e-12", *layout.split()
    summary = tuned.train(finetune + layout + "2", finetune, tuned.after("lora"), *still)
    assert summary["initial_val_loss"] == keeps_the_gain(tuned.summary)
    assert summary["val_loss"] == keeps_the_gain(tuned.summary)


@pytest.mark.parametrize("finetune", ["dpo", "dpo_lora"])
def test_dpo_and_its_reference_start_from_a_lora_runs_model(tuned, one_rank, finetune):
    reference = f"finetune.preference.reference={tuned.export('lora', '--overwrite')}"
    config = tuned.config(finetune, finetune, tuned.after("lora"), reference)
    loss = tuned.loss(lambda ids: one_rank.call(probes.logits, config, ids)[0], tuned.answers)
    assert loss == keeps_the_gain(tuned.summary)
    one_rank.train(config)
    assert metrics(config.run_dir)[0]["reward_margin"] == 0


def test_exports_and_generate_give_a_lora_runs_loss(tuned):
    source = of_checkpoint(*find_checkpoint(tuned.folder / "lora"), "raw", None)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[tuned.precision]
    for model in (
        load_model(tuned.export("lora")),
        load_model(tuned.export("lora", "--dtype", tuned.precision)),
        source.load(dtype, torch.device("cpu")),
    ):
        assert tuned.loss(in_transformers(model), tuned.answers) == keeps_the_gain(tuned.summary)


def test_an_fp32_run_keeps_its_tuning_when_it_is_evaluated_in_16_bits(tuned, one_rank):
    settings = "in_fp32", "sft", *tuned.on_base, f"optimizer.lr={RATES[tuned.precision]}"
    summary = tuned.train(*settings, "train.precision=fp32", "train.steps=2")
    assert one_rank.call(evaluated, tuned.config(*settings))[0] == keeps_the_gain(summary)


def test_a_full_run_measures_and_hands_on_its_master_weights(tuned, one_rank):
    settings = "sft", *tuned.on_base, f"optimizer.lr={RATES[tuned.precision]}", "train.steps=4"
    summary = tuned.train("full", *settings, "train.eval_every=1")
    exported = tuned.loss(in_transformers(load_model(tuned.export("full"))), tuned.answers)
    nearest = tuned.train("full_nearest", *settings, "model.rounding=nearest")
    assert exported == keeps_the_gain(summary) != nearest["val_loss"]
    # Evaluations leave training as it was.
    torch.testing.assert_close(
        *(read_tensors(tuned.export(name, "--overwrite")) for name in ("full", "full_nearest")),
        rtol=0,
        atol=0,
    )
    assert one_rank.call(evaluated, tuned.config("full", *settings))[0] == summary["val_loss"]
    later = tuned.train("after_full", "lora", tuned.after("full"), "optimizer.lr=1e-12")
    assert later["initial_val_loss"] == keeps_the_gain(summary)
    changes = "train.precision=fp32", "train.steps=5", "optimizer.lr=1e-12"
    consent = "checkpoint.allow_changes=[train.precision,train.loss_scale,optimizer.lr]"
    resumed = tuned.train("full", *settings, *changes, consent)
    assert resumed["val_loss"] == pytest.approx(exported, abs=1e-4)


def test_a_link_to_a_checkpoint_exports_the_base_as_its_run_rounded_it(tuned):
    settings = "model.rounding=nearest", "train.precision=auto", "train.loss_scale=null"
    summary = tuned.train("auto", "lora", tuned.after("lora"), *settings)
    in_fp32 = read_tensors(tuned.export("auto"))
    # On an accelerator, `auto` would have come to bf16.
    (tuned.folder / "auto/summary.json").write_text(json.dumps(summary | {"device": "cuda"}))
    (tuned.folder / "auto/config.yaml").touch()  # The command writes it, and it marks a run.
    (tuned.folder / "link").symlink_to(tuned.folder / "auto/checkpoints/step_1")
    in_bf16 = read_tensors(tuned.export("auto", "--overwrite"))
    assert not all(in_bf16[name].equal(in_fp32[name]) for name in in_fp32)
    torch.testing.assert_close(read_tensors(tuned.export("link")), in_bf16, rtol=0, atol=0)


def test_an_adapter_is_exported_alone_when_its_base_run_is_gone(tmp_path, train):
    stages = Stages(tmp_path, train, "fp32")
    train(small_config(tmp_path / "text"))
    stages.train("lora", "lora", stages.after("text"))
    expected = read_tensors(stages.export("lora", "--adapter"))
    for folder in (tmp_path / "text", tmp_path / "lora/checkpoints/base"):
        shutil.rmtree(folder)
    alone = stages.export("lora", "--adapter", "--dtype=fp32")
    assert not (alone / "adapter_base").exists()
    torch.testing.assert_close(read_tensors(alone), expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-2)])
@pytest.mark.parametrize("finetune", ["dpo", "dpo_lora"])
def test_the_chain_of_pretraining_lora_dpo_and_export(
    tmp_path, train, one_rank, precision, tolerance, finetune
):
    stages = Stages(tmp_path, train, precision)
    train(small_config(tmp_path / "text", f"train.precision={precision}", "model.init_std=0.1"))
    lora = stages.config(
        "lora", "lora", stages.after("text"), "train.steps=25", "optimizer.lr=3e-2"
    )
    tuned = train(lora)
    assert tuned["val_loss"] < tuned["initial_val_loss"] - 20 * tolerance
    pretrained = in_transformers(load_model(stages.export("text")))
    assert stages.loss(pretrained, lora) == pytest.approx(tuned["initial_val_loss"], abs=tolerance)

    dpo = stages.config("dpo", finetune, stages.after("lora"), "train.steps=8", "optimizer.lr=1e-3")
    first_loss = stages.loss(lambda ids: one_rank.call(probes.logits, dpo, ids)[0], lora)
    assert first_loss == pytest.approx(tuned["val_loss"], abs=tolerance)
    summary = train(dpo)
    assert summary["val_loss"] < 0.693 - 10 * tolerance

    before, after = (
        torch.tensor(stages.scores(in_transformers(load_model(stages.export(name))), dpo)[0])
        for name in ("lora", "dpo")
    )
    chosen, rejected = (after - before).view(-1, 2).unbind(1)
    loss = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
    assert loss.item() == pytest.approx(summary["val_loss"], abs=tolerance)


def test_an_export_finds_its_run_through_a_link_and_past_a_pruned_step(tmp_path, train):
    stages, disk = Stages(tmp_path, train, "fp32"), tmp_path / "disk"
    save_model(tmp_path / "base", "qwen3")
    on_base = "model.name=hf", f"model.path={tmp_path / 'base'}", "checkpoint.keep=1"
    stages.train("first", "sft", *on_base)
    stages.train("second", "sft", stages.after("first"))
    stages.train("first", "sft", *on_base, "train.steps=3")
    assert not (tmp_path / "first/checkpoints/step_1").exists()
    assert has_base_tokenizer(find_checkpoint(tmp_path / "second")[1])

    link = tmp_path / "second/checkpoints"
    link.symlink_to(link.rename(disk))
    for name in ("base", "first"):
        shutil.rmtree(tmp_path / name)
    assert "<stop>" in (stages.export("second") / "tokenizer.json").read_text()
    assert of_checkpoint(*find_checkpoint(tmp_path / "second"), "raw", None).tokenizer.chat_template
