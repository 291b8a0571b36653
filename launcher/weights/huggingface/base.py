"""What an export takes from the Hugging Face model that the run started from."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.errors import UserError
from launcher.families.config_json import config_from_shape, language_config, read_config
from launcher.families.description import Description
from launcher.families.family import Json
from launcher.families.registry import choose_family
from launcher.families.wrapper import TIED, Wrapper
from launcher.files.hub import model_folder, read_json
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.entries import KEY, has_adapter
from launcher.weights.huggingface.reading import HuggingFaceWeights
from launcher.weights.origin import Origin

GENERATION_FILE = "generation_config.json"
PROCESSOR_FILES = [
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    """Empty for a model trained from scratch, and for a base that is gone."""

    # That of the language model.
    config: Json = field(default_factory=dict)
    generation: Json = field(default_factory=dict)
    # The wrapper's, if the export is to be one too.
    wrapper_config: Json | None = None
    processor_files: tuple[Path, ...] = ()
    # Opened only if they may hold something that the run does not.
    weights: HuggingFaceWeights | None = None


def open_base(origin: Origin, description: Description, *, is_asked_for: bool) -> Base:
    """A base that can't be read is an error if --base named it.

    Otherwise it is warned of, and the export is the run's tensors alone.
    """
    family = choose_family(origin.model)
    parts = {"vision tower": family.wrapper, "layers of multi-token prediction": family.mtp}
    at_stake = " or ".join(name for name, part in parts.items() if part)
    base = Base()
    try:
        if (path := settings_path(origin)) is None:
            return base
        whole = read_config(path)
        config = language_config(whole)
        found = _fetched(path, [GENERATION_FILE])
        generation = read_json(found[0], KEY) if found else {}
        base, wrapper = Base(config, generation), wrapper_of(whole, origin.model)
        if wrapper is None and (family.mtp is None or config.get(family.mtp.count_key) == 0):
            return base
        weights = HuggingFaceWeights(origin.model.model_copy(update={"path": path}), description)
    except UserError as error:
        if is_asked_for:
            raise UserError(f"--base: {error}") from None
        lost = [] if base.config else ["its generation settings"]
        lost += [f"any {at_stake} that it had"] if at_stake else []
        log.warning(
            "%s. The export lacks %s. If the base model has moved, give --base.",
            str(error).rstrip("."),
            ", and ".join(lost),
        )
        return base
    if wrapper is None:
        return replace(base, weights=weights)
    return Base(config, base.generation, whole, _fetched(path, PROCESSOR_FILES), weights)


def settings_path(origin: Origin) -> str | None:
    """Where the base is. That of an earlier run counts only if it may hold more than this run."""
    family = choose_family(origin.model)
    return origin.first_model_path() if family.wrapper or family.mtp else origin.model.path


def _fetched(path: str, names: list[str]) -> tuple[Path, ...]:
    """Those that the model has. Training needed none of them, so the cache may lack them."""
    try:
        folder = model_folder(path, KEY, names)
    except UserError as error:
        log.warning(
            "%s. The export lacks the base model's %s.", str(error).rstrip("."), ", ".join(names)
        )
        return ()
    return tuple(folder / name for name in names if (folder / name).exists())


def settings_at(path: str) -> tuple[Json, Json]:
    """A model's config.json and generation_config.json."""
    config = read_config(path)
    file = model_folder(path, KEY, [GENERATION_FILE]) / GENERATION_FILE
    return config, read_json(file, KEY) if file.exists() else {}


def is_misread_by_peft(model: ModelOptions) -> bool:
    """Whether PEFT would put an adapter on other weights than a run reads from `model.path`."""
    if model.adapter:
        return True
    path, wrapper = str(model.path), choose_family(model).wrapper
    try:
        config = read_config(path)
        # A second adapter would take the place of the one that lies there.
        if has_adapter(path):
            return True
    except UserError:  # an adapter is exported without its base too
        return False
    if wrapper is None or not wrapper.also_loads_as_text or "text_config" not in config:
        return False
    # The text-only class looks for the tying in `text_config` alone, and draws a head without it.
    return bool(config["text_config"].get(TIED)) != model.tie_embeddings


def wrapper_of(base_config: Json, model: ModelOptions) -> Wrapper | None:
    """The base's wrapper, if it has one and that computes what the run does."""
    wrapper = choose_family(model).wrapper
    if wrapper is None or base_config.get("model_type") != wrapper.model_type:
        return None
    ours = config_from_shape(model)
    if ignored := [key for key, value in wrapper.required.items() if ours.get(key) != value]:
        log.warning(
            "%s ignores %s, so the export is for the language model alone.",
            wrapper.architecture,
            ", ".join(ignored),
        )
        return None
    return wrapper
