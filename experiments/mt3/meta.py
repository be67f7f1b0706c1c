"""Meta-training: learns weights that classify well after a self-supervised step."""

import functools
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError
from expkit.experiments.mt3 import adaptation
from expkit.experiments.mt3.adapting import AdaptingTask
from expkit.experiments.mt3.augment import BatchAugment, Mt3Views
from expkit.experiments.mt3.network import byol_loss
from expkit.export.trained import load
from expkit.models.class_order import class_order
from expkit.models.preactivation import preact_resnet
from expkit.parameters import (
    AugmentFactory,
    Evaluation,
    ModelFactory,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from expkit.randomness import Random
from expkit.registry import register
from expkit.task import Step
from expkit.vision.classifier import CLASSIFIER, accuracy, cross_entropy
from expkit.vision.task import ImageSize


@register("task", "mt3")
class Meta(AdaptingTask):
    """MT3 (Bartler et al., 2022): a classifier that is meta-trained to adapt to each test image without its label.

    Args:
        encoder: A model that maps images to features [batch, width]. It must not use batch normalisation or dropout.
        augment: The `Views` that draws the pairs for the BYOL loss, in training and in adaptation.
        supervised_augment: The `Views` for the images that are classified in training, or None for no such views.
        batch_augment: A `BatchAugment`, whose distribution shift is drawn once for each meta-learning task.
        image_size: The model's input size, as one side or (height, width). None uses the size of the data's images.
        hidden_width: The width of the hidden layer in the projector and in the predictor.
        projection_width: The output width of the projector and the predictor.
        byol_weight: The weight β of the BYOL loss, which is added to the cross-entropy in the outer loss.
        task_size: The number of images in a meta-learning task. A batch holds Experiment.batch_size / task_size tasks.
        repeat_image: Whether each task is a single image, repeated `task_size` times. A batch then holds
            Experiment.batch_size tasks.
        inner_steps: The number of self-supervised steps in the inner loop.
        inner_rate: The learning rate of the inner loop.
        inner_clip_norm: The maximum norm of each tensor of the inner gradient. Experiment.clip_norm clips the outer
            gradient.
        second_order: Whether to differentiate through the inner gradient. False treats it as a constant.
        adapt_rate: The learning rate of test-time adaptation on each image. Its gradients are not clipped.
        adapt_steps: The number of adaptation steps. Accuracy is reported before adaptation and after each step.
        adapt_pairs: The number of pairs of views of each image that adaptation uses.
        start_from: A run of the same network, whose latest weights replace the random ones. With
            `Experiment.train_steps = 0`, a stage of a study can score them on other data.
    """

    selector = "task.mt3"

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
        task_size: PositiveInt = 8,
        repeat_image: bool = False,
        inner_steps: PositiveInt = 1,
        inner_rate: NonNegativeFloat = 0.1,
        inner_clip_norm: PositiveFloat | None = 10.0,
        second_order: bool = True,
        adapt_rate: Evaluation[NonNegativeFloat] = 0.1,
        adapt_steps: Evaluation[NonNegativeInt] = 1,
        adapt_pairs: Evaluation[PositiveInt] = 32,
        start_from: Path | None = None,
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
        self._start_from = start_from
        self._task_size = task_size
        self._repeat_image = repeat_image
        self._inner_steps = inner_steps
        self._inner_step = functools.partial(
            adaptation.adapt, rate=inner_rate, clip_norm=inner_clip_norm, second_order=second_order
        )

    def initialize(self, model: keras.Model) -> dict[str, Any] | None:
        if not self._start_from:
            return None
        parent = load(self._start_from)
        own, theirs = ([(weight.path, weight.shape) for weight in one.weights] for one in (model, parent.model))
        if own != theirs or model.input.shape != parent.model.input.shape:
            raise UsageError(f"task.mt3.start_from: {self._start_from} has another network, image size or classes.")
        order = class_order(parent.class_names, self._class_names, f"task.mt3.start_from: {self._start_from}")
        model.set_weights(parent.model.get_weights())
        classifier = model.get_layer(CLASSIFIER)
        classifier.set_weights([values[..., order] for values in classifier.get_weights()])
        return {"run_dir": str(parent.run_dir), "run_id": parent.run_id, "step": parent.step}

    def training_inputs(self, batch: Features, rng: Random) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the views and the labels. Each group of `task_size` consecutive rows is one meta-learning task."""
        images, labels, positions, size = batch["image"], batch["label"], rng.positions, self._task_size
        if self._repeat_image:
            images, labels = tf.repeat(images, size, axis=0), tf.repeat(labels, size)
            positions = tf.reshape(positions[:, None] * size + tf.range(size, dtype=positions.dtype), [-1])
        return self._augmented(images, rng.at(positions), rng.at(positions // size)), labels

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        inputs, labels = self.training_inputs(batch, step.random)
        tasks, rest = divmod(labels.shape[0], self._task_size)
        if rest:
            raise UsageError(
                f"A replica takes {labels.shape[0]} images at a time, which do not divide into tasks of "
                f"{self._task_size}. Experiment.batch_size must be a multiple of task.mt3.task_size times the replicas "
                "and the accumulation steps."
            )
        weights = adaptation.read(model)
        one_task = tf.function(functools.partial(self._task, model), autograph=False)  # Traced once for all tasks.
        parts = zip(*(tf.split(values, tasks) for values in (*inputs, labels)), strict=True)
        results = [one_task(weights, *part) for part in parts]
        logs = {name: tf.add_n([result[name] for result in results]) / tasks for name in results[0]}
        logs["accuracy_before"] = accuracy(model(inputs[2], training=False)["logits"], labels)
        return logs["supervised_loss"] + self._byol_weight * logs["byol_loss"], logs

    def _task(
        self,
        model: keras.Model,
        weights: adaptation.Weights,
        first: tf.Tensor,
        second: tf.Tensor,
        supervised: tf.Tensor,
        labels: tf.Tensor,
    ) -> Features:
        """Returns one task's losses and accuracy after its inner steps."""
        views = tf.concat([first, second], axis=0)
        for _ in range(self._inner_steps):
            weights, _ = self._inner_step(model, weights, views)
        outputs = adaptation.forward(model, weights, tf.concat([views, supervised], axis=0))
        count = 2 * self._task_size
        logits = outputs["logits"][count:]
        return {
            "supervised_loss": cross_entropy(logits, labels),
            "byol_loss": byol_loss(outputs["prediction"][:count], outputs["projection"][:count]),
            "accuracy_after": accuracy(logits, labels),
        }
