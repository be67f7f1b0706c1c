"""Classification and regression on `dataset.table`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf

import expkit
from expkit.data.source import Features
from expkit.experiments.supervised.task import Supervised
from expkit.models.small import mlp
from expkit.models.tables import table_inputs
from expkit.parameters import Evaluation, ModelFactory, Range


@expkit.register("task", "table")
class Table(Supervised):
    """Predicts the target of dataset.table from its raw columns.

    Classes are trained with cross-entropy and scored by `accuracy`. A regression is trained with the squared error of
    the standardised target, and scored by `mae`, `rmse` and `r2` in the target's own unit.

    Args:
        encoder: Maps the encoded columns, one vector per row, to features.
        dropout: The dropout rate on the encoder's input and output.
        metrics: Further metrics, as for task.supervised, such as `@metric.auc`.
    """

    def __init__(
        self,
        encoder: ModelFactory = mlp,
        dropout: Annotated[float, Range(at_least=0, below=1)] = 0.0,
        metrics: Evaluation[Sequence[str | Callable[..., Any]]] = (),
    ) -> None:
        self._make_encoder, self._dropout, self._more_metrics = encoder, dropout, metrics

    def build(self, data: expkit.DataInfo) -> keras.Model:
        inputs, x = table_inputs(data)
        x = keras.layers.Dropout(self._dropout, name="encoded.dropout")(x)
        x = keras.layers.Dropout(self._dropout, name="features.dropout")(self._make_encoder(x.shape[1:])(x))
        self._is_regression = not data.class_names
        x = keras.layers.Dense(len(data.class_names) or 1, dtype="float32", name="table.head")(x)
        if self._is_regression:
            target = data.facts["table"]["target"]
            x = keras.layers.Rescaling(target["deviation"], target["mean"], dtype="float32", name="table.unit")(x)
            model = keras.Model(inputs, {"prediction": x[:, 0]}, name="table.model")
            super().__init__(lambda: model, _squared_error, self._more_metrics, target["deviation"] ** -2)
        else:
            model = keras.Model(inputs, {"logits": x}, name="table.model")
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            super().__init__(lambda: model, loss, ["accuracy", *self._more_metrics])
        return super().build(data)

    def evaluate(self, model: keras.Model, batch: Features, rng: expkit.Random) -> Features:
        results = super().evaluate(model, batch, rng)
        return results | {"target": batch["label"]} if self._is_regression else results

    def metrics(self) -> Sequence[expkit.Metric]:
        return [*super().metrics(), _Errors()] if self._is_regression else super().metrics()


def _squared_error(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    return tf.square(y_pred - y_true)


class _Errors(expkit.Metric):
    """In float64: Keras's R² loses all digits when the target's mean is large beside its spread."""

    inputs = ("target", "prediction:loss")

    def __init__(self) -> None:
        self.higher_is_better = {"mae": False, "rmse": False, "r2": True}
        self._batches: list[np.ndarray] = []

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        self._batches.append(np.stack([results[name] for name in self.inputs]).astype(np.float64))

    def result(self) -> dict[str, float]:
        target, squares = np.concatenate(self._batches, axis=1)
        r2 = 1 - squares.mean() / target.var() if np.ptp(target) else math.nan
        return {"mae": np.sqrt(squares).mean(), "rmse": np.sqrt(squares.mean()), "r2": r2}
