"""DenseNet-BC (Huang et al., 2017), for images and volumes."""

from collections.abc import Sequence
from typing import Literal

import keras

from expkit.models.layers import Dropout, activated, averaged, conv, dropped, pool, spatial_input
from expkit.parameters import PositiveInt
from expkit.registry import register

_LAYERS_PER_GROUP = {121: (6, 12, 24, 16), 169: (6, 12, 32, 32), 201: (6, 12, 48, 32), 264: (6, 12, 64, 48)}


@register("model")
def densenet(
    input_shape: Sequence[int | None],
    /,
    depth: Literal[121, 169, 201, 264] = 121,
    growth: PositiveInt = 32,
    dropout: Dropout = 0.0,
) -> keras.Model:
    """DenseNet-121 to DenseNet-264, ending in global average pooling.

    Args:
        growth: The growth rate: the number of channels that each layer adds.
        dropout: The dropout rate on each layer's new channels.
    """
    image = spatial_input(input_shape, "model.densenet")
    x = activated(conv(image, 2 * growth, 7, "stem_conv", stride=2), "stem")
    x = pool(x, 3, 2, "stem_pool", padded=True)
    for group, layers in enumerate(_LAYERS_PER_GROUP[depth], start=1):
        if group > 1:
            name = f"group{group}_transition"
            x = conv(activated(x, name), x.shape[-1] // 2, 1, f"{name}_conv")
            x = pool(x, 2, 2, f"{name}_pool", kind="Average")
        for layer in range(1, layers + 1):
            name = f"group{group}_layer{layer}"
            new = conv(activated(x, f"{name}_1"), 4 * growth, 1, f"{name}_1_conv")
            new = conv(activated(new, f"{name}_2"), growth, 3, f"{name}_2_conv")
            x = keras.layers.Concatenate(name=f"{name}_join")([x, dropped(new, dropout, f"{name}_dropout")])
    return keras.Model(image, averaged(activated(x, "final")), name="densenet")
