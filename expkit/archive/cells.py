"""The cells of a paper's table as an archive states them, and whether another set of runs bears them out."""

import dataclasses
import enum
import math
import statistics
from collections.abc import Mapping

from expkit.report.paper.keys import value
from expkit.report.paper.table import PaperTable
from expkit.runs.sweep import is_repeat, setting


class Verdict(enum.Enum):
    IDENTICAL = "identical"
    WITHIN = "within the seeds' spread"
    DIFFERENT = "different"


@dataclasses.dataclass(frozen=True)
class Cell:
    """One score of one setting.

    Attributes:
        label: Names its place in the table.
        values: The final value of each of the setting's runs, by the run's name. None stands for NaN.
        setting: The swept values of the setting, which may have been chosen among several.
    """

    label: str
    metric: str
    values: Mapping[str, float | None]
    setting: str

    @property
    def numbers(self) -> list[float]:
        return [math.nan if own is None else own for own in self.values.values()]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.numbers)

    def judge(self, other: "Cell | None") -> Verdict:
        """The spread is the standard deviation over this cell's seeds and folds. A single run has none."""
        if not other or len(other.values) != len(self.values):
            return Verdict.DIFFERENT
        if sorted(map(repr, self.numbers)) == sorted(map(repr, other.numbers)):
            return Verdict.IDENTICAL
        has_spread = len(self.values) > 1 and not math.isnan(self.mean)
        is_near = has_spread and abs(other.mean - self.mean) <= statistics.stdev(self.numbers)
        return Verdict.WITHIN if is_near else Verdict.DIFFERENT


def of(table: PaperTable) -> list[Cell]:
    """Returns the cells that have a number."""
    cells = []
    for group in table.cells.values():
        keys = [key for key in (*table.row_keys, *table.column_keys) if not is_repeat(key) and value(group, key)]
        swept = ", ".join(f"{key} = {text}" for key, text in sorted(setting(group.runs[0].swept)))
        for metric in table.metrics:
            scores = {run.name: run.last[metric].value for run in group.counted(metric)}
            values = {name: None if math.isnan(own) else own for name, own in scores.items()}
            cells += [Cell(table.label(group) if keys else "", metric, values, swept)] if values else []
    return cells
