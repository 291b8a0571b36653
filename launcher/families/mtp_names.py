"""Where a family's files keep the layers of multi-token prediction."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from launcher.families.description import EMBEDDING, OUTPUT


@dataclass(frozen=True)
class MtpNames:
    """In a name, {depth} counts these layers from 0, and {number} goes on from the others."""

    # The key of config.json that counts them.
    count_key: str
    # Under it, the blocks of an ordinary layer have their usual names.
    layer: str
    # Our further slots, and their modules.
    slots: Mapping[str, str]
    # Our tensors of which each layer holds a copy.
    copies: Mapping[str, str] = field(default_factory=dict)
    # The most layers that have `slots` of their own. None: any number.
    most_layers: int | None = None


AFTER_THE_LAYERS = MtpNames(
    "num_nextn_predict_layers",
    "model.layers.{number}",
    slots={
        "enorm": "model.layers.{number}.enorm",
        "hnorm": "model.layers.{number}.hnorm",
        "eh_proj": "model.layers.{number}.eh_proj",
        "final_layernorm": "model.layers.{number}.shared_head.norm",
    },
    copies={
        EMBEDDING: "model.layers.{number}.embed_tokens.weight",
        OUTPUT: "model.layers.{number}.shared_head.head.weight",
    },
)


def under_mtp(count_key: str) -> MtpNames:
    """As the Qwen families have them."""
    slots = {
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
        "final_layernorm": "mtp.norm",
    }
    return MtpNames(count_key, "mtp.layers.{depth}", slots, most_layers=1)
