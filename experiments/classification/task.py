"""Supervised training of an encoder and one dense layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import keras
import numpy as np
import tensorflow as tf

from expkit.augment import mixing
from expkit.data.source import DataInfo, Features, Source
from expkit.data.subset import Selection
from expkit.errors import UsageError
from expkit.experiments.classification import freezing, objectives, weighting
from expkit.models.small import convnet
from expkit.parameters import (
    AugmentFactory,
    DatasetFactory,
    ModelFactory,
    NonNegativeFloat,
    NonNegativeInt,
    OverriddenBy,
    Range,
)
from expkit.protocols import FROZEN_FEATURES
from expkit.randomness import Random
from expkit.registry import register
from expkit.statistics.head import Head
from expkit.task import Metric, Step
from expkit.vision.classifier import CLASSIFIER, evaluation_labels
from expkit.vision.pretrained.source import chosen
from expkit.vision.task import ImageSize, ImageTask

_BelowOne = Annotated[float, Range(at_least=0, below=1)]


@register("task", "classification")
class Classification(ImageTask):
    """Predicts an image's class, labels or values, as the data has them, from scratch or from pretrained weights.

    Args:
        encoder: A model that maps images to features [batch, width]. It is ignored if `pretrained` is set.
        pretrained: A `Pretrained`, such as `@model.hugging_face` or `@model.from_run`, which supplies the encoder and
            its initial weights.
        freeze: The last part of the encoder to freeze: a block number (0 is the stem), a layer name, or 'all'. All
            earlier layers are frozen too, including their moving statistics.
        augment: The training augmentation, a `Views`, or None for no augmentation.
        image_size: The model's input size, as one side or (height, width). None uses the pretrained network's size, or
            else the size of the data's images.
        central_fraction: The fraction of each side that the central crop keeps in evaluation and in the export.
            'simclr' means 0.875, or 1 for inputs of up to 32 pixels.
        dropout: The dropout rate on the features, before the classifier.
        classifier: How the final dense layer is initialised: randomly, with zeros, or from the classifier of the run in
            `@model.from_run`.
        classifier_bias: Whether the final dense layer has a bias.
        label_smoothing: The fraction of each target's probability that is spread evenly over all classes or labels.
            A regression ignores it.
        class_weights: Weights that multiply each example's loss. Give a dict by class name, in which omitted classes
            have weight 1, or 'balanced' for the inverse of their frequencies in the training data. A dict can also
            weight the examples that have a label, or the error of each value. A data set balances its own classes,
            unless the run trains on folds or a subset, which are then counted instead.
        mix: `@augment.mixup`, `@augment.cutmix` or both. Each training image is blended with another by one of them,
            after `augment`.
        cache_features: Whether to compute each image's features only once, if the encoder is frozen and nothing is
            augmented or mixed.
    """

    selector = "task.classification"

    def __init__(
        self,
        encoder: Annotated[ModelFactory, OverriddenBy("pretrained")] = convnet,
        pretrained: ModelFactory | None = None,
        freeze: NonNegativeInt | str | None = None,
        augment: AugmentFactory | None = None,
        image_size: ImageSize = None,
        central_fraction: Annotated[float, Range(above=0, at_most=1)] | Literal["simclr"] = 1.0,
        dropout: _BelowOne = 0.0,
        classifier: Literal["random", "zeros", "parent"] = "random",
        classifier_bias: bool = True,
        label_smoothing: _BelowOne = 0.0,
        class_weights: Mapping[str, NonNegativeFloat] | Literal["balanced"] | DatasetFactory | None = None,
        mix: Sequence[AugmentFactory] = (),
        cache_features: bool = True,
    ) -> None:
        super().__init__(augment, image_size, None if central_fraction == "simclr" else central_fraction)
        self._encoder = encoder
        self._pretrained = chosen(pretrained, self.selector)
        self._mix = [method() for method in mix]
        if not all(isinstance(method, mixing.Mix) for method in self._mix):
            raise UsageError(
                "task.classification.mix takes @augment.mixup and @augment.cutmix. Others go in `augment`."
            )
        self._cache_features = cache_features
        if classifier == "parent" and not pretrained:
            raise UsageError("task.classification.classifier = 'parent' needs pretrained = @model.from_run.")
        self._freeze = freeze
        self._dropout = dropout
        self._classifier = classifier
        self._classifier_bias = classifier_bias
        self._label_smoothing = label_smoothing
        self._class_weights = class_weights

    def build(self, data: DataInfo) -> keras.Model:
        """Returns a model from float images to `features` and `logits`, both float32."""
        self._data = data
        self._objective = objectives.for_data(data, self._label_smoothing)
        self._weights: list[float] | None = None
        if isinstance(self._class_weights, Mapping):
            self._weights = weighting.by_name(self._class_weights, data.class_names) if self._class_weights else None
        elif self._class_weights and "target" in data.facts:
            raise UsageError("task.classification.class_weights balances single classes only. Give weights by name.")
        image = self.pretrained_input(data, self._pretrained)
        self._built_encoder = encoder = (self._pretrained.build if self._pretrained else self._encoder)(image.shape[1:])
        self.stages = [self.encode(encoder, image)]
        if self._freeze is not None:
            freezing.freeze(encoder, self._freeze)
        features = keras.layers.Identity(dtype="float32", name="selected_features")(self.stages[0])
        self._head = (
            [keras.layers.Dropout(self._dropout, dtype="float32", name="feature_dropout")] if self._dropout else []
        )
        self._head.append(
            keras.layers.Dense(
                len(self._class_names),
                use_bias=self._classifier_bias,
                kernel_initializer="zeros" if self._classifier == "zeros" else "glorot_uniform",
                dtype="float32",
                name=CLASSIFIER,
            )
        )
        logits = self._classified(features)
        return keras.Model(image, {"features": features, "logits": logits}, name="classification")

    def initialize(self, model: keras.Model) -> dict[str, Any] | None:
        if not self._pretrained:
            return None
        return self._pretrained.initialize(model.get_layer(CLASSIFIER), self._data, self._classifier)

    def take_statistics(self, training: Source) -> None:
        if not self._class_weights or isinstance(self._class_weights, Mapping):
            return
        # A named set is always opened: the bindings of a factory that is never called are refused.
        named = training if isinstance(self._class_weights, str) else self._class_weights()
        # A named set would include the held-out fold, or labels that a subset does without.
        self._weights = weighting.balancing(training if isinstance(training, Selection) else named, self._class_names)

    def rate_multipliers(self, model: keras.Model) -> Sequence[tuple[keras.Layer, float]]:
        return self._pretrained.rates() if self._pretrained else ()

    def frozen_part(self, model: keras.Model) -> Callable[[Features, bool], tf.Tensor] | None:
        encoder = self._built_encoder
        # The hooks of a subclass may read the images, or change the encoder.
        is_plain = type(self) is Classification and not (self._views or self._mix)
        if not (is_plain and self._cache_features and encoder.weights) or encoder.trainable_weights:
            return None
        return lambda batch, training: tf.cast(encoder(self.evaluation_view(batch), training=training), tf.float32)

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        if FROZEN_FEATURES in batch:
            logits = self._classified(batch[FROZEN_FEATURES], training=True)
        else:
            (view,) = self.training_views(batch, step.random)
            if self._mix:
                view, shares = mixing.mix(view, self._mix, step.random)
            logits = model(view, training=True)["logits"]
        weights = self._weights
        assert weights or not self._class_weights, "take_statistics comes before the loss"
        losses, logs = self._objective.losses(logits, batch["label"], weights)
        if self._mix:
            theirs, _ = self._objective.losses(logits, mixing.partners(batch["label"]), weights)
            losses = shares * losses + (1 - shares) * theirs
        return tf.reduce_mean(losses), logs

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        if FROZEN_FEATURES in batch:
            logits = self._classified(batch[FROZEN_FEATURES], training=False)
        else:
            logits = model(self.evaluation_view(batch), training=False)["logits"]
        return self._objective.evaluate(logits, evaluation_labels(batch))

    def evaluate_served(self, outputs: Features, batch: Features) -> Features:
        return self._objective.evaluate(self._objective.logits(outputs), evaluation_labels(batch))

    def embed(self, model: keras.Model, batch: Features) -> tf.Tensor:
        return batch[FROZEN_FEATURES] if FROZEN_FEATURES in batch else super().embed(model, batch)

    def metrics(self) -> Sequence[Metric]:
        return [self._objective.metric()]

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        """Returns `features`, and `logits` and `probabilities` with `class_id` or `present`, or else `values`."""
        outputs = model(self.evaluation_view(inputs), training=False)
        return {"features": outputs["features"]} | self._objective.outputs(outputs["logits"])

    def ensemble(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        if self._objective.head.kind == "values":
            return {"values": np.mean([own["values"] for own in outputs], axis=0)}
        return self._objective.head.served(np.mean([own["probabilities"] for own in outputs], axis=0))

    def output_heads(self) -> Sequence[Head]:
        return [self._objective.head]

    def _classified(self, features: Any, **mode: bool) -> Any:
        for layer in self._head:
            features = layer(features, **mode)
        return features
