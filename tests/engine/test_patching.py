import json
import subprocess
import sys
from dataclasses import replace

import pytest

from launcher import Config
from launcher.engine.patching import PatchError, apply_patches, undo_patches
from launcher.patches import PATCHES, Patch, select_patches
from tests.support.configs import small_config

LOUD = Patch("loud", "A test.", ("json:dumps",), f"{__name__}:shouting", lambda *_: True)


def shouting(original):
    return lambda value: f"{original(value)}!"


@pytest.fixture(autouse=True)
def _undo():
    yield
    undo_patches([LOUD])


def test_applying_twice_changes_nothing_and_undo_restores():
    original = json.dumps
    apply_patches([LOUD, LOUD])
    apply_patches([LOUD])
    text = json.dumps(1)
    undo_patches([LOUD])
    assert text == "1!"
    assert json.dumps is original


@pytest.mark.parametrize("target", ["json:dumsp", "jsno:dumps", "json:Nope.dumps", "json.*:nope"])
def test_a_missing_target_is_an_error_and_applies_nothing(target):
    with pytest.raises(PatchError, match=r"loud.*does not exist"):
        apply_patches([replace(LOUD, targets=("json:dumps", target))])
    assert json.dumps(1) == "1"
    apply_patches([LOUD])  # The failed one has not taken its name.
    assert json.dumps(1) == "1!"


def test_two_patches_on_one_target_conflict():
    with pytest.raises(PatchError, match="loud and other both replace dumps"):
        apply_patches([LOUD, replace(LOUD, name="other")])


def test_the_config_selects_patches():
    def names(device, **sections):
        return {patch.name for patch in select_patches(Config(**sections), device)}

    assert len({patch.name for patch in PATCHES}) == len(PATCHES)
    assert "cuda_calls_to_cpu" in names("cpu") - names("cuda") - names("npu")
    assert "cuda_calls_to_npu" in names("npu") - names("cuda") - names("cpu")
    assert "cpu_expert_splits" in names("cpu", model={"moe": {"num_experts": 2}}) - names("cpu")


def what_each_sees(config, rank):
    import torch
    from megatron.core import parallel_state, utils

    gloo_group = parallel_state._DATA_PARALLEL_GROUP_GLOO
    return utils.torch.cuda.current_device(), torch.cuda.current_device.__module__, bool(gloo_group)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("settings", "has_gloo_groups"),
    [
        ("", False),
        ("plugins=[json]", True),
        ("plugins=[json] parallel.disable_gloo_group=true", False),
    ],
)
def test_cpu_patches_reach_megatron_alone(one_rank, tmp_path, settings, has_gloo_groups):
    config = small_config(tmp_path, *settings.split())
    assert one_rank.call(what_each_sees, config) == [("cpu", "torch.cuda", has_gloo_groups)]


def test_an_extension_that_raises_is_hidden(tmp_path):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/__init__.py").write_text("raise OSError('undefined symbol')")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from launcher import Config
from launcher.engine.patching import apply_patches
from launcher.patches import select_patches
apply_patches(p for p in select_patches(Config(), "cuda") if p.phase == "before")
try:
    import apex.optimizers
except ImportError:
    print("hidden")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "hidden\n"
    assert "Training without apex" in result.stderr
