"""Classification and regression on `dataset.table`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import keras
import tensorflow as tf

from expkit.data.source import DataInfo, Features
from expkit.evaluation.metrics import Errors
from expkit.experiments.supervised.task import Supervised
from expkit.models.small import mlp
from expkit.models.tables import table_inputs
from expkit.parameters import Evaluation, ModelFactory, Range
from expkit.randomness import Random
from expkit.registry import register
from expkit.task import Metric


@register("task", "table")
class TableTask(Supervised):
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

    def build(self, data: DataInfo) -> keras.Model:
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

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        results = super().evaluate(model, batch, rng)
        return results | {"target": batch["label"], **self.serve(model, batch)} if self._is_regression else results

    def metrics(self) -> Sequence[Metric]:
        return [*super().metrics(), Errors()] if self._is_regression else super().metrics()


def _squared_error(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    return tf.square(y_pred - y_true)
