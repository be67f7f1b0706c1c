"""A byte-level language model of Python's language reference, which ships with Python, from a tf.data pipeline."""

from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import expkit

LENGTH = 64


@expkit.register("dataset")
def reference_text(training: bool = True):
    """Gives pairs of a stretch of bytes and the same stretch one byte later. The last tenth is held out."""
    # Topics repeat each other's paragraphs, which would put training text into the held-out part.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = np.frombuffer(" ".join(" ".join(paragraphs).split()).encode(), np.uint8).astype(np.int32)
    cut = len(text) * 9 // 10
    pieces = tf.data.Dataset.from_tensor_slices(text[:cut] if training else text[cut:])
    pieces = pieces.batch(LENGTH + 1, drop_remainder=True).cache()
    if training:
        pieces = pieces.shuffle(10_000)
    return pieces.map(lambda piece: (piece[:-1], piece[1:]))


@expkit.register("model")
def causal_convnet(width: int = 64, depth: int = 4):
    """Residual convolutions that see only earlier bytes, and twice as far with each layer."""
    text = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(256, width)(text)
    for layer in range(depth):
        convolution = layers.Conv1D(width, 3, padding="causal", dilation_rate=2**layer, activation="relu")
        x += convolution(layers.LayerNormalization()(x))
    return keras.Model(text, layers.Dense(256, dtype="float32")(x))
