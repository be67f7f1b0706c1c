"""Arrays saved with `numpy.savez`."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from expkit.data import census
from expkit.data.arrays import ArraySource
from expkit.data.identities import Identities
from expkit.data.npz import conversions
from expkit.data.source import Source
from expkit.data.splits import Split, names_test
from expkit.errors import UsageError, suggest
from expkit.registry import register

_LABEL_KEY = "y_{split}"
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])", re.IGNORECASE)


@register("dataset")
def npz(
    path: Path,
    split: str = "train",
    image_key: str = "x_{split}",
    label_key: str | None = "y_{split}",
    class_names: Sequence[str] | None = None,
    layout: conversions.Layout = "auto",
    pixel_range: tuple[float, float] | None = None,
    group_key: str | None = None,
) -> Source:
    """Arrays in a NumPy .npz file, by default x_train, y_train, x_test and y_test.

    Args:
        path: The .npz file.
        split: A split name, which replaces `{split}` in the keys, with an optional slice such as 'train[:80%]'.
        image_key: The name of the array of images or feature vectors.
        label_key: The name of the array of labels, or None to ignore labels. With the default key, a split without that
            array is read as unlabelled.
        class_names: The class names in index order. By default they come from the labels of all splits in the file.
        layout: The axis order of the inputs. 'auto' infers it from the shape. 'features' keeps the shape and gives the
            float32 feature `features` instead of `image`.
        pixel_range: The pixel values of black and white, such as (-1, 1). Required if they cannot be inferred from the
            images.
        group_key: The name of an array of groups, such as patients, which no score shares with training. None looks for
            `group_{split}`, `patient_{split}` and `subject_{split}`, also in the plural, and '' ignores them.
    """
    chosen = Split.parse(split)
    with _open(Path(path)) as file:
        archive = _Archive(Path(path), file)
        key = archive.input_key(image_key, chosen.name)
        array = archive.read(key)
        if not array.size:
            raise UsageError(f"{archive.where(key)} is empty: its shape is {list(array.shape)}.")
        rows = chosen.rows(len(array))
        # The pixel range and the classes are inferred before slicing, so that all slices agree on them.
        converted = conversions.inputs(array, archive.where(key), layout, pixel_range)
        features = {name: values[rows] for name, values in converted.items()}
        origin = _Origin(archive.checksum(key), np.arange(len(array))[rows], names_test(key))
        groups = archive.groups(group_key, chosen.name, len(array), rows)
        if label_key is None or not (labels := archive.label_key(label_key, image_key, chosen.name, len(array))):
            if class_names:
                raise UsageError(f"class_names is set, but no labels are read from {path} for {chosen.name!r}.")
            return _Slice(features, (), groups, origin)
        values, _ = conversions.label_values(archive.read(labels), archive.where(labels))
        if len(values) != len(array):
            raise UsageError(f"{archive.where(key)} has {len(array):,} examples, but {labels!r} has {len(values):,}.")
        if len({word[0][:3].lower() for name in (key, labels) if (word := _SPLIT_WORD.search(name))}) > 1:
            raise UsageError(f"{archive.where(key)} and {labels!r} are of different splits. Set split or label_key.")
        siblings = sorted({labels, *archive.splits(label_key).values()})
        names = class_names or conversions.class_names({archive.where(key): archive.read(key) for key in siblings})
    indices = conversions.class_indices(values[rows], archive.where(labels), names)
    return _Slice({**features, "label": indices}, names, groups, origin)


class _Origin(NamedTuple):
    """A hash of the array that a slice is taken from, the slice's indices in it, and whether it is a test split."""

    checksum: int
    indices: np.ndarray
    is_test: bool


class _Slice(ArraySource):
    def __init__(
        self, features: dict[str, np.ndarray], class_names: Sequence[str], groups: list[str] | None, origin: _Origin
    ) -> None:
        super().__init__(features, class_names, origin.is_test)
        self._groups, self._origin = groups, origin

    def example_groups(self) -> list[str] | None:
        return self._groups

    def identities(self) -> Identities:
        return census.placed(super().identities(), self._origin.checksum, self._origin.indices)


def _open(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except OSError as error:
        raise UsageError(f"Cannot open {path}: {error.strerror}.") from None
    except zipfile.BadZipFile:
        raise UsageError(f"{path} is truncated, or is not a file that numpy.savez wrote.") from None


class _Archive:
    """Finds and reads the arrays of an open file."""

    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self._path = path
        self._file = file
        self._keys = [name.removesuffix(".npy") for name in file.namelist() if name.endswith(".npy")]

    def where(self, key: str) -> str:
        return f"{key!r} in {self._path}"

    def checksum(self, key: str) -> int:
        entry = self._file.getinfo(f"{key}.npy")
        return entry.file_size % 2**32 << 32 | entry.CRC

    def read(self, key: str) -> np.ndarray:
        try:
            with self._file.open(f"{key}.npy") as member:
                return np.atleast_1d(np.lib.format.read_array(member, allow_pickle=False))
        except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            if "allow_pickle" in str(error):
                raise UsageError(
                    f"{self.where(key)} holds pickled Python objects, which are never loaded because they can run "
                    "code. Save images of one size as a numeric array, and names with `astype(str)`."
                ) from None
            raise UsageError(f"{self.where(key)} is damaged: {error}") from None

    def splits(self, template: str) -> dict[str, str]:
        """Returns the keys that match `template`, by split name.

        In a template without `{split}`, such as 'test_labels', a split name such as 'test' acts as the placeholder.
        """
        if "{split}" not in template:
            template = _SPLIT_WORD.sub("{split}", template, count=1)
        before, placeholder, after = template.partition("{split}")
        pattern = re.compile(f"{re.escape(before)}(.+){re.escape(after)}")
        return {match[1]: key for key in self._keys if placeholder and (match := pattern.fullmatch(key))}

    def input_key(self, template: str, split: str) -> str:
        key = template.replace("{split}", split)
        if key not in self._keys:
            if "{split}" in template and (splits := self.splits(template)):
                raise UsageError(
                    f"{self._path} has no {key!r}, so no split {split!r}: its splits are {', '.join(splits)}."
                    f"{suggest(split, splits)}"
                )
            raise self._missing(key, "image_key")
        if split != "train" and split.lower() not in key.lower():
            raise UsageError(
                f"image_key = {template!r} reads the same array of {self._path} for every split, so {split!r} would "
                "be the training data. Put {split} in the key, or use slices such as 'train[:80%]' and 'train[80%:]'."
            )
        return key

    def label_key(self, template: str, input_template: str, split: str, examples: int) -> str | None:
        """Returns the key of the split's labels, or None if the split is unlabelled.

        A missing key raises `UsageError`, unless it is the default key and no other array has one row per example.
        """
        key = template.replace("{split}", split)
        if key in self._keys:
            return key
        known = {input_template, *self.splits(input_template).values(), *self.splits(template).values()}
        if template != _LABEL_KEY or any(self._rows(other) == examples for other in self._keys if other not in known):
            raise self._missing(key, "label_key (None for no labels)")
        return None

    def groups(self, template: str | None, split: str, examples: int, rows: slice) -> list[str] | None:
        """Returns the group of each of `rows` as text."""
        usual = [f"{name}{plural}_{{split}}" for name in census.GROUP_NAMES for plural in ("", "s")]
        keys = [own.replace("{split}", split) for own in (usual if template is None else filter(None, [template]))]
        if template and keys[0] not in self._keys:
            raise self._missing(keys[0], "group_key")
        if not (key := next((key for key in keys if key in self._keys), None)):
            return None
        if (groups := self.read(key)).size != examples:
            raise UsageError(f"{self.where(key)} must have one group for each of the {examples:,} examples.")
        return list(map(str, groups.ravel()[rows].tolist()))

    def _rows(self, key: str) -> int | None:
        try:
            return len(self.read(key))
        except UsageError:
            return None

    def _missing(self, key: str, parameter: str) -> UsageError:
        return UsageError(
            f"{self._path} has no {key!r}: its arrays are {', '.join(self._keys) or 'none'}. "
            f"Set {parameter}.{suggest(key, self._keys)}"
        )
