"""Rules for training on preference pairs."""

from launcher.options.dataset import PAIR_COLUMNS
from launcher.options.finetune import PreferenceOptions
from launcher.rules.draft import Draft

# The keys that only some of the losses read.
LOSSES_OF_KEY = {
    "label_smoothing": ("sigmoid",),
    "gamma": ("simpo",),
    "reference": ("sigmoid", "hinge", "ipo"),
}
NO_PACKING = "pairs are laid end to end without padding already"
NO_DROPOUT = "the model is compared with its reference without dropout"
UNUSED_KEYS = {
    "dataset.neat_pack": NO_PACKING,
    "dataset.pack": NO_PACKING,
    "dataset.reset_attention_mask": NO_PACKING,
    "dataset.reset_position_ids": NO_PACKING,
    "model.dropout": NO_DROPOUT,
    "model.attention_dropout": NO_DROPOUT,
    "train.loss": "finetune.preference.loss is the objective",
    "finetune.dataset_additional_keys": "there is no train.loss to read them",
}


def check_preference(draft: Draft) -> None:
    finetune = draft.finetune
    if not finetune.trains_on_pairs:
        if finetune.preference is not None:
            draft.refuse("finetune.preference", "it needs finetune=dpo or finetune=dpo_lora")
        for name in sorted(draft.dataset.columns.keys() & PAIR_COLUMNS):
            draft.refuse("dataset.columns", f"{name} needs finetune=dpo or finetune=dpo_lora")
        return
    draft.fill("finetune.preference", PreferenceOptions())
    options = draft.known("finetune.preference")
    for name, losses in LOSSES_OF_KEY.items():
        is_given = getattr(options, name) != PreferenceOptions.model_fields[name].default
        if is_given and options.loss not in losses:
            draft.refuse(
                f"finetune.preference.{name}",
                f"{options.loss} has no use for it. It needs "
                f"finetune.preference.loss={' or '.join(losses)}",
            )
    _refuse_unused_keys(draft)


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
        draft.refuse("dataset.format", f"finetune={finetune.name} reads pairs, not text")
