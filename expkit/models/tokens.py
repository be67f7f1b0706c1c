"""The layers of a vision transformer that Keras lacks. Tokens are [batch, count, width]."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


@keras.saving.register_keras_serializable("expkit")
class Tokens(keras.Layer):
    """Turns patches [batch, rows, columns, width] into a class token and a token for each, and adds their positions.

    The position embedding is stored for `grid`, (rows, columns), and is resized to the grid of each input.
    """

    def __init__(self, grid: Sequence[int], **options: Any) -> None:
        super().__init__(**options)
        self.grid = tuple(grid)

    def build(self, input_shape: Sequence[int]) -> None:
        width, count = input_shape[-1], 1 + math.prod(self.grid)
        # Both are stored as vectors, which the optimizers leave out of weight decay, as is usual for them.
        self.class_token = self.add_weight([width], small_normal(), name="class_token")
        self.positions = self.add_weight([count * width], small_normal(), name="positions", autocast=False)

    def call(self, patches: tf.Tensor) -> tf.Tensor:
        _, rows, columns, width = patches.shape
        positions = tf.reshape(self.positions, [-1, width])
        of_patches = positions[1:]
        if (rows, columns) != self.grid:
            down, across = (
                tf.constant(_bicubic(*s), positions.dtype) for s in zip(self.grid, (rows, columns), strict=True)
            )
            taller = tf.reshape(down @ tf.reshape(of_patches, [self.grid[0], -1]), [rows, -1, width])
            of_patches = tf.reshape(across[None] @ taller, [-1, width])
        tokens = tf.reshape(patches, [-1, rows * columns, width]) + tf.cast(of_patches, patches.dtype)
        first = tf.zeros_like(tokens[:, :1]) + self.class_token + tf.cast(positions[0], patches.dtype)
        return tf.concat([first, tokens], axis=1)

    def compute_output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        batch, rows, columns, width = input_shape
        return batch, 1 + rows * columns, width

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"grid": self.grid}


@keras.saving.register_keras_serializable("expkit")
class Attend(keras.Layer):
    """Scaled dot-product attention, from tokens that hold the queries, keys and values of all heads side by side.

    Keras's own attention layer is made of einsums, which are slower on a CPU than these matrix products.
    """

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        count, width = tokens.shape[1], tokens.shape[2] // 3
        depth = width // self.heads
        by_head = tf.transpose(tf.reshape(tokens, [-1, count, 3 * self.heads, depth]), [0, 2, 1, 3])
        queries, keys, values = tf.split(by_head, 3, axis=1)
        attended = tf.nn.softmax(tf.matmul(queries * depth**-0.5, keys, transpose_b=True)) @ values
        return tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, count, width])

    def compute_output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        return *input_shape[:2], input_shape[2] // 3

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"heads": self.heads}


@keras.saving.register_keras_serializable("expkit")
class LayerScale(keras.Layer):
    """Multiplies each channel by a learnt factor (Touvron et al., 2021)."""

    def __init__(self, initial: float, **options: Any) -> None:
        super().__init__(**options)
        self.initial = initial

    def build(self, input_shape: Sequence[int]) -> None:
        self.gamma = self.add_weight([input_shape[-1]], keras.initializers.Constant(self.initial), name="gamma")

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return tokens * self.gamma

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"initial": self.initial}


def small_normal() -> keras.Initializer:
    return keras.initializers.TruncatedNormal(stddev=0.02)


def _bicubic(inputs: int, outputs: int) -> np.ndarray:
    """Returns [outputs, inputs], which resizes as PyTorch does: Keys's kernel with a = -0.75, and repeated borders."""
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    distance = np.abs(taps - centres)
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    sources = np.eye(inputs)[np.clip(taps, 0, inputs - 1).astype(int)]
    return (np.where(distance <= 1, near, far)[:, :, None] * sources).sum(axis=1)
