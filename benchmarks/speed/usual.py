"""SimCLR's views as most TensorFlow scripts draw them: one example at a time, with `tf.image` in `tf.data`."""

import functools
from collections.abc import Callable

import tensorflow as tf


def pairs(examples: tf.data.Dataset, side: int, strength: float, blur: bool, batch_size: int) -> tf.data.Dataset:
    """From (uint8 image, label) to batches of (first views, second views, labels)."""

    def both(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return _view(image, side, strength, blur), _view(image, side, strength, blur), label

    views = examples.map(both, num_parallel_calls=tf.data.AUTOTUNE)
    return views.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def _view(image: tf.Tensor, side: int, strength: float, blur: bool) -> tf.Tensor:
    whole = tf.constant([[[0.0, 0.0, 1.0, 1.0]]])
    corner, size, _ = tf.image.sample_distorted_bounding_box(tf.shape(image), whole, area_range=(0.08, 1.0))
    crop = tf.ensure_shape(tf.slice(image, corner, size), [None, None, 3])
    view = tf.image.random_flip_left_right(tf.image.resize(crop, (side, side), "bicubic") / 255)
    view = _sometimes(0.8, functools.partial(_jitter, strength=strength), view)
    view = _sometimes(0.2, lambda view: tf.tile(tf.image.rgb_to_grayscale(view), [1, 1, 3]), view)
    if blur:
        view = _sometimes(0.5, functools.partial(_blur, radius=side // 20), view)
    return tf.clip_by_value(tf.ensure_shape(view, [side, side, 3]), 0.0, 1.0)


def _sometimes(probability: float, change: Callable[[tf.Tensor], tf.Tensor], view: tf.Tensor) -> tf.Tensor:
    return tf.cond(tf.random.uniform([]) < probability, lambda: change(view), lambda: view)


def _jitter(view: tf.Tensor, strength: float) -> tf.Tensor:
    low, high = 1 - 0.8 * strength, 1 + 0.8 * strength
    changes = [
        lambda view: view * tf.random.uniform([], low, high),
        lambda view: tf.image.random_contrast(view, low, high),
        lambda view: tf.image.random_saturation(view, low, high),
        lambda view: tf.image.random_hue(view, 0.2 * strength),
    ]
    for choice in tf.unstack(tf.random.shuffle(tf.range(4))):
        view = tf.clip_by_value(tf.switch_case(choice, [functools.partial(change, view) for change in changes]), 0, 1)
    return view


def _blur(view: tf.Tensor, radius: int) -> tf.Tensor:
    bell = tf.nn.softmax(-0.5 * (tf.range(-radius, radius + 1.0) / tf.random.uniform([], 0.1, 2.0)) ** 2)
    column = tf.tile(bell[:, None, None, None], [1, 1, 3, 1])
    view = tf.nn.depthwise_conv2d(view[None], column, [1, 1, 1, 1], "SAME")
    return tf.nn.depthwise_conv2d(view, tf.transpose(column, [1, 0, 2, 3]), [1, 1, 1, 1], "SAME")[0]
