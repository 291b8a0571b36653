"""A family of Hugging Face models: its config.json, its layers, and its tensors' names."""

import re
from collections.abc import Mapping, Sequence, Set
from functools import reduce
from typing import Any, ClassVar

from launcher.errors import UserError
from launcher.families.blocks import Block
from launcher.families.description import LAYERS, Blocks
from launcher.families.mtp_names import MtpNames
from launcher.families.standard import StandardBlocks
from launcher.families.stored import StoredAs
from launcher.families.tensors import Role, TensorSpec
from launcher.families.wrapper import Wrapper
from launcher.options.model import ModelOptions

Json = dict[str, Any]
# Our key to the one in config.json, and the value that transformers takes when that is absent.
# Here and in the other tables, a key of a section has a dot: "latent_attention.query_rank".
ConfigKeys = Mapping[str, tuple[str, Any]]
# Our module or tensor to theirs, or to one of theirs for each matrix that we fuse.
StoredNames = Mapping[str, str | tuple[str, ...]]


class Family:
    """Subclass it, or the nearest family, and decorate the class with `register_family`."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    # Further values of `model_type` under which models of this very architecture are published.
    other_model_types: ClassVar[tuple[str, ...]] = ()
    # The multimodal model that may hold it.
    wrapper: ClassVar[Wrapper | None] = None
    # If transformers has it only inside that wrapper: its `model_type` in an export without one.
    type_alone: ClassVar[str | None] = None

    keys: ClassVar[ConfigKeys]
    # The same for `model.moe`.
    expert_keys: ClassVar[ConfigKeys] = {}
    # Other names under which a release of transformers saves a key, and the usual name of each.
    other_spellings: ClassVar[Mapping[str, str]] = {}
    # Our fields that have one value in this family. They win over `keys`, which may be inherited.
    fixed: ClassVar[Mapping[str, Any]]
    # Our keys that `read_config` and `write_config` translate.
    translated: ClassVar[Set[str]] = frozenset()
    # The types of `model.rope_scaling` that it can have.
    rope_methods: ClassVar[Sequence[str]] = ("llama3", "linear", "yarn", "longrope")
    # Their names for our activations. The first that fits is written.
    activations: ClassVar[Mapping[str, str]]
    # transformers refuses a `hidden_size` that the number of heads does not divide.
    heads_divide_width: ClassVar[bool] = False
    # Their keys that we can honour only at this value, which is also their default.
    required: ClassVar[Mapping[str, Any]] = {}

    # What the names of the model without its head start with. Older files leave it out.
    prefix: ClassVar[str]
    layers_name: ClassVar[str]
    names_outside_layers: ClassVar[StoredNames]
    # {} stands for an expert's number.
    names_in_layer: ClassVar[StoredNames]
    # None: its files have no place for layers of multi-token prediction.
    mtp: ClassVar[MtpNames | None] = None
    # Endings of constants that older releases of transformers saved beside the weights.
    ignored_names: ClassVar[tuple[str, ...]] = ()
    # The weights of the layers' linear modules are stored as [inputs, outputs].
    is_transposed: ClassVar[bool] = False
    # Parts of the names in the files, and what the modules of transformers 5 have in their place.
    renamed_modules: ClassVar[Mapping[str, str]] = {}
    # transformers stacks the experts, and PEFT does not know to stack their adapters.
    peft_needs_stacks: ClassVar[bool] = False
    # Its files may hold stacked experts as [expert, inputs, outputs]. The shapes tell.
    may_transpose_stacks: ClassVar[bool] = False

    def layer(self, blocks: StandardBlocks, number: int) -> Blocks:
        """The blocks of the layer with this number, from 0."""
        return blocks.layer(number)

    def after_embedding(self, blocks: StandardBlocks) -> Block | None:
        """A block that offers the layers more of the tokens than their embedding."""
        return None

    def ignores(self, name: str, model: ModelOptions) -> bool:
        """Whether transformers passes over a tensor of this name in the files."""
        return name.endswith(self.ignored_names)

    def respelled(self, config: Json) -> Json:
        """A config.json with its keys in the one form that the tables and `read_config` know."""
        spellings = self.other_spellings.items()
        return config | {usual: config[other] for other, usual in spellings if other in config}

    def read_config(self, config: Json, shape: Json) -> Json:
        """Changes to the `shape` that the tables gave. Raise UserError to refuse it."""
        return {}

    def write_config(self, model: ModelOptions) -> Json:
        """The keys of config.json that the tables do not give."""
        return {}

    def needs(self, model: ModelOptions) -> Json:
        """The values that our fields must have, for this family to hold the model."""
        return dict(self.fixed)

    def other_misfits(self, model: ModelOptions) -> list[str]:
        """Why it cannot hold the model, beyond `needs`, the activation and the experts."""
        return []

    def stored_as(self, tensor: TensorSpec) -> StoredAs:
        in_layer = re.fullmatch(rf"{LAYERS}\.(\d+)\.(.+)", tensor.name)
        table, place, name = self.names_outside_layers, "", tensor.name
        if in_layer:
            number, name = in_layer.groups()
            table, place = self.names_in_layer, f"{self.layers_name}.{number}."
        numbers, pattern = re.findall(r"\.(\d+)\.", name), re.sub(r"\.\d+\.", ".{}.", name)
        module, _, attribute = pattern.rpartition(".")
        theirs, ending = table.get(pattern), ""
        if theirs is None:
            theirs, ending = table.get(module), f".{attribute}"
        if theirs is None:
            raise UserError(f"model.family: {self.model_type} has no name for {tensor.name}")
        parts = [theirs] if isinstance(theirs, str) else theirs
        names = tuple(place + part.format(*numbers) + ending for part in parts)
        return StoredAs(tensor, names, self.is_transposed and tensor.role is Role.MATRIX)

    def renamed(self, name: str) -> str:
        """A tensor's name in the files, as the modules of transformers 5 have it."""
        for old, new in self.renamed_modules.items():
            name = name.replace(old, new)
        return name

    @property
    def variable_keys(self) -> ConfigKeys:
        experts = {f"moe.{ours}": theirs for ours, theirs in self.expert_keys.items()}
        keys = {**self.keys, **experts}
        return {ours: theirs for ours, theirs in keys.items() if ours not in self.fixed}


def value_of(model: ModelOptions, key: str) -> Any:
    """Of a key in a family's tables. None if the model lacks its section."""
    return reduce(lambda section, name: section and getattr(section, name), key.split("."), model)
