"""The interface of a format, and the comparison of its outputs with TensorFlow's."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from expkit.export.formats.isolated import Arrays


class Unconvertible(Exception):
    """The message says why, and names the ops that the format lacks."""


class Format(abc.ABC):
    """A file format. The constructor imports its libraries, or raises `UsageError` with the install command."""

    title: str
    suffix: str
    is_quantised = False

    @abc.abstractmethod
    def convert(self, saved_model: Path, inputs: Sequence[Arrays], network: str) -> bytes:
        """Returns the file for the signature `serving_default`.

        Args:
            inputs: The examples on which a quantised format is calibrated.
            network: The name of the Keras model, which the names of its ops contain.
        """


def differences(expected: Sequence[Mapping[str, np.ndarray]], actual: Sequence[Arrays]) -> dict[str, float]:
    """Returns for floats the largest difference relative to the largest value, and else the share that differs."""
    for own, other in zip(expected, actual, strict=True):
        shapes = [{name: values.shape for name, values in sorted(side.items())} for side in (own, other)]
        if shapes[0] != shapes[1]:
            raise Unconvertible(f"it gives {shapes[1]} instead of {shapes[0]}")
    found = {}
    for name in sorted(expected[0]):
        wanted, given = (np.concatenate([one[name].ravel() for one in side]) for side in (expected, actual))
        if wanted.dtype.kind == "f":
            unequal = (wanted != given) & ~(np.isnan(wanted) & np.isnan(given))
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-6)
            found[name] = float(np.abs(wanted[unequal] - given[unequal]).max(initial=0) / largest)
        else:
            found[name] = float(np.mean(wanted != given))
    return found
