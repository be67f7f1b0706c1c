"""The base class for tasks whose model turns one image into features."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from keras.activations import softmax

from expkit.augment.geometry import Size, evaluation_crop
from expkit.augment.planes import to_unit
from expkit.augment.views import Views
from expkit.data.images import suites
from expkit.data.pipeline import has_one_shape
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.parameters import PositiveInt
from expkit.randomness import Random
from expkit.statistics.head import Head
from expkit.task import Step, Task
from expkit.vision.classifier import accuracies, class_head, evaluation_labels, predictions
from expkit.vision.pretrained import Pretrained

log = logging.getLogger(__name__)

ImageSize = PositiveInt | tuple[PositiveInt, PositiveInt] | None

# `prepare` replaces `image` with one of these keys, so a batch's keys show whether it has already been cropped.
_TRAINING_CROPS = "training_crops"
_EVALUATION_CROP = "evaluation_crop"


class ImageTask(Task):
    """Base class for image tasks. It provides resizing, augmentation, previews and the export's signature.

    The data must have a uint8 `image` [height, width, channels], whose size may vary. Or it has a float32 one and
    the fact `window`, whose `low` and `high` for each channel become 0 and 1. The model takes float images in
    [0, 1], and returns a dict with `features` and, if it classifies, `logits`.

    A subclass sets `selector`, and implements `build`, which starts by calling `image_input`, and `loss`, which gets
    the model's inputs from `training_views`. In `evaluate`, it gets them from `evaluation_view`.

    Args:
        augment: A factory for the `Views` to use in training. With None, training uses the evaluation crop.
        image_size: The model's input size, as one side or (height, width). With None, `image_input` chooses it.
        central_fraction: The fraction of each side that the central evaluation crop keeps. None is SimCLR's rule:
            0.875, or 1 if neither side of the model's input is over 32 pixels.

    Attributes:
        selector: The task's name in gin files, such as 'task.simclr', for error messages.
        view_names: A name for each view that training draws of an image. The names label the previews.
        stages: The encoder's output, followed by the output of each layer of a head. `build` must set it, so that
            another run can start from any stage with `model.from_run`.
        feature_layer: The index in `stages` of the model's `features`.
        window: The training data's fact `window`, which `image_input` sets.
    """

    selector: ClassVar[str]
    view_names: ClassVar[tuple[str, ...]] = ("view",)
    stages: list[keras.KerasTensor]
    feature_layer = 0
    window: Mapping[str, Any] | None = None
    _class_names: tuple[str, ...] = ()

    def __init__(
        self, augment: Callable[[], Views] | None, image_size: ImageSize, central_fraction: float | None = None
    ) -> None:
        self._views = augment() if augment else None
        if augment and not isinstance(self._views, Views):
            raise UsageError(f"{self.selector}.augment must be a subclass of expkit.augment.views.Views.")
        self._image_size = (image_size, image_size) if isinstance(image_size, int) else image_size
        self._central_fraction = central_fraction

    def image_input(self, data: DataInfo, default_size: Size | None = None) -> keras.KerasTensor:
        """Determines the input size, and returns the model's `keras.Input`. Call it first in `build`.

        The size is `image_size` if that is set, or else `default_size`, or else the size of the data's images. Raises
        `UsageError` if the data has no uint8 `image`, or if its size varies and no other is given.
        """
        spec = data.features.get("image")
        self.window, self._class_names = data.facts.get("window"), data.class_names
        if (
            spec is None
            or spec.dtype != (tf.float32 if self.window else tf.uint8)
            or spec.shape.rank != 3
            or spec.shape[2] is None
        ):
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

    def pretrained_input(self, data: DataInfo, pretrained: Pretrained | None) -> keras.KerasTensor:
        """Like `image_input`, for an encoder that may be pretrained, whose size and window are the defaults."""
        image = self.image_input(data, pretrained.size if pretrained else None)
        if pretrained and self.window and not self.window["is_given"]:
            # Pretrained weights expect their own scale, however few of the images this run has.
            theirs = pretrained.window
            self.window = theirs if theirs and len(theirs["low"]) == image.shape[-1] else self.window
        return image

    def encode(self, encoder: keras.Layer, image: keras.KerasTensor) -> keras.KerasTensor:
        """Returns `encoder(image)`. Raises `UsageError` unless the result has the shape [batch, width]."""
        encoded = encoder(image)
        if not isinstance(encoded, keras.KerasTensor) or len(encoded.shape) != 2:
            raise UsageError(f"{self.selector}.encoder must give features [batch, width], and gives {encoded}.")
        last = getattr(encoder, "layers", [encoder])[-1:]
        if any(isinstance(own, keras.layers.Softmax) or getattr(own, "activation", None) is softmax for own in last):
            log.warning("%s.encoder ends in a softmax. Leave out its output layer: the task adds one.", self.selector)
        return encoded

    def training_views(self, batch: Features, rng: Random) -> list[tf.Tensor]:
        """Returns an augmented view for each of `view_names`, as float32 [batch, height, width, channels] in [0, 1]."""
        if not self._views:
            return [self.evaluation_view(batch)] * len(self.view_names)
        if _TRAINING_CROPS in batch:
            return [self._views.view_of_crops(crops, rng) for crops in tf.unstack(batch[_TRAINING_CROPS], axis=1)]
        return [self._views.view(self._levels(batch["image"]), self._size, rng) for _ in self.view_names]

    def evaluation_view(self, batch: Features) -> tf.Tensor:
        """Returns the resized central crop for evaluation and export, float32 [batch, height, width, channels].

        Its values are in [0, 1].
        """
        return to_unit(batch[_EVALUATION_CROP] if _EVALUATION_CROP in batch else self._central(batch["image"]))

    def embed(self, model: keras.Model, batch: Features) -> tf.Tensor:
        """Returns the model's `features` of the evaluation crop."""
        return model(self.evaluation_view(batch), training=False)["features"]

    def evaluate_served(self, outputs: Features, batch: Features) -> Features:
        """Returns a classifier's accuracies, and otherwise nothing."""
        if "logits" not in outputs:
            return {}
        logits, labels = outputs["logits"], evaluation_labels(batch)
        results = accuracies(logits, labels)
        for head in self.output_heads():
            results |= head.results(labels, logits) if len(head.names) == logits.shape[1] else {}
        return results

    def output_heads(self) -> Sequence[Head]:
        """Returns the head of a classifier of the data's classes. `evaluate_served` gives its results."""
        return [class_head(self._class_names)] if self._class_names else []

    def summarize(self, scores: Mapping[str, float]) -> tuple[dict[str, float], dict[str, bytes]]:
        """Adds the mean scores of each suite of evaluation sets, such as `dataset.corruption_suite` gives."""
        return suites.means(scores, skip_taken=True), {}

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        """Crops an image of varying size in the input pipeline, so that it can be batched.

        Only the crops and `label` are kept. `training_views` and `evaluation_view` accept the resulting batches.
        Examples of one shape are returned unchanged, since cropping whole batches in the step is faster.
        """
        if has_one_shape(example):
            return example
        image = example["image"]
        if training and self._views:
            views = [self._views.crop_example(self._levels(image), self._size, rng) for _ in self.view_names]
            crops = {_TRAINING_CROPS: tf.stack(views)}
        else:
            crops = {_EVALUATION_CROP: self._central(image[None])[0]}
        return crops | ({"label": example["label"]} if "label" in example else {})

    def preview(self, batch: Features, step: Step) -> Features:
        """Returns the training views by name. Views that are not RGB show the mean of their channels."""
        views = zip(self.view_names, self.training_views(batch, step.random), strict=True)
        return {name: view if view.shape[-1] == 3 else tf.reduce_mean(view, -1, keepdims=True) for name, view in views}

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        """Returns the export's one input: `image` [batch, height, width, channels] of any height and width.

        It is uint8, or for deep images float32 with the files' own values.
        """
        spec = data.features["image"]
        return {"image": tf.TensorSpec([None, None, None, spec.shape[-1]], spec.dtype)}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        """Returns `features` of the central crop and, for a classifier, `logits`, `probabilities` and `class_id`."""
        outputs = model(self.evaluation_view(inputs), training=False)
        return {"features": outputs["features"]} | (predictions(outputs["logits"]) if "logits" in outputs else {})

    def ensemble(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Returns the mean `probabilities` and their `class_id`. The features of separate networks have no mean."""
        if "probabilities" not in outputs[0]:
            raise UsageError("These models do not classify, so they form no ensemble. Name one run with --run_dir.")
        return class_head(()).served(np.mean([own["probabilities"] for own in outputs], axis=0))

    def _central(self, images: tf.Tensor) -> tf.Tensor:
        return evaluation_crop(self._levels(images), self._size, self._central_fraction)

    def _levels(self, images: tf.Tensor) -> tf.Tensor:
        """Maps the window of deep images to the scale of 8-bit ones, without rounding.

        NaN, or no data, gets the mean of its image's band. A fixed level would pass for a measurement.
        """
        if not self.window or not images.dtype.is_floating:
            return images
        low, high = (np.array(self.window[end]) for end in ("low", "high"))
        scale = (255 / np.where(high > low, high - low, 1)).astype(np.float32)
        levels = tf.clip_by_value((images - low.astype(np.float32)) * scale, 0, 255)
        is_missing = tf.math.is_nan(images)
        total = tf.reduce_sum(tf.where(is_missing, 0.0, levels), [-3, -2], keepdims=True)
        count = tf.reduce_sum(1 - tf.cast(is_missing, tf.float32), [-3, -2], keepdims=True)
        return tf.where(is_missing, total / tf.maximum(count, 1.0), levels)
