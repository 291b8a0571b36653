"""A best value at the edge of its grid, and the values to try beyond it."""

import re
import shlex
from collections.abc import Iterator, Sequence

from launcher.report.comparing.trials import Trial, is_number, overrides_text, setting_text

RATE_KEYS = ("optimizer.lr", "optimizer.lr_scale")
# Factors that stay below 1, and whose distance from 1 is what counts.
DECAY_FACTOR = re.compile(r"^(optimizer|vars)\..*(beta|momentum|rho|ema_decay)")
VALUES_SUGGESTED = 2
# Losses this close differ by rounding, as those of two layouts do.
SAME_LOSS = 1e-5


def edge_findings(contest: Sequence[Trial], tuned: Sequence[str]) -> Iterator[str]:
    """`contest` is best first. A value that failed or was pruned counts as tried."""
    best, results = contest[0], [trial.mean for trial in contest if trial.has_result]
    if len(results) > 1 and results[-1] - results[0] < SAME_LOSS:
        return
    for key in tuned:
        tried = (trial for trial in contest if any(run.status != "no steps" for run in trial.runs))
        values = sorted({trial.settings[key] for trial in tried if is_number(trial.settings[key])})
        # One of two values is always at an edge, which is news only of a rate.
        if len(values) < (2 if key in RATE_KEYS else 3):
            continue
        for end, (last, before) in (("lowest", values[:2]), ("highest", values[:-3:-1])):
            if best.settings[key] == last and (further := _beyond(key, last, before)):
                own = overrides_text(best.without(*tuned))
                wanted = best.without(*tuned) | {key: ",".join(map(setting_text, further))}
                more = shlex.join(f"{name}={setting_text(wanted[name])}" for name in wanted)
                yield (
                    f"The best {key}{own and ' for '}{own} is {last:g}, the {end} that was tried. "
                    f"To go further, run the same sweep with: {more}"
                )


def _beyond(key: str, last: float, before: float) -> list[float]:
    steps = range(1, VALUES_SUGGESTED + 1)
    if DECAY_FACTOR.search(key) and 0 < before < last < 1:
        return [1 - (1 - last) / 2**step for step in steps]
    if min(last, before) > 0:
        values = [last * (last / before) ** step for step in steps]
        # A count stays exact, so that 32 and 64 go on with 128.
        values = values if type(last) is int else [float(f"{value:.2g}") for value in values]
    else:
        values = [last + (last - before) * step for step in steps]
    if type(last) is int:
        values = [value for value in map(round, values) if value > 0]
    return list(dict.fromkeys(value for value in values if value >= 0 and value != last))
