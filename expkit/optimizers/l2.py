"""The base of optimizers that add weight decay to the gradient."""

from collections.abc import Sequence
from typing import Any

import keras

from expkit.optimizers.exclusions import Exclusions


class WithL2(keras.optimizers.Optimizer):
    """Knows each variable's L2 coefficient. Under the name `weight_decay`, Keras would apply it a second time.

    Attributes:
        l2: Once it is built, the coefficient of each variable in order, or None for one that is excluded.
    """

    def __init__(self, l2: float, exclusions: Exclusions, **settings: Any) -> None:
        super().__init__(**settings)
        self._coefficient, self._exclusions = l2, exclusions

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            self.l2 = [None if excluded else self._coefficient for excluded in self._exclusions.select(variables)]
            super().build(variables)
