"""Finds a PEFT adapter's files, and reads its settings. No torch."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from launcher.errors import UserError
from launcher.files.hub import model_folder, read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
# Our export's entry in that file's metadata. PEFT would warn of one in adapter_config.json.
BASE_PRECISION = "base_precision"
# We follow these, or the tensors show what they did. Any other setting must be off.
KNOWN_SETTINGS = {
    *("peft_type", "task_type", "auto_mapping", "peft_version", "base_model_name_or_path"),
    *("revision", "inference_mode", "r", "lora_alpha", "lora_dropout", "use_rslora", "bias"),
    *("rank_pattern", "alpha_pattern", "target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "modules_to_save", "fan_in_fan_out", "eva_config"),
    *("init_lora_weights", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
}
# Under the others, such as PiSSA, PEFT also changes the base weights as it loads.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def is_peft_adapter(path_or_id: str) -> bool:
    """Whether it holds an adapter, and no model."""

    def has(name: str) -> bool:
        return (model_folder(path_or_id, "model.path", [name]) / name).exists()

    try:
        return not has("config.json") and has(ADAPTER_CONFIG)
    except UserError:  # Reading it as a model says what is wrong.
        return False


def adapter_settings(path_or_id: str, key: str) -> dict[str, Any]:
    """Those of an adapter that is plain LoRA."""
    folder = model_folder(path_or_id, key, [ADAPTER_CONFIG])
    settings = read_json(folder / ADAPTER_CONFIG, key)
    if reason := unlike_plain_lora(settings):
        raise UserError(f"{key}: in {path_or_id}, {reason}. Merge it with PEFT first")
    return settings


def adapter_file(path_or_id: str, key: str) -> Path:
    """Its tensors, fetched if need be, with its settings beside them."""
    file = model_folder(path_or_id, key, [ADAPTER_CONFIG, ADAPTER_FILE]) / ADAPTER_FILE
    if not file.exists():
        raise UserError(
            f"{key}: {path_or_id} has no {ADAPTER_FILE}. Pickled weights (.bin) are never read: "
            "if you trust them, load and save them with PEFT"
        )
    return file


def was_trained_on_nf4(file: Path, key: str) -> bool:
    """Only our own exports tell."""
    try:
        with safe_open(file, framework="numpy") as opened:
            return (opened.metadata() or {}).get(BASE_PRECISION) == "nf4"
    except (OSError, SafetensorError) as error:
        raise UserError(f"{key}: {file} is missing, cut or damaged: {error}") from error


def unlike_plain_lora(settings: dict[str, Any]) -> str | None:
    """The first setting under which PEFT computes something else than W x + scale * B A x."""
    odd = [name for name, value in settings.items() if value and name not in KNOWN_SETTINGS]
    if settings.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS:
        odd = ["init_lora_weights"]
    if settings.get("peft_type") != "LORA":
        odd = ["peft_type"]
    return f"{odd[0]}={settings.get(odd[0])!r} is not plain LoRA" if odd else None
