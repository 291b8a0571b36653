"""LLaMA-Factory configs of our own writing. LLAMA_FACTORY=CHECKOUT also tries its examples."""

import json
import os
from pathlib import Path

import pytest
import yaml

from launcher.cli import migrate, plan
from launcher.errors import UserError
from launcher.options.values import get_key

START = "model_name_or_path: acme/base\ndo_train: true\ndataset: questions\n"
INFO = {
    "questions": {"file_name": "q.json", "columns": {"prompt": "q", "response": "a"}},
    "usual": {"file_name": "usual.json"},
    "pairs": {
        "hf_hub_url": "acme/pairs",
        "split": "best",
        "ranking": True,
        "formatting": "sharegpt",
        "columns": {"messages": "turns", "chosen": "good", "rejected": "bad"},
    },
    "pictures": {"file_name": "p.json", "columns": {"prompt": "q", "images": "i"}},
    "odd": {"file_name": "o.json", "formatting": "sharegpt", "tags": {"user_tag": "gpt"}},
}


@pytest.fixture
def migrated(tmp_path, capsys):
    """Gives the exit status, the printed values and the account."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(INFO))
    (tmp_path / "data/q.json").write_text(json.dumps([{"q": "Why?", "a": "So.", "system": "No"}]))
    (file := tmp_path / "examples/mine.yaml").parent.mkdir()

    def run(text, *arguments):
        file.write_text(text)
        status = migrate.main([str(file), *arguments])
        out, err = capsys.readouterr()
        return status, yaml.safe_load(out), " ".join(err.split())

    return run


def test_a_silent_file_gets_llama_factorys_defaults(migrated, tmp_path):
    status, values, account = migrated(START)
    assert status == 0
    assert "one device" in account
    assert {"override /finetune": "lora"} in values["defaults"]
    assert {"override /schedule": "polynomial"} in values["defaults"]
    assert values["finetune"]["lora"] == {"rank": 8, "alpha": 16, "separate_parts": True}
    adamw = {"lr": 5e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "clip_grad": 1}
    assert values["optimizer"] == adamw
    assert values["dataset"] == {
        "path": [str(tmp_path / "data/q.json")],
        "format": "alpaca",
        "columns": {"instruction": "q", "output": "a", "system": "not_read"},
        "seq_length": 2048,
        "split": [100, 0, 0],
    }


@pytest.mark.parametrize(
    ("arguments", "key", "expected"),
    [
        ("--devices 4 gradient_accumulation_steps=3", "train.global_batch_size", 96),
        ("ray_num_workers=2", "parallel.nproc", 2),
        ("max_steps=7", "train.steps", 7),
        ("learning_rate=1e-4", "optimizer.lr", 1e-4),
        ("max_grad_norm=0", "optimizer.clip_grad", None),
        ("lora_rank=16 use_rslora=true", "finetune.lora.alpha", 128),
        ("lora_target=q_proj,v_proj", "finetune.lora.targets", ["linear_qkv"]),
        ("lora_target=q_proj,v_proj", "finetune.lora.skipped_parts", ["k_proj"]),
        ("adapter_name_or_path=acme/a", "finetune.lora", {"adapter": "acme/a"}),
        ("adapter_name_or_path=acme/a create_new_adapter=true", "model.adapter", "acme/a"),
        ("warmup_ratio=0.1 warmup_steps=5", "schedule", {"warmup_steps": 5}),
        ("warmup_steps=0.2", "schedule", {"warmup_fraction": 0.2}),
        ("lr_scheduler_type=constant warmup_ratio=0.1", "schedule", {"warmup_steps": 0}),
        ("val_size=0.1", "dataset.split", [90, 10, 0]),
        ("val_size=0.1 eval_strategy=steps logging_steps=4", "train.eval_every", 4),
        ("save_strategy=no", "checkpoint.every", 0),
        ("quantization_bit=4 quantization_method=bnb", "finetune.lora.base_precision", "nf4"),
        ("quantization_type=fp4", "finetune.lora.base_precision", None),
        ("max_samples=5", "dataset.max_rows", 5),
        ("template=qwen3", "dataset.enable_thinking", True),
        ("stage=pt", "dataset.columns", {"text": "q"}),
        ("stage=dpo dataset=pairs,pairs", "dataset.path", ["hf://datasets/acme/pairs"]),
        ("fp8=false fp8_backend=auto", "train.precision", "fp32"),
        ("stage=dpo dataset=pairs", "dataset.path", ["hf://datasets/acme/pairs"]),
        ("stage=dpo dataset=pairs", "dataset.parts", {"train": "best"}),
        ("stage=dpo dataset=pairs lora_dropout=0.1", "finetune.lora.dropout", None),
        (
            "stage=dpo dataset=pairs adapter_name_or_path=acme/a",
            "finetune.preference.reference",
            "${model.path}",
        ),
        ("dataset_dir=nowhere", "dataset.path", "???"),
        ("use_dora=false", "model.path", "acme/base"),
    ],
)
def test_an_argument_keeps_its_meaning(migrated, arguments, key, expected):
    status, values, _ = migrated(START, *arguments.split())
    assert (status, get_key(values, key)) == (0, expected)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("stage=ppo", "stage: ppo"),
        ("finetuning_type=freeze", "finetuning_type: freeze"),
        ("use_dora=true", "use_dora"),
        ("quantization_bit=8", "a quantised base has 4 bits"),
        ("quantization_bit=4 quantization_type=fp4", "quantization_type: fp4"),
        ("quantization_bit=4 quantization_method=hqq", "quantization_method: hqq"),
        ("quantization_bit=4 finetuning_type=full", "a quantised base needs lora"),
        ("quantization_bit=4 stage=dpo dataset=pairs ref_model=a/b", "ref_model_quantization_bit"),
        ("mask_history=true", "mask_history"),
        ("learning_rat=1", "learning_rat: migrate does not know"),
        ("lora_target=c_attn", "c_attn has no counterpart"),
        ("val_size=100", "val_size: 100"),
        ("template=alpaca", "template: alpaca"),
        ("do_train=false", "do_train: false"),
        ("learning_rate=-1", "optimizer.lr"),
        ("dataset=questions,usual", "dataset usual: it needs another dataset.columns"),
        ("dataset=pictures", "it has images"),
        ("dataset=pairs", "its ranking"),
        ("dataset=odd", "its user_tag"),
    ],
)
def test_what_makes_another_run_is_named(migrated, argument, words):
    status, _, account = migrated(START, *argument.split())
    assert status == 2
    assert words in account.partition("NOT the same run:")[2].partition("Assumed,")[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no argument of LLaMA-Factory"),
        ("- a\n", "no argument of LLaMA-Factory"),
        ("3\n", "mine.yaml"),
        ("stage: [\n", "mine.yaml, line"),
        ("stage: ${\n", "mine.yaml"),
        ("lora_rank: wide\n", "lora_rank: Input should be a valid integer"),
        ("dataset: question\n", "has no 'question'. Did you mean"),
    ],
)
def test_a_bad_file_gets_a_short_error(migrated, text, words):
    with pytest.raises(UserError, match=words):
        migrated(text)


@pytest.mark.parametrize(
    "more",
    ["quantization_bit: 4", "use_unsloth: true", "deepspeed: {zero_optimization: {stage: 3}}"],
)
def test_an_adapter_that_llama_factory_cannot_merge_is_trained_further(migrated, more):
    status, values, account = migrated(
        f"{START}adapter_name_or_path: acme/a\ncreate_new_adapter: true\n{more}\n"
    )
    assert (status, values["finetune"]["lora"]["adapter"]) == (0, "acme/a")
    assert "adapter" not in values["model"]
    assert "LLaMA-Factory ignores it" in account


def test_no_secret_is_printed(migrated):
    secrets = ("hf_hub_token=sesame1", "swanlab_api_key=sesame2", "own_password=sesame3")
    assert "sesame" not in repr(migrated(START, *secrets, "--explain"))


@pytest.mark.skipif("LLAMA_FACTORY" not in os.environ, reason="needs a checkout of LLaMA-Factory")
def test_its_examples_for_text_migrate_and_plan(tmp_path, capsys):
    examples, tried = Path(os.environ["LLAMA_FACTORY"], "examples"), []
    (tmp_path / "experiment").mkdir()
    for file in sorted([*examples.glob("train_lora/*.yaml"), *examples.glob("train_full/*.yaml")]):
        given, status = yaml.safe_load(file.read_text()), migrate.main([str(file)])
        (tmp_path / f"experiment/{file.stem}.yaml").write_text(capsys.readouterr().out)
        is_for_text = given["stage"] in ("pt", "sft", "dpo") and "image_max_pixels" not in given
        assert status == (0 if is_for_text else 2), file
        if is_for_text:
            model = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"
            flags = ["--config-dir", str(tmp_path), f"+experiment={file.stem}", model]
            assert plan.main(flags) == 0, file
            capsys.readouterr()
            tried.append(file.name)
    print(*tried)
    assert tried
