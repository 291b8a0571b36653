"""Loss on held-out data."""

from collections.abc import Mapping, Sequence

from launcher.data import Batch
from launcher.train.passes import Passes

Sources = Mapping[str, Sequence[Sequence[Batch]]]


def measure(passes: Passes, sources: Sources, key: str) -> dict[str, float]:
    """The mean over all labelled tokens under `key`, and each source's when there are several."""
    sums = {}
    for source, steps in sources.items():
        totals = [passes.evaluate(batches) for batches in steps]
        if count := sum(each.count for each in totals):
            sums[source] = sum(each.loss_sum for each in totals), count
    if not sums:
        return {}
    losses = {key: sum(loss for loss, _ in sums.values()) / sum(n for _, n in sums.values())}
    if len(sources) > 1:
        losses |= {f"{key}/{source}": loss / count for source, (loss, count) in sums.items()}
    return losses
