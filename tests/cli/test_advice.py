"""Messages that name an override are followed, and configs that would never end are refused."""

import json
import re

import pytest

from launcher.cli.compose import compose_config
from launcher.cli.plan import main as plan
from launcher.cli.prepare import main as prepare
from launcher.cli.preview import main as preview
from launcher.cli.train import main as train_command
from launcher.errors import UserError
from tests.weights.huggingface.models import save_model

LARGE = "model=llama3_70b train.device=cuda"
EXPERTS = "model.moe.num_experts=6 model.moe.top_k=2"


def refusal(*arguments):
    with pytest.raises(UserError) as error:
        compose_config(list(arguments))
    return str(error.value)


def advised_overrides(message):
    """Each way that a line advises: "Use 2 or 4" for its own key, or "Add key=value"."""
    key = message.partition(":")[0]
    if values := re.search(r"Set it to (\w+)(?: or (\w+))?", message):
        return [f"{key}={value}" for value in values.groups() if value]
    advice = re.split(r"\b(?:[Uu]se|Add|it needs) ", message)[-1]
    if overrides := re.findall(r"[a-z_.]+=\w+", advice):
        return overrides
    return [f"{key}={number}" for number in re.findall(r"\b\d+\b", advice)]


@pytest.mark.parametrize(
    "typed",
    [
        f"{LARGE} parallel.tensor=8 parallel.pipeline=16 parallel.nproc=8",
        f"{LARGE} parallel.tensor=8 parallel.pipeline=16 parallel.nproc=8 parallel.nnodes=20",
        f"{LARGE} parallel.tensor=8 parallel.pipeline=4 parallel.nproc=6",
        f"{LARGE} parallel.tensor=3",
        f"{LARGE} parallel.pipeline=7",
        f"{LARGE} parallel.pipeline=4 parallel.virtual_pipeline=3",
        f"{EXPERTS} parallel.expert=4",
        "parallel.tensor=2 parallel.nproc=3",
        "parallel.nproc=3 train.global_batch_size=16",
        "parallel.context=2 dataset.seq_length=30",
        "finetune.no_cut_token=true",
        "finetune.lora.rank=4",
        "train.initial_loss_scale=128",
        "dataset.path=corpus.txt",
        "dataset.pad_to_multiple_of=8",
        "dataset.pad_to_multiple_of=8 finetune=sft",
        "finetune=sft finetune.is_instruction_dataset=false",
        "model.bias=true model.qkv_bias=false",
        "model.moe.num_experts=4 model.moe.top_k=1 model.moe.normalize_top_k=true",
    ],
)
def test_each_advised_override_is_accepted(typed):
    overrides = advised_overrides(refusal(*typed.split()))
    assert overrides
    for override in overrides:
        compose_config([*typed.split(), override])


@pytest.mark.parametrize(
    "typed",
    [
        "dataset=files dataset.path=chats.jsonl",
        "dataset=files dataset.path=texts.jsonl finetune=sft",
        "dataset=indexed dataset.path=texts.jsonl",
        "dataset=files dataset.path=texts_text_document",
        "dataset=files dataset.path=texts_text_document.idx",
        "dataset=files dataset.path=texts_text_document.bin",
        "dataset=indexed dataset.path=texts finetune=sft",
        "dataset=indexed dataset.path=chats",
    ],
)
def test_the_advice_on_data_of_another_kind_reads_it(tmp_path, monkeypatch, capsys, typed):
    monkeypatch.chdir(tmp_path)
    turns = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    for name, row in {"chats": {"messages": turns}, "texts": {"text": "Hello. " * 20}}.items():
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(row)}\n" * 9)
        kind = ["finetune=sft"] * (name == "chats")
        assert prepare([name, "dataset=files", f"dataset.path={name}.jsonl", *kind]) == 0
    with pytest.raises(UserError) as error:
        preview(typed.split())
    capsys.readouterr()
    override = re.search(r"(?:[Uu]se|Add) (\w+=\w+)", str(error.value))[1]
    assert preview([*typed.split(), override]) == 0
    assert "Hello." in capsys.readouterr().out


def test_more_ranks_than_a_node_has_are_advised_as_nodes():
    typed = f"{LARGE} parallel.tensor=8 parallel.pipeline=16 parallel.nproc=8"
    assert advised_overrides(refusal(*typed.split())) == ["parallel.nnodes=16"]


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("train.gradient_accumulation_steps=4", "train.global_batch_size"),
        ("train.per_device_train_batch_size=4", "train.micro_batch_size"),
        ("finetune.lora.r=4", "finetune.lora.rank"),
        ("finetune.lora.target_modules=[q_proj]", "finetune.lora.targets"),
        ("finetune.lora.targets=[q_proj]", "Use linear_qkv"),
        ("finetune.lora.targets=[linear_qkv,down_proj]", "Use linear_fc2"),
        ("finetune.lora.also_train=[router]", "no experts"),
    ],
)
def test_other_trainers_names_lead_to_ours(typed, ours):
    assert ours in refusal("finetune=lora", typed)


@pytest.mark.parametrize("finetune", ["sft", "lora"])
def test_tuning_a_mere_shape_is_warned_of(finetune, caplog, capsys):
    assert plan(["model=smollm2_135m", f"finetune={finetune}"]) == 0
    assert "random weights" in caplog.text and "model.path" in caplog.text
    shown = capsys.readouterr().out
    assert re.search(r"^Weights +random.*\nTokenizer +built-in bytes", shown, re.MULTILINE)
    assert not compose_config([f"finetune={finetune}"]).warnings


def test_patches_take_one_line_unless_asked_for(capsys):
    def patch_lines(*flags):
        assert plan(["train.device=cpu", *flags]) == 0
        shown = capsys.readouterr().out
        assert "\nLayout " in shown
        return shown[shown.index("Patches") : shown.index("Memory")].splitlines()

    assert len(patch_lines()) == 1 < len(patch_lines("--patches"))


def test_plan_refuses_pickled_weights_and_warns_of_none(tmp_path, capsys):
    save_model(tmp_path, "qwen2")
    for path in tmp_path.glob("*.safetensors*"):
        path.unlink()
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(UserError, match=r"model.path: .*Pickled weights"):
        plan([f"model.path={tmp_path}"])
    (tmp_path / "pytorch_model.bin").unlink()
    assert plan(["--json", f"model.path={tmp_path}"]) == 0
    assert "holds no weights" in str(json.loads(capsys.readouterr().out)["warnings"])


@pytest.mark.parametrize(
    "text",
    [
        "train:\n\u00a0\u00a0steps: 3\n",
        "train:\n  steps:\u00a03\n",
        "train:\n  steps\u00a0: 3\n",
        "train:\n \u3000steps: 3\n  seed: 1\n",
        "plugins:\n  -\u00a0mine\n",
    ],
)
def test_a_no_break_space_is_named_with_its_line(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    assert "mine.yaml, line 2: it holds a no-break space" in refusal("-cn", f"{tmp_path}/mine.yaml")


def test_no_break_spaces_in_text_and_a_few_aliases_are_kept(tmp_path):
    text = "# a\u00a0note\nenv:\n  A: &text x\u00a0y\n  B: *text\n  C: ${env.A}${env.B}\n"
    (tmp_path / "mine.yaml").write_text(text)
    assert compose_config(["-cn", f"{tmp_path}/mine.yaml"]).env["C"] == "x\u00a0y" * 2


def nested(first, line):
    return "\n".join([f"a0: {first}", *(line(level, level - 1) for level in range(1, 12))])


BOMBS = {
    "aliases": nested("&a0 [x]", lambda n, m: f"a{n}: &a{n} [{', '.join([f'*a{m}'] * 9)}]"),
    "an alias of itself": "a: &a [*a]",
    "text": nested("x", lambda n, m: f"a{n}: " + f"${{a{m}}}" * 9),
    "lists": nested("[x]", lambda n, m: f"a{n}: {[f'${{a{m}}}'] * 9}"),
    "hydra's own": "\n".join(
        f"{' ' * 4}{line}"
        for line in nested("x", lambda n, m: f"a{n}: " + f"${{.a{m}}}" * 9).splitlines()
    )
    + "\n  env_set:\n job:\nhydra:",
    "a default": nested("${train.seed}", lambda n, m: f"a{n}: " + f"${{oc.select:a{m},x}}" * 9),
}


@pytest.mark.parametrize("flags", [(), ("--cfg", "job", "--resolve"), ("-m",)])
@pytest.mark.parametrize("kind", BOMBS)
@pytest.mark.slow_after(5)
def test_a_config_that_would_never_end_is_refused_at_a_stated_limit(tmp_path, kind, flags):
    lines = BOMBS[kind].splitlines()
    (tmp_path / "mine.yaml").write_text("\n".join(lines if "alias" in kind else lines[::-1]))
    with pytest.raises(UserError, match=r"more than [\d,]+ .*which is the limit"):
        train_command(["-cn", f"{tmp_path}/mine.yaml", f"run_dir={tmp_path}/run", *flags])
