"""The heads on top of the encoder."""

import keras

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
