"""Messages that name an override are followed, and configs that would never end are refused."""

import json
import re
import shlex
from pathlib import Path

import pytest

from launcher.cli.compose import compose_config
from launcher.cli.eval import evaluation_config
from launcher.cli.hydra.request import Request
from launcher.cli.hydra.sweep.validating import validated_sweep
from launcher.cli.plan import main as plan
from launcher.cli.train import main as train_command
from launcher.devices import hardware
from launcher.errors import UserError
from launcher.rules.megatron.reserved import KEY_THAT_SETS
from launcher.train.state.accounting import check_nothing_is_unused
from tests.weights.huggingface.models import save_model

LARGE = "model=llama3_70b train.device=cuda"
EXPERTS = "model.moe.num_experts=6 model.moe.top_k=2"
SPEC = "model.spec=launcher.model.spec:layer_spec"
STORED_RUN = Path(__file__).parents[1] / "fixtures/format_1/run"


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
        "finetune.no_cut_token=true finetune=lora finetune.is_instruction_dataset=false",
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
@pytest.mark.slow_after(6)
def test_each_advised_override_is_accepted(typed):
    overrides = advised_overrides(refusal(*typed.split()))
    assert overrides
    for override in overrides:
        compose_config([*typed.split(), override])


@pytest.mark.parametrize(
    "typed",
    [
        f"{SPEC} megatron.window_size=[8,0]",
        f"{SPEC} megatron.window_size=[8,0] megatron.fp8_margin=1 model.spec_fields=[fp8_margin]",
        f"{SPEC} megatron.window_size=[8,0] megatron.fp8_margin=1",
    ],
)
def test_a_field_for_a_spec_is_declared_as_advised(typed):
    (override,) = set(re.findall(r"add '(.*?)'", refusal(*typed.split())))
    assert compose_config([*typed.split(), override]).megatron["window_size"] == [8, 0]


def test_a_field_for_other_layers_is_accepted_with_a_spec_as_advised():
    typed = "megatron.window_size=[8,0]"
    override = re.search(r"through model.spec, and add '(.*?)'", refusal(typed))[1]
    assert not compose_config([typed, SPEC, override]).warnings


def test_each_key_that_is_advised_for_a_megatron_field_exists():
    keys = compose_config([]).model_dump()
    for key in set(KEY_THAT_SETS.values()):
        section, name = key.split(".")
        assert name in keys[section]
    key = re.search(r"set (\S+) instead", refusal("megatron.kv_channels=8"))[1]
    assert compose_config([f"{key}=8"]).model.head_size == 8


@pytest.mark.parametrize("allowed", ["null", "[q_layernorm]", r'["\.\d+\..*(q|x)_layer\w{1,4}"]'])
def test_unused_tensors_are_left_out_as_advised(allowed):
    trained = compose_config(["model.qk_norm=true"]).description.tensors
    config = compose_config([f"checkpoint.allow_unused={allowed}"])
    built = config.description.tensors
    with pytest.raises(UserError, match="k_layernorm") as error:
        check_nothing_is_unused(config, built, trained, "base")
    advised = compose_config(shlex.split(str(error.value).rpartition(" add ")[2]))
    check_nothing_is_unused(advised, built, trained, "base")
    # It allows no more than it must.
    with pytest.raises(UserError, match="linear_fc1"):
        check_nothing_is_unused(advised, [n for n in built if "fc1" not in n], trained, "base")


def test_a_weighting_without_effect_takes_effect_as_advised():
    typed = [*EXPERTS.split(), "model.moe.normalize_top_k=false"]
    typed.append("megatron.moe_router_score_function=sigmoid")
    (warning,) = compose_config(typed).warnings
    assert not compose_config([*typed, *advised_overrides(warning)]).warnings


@pytest.mark.parametrize("typed", ["model.num_layers=7", "model.vocab_size=9"])
def test_a_key_that_contradicts_the_weights_can_be_left_out(typed):
    start = f"checkpoint.init_from={STORED_RUN}"
    key = re.fullmatch(r"(\S+): .* differs from .* Leave it out\.", refusal(start, typed))[1]
    rest = [each for each in (start, typed) if not each.startswith(key)]
    # These two do not come with the weights, and the stored run has their earlier defaults.
    rest += ["model.rounding=nearest", "model.apply_adapter=false"]
    assert compose_config(rest).model == evaluation_config(STORED_RUN, [], "raw").model


def test_an_unknown_vocabulary_is_planned_with_the_advised_key(tmp_path):
    typed = f"tokenizer.path={tmp_path}/absent"
    with pytest.raises(UserError) as error:
        _ = compose_config([typed]).description
    override = re.search(r"Give (\S+=)N", str(error.value))[1] + "300"
    assert compose_config([typed, override]).description.tensors


@pytest.mark.parametrize(
    ("typed", "pattern"),
    [
        ("optimizer.lr=0.1,0.2", r"Add (-m)"),
        ("-m optimizer.lr=interval(0.1,0.2)", r"needs (\S+)\. "),
    ],
)
def test_several_values_make_a_sweep_as_advised(tmp_path, typed, pattern):
    pytest.importorskip("optuna")
    typed = [*typed.split(), f"run_dir={tmp_path}/sweep"]
    with pytest.raises(UserError) as error:
        train_command(typed)
    sweep = validated_sweep(Request([*typed, re.search(pattern, str(error.value))[1]]))
    assert sweep.swept_keys == ("optimizer.lr",) and sweep.grid[0][1].optimizer.lr == 0.1


def test_a_key_that_changes_the_loss_goes_into_a_grid_as_advised(tmp_path):
    pytest.importorskip("optuna")
    typed = ["-m", "finetune=dpo", "finetune.preference.beta=0.1,0.5", f"run_dir={tmp_path}/sweep"]
    with pytest.raises(UserError, match=r"finetune.preference.beta: .*without hydra/sweeper"):
        validated_sweep(Request([*typed, "hydra/sweeper=optuna"]))
    grid = validated_sweep(Request(typed)).grid
    assert [config.finetune.preference.beta for _, config in grid] == [0.1, 0.5]


@pytest.mark.parametrize(
    ("gpus", "typed"),
    [(0, "train.device=cuda"), (1, "train.device=cuda"), (1, "train.device=auto")],
)
def test_too_few_devices_give_way_to_the_cpu_as_advised(monkeypatch, gpus, typed):
    found = {"cuda": hardware.Found(gpus), "npu": hardware.Found(0)}
    monkeypatch.setattr(hardware, "look_for", found.get)

    def device(*more):
        config = compose_config([typed, "parallel.nproc=2", *more])
        return hardware.find_device(config.train.device, 0, config.parallel.nproc)

    with pytest.raises(UserError) as error:
        device()
    assert device(re.search(r"train\.device=\w+", str(error.value))[0]).type == "cpu"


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
