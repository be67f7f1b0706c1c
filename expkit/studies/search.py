"""Random and Bayesian search, through Optuna."""

import collections
import contextlib
import math
import statistics
import urllib.parse
from collections.abc import Iterator
from typing import Any

from expkit.config.statements import render
from expkit.errors import UsageError, extra
from expkit.jobs.pruning import Cutoff
from expkit.runs import history
from expkit.runs.directory import RunDirectory
from expkit.runtime import process_state
from expkit.studies.scores import Scores
from expkit.studies.sweep import Point, SweepConfig

# The database of a directory's first search. After an edit, another search has a hash in its name.
FIRST_DATABASE = "search.db"
RANDOM_TRIALS = 5

_RANGES = ("uniform", "log", "int", "log_int")


class Space:
    """`sweep.search`: for each key a list of choices, or a range such as ('log', 1e-4, 1e-1).

    Attributes:
        attributes: What else decides which trials are drawn. A database stores it.
    """

    def __init__(self, config: SweepConfig) -> None:
        self.sweep = sweep = config.sweep
        self.attributes = {
            "goal": [sweep.metric, sweep.direction],
            "method": [sweep.sampler, sweep.search_seed, sweep.pruning],
        }
        self.optuna = extra("optuna", "search", "sweep.search")
        self._choices: dict[str, dict[str, Any]] = {}
        self.distributions: dict[str, Any] = {}
        for key, values in (sweep.search or {}).items():
            try:
                self.distributions[key] = self._distribution(key, values)
            except (TypeError, ValueError):
                raise UsageError(
                    f"{config.origin(key)}: {key} needs a list of choices in [], or a range (kind, low, high) whose "
                    f"kind is one of {', '.join(_RANGES)}; a log range lies above 0. It has {render(values)}."
                ) from None

    def _distribution(self, key: str, values: Any) -> Any:
        kinds = self.optuna.distributions
        if isinstance(values, list) and values and not (values[0] in _RANGES and len(values) == 3):
            self._choices[key] = {render(value): value for value in values}  # Optuna stores only plain values.
            return kinds.CategoricalDistribution(list(self._choices[key]))
        kind, low, high = values
        if kind not in _RANGES or not low < high or (kind.endswith("int") and (low % 1 or high % 1)):
            raise ValueError
        make = kinds.IntDistribution if kind.endswith("int") else kinds.FloatDistribution
        return make(low, high, log=kind.startswith("log"))

    def point(self, parameters: dict[str, Any]) -> Point:
        values = ((key, parameters[key]) for key in self.distributions)
        return {key: self._choices[key][value] if key in self._choices else value for key, value in values}

    def corners(self) -> Iterator[Point]:
        """Yields points that together cover every choice and both ends of every range."""
        ends = {key: list(self._choices.get(key) or (d.low, d.high)) for key, d in self.distributions.items()}
        first = {key: values[0] for key, values in ends.items()}
        for key, values in ends.items():
            yield from (self.point({**first, key: value}) for value in values)


class Search:
    """The trials that Optuna has drawn for one search. Only `draw` and `tell` write to its database.

    Args:
        folder: Where the file `database` is. None begins a new search without looking.

    Attributes:
        complete: The points that had a score when it was read, by their trial's number.
        open: Those that had been drawn and had not ended.
        undrawn: How many more the budget allows.
        has_same_method: Whether the stored trials were drawn from this space, for this metric and in this way.
    """

    def __init__(self, space: Space, database: str, folder: RunDirectory | None) -> None:
        self._space, self._sweep, self._optuna, self.database = space, space.sweep, space.optuna, database
        process_state.on_exit(self._optuna.logging.set_verbosity, self._optuna.logging.get_verbosity())
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._study: Any = None
        trials, stored = [], {}
        if folder and (folder.path / database).exists():
            with contextlib.suppress(KeyError):  # A kill came before the study was made.
                study = self._optuna.load_study(study_name="sweep", storage=_storage(folder, database))
                trials, stored = study.trials, study.user_attrs
        # A kill can leave a trial half drawn. It never ran, and does not count.
        trials = [trial for trial in trials if trial.distributions == space.distributions or trial.value is not None]
        self.has_same_method = all(stored.get(key, own) == own for key, own in space.attributes.items()) and all(
            trial.distributions == space.distributions for trial in trials
        )
        self.complete, self.open = (
            {own.number: space.point(own.params) for own in trials if own.state.name == state and self.has_same_method}
            for state in ("COMPLETE", "RUNNING")
        )
        self.undrawn = max(0, self._sweep.trials - len(trials))

    def draw(self, folder: RunDirectory) -> tuple[int, Point]:
        """Returns the number and the point of a new trial."""
        study, samplers = self._open(folder), self._optuna.samplers
        # Seeded anew each time, or a resumed search would draw its first points again.
        seed = (self._sweep.search_seed * 1_000_003 + len(study.trials)) % 2**32
        is_random = self._sweep.sampler == "random"
        study.sampler = (
            samplers.RandomSampler(seed)
            if is_random
            else samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        )
        self.undrawn -= 1
        trial = study.ask(self._space.distributions)
        return trial.number, self._space.point(trial.params)

    def tell(self, folder: RunDirectory, number: int, scores: Scores, state: str) -> bool:
        """Ends a trial whose runs are 'done', 'failed' or 'pruned'. Returns whether it has a score."""
        study, states = self._open(folder), self._optuna.trial.TrialState
        goal = scores.require_goal() if state == "done" else scores.goal
        # A search without a direction begins before any metric is built, so it minimises, and negates if need be.
        sign = -1 if goal and goal.direction == "max" and not self._sweep.direction else 1
        if goal and self._sweep.pruning:
            study.set_user_attr("scores", [goal.metric, goal.direction, sign])
            trial = study.trials[number]
            reporter = self._optuna.Trial(study, trial._trial_id)  # Optuna has no public way to reopen a trial.
            for step, score in history.curve(RunDirectory(f"{scores.runs[0].path}"), goal.metric).items():
                if step not in trial.intermediate_values:
                    reporter.report(sign * score, step)
        if state == "done" and not math.isnan(value := scores.mean()):
            study.tell(number, sign * value)
            return True
        study.tell(number, state=states.PRUNED if state == "pruned" else states.FAIL)
        return False

    def cutoff(self, folder: RunDirectory) -> Cutoff | None:
        """Returns what a trial that starts now must reach, if the search prunes and enough trials are complete."""
        if not self._sweep.pruning:
            return None
        study = self._open(folder)
        curves = [trial.intermediate_values for trial in study.trials if trial.state.name == "COMPLETE"]
        if len(curves) < RANDOM_TRIALS or "scores" not in study.user_attrs:
            return None
        metric, direction, sign = study.user_attrs["scores"]
        values: dict[int, list[float]] = collections.defaultdict(list)
        for curve in curves:
            for step in sorted(curve)[:-1]:  # At the last step there is nothing left to save.
                values[step] += [] if math.isnan(curve[step]) else [sign * curve[step]]
        return Cutoff(metric, direction == "max", {step: statistics.median(own) for step, own in values.items() if own})

    def _open(self, folder: RunDirectory) -> Any:
        if not self._study:
            self._study = self._optuna.create_study(
                storage=_storage(folder, self.database),
                study_name="sweep",
                direction="maximize" if self._sweep.direction == "max" else "minimize",
                load_if_exists=True,
            )
            for key, value in self._space.attributes.items():
                self._study.set_user_attr(key, value)
        return self._study


def _storage(folder: RunDirectory, database: str) -> str:
    return f"sqlite:///file:{urllib.parse.quote(urllib.parse.quote(str(folder.path)))}/{database}?uri=true"
