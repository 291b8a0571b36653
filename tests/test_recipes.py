"""Every recipe is what its first line says. Nothing here reaches the hub."""

import json
import re
import shlex
from pathlib import Path

import pytest

from launcher.cli.compose import compose_config
from launcher.cli.recipes import read_recipe, shipped_recipes
from launcher.errors import UserError
from launcher.families.config_json import read_shape
from launcher.options.model import ModelOptions
from launcher.planning.plan import make_plan
from launcher.schema import PLANNED
from tests.support import manual

FOLDER = Path(__file__).parents[1] / "conf/experiment"
RECIPES = shipped_recipes()
SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)
SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "rope_theta": 1e5, "rms_norm_eps": 1e-5}
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
QWEN3["head_dim"] = 128
# From each model's config.json: its family's keys, whether the embedding is tied, and SIZES.
PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (SMOLLM2, True, (30, 576, 1536, 9, 3, 8192)),
    "HuggingFaceTB/SmolLM2-360M-Instruct": (SMOLLM2, True, (32, 960, 2560, 15, 5, 8192)),
    "Qwen/Qwen3-0.6B": (QWEN3, True, (28, 1024, 3072, 16, 8, 40960)),
    "Qwen/Qwen3-8B": (QWEN3, False, (36, 4096, 12288, 32, 8, 40960)),
    "Qwen/Qwen3-8B-Base": (QWEN3, False, (36, 4096, 12288, 32, 8, 32768)),
    "Qwen/Qwen3-32B": (QWEN3, False, (64, 5120, 25600, 64, 8, 40960)),
}
# Keys in which a recipe is meant to differ from its model.
CHANGED = {"long_context_32gpu": {"max_positions", "rope_scaling"}}


@pytest.fixture(autouse=True)
def published_models(tmp_path, monkeypatch):
    """A folder under each model's hub id, and no hub."""
    for name, (family, is_tied, sizes) in PUBLISHED.items():
        config = family | {"tie_word_embeddings": is_tied} | dict(zip(SIZES, sizes, strict=True))
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def only_folders(path, key, *_):
        if not Path(path).is_dir():
            raise UserError(f"{key}: {path} can't be fetched")
        return Path(path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("launcher.files.hub._folder", only_folders)


def test_every_file_opens_with_a_summary():
    assert {each.name for each in RECIPES} == {path.stem for path in FOLDER.iterdir()}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
@pytest.mark.slow_after(7)
def test_a_recipes_command_plans_on_its_hardware_with_its_models_shape(recipe):
    words = shlex.split("\n".join(recipe.commands).replace("\\\n", "").splitlines()[0])
    assert words[:4] == ["python", "-m", "launcher", f"experiment={recipe.name}"]
    # Slurm's launcher is an extra.
    config = compose_config([word for word in words[3:] if not word.startswith("hydra")], PLANNED)
    assert config.train.device in ({"cpu", "auto"} if recipe.device == "cpu" else {recipe.device})
    assert config.parallel.world_size == recipe.device_count
    plan = make_plan(config, recipe.device)
    assert plan.memory.total <= 0.9 * recipe.device_gigabytes * 2**30
    assert (plan.teacher is None) == (config.finetune.distill is None)
    assert recipe.device == "cpu" or recipe.status == "Only planned, never run"

    if stated := re.search(r"on ([\d.]+)([BT]) tokens", recipe.purpose):
        steps = config.train.planned_steps(config.dataset.seq_length)
        tokens = config.train.batch_sizes.rows_in(steps) * config.dataset.seq_length
        unit = {"B": 1e9, "T": 1e12}[stated[2]]
        assert tokens == pytest.approx(float(stated[1]) * unit, rel=0.01)

    if config.model.path is not None:
        assert config.model.path in PUBLISHED
        theirs = read_shape(config.model.path)
        published = ModelOptions(**theirs)
        differing = {key for key in theirs if getattr(config.model, key) != getattr(published, key)}
        assert differing == CHANGED.get(recipe.name, set())


@pytest.mark.parametrize(
    "recipe", [each for each in RECIPES if each.device != "cpu"], ids=lambda recipe: recipe.name
)
@pytest.mark.slow_after(5)
def test_the_tutorials_overrides_shrink_a_recipe_to_two_cpu_ranks(recipe):
    shrinking = re.findall(r'^(?:SMALL|RESET)="([^"]*)"', manual.page("cluster.md"), re.MULTILINE)
    words = [f"experiment={recipe.name}", *" ".join(shrinking).split()]
    if compose_config(words[:1], PLANNED).model.path is not None:
        words += ["model=hf", "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"]
    config = compose_config(words, PLANNED)
    assert (config.train.device, config.parallel.world_size) == ("cpu", 2)


@pytest.mark.parametrize("text", [b"", b"train: {steps: 3}\n", b"#\n# Mine.\n", b"\xff\xfe#\0\n\0"])
def test_a_users_own_file_is_no_recipe(tmp_path, text):
    (tmp_path / "mine.yaml").write_bytes(text)
    assert read_recipe(tmp_path / "mine.yaml") is None
