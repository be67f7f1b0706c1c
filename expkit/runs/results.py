"""The result files of one evaluation: the run's own, or one with overrides."""

import enum
import math
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from expkit.config.settings import Settings
from expkit.runs import migration
from expkit.runs.directory import MAIN, RunDirectory
from expkit.runs.origin import NOT_RECORDED, Training, differences, for_evaluation, keeping_accepted
from expkit.runs.record import FORMAT_VERSION, Record
from expkit.storage import atomic, locks

Result = dict[str, float]


class Standing(enum.Enum):
    """Whether a stored result belongs to its run as that is now."""

    CURRENT = enum.auto()
    UNVERIFIED = enum.auto()  # Its origin is missing or incomplete. It counts, and is marked.
    STALE = enum.auto()


class Outcome(dict[str, float]):
    """A result, with what a command says when it prints it.

    Attributes:
        results: Where it is stored.
        doubts: Why it is not verified, if it is not.
        export: Where the command wrote an export, if that is not the usual place.
    """

    def __init__(
        self, result: Result, results: "Results | None" = None, doubts: Sequence[str] = (), export: Path | None = None
    ) -> None:
        super().__init__(result)
        self.results, self.doubts, self.export = results, doubts, export


class Results:
    """`result_<step>.json` marks a checkpoint as evaluated; `result.json` repeats the one of the highest step."""

    def __init__(self, run: RunDirectory, name: str = MAIN) -> None:
        self.run = run
        self.name = name
        self.folder = run.path if name == MAIN else run.evals / name
        self.latest = self.folder / "result.json"
        self.missed = self.folder / "missed.json"
        self.origins = self.folder / "origins"
        self._predicted = self.origins / "predictions.json"

    @classmethod
    def all(cls, run: RunDirectory) -> list["Results"]:
        return [cls(run), *(cls(run, folder.name) for folder in sorted(run.evals.glob("*/")))]

    def lock(self) -> locks.Lock:
        """Held from choosing a checkpoint until its result is written, so that no two processes evaluate one."""
        return self.run.lock(f"evaluation-{self.name}")

    def path(self, step: int) -> Path:
        return self.folder / f"result_{step}.json"

    def details(self, step: int) -> Path:
        """Returns the folder for the pictures and tables of a result."""
        return self.folder / "details" / f"step-{step}"

    def predictions(self, step: int) -> dict[str, Path]:
        """Returns the file of each set's predictions, if those are from that step. Only the latest result has any."""
        stored = atomic.read_json(self._predicted) if self._predicted.exists() else {}
        files = {name: self.folder / "predictions" / f"{name}.parquet" for name in stored.get("sets", ())}
        return {name: file for name, file in files.items() if stored["step"] == step and file.exists()}

    def _write_predictions(self, step: int, files: Mapping[str, IO[bytes]]) -> None:
        self._predicted.unlink(missing_ok=True)  # So that a kill cannot leave files of two steps under one.
        for name, content in files.items():
            path = self.folder / "predictions" / f"{name}.parquet"
            atomic.recover(path.parent, path.name)
            with content, atomic.staged(path) as draft, draft.open("wb") as copy:
                content.seek(0)
                shutil.copyfileobj(content, copy)
        atomic.write_json(self._predicted, {"step": step, "sets": list(files)})

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"result_(\d+)\.json", path.name) for path in self.folder.glob("result_*.json"))
        return sorted(int(name[1]) for name in names if name)

    def read(self, step: int) -> Result:
        return {key: math.nan if value is None else value for key, value in atomic.read_json(self.path(step)).items()}

    def write(
        self,
        step: int,
        scores: Mapping[str, float],
        files: Mapping[str, bytes],
        origin: Mapping[str, Any] | None = None,
        predictions: Mapping[str, IO[bytes]] | None = None,
    ) -> Result:
        if predictions and step >= max(self.steps(), default=0):
            self._write_predictions(step, predictions)
        for name, content in files.items():
            path = self.details(step) / name
            atomic.recover(path.parent, path.name)
            atomic.write_bytes(path, content)
        result = {"global_step": step, **scores}
        atomic.recover(self.folder, "result*.json")
        atomic.recover(self.origins)
        if origin:
            stored = {"format_version": FORMAT_VERSION, "result": atomic.json_numbers(result), **origin}
            atomic.write_json(self.origins / self.path(step).name, stored)
        # The marker goes last: a kill in between repeats the evaluation instead of leaving result.json behind.
        if step >= max(self.steps(), default=0):
            atomic.write_json(self.latest, atomic.json_numbers(result))
        atomic.write_json(self.path(step), atomic.json_numbers(result))
        return result

    def origin(self, step: int) -> dict[str, Any] | None:
        """Returns the `weights` and the `evaluation` behind a result, unless it was written or changed without them."""
        path = self.origins / self.path(step).name
        stored = migration.result_origin(atomic.read_json(path)) if path.exists() else None
        return stored if stored and stored["result"] == atomic.read_json(self.path(step)) else None

    def evaluation(self) -> Settings | None:
        """Returns the evaluation settings and data that all results in this folder share, if they are on record."""
        path = self.origins / "evaluation.json"
        return migration.evaluation(atomic.read_json(path)) if path.exists() else None

    def all_inputs(self) -> Settings:
        """Returns the run's settings, with the data, code and files of its training and of this evaluation."""
        record = Record.read(self.run)
        return record.settings | (self.evaluation() or {}) | record.training.inputs

    def standing(self, step: int, record: Record) -> Standing:
        """Compares the origin of a result with the run's weights at that step, and with this folder's evaluation."""
        if not (stored := self.origin(step)):
            return Standing.UNVERIFIED
        weights, evaluation = Training(**stored["weights"]), self.evaluation()
        if not weights.is_same_line(record.training.at(step)):
            return Standing.STALE
        if evaluation is not None and differences(for_evaluation(stored["evaluation"]), evaluation):
            return Standing.STALE
        return Standing.UNVERIFIED if weights.doubts() else Standing.CURRENT

    def current(self, record: Record) -> Result:
        """Returns the result of the run's latest checkpoint, or nothing if it has none that belongs to it."""
        has_one = self.path(record.step).exists() and self.standing(record.step, record) is not Standing.STALE
        return self.read(record.step) if has_one else {}

    def doubts(self, step: int, record: Record) -> list[str]:
        """Says why a stored result is not verified, if it is not."""
        if not self.path(step).exists() or self.standing(step, record) is not Standing.UNVERIFIED:
            return []
        stored = self.origin(step)
        own = Training(**stored["weights"]).doubts() if stored else [NOT_RECORDED]
        return list(dict.fromkeys([*own, *record.training.gaps]))

    def set_evaluation(self, inputs: Settings) -> None:
        stored = self.evaluation()
        if (inputs := keeping_accepted(stored or {}, inputs)) != stored:
            atomic.write_json(self.origins / "evaluation.json", inputs)

    def parts(self, step: int) -> list[Path]:
        """Returns the files and folders of one result, the marker first."""
        parts = (self.path(step), self.origins / self.path(step).name, self.details(step))
        predicted = list(self.predictions(step).values())
        return [*(part for part in parts if part.exists()), *predicted, *([self._predicted] if predicted else [])]

    @property
    def tensorboard(self) -> Path:
        return self.run.tensorboard / ("eval" if self.name == MAIN else f"eval-{self.name}")

    def refresh_latest(self) -> None:
        """Makes result.json agree with the results that are left."""
        if steps := self.steps():
            atomic.write_text(self.latest, self.path(steps[-1]).read_text())
        else:
            self.latest.unlink(missing_ok=True)

    def record_missed(self, reasons: Mapping[int, str]) -> dict[int, str]:
        """Records why checkpoints have no result, and returns those that were not on record before."""
        known = atomic.read_json(self.missed) if self.missed.exists() else {}
        evaluated = set(self.steps())
        missed = {str(step): reason for step, reason in sorted(reasons.items()) if step not in evaluated}
        if missed != known:
            atomic.write_json(self.missed, missed)
        return {int(step): reason for step, reason in missed.items() if step not in known}
