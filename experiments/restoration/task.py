"""Predicts clean tiles from degraded ones."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from expkit.data.faults import cause
from expkit.data.pipeline import has_one_shape
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError, suggest
from expkit.evaluation.scores import Score, Scored
from expkit.evaluation.scores.fidelity import MSE, PSNR
from expkit.experiments.restoration import records, scaling, scenes
from expkit.experiments.restoration.previews import Previews
from expkit.losses import Loss, batch_mean
from expkit.losses.standard import L1
from expkit.models.multi_date import multi_date_unet
from expkit.parameters import (
    Evaluation,
    LossFactory,
    MetricFactory,
    ModelFactory,
    NonNegativeInt,
    Operating,
    PositiveFloat,
    PositiveInt,
)
from expkit.prediction import Prediction
from expkit.randomness import Random
from expkit.registry import register
from expkit.task import Metric, Step, Task

_CLOUDY = {"s2_target": "s2_t", "s2_20m_target": "s2_20m_t"}


@register("task", "restoration")
class Restoration(Task):
    """Image restoration: predicts target tiles from input tiles, each [height, width, bands] and matched by key.

    Args:
        network: An image-to-image model. It is called with the shapes of the available inputs and of the targets, as
            `expkit.models.tiles` describes.
        targets: The keys to predict. Their losses are added.
        inputs: The keys that the network must use. By default the network chooses among the tiles that are not targets
            and are not named `*_target`.
        scales: Maps a key prefix to the number by which the raw values of such keys are divided. Integer `s1_*`, `s2_*`
            and `dem` of 16 bits or more default to decloud's scales: 65535, 10000 and 10000.
        loss: The loss for each target, computed on scaled values.
        flips: Whether to flip each training example at random, and to transpose it if it is square. All of its tiles
            get the same transformation.
        metrics: The metrics for each target. They are computed on scaled values, except for the MSE, which is in the
            data's own units.
        baselines: Maps a target to a key that is also scored as if it were the prediction, as `input_<metric>`. The
            default is the cloudy image `s2_t`.
        previews: The number of examples of each evaluation set to draw in preview images.
        borders: Border widths in pixels. For each, the export has an output `<target>_pad<border>`: the prediction in
            raw units, with that border cropped from every side.
        scene_tile: The side in pixels of the tiles in which a GeoTIFF scene is predicted. The default is the size of
            the training tiles. Larger ones give the network more context, and need more memory.
    """

    def __init__(
        self,
        network: ModelFactory = multi_date_unet,
        targets: Sequence[str] = ("s2_target",),
        inputs: Sequence[str] | None = None,
        scales: Mapping[str, PositiveFloat] | None = None,
        loss: LossFactory = L1,
        flips: bool = False,
        metrics: Evaluation[Sequence[MetricFactory]] = (MSE, PSNR),
        baselines: Evaluation[Mapping[str, str] | None] = None,
        previews: Operating[NonNegativeInt] = 1,
        borders: Operating[Sequence[PositiveInt]] = (32, 64, 128, 256),
        scene_tile: Operating[PositiveInt | None] = None,
    ) -> None:
        if not targets or len(set(targets)) < len(targets):
            raise UsageError(f"task.restoration.targets needs at least one key, each once, and is {list(targets)}.")
        if both := set(targets) & set(inputs or ()):
            raise UsageError(f"task.restoration.inputs has {min(both)!r}, which is also a target.")
        self._loss: Loss = loss()
        self._scores: list[Score] = [metric() for metric in metrics]
        for factory, made in zip((loss, *metrics), (self._loss, *self._scores), strict=True):
            if "values" not in getattr(made, "kinds", ()):
                raise UsageError(f"task.restoration cannot use {factory!r}, which does not compare plain values.")
        if len({score.name for score in self._scores}) < len(self._scores):
            raise UsageError("task.restoration.metrics has two of one name.")
        self.loss_spans_batch = self._loss.spans_batch
        self._network, self._targets, self._wanted_inputs = network, sorted(targets), inputs
        self._given_scales, self._given_baselines = scales or {}, baselines
        self._flips, self._previews, self._borders = flips, previews, borders
        self._scene_tile = scene_tile

    def build(self, data: DataInfo) -> keras.Model:
        """Returns a model from raw inputs to scaled predictions, both as dicts."""
        tiles = {key: tuple(spec.shape) for key, spec in sorted(data.features.items()) if _is_tile(spec)}
        targets = _select(tiles, self._targets, "targets")
        if self._wanted_inputs is None:
            offered = {key: shape for key, shape in tiles.items() if key not in targets and not key.endswith("_target")}
        else:
            offered = _select(tiles, self._wanted_inputs, "inputs")
        network = self._network(offered, targets)
        self._inputs = self._inputs_of(network, offered)
        self._baselines = self._choose_baselines(tiles)
        self._specs = {key: data.features[key] for key in (*self._inputs, *targets, *self._baselines.values())}
        self._scales = scaling.resolve(self._specs, self._given_scales)

        raw = {key: keras.Input(network.input[key].shape[1:], dtype="float32", name=key) for key in self._inputs}
        scaled = {
            key: keras.layers.Rescaling(1 / self._scales[key], dtype="float32", name=f"{key}_scaled")(tile)
            for key, tile in raw.items()
        }
        predicted = network(scaled)
        outputs = {key: keras.layers.Identity(dtype="float32", name=key)(predicted[key]) for key in targets}
        return keras.Model(raw, outputs, name="restoration")

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        """Leaves out the keys that are not in use, whose sizes may vary."""
        if has_one_shape(example):
            return example
        return {key: value for key, value in example.items() if key in self._specs}

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        raw = self._raw(batch, [*self._inputs, *self._targets])
        if self._flips:
            raw = _flip(raw, step.random)
        predictions = self._predict(model, raw, training=True)
        losses = {key: batch_mean(self._loss(raw[key] / self._scales[key], predictions[key])) for key in self._targets}
        logs = {f"{key}/loss": loss for key, loss in losses.items() if len(losses) > 1}
        return tf.add_n(list(losses.values())), logs

    def evaluate(self, model: keras.Model, batch: Features, rng: Random) -> Features:
        return self.evaluate_served(self._predict(model, self._raw(batch, list(self._specs)), training=False), batch)

    def evaluate_served(self, outputs: Features, batch: Features) -> Features:
        scaled = {key: tile / self._scales[key] for key, tile in self._raw(batch, list(self._specs)).items()}
        predictions = {key: outputs[key] for key in self._targets}
        terms = [self._loss(scaled[key], predictions[key]) for key in self._targets]
        results = {
            "loss:values": tf.stack([term.values for term in terms], axis=1),
            "loss:weights": tf.stack([term.weights for term in terms], axis=1),
        }
        for key, baseline, score, scored in self._comparisons():
            unit = self._scales[key] if isinstance(score, MSE) else 1.0
            estimate = predictions[key] if baseline is None else scaled[baseline]
            results |= scored.measure(scaled[key] * unit, estimate * unit)
        if self._previews:
            results |= Previews(self._inputs, self._targets, self._previews).measure(scaled, predictions)
        return results

    def metrics(self) -> Sequence[Metric]:
        previews = [Previews(self._inputs, self._targets, self._previews)] if self._previews else []
        return [_MeanLoss(self._targets), *(scored for *_, scored in self._comparisons()), *previews]

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        return {key: tf.TensorSpec(shape, self._specs[key].dtype) for key, shape in self._input_shapes.items()}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        predictions = model({key: tf.cast(inputs[key], tf.float32) for key in self._inputs}, training=False)
        cropped = {
            f"{key}_pad{border}": predictions[key][:, border:-border, border:-border] * self._scales[key]
            for key in self._targets
            for border in self._borders
        }
        return {**predictions, **cropped}

    def predict_files(self, prediction: Prediction) -> int:
        """Also reads a GeoTIFF scene, or a folder of records."""
        specs = {key: self._specs[key] for key in self._inputs}
        if scenes.is_scene(prediction.input) and not prediction.wants_rows:

            def predict(tiles: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
                try:
                    outputs = prediction.trained.predict(**tiles)
                except tf.errors.InvalidArgumentError as error:
                    size = f"task.restoration.scene_tile = {self._scene_tile}"
                    raise UsageError(f"The network cannot take {size}. Try a power of two. {cause(error)}") from None
                return {key: outputs[key] * self._scales[key] for key in self._targets}

            targets = {key: self._specs[key] for key in self._targets}
            settings = self._scene_tile, prediction.batch_size, prediction.describe(), self._baselines
            scenes.restore(scenes.Restorer(specs, targets, predict, *settings), prediction.input, prediction.output)
            return 1
        if not records.is_records(prediction.input):
            return prediction.write_rows()
        return prediction.write_rows(prediction.outputs_for(records.examples_at(prediction.input, specs)))

    def _inputs_of(self, network: keras.Model, offered: Mapping[str, object]) -> list[str]:
        inputs, outputs = getattr(network, "input", None), getattr(network, "output", None)
        if not (isinstance(inputs, dict) and isinstance(outputs, dict)):
            raise UsageError(f"{self._network!r} must return a keras.Model made from a dict of inputs and of outputs.")
        if sorted(outputs) != self._targets:
            raise UsageError(f"{self._network!r} returns {sorted(outputs)}, but the targets are {self._targets}.")
        if unknown := inputs.keys() - offered.keys():
            raise UsageError(f"{self._network!r} takes {sorted(unknown)}, but was offered only {sorted(offered)}.")
        if unused := set(self._wanted_inputs or ()) - inputs.keys():
            raise UsageError(f"task.restoration.inputs has {sorted(unused)}, which {self._network!r} does not use.")
        self._input_shapes = {key: tile.shape for key, tile in inputs.items()}
        return sorted(inputs)

    def _choose_baselines(self, tiles: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
        if self._given_baselines is None:
            pairs = {key: _CLOUDY[key] for key in self._targets if _CLOUDY.get(key) in self._inputs}
            return {key: baseline for key, baseline in pairs.items() if tiles[baseline] == tiles[key]}
        for key, baseline in self._given_baselines.items():
            if key not in self._targets or tiles.get(baseline) != tiles[key]:
                raise UsageError(
                    f"task.restoration.baselines pairs {key!r} with {baseline!r}. It takes one of the targets "
                    f"{self._targets}, and a key of the same shape."
                )
        return dict(self._given_baselines)

    def _comparisons(self) -> list[tuple[str, str | None, Score, Scored]]:
        """Returns each target with each score: for its prediction (None), and for its baseline if it has one."""
        rows: list[tuple[str, str | None, Score, Scored]] = []
        for key in self._targets:
            prefix = f"{key}/" if len(self._targets) > 1 else ""
            rows += [(key, None, score, Scored(score, prefix)) for score in self._scores]
            if baseline := self._baselines.get(key):
                rows += [(key, baseline, score, Scored(score, f"{prefix}input_")) for score in self._scores]
        return rows

    def _raw(self, batch: Features, keys: Sequence[str]) -> Features:
        """Returns `keys` as float32. The scales depend on the training set's dtypes, so other dtypes are rejected."""
        for key in keys:
            spec, tile = self._specs[key], batch.get(key)
            if tile is None or tile.dtype != spec.dtype or tile.shape[3:] != spec.shape[2:]:
                found = "lacks it" if tile is None else f"has {tile.dtype.name} {tile.shape[1:]}"
                raise UsageError(f"The model was built for {key!r} as {spec.dtype.name} {spec.shape}; a set {found}.")
        return {key: tf.cast(batch[key], tf.float32) for key in keys}

    def _predict(self, model: keras.Model, raw: Features, training: bool) -> Features:
        inputs = {key: raw[key] for key in self._inputs}
        try:
            predictions = model(inputs, training=training)
        except ValueError as error:
            shapes = {key: tuple(tile.shape[1:]) for key, tile in inputs.items()}
            raise UsageError(f"{self._network!r} cannot take tiles of {shapes}: {error}") from None
        for key in self._targets:
            if not predictions[key].shape.is_compatible_with(raw[key].shape):
                raise UsageError(
                    f"{self._network!r} gives {key!r} as {predictions[key].shape[1:]}, and the data has "
                    f"{raw[key].shape[1:]}."
                )
        return predictions


class _MeanLoss(Metric):
    """The training loss over a whole set, from terms [examples, targets]."""

    inputs = ("loss:values", "loss:weights")
    higher_is_better = False

    def __init__(self, targets: Sequence[str]) -> None:
        self._targets = targets
        self._sums, self._weights = np.zeros((2, len(targets)))

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        values, weights = (results[name].astype(np.float64) for name in self.inputs)
        self._sums += (values * weights).sum(axis=0)
        self._weights += weights.sum(axis=0)

    def result(self) -> dict[str, float]:
        means = self._sums / np.where(self._weights, self._weights, np.nan)
        each = {f"{key}/loss": mean for key, mean in zip(self._targets, means, strict=True) if len(means) > 1}
        return {"loss": means.sum(), **each}


def _is_tile(spec: tf.TensorSpec) -> bool:
    numeric = spec.dtype.is_integer or spec.dtype.is_floating or spec.dtype.is_bool
    return numeric and spec.shape.rank == 3 and spec.shape.is_fully_defined()


def _select(tiles: Mapping[str, tuple[int, ...]], keys: Sequence[str], setting: str) -> dict[str, tuple[int, ...]]:
    for key in keys:
        if key not in tiles:
            raise UsageError(
                f"task.restoration.{setting} has {key!r}, but the keys with numbers of one shape [height, width, "
                f"bands] are {sorted(tiles)}.{suggest(key, tiles)}"
            )
    return {key: tiles[key] for key in sorted(keys)}


def _flip(tiles: Features, rng: Random) -> Features:
    """Applies one of the eight symmetries of a square to each example, or one of four if the tiles are not square."""
    vertical, horizontal, diagonal = tf.unstack(rng.bernoulli(0.5, 3, 1, 1, 1), axis=1)
    square = all(tile.shape[1] == tile.shape[2] for tile in tiles.values())

    def flip(tile: tf.Tensor) -> tf.Tensor:
        flipped = tf.where(vertical, tf.reverse(tile, [1]), tile)
        flipped = tf.where(horizontal, tf.reverse(flipped, [2]), flipped)
        if square:
            flipped = tf.where(diagonal, tf.transpose(flipped, [0, 2, 1, 3]), flipped)
        return tf.ensure_shape(flipped, tile.shape)

    return {key: flip(tile) for key, tile in tiles.items()}
