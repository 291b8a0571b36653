"""Rules for the data, the tokenizer and fine-tuning."""

import json
import posixpath
import re
from typing import Any

from launcher.migrate.draft import Migration, Missing
from launcher.options.traits import CONVERSATIONS_ONLY
from launcher.schema import keys_with

_RAW_FILE = re.compile(r".*(\.(jsonl?|csv|tsv|parquet|txt)(\.gz)?|/)", re.IGNORECASE)
_NUMBER = r"[0-9]{0,18}\.?[0-9]{1,18}(?:[eE]-?[0-9]{1,2})?"
_FORMATS = {
    "GeneralPretrainHandler": "text",
    "AlpacaStyleInstructionHandler": "alpaca",
    "SharegptStyleInstructionHandler": "sharegpt",
    "AlpacaStylePairwiseHandler": "alpaca",
    "SharegptStylePairwiseHandler": "sharegpt",
}
_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
    "system": "system",
    "history": "history",
    "tools": "tools",
    "chosen": "chosen",
    "rejected": "rejected",
}
_FAMILY_TEMPLATES = re.compile(
    r"qwen3?|llama[23]|mi[sx]tral|magistral|gemma|chatml|glm4(_moe)?|chatglm3|deepseek.*|intern2"
    r"|hunyuan|bailing_mini"
)
# Tokenizers that Megatron reads from loose files, and the size of their usual vocabulary.
_USUAL_SIZES = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}
_TOKENIZER_FILES = ("tokenizer-name-or-path", "tokenizer-model", "vocab-file", "merge-file")
# These date a script: MindSpeed-LLM renamed the first in 2.2, and added the others in 2.3.
_UNTIL_2_1 = ("multi-head-latent-attention", "qk-nope-head-dim", "qk-rope-head-dim")
_FROM_2_3 = ("enable-hf2mg-convert", "handler-name", "no-pad-to-seq-lengths")


def fill_finetune(draft: Migration) -> None:
    stage, values = draft.flag("stage"), draft.values
    switches = ("stage", "is-instruction-dataset", "sft")
    is_sft = stage in ("sft", "dpo") or bool(draft.flag(*switches[1:]))
    is_lora = "finetune.lora.targets" in values
    draft.pick("finetune", "lora" if is_lora else "sft" if is_sft else "none", *switches)
    if stage == "dpo":
        draft.pick("finetune", "dpo_lora" if is_lora else "dpo", *switches, "is-pairwise-dataset")
    elif stage not in (None, "sft", "pretrain", "pt"):
        draft.account("unsupported", "only pretraining, SFT and DPO are supported", "stage")
    if not is_lora:
        draft.drop("LoRA was off without --lora-target-modules", "finetune.lora.")
    elif not is_sft:
        values["finetune.is_instruction_dataset"] = False
    if not is_sft:
        keys = keys_with(CONVERSATIONS_ONLY)
        draft.drop("it applies to --is-instruction-dataset only", *(f"{key}." for key in keys))
    if not draft.flag("no-pad-to-seq-lengths", "no-cut-token") or not is_sft:
        draft.drop("it applies to --no-pad-to-seq-lengths only", "dataset.pad_to_multiple_of.")
    if is_sft and draft.flag("tokenizer-padding-side", default="right") != "right":
        draft.account("unsupported", "padding is on the right", "tokenizer-padding-side")
    else:
        draft.account("unneeded", "no row is padded on the left", "tokenizer-padding-side")
    if draft.flag("sft"):
        draft.notes.append("--sft: the tokenizer's chat template takes the place of Megatron's")


def fill_preference(draft: Migration) -> None:
    if draft.flag("stage") != "dpo":
        draft.drop("it applies to --stage dpo only", "finetune.preference.")
    elif draft.values.get("finetune.preference.loss", "sigmoid") != "sigmoid":
        draft.drop("only the sigmoid loss is smoothed", "finetune.preference.label_smoothing.")


def _blend(words: list[str] | Missing) -> tuple[Any, list[float] | None]:
    """`path`, `path path` or `weight path weight path`; MindSpeed-LLM also takes commas."""
    if isinstance(words, Missing):
        return words, None
    if len(words) == 1 and re.match(rf"{_NUMBER}\s", words[0]):
        words = words[0].split()
    words = [part.strip() for word in words for part in word.split(",") if part.strip()]
    weighted = len(words) % 2 == 0 and all(re.fullmatch(_NUMBER, word) for word in words[::2])
    paths = [re.sub(r"\.(bin|idx)$", "", path) for path in (words[1::2] if weighted else words)]
    if len(paths) == 1:
        return paths[0], None
    return paths, [_plain_number(word) for word in words[::2]] if weighted else None


def _plain_number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def fill_sources(draft: Migration) -> None:
    given = "data-path" if "data-path" in draft.flags else "train-data-path"
    words = draft.flag(given)
    if words is None or draft.flag("mock-data"):
        draft.pick("dataset", "demo", "mock-data")
        draft.account("unneeded", "the data is made up", given, "valid-data-path")
        draft.notes.append("The script names no data, so the built-in demo data is used")
    else:
        paths, weights = _blend(words)
        shown = paths if isinstance(paths, list) else [getattr(paths, "why", paths)]
        is_raw = any(_RAW_FILE.fullmatch(path) for path in shown) or (
            draft.flag("handler-name") and not any(path.endswith("_document") for path in shown)
        )
        draft.pick("dataset", "files" if is_raw else "indexed")
        draft.set("dataset.path", paths, given)
        if weights:
            draft.values["dataset.weights"] = weights
        if (validation := draft.flag("valid-data-path")) is not None:
            paths, weights = _blend(validation)
            draft.set("dataset.val_path", paths, "valid-data-path")
            if weights:
                draft.notes.append("Validation sources are not weighted: each gets its own loss")
    default = "969,30,1" if "data-path" in draft.flags else "100,0,0" if words else None
    split = draft.flag("split", default=default)
    if "dataset.val_path" in draft.values:
        draft.account("unneeded", "--valid-data-path is the validation data", "split")
    elif isinstance(split, str):
        shares = [_plain_number(share) for share in re.findall(_NUMBER, split)]
        draft.set("dataset.split", shares + [0] * (3 - len(shares)), "split")
    elif split is not None:
        draft.set("dataset.split", split, "split")


def fill_columns(draft: Migration) -> None:
    handler, keys, mapping = (
        draft.flag(name) for name in ("handler-name", "json-keys", "map-keys")
    )
    if draft.groups["dataset"] == "indexed":
        reason = "the data is already tokenised, with its thoughts and labels"
        draft.drop(reason, "dataset.enable_thinking.")
    if draft.groups["dataset"] != "files":
        draft.account(
            "unneeded", "the data is already tokenised", "handler-name", "json-keys", "map-keys"
        )
        return
    if handler in _FORMATS or isinstance(handler, Missing):
        draft.set("dataset.format", _FORMATS.get(handler, handler), "handler-name")
    else:
        draft.account("unsupported", f"the handlers are {', '.join(_FORMATS)}", "handler-name")
    if isinstance(keys, list) and len(keys) == 1:
        draft.set("dataset.columns.text", keys[0], "json-keys")
    else:
        draft.account("unsupported", "name one column in dataset.columns.text", "json-keys")
    try:
        names = {theirs: name for theirs, name in json.loads(mapping).items() if name}
        columns = {_COLUMNS[theirs]: name + "" for theirs, name in names.items()}
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError):
        draft.account("unsupported", "rename the columns in dataset.columns", "map-keys")
        return
    draft.account("carried", "dataset.columns", "map-keys")
    draft.values |= {
        f"dataset.columns.{ours}": name for ours, name in columns.items() if ours != name
    }


def fill_document_ends(draft: Migration) -> None:
    """What --reset-position-ids does alone depends on the program, and on its release."""
    key, values = "dataset.reset_attention_mask", draft.values
    if not draft.flag("reset-position-ids") or key in values or values.get("dataset.neat_pack"):
        return
    if not draft.is_mindspeed:
        if values.get("model.position_embedding") == "rope":
            draft.drop("Megatron's rope does not read positions", "dataset.reset_position_ids.")
    elif draft.flag("stage") == "dpo" or any(name in draft.outcomes for name in _FROM_2_3):
        return
    elif any(name in draft.outcomes for name in _UNTIL_2_1):
        draft.set(key, True)
        draft.comments[key] = "--reset-position-ids did this too, in the release of this script"
    else:
        draft.values[key] = Missing(
            "true for MindSpeed-LLM up to 2.2, whose --reset-position-ids also keeps documents "
            "apart; false from 2.3"
        )
        draft.stand_ins[key] = True


def fill_end_mask(draft: Migration) -> None:
    if not draft.flag("eod-mask-loss"):
        return
    is_tuned = draft.groups["finetune"] != "none"
    if not draft.values.get("finetune.is_instruction_dataset", is_tuned):
        draft.set("dataset.eod_mask_loss", True, "eod-mask-loss")
    else:
        draft.account("unneeded", "a conversation's labels say what is trained", "eod-mask-loss")


def fill_tokenizer(draft: Migration) -> None:
    kind = draft.flag(
        "tokenizer-type", default="GPT2BPETokenizer" if draft.flag("vocab-file") else None
    )
    size_flag = "padded-vocab-size" if "padded-vocab-size" in draft.flags else "vocab-size"
    draft.account("unneeded", "--padded-vocab-size wins", "vocab-size")
    draft.carry("model.vocab_size", size_flag)
    if kind == "NullTokenizer" and size_flag == "vocab-size":
        _add_end_token(draft)
    draft.account("unneeded", "another flag names the tokenizer", *_TOKENIZER_FILES)
    order: tuple[str, ...] = _TOKENIZER_FILES
    if kind != "PretrainedFromHF":
        order = ("vocab-file" if kind == "GPT2BPETokenizer" else "tokenizer-model", *order)
    source = next((name for name in order if name in draft.flags), None)
    if source is None or kind == "NullTokenizer":
        draft.account("unneeded", "no tokenizer file is given", "tokenizer-type")
        has_weights = "model.path" in draft.values or "checkpoint.init_from" in draft.values
        if not has_weights and draft.groups["dataset"] != "demo":
            draft.notes.append("The script names no tokenizer files, so the byte tokenizer is used")
        return
    path = draft.flag(source)
    is_file = source != "tokenizer-name-or-path" and kind not in (
        "HuggingFaceTokenizer",
        "SFTTokenizer",
        None,
    )
    if is_file and isinstance(path, str):
        is_gpt2 = source == "vocab-file" and "gpt2" in path.lower()
        draft.notes.append(f"tokenizer.path must be the Hugging Face form of {path}")
        path = "openai-community/gpt2" if is_gpt2 else posixpath.dirname(path) or "."
    pair = ("merge-file",) if source == "vocab-file" else ()
    draft.set("tokenizer.path", path, source, "tokenizer-type", *pair)
    if kind in _USUAL_SIZES and "model.vocab_size" not in draft.values:
        draft.values["model.vocab_size"] = _USUAL_SIZES[kind]
        draft.comments["model.vocab_size"] = f"usual for a {kind}; null reads it from the tokenizer"


def _add_end_token(draft: Migration) -> None:
    """A script doesn't name its release, and the larger size fits the data of both."""
    if isinstance(size := draft.flag("vocab-size"), int):
        draft.values["model.vocab_size"] = size + 1
    draft.notes.append(
        "model.vocab_size is --vocab-size plus 1, for the end token that Megatron 0.16's "
        "NullTokenizer adds. That of 0.21 adds none"
    )


def check_prompt_type(draft: Migration) -> None:
    name = draft.flag("prompt-type")
    renders = draft.groups["finetune"] != "none" and draft.groups["dataset"] == "files"
    if not renders or draft.values.get("finetune.is_instruction_dataset") is False:
        draft.account("unneeded", "no conversation is rendered in this run", "prompt-type")
    elif isinstance(name, str) and _FAMILY_TEMPLATES.fullmatch(name):
        reason = "the tokenizer's own chat template is used. `preview` shows the result"
        draft.account("unneeded", reason, "prompt-type")
    else:
        reason = "write this template in Jinja, and give it as tokenizer.chat_template"
        draft.account("unsupported", reason, "prompt-type")
