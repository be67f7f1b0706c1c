"""Chooses the rows, columns and cells of the table."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from expkit.config.report_settings import ReportSettings
from expkit.errors import UsageError
from expkit.report import ranking, tables
from expkit.report.comparison import Comparison
from expkit.report.paper.keys import RUN, STAGE, Keys, value
from expkit.report.ranking import Group, by_merit
from expkit.report.run import Goal, Run
from expkit.runs.sweep import CASE, is_repeat
from expkit.runtime import console

_MOST_METRICS, _MOST_KEYS = 4, 6

Place = tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class Column:
    place: Place
    metric: str


class PaperTable:
    """Each cell is one setting's mean over its seeds. Settings that share a cell compete on their sweep's metric.

    Attributes:
        groups: The settings that it may show.
        row_keys, column_keys: The keys whose values are the places.
        cells: The setting at each (row, column) place.
        notes: Sentences that belong under the table.
    """

    def __init__(self, comparison: Comparison, settings: ReportSettings) -> None:
        self.keys = keys = Keys(comparison, settings)
        self.comparison, self._decimals = comparison, settings.decimals
        self.notes: list[str] = []
        self.groups = self._eligible(settings)
        self.metrics = [keys.metric(name, "metrics") for name in settings.metrics or ()] or self._default_metrics()
        self.column_keys = [keys.setting(name, "columns") for name in settings.columns]
        named = [keys.setting(name, "rows") for name in settings.rows or ()]
        self.row_keys = self._default_rows() if settings.rows is None else named
        rivals = collections.defaultdict(list)
        for group in self.groups:
            rivals[_place(group, self.row_keys), _place(group, self.column_keys)].append(group)
        self.cells = {place: self.choose(own, "report.rows or report.columns") for place, own in rivals.items()}
        self.rows = list(dict.fromkeys(row for row, _ in self.cells))
        places = dict.fromkeys(column for _, column in self.cells)
        self.columns = [Column(place, metric) for place in places for metric in self.metrics]
        self._note_origins()
        self._note_winners()

    def choose(self, rivals: list[Group], remedy: str) -> Group:
        """Returns the best by the validation metric of their sweep. No score of the test set takes part."""
        if len(rivals) == 1:
            return rivals[0]
        differing = [key for key in self._distinguishing(rivals) if key != RUN]
        if not (goal := self._goal(rivals)):
            raise UsageError(
                f"report: {len(rivals)} settings share a cell, and nothing chooses among them. Add "
                f"{' and '.join(map(repr, differing or [RUN]))} to {remedy}, or rank them with sweep.metric on "
                "validation data."
            )
        best = next(iter(by_merit(rivals, goal)), rivals[0])
        chosen = ", ".join(f"{self.keys.title(key)} = {self.keys.shown(value(best, key))}" for key in differing)
        where = self.label(best)
        note = f"{where and f'{where}: '}{chosen} was chosen among {len(rivals)} by {goal.metric}."
        self.notes += [] if note in self.notes else [note]
        return best

    def label(self, group: Group) -> str:
        """Names a group by its place in the table, and by its code if the runs differ in that."""
        parts = []
        for key in dict.fromkeys([*self.row_keys, *self.column_keys, *self.comparison.code]):
            if text := self.keys.shown(value(group, key)):
                parts.append(text if key in (STAGE, RUN, CASE) else f"{self.keys.title(key)} = {text}")
        label = ", ".join(parts)
        return f"{label} ({tables.MIXED})" if label and tables.is_mixed(group) else label

    def _note_origins(self) -> None:
        shown = list(self.cells.values())
        for key in self.comparison.code:
            if (
                key not in (*self.row_keys, *self.column_keys)
                and len({group.value(key) for group in shown} - {None}) > 1
            ):
                self.notes.append(f"The cells also differ in the {key}.")
        for run in (group.runs[0] for group in shown):
            self.notes += [f"{run.name}: {key} was {old} until step {step}." for step, key, old in run.changes]
        if not all(run.is_verified for group in shown for run in group.runs):
            self.notes.append(self.comparison.unverified())

    def _note_winners(self) -> None:
        """Gives the values that `study.best_of` has bound, unless they are among the places."""
        for run in (group.runs[0] for group in self.cells.values()):
            keys = [key for key in run.won if key not in (*self.row_keys, *self.column_keys)]
            values = ", ".join(f"{self.keys.title(key)} = {self.keys.shown(run.value(key))}" for key in keys)
            note = f"{run.full_stage}: {values}, the best of {run.won_in}."
            self.notes += [note] if keys and note not in self.notes else []

    def by_stage(self, column: Column) -> list[list[Group]]:
        """Returns the column's settings for each stage. Stages do different work, so they are ranked apart."""
        stages = collections.defaultdict(list)
        for (_, place), group in self.cells.items():
            if place == column.place:
                stages[group.runs[0].full_stage].append(group)
        return list(stages.values())

    def best(self, column: Column, shown: Sequence[Group]) -> list[Group]:
        """Returns the settings to print in bold."""
        if len(shown) < 2 or not (goal := self.judge(column.metric, shown)):
            return []
        order = by_merit(shown, goal)
        merits = [(group.failures(goal.metric), (group.spread(goal.metric) or [0])[0]) for group in order]
        return [group for group, merit in zip(order, merits, strict=True) if merit == merits[0]]

    def judge(self, metric: str, shown: Sequence[Group]) -> Goal | None:
        """Returns what ranks these settings in a column of `metric`: itself, unless it is of a test split."""
        runs = [run for group in shown for run in group.runs]
        if not ranking.is_test(metric, runs):
            return self.direction(metric)
        twin = f"eval/{metric.partition('/')[2]}"
        return self._goal(shown) or (None if ranking.is_test(twin, runs) else self.direction(twin))

    def direction(self, metric: str) -> Goal | None:
        """A metric has the direction that it has on any set."""
        goals, score = self.comparison.directed, metric.partition("/")[2]
        known = goals.get(metric) or next((goal for name, goal in goals.items() if name.endswith(f"/{score}")), None)
        return known and known._replace(metric=metric)

    def decimals(self, metric: str) -> int:
        """The default is one decimal for percentages, and otherwise three significant digits of a typical mean."""
        if self._decimals is not None or self.keys.scale(metric) == 100:
            return 1 if self._decimals is None else self._decimals
        means = (spread.mean for group in self.cells.values() if (spread := group.spread(metric)))
        sizes = sorted(abs(mean) for mean in means if math.isfinite(mean) and mean) or [1.0]
        return min(max(2 - math.floor(math.log10(sizes[len(sizes) // 2])), 0), 12)

    def _eligible(self, settings: ReportSettings) -> list[Group]:
        groups = [group for group in self.comparison.groups if any(run.status != "pruned" for run in group.runs)]
        if settings.only:
            if not (groups := [group for group in groups if self.keys.matches(group, settings.only, "only")]):
                raise UsageError(f"report.only: no run has {dict(settings.only)}.")
            if STAGE in settings.only:
                return groups
        # A stage that others start from is a means to their scores.
        means = {(group.runs[0].study, stage) for group in groups for stage in group.runs[0].parent_stages}
        groups = [group for group in groups if (group.runs[0].study, group.runs[0].stage) not in means]
        # A job that only prepares or draws has no row. One that should have had scores keeps its own.
        scored = {run.sweep for group in groups for run in group.runs if run.last or not run.is_job}
        return [group for group in groups if group.runs[0].sweep in scored] or groups

    def _goal(self, groups: Sequence[Group]) -> Goal | None:
        """Returns the metric by which their sweep ranks these groups, unless they have none or it is a test score."""
        runs = [run for group in groups for run in group.runs]
        return ranking.sweep_goal(runs) if len({run.sweep for run in runs}) == 1 else None

    def _default_metrics(self) -> list[str]:
        comparison, chosen = self.comparison, list[str]()
        sweeps: dict[str | None, list[Run]] = collections.defaultdict(list)
        for group in self.groups:
            sweeps[group.runs[0].sweep] += group.runs
        for runs in sweeps.values():
            last = {metric: point.value for run in runs for metric, point in run.last.items()}
            scores = [metric for metric in comparison.scores if metric in console.headline(last)]
            stated = [goal.metric for run in runs for goal in run.goals if goal.metric in last]
            if main := next(iter([*stated, *scores]), None):
                test, name = tables.tested(main, last), main.partition("/")[2]
                same = [metric for metric in scores if metric.partition("/")[2] == name and ranking.is_score(metric)]
                chosen += [test] if test and runs[0].stage else [main, *same]
        return list(dict.fromkeys(chosen))[:_MOST_METRICS]

    def _default_rows(self) -> list[str]:
        """In a study with a test set, what a stage tunes for itself is chosen, and has no rows."""
        rivals = collections.defaultdict(list)
        for place, group in enumerate(self.groups):
            first, goal = group.runs[0], self._goal([group])
            is_tuned = first.stage and goal and any(tables.tested(goal.metric, run.last) for run in group.runs)
            rivals[(first.sweep, _family(group)) if is_tuned else place].append(group)
        tuned = [own for own in rivals.values() if own[1:]]
        return self._distinguishing([own[0] for own in rivals.values()], self.column_keys, tuned)

    def _distinguishing(
        self, groups: Sequence[Group], given: Sequence[str] = (), tuned: Sequence[Sequence[Group]] = ()
    ) -> list[str]:
        """Returns keys that tell the groups apart, of which none varies within a list in `tuned`."""
        runs = [group.runs[0] for group in groups]
        swept = dict.fromkeys(key for run in runs for key in run.swept)
        merged = [key for key in self.comparison.settings if any(key in (*run.swept, *run.inherited) for run in runs)]
        chosen = list(given)
        for key in dict.fromkeys([STAGE, CASE, *merged, *swept, *self.comparison.settings, RUN]):
            if is_repeat(key) or any(len({value(group, key) for group in own}) > 1 for own in tuned if key != RUN):
                continue
            before, after = ({_place(group, keys) for group in groups} for keys in (chosen, [*chosen, key]))
            if len(before) == len(groups):
                break
            chosen += [key] if len(after) > len(before) else []
        chosen = chosen[len(given) :]
        # Other code is shown even where the settings already tell the rows apart.
        steady = [key for key in self.comparison.code if all(len({value(g, key) for g in own}) == 1 for own in tuned)]
        differing = [key for key in steady if len({value(group, key) for group in groups} - {None}) > 1]
        chosen += [key for key in differing if key not in (*given, *chosen)]
        return [RUN] if not tuned and (len(chosen) > _MOST_KEYS or RUN in chosen) else chosen


def _place(group: Group, keys: Sequence[str]) -> Place:
    return tuple(value(group, key) for key in keys)


def _family(group: Group) -> tuple[tuple[str, str], ...]:
    """Its parents' settings and its case, which a sweep does not tune."""
    return tuple((k, text) for k, text in group.runs[0].swept.items() if (":" in k or k == CASE) and not is_repeat(k))
