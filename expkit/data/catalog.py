"""The assignment of examples to classes and splits: images in folders or in a table, or a table's own rows."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from expkit.data import holdout
from expkit.data.file_names import composed
from expkit.data.spelling import spelling
from expkit.data.splits import is_by_name, is_cross_validated
from expkit.errors import UsageError, suggest
from expkit.parameters import Range

# One class, any number of labels, or numbers. A `Label` is then a name, a tuple of names, or a tuple of floats.
Kind = Literal["classes", "labels", "values"]
Label = Any

HeldOut = Annotated[float, Range(at_least=0, below=1)]


@dataclasses.dataclass(frozen=True)
class Files:
    """The examples of one split, as parallel lists. `labels` and `groups` are None if the split has none.

    An example without a group has ''.
    """

    paths: list[str]
    labels: list[Label] | None = None
    groups: list[str] | None = None

    def select(self, rows: Sequence[int]) -> "Files":
        def pick(column: list[Any]) -> list[Any]:
            return [column[row] for row in rows]

        return Files(pick(self.paths), self.labels and pick(self.labels), self.groups and pick(self.groups))

    def strata(self) -> list[str]:
        """Returns what splits spread evenly: each example's class, or its rarest label. Numbers are all alike."""
        if not self.labels or isinstance(self.labels[0], str):
            return self.labels or [""] * len(self.paths)
        counts = collections.Counter(name for label in self.labels for name in label if isinstance(name, str))
        rarest = (min(label, key=lambda name: (counts[name], name), default="") for label in self.labels)
        return list(rarest) if counts else [""] * len(self.paths)


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The non-empty splits among 'train', 'validation' and 'test'. Paths are absolute or relative to `root`.

    Attributes:
        value_names: The names of the numbers in each label, for the kind 'values'.
    """

    root: Path
    splits: dict[str, Files]
    kind: Kind = "classes"
    value_names: tuple[str, ...] = ()

    def class_names(self, given: Sequence[str] | None, component: str) -> list[str]:
        """Checks the `given` class names, or else returns the sorted classes of all splits."""
        if self.kind == "values":
            if given:
                raise UsageError(f"{component}.class_names has no effect on a regression.")
            return list(self.value_names)
        present = {split: set(files.labels) for split, files in self.splits.items() if files.labels}
        if self.kind == "labels":
            present = {split: set().union(*labels) for split, labels in present.items() if any(labels)}
        found = sorted(set().union(*present.values()))
        if given:
            names = [composed(name) for name in given]
            if not found:
                raise UsageError(f"class_names is set, but {self.root} has no labels.")
            if len(set(names)) < len(names):
                raise UsageError(f"{component}.class_names has a name twice.")
            if unknown := sorted(set(found) - set(names)):
                raise UsageError(
                    f"{self.root} has the class {unknown[0]!r}, which class_names lacks.{suggest(unknown[0], names)}"
                )
            return names
        spellings: dict[str, str] = {}
        for name in found:
            key = name.casefold().strip() if is_by_name() else spelling(name)
            # Spreadsheets and pandas turn some of a column's 1s into 1.0.
            if (other := spellings.setdefault(re.sub(r"^(\d+)[.,]0+$", r"\1", key), name)) != name:
                raise UsageError(
                    f"{self.root} has the classes {other!r} and {name!r}. Spell one class in one way, or list both in "
                    f"{component}.class_names if they do differ."
                )
        for split, classes in present.items():
            if "train" in present and classes.isdisjoint(present["train"]):
                raise UsageError(
                    f"The split {split!r} of {self.root} shares no class with 'train': it has {min(classes)!r}. Name "
                    "the classes alike. Images without labels belong directly in the split's folder."
                )
        # Numeric class names are sorted by value, so that '10' does not come before '2'.
        return sorted(found, key=int) if all(name.isdecimal() for name in found) else found

    def divided(
        self,
        validation: float | str | None,
        test: float,
        seed: int,
        component: str,
        units: Callable[[], np.ndarray],
        every_class: bool = True,
    ) -> dict[str, Files]:
        """Holds out the validation and test fractions as `parts` does, and returns all splits."""
        parts = self.parts(validation, test, seed, component, units, every_class)
        return self.splits | {split: self.splits["train"].select(rows.tolist()) for split, rows in parts.items()}

    def parts(
        self,
        validation: float | str | None,
        test: float,
        seed: int,
        component: str,
        units: Callable[[], np.ndarray],
        every_class: bool = True,
        times: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """Returns the rows of the stored training split that each split gets, or nothing if none are held out.

        Args:
            units: Returns the `Identities.units` of the stored training split.
            every_class: Whether each held-out split gets an example of each class. See `holdout.by_content`.
            times: The time of each stored training example. If it is given, the latest are held out.
        """
        stored, may_lack_one = self.splits, False
        if validation is None or isinstance(validation, str):
            needs_one = "train" in stored and "validation" not in stored and not is_cross_validated()
            if is_by_name():
                counted = ["train"] if validation == "if_missing" else stored
                needs_one &= [name for name, files in stored.items() if files.labels and name in counted] == ["train"]
            validation = holdout.DEFAULT_VALIDATION if needs_one else 0.0
            may_lack_one = "test" in stored or not any(files.labels for files in stored.values())
        for name, fraction in (("validation", validation), ("test", test)):
            if fraction and (name in stored or "train" not in stored):
                raise UsageError(
                    f"{name}_fraction has no effect, since {self.root} has the splits {', '.join(stored)}."
                )
        if validation + test >= 1:
            raise UsageError(f"validation_fraction {validation} and test_fraction {test} leave nothing to train on.")
        if seed and not (validation or test):
            raise UsageError(f"split_seed has no effect, since no fraction of {self.root} is held out.")
        if not (validation or test):
            return {}
        pool = stored["train"]
        if times is not None:
            homes = holdout.by_time(times, validation, test)
        elif is_by_name():
            names = [composed(group or path) for group, path in zip(pool.groups or pool.paths, pool.paths, strict=True)]
            homes = holdout.by_name(names, pool.strata(), validation, test, seed)
        else:
            homes = holdout.by_content(units(), pool.strata(), validation, test, seed, every_class)
        array = np.array(homes, object)
        splits = {home: np.flatnonzero(array == home) for home in dict.fromkeys(homes)}
        for name, fraction in (("validation", 0 if may_lack_one else validation), ("test", test)):
            if fraction and name not in splits:
                kind = "groups in each class" if pool.groups else "different examples in each class"
                raise UsageError(
                    f"{self.root} has too few {kind if times is None else 'different times'} to hold any out. "
                    f"Add some, or set {component}.{name}_fraction = 0."
                )
        return splits
