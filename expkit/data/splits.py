"""Parses split specifications such as 'train', 'train[:1000]' and 'train[80%:]'."""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Iterator

from expkit.errors import UsageError

_BOUND = r"\s*(-?\d+|-?\d+(?:\.\d+)?%)?\s*"
_SPLIT = re.compile(rf"\s*([\w.-]+)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")


_is_cross_validated = contextvars.ContextVar("is_cross_validated", default=False)


@contextlib.contextmanager
def cross_validation() -> Iterator[None]:
    """Tells a data set that is opened in the block that it need not hold out a validation split of its own accord."""
    token = _is_cross_validated.set(True)
    try:
        yield
    finally:
        _is_cross_validated.reset(token)


def is_cross_validated() -> bool:
    return _is_cross_validated.get()


@dataclasses.dataclass(frozen=True)
class Split:
    """A split's name and the bounds of a slice of it, as they were written."""

    text: str
    name: str
    start: str | None
    stop: str | None

    @classmethod
    def parse(cls, text: str) -> "Split":
        match = _SPLIT.fullmatch(text)
        if not match:
            raise UsageError(f"Cannot read the split {text!r}. Write it like 'train', 'train[:1000]' or 'train[80%:]'.")
        return cls(text, *match.groups())

    def rows(self, size: int) -> slice:
        """Returns the selected slice of `size` rows. Slices that share a bound neither overlap nor leave a gap."""
        start, stop = self._row(self.start, size, 0), self._row(self.stop, size, size)
        if start >= stop:
            raise UsageError(f"The split {self.text!r} selects none of the {size:,} examples in {self.name!r}.")
        return slice(start, stop)

    def _row(self, bound: str | None, size: int, default: int) -> int:
        if bound is None:
            return default
        if bound.endswith("%"):
            percent = float(bound[:-1])
            row = round((percent + 100 if percent < 0 else percent) * size / 100)
            inside = abs(percent) <= 100
        else:
            row = int(bound) + size if int(bound) < 0 else int(bound)
            inside = abs(int(bound)) <= size
        if not inside:
            raise UsageError(f"The split {self.text!r} reaches beyond the {size:,} examples in {self.name!r}.")
        return row
