"""A Hugging Face folder with only a model's first layers. It uses none of our families' code."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from launcher.data.tokenizing.tokenizer import load_tokenizer
from launcher.doctor.verify.cutting import LAYER, layers_to_keep
from launcher.schema import Config
from launcher.weights.huggingface.entries import model_files
from launcher.weights.reference import reference_config

DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
NOT_LANGUAGE = re.compile(r"vis(ion|ual)|audio|projector|^mtp\.")


def _cut_settings(settings: dict[str, Any], depth: int, layers: int) -> None:
    for key, value in settings.items():
        if key in DEPTH_KEYS:
            settings[key] = layers
        elif key == "num_nextn_predict_layers":  # they are stored after the last layer
            settings[key] = 0
        elif key == "mlp_only_layers":
            settings[key] = [number for number in value or () if number < layers]
        elif key == "per_layer_config" and isinstance(value, dict):
            settings[key] = {number: own for number, own in value.items() if int(number) < layers}
        elif isinstance(value, list) and len(value) == depth and "token" not in key:
            settings[key] = value[:layers]


def write_first_layers(config: Config, layers: int, folder: str) -> bool:
    """False if the files are of a kind that cannot be cut."""
    files, adapter = model_files(config.model)
    if adapter is not None or any(file.suffix != ".safetensors" for file in files):
        return False
    source, target = files[0].parent, Path(folder)
    target.mkdir()
    settings = json.loads((source / "config.json").read_bytes())
    _cut_settings(settings.get("text_config", settings), config.model.num_layers, layers)
    (target / "config.json").write_text(json.dumps(settings))
    for file in source.iterdir():
        if file.suffix == ".py" or file.name == "generation_config.json":
            (target / file.name).symlink_to(file.resolve())
    tensors = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118  (it is no dict)
                found = None if NOT_LANGUAGE.search(name) else LAYER.search(name)
                if found is None or int(found[1]) < layers:
                    tensors[name] = stored.get_tensor(name)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return True


def write_first_layers_of_teacher(config: Config, fewest: int, folder: str) -> int | None:
    """How many it has kept. None if it stays whole."""
    teacher = reference_config(config)
    layers = max(fewest, layers_to_keep(teacher, None))
    if layers >= teacher.model.num_layers or teacher.first_weights.kind != "huggingface":
        return None
    if not write_first_layers(teacher, layers := layers_to_keep(teacher, layers), folder):
        return None
    tokenizer = Path(folder, "tokenizer")
    load_tokenizer(teacher.tokenizer, config.dataset.cache_dir).save(tokenizer)
    for file in tokenizer.iterdir():
        if not Path(folder, file.name).exists():
            file.rename(Path(folder, file.name))
    return layers
