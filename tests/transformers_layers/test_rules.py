"""Which layers a config picks, what it may not ask of transformers' own, and its plan."""

import json

import pytest
import torch
import transformers

from launcher import Config
from launcher.__main__ import main
from launcher.errors import ConfigError
from launcher.planning.layout_search import fitting_layouts
from launcher.planning.plan import make_plan
from tests.launch.commands import launch
from tests.transformers_layers.small_models import save_small_model, small_config_of
from tests.weights.huggingface.models import edit_config
from tests.weights.huggingface.runs import pretrained_config


@pytest.fixture
def config_of(tmp_path):
    def config_of(model_type, *overrides, **changes):
        small_config_of(model_type).save_pretrained(tmp_path)
        edit_config(tmp_path, **changes)
        return pretrained_config(None, tmp_path, *overrides)

    return config_of


def test_auto_picks_them_only_without_a_family_and_says_so(config_of):
    ours, theirs = config_of("llama"), config_of("cohere")
    assert (ours.model.implementation, ours.warnings) == ("megatron", ())
    assert theirs.model.implementation == "transformers"
    (said,) = theirs.warnings
    assert "transformers' own layers for this cohere" in said and "train.compile is off" in said
    assert Config(**theirs.model_dump()) == theirs
    assert config_of("llama", "model.implementation=transformers").model.is_on_transformers


@pytest.mark.parametrize(
    "override",
    [
        *(f"parallel.{name}=2" for name in ("tensor", "pipeline", "context", "expert")),
        *("train.precision=fp8", "train.recompute=selective", "train.compile=true"),
        *("model.dropout=0.1", "model.normalization=rmsnorm", "model.rope_theta=10000"),
        *("model.vocab_size=200", "model.num_layers=2", "model.family=llama"),
        *("megatron.rotary_interleaved=true", "dataset.reset_position_ids=true"),
        "finetune.lora.targets=[linear_qkv] finetune.name=lora",
        "parallel.overlap_param_gather=true parallel.overlap_grad_reduce=true "
        "parallel.distributed_optimizer=true",
    ],
)
def test_what_cannot_take_effect_is_refused_by_its_name(config_of, override):
    with pytest.raises(ConfigError) as refusal:
        config_of("cohere", *override.split())
    (problem,) = refusal.value.problems
    assert problem.startswith(f"{override.partition('=')[0]}: ")
    assert "model.implementation=transformers" in problem


@pytest.mark.parametrize(
    ("overrides", "changes", "problem"),
    [
        (["model.implementation=megatron"], {}, "implementation=transformers may take it"),
        ([], {"model_type": "t5"}, "no causal language model of that type"),
        ([], {"is_encoder_decoder": True}, "has an encoder"),
        ([], {"architectures": ["CohereForSequenceClassification"]}, "only CohereForCausalLM"),
        ([], {"quantization_config": {"quant_method": "awq"}}, "quantised weights"),
        ([], {"hidden_size": "wide"}, "transformers cannot build this cohere"),
    ],
)
def test_a_model_that_they_cannot_be_is_refused(tmp_path, overrides, changes, problem):
    small_config_of("cohere").save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ConfigError, match=problem):
        pretrained_config(None, tmp_path, *overrides)


@pytest.mark.parametrize("keys", [{"implementation": "transformers"}, {"trust_remote_code": True}])
def test_their_keys_are_refused_for_a_shape(keys):
    with pytest.raises(ConfigError, match=f"model.{next(iter(keys))}: it "):
        Config(model=keys)


def test_a_cpu_takes_one_conversation_at_a_time_by_default(config_of):
    for device, typed, rows in ("cpu", "null", 1), ("cuda", "null", 4), ("cpu", 4, 4):
        config = config_of("cohere", "train.device=auto", f"train.micro_batch_size={typed}")
        assert make_plan(config, device).config.train.micro_batch_size == rows


@pytest.mark.slow
def test_a_run_that_finds_only_a_cpu_takes_one_conversation_at_a_time(tmp_path):
    save_small_model(tmp_path / "base", "cohere")
    arguments = "model=hf", "model.path=base", "finetune=sft", "dataset.seq_length=128"
    ended = launch(tmp_path, *arguments, "train.steps=1", variables={"CUDA_VISIBLE_DEVICES": ""})
    assert "of 8 rows, 1 at a time" in ended.output


def test_the_plan_counts_what_transformers_builds(config_of, tmp_path, capsys):
    config = config_of("olmoe", "parallel.nproc=2")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(small_config_of("olmoe"))
    in_experts = sum(each.numel() for each in model.parameters() if each.ndim == 3)
    plan = make_plan(config, "cpu")
    assert plan.parameters == model.num_parameters()
    assert plan.active_parameters == plan.parameters - in_experts // 2
    layouts = fitting_layouts(config, "cuda", "bf16", 1 << 30)
    assert {layout.config.parallel.data_parallel for layout in layouts} == {2}
    assert main(["plan", "model=hf", f"model.path={tmp_path}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == plan.parameters
