"""The content of a report, independent of its output format."""

import collections
from collections.abc import Sequence

from expkit.config import settings
from expkit.report import differences, ranking
from expkit.report.run import Run
from expkit.runs import origin
from expkit.runs.sweep import FOLD
from expkit.runtime import console


class Comparison:
    """Compares `runs`, and adds to their notes what only the comparison shows.

    Attributes:
        code: The keys of the code, files and data that differ. They become settings, which keeps their runs apart.
        settings: The keys and swept macros that differ.
        leading: The settings to show first. In a study only the swept ones, since the others follow from the stage.
        metrics: The headline metrics: goals, then other scores, then the training logs.
        scores: The metrics that are goals or come from an evaluation; if there are none, the training logs.
        problems: Messages that concern no single run.
    """

    def __init__(self, runs: Sequence[Run], problems: Sequence[str]) -> None:
        self.runs = runs
        for run in (run for run in runs if not run.sweep):  # A sweep supersedes its runs when their data changes.
            run.sources = run.sources | {key: settings.entry(value, default=True) for key, value in run.data.items()}
        alike = [group.runs for group in ranking.groups(runs, differences.differing(runs))]
        self.code = differences.in_code(runs, alike)
        for run in (run for run in runs if run.settings):
            run.settings = run.settings | {key: run.sources[key] for key in self.code if key in run.sources}
        self.differing = differences.differing(runs)
        self.settings = differences.columns(runs, self.differing)
        swept = {key for run in runs for key in run.swept}
        self.leading = [key for key in self.settings if key in swept or not all(run.stage for run in runs)]
        self.leading += [key for key in self.code if key not in self.leading]
        self.groups = ranking.groups(runs, self.differing)

        found = dict.fromkeys(metric for run in runs for metric in run.curves)
        for run in runs:  # A trial without scores cannot tell the full name of its sweep's metric.
            run.goals = [goal.completed(found) for goal in run.goals]
        goals, disputed = ranking.goals(runs, found)
        self.directed = {metric: goal for metric, goal in goals.items() if metric in found}
        self.goals = {metric: goal for metric, goal in self.directed.items() if not ranking.is_test(metric, runs)}
        scores = list(dict.fromkeys([*self.directed, *filter(ranking.is_score, found)]))
        # The sets of a suite come after its mean, and the first score on every set before any other score.
        newest = {metric: point.value for run in runs for metric, point in run.last.items()}
        headline, main = console.headline(newest), next(iter(scores), "").partition("/")[2]
        scores[1:] = sorted(scores[1:], key=lambda name: (name not in headline, name.partition("/")[2] != main))
        logs = [metric for metric in found if metric.startswith("train/")]
        self.metrics = list(dict.fromkeys([*scores, *logs, *found]))
        self.scores = scores or logs
        self.rankings = ranking.rankings(self.groups)
        self.problems = [*problems, *(f"The runs disagree on the direction of {metric}." for metric in disputed)]
        self._add_notes()

    def statuses(self) -> dict[str, int]:
        return dict(collections.Counter(run.status for run in self.runs).most_common())

    def unverified(self) -> str:
        """Returns a sentence that names the runs without a complete origin, or '' if there are none."""
        names = [run.name for run in self.runs if not run.is_verified]
        if not names:
            return ""
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        return f"Not verified, since not all the data, code and files behind their results were recorded: {listed}."

    def _add_notes(self) -> None:
        for run in self.runs:
            early = [metric for metric in self.scores if metric in run.last and not run.is_final(metric)]
            if early and run.status == "completed":
                run.notes.append(f"{early[0]} is from step {run.last[early[0]].step}, not from the last.")
        for group in self.groups:
            complete = [run for run in group.runs if run.status == "completed"]
            first: dict[object, Run] = {}
            for run in complete:
                if (twin := first.setdefault(run.repeat, run)) is not run:
                    run.notes.append(f"It repeats {twin.name}, and their seed counts once.")
                elif run.code != complete[0].code:
                    run.notes.append(f"It has another git commit than {complete[0].name}, and the same recorded code.")
        # Runs of one sweep that name the same data may have read it before and after a change.
        peers = collections.defaultdict(list)
        for group in self.groups:
            for run in (run for run in group.runs if run.sweep and run.status == "completed"):
                named = tuple(
                    run.value(key) for key in self.differing if origin.is_dataset_setting(key) or "_data" in key
                )
                peers[run.sweep, named, run.swept.get(FOLD)].append(run)
        for reference, *others in peers.values():
            for run in others:
                if changed := [key for key in run.data if reference.data.get(key, run.data[key]) != run.data[key]]:
                    run.notes.append(f"Its {changed[0].partition(',')[0]} differs from that of {reference.name}.")
