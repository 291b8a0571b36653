"""Where a run's first weights come from. Every part that needs to know asks here."""

from typing import Literal, NamedTuple

from launcher.options.checkpoint import CheckpointOptions
from launcher.options.model import ModelOptions


class WeightsSource(NamedTuple):
    kind: Literal["seed", "huggingface", "run"]
    # A folder or a hub id. Empty for a seed.
    path: str = ""

    @property
    def key(self) -> str:
        """The config key that names it."""
        keys = {"seed": "train.seed", "huggingface": "model.path", "run": "checkpoint.init_from"}
        return keys[self.kind]

    @property
    def is_pretrained(self) -> bool:
        return self.kind != "seed"


def weights_source(model: ModelOptions, checkpoint: CheckpointOptions) -> WeightsSource:
    """Another run wins over `model.path`, which then brings only its settings to an export."""
    if checkpoint.init_from is not None:
        return WeightsSource("run", checkpoint.init_from)
    return WeightsSource("seed") if model.path is None else WeightsSource("huggingface", model.path)
