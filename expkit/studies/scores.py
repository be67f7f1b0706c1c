"""Reads the scores of a sweep's runs. They are grouped and ranked by the report's code, so that the two agree."""

import statistics
from collections.abc import Sequence

from expkit.errors import UsageError
from expkit.report import finding, ranking
from expkit.report.comparison import Comparison
from expkit.report.run import Goal
from expkit.runs import choosing
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import Entry, SweepRecord, setting


class Scores:
    """The scores of some `entries` of the sweep in `folder`, as they are on disk.

    Attributes:
        goal: `sweep.metric` with its full name and direction, if both are known. Without that setting, it is the
            metric by which the report ranks them.
    """

    def __init__(self, folder: RunDirectory, record: SweepRecord, entries: Sequence[Entry]) -> None:
        self._folder, self._metric = folder, record.metric
        self.runs = finding.trials(folder, record, entries, lambda path: path.name)
        comparison = Comparison(self.runs, [])
        self.groups = comparison.groups
        self.goal = ranking.sweep_goal(self.runs) if self._metric else next((r.goal for r in comparison.rankings), None)

    def require_metric(self) -> None:
        """Raises unless every complete run has a final `sweep.metric`, and that is not from a test split."""
        for run in (run for run in self.runs if run.status == "completed"):
            choosing.require_no_test("sweep.metric", self._metric, run.test_splits)
            if not any(run.is_final(name) for name in (f"{self._metric}", f"eval/{self._metric}")):
                known = ", ".join(filter(run.is_final, run.last))
                raise UsageError(f"sweep.metric: there is no '{self._metric}' in {run.path}. There are: {known}.")

    def require_goal(self) -> Goal:
        """Returns `sweep.metric` with its full name and direction. Raises unless it can rank all of these runs."""
        if run := next((run for run in self.runs if run.status != "completed"), None):
            raise UsageError(" ".join([f"{run.path} is {run.status}, so it cannot be ranked.", *run.notes]))
        self.require_metric()
        if not self.goal:
            raise UsageError(
                f"sweep.direction is required, since nothing says whether a higher {self._metric} is better. "
                "Set it to 'max' or 'min'."
            )
        return self.goal

    def mean(self) -> float:
        """Returns the mean final score of all runs. It is NaN if one of them is not finite."""
        metric = self.require_goal().metric
        return statistics.fmean(run.last[metric].value for run in self.runs)

    def best(self) -> list[str]:
        """Names the runs of the only setting, or else of the best by `goal`, if there is one."""
        settings = [setting(run.swept) for run in self.runs]
        if len(set(settings)) > 1:
            order = ranking.by_merit(self.groups, self.goal) if self.goal else []
            settings = [setting(group.runs[0].swept) for group in order]
        return [run.name for run in self.runs if [setting(run.swept)] == settings[:1]]

    def require_best(self) -> list[str]:
        """Names the runs of the best setting by `sweep.metric`, or raises."""
        if not self._metric:
            raise UsageError(f"{self._folder} has several settings. Train it with sweep.metric to rank them.")
        if not ranking.by_merit(self.groups, self.require_goal()):
            raise UsageError(f"No setting of {self._folder} has a finite {self._metric}, so none is the best.")
        return self.best()
