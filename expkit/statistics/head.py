"""What one output of a model means, and how it becomes probabilities, a decision and the columns of a table."""

import dataclasses
import itertools
from typing import Any, Literal, NamedTuple

import numpy as np


class Decision(NamedTuple):
    """What has been fitted to a classifier on validation data. The defaults change nothing.

    Attributes:
        temperature: Divides the logits.
        thresholds: The probability from which the positive class, or each label, is predicted.
        positive: The index of the positive one of two classes.
    """

    temperature: float = 1.0
    thresholds: tuple[float, ...] = ()
    positive: int = 1


UNFITTED = Decision()


@dataclasses.dataclass(frozen=True)
class Head:
    """Says what one output of a model means, so that expkit can store, score and calibrate its predictions.

    Return it from a task's method `output_heads`, and add its `results` to those of `evaluate`.

    Attributes:
        kind: 'class' for one of several classes, 'labels' for any number of them, or 'values' for a regression.
        names: The name of each class, label or value.
        name: Distinguishes the heads of one model. The outputs are then `<name>_probabilities` and `<name>_class`.
        prefix: Precedes the names of its scores.
        accuracy: The name of the task's own accuracy, which a fitted threshold changes.
        codes: What the export gives for each class, if that is not its index.
        columns: The names of the columns with its values, if they are not `predicted_<name>`.
        is_served: Whether `serve` returns its probabilities, without which nothing can be fitted.
    """

    kind: Literal["class", "labels", "values"]
    names: tuple[str, ...]
    name: str = ""
    prefix: str = ""
    accuracy: str = "accuracy"
    codes: tuple[int, ...] = ()
    columns: tuple[str, ...] = ()
    is_served: bool = True

    def results(self, truth: Any, outputs: Any) -> dict[str, Any]:
        """Returns results for `Task.evaluate`, from float32 logits or values [batch, names].

        `truth` has the same shape, or for one class is its index [batch]. A class or label of -1 is unknown,
        and so is a value of NaN.
        """
        return dict(zip(self.inputs, (truth, outputs), strict=True))

    @property
    def inputs(self) -> tuple[str, str]:
        """The keys of `results`."""
        return f"{self.name}:head truth", f"{self.name}:head outputs"

    def named(self, part: str) -> str:
        """Returns the name of one of its outputs or columns."""
        return f"{self.name}_{part}" if self.name else part

    @property
    def decision_output(self) -> str:
        """The name of the export's output with the class or the labels."""
        return self.named("present" if self.kind == "labels" else "class" if self.name else "class_id")

    @property
    def output_columns(self) -> tuple[str, ...]:
        """The columns with its probabilities or values."""
        if self.kind == "values":
            return self.columns or tuple(f"predicted_{name}" for name in self.names)
        if self.name:
            return tuple(f"{self.name}_probabilities_{place}" for place in range(len(self.names)))
        return tuple(f"probability_{name}" for name in self.names)

    @property
    def truth_columns(self) -> tuple[str, ...]:
        """The columns with what is true."""
        return tuple(map(self.named, ["label"] if self.kind == "class" else [f"true_{own}" for own in self.names]))

    @property
    def is_binary(self) -> bool:
        """Whether the head has exactly two classes."""
        return self.kind == "class" and len(self.names) == 2

    def probabilities(self, logits: np.ndarray, decision: Decision = UNFITTED) -> np.ndarray:
        """Returns float32 [examples, names], as the export does. Values stay as they are."""
        if self.kind == "values":
            return logits
        scaled = logits.astype(np.float64) / decision.temperature
        with np.errstate(invalid="ignore"):
            if self.kind == "labels":
                return np.exp(-np.logaddexp(0, -scaled)).astype(np.float32)
            powers = np.exp(scaled - scaled.max(axis=1, keepdims=True))
            return (powers / powers.sum(axis=1, keepdims=True)).astype(np.float32)

    def decide(self, probabilities: np.ndarray, decision: Decision = UNFITTED) -> np.ndarray:
        """Returns each example's class as int32, which is -1 if the model has diverged, or its labels as booleans."""
        thresholds = np.array(decision.thresholds, np.float32)
        if self.kind == "labels":
            return probabilities >= thresholds if thresholds.size else probabilities > 0.5
        classes = probabilities.argmax(axis=1)
        if thresholds.size:
            is_positive = probabilities[:, decision.positive] >= thresholds[0]
            classes = np.where(is_positive, decision.positive, 1 - decision.positive)
        return np.where(np.isnan(probabilities).any(axis=1), -1, classes).astype(np.int32)

    def served(self, probabilities: np.ndarray, decision: Decision = UNFITTED) -> dict[str, np.ndarray]:
        """Returns the export's outputs for these probabilities, such as an ensemble's."""
        decided = self.decide(probabilities, decision)
        decided = np.array(self.codes, np.int32)[decided] if self.codes else decided
        return {self.named("probabilities"): probabilities, self.decision_output: decided}

    def table(self, outputs: np.ndarray, decided: np.ndarray | None) -> dict[str, Any]:
        """Returns the columns that `--mode=predict` writes, from probabilities or values and the result of `decide`."""
        columns: dict[str, Any] = {}
        if decided is not None and self.kind == "labels":
            columns[self.named("labels")] = ["|".join(itertools.compress(self.names, row)) for row in decided]
        elif decided is not None:
            columns[self.named("class")] = self.class_names(decided)
            columns[self.named("score")] = outputs[np.arange(len(outputs)), decided]
        return columns | dict(zip(self.output_columns, outputs.T, strict=True))

    def class_names(self, indices: np.ndarray) -> list[str | None]:
        """An unknown class is None."""
        return [self.names[index] if 0 <= index < len(self.names) else None for index in indices.tolist()]
