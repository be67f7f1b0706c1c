"""The length of a run, and the conversion from epochs to steps."""

import dataclasses
import math
from fractions import Fraction


@dataclasses.dataclass(frozen=True)
class Budget:
    """The length of a run in steps, and the conversion from epochs to steps. Learning-rate schedules receive one.

    Attributes:
        total_steps: The number of training steps in the whole run.
        batch_size: The global batch size: the examples per step, over all replicas.
        steps_per_epoch: The number of steps in an epoch, as an exact fraction. It need not be an integer, because a
            batch can span an epoch boundary.
    """

    total_steps: int
    batch_size: int
    steps_per_epoch: Fraction

    @classmethod
    def plan(
        cls, examples: int, batch_size: int, steps: int | None, epochs: float, most_steps_per_epoch: int | None = None
    ) -> "Budget":
        """Returns the budget of a run.

        Args:
            examples: The number of training examples.
            batch_size: The global batch size.
            steps: The number of steps to train for, or None to use `epochs`.
            epochs: The number of epochs to train for, which is rounded up to whole steps. Ignored if `steps` is given.
            most_steps_per_epoch: An upper limit on the number of steps that count as one epoch.
        """
        per_epoch = Fraction(examples, batch_size)
        if most_steps_per_epoch is not None:
            per_epoch = min(per_epoch, Fraction(most_steps_per_epoch))
        return cls(math.ceil(_exact(epochs) * per_epoch) if steps is None else steps, batch_size, per_epoch)

    def steps(self, epochs: float) -> int:
        """Converts `epochs` to steps, rounding down."""
        return math.floor(self.exact_steps(epochs))

    def exact_steps(self, epochs: float) -> Fraction:
        """Converts `epochs` to steps, without rounding."""
        return _exact(epochs) * self.steps_per_epoch


def _exact(epochs: float) -> Fraction:
    # Parsing the decimal string avoids binary rounding error, by which 0.1 epochs of 100 steps would round up to 11.
    return Fraction(str(epochs))
