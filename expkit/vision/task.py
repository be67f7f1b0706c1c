"""What tasks share whose model turns one image into features."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import keras
import tensorflow as tf

from expkit.augment.geometry import Size, evaluation_crop
from expkit.augment.planes import to_unit
from expkit.augment.views import Views
from expkit.data.images import suites
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.parameters import PositiveInt
from expkit.randomness import Random
from expkit.task import Step, Task
from expkit.vision.classifier import predictions

ImageSize = PositiveInt | tuple[PositiveInt, PositiveInt] | None

# `prepare` replaces `image` by one of these, so a batch tells whether it has been cropped.
_TRAINING_CROPS = "training_crops"
_EVALUATION_CROP = "evaluation_crop"


class ImageTask(Task):
    """Brings images of any size to a model that takes floats in [0, 1] and returns `features` and perhaps `logits`.

    Args:
        augment: Makes the `Views` for training. With None, training sees what evaluation does.
        image_size: One side or (height, width).
        central_fraction: See `evaluation_crop`.

    Attributes:
        selector: Names the task in messages.
        view_names: One for each view that training takes of an image.
        stages: Set by `build`: the encoder's output, then that of each layer of a head. Another run can start from any.
        feature_layer: The stage that `features` is.
    """

    selector: ClassVar[str]
    view_names: ClassVar[tuple[str, ...]] = ("view",)
    stages: list[keras.KerasTensor]
    feature_layer = 0

    def __init__(
        self, augment: Callable[[], Views] | None, image_size: ImageSize, central_fraction: float | None = None
    ) -> None:
        self._views = augment() if augment else None
        if augment and not isinstance(self._views, Views):
            raise UsageError(f"{self.selector}.augment must be a subclass of expkit.augment.views.Views.")
        self._image_size = (image_size, image_size) if isinstance(image_size, int) else image_size
        self._central_fraction = central_fraction

    def image_input(self, data: DataInfo, default_size: Size | None = None) -> keras.KerasTensor:
        """Settles the size of the views and returns the model's input. Call it first in `build`."""
        spec = data.features.get("image")
        if spec is None or spec.dtype != tf.uint8 or spec.shape.rank != 3 or spec.shape[2] is None:
            found = ", ".join(f"{name} {item.dtype.name} {item.shape}" for name, item in data.features.items())
            raise UsageError(
                f"{self.selector} needs `image` as uint8 [height, width, channels], and Experiment.train_data has "
                f"{found}."
            )
        height, width = self._image_size or default_size or spec.shape[:2]
        if height is None or width is None:
            raise UsageError(f"{self.selector}.image_size must be set, because the images may differ in size.")
        self._size = (height, width)
        return keras.Input((height, width, spec.shape[2]), name="image")

    def encode(self, encoder: keras.Layer, image: keras.KerasTensor) -> keras.KerasTensor:
        """Applies `encoder`, which must give [batch, width]."""
        encoded = encoder(image)
        if not isinstance(encoded, keras.KerasTensor) or len(encoded.shape) != 2:
            raise UsageError(f"{self.selector}.encoder must give features [batch, width], and gives {encoded}.")
        return encoded

    def training_views(self, batch: Features, rng: Random) -> list[tf.Tensor]:
        """Returns a batch of the model's inputs for each of `view_names`."""
        if not self._views:
            return [self.evaluation_view(batch)] * len(self.view_names)
        if _TRAINING_CROPS in batch:
            return [self._views.view_of_crops(crops, rng) for crops in tf.unstack(batch[_TRAINING_CROPS], axis=1)]
        return [self._views.view(batch["image"], self._size, rng) for _ in self.view_names]

    def evaluation_view(self, batch: Features) -> tf.Tensor:
        """Returns the model's input for evaluation and for the export."""
        return to_unit(batch[_EVALUATION_CROP] if _EVALUATION_CROP in batch else self._central(batch["image"]))

    def summarize(self, scores: Mapping[str, float]) -> tuple[dict[str, float], dict[str, bytes]]:
        return suites.means(scores, skip_taken=True), {}

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        image = example["image"]
        if training and self._views:
            views = [self._views.crop_example(image, self._size, rng) for _ in self.view_names]
            crops = {_TRAINING_CROPS: tf.stack(views)}
        else:
            crops = {_EVALUATION_CROP: self._central(image[None])[0]}
        return crops | ({"label": example["label"]} if "label" in example else {})

    def preview(self, batch: Features, step: Step) -> Features:
        views = zip(self.view_names, self.training_views(batch, step.random), strict=True)
        return {name: view if view.shape[-1] == 3 else view[..., :1] for name, view in views}

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        return {"image": tf.TensorSpec([None, None, None, data.features["image"].shape[-1]], tf.uint8)}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        outputs = model(self.evaluation_view(inputs), training=False)
        return {"features": outputs["features"]} | (predictions(outputs["logits"]) if "logits" in outputs else {})

    def _central(self, images: tf.Tensor) -> tf.Tensor:
        return evaluation_crop(images, self._size, self._central_fraction)
