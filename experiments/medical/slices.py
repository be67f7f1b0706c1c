"""Pictures of images and volumes, with masks laid over them."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from expkit.data.images.decoding import encode_png
from expkit.task import Metric

# For classes 1, 2 and so on, repeating. The palette of Okabe and Ito, which colour-blind readers can tell apart.
COLOURS = np.array([(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0)]) / 255
_SHOWN = 8


def fullest_slices(target: tf.Tensor, *others: tf.Tensor) -> list[tf.Tensor]:
    """Slices volumes along their last spatial axis where the one-hot `target` has the most foreground.

    Without foreground, the middle slice is taken. 2D images are returned unchanged.
    """
    if target.shape.rank == 4:
        return [target, *others]
    foreground = tf.reduce_sum(tf.nn.relu(target[..., 1:]), axis=[1, 2, 4])
    places = tf.argmax(foreground + 0.5 * tf.one_hot(target.shape[3] // 2, target.shape[3]), axis=1)
    return [tf.gather(volume, places, axis=3, batch_dims=1) for volume in (target, *others)]


def grey(image: tf.Tensor) -> tf.Tensor:
    """Returns the first channel, scaled to [0, 1], as [batch, height, width, 1]. A volume gives its middle slice."""
    plane = (image[:, :, :, image.shape[3] // 2] if image.shape.rank == 5 else image)[..., :1]
    plane -= tf.reduce_min(plane, axis=[1, 2], keepdims=True)
    return tf.math.divide_no_nan(plane, tf.reduce_max(plane, axis=[1, 2], keepdims=True))


def overlay(image: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Tints a 2D `image` by the likeliest class of `mask`, which is one-hot or logits. Class 0 stays grey."""
    classes = tf.argmax(mask, axis=-1)
    tint = tf.gather(tf.constant(COLOURS, tf.float32), (classes - 1) % len(COLOURS))
    return tf.where(classes[..., None] > 0, (grey(image) + tint) / 2, grey(image))


class Gallery(Metric):
    """Draws the first examples of a set in `<name>.png`. The rows are the image, its mask and the prediction."""

    def __init__(self, name: str) -> None:
        self._name, self.inputs = name, (f"{name}:picture",)
        self._pictures: list[np.ndarray] = []

    def measure(self, image: tf.Tensor, target: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        target, image, logits = fullest_slices(target, image, logits)
        rows = [tf.tile(grey(image), [1, 1, 1, 3]), overlay(image, target), overlay(image, logits)]
        return {self.inputs[0]: tf.cast(tf.round(255 * tf.concat(rows, axis=1)), tf.uint8)}

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        self._pictures += list(results[self.inputs[0]][: _SHOWN - len(self._pictures)].copy())

    def result(self) -> dict[str, float]:
        return {}

    def files(self) -> dict[str, bytes]:
        return {f"{self._name}.png": encode_png(np.concatenate(self._pictures, axis=1))}
