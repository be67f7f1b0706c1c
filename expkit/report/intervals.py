"""The 95% interval of a setting's score or of a difference, over seeds, parents, folds and the draw of the examples.

templates/intervals.js does the same for the pairs that a reader chooses, and a test compares the two.
"""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from expkit.runs.sweep import FOLD, SEED

FEWEST, MOST_SEEDS = 3, 1000

# What tells a run from the others of its setting: each key that `is_repeat`, with its value.
Repeat = frozenset[tuple[str, str | None]]
Values = Mapping[Repeat, float]
# For each independent sample: its variance, its size, and the share of the variance that overlapping folds add.
_Samples = list[tuple[float, int, float]]


class Draw(NamedTuple):
    """How a setting's mean score depends on which examples were drawn for the evaluation set.

    Attributes:
        influence: The summed influence of each of a fixed number of random parts of the set, which keep groups whole.
            An example is in the same part for every run, which pairs them.
        noise: The share of the variance that comes from single runs, and so shrinks with more seeds.
        units: The effective number of independent parts.
        about: Names what was resampled, as in '120 groups'.
    """

    influence: np.ndarray
    noise: float
    units: float
    about: str


class Difference(NamedTuple):
    """`margin` is half of the 95% interval, or None if `method` says why there is none."""

    mean: float
    margin: float | None
    method: str
    outlook: str = ""


def quantile(freedom: float) -> float:
    """Returns the factor of a 95% t-interval."""
    from scipy.special import stdtrit  # Late, since most reports have no interval.

    return float(stdtrit(freedom, 0.975))


def difference(first: Values, second: Values, draws: Sequence[Draw] = ()) -> Difference:
    """Takes the value of each side's runs, and returns the first side's mean minus the second's.

    Runs that share a parent, a fold or a seed are not independent. So each of those that varies gets its own interval,
    over the means of the runs that share it, and the margins add in squares. Each keeps its own degrees of freedom,
    since pooled ones are too many whenever two or three parents happen to agree.

    Args:
        second: Empty for the interval of the first side's own mean.
        draws: Each side's `Draw`, which adds the margin over evaluation sets.
    """
    sides = [first, second] if second else [first]
    mean = statistics.fmean(first.values()) - (statistics.fmean(second.values()) if second else 0)
    if math.isnan(mean):
        return Difference(mean, None, "a run ended on a value that is not finite")
    # Parents first, then the fold, then the run's own seed.
    keys = sorted(
        {key for side in sides for repeat in side for key, _ in repeat}, key=lambda k: (":" not in k, k == SEED, k)
    )
    means = {key: [own for side in sides if len(own := _means(side, key)) > 1] for key in keys}
    varied = {key: _samples(key, own, len(sides)) for key, own in means.items() if own}
    runs, drawn = min(map(len, sides)), [f"{'paired ' * bool(second)}over {draws[0].about}"] if draws else []

    def margin(more: float) -> float:
        """Returns the margin with so many more seeds, if the variances stay as they are."""
        margins = [_margin(own, 0 if key.endswith(FOLD) else more) for key, (own, _) in varied.items()]
        return math.hypot(*margins, drawing_margin(draws, runs / (runs + more)))

    if runs < FEWEST:
        unit = _unit(next(iter(varied), SEED)) if len(varied) < 2 else "runs"
        counts = f"{' and '.join(str(len(side)) for side in sides)}, of {FEWEST} needed"
        if not draws:
            return Difference(mean, None, f"too few {unit} for an interval: {counts}")
        method = f"{drawn[0]}, for these weights only; too few {unit}: {counts}"
        outlook = f"Open. It takes at least {_more(FEWEST - runs)}." if second else ""
        return Difference(mean, drawing_margin(draws), method, outlook)
    method = "; ".join([*(method for _, method in varied.values()), *drawn])
    if not second or abs(mean) > margin(0):
        return Difference(mean, margin(0), method, "The interval excludes zero." if second else "")
    if abs(mean) <= margin(math.inf):
        outlook = "No number of seeds would settle it" + (" on so few examples." if margin(math.inf) else ".")
    elif more := next((more for more in range(1, MOST_SEEDS + 1) if abs(mean) > margin(more)), None):
        outlook = f"About {_more(more)} could settle it."
    else:
        outlook = f"It would take over {MOST_SEEDS} more seeds to settle it."
    return Difference(mean, margin(0), method, f"The interval includes zero. {outlook}")


def _more(seeds: int) -> str:
    return f"{seeds} more seed{'s' * (seeds > 1)}"


def _means(side: Values, key: str) -> dict[str | None, float]:
    """Returns the mean of the runs that have each value of `key`."""
    shared = collections.defaultdict(list)
    for repeat, value in side.items():
        shared[dict(repeat).get(key)].append(value)
    return {level: statistics.fmean(values) for level, values in shared.items()}


def _samples(key: str, sides: Sequence[Mapping[str | None, float]], compared: int) -> tuple[_Samples, str]:
    """Returns the samples over `key`, and their description, from the `_means` of the sides that vary it.

    They are paired if both sides have the same values of the key. Folds share most of their training data, so their
    variance gets the correction of Nadeau and Bengio (2003).
    """
    samples = [list(side.values()) for side in sides]
    if len(sides) == 1:
        method = f"over {len(sides[0])} {_unit(key)}" + " of one side" * (compared > 1)
    elif sides[0].keys() == sides[1].keys():
        samples = [[sides[0][level] - sides[1][level] for level in sides[0]]]
        method = f"paired over {len(sides[0])} {_unit(key)}"
    else:
        method = f"unpaired, {len(sides[0])} and {len(sides[1])} {_unit(key)}"
    overlap = 1 / (len(set().union(*sides)) - 1) if key.endswith(FOLD) else 0
    return [(statistics.variance(own), len(own), overlap) for own in samples], method


def _margin(samples: _Samples, more: float) -> float:
    """Returns half of the t-interval, which for two samples is Welch's."""
    parts = [variance * (1 / (size + more) + overlap) for variance, size, overlap in samples]
    spread = sum(part**2 / (size + more - 1) for part, (_, size, _) in zip(parts, samples, strict=True))
    return quantile(sum(parts) ** 2 / spread) * math.sqrt(sum(parts)) if spread else 0.0


def drawing_margin(draws: Sequence[Draw], share_of_noise: float = 1) -> float:
    """Returns the margin over evaluation sets, as from a bootstrap that resamples the same groups for both sides."""
    if not draws:
        return 0.0
    variance = float(np.square(draws[0].influence - (draws[1].influence if draws[1:] else 0)).sum())
    variance -= (1 - share_of_noise) * min(variance, sum(draw.noise for draw in draws))
    units = max(2.0, min(draw.units for draw in draws))
    return quantile(units - 1) * math.sqrt(variance * units / (units - 1))


def _unit(key: str) -> str:
    """Returns words such as 'folds', or 'pretrain seeds' for those of the stage `pretrain`."""
    stage = key.rpartition(":")[0]
    return f"{stage} {'folds' if key.endswith(FOLD) else 'seeds'}".lstrip()
