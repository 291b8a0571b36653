"""`train.tasks` at an evaluation. Only the first rank runs lm-eval, and all run the model."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from launcher.engine.rank import Rank
from launcher.schema import Config
from launcher.train.ranks.waiting import on_first_rank, patiently
from launcher.train.step.passes import Passes
from launcher.train.tasks.likelihoods import responses_to
from launcher.train.tasks.requests import Continuation, TaskRequests
from launcher.weights.sharing import broadcast_from_host

log = logging.getLogger(__name__)


class TaskScores:
    """It keeps no state from one evaluation to the next. A resume compares its `digests`."""

    def __init__(self, config: Config, rank: Rank) -> None:
        self.config, self.rank = config, rank
        self._tasks = patiently(
            config, rank, None, lambda: TaskRequests(config) if rank.index == 0 else None
        )
        self._requests = _on_every_rank(self._tasks.requests if self._tasks else [], rank)
        self.digests: dict[str, str] = rank.broadcast_json(self._tasks and self._tasks.digests)

    def measure(self, passes: Passes, loss_key: str) -> dict[str, float]:
        """Named like the loss: beside val_loss_ema stands val_acc_ema/TASK."""
        responses = responses_to(self._requests, passes)
        if not all(math.isfinite(value) for value, _ in responses):
            # lm-eval would take the first choice, and give that accuracy.
            if self.rank.index == 0:
                log.warning("train.tasks: left out, as a log-probability is not finite.")
            return {}
        work = partial(self._tasks.figures, responses) if self._tasks else dict
        figures = on_first_rank(self.config, self.rank, None, work)
        parts = ((*name.split("/", 1), value) for name, value in figures.items())
        return {
            f"{loss_key.replace('loss', metric)}/{task}": value for metric, task, value in parts
        }


def _on_every_rank(requests: Sequence[Continuation], rank: Rank) -> list[Continuation]:
    """The first rank's."""
    flat = [number for each in requests for number in (len(each.tokens), each.scored, *each.tokens)]
    size = rank.broadcast_json(len(flat))
    values = torch.tensor(flat or [0] * size, dtype=torch.int32)
    broadcast_from_host(values, 0, dist.group.WORLD, rank.device)
    flat, found, start = values.tolist(), [], 0
    while start < size:
        length, scored = flat[start : start + 2]
        found.append(Continuation(tuple(flat[start + 2 : (start := start + 2 + length)]), scored))
    return found
