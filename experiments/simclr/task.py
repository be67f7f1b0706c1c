"""Contrastive pretraining, with a linear probe that trains alongside it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import keras
import tensorflow as tf

from expkit.augment.views import SimclrViews
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.experiments.simclr import endpoints, heads
from expkit.experiments.simclr.objective import contrast
from expkit.models.resnet import resnet
from expkit.parameters import (
    AugmentFactory,
    ModelFactory,
    NonNegativeFloat,
    OverriddenBy,
    PositiveFloat,
    PositiveInt,
    Range,
)
from expkit.randomness import Random
from expkit.registry import register
from expkit.task import Step
from expkit.vision.classifier import CLASSIFIER, accuracy, cross_entropy
from expkit.vision.pretrained.source import chosen
from expkit.vision.task import ImageSize, ImageTask


@register("task", "simclr")
class SimCLR(ImageTask):
    """SimCLR: learns features by matching two random views of each image.

    Args:
        encoder: A model that maps images to features [batch, width]. It is ignored if `pretrained` is set.
        augment: The `Views` that draws the two views of each image.
        image_size: The size of the views, as one side or (height, width). None uses the pretrained network's size, or
            else the size of the data's images.
        temperature: The temperature of the NT-Xent loss, by which similarities are divided.
        normalize: Whether to compare projections by cosine similarity. False uses the dot product.
        projection_layers: The number of layers in the projection head. With 0, the loss applies to the encoder's
            output.
        projection_hidden_width: The width of the head's hidden layers. None uses the width of the encoder's output.
        projection_width: The width of the head's output.
        feature_layer: The layer that the probe reads and that is exported as `features`. 0 is the encoder's output, k
            is the output of projection layer k, and -1 is the final projection.
        probe: Whether to train a linear classifier on the features, if the data has labels. Its gradient does not reach
            the encoder or the head.
        weight_decay: Adds weight_decay × Σw²/2 to the loss, in addition to any weight decay in the optimizer.
        decayed: The variables that `weight_decay` applies to: the probe's kernel, or all trainable variables except
            normalisation scales and offsets.
        pretrained: A `Pretrained`, such as `@model.hugging_face`, which supplies the encoder and its initial weights.
    """

    loss_spans_batch = True

    selector = "task.simclr"
    view_names = ("view_a", "view_b")

    def __init__(
        self,
        encoder: Annotated[ModelFactory, OverriddenBy("pretrained")] = resnet,
        augment: AugmentFactory = SimclrViews,
        image_size: ImageSize = None,
        temperature: PositiveFloat = 0.1,
        normalize: bool = True,
        projection_layers: Annotated[int, Range(at_least=0)] = 3,
        projection_hidden_width: PositiveInt | None = None,
        projection_width: PositiveInt = 128,
        feature_layer: Annotated[int, Range(at_least=-1)] = 0,
        probe: bool = True,
        weight_decay: NonNegativeFloat = 0.0,
        decayed: Literal["classifier", "all_but_norm"] = "classifier",
        pretrained: ModelFactory | None = None,
    ) -> None:
        if feature_layer > projection_layers:
            raise UsageError(
                f"task.simclr.feature_layer is {feature_layer}, but projection_layers is only {projection_layers}."
            )
        if projection_hidden_width is not None and projection_layers < 2:
            raise UsageError("task.simclr.projection_hidden_width has no effect with fewer than 2 projection_layers.")
        super().__init__(augment, image_size)
        self._encoder = encoder
        self._pretrained = chosen(pretrained, self.selector)
        self._temperature = temperature
        self._normalize = normalize
        self._projection_layers = projection_layers
        self._projection_hidden_width = projection_hidden_width
        self._projection_width = projection_width
        self.feature_layer = feature_layer
        self._probe = probe
        self._weight_decay = weight_decay
        self._decayed = decayed

    def build(self, data: DataInfo) -> keras.Model:
        """Returns a model from float images to `features`, `projection` and, with a probe, `logits`."""
        self._data = data
        image = self.pretrained_input(data, self._pretrained)
        self._built_encoder = (self._pretrained.build if self._pretrained else self._encoder)(image.shape[1:])
        encoded = self.encode(self._built_encoder, image)
        hidden_width = self._projection_hidden_width or encoded.shape[1]
        head = heads.projection_head(encoded, self._projection_layers, hidden_width, self._projection_width)
        self.stages = stages = [encoded, *head]
        features = keras.layers.Identity(dtype="float32", name="selected_features")(stages[self.feature_layer])
        outputs = {"features": features, "projection": stages[-1]}
        if self._probe and data.class_names and "label" in data.features and "target" not in data.facts:
            outputs["logits"] = heads.linear_probe(features, len(data.class_names))
        elif self._weight_decay and self._decayed == "classifier":
            raise UsageError(
                "task.simclr.weight_decay applies to the probe, and this run has none. Set it to 0, or set "
                "task.simclr.decayed = 'all_but_norm'."
            )
        self.reads_labels = "logits" in outputs
        return keras.Model(image, outputs, name="simclr")

    def initialize(self, model: keras.Model) -> dict[str, Any] | None:
        return self._pretrained.initialize(None, self._data, "random") if self._pretrained else None

    def rate_multipliers(self, model: keras.Model) -> Sequence[tuple[keras.Layer, float]]:
        return self._pretrained.rates() if self._pretrained else ()

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        views = self.training_views(batch, step.random)
        if views[0].shape[0] == 1 and tf.distribute.get_strategy().num_replicas_in_sync == 1:
            raise UsageError("Experiment.batch_size must be at least 2: SimCLR's negatives are the other examples.")
        # Both views go through one forward pass, so that batch normalisation uses the same statistics for them.
        outputs = model(tf.concat(views, axis=0), training=True)
        view_a, view_b = tf.split(outputs["projection"], 2)
        contrasted = contrast(view_a, view_b, self._temperature, self._normalize)
        logs = {
            "contrast_loss": contrasted.loss,
            "contrast_acc": contrasted.accuracy,
            "contrast_entropy": contrasted.entropy,
            "weight_decay": self._decay(model),
        }
        loss = contrasted.loss + logs["weight_decay"]
        if "logits" in outputs:
            labels, logits = tf.tile(batch["label"], [2]), outputs["logits"]
            logs["supervised_loss"] = cross_entropy(logits, labels)
            logs["supervised_acc"] = accuracy(logits, labels)
            loss += logs["supervised_loss"]
        return loss, logs

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        view = self.evaluation_view(batch)
        outputs = model(view, training=False)
        results = {"regularization_loss": tf.fill(tf.shape(view)[:1], self._decay(model))}
        return results | self.evaluate_served(outputs, batch)

    def extend_export(self, module: tf.Module, model: keras.Model) -> None:
        endpoints.attach(module, model, self._built_encoder, self.stages[0])

    def _decay(self, model: keras.Model) -> tf.Tensor:
        if not self._weight_decay:
            return tf.zeros([])
        if self._decayed == "classifier":
            variables = [model.get_layer(CLASSIFIER).kernel]
        else:
            variables = [variable for variable in model.trainable_variables if variable.name not in ("gamma", "beta")]
        return self._weight_decay * tf.add_n([tf.nn.l2_loss(variable.value) for variable in variables])
