"""The length of a run, and the one conversion from epochs to steps."""

import dataclasses
import math
from fractions import Fraction


@dataclasses.dataclass(frozen=True)
class Budget:
    """How long a run trains.

    Attributes:
        total_steps: The last step.
        batch_size: Examples per step over all replicas.
        steps_per_epoch: Exact, since batches run on across the end of an epoch.
    """

    total_steps: int
    batch_size: int
    steps_per_epoch: Fraction

    @classmethod
    def plan(
        cls, examples: int, batch_size: int, steps: int | None, epochs: float, most_steps_per_epoch: int | None = None
    ) -> "Budget":
        """Trains for `steps` if given, else for enough steps to finish `epochs`."""
        per_epoch = Fraction(examples, batch_size)
        if most_steps_per_epoch is not None:
            per_epoch = min(per_epoch, Fraction(most_steps_per_epoch))
        return cls(math.ceil(_exact(epochs) * per_epoch) if steps is None else steps, batch_size, per_epoch)

    def steps(self, epochs: float) -> int:
        """Returns the whole steps within `epochs`."""
        return math.floor(self.exact_steps(epochs))

    def exact_steps(self, epochs: float) -> Fraction:
        return _exact(epochs) * self.steps_per_epoch


def _exact(epochs: float) -> Fraction:
    # Through the decimal form, or 0.1 epochs of 100 steps would round up to 11.
    return Fraction(str(epochs))
