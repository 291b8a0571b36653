"""`verify` passes what is right, and names the layer of what is not."""

import json

import pytest

from launcher import Config
from launcher.doctor.verify import cutting
from launcher.doctor.verify.checks import has_experts
from launcher.doctor.verify.judging import judge
from launcher.errors import UserError
from tests.launch.commands import launch
from tests.weights.huggingface.models import save_model
from tests.weights.huggingface.published import WRAPPERS, save_wrapper
from tests.weights.huggingface.runs import pretrained_config

SHORT = "dataset.seq_length=128"


def verified(folder, *arguments, status=0, **details):
    report = json.loads(
        launch(folder, "verify", "--json", *arguments, status=status, **details).stdout
    )
    by_status = {"passed": {}, "failed": {}, "skipped": {}}
    for check in report["checks"]:
        by_status[check["status"]][check["name"]] = check["detail"]
    return report, by_status


@pytest.mark.slow
def test_a_fine_tune_of_a_deep_model_passes_on_its_first_layers(tmp_path):
    save_model(tmp_path / "model", "llama3", num_hidden_layers=5)
    before = sorted(tmp_path.glob("[!.]*/**/*"))
    report, checks = verified(
        tmp_path,
        *("model=hf", "model.path=model", "finetune=lora", SHORT, "train.precision=bf16"),
        *("parallel.tensor=4", "parallel.sequence=true", "run_dir=run", "model.dropout=0.1"),
    )
    assert checks["skipped"].keys() == {"compile"} and len(checks["passed"]) == 7
    assert "reading model.path itself" in checks["passed"]["transformers"]
    assert checks["passed"]["layout/tensor"].startswith("2 ranks")
    assert report["layers"] == 2 and "2 of 5 layers" in report["cut"] and "dropout" in report["cut"]
    assert sorted(tmp_path.glob("[!.]*/**/*")) == before and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_what_names_the_layers_that_are_cut_does_not_fail_a_right_config(tmp_path):
    """Gemma 4's config.json has settings by layer, and a reference has all layers."""
    kinds = ["sliding_attention", "full_attention"] * 2
    save_model(tmp_path / "model", "gemma4_experts", num_hidden_layers=4, layer_types=kinds)
    report, checks = verified(
        tmp_path,
        *("model=hf", "model.path=model", "finetune=dpo", SHORT),
        "finetune.preference.reference=model",
        "optimizer.groups=[{match:'layers.3',lr_scale:0.5}]",
        "optimizer.exclude_from_weight_decay=['layers.2']",
    )
    assert {"transformers", "resume", "export"} <= checks["passed"].keys()
    assert report["layers"] == 2 and "stand in for finetune.preference.reference" in report["cut"]


def test_only_the_groups_of_later_layers_are_cut():
    """One that matches nothing stays, as the run itself would refuse it."""
    groups = [{"match": each, "lr_scale": 2} for each in ("layers.3", "layers.[13]", "typo")]
    typed = {"model": {"num_layers": 4}, "optimizer": {"groups": groups}}
    cut = Config(**cutting.one_rank_values(Config(**typed), typed, 2, None))
    assert [each.match for each in cut.optimizer.groups] == ["layers.[13]", "typo"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["rope", "dropped key"])
def test_a_plugin_that_misreads_the_model_fails_at_its_first_layer(tmp_path, fault):
    save_model(tmp_path / "model", "llama3")
    arguments = "model=hf", "model.path=model", "plugins=[tests.doctor.faulty_family]", SHORT
    _, checks = verified(tmp_path, *arguments, status=1, variables={"FAULT": fault})
    assert "The first output that differs is layer 0's" in checks["failed"]["transformers"]


@pytest.mark.slow
def test_a_gradient_that_is_not_summed_over_the_tensor_ranks_is_named(tmp_path):
    layout = "parallel.tensor=2", "parallel.sequence=true"
    _, checks = verified(tmp_path, "model.spec=tests.doctor.unsummed_norm:spec", *layout, status=1)
    assert (
        "layer 1, at decoder.layers.1.pre_mlp_layernorm.weight" in checks["failed"]["layout/tensor"]
    )
    assert "model.spec" in checks["skipped"]["transformers"]


def both_steps(config, rank):
    from launcher.doctor.verify.models import against_transformers

    return against_transformers(config, rank, config.model.path)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("implementation", ["megatron", "transformers"])
def test_a_padding_token_in_the_data_and_handed_values_are_no_difference(
    tmp_path, one_rank, implementation
):
    """Gemma 4 has two tables with a padding row, and hands values on beside the residual stream."""
    save_model(tmp_path, "gemma4_text", pad_token_id=1)
    config = pretrained_config(None, tmp_path, f"model.implementation={implementation}")
    ((found, expected),) = one_rank.call(both_steps, config)
    assert judge("", [found], expected, "fp32", is_mixture=False).status == "passed"
    assert len(found["layers"]) == (4 if implementation == "megatron" else 0)
    for number, outputs in found["layers"].items():
        assert sorted(outputs) == pytest.approx(sorted(expected["layers"][number]), abs=1e-3)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_wrappers_language_model_is_compared_with_transformers(tmp_path, one_rank, model_type):
    save_wrapper(tmp_path / "base", model_type)
    ((found, expected),) = one_rank.call(both_steps, pretrained_config(None, tmp_path / "base"))
    assert len(found["gradients"]) > 10
    assert judge("", [found], expected, "fp32", is_mixture=False).status == "passed"


@pytest.mark.parametrize(
    ("precision", "busy_error", "status"),
    [("bf16", 0.0, "passed"), ("bf16", 100.0, "failed"), ("fp32", 0.0, "failed")],
)
def test_in_16_bits_an_expert_may_lose_its_only_token(precision, busy_error, status):
    squares = {"0": [1.0, 1.0], "1": [busy_error, 100.0]}
    named = {f"decoder.layers.0.mlp.experts.{n}.linear_fc1.weight": squares[n] for n in squares}
    step = {"loss": 1.0, "layers": {}, "gradients": named}
    assert judge("", [step], step, precision, is_mixture=True).status == status


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3", "qwen3_moe"])
def test_a_mixture_on_transformers_layers_gets_a_mixtures_limits(tmp_path, variant):
    save_model(tmp_path, variant)
    config = pretrained_config(None, tmp_path, "model.implementation=transformers")
    assert has_experts(config) == (variant == "qwen3_moe")


def test_a_gemma_4_is_cut_after_a_full_layer():
    kinds = {"layer_types": ["sliding", "sliding", "full"], "sliding_window": 8}
    config = Config(model={"family": "gemma4_text", "qk_norm": True, "num_layers": 9, **kinds})
    assert [cutting.layers_to_keep(config, each) for each in (None, 3, 4, 9)] == [3, 3, 6, 9]


@pytest.mark.parametrize(
    ("model", "parallel", "layers"),
    [
        ({}, {}, 2),
        ({"layer_types": ["linear", "linear", "linear", "full"]}, {}, 4),
        ({"moe": {"num_experts": 4, "dense_layers": [0, 1, 7]}}, {}, 3),
        ({}, {"pipeline": 2, "virtual_pipeline": 2}, 4),
    ],
)
def test_each_kind_of_layer_is_kept_and_the_cut_config_is_valid(model, parallel, layers):
    typed = {"model": {"num_layers": 8, **model}, "parallel": parallel}
    config = Config(**typed)
    assert cutting.layers_to_keep(config, None) == layers
    cut = Config(**cutting.one_rank_values(config, typed, layers, None))
    # Their blocks differ in the spread of new weights, which follows the depth.
    assert [list(map(type, each.blocks.values())) for each in cut.description.layers] == [
        list(map(type, each.blocks.values())) for each in config.description.layers[:layers]
    ]
    with pytest.raises(UserError, match=r"--layers: give a number from \d to 8"):
        cutting.layers_to_keep(config, 9)


def test_each_kind_of_parallelism_gets_the_fewest_ranks():
    parallel = {
        "tensor": 4,
        "pipeline": 4,
        "expert": 4,
        "nproc": 8,
        "nnodes": 8,
        "master_addr": "a",
    }
    config = Config(model={"moe": {"num_experts": 8}}, parallel=parallel)
    ranks = {
        name: keys["parallel.nproc"] for name, keys in cutting.layouts(config.parallel, 2).items()
    }
    assert ranks == {"data": 2, "tensor": 2, "pipeline": 2, "expert": 2, "together": 8}
