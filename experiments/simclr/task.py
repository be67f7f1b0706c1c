"""Contrastive pretraining, with a linear probe that trains alongside it."""

from typing import Annotated, Literal

import keras
import tensorflow as tf

from expkit.augment.geometry import Size, evaluation_crop
from expkit.augment.planes import to_unit
from expkit.augment.views import SimclrViews, Views
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.experiments.simclr import heads
from expkit.experiments.simclr.accuracy import top_k_hits
from expkit.experiments.simclr.objective import contrast
from expkit.models.resnet import resnet
from expkit.parameters import AugmentFactory, ModelFactory, NonNegativeFloat, PositiveFloat, PositiveInt, Range
from expkit.randomness import Random
from expkit.registry import register
from expkit.task import Step, Task

# `prepare` replaces `image` by one of these, so a batch tells whether it has been cropped.
_TRAINING_CROPS = "training_crops"
_EVALUATION_CROP = "evaluation_crop"


@register("task", "simclr")
class SimCLR(Task):
    """SimCLR: learns features by matching two random views of each image.

    Args:
        encoder: From images to features [batch, width].
        augment: A `Views`.
        image_size: Of the views, as one side or (height, width). None takes the data's own.
        normalize: Compare projections by cosine. Otherwise, by dot product.
        projection_layers: 0 contrasts the encoder's output itself.
        projection_hidden_width: None takes the encoder's width.
        feature_layer: What the probe reads and the export calls `features`: 0 is the encoder's output, k that of
            projection layer k, and -1 the projection.
        probe: If the data has labels, train a linear classifier on the features. It sends them no gradient.
        weight_decay: Adds weight_decay × Σw²/2 to the loss, apart from any decay in the optimizer.
        decayed: The variables in that sum: the probe's kernel, or all but normalisation scales and offsets.
    """

    def __init__(
        self,
        encoder: ModelFactory = resnet,
        augment: AugmentFactory = SimclrViews,
        image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
        temperature: PositiveFloat = 0.1,
        normalize: bool = True,
        projection_layers: Annotated[int, Range(at_least=0)] = 3,
        projection_hidden_width: PositiveInt | None = None,
        projection_width: PositiveInt = 128,
        feature_layer: Annotated[int, Range(at_least=-1)] = 0,
        probe: bool = True,
        weight_decay: NonNegativeFloat = 0.0,
        decayed: Literal["classifier", "all_but_norm"] = "classifier",
    ) -> None:
        if feature_layer > projection_layers:
            raise UsageError(
                f"task.simclr.feature_layer is {feature_layer}, but projection_layers is only {projection_layers}."
            )
        if projection_hidden_width is not None and projection_layers < 2:
            raise UsageError("task.simclr.projection_hidden_width has no effect with fewer than 2 projection_layers.")
        self._views = augment()
        if not isinstance(self._views, Views):
            raise UsageError("task.simclr.augment must be a subclass of expkit.augment.views.Views.")
        self._encoder = encoder
        self._image_size = (image_size, image_size) if isinstance(image_size, int) else image_size
        self._temperature = temperature
        self._normalize = normalize
        self._projection_layers = projection_layers
        self._projection_hidden_width = projection_hidden_width
        self._projection_width = projection_width
        self._feature_layer = feature_layer
        self._probe = probe
        self._weight_decay = weight_decay
        self._decayed = decayed

    def build(self, data: DataInfo) -> keras.Model:
        """Returns a model from float images to `features`, `projection` and, with a probe, `logits`."""
        self._size, channels = self._view_shape(data)
        image = keras.Input((*self._size, channels), name="image")
        encoded = self._encoder((*self._size, channels))(image)
        if not isinstance(encoded, keras.KerasTensor) or len(encoded.shape) != 2:
            raise UsageError(f"task.simclr.encoder must give features [batch, width], and gives {encoded}.")
        hidden_width = self._projection_hidden_width or encoded.shape[1]
        head = heads.projection_head(encoded, self._projection_layers, hidden_width, self._projection_width)
        stages = [encoded, *head]
        features = keras.layers.Identity(dtype="float32", name="selected_features")(stages[self._feature_layer])
        outputs = {"features": features, "projection": stages[-1]}
        if self._probe and data.class_names and "label" in data.features:
            outputs["logits"] = heads.linear_probe(features, len(data.class_names))
        elif self._weight_decay and self._decayed == "classifier":
            raise UsageError(
                "task.simclr.weight_decay applies to the probe, and this run has none. Set it to 0, or set "
                "task.simclr.decayed = 'all_but_norm'."
            )
        return keras.Model(image, outputs, name="simclr")

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        image = example["image"]
        if training:
            crops = {_TRAINING_CROPS: tf.stack([self._views.crop_example(image, self._size, rng) for _ in "ab"])}
        else:
            crops = {_EVALUATION_CROP: evaluation_crop(image[None], self._size)[0]}
        return crops | ({"label": example["label"]} if "label" in example else {})

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        views = self._two_views(batch, step.random)
        if views[0].shape[0] == 1 and tf.distribute.get_strategy().num_replicas_in_sync == 1:
            raise UsageError("Experiment.batch_size must be at least 2: SimCLR's negatives are the other examples.")
        # One pass, so that batch normalisation cannot tell a view from its partner by their statistics.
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
            logs["supervised_loss"] = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            logs["supervised_acc"] = tf.reduce_mean(top_k_hits(logits, labels, 1))
            loss += logs["supervised_loss"]
        return loss, logs

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        crops = batch[_EVALUATION_CROP] if _EVALUATION_CROP in batch else evaluation_crop(batch["image"], self._size)
        outputs = model(to_unit(crops), training=False)
        results = {"regularization_loss": tf.fill(tf.shape(crops)[:1], self._decay(model))}
        if "logits" in outputs:
            if "label" not in batch:
                raise UsageError("Experiment.eval_data has a set without labels, on which the probe cannot be scored.")
            results |= {f"label_top_{k}_accuracy": top_k_hits(outputs["logits"], batch["label"], k) for k in (1, 5)}
        return results

    def preview(self, batch: Features, step: Step) -> Features:
        views = dict(zip(("view_a", "view_b"), self._two_views(batch, step.random), strict=True))
        return {name: view if view.shape[-1] == 3 else view[..., :1] for name, view in views.items()}

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        return {"image": tf.TensorSpec([None, None, None, data.features["image"].shape[-1]], tf.uint8)}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        outputs = model(to_unit(evaluation_crop(inputs["image"], self._size)), training=False)
        served = {"features": outputs["features"]}
        if "logits" in outputs:
            served["logits"] = logits = outputs["logits"]
            served["probabilities"] = tf.nn.softmax(logits)
            served["class_id"] = tf.argmax(logits, axis=1, output_type=tf.int32)
        return served

    def _view_shape(self, data: DataInfo) -> tuple[Size, int]:
        """Returns the size and the channel count of a view."""
        spec = data.features.get("image")
        if spec is None or spec.dtype != tf.uint8 or spec.shape.rank != 3 or spec.shape[2] is None:
            found = ", ".join(f"{name} {item.dtype.name} {item.shape}" for name, item in data.features.items())
            raise UsageError(
                f"task.simclr needs `image` as uint8 [height, width, channels], and Experiment.train_data has {found}."
            )
        height, width = self._image_size or spec.shape[:2]
        if height is None or width is None:
            raise UsageError("task.simclr.image_size must be set, because the images differ in size.")
        return (height, width), spec.shape[2]

    def _two_views(self, batch: Features, rng: Random) -> list[tf.Tensor]:
        if _TRAINING_CROPS in batch:
            return [self._views.view_of_crops(crops, rng) for crops in tf.unstack(batch[_TRAINING_CROPS], axis=1)]
        return [self._views.view(batch["image"], self._size, rng) for _ in "ab"]

    def _decay(self, model: keras.Model) -> tf.Tensor:
        if not self._weight_decay:
            return tf.zeros([])
        if self._decayed == "classifier":
            variables = [model.get_layer(heads.CLASSIFIER).kernel]
        else:
            variables = [variable for variable in model.trainable_variables if variable.name not in ("gamma", "beta")]
        return self._weight_decay * tf.add_n([tf.nn.l2_loss(variable.value) for variable in variables])
