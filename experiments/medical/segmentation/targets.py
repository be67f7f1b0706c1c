"""What the network's outputs stand for: classes that exclude each other, or nnU-Net's overlapping regions."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.hdf5.files import MISSING
from expkit.losses import Loss, batch_mean


class Targets(abc.ABC):
    """Masks hold class indices: places in `values`, or one more than the last where a voxel is to be ignored.

    Attributes:
        values: The label of each class, from the background's 0.
        titles: The name of each class but the background.
        scored: The classes that make up each structure or region, by its name.
        width: The number of the network's outputs.
    """

    scored: dict[str, list[int]]
    width: int

    def __init__(self, scans: Mapping[str, Any]) -> None:
        self.values = [0, *(value for value, _ in scans["structures"])]
        self.titles = [name for _, name in scans["structures"]]

    @abc.abstractmethod
    def loss(self, loss: Loss, classes: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns this replica's scalar for `classes` [batch, x, y, z]."""

    @abc.abstractmethod
    def probabilities(self, logits: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def classes(self, probabilities: np.ndarray) -> np.ndarray: ...

    def _rows(self, table: np.ndarray, classes: tf.Tensor) -> tf.Tensor:
        """Returns each voxel's row of `table` [classes, width], and a row of -1 for those to ignore."""
        rows = np.vstack([table, np.full(table.shape[1], MISSING)]).astype(np.float32)
        return tf.gather(rows, tf.cast(classes, tf.int32))


class Exclusive(Targets):
    """A softmax over the background and the structures."""

    def __init__(self, scans: Mapping[str, Any]) -> None:
        super().__init__(scans)
        self.scored = {name.replace("/", "_"): [index] for index, (_, name) in enumerate(scans["structures"], 1)}
        self.width = len(self.values)

    def loss(self, loss: Loss, classes: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return batch_mean(loss(self._rows(np.eye(self.width), classes), logits))

    def probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(logits)

    def classes(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=-1)


class Regions(Targets):
    """A sigmoid for each region. Where several are likelier than not, the last one gives the label."""

    def __init__(self, scans: Mapping[str, Any]) -> None:
        super().__init__(scans)
        self.scored = {name.replace("/", "_"): list(map(self.values.index, own)) for name, own, _ in scans["regions"]}
        self.width = len(self.scored)
        self._written = [self.values.index(value) for _, _, value in scans["regions"]]

    def loss(self, loss: Loss, classes: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """A sigmoid is the softmax of its logit and 0, so any loss of masks compares a region with the rest."""
        losses = []
        for members, logit in zip(self.scored.values(), tf.unstack(logits, axis=-1), strict=True):
            inside = np.isin(range(len(self.values)), members)
            target = self._rows(np.column_stack([~inside, inside]), classes)
            losses.append(batch_mean(loss(target, tf.stack([tf.zeros_like(logit), logit], axis=-1))))
        return tf.add_n(losses) / len(losses)

    def probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(logits)

    def classes(self, probabilities: np.ndarray) -> np.ndarray:
        classes = np.zeros(probabilities.shape[:-1], np.uint8)
        for place, written in enumerate(self._written):
            classes[probabilities[..., place] > 0.5] = written
        return classes


def targets_of(scans: Mapping[str, Any]) -> Targets:
    return Regions(scans) if "regions" in scans else Exclusive(scans)
