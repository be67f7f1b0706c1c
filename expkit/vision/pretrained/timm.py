"""Reads ImageNet ResNets in the format of timm (PyTorch Image Models)."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from expkit.models.layers import activated, averaged, convolve
from expkit.models.resnet import residual_block
from expkit.vision.pretrained.hub import CONFIG, Files, Unreadable, Unscaled

# Variants such as resnetblur50 have the same tensors but compute a different function, so the name is checked.
_ARCHITECTURES = re.compile(r"(wide_)?resnet\d+(_2)?")
_KEYS = re.compile(r"(layer[1-4]\.\d+\.)?(conv[1-3]|bn[1-3]|downsample\.[01])\.\w+|fc\.\w+")
_VARIABLES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def layout(files: Files, given: Sequence[Sequence[float]] | None) -> dict[str, Any]:
    """Infers the depth and widths from the tensors. The `given` mean and standard deviation replace the config's."""
    config = files.settings(CONFIG)
    if not _ARCHITECTURES.fullmatch(architecture := str(config.get("architecture", "resnet18"))):
        raise Unreadable(f"is a {architecture} of timm")
    shapes = {key: tensor.shape for key, tensor in files.tensors().items()}
    if strangers := [key for key in shapes if not _KEYS.fullmatch(key)]:
        raise Unreadable(f"has {strangers[0]}" + ("" if config else f", and no {CONFIG} beside it"))

    def widths(group: int, block: int) -> list[int]:
        keys = (f"layer{group}.{block}.conv{index}.weight" for index in (1, 2, 3))
        return [shapes[key][0] for key in keys if key in shapes]

    groups = [
        list(itertools.takewhile(bool, (widths(group, block) for block in itertools.count()))) for group in (1, 2, 3, 4)
    ]
    if "conv1.weight" not in shapes or not all(groups) or min(map(len, itertools.chain(*groups))) < 2:
        raise Unreadable("lacks some of a ResNet's convolutions")
    inputs = config.get("pretrained_cfg", config)
    if not (given or {"mean", "std"} <= inputs.keys()):
        raise Unscaled(f"{CONFIG} with mean and std")
    mean, std = (np.broadcast_to(own, 3).tolist() for own in given) if given else (inputs["mean"], inputs["std"])
    return {
        "stem": shapes["conv1.weight"][0],
        "groups": groups,
        "size": inputs.get("input_size", (3, 224, 224))[1:],
        "mean": mean,
        "std": std,
    }


def network(x: keras.KerasTensor, layout: dict[str, Any]) -> keras.KerasTensor:
    """Applies the untrained ResNet to normalised images."""
    x = activated(convolve(x, layout["stem"], 7, 2, "stem_conv"), "stem")
    # PyTorch pads symmetrically, with minus infinity. After a ReLU, padding with zeros is equivalent.
    x = keras.layers.MaxPooling2D(3, 2, name="stem_pool")(keras.layers.ZeroPadding2D(1, name="stem_pool_pad")(x))
    for group, blocks in enumerate(layout["groups"], start=1):
        for block, widths in enumerate(blocks, start=1):
            stride = 2 if block == 1 and group > 1 else 1
            x = residual_block(x, widths, stride, stride > 1 or widths[-1] != x.shape[-1], f"group{group}_block{block}")
    return averaged(x, "final_avg_pool")


def take(tensors: dict[str, np.ndarray], network: keras.Model) -> list[np.ndarray | None]:
    """Removes the value of each of the network's weights from `tensors`, and returns them in Keras's layout."""
    values = [tensors.pop(_key(variable.path), None) for variable in network.weights]
    if strangers := [key for key in tensors if not key.startswith("fc.")]:
        raise Unreadable(f"has {strangers[0]}")
    return [value.transpose(2, 3, 1, 0) if value is not None and value.ndim == 4 else value for value in values]


def _key(path: str) -> str:
    """Returns timm's name for a variable, as in `layer2.0.downsample.1.bias` for `group2_block1_shortcut_bn/beta`."""
    layer, variable = path.split("/")[-2:]
    if block := re.fullmatch(r"group(\d)_block(\d+)_(\w+)", layer):
        part = {"shortcut_conv": "downsample.0", "shortcut_bn": "downsample.1"}.get(block[3], block[3])
        return f"layer{block[1]}.{int(block[2]) - 1}.{part}.{_VARIABLES[variable]}"
    return f"{layer.removeprefix('stem_')}1.{_VARIABLES[variable]}"
