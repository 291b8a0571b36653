"""Rules between the dataset and finetune sections."""

from collections.abc import Iterator

from pydantic_core import to_jsonable_python

from launcher.options.finetune import LoraOptions
from launcher.options.hub_path import is_hub_path
from launcher.options.traits import CONVERSATIONS_ONLY, FILES_ONLY, Follows, Trait
from launcher.rules.draft import Draft


def _keys_in_use(draft: Draft, trait: Trait) -> Iterator[str]:
    """The keys with `trait` that ask for something. The rules themselves fill a switch as off."""
    for name, key in draft.keys().items():
        if key.has(trait) and draft.get(name.rpartition(".")[0]) is not None:
            value = to_jsonable_python(draft.get(name))
            is_off = value is False and key.is_always_filled
            if not is_off and value not in (key.default, key.value_if_absent):
                yield name


def fill_finetune(draft: Draft) -> None:
    name = draft.finetune.name
    if name == "sft" or draft.finetune.scores_rows:
        draft.imply("finetune.is_instruction_dataset", f"finetune={name}")
    # LoRA and distillation also train on plain text, so there the switch may be turned off.
    draft.fill("finetune.is_instruction_dataset", name != "none")
    if draft.finetune.trains_adapters:
        draft.fill("finetune.lora", LoraOptions())
    elif draft.finetune.lora is not None:
        draft.refuse("finetune.lora", f"it needs finetune={draft.finetune.name_with_adapters}")
    if draft.finetune.no_cut_token and draft.finetune.cut_max_seqlen:
        draft.warnings.append("finetune.no_cut_token wins over finetune.cut_max_seqlen.")
    if draft.finetune.full_shuffle_instruction_dataset and draft.dataset.no_shuffle:
        draft.refuse(
            "finetune.full_shuffle_instruction_dataset", "it conflicts with dataset.no_shuffle"
        )
    if not draft.finetune.full_shuffle_instruction_dataset and (
        "dataset.shuffle_table_rows" in _keys_in_use(draft, CONVERSATIONS_ONLY)
    ):
        draft.refuse(
            "dataset.shuffle_table_rows", "it needs finetune.full_shuffle_instruction_dataset=true"
        )
    if not draft.finetune.is_instruction_dataset:
        advice = "finetune=sft" if name == "none" else "finetune.is_instruction_dataset=true"
        for key in _keys_in_use(draft, CONVERSATIONS_ONLY):
            draft.refuse(key, f"it applies to conversations only. Add {advice}")
    elif draft.finetune.no_cut_token:
        draft.set("finetune.cut_max_seqlen", False)


def check_sources(draft: Draft) -> None:
    dataset = draft.dataset
    if dataset.name != "demo" and not dataset.paths:
        draft.refuse("dataset.path", f"dataset={dataset.name} needs a path")
    if dataset.name == "demo":
        for key in ("path", "val_path"):
            if getattr(dataset, key) is not None:
                draft.refuse(
                    f"dataset.{key}", "the default, dataset=demo, reads no files. Add dataset=files"
                )
    if dataset.name != "files":
        for key in _keys_in_use(draft, FILES_ONLY):
            draft.refuse(key, "it applies to dataset=files only")
    for key, paths in (("path", dataset.paths), ("val_path", dataset.val_paths)):
        if dataset.name == "indexed" and any(map(is_hub_path, paths)):
            draft.refuse(f"dataset.{key}", "the hub's data sets are read by dataset=files")
    is_rendered = dataset.name == "indexed" and draft.finetune.is_instruction_dataset
    if is_rendered and dataset.enable_thinking is not None:
        draft.refuse(
            "dataset.enable_thinking",
            "indexed files are tokenised already. Set this key when you run `prepare`",
        )
    if dataset.use_chat_template is False:
        for key, off in (("enable_thinking", None), ("tools_as_text", False)):
            if getattr(dataset, key) is not off:
                draft.refuse(f"dataset.{key}", "it conflicts with dataset.use_chat_template=false")
    for key in ("use_chat_template", "quoted_cells"):
        if getattr(dataset, key) is not None and not dataset.is_read_as_now:
            draft.refuse(f"dataset.{key}", "it needs dataset.reader_version=2")
    if dataset.weights is not None and len(dataset.weights) != len(dataset.paths):
        draft.refuse(
            "dataset.weights", f"{len(dataset.weights)} weights for {len(dataset.paths)} paths"
        )
    draft.fill("dataset.split", (100.0, 0.0, 0.0) if dataset.val_paths else (98.0, 2.0, 0.0))
    if dataset.val_paths and draft.known("dataset.split")[1]:
        draft.refuse("dataset.split", "dataset.val_path is given, so the second weight must be 0")


def check_weight_schedule(draft: Draft) -> None:
    dataset, key = draft.dataset, "dataset.weight_schedule"
    if dataset.weight_schedule is None:
        return
    if dataset.weights is not None:
        draft.refuse(key, "dataset.weights is given too. Set one of them to null")
    if len(dataset.paths) < 2:
        draft.refuse(key, "it needs two or more entries in dataset.path")
    for step, weights in dataset.weight_schedule:
        if len(weights) != len(dataset.paths):
            draft.refuse(
                key, f"{len(weights)} weights from step {step}, for {len(dataset.paths)} paths"
            )
    for other in ("dataset.padded_samples", "finetune.full_shuffle_instruction_dataset"):
        if draft.get(other):
            draft.refuse(
                key,
                f"it conflicts with {other}, which does not track how far each source has been "
                "read",
            )


def fill_packing(draft: Draft) -> None:
    if draft.dataset.eod_mask_loss and draft.known("finetune.is_instruction_dataset"):
        draft.refuse(
            "dataset.eod_mask_loss", "it is for plain text, not conversations. Leave it out"
        )
    for name, key in draft.keys().items():
        if (follows := key.trait(Follows)) and follows.cause == "dataset.neat_pack":
            if draft.dataset.neat_pack:
                draft.imply(name, follows.cause)
            draft.fill(name, False)


def fill_variable_lengths(draft: Draft) -> None:
    pads_to_longest = (draft.is_pretrained or draft.finetune.scores_rows) and not (
        draft.dataset.pack
        or draft.logging.log_throughput
        or draft.finetune.variable_seq_lengths is False
    )
    draft.fill(
        "finetune.no_pad_to_seq_lengths",
        draft.known("finetune.is_instruction_dataset") and pads_to_longest,
    )
    finetune = draft.finetune
    causes = {
        "finetune.no_pad_to_seq_lengths": finetune.no_pad_to_seq_lengths,
        "finetune.no_cut_token": finetune.no_cut_token,
        "parallel.context with dataset.reset_attention_mask": (
            draft.parallel.context > 1 and draft.dataset.reset_attention_mask
        ),
    }
    for cause in (cause for cause, holds in causes.items() if holds):
        draft.imply("finetune.variable_seq_lengths", cause)
    draft.fill("finetune.variable_seq_lengths", False)
    if finetune.no_pad_to_seq_lengths and draft.logging.log_throughput:
        draft.set("logging.log_throughput", False)
        draft.warnings.append(
            "logging.log_throughput is turned off: it needs rows of one length, and "
            "finetune.no_pad_to_seq_lengths is on. Tokens per second are still logged."
        )
    if draft.dataset.pad_to_multiple_of and not (
        finetune.no_pad_to_seq_lengths or finetune.no_cut_token
    ):
        advice = "Set it to null"
        if finetune.is_instruction_dataset:
            advice = "Add finetune.no_pad_to_seq_lengths=true"
        draft.refuse(
            "dataset.pad_to_multiple_of", f"rows are padded to dataset.seq_length. {advice}"
        )


def fill_seq_length(draft: Draft) -> None:
    default = 1024
    if draft.is_tiny and not draft.known("finetune.is_instruction_dataset"):
        default = 64
    elif draft.is_tiny and draft.dataset.name == "demo":
        default = 256
    model, window = draft.model, draft.model.sliding_window
    # A window over all layers bounds the default, as it did when longer rows were refused.
    limits = (default, model.max_positions, window if model.layer_types is None else None)
    draft.fill("dataset.seq_length", min(filter(None, limits)))
    length = draft.known("dataset.seq_length")
    if model.max_positions is not None and length > model.max_positions:
        message = f"{length} exceeds model.max_positions, which is {model.max_positions}"
        draft.refuse("dataset.seq_length", message)
    if window and length <= window and not draft.is_pretrained and not draft.finetune.no_cut_token:
        draft.warnings.append(
            f"model.sliding_window has no effect: dataset.seq_length is only {length}."
        )
    if draft.model.position_embedding == "learned":
        draft.fill("model.max_positions", length)
