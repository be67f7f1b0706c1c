"""Supervised learning on images and volumes, with several inputs and outputs that are matched by name."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf

from expkit.augment.aligned import Aligned
from expkit.data.hdf5.files import INPUT, LABEL, MISSING
from expkit.data.scans import finder
from expkit.data.scans.grid import Normalization
from expkit.data.scans.source import FACTS, FEATURE
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.evaluation.scores import MSE, Accuracy, Auc, Concordance, Dice, Score, Sensitivity, Specificity
from expkit.experiments.medical import new_samples, slices
from expkit.experiments.medical.class_weights import ClassWeights, weigh
from expkit.experiments.medical.network import assemble
from expkit.experiments.medical.outputs import Kind, Output, identifier, input_shapes, outputs_of, require_known
from expkit.experiments.medical.predictions import Masks, Predictions
from expkit.experiments.medical.scoring import Labelled, LossScore
from expkit.experiments.medical.whole_scans import NAME, WholeScans
from expkit.losses import L1, Cox, CrossEntropy, Loss, SoftDice, Terms, batch_mean
from expkit.losses.probabilities import final_activation
from expkit.parameters import (
    AugmentFactory,
    Evaluation,
    LossFactory,
    MetricFactory,
    ModelFactory,
    NonNegativeFloat,
    OverriddenBy,
    PositiveFloat,
    PositiveInt,
)
from expkit.prediction import Prediction
from expkit.randomness import Random
from expkit.registry import register
from expkit.statistics.head import Head
from expkit.task import Metric, Step, Task

log = logging.getLogger(__name__)

_LOSSES: dict[Kind, Callable[[], Loss]] = {"class": CrossEntropy, "mask": SoftDice, "survival": Cox, "values": L1}
_SCORES: dict[Kind, Sequence[Callable[[], Score]]] = {
    "class": (Accuracy, Auc, Sensitivity, Specificity),
    "mask": (Dice, Sensitivity, Specificity),
    "survival": (Concordance,),
    "values": (MSE,),
}


@register("task", "medical")
class Medical(Task):
    """Predicts classes, masks, survival and continuous values from HDF5 samples, or from whole scans.

    Each label in the files is one output of the model. Settings that are dicts are keyed by the output's name, and an
    output that is left out gets the default for its kind.

    Args:
        network: The backbone, which maps the stacked images to features, feature maps, or a dict with `features` and
            `maps`. The task adds the heads. None uses a small U-Net for mask and image outputs, and otherwise a small
            ResNet-18.
        model: A complete model, to use instead of `network`. It is called with two dicts, the shapes of the inputs and
            of the outputs. The model must map a dict of inputs to a dict of outputs, with logits for classes and masks.
        augment: An augmentation that transforms an example's images and masks together.
        kinds: The kind of each label, 'class', 'mask', 'survival' or 'values', where it cannot be inferred from the
            data or is inferred wrongly.
        losses: The `@loss` for each output.
        loss_weights: The weight of each output's loss in the total loss. The default is 1.
        class_weights: 'balanced', 'none', or a dict that gives each output one of those or a list of weights. None uses
            the data's class_weights.json.
        metrics: A list of `@metric` references for each output.
        store_masks: Whether to store every predicted mask with the result of an evaluation, in masks.npz.
        spacing: For scans, the size in millimetres of the voxels that the network sees, in RAS order.
        shape: For scans, the size to which each is padded or cropped. By default it holds the largest training
            scan, at a spacing that needs at most 96³ voxels.
        normalization: For scans, as in `task.segment`: one kind for all channels, or a list with one for each.
    """

    def __init__(
        self,
        network: Annotated[ModelFactory | None, OverriddenBy("model")] = None,
        model: ModelFactory | None = None,
        augment: AugmentFactory = Aligned,
        kinds: Mapping[str, Kind] | None = None,
        losses: Mapping[str, LossFactory] | None = None,
        loss_weights: Mapping[str, NonNegativeFloat] | None = None,
        class_weights: ClassWeights = None,
        metrics: Evaluation[Mapping[str, Sequence[MetricFactory]] | None] = None,
        store_masks: Evaluation[bool] = False,
        spacing: Sequence[PositiveFloat] | None = None,
        shape: Sequence[PositiveInt] | None = None,
        normalization: Normalization | Sequence[Normalization] | None = None,
    ) -> None:
        self._scan_settings = spacing, shape, normalization
        self._network, self._model, self._augment = network, model, augment()
        self._kinds, self._class_weights, self._store_masks = kinds or {}, class_weights, store_masks
        self._loss_factories, self._loss_weights, self._score_factories = (
            losses or {},
            loss_weights or {},
            metrics or {},
        )

    def build(self, data: DataInfo) -> keras.Model:
        self.whole_scans = WholeScans(data, *self._scan_settings) if FACTS in data.facts else None
        if self.whole_scans:
            data = self.whole_scans.info()
        elif any(self._scan_settings):
            raise UsageError("task.medical.spacing, .shape and .normalization have an effect only on @dataset.nifti.")
        self._data, self._shapes, self._outputs = data, input_shapes(data), outputs_of(data, self._kinds)
        names = [output.name for output in self._outputs]
        require_known(self._loss_factories, names, "task.medical.losses")
        require_known(self._loss_weights, names, "task.medical.loss_weights")
        require_known(self._score_factories, names, "task.medical.metrics")
        for group in (self._shapes, names):
            if len(set(map(identifier, group))) < len(group):
                raise UsageError(f"These names must differ in their letters or digits: {', '.join(group)}.")
        if self._store_masks and all(output.kind != "mask" for output in self._outputs):
            raise UsageError("task.medical.store_masks has no effect: none of the outputs is a mask.")
        self._losses = {
            output.name: _made(self._loss_factories.get(output.name, _LOSSES[output.kind]), Loss, output)
            for output in self._outputs
        }
        self._scores = {output.name: self._make_scores(output) for output in self._outputs}
        self._weighed = weigh(self._outputs, self._losses, self._class_weights, data.facts["class_weights"])
        # With missing labels, the mean over a batch's labelled examples is not the mean of its micro-batches' means.
        self.loss_spans_batch = any(out.missing or self._losses[out.name].spans_batch for out in self._outputs)
        if self._model:
            return self._model(dict(self._shapes), {output.name: output.shape for output in self._outputs})
        return assemble(self._network, self._shapes, self._outputs)

    def initialize(self, model: keras.Model) -> None:
        if self.whole_scans:
            log.info("Scans are prepared by this plan:\n%s", self.whole_scans)
        for output in self._outputs:
            weights = self._weighed.get(output.name)
            weighing = f", with class weights {[round(weight, 4) for weight in weights]}" if weights else ""
            log.info("Learning %s by %s%s.", output, type(self._losses[output.name]).__name__, weighing)

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        return self.whole_scans.prepare(example) if self.whole_scans else example

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        inputs, targets = self._augmented(batch, step.random)
        predictions = self._predict(model, inputs, training=True)
        logs, total = {}, tf.zeros([])
        for output in self._outputs:
            target, labelled = targets[output.name], output.labelled(targets[output.name])
            if output.missing_is_nan:  # A weight of 0 would not keep NaN out of the gradient.
                target = tf.where(tf.math.is_nan(target), 0.0, target)
            values, weights = self._losses[output.name](target, predictions[output.name])
            loss = logs[f"{output.name}_loss"] = batch_mean(Terms(values, weights * labelled))
            total += self._loss_weights.get(output.name, 1.0) * loss
        return total, logs

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        return self._results(batch, self._predict(model, self._unpacked(batch)[0], training=False))

    def evaluate_served(self, outputs: Features, batch: Features) -> Features:
        predictions = {}
        for output in self._outputs:
            name = identifier(output.name)
            if output.classes:
                predictions[output.name] = tf.math.log(tf.maximum(outputs[f"{name}_probabilities"], 1e-30))
            elif output.kind == "survival":
                predictions[output.name] = outputs[f"{name}_log_risk"][:, None]
            else:
                predictions[output.name] = outputs[f"{name}_values"]
        return self._results(batch, predictions)

    def _results(self, batch: Features, predictions: Features) -> Features:
        inputs, targets = self._unpacked(batch)
        results = {"file": batch["file"], "subject": batch["subject"]}
        results |= Predictions(self._outputs).measure(targets, predictions)
        for output in self._outputs:
            if head := output.head:
                truth = targets[output.name]
                if output.classes:
                    truth = tf.where(tf.reduce_max(truth, 1) > 0, tf.argmax(truth, 1, tf.int32), -1)
                else:
                    truth = tf.where(output.labelled(truth)[:, None] > 0, truth, math.nan)
                results |= head.results(truth, predictions[output.name])
            for score in self._scores[output.name]:
                results |= Labelled(score, output).measure(targets[output.name], predictions[output.name])
        for name, image in self._backdrops().items():
            results |= slices.Gallery(identifier(name)).measure(inputs[image], targets[name], predictions[name])
        return results | (Masks(self._outputs).measure(predictions) if self._store_masks else {})

    def metrics(self) -> Sequence[Metric]:
        return [
            Predictions(self._outputs),
            *(Labelled(score, output) for output in self._outputs for score in self._scores[output.name]),
            *(slices.Gallery(identifier(name)) for name in self._backdrops()),
            *([Masks(self._outputs)] if self._store_masks else []),
        ]

    def output_heads(self) -> Sequence[Head]:
        return [head for output in self._outputs if (head := output.head)]

    def summarize(self, scores: Mapping[str, float]) -> tuple[dict[str, float], dict[str, bytes]]:
        """Adds each set's `loss`: the weighted sum of the losses of the outputs that have labels in that set."""
        totals = {}
        for name in sorted({key.partition("/")[0] for key in scores}):
            terms = [
                self._loss_weights.get(output.name, 1.0) * scores[f"{name}/{output.name}_loss"]
                for output in self._outputs
                if scores[f"{name}/{output.name}_labelled"]
            ]
            totals[f"{name}/loss"] = sum(terms) if terms else math.nan
        return totals, {}

    def preview(self, batch: Features, step: Step) -> Features:
        inputs, targets = self._augmented(batch, step.random)
        pictures = {f"input/{name}": slices.grey(image) for name, image in inputs.items() if image.shape.rank > 3}
        for name, image in self._backdrops().items():
            mask, backdrop = slices.fullest_slices(targets[name], inputs[image])
            pictures[f"mask/{name}"] = slices.overlay(backdrop, mask)
        return pictures

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        shapes = self._shapes if FACTS in data.facts else input_shapes(data)
        return {identifier(name): tf.TensorSpec([None, *shape]) for name, shape in shapes.items()}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        predictions = self._predict(model, {name: inputs[identifier(name)] for name in self._shapes}, training=False)
        outputs = {}
        for output in self._outputs:
            name, prediction = identifier(output.name), predictions[output.name]
            if output.classes:
                outputs[f"{name}_probabilities"] = tf.nn.softmax(prediction)
                outputs[f"{name}_class"] = tf.gather(output.classes, tf.argmax(prediction, axis=-1))
            elif output.kind == "survival":
                outputs[f"{name}_log_risk"] = prediction[:, 0]
            else:
                outputs[f"{name}_values"] = prediction
        return outputs

    def raw_inputs(self, batch: Features, data: DataInfo) -> Features:
        if self.whole_scans:
            return {
                NAME: tf.stack([self.whole_scans.prepare({FEATURE: scan})[INPUT + NAME] for scan in batch[FEATURE]])
            }
        return {identifier(name): batch[INPUT + name] for name in self._shapes}

    def predict_files(self, prediction: Prediction) -> int:
        """Also reads scans or HDF5 samples, whichever the model was trained on."""
        if self.whole_scans and prediction.input.suffix.lower() not in (".npz", ".npy"):
            cases = finder.to_predict(
                prediction.input, self.whole_scans.scans, prediction.table_settings.get("encoding")
            )
            outputs = (self._predict_scan(prediction.trained, case.images) for case in cases)
            return prediction.write_rows(outputs, [case.name for case in cases])
        if files := new_samples.files_at(prediction.input):
            samples = (new_samples.read(file, self._shapes) for file in files)
            examples = ({identifier(name): array for name, array in sample.items()} for sample in samples)
            return prediction.write_rows(prediction.outputs_for(examples), [file.name for file in files])
        return prediction.write_rows()

    def ensemble(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Takes each class from the mean probabilities."""
        combined = super().ensemble(outputs)
        for output in (output for output in self._outputs if output.classes):
            name = identifier(output.name)
            classes = np.array(output.classes, combined[f"{name}_class"].dtype)
            combined[f"{name}_class"] = classes[combined[f"{name}_probabilities"].argmax(axis=-1)]
        return combined

    def _predict_scan(self, trained: Any, files: Sequence[Path]) -> dict[str, np.ndarray]:
        """Predicts one scan on each fold's own grid, and gives classes by name where the table named them."""
        outputs = trained.combine(
            [one.predict(**{NAME: one.task.whole_scans.read(files)[None]}) for one in trained.members]
        )
        for output in (output for output in self._outputs if output.names):
            key = f"{identifier(output.name)}_class"
            outputs[key] = np.array(output.names)[outputs[key]]
        return outputs

    def _make_scores(self, output: Output) -> list[Score]:
        factories = self._score_factories.get(output.name, _SCORES[output.kind])
        scores = [LossScore(self._losses[output.name]), *(_made(factory, Score, output) for factory in factories)]
        if len({score.name for score in scores}) < len(scores):
            raise UsageError(f"task.medical.metrics: two metrics of {output.name!r} have one name.")
        return scores

    def _backdrops(self) -> dict[str, str]:
        """Returns, for each mask, the first input of its size."""
        masks = [output for output in self._outputs if output.kind == "mask"]
        return {
            mask.name: name
            for mask in masks
            for name in reversed(self._shapes)
            if self._shapes[name][:-1] == mask.space
        }

    def _unpacked(self, batch: Features) -> tuple[Features, Features]:
        """Returns the inputs and the targets by name."""
        for key in sorted({*batch, *self._data.features}):
            own = list(batch[key].shape[1:]) if key in batch else "absent"
            trained = list(self._data.features[key].shape) if key in self._data.features else "absent"
            if key.startswith((INPUT, LABEL)) and own != trained:
                raise UsageError(f"/{key} is {own} in the data to evaluate, and was {trained} in the training data.")
        inputs = {name: batch[INPUT + name] for name in self._shapes}
        return inputs, {output.name: output.target(batch[output.key]) for output in self._outputs}

    def _augmented(self, batch: Features, random: Random) -> tuple[Features, Features]:
        inputs, targets = self._unpacked(batch)
        images, masks, pictures = self._augment(
            {name: image for name, image in inputs.items() if image.shape.rank > 3},
            {out.name: targets[out.name] for out in self._outputs if out.kind == "mask"},
            {out.name: targets[out.name] for out in self._outputs if out.kind == "values" and out.space},
            random,
        )
        # Padding becomes background, except in examples with missing labels, where it is marked as missing too.
        for name, mask in masks.items():
            lacking = tf.reduce_any(targets[name] < 0, list(range(1, mask.shape.rank)), keepdims=True)
            padding = tf.where(lacking, float(MISSING), tf.one_hot(0, mask.shape[-1]))
            targets[name] = tf.where(tf.reduce_all(tf.equal(mask, 0), axis=-1, keepdims=True), padding, mask)
        for name, picture in pictures.items():
            lacking = tf.reduce_all(tf.equal(targets[name], MISSING), list(range(1, picture.shape.rank)), keepdims=True)
            targets[name] = tf.where(lacking, float(MISSING), picture)
        return inputs | images, targets

    def _predict(self, model: keras.Model, inputs: Features, training: bool) -> Features:
        predictions = model(inputs, training=training)
        expected = {output.name: output.shape for output in self._outputs}
        given = {k: tuple(v.shape[1:]) for k, v in predictions.items()} if isinstance(predictions, dict) else "no dict"
        if given != expected:
            raise UsageError(f"task.medical.model must give a dict with the shapes {expected}, and gives {given}.")
        for output in self._outputs:
            # Keras sets this attribute on the output of its softmax and sigmoid, also outside a graph.
            is_activated = hasattr(predictions[output.name], "_keras_logits")
            if output.classes and (is_activated or final_activation(predictions[output.name])):
                raise UsageError(
                    f"task.medical.model must give logits for {output.name!r}. Remove its last activation."
                )
        return {name: tf.cast(prediction, tf.float32) for name, prediction in predictions.items()}


def _made(factory: Callable[[], Any], base: type, output: Output) -> Any:
    made: Any = factory()
    kinds = getattr(made, "kinds", ())
    if not isinstance(made, base):
        raise UsageError(f"{factory!r} must return a {base.__name__}, but it returned a {type(made).__name__}.")
    if output.kind not in kinds:
        raise UsageError(f"{factory!r} is for the kind {' or '.join(kinds)}, and does not suit {output}.")
    return made
