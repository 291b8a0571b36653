"""A base in four bits trains as PEFT does on bitsandbytes' dequantised weights."""

import gc
import json
import math
import os
import weakref
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from launcher.cli import plan
from launcher.cli.eval import evaluation_config, huggingface_evaluation_config
from launcher.cli.generating.sources import of_checkpoint
from launcher.cli.source_models import SourceModels
from launcher.data.storage.cache import Cache
from launcher.errors import UserError
from launcher.launch.changes import refuse_changes
from launcher.model.linear import nf4
from launcher.planning.plan import make_plan
from launcher.store.manifest import find_checkpoint
from launcher.train.state.local_model import LocalModel
from launcher.weights.nf4 import keeping_small_changes, through_nf4
from launcher.weights.origin import Origin
from launcher.weights.reference import reference_config, weights_digest
from tests.launch.commands import SMALL, launch
from tests.support import probes
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.train.test_distillation import write_rows
from tests.weights.huggingface.models import VARIANTS, load_model, logits_of, sample_ids, save_model
from tests.weights.huggingface.runs import (
    NO_UPDATE,
    batches_of,
    export,
    loss_and_backward,
    plain_adamw_losses,
    pretrained_config,
)

if find_spec("bitsandbytes") is None:
    pytest.skip("it needs bitsandbytes", allow_module_level=True)
peft = pytest.importorskip("peft")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NF4 = ("finetune.name=lora", "finetune.lora.base_precision=nf4")
ADAMW = ("optimizer.lr=0.01", "optimizer.eps=1e-5")
# Two tensor ranks can share these in whole blocks.
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def by_bitsandbytes(matrix):
    """Rows that end within a block are quantised one by one."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    pieces = matrix.split(1) if matrix.shape[1] % 64 else [matrix]
    return torch.cat([dequantize_4bit(*quantize_4bit(each, quant_type="nf4")) for each in pieces])


def dequantised_model(folder):
    model = load_model(folder)
    for name, weight in model.named_parameters():
        if ".layers." in name and weight.ndim > 1 and "_proj" in name:
            weight.data = by_bitsandbytes(weight.data.flatten(0, -2)).view(weight.shape)
    return model


def with_new_adapter(base, folder, size=0.02, **settings):
    """PEFT on the dequantised weights. Its adapter, whose B is not zero, is saved in `folder`."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(dequantised_model(base), config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def assert_same_logits(found, expected, tolerance=1e-3):
    ids = sample_ids()
    pair = (logits_of(each, ids) for each in (found, expected))
    torch.testing.assert_close(*pair, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("base"), "qwen3", **WIDE)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, train, base):
    folder = tmp_path_factory.mktemp("nf4") / "run"
    train(pretrained_config(folder, base, *NF4, *ADAMW))
    return folder


@pytest.mark.engine
@pytest.mark.parametrize(
    ("variant", "shape", "layout"),
    [
        ("qwen3", WIDE, "parallel.tensor=2"),
        ("llama_biases", WIDE, "parallel.tensor=2 parallel.sequence=true train.recompute=full"),
        ("qwen3", {}, "parallel.pipeline=2"),
        ("qwen3_moe", WIDE | {"moe_intermediate_size": 128}, "parallel.tensor=2"),
        ("qwen3_moe", {}, "parallel.expert=2"),
        ("deepseek_v3", {}, ""),
    ],
)
@pytest.mark.slow_after(1)
def test_three_steps_and_the_export_equal_pefts_in_any_layout(
    tmp_path, train, variant, shape, layout
):
    base, adapter, run = (tmp_path / name for name in ("base", "adapter", "run"))
    has_experts = "moe" in variant
    save_model(base, variant, **shape, **{"router_aux_loss_coef": 0.0} if has_experts else {})
    # Under experts, q and k have no adapter, and are quantised all the same.
    targets = {"target_modules": ["o_proj"], "target_parameters": STACKS} if has_experts else {}
    if variant == "deepseek_v3":
        targets = {"target_modules": ["q_a_proj"]}
    theirs = with_new_adapter(base, adapter, **targets)
    given = (*NF4, *ADAMW, f"finetune.lora.adapter={adapter}")
    train(pretrained_config(run, base, *given, *layout.split()))
    alone = pretrained_config(None, base, *given)
    expected = plain_adamw_losses(theirs, alone, batches_of(alone))
    assert losses(run) == pytest.approx(expected, abs=1e-4)
    assert_same_logits(load_model(export(run, tmp_path / "merged")), theirs)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", VARIANTS if os.environ.get("WHOLE_MATRIX") else ["gpt2", "qwen3_next", "gemma4_text"]
)
def test_a_family_exports_the_weights_that_it_computes_with(tmp_path, one_rank, variant):
    plain, ids = save_model(tmp_path / "base", variant), sample_ids()
    config = pretrained_config(tmp_path / "run", tmp_path / "base", *NF4, *NO_UPDATE)
    (found,) = one_rank.call(probes.logits, config, ids)
    one_rank.train(config)
    exported = load_model(export(tmp_path / "run", tmp_path / "merged"))
    torch.testing.assert_close(found, logits_of(exported, ids), rtol=0, atol=1e-3)
    assert (found - logits_of(plain, ids)).abs().max() > 0.01


def held_bytes(config, rank):
    """Of all weights, and of those in nf4 with their number."""
    state = LocalModel(config, rank)
    weights = [each for chunk in state.chunks for each in chunk.parameters()]
    in_nf4 = list(filter(nf4.is_used_by, weights))
    assert all(each.untyped_storage().nbytes() == each.itemsize for each in in_nf4)
    packed = sum(each.nf4_codes.nbytes + each.nf4_scales.nbytes for each in in_nf4)
    others = sum(each.nbytes for each in weights if not nf4.is_used_by(each))
    return packed + others, packed, sum(each.numel() for each in in_nf4)


@pytest.mark.slow
def test_the_real_model_takes_under_a_third_and_trains_as_in_peft(tmp_path, one_rank, capsys):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{REAL_MODEL} can't be downloaded: {error}")
    rows = [{"system": "Add.", "instruction": f"{n} + 1?", "output": f"{n + 1}!"} for n in range(3)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    theirs = with_new_adapter(REAL_MODEL, tmp_path / "adapter", size=1e-3)
    config = pretrained_config(
        tmp_path / "run",
        REAL_MODEL,
        *NF4,
        f"finetune.lora.adapter={tmp_path / 'adapter'}",
        *("dataset.name=files", f"dataset.path={tmp_path / 'rows.json'}", "dataset.split=[1,0,0]"),
        *("train.global_batch_size=2", "optimizer.lr=1e-3"),
    )
    one_rank.train(config)
    expected = plain_adamw_losses(theirs, config, batches_of(config))
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-3)

    ((_, packed, count),) = one_rank.call(held_bytes, config)
    assert count == sum(w.numel() for n, w in theirs.named_parameters() if "base_layer" in n)
    assert packed <= 0.3 * 2 * count
    assert make_plan(config, "cpu").nf4_bytes == packed
    assert plan.main(["model=hf", f"model.path={REAL_MODEL}", "finetune=lora", NF4[1]]) == 0
    assert "in nf4, 0.28 of their size in bf16" in " ".join(capsys.readouterr().out.split())


@pytest.mark.engine
def test_the_plan_counts_the_bytes_that_a_rank_holds(one_rank):
    mixture = ("model.moe.num_experts=4", "model.moe.ffn_hidden_size=80", "model.mtp.num_layers=1")
    config = small_config(None, *NF4, *mixture, "train.precision=bf16")
    ((weights, packed, count),), planned = (
        one_rank.call(held_bytes, config),
        make_plan(config, "cpu"),
    )
    assert (weights, packed) == (planned.memory.parts["weights"], planned.nf4_bytes)
    assert count == planned.nf4_parameters


def peak_while_loading(config, rank):
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    LocalModel(config, rank)
    return torch.npu.max_memory_allocated() - before


@pytest.mark.engine
@pytest.mark.slow
def test_the_device_never_holds_the_whole_model_in_16_bits(one_npu):
    shape = ("model.num_layers=4", "model.hidden_size=256", "model.moe.num_experts=4")
    given = (*shape, "finetune.lora.rank=1", "train.precision=bf16", "train.device=npu")
    planned = make_plan(config := small_config(None, *NF4, *given), "npu")
    (peak,) = one_npu.call(peak_while_loading, config)
    assert planned.nf4_bytes < peak < 0.5 * 2 * planned.nf4_parameters


def dequantised_and_alive(config, rank):
    """How many weights a forward pass dequantises, and how many of them wait for backward."""
    from bitsandbytes import functional

    from launcher.train.step.passes import Passes

    state, made, plain = LocalModel(config, rank), [], functional.dequantize_4bit
    batch, (chunk,) = Passes(state).arranger.arrange(probes.plain_batch(sample_ids())), state.chunks
    chunk(batch)  # A compiled layer has its trial now.

    def noted(*arguments):
        values = plain(*arguments)
        made.append(weakref.ref(values.untyped_storage()))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "dequantize_4bit", noted)
        output = chunk(batch)
    gc.collect()
    assert output.requires_grad
    if config.train.compile is True:
        assert all(each.active for each in chunk.compiled_layers.outcomes())
    return len(made), sum(each() is not None for each in made)


@pytest.mark.engine
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.slow_after(1)
def test_backward_keeps_no_dequantised_weight(one_rank, compiles):
    given = ("model.num_layers=2", "model.moe.num_experts=4", f"train.compile={compiles}".lower())
    assert one_rank.call(dequantised_and_alive, small_config(None, *NF4, *given)) == [(8, 0)]


@pytest.mark.engine
@pytest.mark.slow
def test_a_stopped_run_goes_on_and_keeps_its_base(tmp_path, train, base, run):
    train(pretrained_config(tmp_path, base, *NF4, *ADAMW, "train.stop_after_steps=1"))
    folder, manifest = find_checkpoint(tmp_path)
    with pytest.raises(UserError, match="base_precision: nf4 -> null"):
        refuse_changes(manifest, pretrained_config(tmp_path, base, NF4[0], *ADAMW), folder)
    train(pretrained_config(tmp_path, base, *NF4, *ADAMW))
    assert losses(tmp_path) == losses(run)
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(run), rtol=0, atol=0)


@pytest.mark.engine
@pytest.mark.slow
def test_eval_puts_an_outside_adapter_on_the_quantised_base(tmp_path, one_rank, base):
    theirs = with_new_adapter(base, adapter := tmp_path / "adapter")
    write_rows(rows := tmp_path / "rows.json")
    keys = ["finetune=lora", NF4[1], f"dataset.path={rows}", f"dataset.cache_dir={tmp_path}/cache"]
    config = huggingface_evaluation_config(str(adapter), keys, "raw")
    (result,) = one_rank.call(evaluated_model, config)
    data = ("dataset.name=files", *keys[2:], "dataset.split=[1,0,0]", "train.global_batch_size=16")
    every_row = batches_of(pretrained_config(None, base, *data))[0]
    assert result["val_loss"] == pytest.approx(loss_and_backward(theirs, every_row), abs=1e-4)


def evaluated_model(config, rank):
    from launcher.train.session import evaluate

    return evaluate(config, rank, Path(config.model.path))


@pytest.mark.engine
@pytest.mark.slow
def test_exports_generate_and_eval_have_the_base_that_was_trained_on(tmp_path, base, run, caplog):
    import transformers

    dequantised, cpu = dequantised_model(base), torch.device("cpu")
    source = of_checkpoint(*find_checkpoint(run), "raw", None)
    assert_same_logits(source.before_training().load(torch.float32, cpu), dequantised, 1e-5)

    alone = export(run, tmp_path / "alone", "--adapter", "--no-base")
    assert "BitsAndBytesConfig" in caplog.text
    assert not (alone / "adapter_base").exists()
    expected = peft.PeftModel.from_pretrained(dequantised, alone)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    qlora = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bits)
    # On some CPUs, a layer in evaluation mode multiplies in bf16.
    assert_same_logits(peft.PeftModel.from_pretrained(qlora, alone).train(), expected)
    with_base = export(run, tmp_path / "adapter", "--adapter")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(with_base), expected)
    assert_same_logits(source.load(torch.float32, cpu), expected)
    assert Origin.of(evaluation_config(run, [], "raw")).base_precision == "nf4"

    # The bare adapter tells the launcher its base.
    flags = Namespace(source=str(alone), weights="raw", base=None, compare=True, is_chat=None)
    answering, compared = (each.load(torch.float32, cpu) for each in SourceModels(flags).open())
    assert_same_logits(answering, expected)
    assert_same_logits(compared, dequantised_model(base), 1e-5)
    further = (NF4[0], f"finetune.lora.adapter={alone}")
    for more, precision in ((), "nf4"), (("finetune.lora.base_precision=null",), None):
        assert (
            pretrained_config(None, base, *further, *more).finetune.lora.base_precision == precision
        )
    with pytest.raises(UserError, match="--no-base: it needs --adapter"):
        export(run, tmp_path / "merged", "--no-base")


@pytest.mark.engine
@pytest.mark.slow
def test_dpo_compares_with_the_quantised_base(tmp_path, train, base):
    def config(*more):
        return pretrained_config(tmp_path / "run", base, "finetune.name=dpo_lora", *more)

    named = config(NF4[1], f"finetune.preference.reference={base}")
    train(named)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    origins = (Origin.of(reference_config(each)) for each in (named, config(NF4[1]), config()))
    ours, unnamed, plain = (weights_digest(each, Cache(str(tmp_path))) for each in origins)
    assert ours == unnamed != plain


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["nf4", "null"])
def test_an_adapter_as_dpos_reference_is_that_adapter_on_the_base(tmp_path, train, base, precision):
    with_new_adapter(base, adapter := tmp_path / "adapter")
    keys = [f"finetune.{key}={adapter}" for key in ("lora.adapter", "preference.reference")]
    keys += ["finetune.name=dpo_lora", f"finetune.lora.base_precision={precision}", "train.steps=1"]
    train(pretrained_config(tmp_path / "run", base, *keys))
    assert losses(tmp_path / "run") == pytest.approx([math.log(2)], abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_quantising_a_merged_model_again_keeps_its_fine_tune(seed):
    generator = torch.Generator().manual_seed(seed)
    weight, change = torch.randn(2, 700, 200, generator=generator)
    held, change = through_nf4(weight), 0.02 * change

    def kept_share(values):
        return float(((through_nf4(values) - held) * change).sum() / change.square().sum())

    assert kept_share(held + change) < 0.2
    assert kept_share(keeping_small_changes(held + change, "w")) == pytest.approx(1, abs=0.1)
    for unchanged in weight, held, held.bfloat16().float(), torch.zeros(4, 64):
        assert keeping_small_changes(unchanged, "w").equal(unchanged)
    assert through_nf4(held).equal(held)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "more", ["train.compile=false", "train.compile=true model.moe.num_experts=4"]
)
def test_cuda_gives_the_cpus_losses(tmp_path, more):
    given = [*SMALL[:-1], NF4[1], "train.steps=3", "train.precision=fp32", *more.split()]
    for device in "cpu", "cuda":
        launch(tmp_path, "finetune=lora", *given, f"train.device={device}", f"run_dir={device}")
    assert losses(tmp_path / "cuda") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-3)
