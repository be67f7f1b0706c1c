"""Pretrained encoders in safetensors files, as Hugging Face serves them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import keras

from expkit.augment.geometry import Size
from expkit.build_facts import remembered
from expkit.errors import UsageError
from expkit.models import vit
from expkit.models.layers import Dropout
from expkit.parameters import PositiveFloat
from expkit.registry import register
from expkit.vision.pretrained import hub, scaling, timm, transformers
from expkit.vision.pretrained.source import Pretrained, Weights, sha256

_TRANSFORMER_RATE = 0.02

Inputs = Literal["0..1", "0..255", "-1..1", "torch"] | None


@register("model", "hugging_face")
class HuggingFace(Pretrained):
    """A ViT or DINOv2 of `transformers`, or a plain or wide ResNet of timm, for a task's `pretrained`.

    The architecture, the input size and the normalisation of inputs are read from the model's files.

    Args:
        weights: A Hugging Face model name, optionally with `@revision`; a .safetensors file; or a folder that contains
            model.safetensors.
        exclude: Regular expressions. Variables whose path matches one are not loaded, and keep their initial values.
        features: A transformer's output: the class token, the mean of the patches' tokens, or both side by side.
        drop_path: A transformer's stochastic depth, as in `model.vit`.
        transformer_rate: Multiplies the learning rate of a transformer, whose weights would not survive the rate that
            suits a new classifier. A `rate_multiplier` in `Experiment.variable_groups` replaces it.
        inputs: The input scaling that the weights were trained with, as in `model.from_file`, for a model that lacks
            the file which says so. 'torch' is ImageNet's mean and standard deviation.
    """

    selector = "model.hugging_face"

    def __init__(
        self,
        weights: str = "facebook/dinov2-small",
        exclude: Sequence[str] = (),
        features: vit.Pooling = "class",
        drop_path: Dropout = 0.0,
        transformer_rate: PositiveFloat = _TRANSFORMER_RATE,
        inputs: Inputs = None,
    ) -> None:
        super().__init__(exclude)
        self._weights, self._files, self._inputs = weights, hub.Files(weights, self.selector), inputs
        self._features, self._drop_path, self._transformer_rate = features, drop_path, transformer_rate

    @property
    def size(self) -> Size:
        return tuple(self._layout["size"])

    @property
    def rate_multiplier(self) -> float:
        return self._transformer_rate if "transformer" in self._layout else 1.0

    def network(self, size: Size) -> keras.Model:
        layout = self._layout
        image = keras.Input((*size, len(layout["mean"])), name="image")
        x = scaling.standardise(image, layout["mean"], layout["std"])
        if "transformer" in layout:
            features = vit.transformer(x, vit.Architecture(**layout["transformer"]), self._drop_path, self._features)
            return keras.Model(image, features, name="vit")
        if (self._features, self._drop_path, self._transformer_rate) != ("class", 0, _TRANSFORMER_RATE):
            raise UsageError(
                f"{self.selector}: features, drop_path and transformer_rate have no effect, since {self._weights} is a "
                "ResNet. Set them to their defaults."
            )
        return keras.Model(image, timm.network(x, layout), name="timm_resnet")

    def read(self, network: keras.Model) -> Weights:
        tensors, file = self._files.tensors(), self._files.weights
        with self._explained():
            values = (transformers if "transformer" in self._layout else timm).take(tensors, network)
        return Weights(
            values=values,
            unused=[key.replace(".", "/") for key in tensors],
            description=self._weights,
            record={"weights": self._weights, "file": str(file), "sha256": sha256(file)},
        )

    @functools.cached_property
    def _layout(self) -> dict[str, Any]:
        def inspect() -> dict[str, Any]:
            library = transformers if "model_type" in self._files.settings(hub.CONFIG) else timm
            return library.layout(self._files, scaling.MEAN_AND_STD[self._inputs] if self._inputs else None)

        with self._explained():
            return remembered(self.selector, inspect)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except hub.Unscaled as file:
            raise UsageError(
                f"{self._weights} has no {file}, so the normalisation of its inputs is unknown. Copy that file from "
                f"the model that it was made from, or set {self.selector}.inputs, such as to 'torch' for ImageNet's."
            ) from None
        except hub.Unreadable as reason:
            raise UsageError(
                f"{self._weights} {reason}. {self.selector} reads ViT and DINOv2 (without registers or SwiGLU) as "
                "`transformers` saves them, such as 'google/vit-base-patch16-224' and 'facebook/dinov2-small', and "
                "timm's plain and wide ResNets, such as 'timm/resnet18.a1_in1k'."
            ) from None


@register("model", "timm_resnet")
class TimmResnet(HuggingFace):
    """`model.hugging_face` with a ResNet-18 as its default. It has the same parameters, and reads transformers too."""

    selector = "model.timm_resnet"

    def __init__(
        self,
        weights: str = "timm/resnet18.a1_in1k",
        exclude: Sequence[str] = (),
        features: vit.Pooling = "class",
        drop_path: Dropout = 0.0,
        transformer_rate: PositiveFloat = _TRANSFORMER_RATE,
        inputs: Inputs = None,
    ) -> None:
        super().__init__(weights, exclude, features, drop_path, transformer_rate, inputs)
