"""Layers that convert images in [0, 1] to the input scaling that a pretrained network expects."""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

import keras
import numpy as np

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# 'torch' standardises by ImageNet's mean and standard deviation. 'caffe' is BGR from 0 to 255, minus ImageNet's mean.
Scaling = Literal["0..1", "0..255", "-1..1", "torch", "caffe"]

MEAN_AND_STD: dict[Scaling, tuple[Sequence[float], Sequence[float]]] = {
    "0..1": ([0.0], [1.0]),
    "0..255": ([0.0], [1 / 255]),
    "-1..1": ([0.5], [0.5]),
    "torch": (IMAGENET_MEAN, IMAGENET_STD),
    "caffe": ([103.939 / 255, 116.779 / 255, 123.68 / 255], [1 / 255] * 3),
}


def standardise(image: keras.KerasTensor, mean: Sequence[float], std: Sequence[float]) -> keras.KerasTensor:
    """Returns (image - mean) / std, with one value of each or one per channel."""
    scale = [1 / deviation for deviation in std]
    offset = [-centre / deviation for centre, deviation in zip(mean, std, strict=True)]
    return keras.layers.Rescaling(scale, offset, dtype="float32", name="input_scaling")(image)


def apply(image: keras.KerasTensor, scaling: Scaling) -> keras.KerasTensor:
    return standardise(keras.ops.flip(image, -1) if scaling == "caffe" else image, *MEAN_AND_STD[scaling])


def identify(preprocess: Callable[[np.ndarray], np.ndarray]) -> Scaling | None:
    """Returns the scaling that is equivalent to `preprocess`, which takes pixels from 0 to 255, or None if none is."""
    pixels = np.array([[[[0, 60, 200], [255, 130, 10]]]], np.float32)
    wanted = preprocess(pixels.copy())
    for scaling in get_args(Scaling):
        mean, std = MEAN_AND_STD[scaling]
        if np.allclose((pixels[..., :: -1 if scaling == "caffe" else 1] / 255 - mean) / std, wanted, atol=1e-3):
            return scaling
    return None
