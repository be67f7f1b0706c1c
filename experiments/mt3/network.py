"""The heads on top of the encoder, and BYOL's loss on their outputs."""

import keras
import tensorflow as tf

from expkit.vision.classifier import CLASSIFIER


def head(x: keras.KerasTensor, hidden_width: int, width: int, name: str) -> keras.KerasTensor:
    """Applies a projector or a predictor: two dense layers with a ReLU between them, and no normalisation."""
    x = keras.layers.Dense(hidden_width, activation="relu", name=f"{name}_hidden")(x)
    return keras.layers.Dense(width, dtype=_full_precision(), name=f"{name}_output")(x)


def classifier(features: keras.KerasTensor, classes: int) -> keras.KerasTensor:
    return keras.layers.Dense(classes, dtype=_full_precision(), name=CLASSIFIER)(features)


def _full_precision() -> str:
    """Returns the variables' dtype, float32 under mixed precision. In 16 bits, cosines near 1 are too imprecise."""
    return keras.config.dtype_policy().variable_dtype


def byol_loss(predictions: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """BYOL's loss (Grill et al., 2020): 2 − 2 × cosine between each view's prediction and its partner's target.

    Both arguments are [2 × pairs, width]: all first views, then all second views. The two directions are summed and
    pairs are averaged, so the loss is from 0 to 8. No derivative of any order reaches `targets`.
    """
    first, second = tf.split(tf.stop_gradient(targets), 2)
    partners = tf.concat([second, first], axis=0)
    cosines = tf.reduce_sum(tf.math.l2_normalize(predictions, axis=1) * tf.math.l2_normalize(partners, axis=1), axis=1)
    return 2 * tf.reduce_mean(2 - 2 * cosines)
