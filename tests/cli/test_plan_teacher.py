"""What `plan` says of a teacher, and what it refuses."""

import json
import subprocess
import sys

import pytest

from launcher.cli.compose import compose_config
from launcher.cli.plan import main
from launcher.errors import ConfigError, UserError
from tests.weights.huggingface.models import save_tokenizer

SHAPE = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 1000}
SMALL = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4}
LARGE = {"num_hidden_layers": 30, "hidden_size": 4096, "num_attention_heads": 32}


@pytest.fixture
def overrides(tmp_path):
    for name, shape in ("student", SMALL), ("teacher", LARGE):
        save_tokenizer(folder := tmp_path / name)
        shape = SHAPE | shape | {"intermediate_size": 2 * shape["hidden_size"]}
        (folder / "config.json").write_text(json.dumps(shape))
    return [
        *("model=hf", f"model.path={tmp_path / 'student'}", "finetune=distill", "train.steps=10"),
        *(f"finetune.distill.teacher={tmp_path / 'teacher'}", "train.device=cuda"),
    ]


def test_a_large_teachers_pass_is_the_runs_peak(overrides, capsys):
    main(["--json", *overrides, "parallel.nproc=2", "--device-memory", "8GB"])
    plan = json.loads(capsys.readouterr().out)
    teacher = plan["teacher"]
    assert plan["memory_bytes_per_rank"] == teacher["memory_bytes_per_rank"]
    # Its weights in bf16, with no gradients or master weights.
    assert 2 < teacher["memory_bytes_per_rank"] / teacher["parameters"] < 2.2
    assert plan["layouts"]
    for layout in plan["layouts"]:
        assert {"parallel.tensor=2", "parallel.pipeline=2"} & {*layout["overrides"]}
        assert layout["memory_bytes_per_rank"] > teacher["parameters"]


def test_it_needs_no_torch(overrides):
    script = (
        "import sys; from launcher.__main__ import main;sys.exit(main() or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "plan", *overrides]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "on disk, at 516 bytes a trained token" in " ".join(result.stdout.split())


def test_a_teacher_that_cannot_serve_is_refused(overrides, tmp_path):
    file = tmp_path / "teacher" / "tokenizer.json"
    document = json.loads(file.read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"distill\.teacher: .* another vocabulary"):
        main(overrides)
    file = file.with_name("config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": 64}))
    with pytest.raises(UserError, match=r"distill\.teacher: dataset\.seq_length: 1024 exceeds"):
        main(overrides)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("finetune=distill", "finetune.distill.teacher: give"),
        ("finetune=sft finetune.distill.teacher=a/b", "it needs finetune=distill"),
        ("finetune=distill finetune.distill.teacher=a/b train.loss=a:b", "a loss of its own"),
        ("finetune=distill finetune.distill.teacher=a/b finetune.lora.rank=4", "distill_lora"),
        ("finetune=distill finetune.distill.weight=1.5", "finetune.distill.weight"),
    ],
)
def test_keys_without_effect_are_refused(arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        compose_config(arguments.split())
