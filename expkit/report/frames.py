"""`expkit.results`: what the report reads, as data frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from expkit import report
from expkit.config import reads
from expkit.config.reads import Read, Target
from expkit.errors import UsageError, extra
from expkit.report import finding, sheet
from expkit.report.comparison import Comparison
from expkit.report.paper.keys import plain
from expkit.runs.directory import RunDirectory

if TYPE_CHECKING:
    import pandas as pd


class Frames(NamedTuple):
    runs: "pd.DataFrame"
    curves: "pd.DataFrame"


def results(path: str | Path | Sequence[str | Path] = "runs") -> Frames:
    """Reads a run, a sweep, a study or a folder of them into two pandas data frames. It needs the extra `frames`.

    `path` may also be a list of runs or of jobs' outputs, as `study.after_all` binds it. It writes nothing,
    and does not load TensorFlow. Raises `UsageError` if there are no runs.

    Returns:
        The pair `runs, curves`. `runs` is indexed by the run's name. It has the columns of report.csv, `stage`, and
        every other setting, with numbers and strings as Python values. A metric's own column has only final values.
        `curves` has a row for each logged value, with the columns `run`, `metric`, `step` and `value`.
    """
    pandas = extra("pandas", "frames", "expkit.results")
    comparison = report.read(Path(path).expanduser()) if isinstance(path, str | Path) else _of_runs(path)
    for run in comparison.runs:  # In a job, these become inputs.
        if run.path:
            reads.note_input(Target(run.path, reads.RESULTS), Read(run.path, None, is_relative=False))
    header, rows = sheet.of_runs(comparison)
    keys = dict.fromkeys([*comparison.settings, *sorted({key for run in comparison.runs for key in run.settings})])
    records = [
        dict(zip(header, row, strict=True)) | {"stage": run.stage} | {key: plain(run.value(key)) for key in keys}
        for run, row in zip(comparison.runs, rows, strict=True)
    ]
    found = [(run.name, metric, curve) for run in comparison.runs for metric, curve in run.curves.items()]
    lengths = np.array([len(curve.steps) for *_, curve in found], int)
    curves = {
        "run": np.repeat(np.array([name for name, *_ in found], object), lengths),
        "metric": np.repeat(np.array([metric for _, metric, _ in found], object), lengths),
        "step": np.concatenate([np.zeros(0, np.int64), *(curve.steps for *_, curve in found)]),
        "value": np.concatenate([np.zeros(0), *(curve.values for *_, curve in found)]),
    }
    return Frames(pandas.DataFrame(records).set_index("run"), pandas.DataFrame(curves))


def _of_runs(paths: Sequence[str | Path]) -> Comparison:
    """Reads each run as a trial of its sweep, if it is one, so that it has its stage and its swept values."""
    folders = []
    for path in paths:
        if not (folder := RunDirectory.around(RunDirectory(path).path)):
            raise UsageError(f"There is no run at {path}.")
        folders.append(folder)
    if not folders:
        raise UsageError("expkit.results was given no runs.")
    return Comparison(finding.among(folders), [])
