"""The config.json and generation_config.json of an export."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.migration import with_layer_types_of
from launcher.data.chat.stops import Stops
from launcher.data.chat.template import ChatTemplate
from launcher.errors import UserError
from launcher.families.config_json import config_from_shape, read_config, shape_from_config
from launcher.families.family import Json
from launcher.families.registry import choose_family
from launcher.families.wrapper import TIED
from launcher.options.first_weights import WeightsSource
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.base import Base, settings_at
from launcher.weights.huggingface.tokenizer_files import restore_originals
from launcher.weights.huggingface.writing import write_json
from launcher.weights.origin import Origin, earlier_manifest

TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Keys of the base model that describe its files or code, or that we write in another form.
STALE_KEYS = (
    *("_name_or_path", "_from_model_config", "auto_map", "transformers_version"),
    *("transformers.js_config", "transformers_weights", "rope_parameters", "num_local_experts"),
    *("original_max_position_embeddings", "layer_types", "quantization_config"),
)
SAMPLE_TEXT = "It's 12345.6,  or\tso.\n\n  Cafe\u0301 中文 🙂"

log = logging.getLogger(__name__)


def warn_of_stops_beyond_base(folder: Path, base_path: str) -> None:
    """For the adapter of a chat run in `folder`. PEFT generates with the settings of the base."""
    from transformers import AutoTokenizer

    known = []
    # An adapter is exported without its base too.
    with suppress(UserError):
        config, generation = settings_at(base_path)
        listed = _as_list((generation or config).get("eos_token_id"))
        known = [token for token in listed if token is not None]
    stops = _end_of_turn(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    if not set(stops) <= set(known):
        log.warning(
            "An adapter holds no generation settings, and its base may not stop where the answers "
            "end. Pass eos_token_id=%s to generate().",
            list(dict.fromkeys([*known, *stops])),
        )


def changes_from_base(source: WeightsSource, model: ModelOptions) -> list[str]:
    """The keys in which a run differs from the config.json of its first weights."""
    try:
        if source.kind == "run":
            manifest = earlier_manifest(Path(source.path))
            base = Origin.of_checkpoint(manifest).model
            longest = base.max_positions or model.max_positions
            config = config_from_shape(base.model_copy(update={"max_positions": longest}))
        else:
            config = read_config(source.path)
        theirs = _forward_settings(config)
        ours = _forward_settings(config_from_shape(with_layer_types_of(config, model)))
    except UserError:  # an adapter is exported without its base too
        return []
    return [f"model.{key}" for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _forward_settings(config: Json) -> Json:
    """What a config.json says, by our keys and without the weights of the balancing losses."""
    shape = shape_from_config(config)
    experts = shape.pop("moe", None) or {}
    return shape | {f"moe.{key}": each for key, each in experts.items() if "aux_loss" not in key}


def write_settings(
    folder: Path,
    settings_for: Callable[[Any], tuple[Json, Json]],
    base: Base,
    original_tokenizer: str | None,
) -> None:
    """Write what `settings_for` gives for the tokenizer that is already in `folder`.

    `original_tokenizer` is the folder or hub id that the run's tokenizer was made from.
    """
    from transformers import AutoTokenizer

    if base.config.get("quantization_config"):
        log.info("The base model is quantised. The export is not.")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    config, generation = settings_for(tokenizer)
    for file in base.processor_files:
        shutil.copyfile(file, folder / file.name)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation)

    restore_originals(folder, original_tokenizer, config["model_type"])
    # Now that config.json is there, transformers may impose the family's own tokenizer class.
    reloaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if reloaded.encode(SAMPLE_TEXT) != tokenizer.encode(SAMPLE_TEXT):
        log.warning(
            "For a %s model AutoTokenizer picks %s, which splits some text unlike this run's "
            "tokenizer. Load it with PreTrainedTokenizerFast.from_pretrained instead.",
            config["model_type"],
            type(reloaded).__name__,
        )


def settings_of(
    model: ModelOptions,
    dtype: torch.dtype,
    base: Base,
    tokenizer: Any,
    *,
    mtp_layers: int,
    has_base_tokenizer: bool,
    is_chat: bool,
) -> tuple[Json, Json]:
    """What config.json and generation_config.json hold."""
    config, generation = _without_stale_keys(base.config), _without_stale_keys(base.generation)
    shape = config_from_shape(with_layer_types_of(base.config, model))
    if config.get("model_type") != shape["model_type"]:
        config = {}
    if names := choose_family(model).mtp:
        # transformers takes one layer for granted, and also saves the count under its own name.
        shape |= dict.fromkeys({names.count_key, *config.keys() & {"num_mtp_layers"}}, mtp_layers)
    # transformers 4 reads the second name.
    shape |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    config |= shape
    config = _with_multimodal_rope(config, base.config)

    ids = {key: getattr(tokenizer, key) for key in TOKEN_KEYS}
    if has_base_tokenizer:
        config, generation = ids | config, ids | generation
    else:
        config, generation = config | ids, generation | ids

    def is_in_vocabulary(token: int | None) -> bool:
        return token is not None and token < (model.vocab_size or 0)

    # torch refuses an embedding whose padding row lies beyond it.
    for settings, key in product((config, generation), TOKEN_KEYS):
        if not all(map(is_in_vocabulary, _as_list(settings[key]))):
            settings[key] = list(filter(is_in_vocabulary, _as_list(settings[key]))) or None
    stops = [*_as_list(generation["eos_token_id"]), tokenizer.eos_token_id]
    if is_chat:
        stops += _end_of_turn(tokenizer)
    stops = [token for token in dict.fromkeys(stops) if is_in_vocabulary(token)]
    generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    if base.wrapper_config is not None:
        config = _wrapped(config, base.wrapper_config, has_base_tokenizer)
    elif type_alone := choose_family(model).type_alone:
        config["model_type"] = type_alone
    # On transformers' layers any key may bear on what the model computes, even a token's id.
    return shape if model.is_on_transformers else config, generation


def _without_stale_keys(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if key not in STALE_KEYS}


def _with_multimodal_rope(config: Json, base_config: Json) -> Json:
    """Text does not depend on how rope is shared out among an image's axes, but images do."""
    rope = base_config.get("rope_scaling") or base_config.get("rope_parameters")
    settings = rope.items() if isinstance(rope, dict) else ()
    if not (axes := {key: value for key, value in settings if key.startswith("mrope_")}):
        return config
    plain = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    rope = {"rope_type": "default"} | plain | (config.get("rope_scaling") or {}) | axes
    others = {key: config[key] for key in config.keys() - {"rope_theta", "rope_scaling"}}
    return others | {"rope_parameters": rope}


def _wrapped(config: Json, wrapper_config: Json, has_base_tokenizer: bool) -> Json:
    """Loaders differ in the level at which they look for tying and for the type."""
    shared = [TIED, "dtype", "torch_dtype"]
    if not has_base_tokenizer:
        shared += [key for key in TOKEN_KEYS if key in wrapper_config]
    # The publisher's own code may name the language model otherwise than its family does.
    names, theirs = ("architectures", "model_type"), wrapper_config["text_config"]
    text = {key: value for key, value in config.items() if key not in names}
    text |= {key: theirs[key] for key in names if key in theirs}
    outer = _without_stale_keys(wrapper_config) | {key: config[key] for key in shared}
    return outer | {"text_config": text}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _end_of_turn(tokenizer: Any) -> list[int]:
    """The tokens with which training ends an answer or a call. Often they are not the end token."""
    try:
        return Stops(chat_template_of(tokenizer)).ids()
    except UserError:  # indexed conversations need no template
        return []


def chat_template_of(tokenizer: Any) -> ChatTemplate:
    """That of a tokenizer of transformers."""
    templates = tokenizer.chat_template or {}
    sources = {"default": templates} if isinstance(templates, str) else templates
    special = {key: text for key, text in tokenizer.special_tokens_map.items() if type(text) is str}
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    return ChatTemplate(sources, special, added)
