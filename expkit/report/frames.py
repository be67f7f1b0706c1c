"""`expkit.results`: what the report reads, as data frames."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from expkit import report
from expkit.errors import extra
from expkit.report import sheet
from expkit.report.paper.keys import plain

if TYPE_CHECKING:
    import pandas as pd


class Frames(NamedTuple):
    runs: "pd.DataFrame"
    curves: "pd.DataFrame"


def results(path: str | Path = "runs") -> Frames:
    """Reads a run, a sweep, a study or a folder of them into two pandas data frames. It needs the extra `frames`.

    It writes nothing, and does not load TensorFlow. Raises `UsageError` if there are no runs.

    Returns:
        The pair `runs, curves`. `runs` is indexed by the run's name. It has the columns of report.csv, `stage`, and
        every other setting, with numbers and strings as Python values. A metric's own column has only final values.
        `curves` has a row for each logged value, with the columns `run`, `metric`, `step` and `value`.
    """
    pandas = extra("pandas", "frames", "expkit.results")
    comparison = report.read(Path(path).expanduser())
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
