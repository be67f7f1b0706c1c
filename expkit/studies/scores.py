"""Reads the scores of a sweep's runs. They are grouped and ranked by the report's code, so that the two agree."""

import statistics
from collections.abc import Sequence
from fractions import Fraction

from expkit.errors import UsageError
from expkit.report import finding, ranking
from expkit.report.comparison import Comparison
from expkit.report.run import Goal, Run
from expkit.runs import choosing, rungs
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import Entry, SweepRecord, setting
from expkit.studies.wave import Score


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
            self._require_among(run, list(filter(run.is_final, run.last)))

    def require_goal(self) -> Goal:
        """Returns `sweep.metric` with its full name and direction. Raises unless it can rank all of these runs."""
        if run := next((run for run in self.runs if run.status != "completed"), None):
            raise UsageError(" ".join([f"{run.path} is {run.status}, so it cannot be ranked.", *run.notes]))
        self.require_metric()
        return self._require_direction()

    def _require_direction(self) -> Goal:
        if not self.goal:
            raise UsageError(
                f"sweep.direction is required, since nothing says whether a higher {self._metric} is better. "
                "Set it to 'max' or 'min'."
            )
        return self.goal

    def mean_at(self, share: Fraction) -> Score | None:
        """Returns the mean score of all runs at a share of their steps, which is NaN if one of them is not finite.

        It is None if a run has gone beyond that step without being scored there.
        """
        steps = [rungs.step_at(share, run.total_steps or 0, run.settings) if share < 1 else None for run in self.runs]
        pairs = list(zip(self.runs, steps, strict=True))
        has_ended = [not step or (run.status == "completed" and (run.step or 0) <= step) for run, step in pairs]
        goal = self.require_goal() if all(has_ended) else self._require_goal_so_far()
        values = []
        for (run, step), is_final in zip(pairs, has_ended, strict=True):
            curve = run.curves.get(goal.metric)
            found = [run.last[goal.metric].value] if is_final else curve.values[curve.steps == step] if curve else []
            if not len(found):
                return None
            values.append(float(found[0]))
        return Score(statistics.fmean(values), goal.direction == "max", all(has_ended))

    def _require_goal_so_far(self) -> Goal:
        self.require_metric()
        for run in (run for run in self.runs if run.status == "paused"):
            self._require_among(run, list(run.last))
        return self._require_direction()

    def _require_among(self, run: Run, known: Sequence[str]) -> None:
        choosing.require_no_test("sweep.metric", self._metric, run.test_splits)
        if not {f"{self._metric}", f"eval/{self._metric}"} & set(known):
            raise UsageError(
                f"sweep.metric: there is no '{self._metric}' in {run.path}. There are: {', '.join(known)}."
            )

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
