"""Random and Bayesian search, through Optuna."""

import contextlib
import functools
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from expkit.config.statements import render
from expkit.errors import UsageError, extra
from expkit.runs.directory import RunDirectory
from expkit.runtime import process_state
from expkit.studies.sweep import Point, SweepConfig
from expkit.studies.wave import Verdict

# The database of a directory's first search. After an edit, another search has a hash in its name.
FIRST_DATABASE = "search.db"
_RANDOM_TRIALS = 5

_RANGES = ("uniform", "log", "int", "log_int")


class Space:
    """`sweep.search`: for each key a list of choices, or a range such as ('log', 1e-4, 1e-1).

    Attributes:
        attributes: What else decides which trials are drawn. A database stores it.
        wave: How many trials are drawn together, or None for all.
    """

    def __init__(self, config: SweepConfig) -> None:
        self.sweep = sweep = config.sweep
        # Random trials that do not compete have no reason to wait for each other.
        usual = sweep.reduction_factor ** (sweep.rungs - 1) if sweep.pruning else _RANDOM_TRIALS
        self.wave = sweep.wave or (usual if sweep.pruning or sweep.sampler != "random" else None)
        self.attributes = {
            "goal": [sweep.metric, sweep.direction],
            "method": [sweep.sampler, sweep.search_seed, sweep.pruning],
            "waves": [self.wave, sweep.rungs, sweep.reduction_factor],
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
    """The trials of one search, which Optuna draws in waves.

    A wave follows from the seed and from the waves before it, so any process draws the same one. Only waves that
    have ended are stored, and only `tell` writes.

    Args:
        folder: Where the file `database` is. None begins a new search without looking.

    Attributes:
        has_same_method: Whether the stored trials were drawn from this space, for this metric and in this way.
    """

    def __init__(self, space: Space, database: str, folder: RunDirectory | None) -> None:
        self._space, self._sweep, self._optuna, self.database = space, space.sweep, space.optuna, database
        process_state.on_exit(self._optuna.logging.set_verbosity, self._optuna.logging.get_verbosity())
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._states = self._optuna.trial.TrialState
        self._direction = "maximize" if self._sweep.direction == "max" else "minimize"
        trials, stored = [], {}
        if folder and (folder.path / database).exists():
            with contextlib.suppress(KeyError):  # A kill came before the study was made.
                study = self._optuna.load_study(study_name="sweep", storage=_storage(folder, database))
                trials, stored = study.trials, study.user_attrs
        # One that was only half drawn never ran, and does not count.
        self._trials = [own for own in trials if own.distributions == space.distributions or own.value is not None]
        self.has_same_method = all(stored.get(key, own) == own for key, own in space.attributes.items()) and all(
            trial.distributions == space.distributions for trial in self._trials
        )
        self._drawn: dict[int, dict[str, Any]] = {}

    @property
    def complete(self) -> dict[int, Point]:
        """The points that have their final score, by their trial's number."""
        told = ((number, own) for number, own in enumerate(self._trials) if not self._is_open(number))
        return {number: self._space.point(own.params) for number, own in told if own.state == self._states.COMPLETE}

    @property
    def undrawn(self) -> int:
        """How many trials the budget allows after the present wave."""
        return max(0, self._sweep.trials - self._wave.stop)

    @functools.cached_property
    def _wave(self) -> range:
        """The numbers of the first wave that has not ended. Empty once the search has."""
        ended = next((n for n, own in enumerate(self._trials) if not own.state.is_finished()), len(self._trials))
        total = max(self._sweep.trials, len(self._trials))
        size = self._space.wave or total
        return range(total, total) if ended == total else range(first := ended // size * size, min(first + size, total))

    def _is_open(self, number: int) -> bool:
        """A higher budget can fill up a wave that has ended. Its trials then compete again, with the new ones."""
        is_told = number < len(self._trials) and self._trials[number].state.is_finished()
        return not is_told or (self._sweep.pruning and number in self._wave)

    def draw(self) -> dict[int, Point]:
        """Returns the points of the present wave that have yet to end, by their trial's number."""
        samplers, study = self._optuna.samplers, self._optuna.create_study(direction=self._direction)
        is_random = self._sweep.sampler == "random"
        study.add_trials([] if is_random else map(self._ranked, self._trials[: self._wave.start]))
        self._drawn = {}
        for number in self._wave:
            seed = (self._sweep.search_seed * 1_000_003 + number) % 2**32
            study.sampler = (
                samplers.RandomSampler(seed)
                if is_random
                # The constant liar keeps the trials of a wave apart.
                else samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True)
            )
            if number < len(self._trials):
                study.enqueue_trial(self._trials[number].params)
            self._drawn[number] = study.ask(self._space.distributions).params
        return {number: self._space.point(own) for number, own in self._drawn.items() if self._is_open(number)}

    def _ranked(self, trial: Any) -> Any:
        """TPE ignores a failed trial, and would draw it again. A pruned one without a score is the worst to it."""
        if trial.state != self._states.FAIL:
            return trial
        return self._optuna.trial.create_trial(
            state=self._states.PRUNED, params=trial.params, distributions=trial.distributions
        )

    def tell(self, folder: RunDirectory, verdicts: Mapping[int, Verdict]) -> None:
        """Ends the wave that `draw` has returned."""
        for number, verdict in sorted(verdicts.items()):
            self._trials[number : number + 1] = [self._trial(self._drawn[number], verdict)]
        del self._wave
        study = self._open(folder, self.database)
        stored = study.get_trials(deepcopy=False)
        if list(map(_outcome, stored)) == list(map(_outcome, self._trials[: len(stored)])):
            study.add_trials(self._trials[len(stored) :])
            return
        draft = f".{self.database}"  # Optuna cannot change a trial that has ended.
        (folder.path / draft).unlink(missing_ok=True)
        self._open(folder, draft).add_trials(self._trials)
        (folder.path / draft).replace(folder.path / self.database)

    def _trial(self, parameters: dict[str, Any], verdict: Verdict) -> Any:
        # A search without a direction begins before any metric is built, so it minimises, and negates if need be.
        values = {
            rung: -score.value if score.higher_is_better and not self._sweep.direction else score.value
            for rung, score in verdict.scores.items()
        }
        states = {"complete": self._states.COMPLETE, "pruned": self._states.PRUNED, "failed": self._states.FAIL}
        return self._optuna.trial.create_trial(
            state=states[verdict.state],
            value=values[max(values)] if verdict.state == "complete" else None,
            params=parameters,
            distributions=self._space.distributions,
            intermediate_values=values if self._sweep.pruning else {},
        )

    def _open(self, folder: RunDirectory, database: str) -> Any:
        study = self._optuna.create_study(
            storage=_storage(folder, database), study_name="sweep", direction=self._direction, load_if_exists=True
        )
        for key in self._space.attributes.keys() - study.user_attrs.keys():
            study.set_user_attr(key, self._space.attributes[key])
        return study


def _outcome(trial: Any) -> tuple:
    return trial.state, trial.params, trial.value, trial.intermediate_values


def _storage(folder: RunDirectory, database: str) -> str:
    return f"sqlite:///file:{urllib.parse.quote(urllib.parse.quote(str(folder.path)))}/{database}?uri=true"
