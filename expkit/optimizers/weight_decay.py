"""Which variables an optimizer decays, and the base of optimizers that add the decay to the gradient."""

import re
from collections.abc import Sequence
from typing import Any

import keras

from expkit.errors import UsageError, abridged


class Exclusions:
    """Selects variables by rank and by Keras path, such as `classifier/kernel`."""

    def __init__(self, selector: str, vectors: bool, patterns: Sequence[str]) -> None:
        """
        Args:
            selector: The optimizer's name in gin files, for messages.
            vectors: Exclude every variable of rank 0 or 1: biases, and the scales and offsets of normalisation.
            patterns: Regular expressions, searched for anywhere in the path.
        """
        self._key = f"{selector}.exclude"
        self._vectors = vectors
        if isinstance(patterns, str):
            raise UsageError(f"{self._key} must be a list of patterns, such as [{patterns!r}].")
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise UsageError(f"{self._key}: {error.pattern!r} is not a regular expression: {error}.") from None

    def select(self, variables: Sequence[keras.Variable]) -> tuple[bool, ...]:
        """Returns whether each variable is excluded. Raises `UsageError` if a pattern matches none of them."""
        paths = [variable.path for variable in variables]
        for pattern in self._patterns:
            if not any(map(pattern.search, paths)):
                raise UsageError(
                    f"{self._key}: {pattern.pattern!r} matches no trainable variable. "
                    f"The paths are {abridged(paths, 8)}."
                )
        return tuple(
            (self._vectors and len(variable.shape) <= 1) or any(pattern.search(path) for pattern in self._patterns)
            for variable, path in zip(variables, paths, strict=True)
        )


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
