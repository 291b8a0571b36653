"""How a sweep runs its jobs. No job's own config keeps these."""

from typing import Annotated

from pydantic import Field

from launcher.options.base import Count, Section


class SweepOptions(Section):
    """Stopping a sweep's losers early."""

    halving: Annotated[Count, Field(ge=2)] | None = Field(
        None,
        description="Pause the jobs early, and go on with the best 1/N of each optimizer's. "
        "null: every job runs to its end.",
    )
