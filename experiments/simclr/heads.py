"""The projection head and the linear probe that SimCLR puts on an encoder."""

import keras

from expkit.models.layers import batch_norm
from expkit.vision.classifier import CLASSIFIER


def projection_head(x: keras.KerasTensor, layers: int, hidden_width: int, width: int) -> list[keras.KerasTensor]:
    """Returns the output of each layer. The last has no offset and no ReLU, and is float32 under any policy."""
    outputs = []
    for index in range(1, layers + 1):
        name, last = f"projection{index}", index == layers
        dtype = "float32" if last else None
        x = _dense(width if last else hidden_width, f"{name}_dense", use_bias=False, dtype=dtype)(x)
        x = batch_norm(f"{name}_bn", center=not last, dtype=dtype)(x)
        if not last:
            x = keras.layers.ReLU(name=f"{name}_relu")(x)
        outputs.append(x)
    return outputs


def linear_probe(features: keras.KerasTensor, classes: int) -> keras.KerasTensor:
    """Returns float32 logits, through which no gradient reaches `features`."""
    return _dense(classes, CLASSIFIER, use_bias=True, dtype="float32")(keras.ops.stop_gradient(features))


def _dense(width: int, name: str, *, use_bias: bool, dtype: str | None) -> keras.layers.Dense:
    # Each layer gets a new initializer, because a shared one gives identical weights to layers of the same shape.
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    return keras.layers.Dense(width, use_bias=use_bias, kernel_initializer=initializer, dtype=dtype, name=name)
