"""Scores the heads of a task on the host, and turns each batch's results into rows of predictions."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.leakage import ScoredSet
from expkit.errors import UsageError
from expkit.evaluation.mistakes import Mistakes
from expkit.evaluation.scores import Score, Scored
from expkit.runs import predictions
from expkit.statistics.head import Decision, Head
from expkit.statistics.predicted import AT_THRESHOLD, STANDARD, Predicted
from expkit.task import Metric

_BLOCK_BYTES = 2**22


class _Columns:
    """Takes rows and gives columns. All but the last few megabytes wait in a file."""

    def __init__(self) -> None:
        self._pending: list[np.ndarray] = []
        self._bytes = 0
        self._file = tempfile.SpooledTemporaryFile(_BLOCK_BYTES)  # noqa: SIM115
        self._blocks: list[tuple[int, int]] = []  # Each block's offset in the file, and its bytes per column.

    def add(self, rows: np.ndarray) -> None:
        self._pending.append(rows.reshape(len(rows), -1).astype(np.float32))
        self._bytes += self._pending[-1].nbytes
        if self._bytes >= _BLOCK_BYTES:
            self._flush()

    def column(self, place: int) -> np.ndarray:
        if self._pending:
            self._flush()
        content = bytearray()
        for start, size in self._blocks:
            self._file.seek(start + place * size)
            content += self._file.read(size)
        return np.frombuffer(content, np.float32)

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        block = np.concatenate(self._pending).T
        self._blocks.append((self._file.seek(0, 2), block[0].nbytes))
        self._file.write(block.tobytes())
        self._pending, self._bytes = [], 0


class HeadScores(Metric):
    """What every classifier reports, and each example's columns for any head."""

    def __init__(self, head: Head, decision: Decision) -> None:
        self.head, self.decision, self.inputs = head, decision, head.inputs
        rises = STANDARD | dict.fromkeys([head.accuracy, *AT_THRESHOLD] if decision.thresholds else [], True)
        self.higher_is_better = {} if head.kind == "values" else {head.prefix + name: rises[name] for name in rises}
        self._truth, self._outputs = _Columns(), _Columns()

    def decided(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the results that a fitted threshold changes, for the task's other metrics."""
        head = self.head
        if not self.decision.thresholds:
            return {}
        truth, logits = (results[key] for key in self.inputs)
        decided = head.decide(head.probabilities(logits, self.decision), self.decision)
        if head.kind == "labels":
            return {head.decision_output: decided}
        changed = {head.decision_output: decided, head.accuracy: (decided == truth).astype(np.float32)}
        return {name: values for name, values in changed.items() if name in results}

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        if self.head.kind != "values":
            self._truth.add(results[self.inputs[0]])
            self._outputs.add(self.head.probabilities(results[self.inputs[1]], self.decision))

    def result(self) -> dict[str, float]:
        predicted = Predicted(self.head, self._truth.column, self._outputs.column, self.decision)
        scores = {} if self.head.kind == "values" else predicted.scores()
        self._truth.close()
        self._outputs.close()
        return {self.head.prefix + name: value for name, value in scores.items()}

    def per_example(self, results: Mapping[str, np.ndarray]) -> dict[str, Any]:
        head, (truth, logits) = self.head, (results[key] for key in self.inputs)
        outputs = head.probabilities(logits, self.decision)
        true = [head.class_names(truth)] if head.kind == "class" else truth.T
        decided = None if head.kind == "values" else head.decide(outputs, self.decision)
        return dict(zip(head.truth_columns, true, strict=True)) | head.table(outputs, decided)


class ScoreOfHead(Scored):
    """A `Score` in `Experiment.metrics`, such as `metric.auc`, applied to the first head that it suits."""

    def __init__(self, score: Score, heads: Sequence[Head]) -> None:
        if not (suited := [head for head in heads if head.kind in score.kinds]):
            raise UsageError(
                f"Experiment.metrics: {type(score).__name__} scores an output of the kind {' or '.join(score.kinds)}, "
                "and this task has none. A task with a setting `metrics` takes it there."
            )
        super().__init__(score, suited[0].prefix)
        self._head, self.inputs = suited[0], suited[0].inputs

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        truth, outputs = (results[key] for key in self.inputs)
        target = truth[:, None] == np.arange(outputs.shape[1]) if self._head.kind == "class" else truth
        with tf.device("CPU:0"):
            measured = self.measure(tf.constant(target.astype(np.float32)), tf.constant(outputs))
        super().update({key: values.numpy() for key, values in measured.items()})

    def per_example(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {}


class Rows:
    """Writes the predictions of one set, a batch at a time."""

    def __init__(self, scored: ScoredSet) -> None:
        source, identities = scored.source, scored.identities
        self._places = np.delete(np.arange(len(identities)), scored.left_out)
        self._units = identities.units()[self._places]
        groups = source.example_groups() if identities.groups.any() else None
        texts = {predictions.PATH: source.example_names(), predictions.GROUP: groups}
        self._texts = {name: own for name, own in texts.items() if own is not None}
        self._source, self._done = source, 0
        self._mistakes: Mistakes | None = None
        self._writer: predictions.Writer | None = None

    def add(self, results: Mapping[str, np.ndarray], metrics: Sequence[Metric]) -> None:
        rows = slice(self._done, self._done + len(next(iter(results.values()), ())))
        self._done = rows.stop
        heads = [metric for metric in metrics if isinstance(metric, HeadScores)]
        columns: dict[str, Any] = {predictions.INDEX: self._places[rows]}
        columns |= {name: list(map(_text, own[rows])) for name, own in self._texts.items()}
        for metric in (*heads, *(metric for metric in metrics if not isinstance(metric, HeadScores))):
            columns |= {name: own for name, own in metric.per_example(results).items() if name not in columns}
        for own in sorted(heads, key=lambda own: own.head.kind == "values")[:1]:
            self._mistakes = self._mistakes or Mistakes(own.head, own.decision)
            self._mistakes.update(results, rows.start)
        self._writer = self._writer or predictions.Writer([(own.head, own.decision) for own in heads])
        self._writer.add(columns | {predictions.UNIT: self._units[rows]})

    def files(self) -> dict[str, bytes]:
        names = self._texts.get(predictions.PATH)

        def name(row: int) -> str:
            return _text(names[row]) if names else f"example {self._places[row]}"

        return {predictions.MISTAKES: self._mistakes.file(self._source, name)} if self._mistakes else {}

    def finish(self) -> Any:
        assert self._writer
        return self._writer.finish()


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
