from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.cli.compose import compose_config
from launcher.errors import UserError
from launcher.families.config_json import config_from_shape
from launcher.planning.plan import make_plan

CONF = Path(__file__).parents[1] / "conf"
GROUPS = ("optimizer", "schedule", "dataset", "finetune", "model", "experiment")
CHOICES = [
    f"{group}={file.stem}" for group in GROUPS for file in sorted(CONF.glob(f"{group}/*.yaml"))
]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDED = {
    "dataset=files": ["dataset.path=my.json"],
    "dataset=indexed": ["dataset.path=prefix"],
    "model=hf": [f"model.path={SMALL_MODEL}"],
    "finetune=distill": ["finetune.distill.teacher=runs/teacher"],
    "finetune=distill_lora": ["finetune.distill.teacher=runs/teacher"],
}
PUBLISHED_PARAMETERS = {
    "gpt2_124m": 124_439_808,
    "smollm2_135m": 134_515_008,
    "llama2_7b": 6_738_415_616,
    "llama3_1b": 1_235_814_400,
    "llama3_3b": 3_212_749_824,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "mistral_7b": 7_248_023_552,
    "qwen2_500m": 494_032_768,
    "qwen2_7b": 7_615_616_512,
    "qwen3_600m": 596_049_920,
    "qwen3_8b": 8_190_735_360,
    "qwen3_32b": 32_762_123_264,
    "qwen3_30b_a3b": 30_532_122_624,
    "qwen3_235b_a22b": 235_093_634_560,
    "qwen3_next_80b_a3b": 79_674_391_296,
    "deepseek_v2_lite": 15_706_484_224,
    "deepseek_v3": 671_026_404_352,
    "glm4_5_air": 106_852_245_504,
    "gemma3_4b": 3_880_263_168,
    "gpt_oss_20b": 20_914_757_184,
    "gpt_oss_120b": 116_829_156_672,
    "mixtral_8x7b": 46_702_792_704,
}
# Billions, as the reports and model cards give them, and how many of the embedding and the
# output layer must be left out to get each.
REPORTED_COUNTS = [
    ("deepseek_v2_lite", "parameters", "15.7", 0),
    ("deepseek_v2_lite", "active_parameters", "2.4", 1),
    ("deepseek_v3", "parameters", "671", 0),
    ("deepseek_v3", "active_parameters", "37", 1),
    ("glm4_5_air", "parameters", "106", 2),
    ("glm4_5_air", "active_parameters", "12", 2),
    ("gemma3_4b", "parameters", "3.209", 1),
    ("gpt_oss_20b", "parameters", "20.91", 0),
    ("gpt_oss_20b", "active_parameters", "3.61", 1),
    ("gpt_oss_120b", "parameters", "116.83", 0),
    ("gpt_oss_120b", "active_parameters", "5.13", 1),
    ("mixtral_8x7b", "parameters", "46.7", 0),
    ("mixtral_8x7b", "active_parameters", "12.9", 0),
    ("qwen3_235b_a22b", "parameters", "235", 0),
    ("qwen3_235b_a22b", "active_parameters", "22", 0),
    ("qwen3_next_80b_a3b", "parameters", "79", 2),
    ("qwen3_next_80b_a3b", "active_parameters", "3", 2),
]


@cache
def plan_of(name):
    return make_plan(compose_config([f"model={name}"]), "cpu")


@pytest.fixture(autouse=True)
def hub_with_one_small_model(monkeypatch):
    def read_config(path):
        if path != SMALL_MODEL:
            raise UserError(f"model.path: {path} can't be fetched")
        return {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}

    monkeypatch.setattr("launcher.families.config_json.read_config", read_config)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.slow_after(20)
def test_every_shipped_config_composes_and_validates_to_itself(choice):
    config = compose_config([choice, *NEEDED.get(choice, [])])
    group, name = choice.split("=")
    assert group == "experiment" or getattr(config, group).name == name
    assert type(config)(**config.model_dump(mode="json")) == config


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("choice", [choice for choice in CHOICES if "experiment=" in choice])
def test_a_recipe_takes_another_optimizer_and_length(choice):
    recipe = compose_config([choice])
    data = ["dataset.path=x.json"] * (recipe.dataset.name != "demo")
    config = compose_config([choice, "optimizer=lars", "train.steps=3", *data])
    assert (config.optimizer.name, config.train.steps) == ("lars", 3)
    assert config.optimizer.lr != recipe.optimizer.lr


@pytest.mark.parametrize("name", sorted({f.stem for f in CONF.glob("model/*")} - {"tiny", "hf"}))
@pytest.mark.slow_after(5)
def test_a_named_shape_has_the_published_size_here_and_in_transformers(name):
    plan = plan_of(name)
    with torch.device("meta"):
        exported = AutoConfig.for_model(**config_from_shape(plan.config.model))
        theirs = AutoModelForCausalLM.from_config(exported)
    moe = plan.config.model.moe
    assert plan.parameters == theirs.num_parameters() == PUBLISHED_PARAMETERS[name]
    routed = sum(each.numel() for key, each in theirs.named_parameters() if ".experts." in key)
    idle = routed - routed * moe.top_k // moe.num_experts if moe else 0
    assert plan.active_parameters == theirs.num_parameters() - idle


@pytest.mark.parametrize(("name", "count", "billions", "tables_left_out"), REPORTED_COUNTS)
def test_a_plan_has_the_count_that_the_publisher_reports(name, count, billions, tables_left_out):
    plan = plan_of(name)
    ours = getattr(plan, count) - tables_left_out * plan.config.description.embedding.size
    last_digit = 10.0 ** -len(billions.partition(".")[2])
    # Some round, and some cut off.
    assert -0.5 <= (ours / 1e9 - float(billions)) / last_digit < 1


def test_a_large_shape_is_cut_down_by_overrides_and_keeps_its_family():
    cuts = ["model.num_layers=4", "model.moe.num_experts=16", "model.rope_scaling=null"]
    exported = config_from_shape(compose_config(["model=deepseek_v3", *cuts]).model)
    keys = ("model_type", "num_hidden_layers", "n_routed_experts", "first_k_dense_replace")
    assert [exported[key] for key in keys] == ["deepseek_v3", 4, 16, 3]
