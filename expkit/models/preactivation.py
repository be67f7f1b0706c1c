"""The pre-activation ResNet (He et al., 2016) with group normalisation, in the variant that MT3 uses."""

from collections.abc import Sequence

import keras

from expkit.errors import UsageError
from expkit.models.layers import image_input
from expkit.parameters import PositiveInt
from expkit.registry import register


@register("model")
def preact_resnet(
    input_shape: Sequence[int | None],
    /,
    units: PositiveInt = 4,
    width: PositiveInt = 32,
    groups: PositiveInt = 16,
    features: PositiveInt = 256,
) -> keras.Model:
    """MT3's pre-activation ResNet-26 for small images, ending in a dense layer with ReLU.

    It uses group normalisation, so it has no moving statistics.

    Args:
        units: The number of residual blocks in each of the three stages. The depth is 6 × units + 2.
        width: The number of channels in the stem and the first stage. Each later stage doubles it and halves the
            resolution.
        groups: The number of groups in group normalisation.
        features: The number of output features.
    """
    if width % groups or width % 2:
        raise UsageError(f"model.preact_resnet.width ({width}) must be even, and a multiple of groups ({groups}).")
    image = image_input(input_shape, "model.preact_resnet")
    x = keras.layers.Conv2D(width, 3, padding="same", use_bias=False, name="stem_conv")(image)
    for stage in range(3):
        for unit in range(units):
            name, stride = f"group{stage + 1}_block{unit + 1}", 2 if stage and not unit else 1
            activated = _activate(x, groups, f"{name}_pre1")
            shortcut = _widen(x, name) if stride > 1 else x if stage or unit else activated
            x = keras.layers.Conv2D(width << stage, 3, stride, "same", name=f"{name}_conv1")(activated)
            x = _activate(x, groups, f"{name}_pre2")
            x = keras.layers.Conv2D(width << stage, 3, 1, "same", name=f"{name}_conv2")(x)
            x = keras.layers.Add(name=f"{name}_add")([x, shortcut])
    x = keras.layers.GlobalAveragePooling2D(name="final_avg_pool")(_activate(x, groups, "final"))
    x = keras.layers.Dense(features, activation="relu", use_bias=False, name="final_dense")(x)
    return keras.Model(image, keras.layers.Identity(dtype="float32", name="features")(x), name="preact_resnet")


def _activate(x: keras.KerasTensor, groups: int, name: str) -> keras.KerasTensor:
    x = keras.layers.GroupNormalization(groups, epsilon=1e-3, name=f"{name}_gn")(x)
    return keras.layers.ReLU(name=f"{name}_relu")(x)


def _widen(x: keras.KerasTensor, name: str) -> keras.KerasTensor:
    """Halves the resolution by average pooling, and doubles the channels by zero-padding them on both sides."""
    x = keras.layers.AveragePooling2D(2, padding="same", name=f"{name}_shortcut_pool")(x)
    # With "channels_first", the layer treats the last axis as the width, so it pads the channels.
    padding = (0, x.shape[-1] // 2)
    return keras.layers.ZeroPadding2D(padding, data_format="channels_first", name=f"{name}_shortcut_pad")(x)
