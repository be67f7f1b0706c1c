"""A small convolutional network for windows [batch, time, 3]."""

import keras

import expkit


@expkit.register("model")
def wrist_convnet(width: int = 16, kernel_size: int = 5, depth: int = 2, classes: int = 4) -> keras.Model:
    layers = []
    for _ in range(depth):
        layers += [keras.layers.Conv1D(width, kernel_size, activation="relu"), keras.layers.AveragePooling1D(2)]
    return keras.Sequential([*layers, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(classes, "softmax")])
