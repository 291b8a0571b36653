"""Which weights are an objective's frozen model, and a digest that names them. No torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.checkpoint.migration import StoredConfig
from launcher.data.storage.cache import Cache, digest
from launcher.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from launcher.errors import UserError
from launcher.families.config_json import read_config
from launcher.families.nf4 import has_nf4_base
from launcher.files.peft import ADAPTER_CONFIG, adapter_file, is_peft_adapter
from launcher.files.vocabulary import tokenizer_size
from launcher.options.keys import own_keys
from launcher.options.model import ModelOptions
from launcher.options.values import differences, is_under, with_keys
from launcher.planning.teacher import teacher_config
from launcher.schema import Config
from launcher.store.manifest import Manifest, find_checkpoint, holds_run_weights
from launcher.weights.huggingface.entries import model_files
from launcher.weights.origin import Origin

FIRST_WEIGHTS_KEY = re.compile(r"^(model\.path|model\.adapter|checkpoint\.init_from): ")
# Advice that names a key of `model` would change the run's own model.
REFERENCE_ADVICE = {
    "Give it as model.path": "Correct base_model_name_or_path in its adapter_config.json",
    "Give model.path": "Set base_model_name_or_path in its adapter_config.json",
    "Give that folder": "Export the run, and give the export",
}
TEACHER_ADVICE = REFERENCE_ADVICE | {
    "model.trust_remote_code": "finetune.distill.trust_remote_code",
    "model.implementation=transformers": "finetune.distill.trust_remote_code=true",
}


def named_reference(config: Config) -> str | None:
    return None if (frozen := config.finetune.frozen) is None else frozen.path


def reference_key(config: Config) -> str:
    return "" if (frozen := config.finetune.frozen) is None else frozen.key


def reference_noun(config: Config) -> str:
    return "reference" if config.finetune.teacher is None else "teacher"


def recorded_reference(config: Config, start: Manifest | None) -> dict[str, Any] | None:
    """What a checkpoint says of its reference, unless the config now asks for another."""
    if start is None or (record := start.progress.get("reference")) is None:
        return None
    saved, now = StoredConfig.of(start.config).values, config.model_dump(mode="json")
    changed = differences(saved, now, ignored=["model.path"])
    deciding = [reference_key(config), "model", "megatron", "finetune.lora.base_precision"]
    if config.finetune.teacher is not None:
        deciding = [reference_key(config)]  # It owes nothing to the student's model.
    return None if any(is_under(key, deciding) for key in changed) else record


def reference_config(config: Config, start: Manifest | None = None) -> Config:
    """A run like `config`, whose first weights are the reference. `start` is where it resumes."""
    if (path := named_reference(config)) is None:
        return config if start is None else _as_first_started(config, start)
    # The very step that was taken at first, as that run may have gone on.
    earlier = start.reference if start and recorded_reference(config, start) else None
    with_weights = _with_weights if config.finetune.teacher is None else teacher_config
    with blaming_the_key(config):
        return with_weights(config, str(earlier) if earlier and earlier.is_dir() else path)


@contextmanager
def blaming_the_key(config: Config) -> Iterator[None]:
    """A named reference is read as a model of its own, whose errors would name other keys."""
    try:
        yield
    except UserError as error:
        if named_reference(config) is None:
            raise
        problem = FIRST_WEIGHTS_KEY.sub("", str(error))
        advice = REFERENCE_ADVICE if config.finetune.teacher is None else TEACHER_ADVICE
        for of_model, instead in advice.items():
            problem = problem.replace(of_model, instead)
        raise UserError(f"{reference_key(config)}: {problem}") from None


def _as_first_started(config: Config, start: Manifest) -> Config:
    source = Origin.of(config, start).source
    changes = {
        "init_from": source.path if start.base else None,
        "init_weights": start.config["checkpoint"]["init_weights"],
    }
    return config.model_copy(update={"checkpoint": config.checkpoint.model_copy(update=changes)})


def _with_weights(config: Config, path: str) -> Config:
    is_run = holds_run_weights(Path(path))
    shared = {"spec", "spec_fields", "rounding", "apply_adapter"}
    kept = config.model.model_dump(include={*shared, "implementation", "trust_remote_code"})
    named = {} if is_run else {"adapter" if is_peft_adapter(path) else "path": path}
    # LoRA stays, so that the reference takes no more memory. New adapters add nothing.
    changes: dict[str, Any] = {
        "model": {"name": "hf", **named, **kept},
        "tokenizer": {},
        "checkpoint": {"init_from": path if is_run else None},
        "model.mtp": {"num_layers": 0},
    }
    if "adapter" in named and has_nf4_base(config.finetune.lora):
        # As in QLoRA: merged first, it would be quantised too.
        adapter = changes["model"].pop("adapter")
        changes["finetune.lora"] = {"adapter": adapter, "base_precision": "nf4"}
    elif config.finetune.lora is not None:
        changes["finetune.lora.adapter"] = None
    reference = Config(**with_keys(config.model_dump(mode="json"), changes))
    model = reference.model.model_copy(update={"mtp": config.model.mtp})
    reference = reference.model_copy(update={"model": model})
    ours, theirs = (
        {name: each.shape for name, each in run.description.base_tensors.items()}
        for run in (config, reference)
    )
    if unlike := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise UserError(f"{path} must have the shape of this run's model, but {unlike[0]} differs")
    return reference


def require_same_vocabulary(config: Config, ours: Tokenizer, reference: Config) -> None:
    """It scores the run's ids. A reference that comes without a tokenizer is taken on trust."""
    key, path = reference_key(config), named_reference(config)
    is_teacher = config.finetune.teacher is not None
    try:
        if is_teacher and reference.tokenizer.path is not None:
            tokenizer_size(reference.tokenizer.path)  # Without files, transformers makes one up.
        theirs = load_tokenizer(reference.tokenizer, config.dataset.cache_dir)
    except UserError as error:
        if not is_teacher:
            return
        problem = str(error).removeprefix("tokenizer.path: ")
        raise UserError(
            f"{key}: the teacher needs its tokenizer files, so that the vocabularies can be "
            f"compared. {problem}"
        ) from None
    if theirs.fingerprint != ours.fingerprint:
        our_tokens, their_tokens = (
            {number: token for token, number in each.backend.get_vocab().items()}
            for each in (ours, theirs)
        )
        # A reference is the model before its training, which may have added tokens.
        require_same_tokens(
            config, our_tokens, their_tokens if is_teacher else our_tokens | their_tokens
        )
    size = config.description.vocab_size
    # Indexed files can hold any id of the model's.
    used = size if config.dataset.name == "indexed" and ours.folder is None else ours.vocab_size
    if (known := reference.description.vocab_size) < min(size, used):
        raise UserError(f"{key}: {path} has only {known} tokens, and the data may hold {used}.")


def require_same_tokens(config: Config, ours: dict[int, str], theirs: dict[int, str]) -> None:
    for number, token in sorted(ours.items()):
        if theirs.get(number) != token:
            there = repr(theirs[number]) if number in theirs else "absent"
            raise UserError(
                f"{reference_key(config)}: {named_reference(config)} has another vocabulary than "
                f"this run's tokenizer. The id {number} is {token!r} here, and {there} there."
            )


def weights_digest(origin: Origin, cache: Cache) -> str:
    """Of the weights' content, wherever they lie, and of the settings that they run under."""
    source = origin.source
    content: Any = origin.seed
    if source.kind == "huggingface":
        files, adapter = model_files(origin.model)
        files += [adapter, adapter.with_name(ADAPTER_CONFIG)] if adapter else []
        content = [cache.file_digest(file) for file in files]
        # It says how quantised values are read. With a shape given, there need be none.
        with suppress(UserError):
            content.append(read_config(source.path))
    elif source.kind == "run":
        manifest = find_checkpoint(Path(source.path), verify=False)[1]
        frozen, lora = manifest.progress["frozen_digests"], manifest.config["finetune"]["lora"]
        content = [manifest.files, frozen, lora, origin.run_weights]
    if origin.continued is not None:
        file = adapter_file(str(origin.continued.adapter), "finetune.lora.adapter")
        content = [content, *map(cache.file_digest, (file, file.with_name(ADAPTER_CONFIG)))]
    if origin.base_precision is not None:
        content = [content, origin.base_precision]
    # Without the keys that are as if absent, so that a release with a new key finds the same.
    keys = own_keys(ModelOptions)
    settings = {
        name: value
        for name, value in origin.model.model_dump(mode="json", exclude={"name", "path"}).items()
        if value != keys[name].value_if_absent
    }
    return digest([content, settings, dict(origin.megatron)])
