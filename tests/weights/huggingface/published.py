"""Small models in the forms in which large ones are published."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

from launcher import Config
from launcher.weights.huggingface.reading import HuggingFaceWeights
from tests.weights.huggingface.models import (
    edit_config,
    load_model,
    make_config,
    make_model,
    read_tensors,
    save_model,
    save_tokenizer,
)

SIGLIP = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
# The language model's variant, and the vision tower's config.
WRAPPERS = {
    "gemma3": ("gemma3_text", SIGLIP),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER),
    "qwen3_vl": ("qwen3_yarn", QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": ("qwen3_moe", QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "mistral3": ("mistral_window", SIGLIP),
    "mistral3/ministral3": ("ministral3", SIGLIP),
    "gemma4": ("gemma4_text", {"num_hidden_layers": 1, "position_embedding_size": 4}),
    "kimi_k25": ("deepseek_v3", {"num_hidden_layers": 1, "num_attention_heads": 2}),
}
MULTIMODAL_ROPE = {"mrope_section": [1, 0, 1], "mrope_interleaved": True}
LAST_LAYER_FULL = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": []}
PROCESSOR = {"image_mean": [0.4, 0.5, 0.6]}


def read_all(folder):
    config = Config(model={"name": "hf", "path": str(folder)})
    weights = HuggingFaceWeights(config.model, config.description)
    return {name: weights.read(tensor) for name, tensor in config.description.tensors.items()}


def rewrite(folder, change):
    tensors = change(read_tensors(folder))
    for file in folder.glob("model*"):
        file.unlink()
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def save_wrapper(folder, model_type, has_older_names=False):
    """Under the modules' own names, with experts stacked, or as the model was published."""
    variant, tower = WRAPPERS[model_type]
    model_type = model_type.partition("/")[0]
    changes = {"final_logit_softcapping": None} if model_type == "gemma3" else {}
    if model_type == "gemma4":
        changes = {"pad_token_id": 0}
    if model_type.startswith("qwen3_5"):
        changes = LAST_LAYER_FULL
    text = make_config(variant, **changes).to_dict()
    if model_type.startswith("qwen"):
        text["rope_parameters"] |= MULTIMODAL_ROPE
        text["model_type"] = f"{model_type}_text"
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config={"hidden_size": 8, "intermediate_size": 8, **tower},
        tie_word_embeddings=text["tie_word_embeddings"],
        **({"mm_tokens_per_image": 4} if model_type == "gemma3" else {}),
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    language = make_model(variant, **changes)
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    model.save_pretrained(folder)
    tensors = dict(model.state_dict())
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if has_older_names and model_type == "qwen3_vl_moe":
        tensors |= {
            name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name
        }
    elif has_older_names and model_type != "gemma3":
        # transformers saves the published names, but renames Kimi's layers like its tower's.
        saved = read_tensors(folder).items()
        tensors = {name.replace("model.blocks.", "model.layers."): each for name, each in saved}
    elif has_older_names:
        tensors = {
            name.removeprefix("model.")
            .replace("language_model.", "language_model.model.")
            .replace("vision_tower.", "vision_tower.vision_model."): tensor
            for name, tensor in tensors.items()
        }
    rewrite(folder, lambda _: tensors)
    # As published, it says at one level only whether the head is tied.
    text = config_of(folder)["text_config"]
    del text["tie_word_embeddings"]
    edit_config(folder, text_config=text)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    save_tokenizer(folder)
    return model


def load_wrapper(folder):
    return load_model(folder, transformers.AutoModelForImageTextToText)


def add_mtp_layer(folder):
    """To a model of two layers. Its blocks are the last layer's, with other values."""
    is_qwen = config_of(folder)["model_type"].startswith("qwen")
    place = "mtp.layers.0." if is_qwen else "model.layers.2."
    tensors, generator = read_tensors(folder), torch.Generator().manual_seed(2)

    def drawn(*shape):
        return 0.2 * torch.randn(shape, generator=generator)

    added = {
        place + match[1]: tensor + drawn(*tensor.shape)
        for name, tensor in tensors.items()
        if (match := re.fullmatch(r"model\.(?:language_model\.)?layers\.1\.(.+)", name))
    }
    if is_qwen:
        norms = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
        added["mtp.fc.weight"] = drawn(32, 64)
    else:
        norms = (f"{place}enorm", f"{place}hnorm", f"{place}shared_head.norm")
        added[f"{place}eh_proj.weight"] = drawn(32, 64)
        added[f"{place}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        added[f"{place}shared_head.head.weight"] = tensors["lm_head.weight"]
    added |= {f"{norm}.weight": 1 + drawn(32) for norm in norms}
    rewrite(folder, lambda _: tensors | added)
    return added


def save_with_mtp(folder, variant):
    """Returns the tensors of its layer of multi-token prediction."""
    if variant in WRAPPERS:
        save_wrapper(folder, variant)
    else:
        save_model(folder, variant, **(LAST_LAYER_FULL if variant == "qwen3_next" else {}))
    return add_mtp_layer(folder)


def quantise_to_fp8(folder, block):
    """All projections. Returns the model's tensors as a loop over the blocks restores them."""
    restored, stored = read_tensors(folder), read_tensors(folder)
    for name in [name for name in restored if re.search(r"_proj(_with_mqa)?(\.weight)?$", name)]:
        weight = restored[name]
        values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
        rows, columns = (range(0, weight.shape[dim], block[dim]) for dim in (-2, -1))
        scales = torch.empty(*weight.shape[:-2], len(rows), len(columns))
        for i, row in enumerate(rows):
            for j, column in enumerate(columns):
                box = ..., slice(row, row + block[0]), slice(column, column + block[1])
                scale = weight[box].abs().amax((-2, -1), keepdim=True) / 448
                values[box], scales[..., i, j] = weight[box] / scale, scale[..., 0, 0]
                weight[box] = values[box].float() * scale
        stored |= {name: values, f"{name}_scale_inv": scales}
    rewrite(folder, lambda _: stored)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}
    edit_config(folder, quantization_config=settings)
    return restored


def save_mxfp4(folder):
    """gpt-oss with random bytes for experts. Returns its tensors as transformers restores them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    save_model(folder, "gpt_oss", intermediate_size=64)
    restored, stored = read_tensors(folder), read_tensors(folder)
    drawn = {"generator": torch.Generator().manual_seed(3), "dtype": torch.uint8}
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **drawn)
        scales = torch.randint(120, 125, blocks.shape[:-1], **drawn)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        restored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(folder, lambda _: stored)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return restored
