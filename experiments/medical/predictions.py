"""Tables of what was predicted for each patch and each subject."""

import collections
import io
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from scipy import special

from expkit.data.hdf5.files import MISSING
from expkit.data.hdf5.source import text_of
from expkit.errors import UsageError
from expkit.evaluation.scores.classes import class_counts, dice_of
from expkit.experiments.medical.outputs import Output, identifier
from expkit.statistics.head import UNFITTED, Decision
from expkit.storage.spreadsheet import as_text, csv_file
from expkit.task import Metric

_Row = dict[str, object]
_DIFFERING = "differs"


class Predictions(Metric):
    """Writes patches.csv and subjects.csv. Raises `UsageError` for a repeated file or a class that the model lacks.

    A subject's prediction is the mean over its patches. Its mask statistics are pooled over all of its patches.
    """

    def __init__(self, outputs: Sequence[Output]) -> None:
        self._outputs = [output for output in outputs if output.classes or not output.space]
        self._files: list[str] = []
        self._subjects: list[str] = []
        self._seen: set[str] = set()
        parts = [key for output in self._outputs for key in _keys(output)]
        self._batches: dict[str, list[np.ndarray]] = {key: [] for key in parts}
        self.inputs = ("file", "subject", *parts)

    def measure(self, targets: Mapping[str, tf.Tensor], predictions: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns the results that `update` reads, except for `file` and `subject`."""
        results: dict[str, tf.Tensor] = {}
        for output in self._outputs:
            target, prediction = targets[output.name], predictions[output.name]
            unknown = tf.reduce_all(tf.equal(target, 0), axis=-1) & bool(output.classes)
            unknown = tf.cast(tf.reduce_any(unknown, list(range(1, unknown.shape.rank))), tf.int32)
            if output.space:
                target, prediction = class_counts(target, prediction), class_counts(tf.ones_like(target), prediction)
            results.update(zip(_keys(output), (target, prediction, unknown), strict=True))
        return results

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        for row, file in enumerate(map(text_of, results["file"])):
            if file in self._seen:
                raise UsageError(f"{file} is evaluated twice. dataset.hdf5.repeat is for training alone.")
            for output in self._outputs:
                if results[_keys(output)[2]][row]:
                    raise UsageError(f"{file}: /{output.key} has a class that the model lacks, which has {output}.")
            self._seen.add(file)
            self._files.append(file)
        self._subjects += map(text_of, results["subject"])
        for key, batches in self._batches.items():
            batches.append(np.array(results[key], np.float64))

    def result(self) -> dict[str, float]:
        return {"subjects": len(set(self._subjects))}

    def files(self) -> dict[str, bytes]:
        parts = {key: np.concatenate(batches) for key, batches in self._batches.items()}
        patches_of = collections.defaultdict(list)
        for index, subject in enumerate(self._subjects):
            patches_of[subject].append(index)

        def row(indices: list[int], **names: object) -> _Row:
            for output in self._outputs:
                truth, predicted, _ = (parts[key][indices] for key in _keys(output))
                decision = self.head_decisions.get(identifier(output.name), UNFITTED)
                names |= {
                    f"{output.name}_{key}": cell for key, cell in _cells(output, truth, predicted, decision).items()
                }
            return names

        files = enumerate(zip(self._files, self._subjects, strict=True))
        patches = [row([index], file=as_text(file), subject=as_text(subject)) for index, (file, subject) in files]
        subjects = [row(own, subject=as_text(subject), patches=len(own)) for subject, own in patches_of.items()]
        return {"patches.csv": _table(patches), "subjects.csv": _table(subjects)}


class Masks(Metric):
    """Stores masks.npz, with the class at each position of each mask under `<file>/<output>`."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self._outputs = {f"{output.name}:mask": output for output in outputs if output.kind == "mask"}
        self._buffer = io.BytesIO()
        self.inputs = ("file", *self._outputs)
        self._archive = zipfile.ZipFile(self._buffer, "w")

    def measure(self, predictions: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {key: tf.argmax(predictions[output.name], -1, tf.int32) for key, output in self._outputs.items()}

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        for key, output in self._outputs.items():
            classes = np.array(output.classes, np.result_type(*map(np.min_scalar_type, output.classes)))
            for file, mask in zip(results["file"], results[key], strict=True):
                np.save(member := io.BytesIO(), classes[mask])
                # A ZipInfo has a fixed date, which makes the archive reproducible.
                name = zipfile.ZipInfo(f"{text_of(file)}/{output.name}.npy")
                self._archive.writestr(name, member.getvalue(), zipfile.ZIP_DEFLATED)

    def result(self) -> dict[str, float]:
        return {}

    def files(self) -> dict[str, bytes]:
        self._archive.close()
        return {"masks.npz": self._buffer.getvalue()}


def _keys(output: Output) -> list[str]:
    return [f"{output.name}:{part}" for part in ("true", "predicted", "unknown")]


def _cells(output: Output, truth: np.ndarray, predicted: np.ndarray, decision: Decision) -> _Row:
    """Returns an output's columns for some patches taken together. A missing label leaves its cells empty."""
    if output.kind == "mask":
        counts, found = truth.sum(axis=0), predicted.sum(axis=0)[2]
        known, dice = counts[1].any(), dice_of(counts)
        cells: _Row = {}
        for index, value in list(enumerate(output.classes))[1:]:
            cells[f"true_size_{value}"] = int(counts[1, index]) if known else ""
            cells[f"predicted_size_{value}"] = int(found[index])
            cells[f"dice_{value}"] = dice[index] if known else ""
        return cells
    is_missing = np.isnan(truth) if output.missing_is_nan else truth == MISSING
    absent = is_missing.any(axis=1) if output.kind == "survival" else is_missing.all(axis=1)
    labels = np.unique(truth[~absent], axis=0)

    def agreed(values: Sequence[object] | np.ndarray) -> object:
        return values[0] if len(values) == 1 else _DIFFERING if len(values) else ""

    if output.kind == "class" and (head := output.head):
        probabilities = special.softmax(predicted / decision.temperature, axis=1).mean(axis=0)
        (decided,) = head.decide(probabilities[None], decision)
        titles = list(map(as_text, output.names)) or output.classes
        return {
            "true": agreed([titles[label.argmax()] for label in labels]),
            "predicted": titles[decided] if decided >= 0 else np.nan,
            **{f"probability_{value}": p for value, p in zip(output.titles, probabilities, strict=True)},
        }
    columns = labels.astype(np.float32).T
    if output.kind == "survival":
        return {"event": agreed(columns[0]), "time": agreed(columns[1]), "log_risk": predicted.mean()}
    suffixes = [f"_{index}" for index in range(output.width)] if output.width > 1 else [""]
    true = {f"true{suffix}": agreed(column) for suffix, column in zip(suffixes, columns, strict=True)}
    return true | {f"predicted{suffix}": mean for suffix, mean in zip(suffixes, predicted.mean(axis=0), strict=True)}


def _table(rows: list[_Row]) -> bytes:
    return csv_file([map(as_text, rows[0]), *(row.values() for row in rows)])
