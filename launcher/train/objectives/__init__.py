"""What training minimises. A scorer computes it on a rank, and `choose_scorer` picks the run's."""

from launcher.options.objective import Objective
from launcher.schema import Config
from launcher.train.objectives.base import NextTokenScorer, Scorer
from launcher.train.objectives.distillation import DistillationScorer
from launcher.train.objectives.rows import RowScorer
from launcher.train.objectives.user import UserScorer


def choose_scorer(config: Config) -> Scorer:
    if config.train.loss is not None:
        return UserScorer(config.train.loss)
    if config.finetune.distill is not None:
        return DistillationScorer(config.finetune.distill)
    if isinstance(objective := config.finetune.objective, Objective):
        return RowScorer(config, objective)
    return NextTokenScorer()
