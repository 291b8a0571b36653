"""Rules for the objectives: DPO, distillation and those of plugins."""

from launcher.options.dataset import PAIR_COLUMNS
from launcher.options.distillation import DistillOptions
from launcher.options.finetune import BATCH_KEYS
from launcher.options.preference import PreferenceOptions
from launcher.rules.draft import Draft

# The keys that only some of the losses read.
LOSSES_OF_KEY = {
    "label_smoothing": ("sigmoid",),
    "gamma": ("simpo",),
    "reference": ("sigmoid", "hinge", "ipo"),
}
NO_PACKING = "each row is scored by itself, and batches have no padding even without packing"
NO_DROPOUT = "the model is compared with its reference without dropout"
UNUSED_KEYS = {
    "dataset.neat_pack": NO_PACKING,
    "dataset.pack": NO_PACKING,
    "dataset.reset_attention_mask": NO_PACKING,
    "dataset.reset_position_ids": NO_PACKING,
    "model.dropout": NO_DROPOUT,
    "model.attention_dropout": NO_DROPOUT,
}


def check_preference(draft: Draft) -> None:
    finetune = draft.finetune
    if finetune.name not in ("dpo", "dpo_lora"):
        if finetune.preference is not None:
            draft.refuse("finetune.preference", "it needs finetune=dpo or finetune=dpo_lora")
        return
    draft.fill("finetune.preference", PreferenceOptions())
    options = draft.known("finetune.preference")
    for name, losses in LOSSES_OF_KEY.items():
        if draft.is_changed(f"finetune.preference.{name}") and options.loss not in losses:
            draft.refuse(
                f"finetune.preference.{name}",
                f"{options.loss} has no use for it. It needs "
                f"finetune.preference.loss={' or '.join(losses)}",
            )


def check_distillation(draft: Draft) -> None:
    finetune, key = draft.finetune, "finetune.distill"
    if finetune.name not in ("distill", "distill_lora"):
        if finetune.distill is not None:
            draft.refuse(key, "it needs finetune=distill or finetune=distill_lora")
        return
    draft.fill(key, DistillOptions())
    if not draft.known(key).teacher:
        draft.refuse(f"{key}.teacher", "give a hub id, a Hugging Face folder or a run")


def check_objective(draft: Draft) -> None:
    finetune = draft.finetune
    if finetune.row_kind != "pairs":
        for name in sorted(draft.dataset.columns.keys() & PAIR_COLUMNS):
            draft.refuse("dataset.columns", f"{name} needs finetune=dpo or finetune=dpo_lora")
    if (objective := finetune.objective) and draft.get("train.loss"):
        reason = "the objective has a loss of its own"
        draft.refuse("train.loss", f"under finetune={finetune.name}, {reason}. Leave it out")
    if objective:
        _fill_columns(draft, tuple(objective.columns))
    if finetune.scores_rows:
        _refuse_unused_keys(draft)


def _fill_columns(draft: Draft, columns: tuple[str, ...]) -> None:
    """An objective's columns are read, cached and batched as those of `train.loss` are."""
    for name in sorted(set(columns) & set(BATCH_KEYS)):
        draft.refuse(
            "finetune.name",
            f"its objective reads a column {name}, but that name is reserved. Rename the column",
        )
    types = dict.fromkeys(columns, "number")
    for name, value in (("dataset_additional_keys", columns), ("additional_key_types", types)):
        if draft.get(key := f"finetune.{name}") and draft.get(key) != value:
            draft.refuse(key, f"finetune={draft.finetune.name} names its own columns. Leave it out")
        draft.set(key, value)


def _refuse_unused_keys(draft: Draft) -> None:
    finetune, mtp = draft.finetune, draft.model.mtp
    said = set()
    for key, reason in UNUSED_KEYS.items():
        # A key that follows another would only repeat its reason.
        if draft.get(key) and reason not in said:
            said.add(reason)
            draft.refuse(key, f"under finetune={finetune.name}, {reason}. Leave it out")
    if finetune.lora is not None and finetune.lora.dropout:
        draft.refuse("finetune.lora.dropout", f"{NO_DROPOUT}. Leave it out")
    if mtp is not None and mtp.num_layers:
        draft.refuse(
            "model.mtp.num_layers",
            "multi-token prediction would learn the rejected answers too. Set it to 0",
        )
    if draft.dataset.format == "text":
        draft.refuse(
            "dataset.format", f"finetune={finetune.name} reads {finetune.row_kind}, not text"
        )
