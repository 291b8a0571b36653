"""A multimodal model that holds a family's language model beside a vision tower."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import UserError

TIED = "tie_word_embeddings"


def in_either_place(*prefixes: str) -> tuple[str, ...]:
    """transformers' modules lie under `model.`, and older files have them at the top."""
    return (*prefixes, *(f"model.{prefix}" for prefix in prefixes))


def require_architecture(config: Mapping[str, Any], architecture: str, *others: str) -> None:
    """FSDP2 puts FSDP before the name of the class that it shards, and a Trainer saves that."""
    listed = config.get("architectures") or [architecture]
    if listed not in ([name] for name in (architecture, f"FSDP{architecture}", *others)):
        raise UserError(f"architectures={listed} is not supported, only {architecture}")


@dataclass(frozen=True)
class Wrapper:
    """Its config.json has the language model's under `text_config`."""

    model_type: str
    architecture: str
    # What the names of the tensors that we never train start with, in any release's files.
    untrained: tuple[str, ...]
    # Keys of `text_config` that the wrapper's class ignores, and the value that it acts on.
    required: Mapping[str, Any] = field(default_factory=dict)
    # AutoModelForCausalLM makes the language model alone of it.
    also_loads_as_text: bool = False
    # What `text_config.model_type` may be, if it is not the family's.
    text_types: tuple[str, ...] = ()
    # The names of its class in the publisher's own code.
    other_architectures: tuple[str, ...] = ()

    def names_its_text(self, config: dict[str, Any]) -> bool:
        """Whether the language model is of one of `text_types`."""
        text = config.get("text_config")
        return isinstance(text, dict) and text.get("model_type") in self.text_types

    def text_config(self, config: dict[str, Any], text_type: str) -> dict[str, Any]:
        """The config.json that the language model would have on its own."""
        require_architecture(config, self.architecture, *self.other_architectures)
        if not isinstance(text := config.get("text_config"), dict):
            raise UserError("text_config is missing, or is not an object")
        usual_type = (*self.text_types, text_type)[0]
        wanted_type = text["model_type"] if self.names_its_text(config) else usual_type
        for key, value in {"model_type": wanted_type, **self.required}.items():
            if text.get(key) not in (value, None):
                raise UserError(f"text_config.{key}={text[key]!r} is not supported, only {value!r}")
        # The head belongs to the wrapper, so its word on tying wins.
        outer = (TIED, "quantization_config", "dtype", "torch_dtype")
        inherited = {key: config[key] for key in outer if config.get(key) is not None}
        own = {key: value for key, value in text.items() if key != "architectures"}
        return own | inherited | {"model_type": text_type}
