"""Doctor's machine, with the user's own run in place of the small one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from launcher.doctor.machine import Machine
from launcher.doctor.settings import Settings
from launcher.doctor.verify import cutting
from launcher.options.values import Values, with_keys
from launcher.schema import Config

# They share the cores, and each holds the whole embedding's gradients for a while.
MOST_CPU_RANKS = 4


class Rehearsal(Machine):
    """`values` are those of the cut run, on one rank."""

    def __init__(self, config: Config, typed: Values, layers: int | None) -> None:
        settings = Settings.of(config, ["parallel.timeout_minutes"])
        super().__init__(replace(settings, given={}))
        self.config, self.typed = config, typed
        self.layers = cutting.layers_to_keep(config, layers)
        self.values = cutting.one_rank_values(config, typed, config.model.num_layers, None)
        # None while the teacher is whole.
        self.teacher_layers: int | None = None
        self.exact = cutting.without_chance(config) | {
            "train.precision": "fp32",
            "train.compile": False,
        }

    def cut(self) -> None:
        """Fetches and prepares the inputs, and keeps the model's first layers."""
        config, folder = self.config, None
        self.without_ranks("..verify.steps:prepare")
        if self.layers < config.model.num_layers and config.first_weights.kind == "huggingface":
            folder = self.new_folder()
            if not self.without_ranks(
                "..verify.first_layers:write_first_layers", self.layers, folder
            ):
                self.layers, folder = config.model.num_layers, None
        elif config.model.is_on_transformers:
            self.layers = config.model.num_layers
        self.values = cutting.one_rank_values(config, self.typed, self.layers, folder)
        if (teacher := config.finetune.teacher) is not None:
            probe, folder = "..verify.first_layers:write_first_layers_of_teacher", self.new_folder()
            self.teacher_layers = self.without_ranks(probe, self.layers, folder)
            if self.teacher_layers:
                self.values = with_keys(self.values, {teacher.key: folder})

    def without_ranks(self, probe: str, *arguments: Any) -> Any:
        """With no time limit, as a download can take hours."""
        pool = self._new_pool(1)
        pool.timeout_seconds = 7 * 24 * 3600
        try:
            return pool.call(1, self._request(probe, {}, arguments, as_rank=False))[0]
        finally:
            pool.close()

    @property
    def working_ranks(self) -> int:
        return MOST_CPU_RANKS if self.device == "cpu" else self.ranks

    @cached_property
    def gradients_file(self) -> str:
        return self.new_folder()

    def values_with(self, keys: Mapping[str, Any]) -> Values:
        return with_keys(self.values, {"train.device": self.device, **keys})
