import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from expkit.models.preactivation import preact_resnet


def test_it_has_26_layers_of_the_published_widths():
    kernels = [variable.shape[-1] for variable in preact_resnet((32, 32, 3)).weights if variable.name == "kernel"]
    assert kernels == [32] * 9 + [64] * 8 + [128] * 8 + [256]


def test_it_computes_what_numpy_does():
    keras.utils.set_random_seed(0)
    model, rng = preact_resnet((8, 8, 3), units=2, width=4, groups=2, features=9), np.random.default_rng(0)
    model.set_weights([value + rng.normal(0, 0.1, value.shape) for value in model.get_weights()])
    weights = {variable.path: variable.numpy() for variable in model.weights}

    def conv(x, name, stride=1):
        padding = (1, 1) if stride == 1 else (0, 1)
        windows = sliding_window_view(np.pad(x, [(0, 0), padding, padding, (0, 0)]), (3, 3), axis=(1, 2))
        x = np.einsum("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], weights[f"{name}/kernel"])
        return x if name == "stem_conv" else x + weights[f"{name}/bias"]

    def activate(x, name):
        groups = x.reshape(*x.shape[:3], 2, -1)
        groups = (groups - groups.mean((1, 2, 4), keepdims=True)) / np.sqrt(groups.var((1, 2, 4), keepdims=True) + 1e-3)
        return (groups.reshape(x.shape) * weights[f"{name}_gn/gamma"] + weights[f"{name}_gn/beta"]).clip(0)

    images = rng.random((2, 8, 8, 3))
    x = conv(images, "stem_conv")
    for stage, unit, stride in [(1, 1, 1), (1, 2, 1), (2, 1, 2), (2, 2, 1), (3, 1, 2), (3, 2, 1)]:
        name = f"group{stage}_block{unit}"
        activated = activate(x, f"{name}_pre1")
        if (stage, unit) == (1, 1):
            x = activated
        elif stride == 2:
            x = (x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]) / 4
            x = np.pad(x, [(0, 0)] * 3 + [(x.shape[-1] // 2,) * 2])
        x = x + conv(activate(conv(activated, f"{name}_conv1", stride), f"{name}_pre2"), f"{name}_conv2")
    expected = (activate(x, "final").mean((1, 2)) @ weights["final_dense/kernel"]).clip(0)
    assert expected.any()
    np.testing.assert_allclose(model(images), expected, atol=1e-4)
