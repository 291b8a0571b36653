"""The loss and the objective's metrics on held-out data."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from launcher.data.batches.loader import Batch
from launcher.train.step.passes import Passes
from launcher.train.step.totals import Summed

Sources = Mapping[str, Sequence[Sequence[Batch]]]


def measure(passes: Passes, sources: Sources, loss_key: str) -> dict[str, float]:
    """The mean loss under `loss_key`, and each source's when there are several.

    A metric's name takes the place of "loss" in the key: val_loss_ema, val_accuracy_ema.
    """
    sums: dict[str, dict[str, Summed]] = defaultdict(lambda: defaultdict(Summed))
    for source, steps in sources.items():
        for totals in map(passes.evaluate, steps):
            loss = Summed(totals.loss_sum, totals.count)
            for name, part in {"loss": loss, **totals.metric_sums}.items():
                sums[name][source] += part

    means: dict[str, float] = {}
    for name, by_source in sums.items():
        key = loss_key.replace("loss", name)
        counted = {f"{key}/{source}": each for source, each in by_source.items() if each.count}
        shown = {key: sum(counted.values(), Summed())} | (counted if len(sources) > 1 else {})
        # A loss that is not finite is the caller's to act on. Such a metric is only left out.
        means |= {
            label: each.mean
            for label, each in shown.items()
            if each.count and (name == "loss" or math.isfinite(each.mean))
        }
    return means
