"""The names of splits, such as 'train', 'train[:1000]' and 'train[80%:]', and how the current run divides data."""

import contextlib
import contextvars
import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping
from typing import TypeVar

from expkit.errors import UsageError
from expkit.runs.record import DividedBy
from expkit.runtime import process_state

_BOUND = r"\s*(-?\d+|-?\d+(?:\.\d+)?%)?\s*"
_SPLIT = re.compile(rf"\s*([\w.-]+)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The words of a name such as 'seg_train', 'TestSet' or 'val2017'.
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TEST = re.compile(r"test(ing|sets?|data(set)?|images?|imgs?)?", re.IGNORECASE)
_JOINED = re.compile(r"(\w+?)(sets?|data(set)?|images?|imgs?|labels?|list|files|split)?")

T = TypeVar("T")

_is_cross_validated = contextvars.ContextVar("is_cross_validated", default=False)
_is_by_name = False


@contextlib.contextmanager
def cross_validation() -> Iterator[None]:
    """Tells a data set that is opened in the block that it need not hold out a validation split of its own accord."""
    token = _is_cross_validated.set(True)
    try:
        yield
    finally:
        _is_cross_validated.reset(token)


def follow(divided_by: DividedBy) -> None:
    """Makes data sets divide their data as a run's record says, until the command ends. Call it before opening any."""
    process_state.set_attribute(sys.modules[__name__], "_is_by_name", divided_by == "name")


def is_by_name() -> bool:
    """Whether the run's record says that it is divided by file names and row numbers, and not by content.

    Such a stored run must get the data that it began with, so the readers of tables also keep its rules.
    """
    return _is_by_name


def is_cross_validated() -> bool:
    return _is_cross_validated.get()


def held_out(splits: Mapping[str, T]) -> dict[str, T]:
    """Returns the validation split under '', which stands for the name that it is bound to, and the test split."""
    names = [name for name in ("validation", "test") if name in splits]
    keys = ("", "test") if is_by_name() or "validation" in names else ("test",)
    return {key: splits[name] for key, name in zip(keys, names, strict=False)}


def names_test(text: str) -> bool:
    """Whether a split's or a file's name has the word 'test', as 'test[:10%]', 'train+test' and 'x_test' have."""
    return any(_TEST.fullmatch(word) for word in WORD.findall(text))


def split_in_cell(cell: str, where: str, advice: str = "") -> str:
    """Returns the split that a table's cell names. `where` and `advice` complete the error if it names none."""
    if cell.lower() not in SPLIT_NAMES:
        raise UsageError(f"{where} has the split {cell!r}. Write train, validation or test{advice}.")
    return SPLIT_NAMES[cell.lower()]


def split_of(name: str) -> str | None:
    """Returns the split if exactly one is among the words of `name`, as in 'seg_train', 'TestSet' or 'val2017'."""
    found = {split for word in WORD.findall(name) if (split := _split_of_word(word))}
    return found.pop() if len(found) == 1 else None


def without_split(name: str) -> str:
    """Returns the rest of the name, which the splits of one data set usually share."""
    return WORD.sub(lambda word: _ending(word[0]) if _split_of_word(word[0]) else word[0], name).lower()


def _split_of_word(word: str) -> str | None:
    return SPLIT_NAMES.get(word.lower().removesuffix(_ending(word)))


def _ending(word: str) -> str:
    match = _JOINED.fullmatch(word.lower())
    return (match and match[2]) or ""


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
