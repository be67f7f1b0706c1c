"""What the numbers in masks mean: structures, nnU-Net's overlapping regions, and its `ignore` label."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from expkit.data.file_names import composed
from expkit.errors import UsageError

log = logging.getLogger(__name__)

_MOST = 255
# What programs save the foreground of a binary mask as.
_WHITES = {1, 255, 65535}


@dataclasses.dataclass(frozen=True)
class Structures:
    """The meaning of the values in a data set's masks.

    Attributes:
        names: The name of each value but 0 and `ignore`. With regions, it is the number itself.
        regions: The name of each, its values, and the one that a prediction gives it. Later ones cover earlier ones.
        ignore: The value of voxels that nobody has labelled.
        merged_into: If it is not 0, the value that stands for every other but 0.
    """

    names: Mapping[int, str]
    regions: Sequence[tuple[str, list[int], int]] = ()
    ignore: int | None = None
    merged_into: int = 0

    @classmethod
    def declared(cls, labels: Any, order: Any, where: object) -> "Structures":
        """Takes nnU-Net's numbers by name with its `regions_class_order`, or the Decathlon's names by number."""
        try:
            is_decathlon = all(key.strip().isdecimal() and isinstance(name, str) for key, name in labels.items())
            pairs = [(name, key) for key, name in labels.items()] if is_decathlon else labels.items()
            values = {composed(name).strip(): _numbers(own) for name, own in pairs}
            order = _numbers(order or [])
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                f'{where} has {labels} where labels belong, as in {{"background": 0, "liver": 1}}.'
            ) from None
        if len(values) < len(labels):
            raise UsageError(f"{where} gives two labels the same name.")
        ignored = values.pop("ignore", [])
        ignore = ignored[0] if ignored else None
        values = {name: own for name, own in values.items() if any(own)}
        used = sorted({*order, *(value for own in values.values() for value in own)} - {0})
        if len(ignored) > 1 or ignore == 0 or ignore in used:
            raise UsageError(f"{where}: 'ignore' must be one number, which neither the background nor a label has.")
        if len(used) + bool(ignore) > _MOST:
            raise UsageError(f"{where} has more than {_MOST} labels.")
        if all(len(own) == 1 for own in values.values()):
            if len(names := {own[0]: name for name, own in values.items()}) < len(values):
                raise UsageError(f"{where} gives two labels the same number.")
            return cls(dict(sorted(names.items())), ignore=ignore)
        if len(order) != len(values):
            raise UsageError(
                f"{where} has the regions {', '.join(values)}, so dataset.json needs a regions_class_order with the "
                "label that each is written as. To learn single labels instead, name them in dataset.nifti.structures."
            )
        regions = [(name, own, written) for (name, own), written in zip(values.items(), order, strict=True)]
        return cls({value: str(value) for value in used}, regions, ignore)

    @classmethod
    def of_masks(cls, declared: "Structures | None", masks: Mapping[Path, Sequence[int]]) -> "Structures":
        """Checks the values that each mask has against what is `declared`, or else names them by their numbers."""
        first: dict[int, Path] = {}
        for mask, values in masks.items():
            if len(values) > _MOST:
                raise UsageError(f"{mask} has more than {_MOST} values. Is it an image, and no mask?")
            first = dict.fromkeys(values, mask) | first
        own = declared or cls({value: str(value) for value in sorted(first)})
        is_binary = {*first, *own.names} <= _WHITES and all(len(values) < 2 for values in masks.values())
        may_merge = not declared or (len(own.names) == 1 and not own.ignore)
        if is_binary and may_merge and len({*first, *own.names}) > 1:
            value = min(own.names)
            others = [mask for mask, values in masks.items() if set(values) - {value}]
            log.info("%d binary mask(s), such as %s, are read as masks of %d.", len(others), others[0], value)
            return cls({value: own.names[value]}, merged_into=value)
        if not declared and {1, 255} <= first.keys() and 254 not in first:
            raise UsageError(
                f"{first[1]} has the label 1 and {first[255]} has 255, which may be the same structure, another or "
                "unlabelled voxels. Save them alike, or set dataset.nifti.structures, as in {'lung': 1, 'ignore': 255}."
            )
        if unknown := first.keys() - {*own.names, own.ignore or 0}:
            raise UsageError(
                f"{first[min(unknown)]} has the label {min(unknown)}, which dataset.json or dataset.nifti.structures "
                "does not declare."
            )
        return own

    def facts(self) -> dict[str, Any]:
        """Returns the names as `structures`, and the other attributes where they are set."""
        more = {"regions": list(map(list, self.regions)), "ignore": self.ignore, "merged_into": self.merged_into}
        return {"structures": list(map(list, self.names.items()))} | {key: own for key, own in more.items() if own}


def _numbers(given: Any) -> list[int]:
    numbers = [int(str(own)) for own in (given if isinstance(given, list | tuple) else [given])]
    if min(numbers, default=0) < 0:
        raise ValueError(given)
    return numbers
