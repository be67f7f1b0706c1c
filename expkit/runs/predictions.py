"""predictions/<set>.parquet: a row for each example of the latest result. It needs no TensorFlow."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from expkit.errors import UsageError, extra, suggest
from expkit.runs import history
from expkit.runs.directory import MAIN, RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results, Standing
from expkit.statistics import estimates, fitting
from expkit.statistics.estimates import Estimate
from expkit.statistics.head import Decision, Head
from expkit.statistics.predicted import Predicted

if TYPE_CHECKING:
    import pandas as pd

MISTAKES = "mistakes.json"  # Among the details of a set.
INDEX, PATH, GROUP, UNIT = "index", "path", "group", "unit"
_CELLS_AT_ONCE, _IN_MEMORY = 2**20, 2**20
_SMALL, _CELLS_OF_A_CALL = 20_000, 1000


class Writer:
    """Streams batches of columns into an unnamed file, which `Results.write` copies."""

    def __init__(self, heads: Sequence[tuple[Head, Decision]]) -> None:
        self._about = json.dumps([[dataclasses.asdict(head), decision] for head, decision in heads])
        self._texts = {PATH, GROUP, *(head.named(part) for head, _ in heads for part in ("class", "label"))}
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115  `finish` hands it on.
        self._pending: list[Mapping[str, Any]] = []
        self._cells = 0
        self._writer: Any = None

    def add(self, columns: Mapping[str, Any]) -> None:
        """A column is an array of numbers, or a list of texts and None."""
        self._pending.append(columns)
        self._cells += (len(columns) + 16) * (len(columns[INDEX]) + 16)  # Texts and small arrays take more room.
        if self._cells >= _CELLS_AT_ONCE:
            self._flush()

    def finish(self) -> IO[bytes]:
        if self._pending:
            self._flush()
        self._writer.close()
        return self._file

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        def joined(name: str) -> Any:
            parts = [batch[name] for batch in self._pending]
            if isinstance(parts[0], np.ndarray):
                return pa.array(np.concatenate(parts))
            # A file's name need not be valid UTF-8.
            return pa.array([own and own.encode(errors="replace") for part in parts for own in part], pa.string())

        table = pa.table({name: joined(name) for name in self._pending[0]}, metadata={"expkit": self._about})
        if not self._writer:
            texts = [name for name in table.column_names if name in self._texts]
            self._writer = pq.ParquetWriter(self._file, table.schema, use_dictionary=texts, write_statistics=False)
        self._writer.write_table(table.cast(self._writer.schema))
        self._pending, self._cells = [], 0


class Stored:
    """Reads one such file: whole if it is small, and otherwise a column at a time.

    Attributes:
        cells: Measures the work that reading has taken so far.
    """

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        self._file = pq.ParquetFile(path)
        self.columns, self._rows = self._file.schema_arrow.names, self._file.metadata.num_rows
        self._whole = self._file.read(use_threads=False) if self._rows * len(self.columns) < _SMALL else None
        self.cells = _SMALL

    def column(self, name: str) -> np.ndarray:
        return self._read(name).to_numpy()

    def _read(self, name: str) -> Any:
        self.cells += self._rows + _CELLS_OF_A_CALL
        return (self._file.read([name], use_threads=False) if self._whole is None else self._whole)[name]

    @functools.cached_property
    def heads(self) -> list[Predicted]:
        found = []
        for fields, (temperature, thresholds, positive) in json.loads(self._file.schema_arrow.metadata[b"expkit"]):
            head = Head(**{key: tuple(own) if isinstance(own, list) else own for key, own in fields.items()})  # type: ignore[arg-type]
            truth, outputs = functools.partial(self._truth, head), functools.partial(self._output, head.output_columns)
            found.append(Predicted(head, truth, outputs, Decision(temperature, tuple(thresholds), positive)))
        return found

    def estimates(self, score: str) -> Iterator[Estimate]:
        """Yields what the score may be: the mean of a column, or a head's. The caller compares the value."""
        if score in self.columns and (values := self.column(score)).dtype.kind in "biuf":
            is_known = np.isfinite(values)
            yield estimates.mean(values[is_known]).among(is_known)
        for own in self.heads:
            if score.startswith(own.head.prefix) and (found := own.estimate(score.removeprefix(own.head.prefix))):
                yield found

    def _output(self, names: Sequence[str], place: int) -> np.ndarray:
        return self.column(names[place])

    def _truth(self, head: Head, place: int) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        if head.kind != "class":
            return self.column(head.truth_columns[place])
        names = pa.array([name.encode(errors="replace") for name in head.names], pa.string())
        return pc.index_in(self._read(head.truth_columns[0]), names).fill_null(-1).to_numpy()


def predictions(run_dir: str | Path, set: str = "eval") -> "pd.DataFrame":
    """Returns a row for each example of the evaluation set `set`, as the run's latest result predicted it.

    It needs the extra `frames`, and does not load TensorFlow. The columns are those of `--mode=predict`, with each
    example's truth, group and own scores. Raises `UsageError` if the run has stored none.
    """
    pandas, run = extra("pandas", "frames", "expkit.predictions"), RunDirectory(run_dir)
    run.require()
    results, record = Results(run), Record.read(run)
    files = results.predictions(record.step) if results.current(record) else {}
    if not files:
        raise UsageError(f"{run} has no predictions for step {record.step}. Run --mode=eval --checkpoint=latest.")
    if set not in files:
        raise UsageError(f"{run} has predictions for {', '.join(files)}, and not for {set!r}.{suggest(set, files)}")
    return pandas.read_parquet(files[set])


def stored_decisions(
    run: RunDirectory, step: int, wanted: fitting.Fitting, heads: Sequence[Head]
) -> dict[str, Decision]:
    """Returns what an evaluation of that step with the `wanted` settings has fitted, by the head's name."""
    if not wanted:
        return {}
    record = Record.read(run)
    for results in Results.all(run):
        if fitting.Fitting.of_settings(results.evaluation() or {}) != wanted:
            continue
        is_current = results.path(step).exists() and results.standing(step, record) is not Standing.STALE
        rows = [results.read(step)] if is_current else []
        rows += [row for row in history.read(run) if row["step"] == step] if results.name == MAIN else []
        if found := next(filter(None, (wanted.among_scores(heads, row) for row in rows)), None):
            return found
    raise UsageError(
        f"No threshold or temperature has been fitted to step {step} of {run} with these settings. Run --mode=eval "
        f"--checkpoint={step} with them first."
    )
