"""Predicts the fold that a run of a cross-validation has held out."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from expkit import data, experiment
from expkit.config import spec, syntax
from expkit.data import splits
from expkit.data.parts import Selection
from expkit.data.source import untuned
from expkit.evaluation import unbatched
from expkit.export import trained
from expkit.prediction.outputs import as_columns
from expkit.protocols import EvaluatesWhole
from expkit.runs import checkpoints, out_of_fold
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runtime import signals
from expkit.session.checkpoint import Checkpoint
from expkit.session.exposure import Exposure
from expkit.session.sources import Sources
from expkit.statistics.fitting import Fitting
from expkit.storage.spreadsheet import as_text

_WIDEST_TRUTH = 32


def predict(run: RunDirectory, fold: int, folds: int) -> None:
    """Stores the finished run's rows of out_of_fold.csv."""
    # A threshold or temperature has been fitted on this very fold, so its rows do without.
    model = dataclasses.replace(trained.load(run.path), _fitting=Fitting())
    columns = collections.defaultdict[str, list[str]](list)
    with spec.load(syntax.read([run.operative_config]), experiment.COMPONENT) as checked:
        settings = checked.root()
        splits.follow(Record.read(run).divided_by)
        sources = Sources(settings)
        ((name, held_out, _),) = sources.evaluation
        assert isinstance(held_out, Selection)
        exposure = Exposure(checked, sources, settings.score_seen)
        exposure.restore(Checkpoint.read(checkpoints.find(run, "latest"), ()))
        source, left_out = (scored := exposure.scored(name, held_out)).source, scored.left_out
        places, names = np.delete(held_out.rows, left_out).tolist(), source.example_names()
        columns["path" if names else "index"] = [as_text(name) for name in names] if names else list(map(str, places))
        columns["fold"] = [str(fold)] * len(places)
        with data.reading(source):
            for part in _parts(model, source, settings.eval_batch_size):
                signals.check()
                for name, values in part.items():
                    columns[name] += map(str, values)
    out_of_fold.store(run, folds, places, columns)


def _parts(model: trained.Trained, source: data.Source, batch_size: int) -> Iterator[dict[str, Sequence[object]]]:
    """Yields columns for a few examples at a time. Examples that are evaluated whole give their own scores."""
    if isinstance(model.task, EvaluatesWhole):
        for results in unbatched.results_of(model.task, source, source.info.examples, model.predict, batch_size):
            yield as_columns({name: values for name, values in results.items() if _fits(values)}, ())
    else:
        yield from (_columns(model, batch) for batch in _batches(source, batch_size))


def _batches(source: data.Source, size: int) -> Iterator[data.Features]:
    """Examples of different shapes go into different batches."""
    examples = untuned(source.ordered(source.info.examples, size).unbatch().map(source.load))
    for _, alike in itertools.groupby(examples, lambda example: [value.shape for value in example.values()]):
        while chunk := list(itertools.islice(alike, size)):
            yield {name: tf.stack([example[name] for example in chunk]) for name in chunk[0]}


def _columns(model: trained.Trained, batch: data.Features) -> dict[str, Sequence[object]]:
    """Returns the truth and the prediction, as far as they fit a table. Masks and images do not."""
    inputs = model.task.raw_inputs(batch, model.data)
    rest = {name: value.numpy() for name, value in batch.items() if not any(value is used for used in inputs.values())}
    truth = {name: v for name, v in rest.items() if _fits(v) and v.dtype != np.uint8 and v[0].size <= _WIDEST_TRUTH}
    columns = as_columns(truth, ())
    if "target" in model.data.facts:
        named = zip(model.class_names, rest["label"].T, strict=True)
        columns = {f"true_{name}": list(values) for name, values in named}
    elif model.class_names and "label" in columns:
        columns["label"] = [as_text(model.class_names[index]) for index in truth["label"]]
    outputs = {name: values for name, values in model.predict(**inputs).items() if _fits(values)}
    predicted = as_columns(outputs, model.class_names)
    return columns | {f"predicted_{name}" if name in columns else name: values for name, values in predicted.items()}


def _fits(values: np.ndarray) -> bool:
    return values.ndim <= 2 and values.dtype.kind in "biuf"
