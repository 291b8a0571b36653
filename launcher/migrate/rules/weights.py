"""Rules for the weights that a run starts from, and for DPO's reference."""

import posixpath
from typing import Any

from launcher.files.megatron_folder import import_command, imported_folder
from launcher.migrate.draft import Migration, Missing, computed

_REFERENCE_FLAGS = ("ref-model", "refer-model-iter")


def _same_folder(first: object, second: object) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return posixpath.normpath(first) == posixpath.normpath(second)
    return first == second


def _command(folder: Any) -> str:
    return import_command("MEGATRON_DIR" if isinstance(folder, Missing) else folder)


def fill_weights(draft: Migration) -> None:
    load, is_huggingface = draft.flag("load"), draft.flag("enable-hf2mg-convert")
    reason = "new weights come with a new optimizer, from step 0"
    draft.account("unneeded", reason, "finetune", "no-load-optim")
    draft.account("unneeded", "there is no --load", "enable-hf2mg-convert")
    if load == "None":
        draft.account("unneeded", "it named no folder, so the weights were new", "load")
        load = None
    resumes = load is not None and _same_folder(load, draft.flag("save"))
    if resumes and not is_huggingface and not draft.flag("finetune"):
        draft.account("unneeded", "the same run_dir resumes by itself", "load")
        draft.notes.append(
            "run_dir resumes from the launcher's own checkpoints only. To start from a Megatron "
            f"checkpoint in it, run `{_command(load)}`, give the result as checkpoint.init_from, "
            "and pick another run_dir"
        )
        if draft.flag("no-load-optim"):
            draft.set("checkpoint.load_optimizer", False, "no-load-optim")
        load = None
    source = "load" if load is not None else "pretrained-checkpoint"
    if (load := draft.flag(source)) is None:
        return
    if is_huggingface:
        draft.pick("model", "hf")
        draft.set("model.path", load, source, "enable-hf2mg-convert")
        return
    # A folder that isn't there yet keeps training from starting at random.
    draft.set("checkpoint.init_from", computed(imported_folder, load), source)
    draft.comments["checkpoint.init_from"] = "the checkpoint, once it is imported"
    draft.notes.append(f"First run `{_command(load)}`")
    if source == "load" and not draft.flag("finetune"):
        draft.account(
            "assumed" if draft.flag("no-load-optim") else "unsupported",
            "only the weights are imported, so the run starts at step 0 with a new optimizer, as "
            "under --finetune. For new weights, take the flag out and migrate again",
            source,
        )


def fill_reference(draft: Migration) -> None:
    load = draft.flag("load")
    if draft.flag("stage") != "dpo":
        draft.account("unneeded", "it applies to --stage dpo only", *_REFERENCE_FLAGS)
    elif _same_folder(reference := draft.flag("ref-model", default=load), load):
        draft.account("unneeded", "the reference is the run's first weights", *_REFERENCE_FLAGS)
    else:
        key = "finetune.preference.reference"
        draft.set(key, computed(imported_folder, reference), *_REFERENCE_FLAGS)
        draft.notes.append(f"First run `{_command(reference)}`")
