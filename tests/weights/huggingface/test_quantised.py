import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from launcher.errors import UserError
from launcher.families.quantisation import Quantisation
from launcher.weights.huggingface.dequantising import dequantised
from launcher.weights.huggingface.entries import read_headers
from tests.weights.huggingface.models import (
    assert_same_tensors,
    edit_config,
    load_model,
    read_tensors,
    save_model,
)
from tests.weights.huggingface.published import (
    config_of,
    quantise_to_fp8,
    read_all,
    rewrite,
    save_mxfp4,
    save_with_mtp,
)
from tests.weights.huggingface.runs import NO_UPDATE, export, pretrained_config

WEIGHT = "model.layers.0.self_attn.o_proj.weight"
SCALES = f"{WEIGHT}_scale_inv"
SIZE = st.integers(1, 9)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.tuples(SIZE, SIZE), st.tuples(SIZE, SIZE))
def test_each_fp8_value_gets_the_scale_of_its_block(tmp_path_factory, shape, block):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, *shape, generator=generator).to(torch.float8_e4m3fn)
    grid = [-(-size // part) for size, part in zip(shape, block, strict=True)]
    scales = torch.rand(2, *grid, generator=generator)
    file = tmp_path_factory.mktemp("fp8") / "model.safetensors"
    save_file({"w": values, "w_scale_inv": scales}, file)
    (entry,) = dequantised(read_headers([file]), Quantisation("fp8", block)).values()
    spread = torch.kron(scales, torch.ones(1, *block))[:, : shape[0], : shape[1]]
    assert torch.equal(entry.read(), values.float() * spread)
    assert torch.equal(entry.read(1), values[1].float() * spread[1])


def test_fp8_reads_as_transformers_dequantises_it(tmp_path):
    """It takes no ragged blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    save_model(tmp_path, "qwen3")
    quantise_to_fp8(tmp_path, (8, 16))
    stored = read_tensors(tmp_path)
    pair = {"weight": stored[WEIGHT], "weight_scale_inv": stored[SCALES]}
    ours = read_all(tmp_path)["decoder.layers.0.self_attention.linear_proj.weight"]
    assert torch.equal(ours, Fp8Dequantize(None).convert(pair)["weight"])


@pytest.mark.slow
@pytest.mark.parametrize("finetune", ["sft", "lora"])
@pytest.mark.parametrize("variant", ["deepseek_v3", "qwen3_5_moe", "gpt_oss"])
def test_a_quantised_model_comes_out_dequantised(tmp_path, one_rank, caplog, variant, finetune):
    """With ragged blocks, stacked experts, and a layer of prediction that is only carried."""
    base = tmp_path / "base"
    if variant == "gpt_oss":
        expected = save_mxfp4(base)
    else:
        save_with_mtp(base, variant)
        expected = quantise_to_fp8(base, (5, 7))
    one_rank.train(
        pretrained_config(tmp_path / "run", base, *NO_UPDATE, f"finetune.name={finetune}")
    )
    with caplog.at_level("INFO", "launcher"):
        folder = export(tmp_path / "run", tmp_path / "out")
    # Only a zero, or the balancing bias, can move in such a step.
    exported = {k: v for k, v in read_tensors(folder).items() if "correction_bias" not in k}
    expected = {k: v for k, v in expected.items() if "correction_bias" not in k}
    torch.testing.assert_close(exported, expected, rtol=0, atol=1e-20)
    assert "quantization_config" not in str(config_of(folder))
    assert "The export is not" in caplog.text
    if variant == "gpt_oss":
        load_model(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != SCALES}, f"no file has {SCALES}"),
        (lambda t: t | {SCALES: t[SCALES][:1]}, rf"{SCALES} .* is F32 \[1, 6\], .* \[4, 6\]"),
        (lambda t: t | {SCALES: t[SCALES].byte()}, f"{SCALES} .* is U8"),
        (lambda t: t | {WEIGHT: t[WEIGHT].float()}, f"no place for: {SCALES}"),
    ],
)
def test_scales_that_do_not_fit_their_weight_are_named(tmp_path, change, message):
    save_model(tmp_path, "qwen3")
    quantise_to_fp8(tmp_path, (8, 16))
    rewrite(tmp_path, change)
    with pytest.raises(UserError, match=message):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("quantisation", "named"),
    [
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [0, 8]}, "weight_block_size"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme"),
    ],
)
def test_other_quantisations_are_refused_by_name(tmp_path, quantisation, named):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    edit_config(tmp_path, quantization_config=quantisation)
    with pytest.raises(UserError, match=f"quantization_config: .*{named}"):
        read_all(tmp_path)


def test_mxfp4_blocks_without_their_scales_are_named(tmp_path):
    save_mxfp4(tmp_path)
    scales = "model.layers.1.mlp.experts.down_proj_scales"
    rewrite(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != scales})
    with pytest.raises(UserError, match=f"no file has {scales}"):
        read_all(tmp_path)


def test_int4_reads_as_compressed_tensors_packs_it(tmp_path):
    save_model(tmp_path, "qwen3", head_dim=2)
    # What compressed-tensors' pack_to_int32 makes of the numbers from -8 to 7.
    packed = torch.tensor([1985229328, -19088744], dtype=torch.int32).repeat(32, 1)
    scales = torch.rand(32, 2).bfloat16()
    parts = {"packed": packed, "scale": scales, "shape": torch.tensor([32, 16])}
    stored = {name: each for name, each in read_tensors(tmp_path).items() if name != WEIGHT}
    rewrite(tmp_path, lambda _: stored | {f"{WEIGHT}_{key}": each for key, each in parts.items()})
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": 8,
    }
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    edit_config(
        tmp_path, quantization_config=settings | {"config_groups": {"a": {"weights": weights}}}
    )
    ours = read_all(tmp_path)["decoder.layers.0.self_attention.linear_proj.weight"]
    assert torch.equal(ours, torch.arange(-8, 8) * scales.float().repeat_interleave(8, dim=1))

    weights["symmetric"] = False
    edit_config(
        tmp_path, quantization_config=settings | {"config_groups": {"a": {"weights": weights}}}
    )
    with pytest.raises(UserError, match="symmetric"):
        read_all(tmp_path)


def test_mxfp4_reads_as_transformers_dequantises_it(tmp_path):
    restored = save_mxfp4(tmp_path)
    ours = read_all(tmp_path)
    rewrite(tmp_path, lambda _: restored)
    assert_same_tensors(ours, read_all(tmp_path))


@pytest.mark.slow
def test_quantised_headers_are_checked_without_torch(tmp_path):
    save_mxfp4(tmp_path / "mxfp4")
    save_model(tmp_path / "fp8", "qwen3")
    quantise_to_fp8(tmp_path / "fp8", (8, 16))
    check = """
import sys
from launcher import Config
from launcher.weights.huggingface.reading import HuggingFaceWeights
for path in sys.argv[1:]:
    config = Config(model={"name": "hf", "path": path})
    HuggingFaceWeights(config.model, config.description)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", check, *tmp_path.iterdir()], check=True)
