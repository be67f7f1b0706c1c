"""The rungs of successive halving: the shares of its steps at which a run pauses to be scored."""

import math
from fractions import Fraction

from expkit.config.settings import Settings

WHOLE = Fraction(1)


def shares(rungs: int, reduction_factor: int) -> list[Fraction]:
    """Returns shares such as 1/9, 1/3 and 1."""
    return [Fraction(1, reduction_factor**above) for above in reversed(range(rungs))]


def step_at(share: Fraction, total_steps: int, settings: Settings | None = None) -> int:
    """A command's total is `Job.steps` among its `settings`, since its curves may count in another unit."""
    budget = (settings or {}).get("Job.steps")
    return math.ceil(share * (int(budget["value"]) if budget else total_steps))
