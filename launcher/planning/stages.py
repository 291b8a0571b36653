"""Which layers lie on which pipeline stage."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, islice

from launcher.families.description import Layer
from launcher.schema import Config


def stage_layers(config: Config) -> tuple[int, ...]:
    """How many layers each pipeline stage has."""
    stages = config.parallel.pipeline
    share = config.model.num_layers // stages
    return config.parallel.layers_per_stage or (share,) * stages


def layers_of_stages(config: Config) -> list[list[Layer]]:
    """Interleaved chunks take turns. The last stage also has multi-token prediction's layers."""
    shares, chunks = stage_layers(config), config.parallel.virtual_pipeline
    description = config.description
    stages: list[list[Layer]] = [[] for _ in shares]
    remaining = iter(description.layers)
    for chunk in range(chunks):
        for stage, share in zip(stages, shares, strict=True):
            stage.extend(islice(remaining, share // chunks + (chunk < share % chunks)))
    stages[-1].extend(description.mtp_layers)
    return stages


def slowest_stage(costs: Sequence[int], shares: Sequence[int]) -> int:
    """The cost of the dearest stage, from that of each layer and the layers on each stage."""
    remaining = iter(costs)
    return max(sum(islice(remaining, share)) for share in shares)


def balanced_shares(costs: Sequence[int], stages: int) -> tuple[int, ...]:
    """The layers on each stage that make the dearest stage cheapest."""
    before = [0, *accumulate(costs)]

    def most_layers(limit: int) -> list[int]:
        """How many fit on no stage, on the first, on the first two, and so on."""
        ends = [0]
        for _ in range(stages):
            ends.append(bisect_right(before, before[ends[-1]] + limit) - 1)
        return ends

    limit = bisect_left(range(before[-1]), len(costs), key=lambda limit: most_layers(limit)[-1])
    most, end, shares = most_layers(limit), len(costs), []
    # Later stages round their share up, as earlier ones hold more micro-batches in flight.
    for stage in reversed(range(stages)):
        fair_start = bisect_right(before, before[end] * stage // (stage + 1)) - 1
        earliest = max(stage, bisect_left(before, before[end] - limit))
        start = min(max(fair_start, earliest), most[stage], end - 1)
        shares.append(end - start)
        end = start
    return tuple(reversed(shares))
