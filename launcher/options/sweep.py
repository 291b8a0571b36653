"""How a sweep runs its jobs. No job's own config keeps these."""

from typing import Annotated

from pydantic import Field

from launcher.options.base import Count, Section


class SweepOptions(Section):
    """Stopping a sweep's losers early, and running its jobs side by side."""

    halving: Annotated[Count, Field(ge=2)] | None = Field(
        None,
        description="Pause all jobs early, and continue only the best 1/N of each optimizer's "
        "jobs. null: every job runs to its end.",
    )
    parallel: Annotated[Count, Field(ge=1)] | None = Field(
        None,
        description="Jobs at a time on this machine, each on its own devices or cores. null: one.",
    )
