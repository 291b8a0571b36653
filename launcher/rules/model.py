"""Completes the model's shape from its source, and checks it against its family."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from launcher.errors import UserError
from launcher.families.blocks import AttentionBlock, Block, ExpertsBlock, LatentAttentionBlock
from launcher.families.config_json import read_shape
from launcher.families.describing import describe_layers
from launcher.families.registry import FAMILIES, family_named, misfits, without_mere_label
from launcher.families.standard import StandardBlocks
from launcher.files.vocabulary import tokenizer_size
from launcher.options.blocks import DeltaNetOptions, MoeOptions
from launcher.options.keys import Key, own_keys, unfilled_keys, with_absent_keys
from launcher.options.model import BYTE_VOCAB_SIZE, ModelOptions
from launcher.options.traits import ADJUSTABLE, NOT_INHERITED, Fallback, IfAbsent
from launcher.options.values import with_keys
from launcher.rules import implementation
from launcher.rules.balancing import fill_balancing
from launcher.rules.draft import Draft, UndecidedError
from launcher.rules.megatron.consequences import inherited_fields
from launcher.store.manifest import checkpoint_folders, find_checkpoint, resumed_manifest

TINY_SHAPE = {"num_layers": 4, "hidden_size": 64, "num_heads": 4}
REQUIRED_KEYS = ("num_layers", "hidden_size", "num_heads")
DELTA_NET_DEFAULTS = {
    "num_key_heads": "num_heads",
    "num_value_heads": "delta_net.num_key_heads",
    "key_head_size": "head_size",
    "value_head_size": "delta_net.key_head_size",
}


def _inherited_keys() -> dict[str, Key]:
    return {name: key for name, key in own_keys(ModelOptions).items() if not key.has(NOT_INHERITED)}


def _is_left_out(model: ModelOptions, name: str) -> bool:
    is_null_by_default = own_keys(ModelOptions)[name].default is None
    return (
        getattr(model, name) is None if is_null_by_default else name not in model.model_fields_set
    )


def _is_complete(model: ModelOptions) -> bool:
    """Whether the only keys that are left out are those that a model can do without."""
    return model.vocab_size is not None and not any(
        _is_left_out(model, name)
        for name, key in _inherited_keys().items()
        # A shape that was complete before a key was added still is.
        if (key.is_always_filled or key.default is not None) and key.trait(IfAbsent) is None
    )


def fill_shape(draft: Draft) -> None:
    if draft.model.name == "hf" and not draft.is_pretrained:
        draft.refuse("model.path", "model=hf needs a Hugging Face folder or hub id")
        return
    typed = draft.model
    # A complete shape, such as a saved config's, stands without its source.
    if not (draft.is_stored or _is_complete(draft.model)):
        if (own := _saved_config_without_source(draft)) is not None:
            # So the command that started a run resumes it, as a requeued job needs.
            _inherit_from_stored(draft, own, str(draft.run_dir))
        elif draft.checkpoint.init_from is not None:
            _inherit_from_run(draft, draft.checkpoint.init_from)
        elif draft.model.path is not None:
            _inherit_from_huggingface(draft, draft.model.path)
    implementation.fill_implementation(draft)
    draft.fill("tokenizer.path", draft.model.path)
    if draft.is_tiny:
        for key, value in TINY_SHAPE.items():
            draft.fill(f"model.{key}", value)
    if missing := [key for key in REQUIRED_KEYS if getattr(draft.model, key) is None]:
        for key in missing:
            draft.refuse(f"model.{key}", "give a value, or pick a named shape such as model=tiny")
        return
    _fill_defaults(draft)
    implementation.refuse_unread_keys(draft, typed)
    if draft.model.moe is not None:
        fill_balancing(draft, typed.moe or MoeOptions())
    if draft.model.indexer is not None and (not typed.indexer or typed.indexer.loss_weight is None):
        # By the kind of this run, and not of the one that its weights come from.
        draft.set("model.indexer.loss_weight", float(draft.finetune.name == "none"))


def _saved_config_without_source(draft: Draft) -> dict[str, Any] | None:
    """That of the run in `run_dir`, if it began with the same first weights and they are gone."""
    source = draft.checkpoint.init_from or draft.model.path
    if source is None or draft.run_dir is None or os.path.exists(source):
        return None
    with suppress(UserError):
        if checkpoint_folders(Path(draft.run_dir)):
            manifest = resumed_manifest(Path(draft.run_dir))
            if manifest.began_with(source):
                return manifest.config
    return None


def _inherit_from_stored(draft: Draft, saved: dict[str, Any], origin: str) -> None:
    shape = with_absent_keys(ModelOptions, without_mere_label(saved["model"]))
    _inherit(draft, shape, origin)
    if draft.model.name == "tiny":
        draft.set("model.name", shape["name"])
    # These change what the weights compute, so they come along with them.
    draft.megatron = inherited_fields(saved["megatron"]) | draft.megatron
    for name, value in saved["tokenizer"].items():
        draft.fill(f"tokenizer.{name}", value)


def _inherit_from_run(draft: Draft, run: str) -> None:
    has_shape = all(getattr(draft.model, key) is not None for key in REQUIRED_KEYS)
    if draft.is_planned and has_shape and not os.path.exists(run):
        draft.warnings.append(
            f"checkpoint.init_from: {run} is not on this machine, so the plan takes the shape "
            "as given. The run will take that checkpoint's settings and tokenizer."
        )
        return
    try:
        folder, manifest = find_checkpoint(Path(run), verify=False)
    except UserError as error:
        draft.refuse("checkpoint.init_from", str(error).rstrip("."))
        raise UndecidedError("model") from error
    source, saved_tokenizer = manifest.config, folder.parent.parent / "tokenizer"
    if source["model"].get("moe") and source["finetune"]["name"] != "none":
        # That a fine-tune kept the bias fixed says nothing of how to go on pretraining.
        source = with_keys(source, {"model.moe.bias_update_rate": None})
    if source["tokenizer"]["path"] is not None and saved_tokenizer.is_dir():
        source = {**source, "tokenizer": {"path": str(saved_tokenizer)}}
    _inherit_from_stored(draft, source, run)


def _inherit_from_huggingface(draft: Draft, path: str) -> None:
    has_shape = all(getattr(draft.model, key) is not None for key in REQUIRED_KEYS)
    if implementation.takes_transformers_layers(draft, has_shape):
        return
    try:
        shape = read_shape(path)
    except UserError as error:
        message = str(error).removeprefix("model.path: ").rstrip(".")
        if not has_shape:
            draft.refuse("model.path", message + implementation.advice_on(path))
            raise UndecidedError("model") from error
        # The shape is given, so a plan can be made for a machine that has the folder.
        draft.warnings.append(f"model.path: {message}.")
    else:
        _inherit(draft, shape, path)


def _inherit(draft: Draft, shape: dict[str, Any], origin: str) -> None:
    keys = _inherited_keys()
    if draft.model.layer_types is not None and "sliding" not in draft.model.layer_types:
        # The only way to drop a window, as a null would be filled again.
        shape = shape | {"sliding_window": None, "sliding_rope_theta": None}
    source = ModelOptions(**{name: shape[name] for name in keys if name in shape})
    for name, key in keys.items():
        given, theirs = getattr(draft.model, name), getattr(source, name)
        if key.section is not None and given is not None and theirs is not None:
            given = _merged(given, theirs)
            draft.set(f"model.{name}", given)
        if _is_left_out(draft.model, name):
            draft.set(f"model.{name}", theirs)
        elif name == "vocab_size" and theirs is not None and given > theirs:
            _check_new_tokens_are_trained(draft, theirs)
        elif not key.has(ADJUSTABLE) and theirs is not None and given != theirs:
            message = f"{given} differs from {theirs} in {origin}. Leave it out"
            draft.refuse(f"model.{name}", message)
    _check_stretching(draft, source)


def _check_stretching(draft: Draft, source: ModelOptions) -> None:
    """Trained weights have their own original length, which our default would seldom be."""
    scaling = draft.model.rope_scaling
    if scaling is None or scaling.type not in ("yarn", "longrope"):
        return
    if "original_max_positions" not in scaling.model_fields_set:
        hint = f" (at most {source.max_positions})" if source.max_positions else ""
        draft.refuse(
            "model.rope_scaling.original_max_positions",
            f"give the length that the model was trained on{hint}",
        )


def _merged(given: BaseModel, inherited: BaseModel) -> BaseModel:
    """The typed keys of a section over the inherited ones, unless it is of another `type`."""
    typed = {
        name: getattr(given, name)
        for name, key in own_keys(type(given)).items()
        if name in given.model_fields_set
        if not (key.is_always_filled and getattr(given, name) is None)
    }
    if "type" in typed and typed["type"] != getattr(inherited, "type", None):
        return given
    return inherited.model_copy(update=typed)


def _check_new_tokens_are_trained(draft: Draft, trained_tokens: int) -> None:
    lora, tables = draft.finetune.lora, ("embedding", "output_layer")
    trained = lora.also_train or () if lora else ()
    if draft.finetune.trains_adapters and not set(tables) <= set(trained):
        draft.refuse(
            "model.vocab_size",
            f"adapters cannot learn the tokens beyond the first {trained_tokens}. Add "
            f"'finetune.lora.also_train=[{','.join(dict.fromkeys([*trained, *tables]))}]'",
        )


def _fill_defaults(draft: Draft) -> None:
    for name, key in own_keys(ModelOptions).items():
        if fallback := key.trait(Fallback):
            draft.fill(f"model.{name}", fallback.value)
    hidden_size, num_heads = draft.known("model.hidden_size"), draft.known("model.num_heads")
    draft.fill("model.num_query_groups", num_heads)
    draft.fill("model.ffn_hidden_size", (2 if draft.is_tiny else 4) * hidden_size)
    draft.fill("model.qkv_bias", draft.model.bias)
    draft.fill("model.attention_dropout", draft.model.dropout)
    if draft.is_open("model.head_size") and draft.require_multiple(
        "model.hidden_size", num_heads, "model.num_heads"
    ):
        draft.set("model.head_size", hidden_size // num_heads)
    if draft.model.position_embedding == "rope":
        draft.fill("model.rope_theta", 10000.0)
        draft.fill("model.rope_fraction", 1.0)
    if draft.model.activation == "clamped_swiglu":
        draft.fill("model.activation_limit", 7.0)
    if draft.model.vocab_size is None:
        _fill_vocab_size(draft)
    _fill_sections(draft)


def _fill_sections(draft: Draft) -> None:
    if "linear" in draft.model.layer_pattern:
        draft.fill("model.delta_net", DeltaNetOptions())
    model = draft.model
    if model.moe is not None:
        draft.fill("model.moe.ffn_hidden_size", model.ffn_hidden_size)
        if draft.is_open("model.moe.num_experts"):
            draft.refuse("model.moe.num_experts", "give a value")
    if model.latent_attention is not None:
        if draft.is_open("model.latent_attention.key_value_rank"):
            draft.refuse("model.latent_attention.key_value_rank", "give a value")
        head_size = draft.known("model.head_size")
        draft.fill("model.latent_attention.rope_head_size", max(1, head_size // 2))
        draft.fill("model.latent_attention.value_head_size", head_size)
    if model.delta_net is not None:
        for key, cause in DELTA_NET_DEFAULTS.items():
            draft.fill(f"model.delta_net.{key}", draft.known(f"model.{cause}"))


def _fill_vocab_size(draft: Draft) -> None:
    path = draft.tokenizer.path
    try:
        size = BYTE_VOCAB_SIZE if path is None else tokenizer_size(path)
    except UserError as error:
        draft.warnings.append(f"model.vocab_size is unknown. {error}")
    else:
        draft.set("model.vocab_size", size)


def described_blocks(draft: Draft) -> list[Block]:
    """The blocks of the model's layers. An unknown family is reported by `check_family`."""
    for key in unfilled_keys(draft.model, "model."):
        # The blocks' split does not depend on it, and a width that does not divide leaves it open.
        if key != "model.head_size":
            raise UndecidedError(key)
    family = draft.model.family if draft.model.family in FAMILIES else None
    model = draft.model.model_copy(
        update={"family": family, "head_size": draft.model.head_size or 1}
    )
    layers = dict.fromkeys(describe_layers(StandardBlocks(model, {})))
    return [block for layer in layers for block in layer.blocks.values()]


def check_family(draft: Draft) -> None:
    """A family can have layers of its own, so a run must not go on without it."""
    try:
        if draft.model.family is not None:
            family_named(draft.model.family)
    except UserError as error:
        draft.problems.append(str(error))


def check_blocks(draft: Draft) -> None:
    """Whether the family can export the model, and the run can serve the family's blocks."""
    model = draft.model
    if model.family not in FAMILIES:
        return
    if key := next(unfilled_keys(model, "model."), None):
        raise UndecidedError(key)
    if model.spec is None and (reasons := misfits(model, FAMILIES[model.family])):
        draft.warnings.append(
            f"model.family: {model.family} cannot represent {', '.join(reasons)}, so export will "
            "refuse this run."
        )
    for block in described_blocks(draft):
        if key := _key_that_the_run_needs(block, model):
            draft.refuse("model.family", f"a layer of {model.family} needs {key}")


def _key_that_the_run_needs(block: Block, model: ModelOptions) -> str | None:
    """The run shares out and balances experts, and measures samples, once for all layers."""
    if isinstance(block, ExpertsBlock):
        is_served = model.moe is not None and model.moe.num_experts == block.num_experts
        return None if is_served else f"model.moe.num_experts={block.num_experts}"
    if isinstance(block, AttentionBlock | LatentAttentionBlock) and block.rope is not None:
        own, of_run = (each and each.type for each in (block.rope.scaling, model.rope_scaling))
        if own == "longrope" and of_run != "longrope":
            return "model.rope_scaling.type=longrope"
    return None
