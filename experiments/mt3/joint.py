"""Joint training: cross-entropy and BYOL side by side, with a moving-average target network."""

import math

import keras
import tensorflow as tf

from expkit.data.source import DataInfo, Features
from expkit.experiments.mt3.adapting import AdaptingTask
from expkit.experiments.mt3.augment import BatchAugment, Mt3Views
from expkit.experiments.mt3.network import byol_loss
from expkit.models.preactivation import preact_resnet
from expkit.parameters import (
    AugmentFactory,
    Evaluation,
    Fraction,
    ModelFactory,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)
from expkit.randomness import Random
from expkit.registry import register
from expkit.task import Step
from expkit.vision.classifier import accuracy, cross_entropy
from expkit.vision.task import ImageSize


@register("task", "joint")
class Joint(AdaptingTask):
    """MT3's baseline without meta-learning: a classifier trained together with BYOL, and adapted as MT3 is.

    Args:
        encoder: A model that maps images to features [batch, width]. It must not use batch normalisation or dropout.
        augment: The `Views` that draws the pairs for the BYOL loss, in training and in adaptation.
        supervised_augment: The `Views` for the images that are classified in training, or None for no such views.
        batch_augment: A `BatchAugment`, whose distribution shift is drawn once for each batch.
        image_size: The model's input size, as one side or (height, width). None uses the size of the data's images.
        hidden_width: The width of the hidden layer in the projector and in the predictor.
        projection_width: The output width of the projector and the predictor.
        byol_weight: The weight of the BYOL loss, which is added to the cross-entropy.
        target_momentum: The initial momentum of the target network's moving average. It rises to 1 on a cosine
            schedule.
        adapt_rate: The learning rate of test-time adaptation on each image. Its gradients are not clipped.
        adapt_steps: The number of adaptation steps. Accuracy is reported before adaptation and after each step.
        adapt_pairs: The number of pairs of views of each image that adaptation uses.
    """

    selector = "task.joint"

    def __init__(
        self,
        encoder: ModelFactory = preact_resnet,
        augment: AugmentFactory = Mt3Views,
        supervised_augment: AugmentFactory | None = None,
        batch_augment: AugmentFactory | None = BatchAugment,
        image_size: ImageSize = None,
        hidden_width: PositiveInt = 256,
        projection_width: PositiveInt = 128,
        byol_weight: NonNegativeFloat = 0.1,
        target_momentum: Fraction = 0.996,
        adapt_rate: Evaluation[NonNegativeFloat] = 0.01,
        adapt_steps: Evaluation[NonNegativeInt] = 1,
        adapt_pairs: Evaluation[PositiveInt] = 32,
    ) -> None:
        super().__init__(
            encoder=encoder,
            augment=augment,
            supervised_augment=supervised_augment,
            batch_augment=batch_augment,
            image_size=image_size,
            hidden_width=hidden_width,
            projection_width=projection_width,
            adapt_rate=adapt_rate,
            adapt_steps=adapt_steps,
            adapt_pairs=adapt_pairs,
        )
        self._byol_weight = byol_weight
        self._target_momentum = target_momentum

    def build(self, data: DataInfo) -> keras.Model:
        """Adds `model.target`, a separately initialised encoder and projector outside the model's forward pass."""
        model = super().build(data)
        online = keras.Model(model.input, model.output["projection"])
        with keras.name_scope("target"):
            image = keras.Input(model.input.shape[1:], name="image")
            target = keras.Model(image, self._project(image)[1], name="target")
        target.trainable = False
        model.target = target
        self._followers = list(zip(target.weights, online.weights, strict=True))
        return model

    def training_inputs(self, batch: Features, rng: Random) -> tuple[list[tf.Tensor], tf.Tensor]:
        return self._augmented(batch["image"], rng.fork(), rng.shared()), batch["label"]

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        (first, second, supervised), labels = self.training_inputs(batch, step.random)
        views = tf.concat([first, second], axis=0)
        outputs = model(tf.concat([views, supervised], axis=0), training=False)
        count = views.shape[0]
        logits = outputs["logits"][count:]
        logs = {
            "supervised_loss": cross_entropy(logits, labels),
            "byol_loss": byol_loss(outputs["prediction"][:count], model.target(views, training=False)),
            "accuracy": accuracy(logits, labels),
        }
        return logs["supervised_loss"] + self._byol_weight * logs["byol_loss"], logs

    def after_update(self, model: keras.Model, step: Step) -> None:
        progress = tf.cast(step.number, tf.float32) / max(step.total, 1)
        share = (1 - self._target_momentum) * (1 + tf.cos(math.pi * progress)) / 2
        for target, online in self._followers:
            target.assign(target + tf.cast(share, target.dtype) * (online - target))
