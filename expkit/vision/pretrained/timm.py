"""Pretrained ImageNet ResNets in the safetensors format of timm (PyTorch Image Models)."""

import functools
import importlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from expkit import remembered
from expkit.augment.geometry import Size
from expkit.errors import UsageError
from expkit.models.layers import batch_norm, convolve
from expkit.models.resnet import residual_block
from expkit.registry import register
from expkit.vision.pretrained import scaling
from expkit.vision.pretrained.source import Pretrained, Weights, sha256

_WEIGHTS = "model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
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


@register("model", "timm_resnet")
class TimmResnet(Pretrained):
    """A plain or wide ResNet with timm's weights, for task.classification.pretrained.

    The depth and widths are inferred from the tensors. The input size, mean and standard deviation are read from the
    config.json next to the weights, and default to ImageNet's.

    Args:
        weights: A Hugging Face model name, optionally with `@revision`; a .safetensors file; or a folder that contains
            model.safetensors.
        exclude: Regular expressions. Variables whose path matches one are not loaded, and keep their initial values.
    """

    selector = "model.timm_resnet"

    def __init__(self, weights: str = "timm/resnet18.a1_in1k", exclude: Sequence[str] = ()) -> None:
        super().__init__(exclude)
        self._weights = weights

    @property
    def size(self) -> Size:
        return tuple(self._layout["size"])

    def network(self, size: Size) -> keras.Model:
        layout = self._layout
        image = keras.Input((*size, len(layout["mean"])), name="image")
        x = scaling.standardise(image, layout["mean"], layout["std"])
        x = keras.layers.ReLU(name="stem_relu")(batch_norm("stem_bn")(convolve(x, layout["stem"], 7, 2, "stem_conv")))
        # PyTorch pads symmetrically, with minus infinity. After a ReLU, padding with zeros is equivalent.
        x = keras.layers.MaxPooling2D(3, 2, name="stem_pool")(keras.layers.ZeroPadding2D(1, name="stem_pool_pad")(x))
        for group, blocks in enumerate(layout["groups"], start=1):
            for block, widths in enumerate(blocks, start=1):
                stride = 2 if block == 1 and group > 1 else 1
                x = residual_block(
                    x, widths, stride, stride > 1 or widths[-1] != x.shape[-1], f"group{group}_block{block}"
                )
        features = keras.layers.GlobalAveragePooling2D(dtype="float32", name="final_avg_pool")(x)
        return keras.Model(image, features, name="timm_resnet")

    def read(self, network: keras.Model) -> Weights:
        tensors = self._tensors()
        values = [tensors.pop(_key(variable.path), None) for variable in network.weights]
        if strangers := [key for key in tensors if not key.startswith("fc.")]:
            raise self._unsupported(f"has {strangers[0]}")
        return Weights(
            values=[
                value.transpose(2, 3, 1, 0) if value is not None and value.ndim == 4 else value for value in values
            ],
            unused=[key.replace(".", "/") for key in tensors],
            description=self._weights,
            record={"weights": self._weights, "file": str(self._file), "sha256": sha256(self._file)},
        )

    @functools.cached_property
    def _layout(self) -> dict[str, Any]:
        return remembered(self.selector, self._inspect)

    def _inspect(self) -> dict[str, Any]:
        config = self._config()
        if not _ARCHITECTURES.fullmatch(architecture := config.get("architecture", "resnet18")):
            raise self._unsupported(f"is a {architecture}")
        shapes = {key: tensor.shape for key, tensor in self._tensors().items()}
        if strangers := [key for key in shapes if not _KEYS.fullmatch(key)]:
            raise self._unsupported(f"has {strangers[0]}")

        def widths(group: int, block: int) -> list[int]:
            keys = (f"layer{group}.{block}.conv{index}.weight" for index in (1, 2, 3))
            return [shapes[key][0] for key in keys if key in shapes]

        groups = [
            list(itertools.takewhile(bool, (widths(group, block) for block in itertools.count())))
            for group in (1, 2, 3, 4)
        ]
        if "conv1.weight" not in shapes or not all(groups) or min(map(len, itertools.chain(*groups))) < 2:
            raise self._unsupported("lacks some of their convolutions")
        inputs = config.get("pretrained_cfg", config)
        return {
            "stem": shapes["conv1.weight"][0],
            "groups": groups,
            "size": inputs.get("input_size", (3, 224, 224))[1:],
            "mean": inputs.get("mean", scaling.IMAGENET_MEAN),
            "std": inputs.get("std", scaling.IMAGENET_STD),
        }

    def _config(self) -> dict[str, Any]:
        path = self._file.with_name("config.json")
        try:
            config = json.loads(path.read_text("utf-8")) if path.exists() else {}
        except ValueError as error:
            raise UsageError(f"model.timm_resnet.weights: {path} is not JSON: {error}") from None
        if not isinstance(config, dict):
            raise UsageError(f"model.timm_resnet.weights: {path} is not a timm config.")
        return config

    def _tensors(self) -> dict[str, np.ndarray]:
        try:
            tensors = _optional("safetensors.numpy").load_file(self._file)
        except (_optional("safetensors").SafetensorError, OSError, TypeError) as error:
            raise UsageError(
                f"model.timm_resnet.weights: {self._file} cannot be read as safetensors: {error}"
            ) from None
        return {key: tensors[key] for key in sorted(tensors) if not key.endswith(".num_batches_tracked")}

    @functools.cached_property
    def _file(self) -> Path:
        path = Path(self._weights).expanduser().absolute()
        name = _HUB_NAME.fullmatch(self._weights)
        if name and not path.exists() and path.suffix not in (".safetensors", ".pth", ".pt", ".bin", ".keras", ".h5"):
            return _download(*name.groups())
        if not (path := path / _WEIGHTS if path.is_dir() else path).is_file():
            raise UsageError(
                f"model.timm_resnet.weights: there is no {path}. Give a .safetensors file, or a Hugging Face name such "
                "as 'timm/resnet18.a1_in1k'. To start from a run, use simclr_finetune.gin or @model.from_run."
            )
        return path

    def _unsupported(self, reason: str) -> UsageError:
        return UsageError(f"model.timm_resnet reads timm's plain and wide ResNets, and {self._weights} {reason}.")


def _key(path: str) -> str:
    """Returns timm's name for a variable, as in `layer2.0.downsample.1.bias` for `group2_block1_shortcut_bn/beta`."""
    layer, variable = path.split("/")[-2:]
    if block := re.fullmatch(r"group(\d)_block(\d+)_(\w+)", layer):
        part = {"shortcut_conv": "downsample.0", "shortcut_bn": "downsample.1"}.get(block[3], block[3])
        return f"layer{block[1]}.{int(block[2]) - 1}.{part}.{_VARIABLES[variable]}"
    return f"{layer.removeprefix('stem_')}1.{_VARIABLES[variable]}"


def _download(name: str, revision: str | None) -> Path:
    hub = _optional("huggingface_hub")
    try:
        # The config's cache folder is named after its commit, which pins the weights to the same commit.
        commit = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent.name
        return Path(hub.hf_hub_download(name, _WEIGHTS, revision=commit))
    except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
        raise UsageError(
            f"model.timm_resnet.weights: {name!r} is not a local file, and Hugging Face did not supply it: {error}"
        ) from None


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(
            f"model.timm_resnet needs the extra `pretrained`, or: pip install {module.partition('.')[0]}"
        ) from None
