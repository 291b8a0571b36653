"""A family that a plugin adds is as good as a built-in one."""

import json
import shlex
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from launcher import Config
from launcher.errors import ConfigError, UserError
from launcher.families import register_family
from launcher.families.blocks import NormBlock
from launcher.families.config_json import shape_from_config
from launcher.families.qwen3_moe import Qwen3Moe
from launcher.families.registry import FAMILIES
from launcher.options.blocks import RopeScaling
from launcher.planning.plan import make_plan
from launcher.releases import is_before
from tests.launch.commands import SMALL, launch
from tests.support import manual, probes
from tests.support.configs import losses, saved_tensors, small_config
from tests.weights.huggingface import models
from tests.weights.huggingface.runs import (
    batches_of,
    export,
    plain_adamw_losses,
    pretrained_config,
)

pytestmark = pytest.mark.engine

MODULE = "tests.families.odd_layers"
PLUGIN = f"plugins=[{MODULE}]"


@pytest.fixture(autouse=True)
def _only_built_in_families_afterwards(monkeypatch):
    before = dict(FAMILIES)
    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    yield
    FAMILIES.clear()
    FAMILIES.update(before)


@pytest.mark.slow
def test_the_manuals_family_imports_plans_trains_and_exports(tmp_path, monkeypatch):
    plugin = manual.example("families.md", "# starcoder2.py")
    (tmp_path / "starcoder2.py").write_text(plugin)
    monkeypatch.setitem(models.VARIANTS, "starcoder2", ("starcoder2", {"norm_epsilon": 1e-3}))
    base = models.save_model(tmp_path / "base", "starcoder2")
    settings = "plugins=[starcoder2] model=hf model.path=base finetune=sft dataset.seq_length=128 "
    settings += "train.steps=3 train.global_batch_size=4 train.eval_batches=0 schedule=const "
    settings += "schedule.warmup_steps=0 optimizer.lr=0.001 train.device=cpu"
    layout = "parallel.tensor=2", "run_dir=out"

    plan = json.loads(launch(tmp_path, "plan", "--json", *settings.split(), *layout).stdout)
    assert plan["parameters"] == base.num_parameters()
    launch(tmp_path, *settings.split(), *layout)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    launch(elsewhere, "export", tmp_path / "out", tmp_path / "tuned")

    monkeypatch.chdir(tmp_path)
    exec(plugin, {})
    config = Config(**plan["config"] | {"plugins": [], "parallel": {}})
    assert losses("out") == pytest.approx(
        plain_adamw_losses(base, config, batches_of(config)), abs=1e-4
    )
    ids, tuned = models.sample_ids(), models.load_model("tuned")
    assert type(tuned) is type(base)
    torch.testing.assert_close(tuned(ids).logits, base(ids).logits, atol=2e-3, rtol=0)


def test_a_dense_layer_among_sparse_ones_computes_what_transformers_does(two_ranks, tmp_path):
    base = models.save_model(tmp_path, "qwen3_moe", mlp_only_layers=[0])
    models.edit_config(tmp_path, model_type="dense_first")
    ids = models.sample_ids()
    for layout in ("parallel.pipeline=2", "parallel.expert=2"):
        config = pretrained_config(None, tmp_path, PLUGIN, layout, "finetune.name=none")
        logits = two_ranks.call(probes.logits, config, ids)[-1]
        torch.testing.assert_close(logits, models.logits_of(base, ids), atol=1e-4, rtol=0)
    assert make_plan(config, "cpu").parameters == base.num_parameters()


def test_the_fullest_stage_is_the_one_with_the_experts():
    sections = {"plugins": [MODULE], "parallel": {"pipeline": 2}, "train": {"global_batch_size": 1}}
    model = {"num_layers": 2, "moe": {"num_experts": 8}}
    alike, unlike = (
        make_plan(Config(model=model | {"family": family}, **sections), "cpu").memory
        for family in (None, "dense_first")
    )
    assert unlike.stage == 1
    assert unlike.parts["weights"] == pytest.approx(alike.parts["weights"], rel=1e-3)


def drifting(folder, *overrides):
    settings = PLUGIN, "model.family=drifting", "optimizer.name=fused_ema_adamw", "train.steps=4"
    return small_config(folder, *settings, "train.micro_batch_size=8", *overrides)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "settings",
    [
        "train.precision=bf16 checkpoint.async_save=true",
        "parallel.tensor=2",
        "parallel.nproc=2 train.micro_batch_size=4 parallel.distributed_optimizer=true",
        "finetune.name=lora finetune.is_instruction_dataset=false",
    ],
)
def test_a_buffer_is_saved_resumed_and_exported_in_fp32(train, tmp_path, settings):
    train(drifting(tmp_path / "whole", *settings.split()))
    train(drifting(tmp_path / "parts", *settings.split(), "train.stop_after_steps=2"))
    train(drifting(tmp_path / "parts", *settings.split()))
    whole = saved_tensors(tmp_path / "whole")
    torch.testing.assert_close(saved_tensors(tmp_path / "parts"), whole, atol=0, rtol=0)
    drift = whole["model/decoder.layers.3.pre_mlp_layernorm.drift"]
    assert drift.item() == pytest.approx(1.004, abs=1e-6)
    export(tmp_path / "whole", tmp_path / "out", "--weights", "ema", "--dtype", "bf16")
    assert models.read_tensors(tmp_path / "out")["model.layers.3.drift"].equal(drift)


def test_a_norm_of_two_dimensions_is_exempt_from_decay_by_its_role(train, tmp_path):
    decay = "optimizer.weight_decay=500", "optimizer.decay_biases_and_norms=false"
    train(drifting(tmp_path, *decay, "optimizer.lr=0.001", "train.steps=2"))
    tensors = saved_tensors(tmp_path)
    assert tensors["model/decoder.layers.1.pre_mlp_layernorm.weight"].min() > 0.99
    assert tensors["model/decoder.layers.1.mlp.linear_fc1.weight"].std() < 0.015


@pytest.mark.parametrize(
    ("family", "complaint"),
    [
        ("too_little", r"a parameter decoder.layers.1.pre_mlp_layernorm.weight .* no such tensor"),
        ("too_much", r"config calls for decoder.layers.1.pre_mlp_layernorm.absent"),
    ],
)
def test_the_built_model_must_be_the_described_one(train, tmp_path, family, complaint):
    with pytest.raises(UserError, match=complaint):
        train(drifting(tmp_path, f"model.family={family}"))


def test_a_family_without_its_plugin_is_refused():
    with pytest.raises(ConfigError, match=r"model.family: 'drifting' is not known.* plugins"):
        Config(model={"family": "drifting"})


def without_head_norms(config):
    from megatron.core.transformer.identity_op import IdentityOp

    from launcher.model.spec import layer_spec

    spec = layer_spec(config)
    attention = spec.submodules.self_attention.submodules
    attention.q_layernorm = attention.k_layernorm = IdentityOp
    return spec


@pytest.mark.parametrize("source", ["model.path", "checkpoint.init_from"])
def test_a_spec_drops_no_trained_tensor_until_that_is_allowed(train, tmp_path, source):
    if source == "model.path":
        models.save_model(tmp_path / "base", "qwen3")
    else:
        train(small_config(tmp_path / "base", "model.qk_norm=true", "train.steps=1"))
    settings = f"{source}={tmp_path / 'base'}", f"model.spec={__name__}:without_head_norms"
    settings += ("finetune.name=sft", "dataset.seq_length=128", "train.steps=1")
    with pytest.raises(
        UserError, match=r"no place for decoder.layers.0.self_attention.k_"
    ) as error:
        train(small_config(tmp_path / "run", *settings))
    advice = shlex.split(str(error.value).rpartition(" add ")[2])
    assert train(small_config(tmp_path / "run", *settings, *advice))["status"] == "finished"


def test_a_lora_run_goes_on_without_what_it_never_used(train, tmp_path):
    """Release 0.1 left such tensors out without being asked."""
    models.save_model(tmp_path / "base", "qwen3")
    settings = f"model.path={tmp_path / 'base'}", "finetune.name=lora", "dataset.seq_length=128"
    settings += ("train.steps=2",)
    spec, stop = f"model.spec={__name__}:without_head_norms", "train.stop_after_steps=1"
    train(small_config(tmp_path / "a", *settings, spec, stop, "checkpoint.allow_unused=[norm]"))
    assert train(small_config(tmp_path / "a", *settings, spec))["status"] == "finished"

    train(small_config(tmp_path / "b", *settings, stop))
    with pytest.raises(UserError, match="no place for"):
        train(small_config(tmp_path / "b", *settings, spec, "checkpoint.allow_changes=[model]"))


def with_frozen_attention(config):
    from launcher.model.linear.parallel import RowLinear
    from launcher.model.spec import layer_spec

    class Frozen(RowLinear):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.requires_grad_(False)

    spec = layer_spec(config)
    spec.submodules.self_attention.submodules.linear_proj = Frozen
    return spec


def test_weights_that_a_spec_freezes_come_back_on_resume(train, tmp_path):
    settings = f"model.spec={__name__}:with_frozen_attention", "train.steps=4"
    train(small_config(tmp_path / "whole", *settings))
    train(small_config(tmp_path / "parts", *settings, "train.stop_after_steps=2"))
    train(small_config(tmp_path / "parts", *settings))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")


def family_with(slot, change):
    @register_family
    class Changed(Qwen3Moe):
        model_type, architecture = "changed", "None"

        def layer(self, blocks, number):
            layer = blocks.layer(number)
            return layer | ({slot: change(layer[slot])} if number == 1 else {})

    return {"family": "changed", "qk_norm": True, "moe": {"num_experts": 4}}


@pytest.mark.parametrize(
    ("slot", "change", "named"),
    [
        ("mlp", lambda b: replace(b, num_experts=6), "model.moe.num_experts=6"),
        (
            "self_attention",
            lambda b: replace(b, rope=replace(b.rope, scaling=RopeScaling(type="longrope"))),
            "model.rope_scaling.type=longrope",
        ),
    ],
)
def test_a_block_that_the_run_cannot_serve_is_refused(slot, change, named):
    with pytest.raises(ConfigError, match=f"model.family: a layer of changed needs {named}"):
        Config(model=family_with(slot, change))


@pytest.mark.slow_after(1)
@pytest.mark.both_releases
@pytest.mark.parametrize("layout", ["parallel.tensor=2", "parallel.nproc=1"])
@pytest.mark.parametrize("family", ["own_dense", "own_experts"])
def test_blocks_train_by_their_own_settings_as_by_the_keys(train, tmp_path, family, layout):
    import_module(MODULE)
    common = [layout, "train.steps=2", "model.num_layers=2", "optimizer.name=sgd"]
    common += ["model.init_std=0.2", *FAMILIES[family].shared_keys]
    train(small_config(tmp_path / "keys", *common, *FAMILIES[family].own_keys))
    train(small_config(tmp_path / "blocks", *common, PLUGIN, f"model.family={family}"))
    assert losses(tmp_path / "blocks") == pytest.approx(losses(tmp_path / "keys"), abs=1e-6)
    torch.testing.assert_close(saved_tensors(tmp_path / "blocks"), saved_tensors(tmp_path / "keys"))


@pytest.mark.slow
def test_a_layer_norm_of_all_heads_is_the_same_on_two_tensor_ranks(train, tmp_path):
    settings = "model.family=olmo3 model.normalization=layernorm optimizer.name=sgd train.steps=2"
    for ranks in 1, 2:
        train(small_config(tmp_path / str(ranks), *settings.split(), f"parallel.tensor={ranks}"))
    torch.testing.assert_close(saved_tensors(tmp_path / "2"), saved_tensors(tmp_path / "1"))


@pytest.mark.slow
@pytest.mark.both_releases
def test_a_layer_without_norms_before_its_blocks_takes_a_stream_in_fp32(train, tmp_path):
    if is_before("0.17"):
        pytest.skip("megatron-core 0.16 does not keep the stream in fp32")
    settings = "model.family=olmo3", "train.precision=bf16", "train.steps=2"
    train(small_config(tmp_path / "plain", *settings))
    train(small_config(tmp_path / "fp32", *settings, "megatron.fp32_residual_connection=true"))
    assert losses(tmp_path / "fp32") == pytest.approx(losses(tmp_path / "plain"), abs=2e-2)


def test_a_norm_has_its_blocks_settings():
    from launcher.model.layers.norms import Norm

    config = SimpleNamespace(
        normalization="RMSNorm",
        layernorm_epsilon=1e-5,
        layernorm_zero_centered_gamma=False,
        params_dtype=torch.float32,
        sequence_parallel=False,
    )
    block = NormBlock(8, is_layer_norm=True, is_zero_centered=True, epsilon=0.5)
    norm, hidden = Norm(config, 8, block=block), torch.randn(3, 8)
    assert not norm.weight.any()
    torch.testing.assert_close(norm(hidden), torch.layer_norm(hidden, [8], eps=0.5))


def test_a_block_may_have_its_own_initialisation():
    config = Config(model=family_with("self_attention", lambda block: replace(block, std=0.5)))
    tensor = config.description.tensors["decoder.layers.1.self_attention.linear_qkv.weight"]
    assert tensor.initialisation.std == 0.5


@pytest.mark.parametrize(
    ("fields", "theta"),
    [({}, 1e6), ({"rope_base": 500.0}, 500), ({"rope_parameters": {"rope_theta": 70.0}}, 70)],
)
def test_a_family_can_name_its_base_of_rope(fields, theta):
    @register_family
    class Renamed(Qwen3Moe):
        model_type, architecture = "renamed", "None"
        keys = Qwen3Moe.keys | {"rope_theta": ("rope_base", 1e6)}

    assert shape_from_config({"model_type": "renamed", **fields})["rope_theta"] == theta


REPLACEMENT = """
from launcher.families import register_family
from launcher.families.llama import Llama

@register_family
class Mine(Llama):
    model_type, architecture = "llama", "LlamaForCausalLM"

    def write_config(self, model):
        return {"written_by_plugin": True}
"""


@pytest.mark.slow
def test_a_plugin_that_replaces_a_family_is_exported_with_and_cannot_be_dropped(tmp_path):
    (tmp_path / "my_llama.py").write_text(REPLACEMENT)
    first = "plugins=[my_llama]", "model.family=llama", "train.steps=1", "run_dir=run"
    launch(tmp_path, *SMALL, *first)
    launch(tmp_path, "export", "run", "out")
    assert "written_by_plugin" in (tmp_path / "out/config.json").read_text()
    resumed = launch(tmp_path, "resume", "run", "plugins=[]", "train.steps=2", status=2)
    next_run = *SMALL, "checkpoint.init_from=run", "train.steps=1"
    started = launch(tmp_path, *next_run, status=2)
    assert all("Add 'plugins=[my_llama]'" in each.stderr for each in (resumed, started))
    launch(tmp_path, *next_run, "plugins=[my_llama]")


def test_a_shape_that_its_family_cannot_export_is_warned_of_before_the_run():
    (warning,) = small_config(None, "model.family=llama", "model.qk_norm=true").warnings
    assert "model.qk_norm=True" in warning and "export will refuse" in warning
    assert not small_config(None, "model.family=llama").warnings
