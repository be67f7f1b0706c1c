"""Pads examples of varying length into a batch, and finds out how a user's own batches were padded."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# A value that fills only one position in each row could be the rows' own last value, unless it does so this often.
_ENOUGH_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Padding:
    """How examples are brought to the size of the largest in their batch.

    Attributes:
        values: What fills a feature, by its name. The default is 0, or '' for text.
        in_front: Whether a sequence is filled before its start, and not after its end.
    """

    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    in_front: bool = False

    def batches(self, examples: tf.data.Dataset, size: int) -> tf.data.Dataset:
        """Returns padded batches of `size` examples. The last may be smaller."""
        specs = examples.element_spec
        turned = [name for name, spec in specs.items() if self.in_front and is_sequence(spec)]

        def reverse(features: dict[str, tf.Tensor], axis: int) -> dict[str, tf.Tensor]:
            return features | {name: tf.reverse(features[name], [axis]) for name in turned}

        values = {
            name: tf.constant(self._value(name, spec.dtype.as_numpy_dtype), spec.dtype) for name, spec in specs.items()
        }
        batches = examples.map(lambda example: reverse(example, 0)).padded_batch(size, padding_values=values)
        return batches.map(lambda batch: reverse(batch, 1))

    def stripped(self, name: str, sequence: np.ndarray) -> np.ndarray:
        """Returns one example's feature [length, ...] without its padding, but with at least one position."""
        turn = -1 if self.in_front else 1
        filled = _filled(sequence[::turn], self._value(name, sequence.dtype))
        return sequence[::turn][: max(1, len(sequence) - _final_run(filled))][::turn]

    def _value(self, name: str, dtype: Any) -> Any:
        if np.dtype(dtype).kind in "OS":
            return tf.compat.as_bytes(self.values.get(name, ""))
        return np.array(self.values.get(name, 0)).astype(dtype)


def is_sequence(spec: tf.TensorSpec) -> bool:
    """Whether a feature of one example varies along its first axis alone."""
    return bool(spec.shape.rank) and spec.shape[0] is None and spec.shape[1:].is_fully_defined()


def vary(specs: Mapping[str, tf.TensorSpec]) -> bool:
    return not all(spec.shape.is_fully_defined() for spec in specs.values())


def infer(rows: Mapping[str, Sequence[np.ndarray]]) -> Padding:
    """Takes some rows of padded batches for each feature. A feature that shows no padding gets no value."""
    sides = ({name: _padding_of([row[::turn] for row in own]) for name, own in rows.items()} for turn in (1, -1))
    behind, in_front = ({name: value for name, value in side.items() if value is not None} for side in sides)
    return Padding(in_front, in_front=True) if len(in_front) > len(behind) else Padding(behind)


def _padding_of(rows: Sequence[np.ndarray]) -> Any:
    """Returns the value that pads these rows at their end, or None.

    No other value ever follows a padding value, and rows of one length have different amounts of it. The ones of an
    attention mask are like that from the other end, but they fill the longest row of each batch.
    """
    rows = [row for row in rows if row.size]
    for value, count in collections.Counter(row.flat[-1] for row in rows).most_common(_ENOUGH_ROWS):
        filled = [_filled(row, value) for row in rows]
        runs, lengths = np.array(list(map(_final_run, filled))), np.array(list(map(len, rows)))
        only_ends = runs.sum() == sum(map(np.sum, filled))
        varies = len(set(zip(lengths, runs, strict=True))) > len(set(lengths))
        fills_longest = 2 * len(set(lengths[runs == lengths])) > len(set(lengths))
        if only_ends and varies and not fills_longest and (count >= _ENOUGH_ROWS or runs.max() > 1):
            return value
    return None


def _filled(sequence: np.ndarray, value: Any) -> np.ndarray:
    """Returns for each position whether it holds nothing but `value`."""
    equal = sequence != sequence if value != value else sequence == np.array(value, sequence.dtype)  # It may be NaN.
    return equal.all(axis=tuple(range(1, sequence.ndim)))


def _final_run(flags: np.ndarray) -> int:
    return int(np.logical_and.accumulate(flags[::-1]).sum())
