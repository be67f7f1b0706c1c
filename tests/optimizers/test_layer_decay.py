import keras
import numpy as np
import pytest

from expkit import UsageError
from expkit.optimizers.groups import Groups


def steps(names, groups, default=None):
    """Returns how far a gradient of 1 at a rate of 1 moves each layer."""
    layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=name) for name in names]
    model, optimizer = keras.Sequential([keras.Input([1]), *layers]), keras.optimizers.SGD(1.0)
    optimizer.build(model.weights)
    rates = [(layer, default) for layer in layers[:-1] if default]
    Groups(groups, model, rates).adjust(optimizer, model.weights)
    optimizer.apply([np.ones([1, 1], "float32")] * len(names), model.weights)
    return [-weight.numpy().item() for weight in model.weights]


def test_each_earlier_block_trains_slower():
    names = ["stem_conv", "block1_a", "block1_b", "block2_a", "classifier"]
    decay = {"match": ".", "layer_decay": 0.5}
    assert steps(names, [decay]) == [0.125, 0.25, 0.25, 0.5, 1]
    assert steps(names, [decay, {"match": "block2", "rate_multiplier": 4}], 0.5) == [0.0625, 0.125, 0.125, 2, 1]


def test_layers_without_a_depth_are_refused():
    with pytest.raises(UsageError, match="needs layers that are named by their depth"):
        steps(["first", "second"], [{"match": ".", "layer_decay": 0.5}])
