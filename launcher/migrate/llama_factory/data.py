"""The data sets, and how their rows become batches."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.errors import UserError, did_you_mean
from launcher.files.hub import read_json
from launcher.migrate.draft import Migration, Missing
from launcher.migrate.llama_factory.arguments import Arguments
from launcher.migrate.llama_factory.dataset_info import DatasetEntry, filled_columns

INFO_FILE = "dataset_info.json"
# Its templates that no model comes with.
OWN_TEMPLATES = ("default", "alpaca", "empty", "fewshot", "vicuna")
# Those under which `enable_thinking` acts on a <think> block.
THINKING_TEMPLATES = (
    *("qwen3", "qwen3_vl", "qwen3_5", "qwen3_6", "deepseekr1"),
    *("glm4_moe", "glm4_7", "glmz1", "mimo"),
)


def carry_sources(draft: Migration, given: Arguments, roots: Sequence[Path]) -> None:
    """`roots` are the folders that a relative path may start from."""
    draft.pick("dataset", "files")
    names = [*given.dataset, *given.eval_dataset]
    found = _find_entries(draft, given, roots) if given.dataset else None
    if found is None:
        why = f"the files of {', '.join(names) or 'the data'}. Or give migrate dataset_dir=FOLDER"
        return draft.set("dataset.path", Missing(why), "dataset", "eval_dataset", "dataset_dir")
    folder, entries = found
    paths, keys = dict[str, Any](), dict[str, Any]()
    for name, entry in entries.items():
        path = entry.path(folder)
        paths[name] = path or Missing(f"the files of {name}, which is not on Hugging Face's hub")
        filled = filled_columns(path or "")
        problem = entry.problem(given.stage, filled)
        for key, value in _keys_of(entry, given, path or "", filled, name in given.dataset).items():
            if keys.setdefault(key, value) != value:
                problem = f"it needs another {key} than the others, and a run has one for all"
        if problem:
            draft.report("unsupported", f"dataset {name}", problem)
        elif entry.hf_hub_url and name in given.eval_dataset:
            reason = (
                f"its {entry.split} split is the one that dataset.val_path takes. See `preview`"
            )
            draft.report("assumed", f"dataset {name}", reason)
    for key, name in ("dataset.path", "dataset"), ("dataset.val_path", "eval_dataset"):
        if listed := [paths[each] for each in getattr(given, name)]:
            missing = next((each for each in listed if isinstance(each, Missing)), None)
            draft.set(key, missing or listed, name, "dataset_dir")
    forms = {entry.form(given.stage) for entry in entries.values()}
    if len(forms) == 1 and given.stage != "dpo":
        draft.set("dataset.format", forms.pop())
    for key, value in keys.items():
        if value is not None and key != f"dataset.columns.{value}":
            draft.set(key, value)


def _keys_of(
    entry: DatasetEntry, given: Arguments, path: str, filled: set[str], is_trained: bool
) -> dict[str, Any]:
    """The keys that one data set needs."""
    columns = entry.our_columns(given.stage, filled)
    keys: dict[str, Any] = {f"dataset.columns.{ours}": name for ours, name in columns.items()}
    if entry.hf_hub_url:
        keys["dataset.subset"] = entry.subset
    if is_trained and (entry.hf_hub_url or os.path.isdir(path)):
        keys["dataset.parts.train"] = entry.split if entry.hf_hub_url else "all"
    return keys


def _find_entries(
    draft: Migration, given: Arguments, roots: Sequence[Path]
) -> tuple[Path, dict[str, DatasetEntry]] | None:
    names, place = [*given.dataset, *given.eval_dataset], given.dataset_dir
    if place == "ONLINE":
        return Path(), {name: DatasetEntry(hf_hub_url=name) for name in names}
    is_remote = place.startswith("REMOTE:")
    files = (root / ("data" if is_remote else place) / INFO_FILE for root in roots)
    if (file := next(filter(os.path.isfile, files), None)) is None:
        return None
    info = read_json(file, "dataset_dir")
    if is_remote:
        if not info.keys() >= {*names}:
            return None
        draft.report("assumed", place, f"the hub is not asked, and {file} stands in for it")
    entries = {}
    for name in names:
        if name not in info:
            raise UserError(f"dataset: {file} has no {name!r}.{did_you_mean(name, list(info))}")
        try:
            entries[name] = DatasetEntry.model_validate(info[name])
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, (name, *first["loc"])))
            raise UserError(f"{file}: {where}: {first['msg']}") from None
    return file.parent, entries


def carry_rows(draft: Migration, given: Arguments) -> None:
    draft.set("dataset.seq_length", given.cutoff_len, "cutoff_len")
    if given.max_samples:
        draft.set("dataset.max_rows", given.max_samples, "max_samples")
    if not given.eval_dataset:
        share = given.val_size if given.val_size < 1 else 0
        held_out = round(100 * share, 9)
        draft.set("dataset.split", [100 - held_out, held_out, 0], "val_size")
    if given.val_size >= 1:
        draft.account(
            "unsupported",
            "dataset.split takes a fraction of the rows, not a number of rows",
            "val_size",
        )
    if given.disable_shuffling:
        draft.set("dataset.no_shuffle", True, "disable_shuffling")
    if given.dataloader_num_workers:
        draft.set("dataset.workers", given.dataloader_num_workers, "dataloader_num_workers")
    if given.mix_strategy != "concat" and len(given.dataset) > 1:
        weights = given.interleave_probs or [1] * len(given.dataset)
        draft.set("dataset.weights", weights, "interleave_probs")
        reason = "an epoch has as many rows as all data sets together"
        draft.account("assumed" if given.max_steps > 0 else "unsupported", reason, "mix_strategy")
    if given.stage == "pt" and given.packing is False:
        draft.account("unsupported", "documents are always joined into full rows", "packing")
    elif given.stage == "sft" and (given.packing or given.neat_packing):
        key = "dataset.neat_pack" if given.neat_packing else "dataset.pack"
        draft.set(key, True, "packing", "neat_packing")
    if given.stage != "pt":
        _carry_template(draft, given)
    if draft.flag("tokenized_path") and given.dataset:
        reason = "its tokens are not read: the data sets are tokenised again"
        draft.account("assumed", reason, "tokenized_path")


def _carry_template(draft: Migration, given: Arguments) -> None:
    if given.template in OWN_TEMPLATES:
        reason = "the model's chat template is used. Give this one as tokenizer.chat_template"
        draft.account("unsupported", reason, "template")
    elif given.template:
        reason = "the model's own chat template renders the same text. `preview` shows it"
        draft.account("assumed", reason, "template")
    if given.template in THINKING_TEMPLATES:
        draft.set("dataset.enable_thinking", given.enable_thinking, "enable_thinking")
    else:
        draft.account("assumed", "thoughts are trained as the rows have them", "enable_thinking")
