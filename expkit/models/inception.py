"""Inception-ResNet-v2 (Szegedy et al., 2017), for images and volumes."""

from collections.abc import Sequence

import keras

from expkit.models.layers import (
    Dropout,
    WidthMultiplier,
    activated,
    averaged,
    conv,
    dropped,
    pool,
    pooling,
    spatial_input,
)
from expkit.parameters import PositiveInt
from expkit.registry import register

# A sequence of convolutions, each given as (channels, kernel size).
_Branch = Sequence[tuple[int, int | tuple[int, ...]]]


@register("model")
def inception_resnet(
    input_shape: Sequence[int | None],
    /,
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt] = (10, 20, 10),
    width_multiplier: WidthMultiplier = 1.0,
    dropout: Dropout = 0.0,
) -> keras.Model:
    """Inception-ResNet-v2 for images or volumes, ending in global average pooling.

    A factorised convolution has one factor for each spatial axis.

    Args:
        blocks: The numbers of Inception-ResNet blocks of types A, B and C.
        width_multiplier: Scales the number of channels in every layer.
        dropout: The dropout rate on the last feature maps, before pooling.
    """
    image = spatial_input(input_shape, "model.inception_resnet")
    rank, net = len(input_shape) - 1, _Builder(width_multiplier)

    def factorised(first: int, step: int, size: int) -> _Branch:
        sizes = [tuple(size if axis == long else 1 for axis in range(rank)) for long in reversed(range(rank))]
        return [(first, 1), *((first + step * min(place, 2), own) for place, own in enumerate(sizes, start=1))]

    x = net.unit(image, 32, 3, "stem1", stride=2, padded=False)
    x = net.unit(net.unit(x, 32, 3, "stem2", padded=False), 64, 3, "stem3")
    x = net.unit(pool(x, 3, 2, "stem3_pool"), 80, 1, "stem4")
    x = pool(net.unit(x, 192, 3, "stem5", padded=False), 3, 2, "stem5_pool")
    branches = net.branches(x, [[(96, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)]], "mixed")
    smoothed = net.unit(_smoothed(x), 64, 1, "mixed_pooled")
    x = keras.layers.Concatenate(name="mixed_join")([*branches, smoothed])

    for block in range(1, blocks[0] + 1):
        x = net.residual(x, [[(32, 1)], [(32, 1), (32, 3)], [(32, 1), (48, 3), (64, 3)]], 0.17, f"a{block}")
    x = net.reduction(x, [[], [(256, 1), (256, 3)]], [384, 384], "reduction_a")
    for block in range(1, blocks[1] + 1):
        x = net.residual(x, [[(192, 1)], factorised(128, 32, 7)], 0.1, f"b{block}")
    x = net.reduction(x, [[(256, 1)], [(256, 1)], [(256, 1), (288, 3)]], [384, 288, 320], "reduction_b")
    for block in range(1, blocks[2] + 1):
        x = net.residual(x, [[(192, 1)], factorised(192, 32, 3)], None if block == blocks[2] else 0.2, f"c{block}")
    x = dropped(net.unit(x, 1536, 1, "final"), dropout, "final_dropout")
    return keras.Model(image, averaged(x), name="inception_resnet")


def _smoothed(x: keras.KerasTensor) -> keras.KerasTensor:
    # TensorFlow cannot average-pool a volume with a window that is longer than the volume's side.
    sizes = [min(3, side or 3) for side in x.shape[1:-1]]
    return pooling("Average", x, sizes, 1, "same", "mixed_pool")


class _Builder:
    def __init__(self, width_multiplier: float) -> None:
        self._width_multiplier = width_multiplier

    def unit(
        self,
        x: keras.KerasTensor,
        width: int,
        size: int | tuple[int, ...],
        name: str,
        stride: int = 1,
        padded: bool = True,
    ) -> keras.KerasTensor:
        x = conv(x, round(width * self._width_multiplier), size, f"{name}_conv", stride=stride, padded=padded)
        return activated(x, name, scale=False)

    def branches(self, x: keras.KerasTensor, plans: Sequence[_Branch], name: str) -> list[keras.KerasTensor]:
        ends = [x] * len(plans)
        for branch, plan in enumerate(plans):
            for place, (width, size) in enumerate(plan, start=1):
                ends[branch] = self.unit(ends[branch], width, size, f"{name}_branch{branch + 1}_{place}")
        return ends

    def residual(
        self, x: keras.KerasTensor, plans: Sequence[_Branch], scale: float | None, name: str
    ) -> keras.KerasTensor:
        """Applies a residual block. If `scale` is None, the residual is not scaled and no ReLU follows."""
        joined = keras.layers.Concatenate(name=f"{name}_join")(self.branches(x, plans, name))
        change = conv(joined, x.shape[-1], 1, f"{name}_conv", bias=True)
        if scale is None:
            return keras.layers.Add(name=f"{name}_add")([x, change])
        x = keras.layers.Add(name=f"{name}_add")([x, keras.layers.Rescaling(scale, name=f"{name}_scale")(change)])
        return keras.layers.ReLU(name=f"{name}_relu")(x)

    def reduction(
        self, x: keras.KerasTensor, plans: Sequence[_Branch], widths: Sequence[int], name: str
    ) -> keras.KerasTensor:
        """Applies a reduction block. Each branch ends in a strided convolution with its entry of `widths`."""
        ends = [
            self.unit(end, width, 3, f"{name}_branch{branch}_last", stride=2, padded=False)
            for branch, (end, width) in enumerate(zip(self.branches(x, plans, name), widths, strict=True), start=1)
        ]
        return keras.layers.Concatenate(name=f"{name}_join")([*ends, pool(x, 3, 2, f"{name}_pool")])
