"""The base class of joint training and meta-training: their network, their inputs, and adaptation to an image."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from expkit.augment.geometry import evaluation_crop
from expkit.augment.planes import to_pixels, to_unit
from expkit.augment.views import Views
from expkit.data.images import suites
from expkit.data.pipeline import has_one_shape
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.experiments.mt3 import adaptation, network, table
from expkit.experiments.mt3.augment import BatchAugment
from expkit.randomness import Purpose, Random, digest, fold
from expkit.statistics.head import Head
from expkit.vision.classifier import accuracies, evaluation_labels, predictions, top_k_hits
from expkit.vision.task import ImageSize, ImageTask

log = logging.getLogger(__name__)


class AdaptingTask(ImageTask):
    """A classifier with BYOL heads, which adapts to each image that it evaluates or serves.

    A subclass implements `training_inputs` and `loss`. The arguments are described in `Meta`.
    """

    view_names = ("view_a", "view_b", "supervised")

    def __init__(
        self,
        *,
        encoder: Callable[..., keras.Model],
        augment: Callable[[], Views],
        supervised_augment: Callable[[], Views] | None,
        batch_augment: Callable[[], BatchAugment] | None,
        image_size: ImageSize,
        hidden_width: int,
        projection_width: int,
        adapt_rate: float,
        adapt_steps: int,
        adapt_pairs: int,
    ) -> None:
        super().__init__(None, image_size, 1.0)
        self._encoder = encoder
        self._pair_views = augment()
        self._supervised_views = supervised_augment() if supervised_augment else None
        self._batch_augment = batch_augment() if batch_augment else None
        for name, made, kind in (
            ("augment", self._pair_views, Views),
            ("supervised_augment", self._supervised_views, Views),
            ("batch_augment", self._batch_augment, BatchAugment),
        ):
            if made is not None and not isinstance(made, kind):
                raise UsageError(f"{self.selector}.{name} must be a subclass of {kind.__module__}.{kind.__name__}.")
        self._head_widths = (hidden_width, projection_width)
        self._adapt_rate = adapt_rate
        self.adapt_steps = adapt_steps
        self._adapt_pairs = adapt_pairs

    def build(self, data: DataInfo) -> keras.Model:
        """Returns a model from float images to `features`, `logits`, `projection` and `prediction`."""
        if "label" not in data.features or len(data.class_names) < 2 or "target" in data.facts:
            raise UsageError(f"{self.selector} needs Experiment.train_data to have labels of at least two classes.")
        image = self.image_input(data)
        self.stages = features, projection = self._project(image)
        outputs = {
            "features": features,
            "logits": network.classifier(features, len(data.class_names)),
            "projection": projection,
            "prediction": network.head(projection, *self._head_widths, "predictor"),
        }
        return keras.Model(image, outputs, name=self.selector.removeprefix("task."))

    def training_inputs(self, batch: Features, rng: Random) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns a batch of the model's inputs for each of `view_names`, and their labels."""
        raise NotImplementedError

    def training_views(self, batch: Features, rng: Random) -> list[tf.Tensor]:
        return self.training_inputs(batch, rng)[0]

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        if has_one_shape(example):
            return example
        # Views are drawn from the resized image, in training as in adaptation.
        label = {"label": example["label"]} if "label" in example else {}
        return {"image": self._resized(example["image"][None])[0], **label}

    def adaptation_views(self, image: tf.Tensor, rng: Random) -> tf.Tensor:
        """Returns 2 × `adapt_pairs` views of one uint8 image of the model's input size.

        The random streams are keyed by the image's pixels and not by its position, so reordering or slicing a set does
        not change any image's result.
        """
        count = 2 * self._adapt_pairs
        streams = rng.at(fold(digest(image[None]), tf.range(count)))
        copies = tf.cast(tf.stack([tf.cast(image, tf.float32)] * count), tf.uint8)  # A GPU cannot stack uint8.
        views = self._pair_views.view(copies, self._size, streams)
        return tf.ensure_shape(views, [count, *image.shape])

    def logits_by_step(self, model: keras.Model, images: tf.Tensor, rng: Random) -> tf.Tensor:
        """Returns logits [batch, adapt_steps + 1, classes] for uint8 images: before adaptation and after each step.

        Each image is adapted separately, starting from the model's weights.
        """
        images = self._resized(images)
        unadapted = model(to_unit(images), training=False)["logits"][:, None]
        if not self.adapt_steps:
            return unadapted
        weights = adaptation.read(model)

        # The body is traced once, so every image uses the same key from `rng`. Eagerly, each call would advance it.
        @tf.function(autograph=False)
        def one(index: tf.Tensor) -> tf.Tensor:
            image = images[index]  # A GPU cannot map over uint8 itself.
            views = self.adaptation_views(image, rng)
            return adaptation.adapted_logits(model, weights, to_unit(image), views, self._adapt_rate, self.adapt_steps)

        # Iterations must not overlap: with parallel iterations, TensorFlow with oneDNN can crash here.
        indices = tf.range(tf.shape(images)[0])
        adapted = tf.map_fn(one, indices, fn_output_signature=unadapted.dtype, parallel_iterations=1)
        return tf.concat([unadapted, adapted], axis=1)

    def output_heads(self) -> Sequence[Head]:
        """The predictions are those after the last adaptation step, as in the export."""
        return [Head("class", self._class_names, accuracy=table.accuracy_after(self.adapt_steps))]

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        labels, logits = evaluation_labels(batch), self.logits_by_step(model, batch["image"], self._adaptation_random())
        finite = tf.reduce_all(tf.math.is_finite(logits), axis=2)
        results = accuracies(logits[:, 0], labels) | self.output_heads()[0].results(labels, logits[:, -1])
        for step in range(self.adapt_steps + 1):
            hits = top_k_hits(logits[:, step], labels, 1)
            results[table.accuracy_after(step)] = tf.where(finite[:, step], hits, 0.0)
        return results | {"adaptation/diverged": tf.cast(~tf.reduce_all(finite, axis=1), tf.float32)}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        """Classifies each image after the last adaptation step. `features` are the unadapted ones, as in `embed`."""
        if not self.adapt_steps:
            return super().serve(model, inputs)
        logits = self.logits_by_step(model, inputs["image"], self._adaptation_random())
        return {"features": self.embed(model, inputs)} | predictions(logits[:, -1])

    def without_adaptation(self) -> "AdaptingTask":
        if not self.adapt_steps:
            return self
        unadapted = copy.copy(self)
        unadapted.adapt_steps = 0
        return unadapted

    def evaluate_served(self, outputs: Features, batch: Features) -> Features:
        logits, labels = outputs["logits"], evaluation_labels(batch)
        results = {table.accuracy_after(self.adapt_steps): top_k_hits(logits, labels, 1)}
        results |= self.output_heads()[0].results(labels, logits)
        return results if self.adapt_steps else results | accuracies(logits, labels)

    def summarize(self, scores: Mapping[str, float]) -> tuple[dict[str, float], dict[str, bytes]]:
        if not scores:
            return {}, {}
        means = suites.means(scores)
        rows = table.rows({**scores, **means}, self.adapt_steps)
        log.info("Accuracy after each adaptation step:\n%s", table.as_text(rows))
        if diverged := [row.name for row in rows if scores.get(f"{row.name}/adaptation/diverged")]:
            log.warning(
                "Some images of %s got logits that are not finite, and count as misses. Lower %s.adapt_rate.",
                ", ".join(diverged),
                self.selector,
            )
        return means, {"adaptation.csv": table.as_csv(rows)}

    def _adaptation_random(self) -> Random:
        """Returns the streams that evaluation and export share. `adaptation_views` supplies their positions."""
        return Random(fold(self.experiment_seed, Purpose.EVALUATION), tf.zeros([1], tf.int64))

    def _project(self, image: keras.KerasTensor) -> list[keras.KerasTensor]:
        """Applies a new encoder and a new projector, and returns the output of each."""
        encoder = self._encoder(image.shape[1:])
        features = self.encode(encoder, image)
        if stateful := encoder.non_trainable_variables:
            raise UsageError(
                f"{self.selector}.encoder must depend on its trainable weights alone, and has {stateful[0].path}. Use "
                "group normalisation instead of batch normalisation, as @model.preact_resnet does, and no dropout."
            )
        return [features, network.head(features, *self._head_widths, "projector")]

    def _augmented(self, images: tf.Tensor, own: Random, shared: Random) -> list[tf.Tensor]:
        """Returns the model's input for each of `view_names`, from uint8 images.

        `BatchAugment.__call__` describes the random streams `own` and `shared`.
        """
        images = self._resized(images)
        first, second, supervised, noise = (own.fork() for _ in range(4))
        inputs = [self._pair_views.view(images, self._size, stream) for stream in (first, second)]
        views = self._supervised_views
        inputs.append(views.view(images, self._size, supervised) if views else to_unit(images))
        inputs = [tf.ensure_shape(values, images.shape) for values in inputs]
        return self._batch_augment(inputs, shared, noise) if self._batch_augment else inputs

    def _resized(self, images: tf.Tensor) -> tf.Tensor:
        """Returns uint8, also for deep images: an image's random streams are keyed by its pixels."""
        resized = evaluation_crop(self._levels(images), self._size, 1.0)
        return to_pixels(resized / 255) if resized.dtype.is_floating else resized
