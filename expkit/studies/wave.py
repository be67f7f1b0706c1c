"""Successive halving. Its decisions follow from stored scores alone, so any process can make them again."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from expkit.runs.rungs import WHOLE


class Contender(Protocol):
    """One run of a trial."""

    @property
    def state(self) -> str: ...

    def aim_at(self, share: Fraction) -> None:
        """Makes its state 'to do' unless it has trained that share of its steps, or has failed."""


C = TypeVar("C", bound=Contender)


class Score(NamedTuple):
    """The mean of a trial's runs. `is_final` if they have all ended by themselves, as with early stopping."""

    value: float
    higher_is_better: bool
    is_final: bool


class Verdict(NamedTuple):
    """How a trial has ended, at which `share` of its steps, and its score at each rung so far, by the rung's index."""

    state: Literal["complete", "pruned", "failed"]
    share: Fraction
    scores: Mapping[int, Score]


class Wave(Generic[C]):
    """Trials that compete. All train to the first of `shares`, and the best 1 in `reduction_factor` go on to the next.

    Args:
        trials: The runs of each trial, by its number. Trials with the same runs compete as one.
        score: Returns the score of runs at a share of their steps, or None if they have passed it without one.

    Attributes:
        verdicts: The verdict of each trial that has ended, by its number.
    """

    def __init__(
        self,
        trials: Mapping[int, Sequence[C]],
        shares: Sequence[Fraction],
        reduction_factor: int,
        score: Callable[[Sequence[C], Fraction], Score | None],
    ) -> None:
        self.trials = {number: tuple(runs) for number, runs in trials.items()}
        self._shares, self._factor, self._score = shares, reduction_factor, score
        self._going: dict[tuple[C, ...], dict[int, Score]] = {runs: {} for runs in self.trials.values()}
        self._ended: dict[tuple[C, ...], Verdict] = {}
        self._enter(0)

    @property
    def is_over(self) -> bool:
        return not self._going

    @property
    def verdicts(self) -> dict[int, Verdict]:
        return {number: self._ended[runs] for number, runs in self.trials.items() if runs in self._ended}

    def advance(self) -> bool:
        """Decides each rung that all remaining trials have reached, and returns whether there was one."""
        has_decided = False
        while self._going and not any(run.state == "to do" for runs in self._going for run in runs):
            self._decide()
            self._enter(self._rung + 1)
            has_decided = True
        return has_decided

    def _enter(self, rung: int) -> None:
        self._rung = rung
        for run in (run for runs in self._going for run in runs):
            run.aim_at(self._shares[rung])

    def _decide(self) -> None:
        share, competing = self._shares[self._rung], len(self._going)
        scored: dict[tuple[C, ...], Score] = {}
        for runs in list(self._going):
            has_failed = any(run.state == "failed" for run in runs)
            if not has_failed and (score := self._score(runs, share)) is None:
                competing -= 1  # It was trained beyond this rung without a pause, and takes nobody's place.
            elif has_failed or not (score and math.isfinite(score.value)):
                self._end(runs, "failed")
            else:
                scored[runs] = self._going[runs][self._rung] = score
        # The sort is stable, so a tie goes to the earlier trial.
        order = sorted(scored, key=lambda runs: scored[runs].value * (-1 if scored[runs].higher_is_better else 1))
        for place, runs in enumerate(order):
            if share == WHOLE:
                self._end(runs, "complete")
            elif place >= math.ceil(competing / self._factor):
                self._end(runs, "complete" if scored[runs].is_final else "pruned")

    def _end(self, runs: tuple[C, ...], state: Literal["complete", "pruned", "failed"]) -> None:
        self._ended[runs] = Verdict(state, self._shares[self._rung], self._going.pop(runs))
