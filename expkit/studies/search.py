"""Random and Bayesian search with pruning, through Optuna."""

import contextlib
import logging
import math
import urllib.parse
from collections.abc import Iterator
from typing import Any

from expkit.config.settings import Change, Settings
from expkit.config.statements import render
from expkit.errors import UsageError, extra
from expkit.parameters import Role
from expkit.runs import code_inputs, continuing, history, migration, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import FORMAT_VERSION
from expkit.runtime import process_state
from expkit.studies import pool, scores
from expkit.studies.ledger import Ledger
from expkit.studies.plan import Plan, Point
from expkit.studies.trials import Expander

log = logging.getLogger(__name__)

# That of a search outside a study. In a study, a change leads to another database.
DATABASE = "search.db"

_RANGES = ("uniform", "log", "int", "log_int")
_RANDOM_TRIALS = 5


class Space:
    """`sweep.search`: for each key a list of choices, or a range such as ('log', 1e-4, 1e-1)."""

    def __init__(self, plan: Plan) -> None:
        self.optuna = extra("optuna", "search", "sweep.search")
        self._choices: dict[str, dict[str, Any]] = {}
        self.distributions: dict[str, Any] = {}
        for key, values in (plan.sweep.search or {}).items():
            try:
                self.distributions[key] = self._distribution(key, values)
            except (TypeError, ValueError):
                raise UsageError(
                    f"{plan.origin(key)}: {key} needs a list of choices in [], or a range (kind, low, high) whose "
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
        return {key: self._choices[key][value] if key in self._choices else value for key, value in parameters.items()}

    def ended(self, folder: RunDirectory, database: str) -> tuple[int, dict[int, Point]]:
        """Returns how many trials of a stored search have ended, and the points of the complete ones by number."""
        trials = []
        if (folder.path / database).exists():
            with contextlib.suppress(KeyError):  # A kill came before the study was made.
                trials = self.optuna.load_study(study_name="sweep", storage=_storage(folder, database)).trials
        complete = (trial for trial in trials if trial.state.name == "COMPLETE")
        points = {own.number: self.point({key: own.params[key] for key in self.distributions}) for own in complete}
        return sum(trial.state.is_finished() for trial in trials), points

    def is_that_of(self, folder: RunDirectory, database: str, goal: list[str | None]) -> bool:
        """Whether a stored search has drawn its trials from this space, for this metric and direction."""
        if not (folder.path / database).exists():
            return False
        study = self.optuna.load_study(study_name="sweep", storage=_storage(folder, database))
        drawn = [trial.distributions for trial in study.trials if trial.state.name == "COMPLETE"]
        return study.user_attrs.get("goal") == goal and all(own == self.distributions for own in drawn)

    def corners(self) -> Iterator[Point]:
        """Yields points that together cover every choice and both ends of every range."""
        ends = {key: list(self._choices.get(key) or (d.low, d.high)) for key, d in self.distributions.items()}
        first = {key: values[0] for key, values in ends.items()}
        for key, values in ends.items():
            yield from (self.point({**first, key: value}) for value in values)


class Search:
    """Asks Optuna for trials until the budget is spent.

    Args:
        data: The inputs of a trial's data.
        database: The file in the sweep's directory that has its state.
    """

    def __init__(
        self,
        expander: Expander,
        space: Space,
        ledger: Ledger,
        data: Settings | None = None,
        database: str = DATABASE,
    ) -> None:
        self._expander, self._space, self._ledger = expander, space, ledger
        self._sweep = expander.plan.sweep
        self._optuna = optuna = space.optuna
        process_state.on_exit(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        inputs = origin.of_config(expander.base()) | (data or {})
        mirror = ledger.mirror if database == DATABASE and not ledger.request.restart else None
        if mirror and mirror.record_if_ahead():  # Before it is fetched.
            self._compare(mirror.inputs, inputs, len(ledger.record.trials))
        ledger.begin()
        self._study = optuna.create_study(
            storage=_storage(ledger.folder, database),
            study_name="sweep",
            direction="maximize" if self._sweep.direction == "max" else "minimize",
            pruner=optuna.pruners.MedianPruner(_RANDOM_TRIALS) if self._sweep.pruning else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        goal = [self._sweep.metric, self._sweep.direction]
        if self._study.user_attrs.setdefault("goal", goal) != goal:
            raise UsageError("This search was begun with another sweep.metric or direction. Choose a new --run_dir.")
        self._study.set_user_attr("goal", goal)
        ended = sum(trial.state.is_finished() for trial in self._study.trials)
        if database == DATABASE:
            self._compare(migration.search_inputs(self._study.user_attrs) or inputs, inputs, ended)
        self._study.set_user_attr("format_version", FORMAT_VERSION)
        self._study.set_user_attr("settings", inputs)
        ledger.save()
        unfinished = self._study.get_trials(states=[optuna.trial.TrialState.RUNNING])
        self._interrupted = [optuna.Trial(self._study, t._trial_id) for t in unfinished]
        self._left = max(0, self._sweep.trials - len(self._study.trials))
        self._open: dict[int, Any] = {}
        self._reported: dict[int, int] = {}

    def _compare(self, before: Settings, now: Settings, ended: int) -> None:
        """Scores from other settings, data or code would mislead the sampler and the pruner."""
        changes = [change for change in origin.differences(before, now) if change.role >= Role.EVALUATION]
        # What a path leads to is compared for each trial, unless it is data.
        changes = [change for change in changes if not _has_moved(change, now)]
        if ended < self._sweep.trials:
            continuing.require_consent(self._ledger.folder, changes, self._ledger.request.allow_changes)
        elif changes := [change for change in changes if not change.key.startswith(code_inputs.EVALUATION)]:
            raise continuing.no_steps_left(self._ledger.folder, changes)

    @property
    def is_open(self) -> bool:
        """Whether any trial has yet to begin or to end."""
        return bool(self._interrupted or self._left or self._open)

    def run(self, jobs: int) -> None:
        """Spends the budget of a search that is no stage of a study."""
        from expkit.studies import files, planner, running, stage  # Late, since they import this module.

        own = stage.Stage(files.StageFile("", self._expander.plan), self._expander, self._ledger)
        own.search = self
        running.run(planner.Planner([own], self._ledger.folder), jobs)

    def ask(self) -> tuple[int, Point] | None:
        """Returns the number and the point of an interrupted trial, or else of a new one, while the budget lasts."""
        while self._interrupted or self._left:
            self._left -= not self._interrupted
            asked = self._interrupted.pop(0) if self._interrupted else self._ask()
            if asked.params.keys() == self._space.distributions.keys():
                self._open[asked.number] = asked
                self._reported[asked.number] = max(self._study.trials[asked.number].intermediate_values, default=-1)
                return asked.number, self._space.point({key: asked.params[key] for key in self._space.distributions})
            # A kill interrupted the sampling, or the keys have changed.
            self._study.tell(asked, state=self._optuna.trial.TrialState.FAIL)
        return None

    def _ask(self) -> Any:
        # Seeded anew each time, or a resumed search would draw its first points again.
        seed = (self._sweep.search_seed * 1_000_003 + len(self._study.trials)) % 2**32
        samplers = self._optuna.samplers
        self._study.sampler = (
            samplers.RandomSampler(seed)
            if self._sweep.sampler == "random"
            else samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        )
        try:
            return self._study.ask(self._space.distributions)
        except ValueError as error:
            self._study.tell(self._study.trials[-1].number, state=self._optuna.trial.TrialState.FAIL)
            raise UsageError(f"sweep.search has changed too much to go on ({error}). Choose a new --run_dir.") from None

    def should_prune(self, number: int, trial: pool.Running) -> bool:
        """Passes on new scores from evaluations during training, and returns whether the pruner gives up on them."""
        rows = [r for r in history.read(trial.run) if r["step"] > self._reported[number] and self._ledger.score(r)]
        for row in rows:
            score = next(iter(self._ledger.score(row).values()))
            self._open[number].report(math.nan if score is None else self._sign(trial.run) * score, row["step"])
            self._reported[number] = row["step"]
        return bool(rows) and self._open[number].should_prune()

    def _sign(self, run: RunDirectory) -> int:
        """A search without a direction begins before any metric is built, so it minimises, and negates if need be."""
        return -1 if not self._sweep.direction and scores.direction(run, self._sweep.metric, None) == "max" else 1

    def tell(self, number: int, names: list[str], is_complete: bool) -> None:
        """Ends a trial with the mean score of its runs, if they are complete."""
        ledger, states = self._ledger, self._optuna.trial.TrialState
        ledger.record.write(ledger.folder)
        value = scores.mean(ledger.folder, names, self._sweep.metric) if is_complete else math.nan
        if not math.isnan(value):
            value *= self._sign(ledger.run(names[0]))
            self._study.tell(self._open.pop(number), value)
        else:
            is_pruned = any(ledger.record.trials[name].outcome == "pruned" for name in names)
            self._study.tell(self._open.pop(number), state=states.PRUNED if is_pruned else states.FAIL)
        ledger.save()  # A mirror gets the search's state with it.


def _has_moved(change: Change, now: Settings) -> bool:
    is_file = bool(change.new and now[change.key].get("is_path")) and not origin.is_dataset_setting(change.key)
    return is_file and origin.without_folders(change.old or "") == origin.without_folders(change.new or "")


def _storage(folder: RunDirectory, database: str) -> str:
    return f"sqlite:///file:{urllib.parse.quote(urllib.parse.quote(str(folder.path)))}/{database}?uri=true"
