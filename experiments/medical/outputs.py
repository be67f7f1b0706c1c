"""Infers the kind of each label from the data, and converts labels to the format that losses and scores take."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import tensorflow as tf

from expkit.data.hdf5.files import INPUT, LABEL, MISSING
from expkit.data.scans.source import FACTS
from expkit.data.source import DataInfo
from expkit.errors import UsageError, suggest
from expkit.statistics.head import Head

Kind = Literal["class", "mask", "survival", "values"]
Shape = tuple[int, ...]

# A label with more distinct integer values than this is not assumed to hold classes: it could be ages or grey levels.
_MOST_EVIDENT_CLASSES = 20


@dataclasses.dataclass(frozen=True)
class Output:
    """One label, and the model's output of the same name.

    Attributes:
        space: The spatial shape of a mask or an image. Empty for other outputs.
        width: The size of the last axis of the model's output.
        classes: How each class is represented in the files: by its value, or by its index if the label is one-hot.
        counts: The number of examples, or mask positions, of each class in the training split.
        missing: Whether this label is missing anywhere in the training split.
        names: The text that each class stands for, if the label came from a column of text.
        missing_is_nan: Whether a missing target is NaN, so that -1 is a number. That holds for the values of scans.
    """

    name: str
    kind: Kind
    space: Shape
    width: int
    one_hot: bool
    classes: tuple[int, ...]
    counts: tuple[int, ...]
    missing: bool
    names: tuple[str, ...] = ()
    missing_is_nan: bool = False

    @property
    def titles(self) -> tuple[str, ...] | tuple[int, ...]:
        """What to call each class in a table."""
        return self.names or self.classes

    @property
    def key(self) -> str:
        return LABEL + self.name

    @property
    def shape(self) -> Shape:
        return (*self.space, self.width)

    @property
    def head(self) -> Head | None:
        """The output's `Head`, or None for masks, pictures and survival."""
        name = identifier(self.name)
        if self.kind == "class":
            return Head("class", tuple(map(str, self.titles)), name, f"{self.name}_", codes=self.classes)
        if self.kind == "values" and not self.space:
            places = tuple(map(str, range(self.width)))
            return Head("values", places, name, f"{self.name}_", columns=tuple(f"{name}_values_{at}" for at in places))
        return None

    def target(self, stored: tf.Tensor) -> tf.Tensor:
        """Converts a batch of stored labels to the format that `Loss` describes. An unknown class becomes all zeros."""
        if self.one_hot or self.kind == "survival":
            return stored
        if not self.classes:
            return tf.reshape(stored, [-1, *self.shape])
        values = tf.reshape(stored, [-1, *self.space, 1])
        one_hot = tf.cast(tf.equal(values, tf.constant(self.classes, tf.float32)), tf.float32)
        return tf.where(tf.equal(values, MISSING) | tf.math.is_nan(values), float(MISSING), one_hot)

    def labelled(self, target: tf.Tensor) -> tf.Tensor:
        """Returns float32 [batch]: 1 for an example that has this label, even if only for part of a mask."""
        known = tf.reduce_all if self.kind == "survival" else tf.reduce_any
        is_known = ~tf.math.is_nan(target) if self.missing_is_nan else tf.not_equal(target, MISSING)
        return tf.cast(known(is_known, list(range(1, target.shape.rank))), tf.float32)

    def __str__(self) -> str:
        classes = f", classes {list(self.titles)}" if self.classes else ""
        return f"{self.name} ({self.kind}{classes})"


def input_shapes(data: DataInfo) -> dict[str, Shape]:
    """Returns the shape of each input, in the order of their names."""
    shapes = {
        key.removeprefix(INPUT): tuple(data.features[key].shape)
        for key in sorted(data.features)
        if key.startswith(INPUT)
    }
    if not shapes or "labels" not in data.facts:
        raise UsageError("task.medical needs the inputs and labels that @dataset.hdf5 or @dataset.nifti gives.")
    return shapes


def outputs_of(data: DataInfo, kinds: Mapping[str, Kind]) -> list[Output]:
    """Returns the outputs in the order of their names. `kinds` overrides what the data suggests."""
    spaces = {shape[:-1] for shape in input_shapes(data).values() if len(shape) > 2}
    labels = data.facts["labels"]
    require_known(kinds, labels, "task.medical.kinds")
    return [
        _output(
            name, tuple(data.features[LABEL + name].shape), labels[name], spaces, kinds.get(name), FACTS in data.facts
        )
        for name in sorted(labels)
    ]


def require_known(names: Collection[str], known: Collection[str], setting: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(
                f"{setting}: there is no output {name!r}.{suggest(name, known)} There are: {', '.join(sorted(known))}."
            )


def identifier(name: str) -> str:
    """Converts `name` to a form that TensorFlow accepts as the name of a layer or an argument."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return plain if plain[0].isalpha() else f"x{plain}"


def _output(
    name: str, shape: Shape, facts: dict[str, Any], spaces: set[Shape], kind: Kind | None, of_scans: bool
) -> Output:
    one_hot, classes = facts["one_hot"], facts["classes"]
    lacks_channels = not one_hot and shape[:-1] not in spaces and (shape in spaces or len(shape) in (0, 2))
    space, channels = (shape, 1) if lacks_channels else (shape[:-1], shape[-1])
    categorical: Kind = "mask" if space else "class"
    countable = one_hot or (classes is not None and channels == 1)
    fits = {categorical: countable, "survival": facts["times"] and not one_hot, "values": not one_hot}
    possible = [option for option, fit in fits.items() if fit]
    few = classes is not None and len(classes) <= _MOST_EVIDENT_CLASSES
    if kind is None:
        if one_hot or (countable and few):
            kind = categorical
        elif facts["times"] and not few:
            kind = "survival"
        elif classes is None and (space or channels == 1):
            kind = "values"
        else:
            advice = f" If it is a stack of {channels} labels, set dataset.hdf5.separate = [{name!r}]."
            stack = advice if channels > 1 else ""
            raise UsageError(
                f"The data does not show what /label/{name} is. Set task.medical.kinds = {{{name!r}: ...}} to "
                f"{' or '.join(map(repr, possible))}.{stack}"
            )
    elif kind not in possible:
        raise UsageError(
            f"task.medical.kinds: /label/{name}, of shape {list(shape)}, does not hold what {kind!r} needs. "
            f"It can be {' or '.join(map(repr, possible))}."
        )
    if kind != categorical:
        width, missing_is_nan = (1, False) if kind == "survival" else (channels, of_scans)
        return Output(name, kind, space, width, False, (), (), facts["missing"], missing_is_nan=missing_is_nan)
    counts = dict(zip(classes, facts["counts"], strict=True))
    if len(counts) < 2:
        raise UsageError(f"/label/{name} needs two classes or more, and all the files together have {classes}.")
    names = tuple(facts.get("names", ()))
    return Output(
        name, kind, space, len(counts), one_hot, tuple(counts), tuple(counts.values()), facts["missing"], names
    )
