"""Whether the losses of two runs measure the same thing, by their configs."""

from launcher.checkpoint.migration import StoredConfig
from launcher.options.finetune import FinetuneOptions
from launcher.options.values import Values, get_key

# Distillation's runs are compared by their cross-entropy, where they differ.
CROSS_ENTROPIES = ("none", "sft", "lora", "distill")
# In the same files, these pick other rows to validate on.
HELD_OUT_KEYS = ("dataset.max_rows", "dataset.split")
# Each of them changes the loss of the same weights.
LOSS_KEYS = ("finetune.preference", "train.loss", *HELD_OUT_KEYS)


def loss_kind(config: Values) -> str:
    """The objective, with its keys. A higher beta, say, lowers DPO's loss of the same weights."""
    values = StoredConfig.of(config).values
    finetune = values["finetune"]
    if not isinstance(get_key(finetune, "name"), str):  # a report also reads a damaged config
        return repr(finetune)
    name = finetune["name"].removesuffix("_lora")
    of_plugin = {key: finetune[key] for key in finetune if key not in FinetuneOptions.model_fields}
    objective = None if name in CROSS_ENTROPIES else [name, finetune["preference"], of_plugin]
    return repr([objective, get_key(values, "train.loss")])


def held_out_rows(config: Values) -> str:
    return repr([get_key(config, key) for key in HELD_OUT_KEYS])
