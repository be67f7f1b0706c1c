"""Random and Bayesian search with pruning, through Optuna."""

import dataclasses
import logging
import math
import urllib.parse
from collections.abc import Iterator
from typing import Any

from expkit.config.settings import Settings
from expkit.config.statements import render
from expkit.errors import UsageError
from expkit.parameters import Role
from expkit.runs import history, origin
from expkit.runtime import process_state
from expkit.studies import pool
from expkit.studies.ledger import Ledger
from expkit.studies.plan import Plan, Point
from expkit.studies.trials import Expander
from expkit.training import resume

log = logging.getLogger(__name__)

_RANGES = ("uniform", "log", "int", "log_int")
_RANDOM_TRIALS = 5


class Space:
    """`sweep.search`: for each key a list of choices, or a range such as ('log', 1e-4, 1e-1)."""

    def __init__(self, plan: Plan) -> None:
        try:
            import optuna
        except ImportError:
            raise UsageError("sweep.search needs the extra `search`, or: pip install optuna") from None
        self.optuna = optuna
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

    def corners(self) -> Iterator[Point]:
        """Yields points that together cover every choice and both ends of every range."""
        ends = {key: list(self._choices.get(key) or (d.low, d.high)) for key, d in self.distributions.items()}
        first = {key: values[0] for key, values in ends.items()}
        for key, values in ends.items():
            yield from (self.point({**first, key: value}) for value in values)


class Search:
    """Asks Optuna for trials until the budget is spent. Its state is search.db in the sweep's directory.

    Args:
        data: The inputs of a trial's data.
    """

    def __init__(self, expander: Expander, space: Space, ledger: Ledger, data: Settings | None = None) -> None:
        self._expander, self._space, self._ledger = expander, space, ledger
        self._sweep = expander.plan.sweep
        self._optuna = optuna = space.optuna
        process_state.on_exit(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        inputs = origin.of_config(expander.base()) | (data or {})
        if ledger.mirror and ledger.mirror.record_if_ahead() and not ledger.request.restart:  # Before it is fetched.
            self._compare(ledger.mirror.inputs, inputs, len(ledger.record.trials))
        ledger.begin()
        self._study = optuna.create_study(
            storage=f"sqlite:///file:{urllib.parse.quote(urllib.parse.quote(str(ledger.folder.path)))}/search.db?uri=true",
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
        self._compare(self._study.user_attrs.get("settings", inputs), inputs, ended)
        self._study.set_user_attr("settings", inputs)
        ledger.save()
        self._open: dict[str, Any] = {}
        self._reported: dict[str, int] = {}

    def _compare(self, before: Settings, now: Settings, ended: int) -> None:
        """Scores from other settings, data or code would mislead the sampler and the pruner."""
        changes = [change for change in origin.differences(before, now) if change.role >= Role.EVALUATION]
        if changes and ended >= self._sweep.trials:
            raise resume.no_steps_left(self._ledger.folder, changes)
        asked = [change for change in changes if not origin.is_code(change.key)]
        resume.require_consent(self._ledger.folder, asked, self._ledger.request.allow_changes)

    def run(self, jobs: int) -> None:
        states = self._optuna.trial.TrialState
        interrupted = [
            self._optuna.Trial(self._study, t._trial_id) for t in self._study.get_trials(states=[states.RUNNING])
        ]
        left = max(0, self._sweep.trials - len(self._study.trials))
        with pool.Pool(jobs, len(interrupted) + left) as slots:
            while interrupted or left or slots.running:
                while slots.has_room() and (interrupted or left):
                    left -= not interrupted
                    self._start(interrupted.pop(0) if interrupted else self._ask(), slots)
                for trial in slots.poll():
                    self._finish(trial)
                    self._ledger.save()  # A mirror gets the search's state with it.
                for trial in slots.running:
                    if self._report(trial) and self._open[trial.run.path.name].should_prune():
                        self._ledger.record.trials[trial.run.path.name].outcome = "pruned"
                        trial.child.stop()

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

    def _start(self, asked: Any, slots: pool.Pool) -> None:
        if asked.params.keys() != self._space.distributions.keys():  # A kill interrupted the sampling, or keys changed.
            self._study.tell(asked, state=self._optuna.trial.TrialState.FAIL)
            return
        trial = self._expander.trial(self._space.point({key: asked.params[key] for key in self._space.distributions}))
        trial = dataclasses.replace(trial, name=f"{asked.number:03}-{trial.name}")
        job = self._ledger.enter(trial)
        self._ledger.save()
        self._ledger.describe_for_tensorboard(trial)
        self._open[trial.name] = asked
        self._reported[trial.name] = max(self._study.trials[asked.number].intermediate_values, default=-1)
        # A search cannot go on without scores.
        slots.start(dataclasses.replace(job, mode="train_then_eval"))

    def _report(self, trial: pool.Running) -> bool:
        """Passes on the scores from evaluations during training, and returns whether there were new ones."""
        name = trial.run.path.name
        rows = [
            row for row in history.read(trial.run) if row["step"] > self._reported[name] and self._ledger.score(row)
        ]
        for row in rows:
            score = next(iter(self._ledger.score(row).values()))
            self._open[name].report(math.nan if score is None else score, row["step"])
            self._reported[name] = row["step"]
        return bool(rows)

    def _finish(self, trial: pool.Running) -> None:
        name, ledger, states = trial.run.path.name, self._ledger, self._optuna.trial.TrialState
        entry = ledger.record.trials[name]
        self._report(trial)
        if not trial.child.code:
            entry.outcome = None  # It may have finished before it could be pruned.
        ledger.note_end(trial)
        ledger.record.write(ledger.folder)
        if trial.child.code:
            self._study.tell(self._open[name], state=states.PRUNED if entry.outcome == "pruned" else states.FAIL)
            return
        numbers = {**(history.read(trial.run) or [{}])[-1], **ledger.latest_result(name)}
        if not (score := ledger.score(numbers)):
            raise UsageError(f"sweep.metric: there is no '{self._sweep.metric}'. There are: {', '.join(numbers)}.")
        value = next(iter(score.values()))
        if value is None or math.isnan(value):
            self._study.tell(self._open[name], state=states.FAIL)
        else:
            self._study.tell(self._open[name], value)
