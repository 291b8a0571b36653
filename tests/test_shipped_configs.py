import math
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.cli.compose import compose_config
from launcher.errors import UserError
from launcher.families.config_json import config_from_shape
from tests.support.configs import described_shapes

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
}


@pytest.fixture(autouse=True)
def hub_with_one_small_model(monkeypatch):
    def read_config(path):
        if path != SMALL_MODEL:
            raise UserError(f"model.path: {path} can't be fetched")
        return {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}

    monkeypatch.setattr("launcher.families.config_json.read_config", read_config)


@pytest.mark.parametrize("choice", CHOICES)
def test_every_shipped_config_composes_and_validates_to_itself(choice):
    config = compose_config([choice, *NEEDED.get(choice, [])])
    group, name = choice.split("=")
    assert group == "experiment" or getattr(config, group).name == name
    assert type(config)(**config.model_dump(mode="json")) == config


@pytest.mark.parametrize("choice", [choice for choice in CHOICES if "experiment=" in choice])
def test_a_recipe_takes_another_optimizer_and_length(choice):
    config = compose_config([choice, "optimizer=lars", "train.steps=3", "dataset.path=x.json"])
    assert (config.optimizer.name, config.train.steps) == ("lars", 3)
    assert config.optimizer.lr != compose_config([choice]).optimizer.lr


@pytest.mark.parametrize("name", sorted({f.stem for f in CONF.glob("model/*")} - {"tiny", "hf"}))
def test_a_named_shape_has_the_published_size_here_and_in_transformers(name):
    model = (config := compose_config([f"model={name}"])).model
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_from_shape(model)))
    ours = sum(map(math.prod, described_shapes(config).values()))
    assert ours == theirs.num_parameters() == PUBLISHED_PARAMETERS[name]
