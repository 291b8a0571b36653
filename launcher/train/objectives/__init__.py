"""What training minimises. Each objective is one file, and `choose_objective` picks the run's."""

from launcher.schema import Config
from launcher.train.objectives.base import Objective
from launcher.train.objectives.next_token import NextTokenObjective
from launcher.train.objectives.preference import PreferenceObjective
from launcher.train.objectives.user import UserObjective


def choose_objective(config: Config) -> Objective:
    if config.train.loss is not None:
        return UserObjective(config.train.loss)
    if config.finetune.preference is not None:
        return PreferenceObjective(config, config.finetune.preference)
    return NextTokenObjective()
