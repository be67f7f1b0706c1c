"""What `model.compile` and `model.fit` do, as a task."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from expkit.data.padding import Padding, vary
from expkit.data.pipeline import IS_EXAMPLE, Batching
from expkit.data.source import DataInfo, Features, Source
from expkit.errors import UsageError
from expkit.experiments.supervised import wiring
from expkit.experiments.supervised.output import ADDED_LOSS, HAS_ADDED_LOSS, MeanLoss, Output
from expkit.parameters import Evaluation, ModelFactory
from expkit.randomness import Random
from expkit.registry import register
from expkit.statistics.head import Head
from expkit.task import Metric, Step, Task

log = logging.getLogger(__name__)

_Choice = str | Callable[..., Any]


@register("task", "supervised")
class Supervised(Task):
    """Trains any Keras model with Keras losses and metrics.

    A setting for several outputs is a dict by the output's name, a list in their order, or one value for all.

    Args:
        model: Returns the model. If its first parameter is named `data`, it receives the `DataInfo` of the training
            set, and if it is named `input_shape`, the shape of one example's input.
        loss: A Keras name such as 'mse', a reference such as `@keras.losses.Huber`, or a function of
            `(y_true, y_pred)`. An output may have None. If all have, the model trains on what its layers pass to
            `add_loss`.
        metrics: A list for every output, or a dict of lists. Each item is given like a loss. They are computed on the
            evaluation sets, without sample weights.
        loss_weights: Multiplies an output's loss.
        inputs: The features that the model takes: a name, a list of names, or a dict from the model's keys to names.
            None matches the model's inputs by name, or else by position.
        targets: The feature that an output predicts. None means `label`, and for several outputs `label_<output>` or
            `label_<position>`.
    """

    def __init__(
        self,
        model: ModelFactory,
        loss: _Choice | Sequence[_Choice | None] | Mapping[str, _Choice | None] | None,
        metrics: Evaluation[Sequence[_Choice] | Mapping[str, Sequence[_Choice] | _Choice]] = (),
        loss_weights: float | Sequence[float] | Mapping[str, float] = 1.0,
        inputs: str | Sequence[str] | Mapping[str, str] | None = None,
        targets: str | Sequence[str] | Mapping[str, str] | None = None,
    ) -> None:
        self._make_model, self._losses, self._metrics, self._loss_weights = model, loss, metrics, loss_weights
        self._chosen_inputs, self._targets = inputs, targets

    def build(self, data: DataInfo) -> keras.Model:
        model, self._inputs = wiring.make_model(self._make_model, data, self._chosen_inputs)
        batch = {name: tf.TensorSpec([None, *spec.shape], spec.dtype) for name, spec in data.features.items()}

        # Only a trace shows the outputs of every kind of model, and whether they are masked.
        def examine(batch: Features) -> None:
            values = self._call(model, batch, training=False)
            self._has_added_loss = bool(model.losses)
            self._adds_for_batch = len(model.losses) > sum(bool(own.regularizer) for own in model.trainable_weights)
            with tf.init_scope():
                self._outputs = self._make_outputs(list(values), data)
            for output in self._outputs:
                output.examine(batch, values[output.name])

        tf.function(examine).get_concrete_function(batch)
        for output in self._outputs:
            output.finish()
        self._trained = [output for output in self._outputs if output.loss]
        for output in self._outputs:
            output.make_head(data.class_names, is_served=self._trained == [output])
        self._has_added_loss |= not self._trained
        self._masked_value, self._has_warned = wiring.masked_value(model), False
        self.loss_spans_batch = any(output.loss and output.loss.spans_batch for output in self._outputs)
        has_features = hasattr(model, "inputs") and any(layer.name == "features" for layer in model.layers)
        self._encoder = (
            keras.Model(
                model.input if isinstance(self._inputs, dict) else model.inputs,
                model.get_layer("features").output,
                name="encoder",
            )
            if has_features
            else None
        )
        return model

    def batching(self, source: Source) -> Batching:
        """Pads as the data's own batches were padded. Other examples are padded only for a model that masks that."""
        features, padding = source.info.features, source.padding()
        if self._masked_value is not None:
            floats = [
                name for name in tf.nest.flatten(self._inputs) if name in features and features[name].dtype.is_floating
            ]
            padding = padding or Padding()
            padding = Padding({**dict.fromkeys(floats, self._masked_value), **padding.values}, padding.in_front)
        elif padding and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The batches vary in length, and no layer masks their padding. Where a training batch joins examples "
                "from two of the pipeline's batches, the model gets more padding than in model.fit."
            )
        return Batching(padding, exact=self._adds_for_batch or vary(features))

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        values = self._call(model, batch, training=True)
        if not self._trained:
            _require_added_loss(model)
            return tf.zeros([]), {}
        losses = {output: output.mean_loss(batch, values[output.name]) for output in self._trained}
        logs = {f"{output.name}_loss": loss for output, loss in losses.items() if len(losses) > 1}
        return tf.add_n([output.weight * loss for output, loss in losses.items()]), logs

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        results = self.evaluate_served(self._call(model, batch, training=False), batch)
        if not self._has_added_loss:
            return results
        if not self._trained:
            _require_added_loss(model)
        if self._adds_for_batch and tf.distribute.get_replica_context().num_replicas_in_sync > 1:
            # The copies that even out the replicas' shares must not enter a term of the whole batch.
            count = tf.maximum(1, tf.math.count_nonzero(batch[IS_EXAMPLE], dtype=tf.int32))
            self._call(model, {name: values[:count] for name, values in batch.items()}, training=False)
        added = sum(tf.reduce_sum(tf.cast(term, tf.float32)) for term in model.losses)
        return results | {ADDED_LOSS: results[ADDED_LOSS] + added, HAS_ADDED_LOSS: results[HAS_ADDED_LOSS] + 1}

    def evaluate_served(self, outputs: Features, batch: Features) -> Features:
        results = {
            key: own for output in self._outputs for key, own in output.evaluate(batch, outputs[output.name]).items()
        }
        if self._has_added_loss:
            rows = tf.shape(batch[tf.nest.flatten(self._inputs)[0]])[:1]
            results |= dict.fromkeys((ADDED_LOSS, HAS_ADDED_LOSS), tf.zeros(rows))
        return results

    def metrics(self) -> Sequence[Metric]:
        own = (metric for output in self._outputs for metric in output.metrics())
        return [MeanLoss(self._trained, self._has_added_loss), *own]

    def output_heads(self) -> Sequence[Head]:
        return [output.head for output in self._outputs if output.head]

    def embed(self, model: keras.Model, batch: Features) -> tf.Tensor:
        """Returns the output of the layer `features`, or else the model's output of that name or its only one."""
        values = self._call(self._encoder or model, batch, training=False)
        if len(values) > 1 and "features" not in values:
            raise UsageError("It is unclear which output represents an example. Name a layer 'features'.")
        return values.get("features", next(iter(values.values())))

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        specs = {name: data.features[name] for name in tf.nest.flatten(self._inputs)}
        return {name: tf.TensorSpec([None, *spec.shape], spec.dtype) for name, spec in specs.items()}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        """Returns the model's outputs. A classifier with one loss adds `probabilities`, and `class_id` or `present`."""
        values = self._call(model, inputs, training=False)
        if len(self._trained) != 1:
            return values
        return self._trained[0].predictions(values[self._trained[0].name]) | values

    def ensemble(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        combined = super().ensemble(outputs)
        for head in (head for head in self.output_heads() if head.kind != "values" and head.is_served):
            if combined["probabilities"].shape[1:] == (len(head.names),):  # The model's own output may have that name.
                combined |= head.served(combined["probabilities"])
        return combined

    def _call(self, model: keras.Model, batch: Features, training: bool) -> Features:
        inputs = tf.nest.map_structure(lambda name: batch[name], self._inputs)
        return wiring.named_outputs(model, model(inputs, training=training))

    def _make_outputs(self, names: list[str], data: DataInfo) -> list[Output]:
        losses = {name: loss for name, loss in wiring.by_output(self._losses, names, "loss").items() if loss}
        weights = wiring.by_output(self._loss_weights, names, "loss_weights")
        targets = wiring.by_output(self._targets, names, "targets")
        wanted = self._metrics if isinstance(self._metrics, Mapping) else dict.fromkeys(losses or names, self._metrics)
        metrics = wiring.by_output(wanted, names, "metrics")
        scored = [name for name in names if name in losses or metrics.get(name)]
        outputs = []
        for name in scored:
            suffixes = [f"_{name}", f"_{names.index(name)}", ""]
            target = targets.get(name) or _feature(data, "label", suffixes if len(scored) == 1 else suffixes[:2])
            if not target:
                raise UsageError(
                    f"The output {name!r} has no target among the features {', '.join(data.features)}. Set "
                    "task.supervised.targets."
                )
            wiring.require_feature(data, target, "targets")
            prefix = f"{name}/" if len(scored) > 1 else ""
            weight = _feature(data, "sample_weight", suffixes)
            own = tf.nest.flatten(metrics.get(name, ()))
            outputs.append(Output(name, prefix, target, weight, losses.get(name), weights.get(name, 1.0), own))
        return outputs


def _require_added_loss(model: keras.Model) -> None:
    if not model.losses:
        raise UsageError(
            "There is no loss: task.supervised.loss gives no output one, and no layer calls `add_loss` in both "
            "training and evaluation."
        )


def _feature(data: DataInfo, stem: str, suffixes: Sequence[str]) -> str | None:
    return next((stem + suffix for suffix in suffixes if stem + suffix in data.features), None)
