"""What the `sweep.` bindings of a config ask for."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from expkit import registry
from expkit.config import effect, names, syntax
from expkit.config.statements import Binding, Key, Macro, Origin, Reference, Source, leaves, render
from expkit.errors import UsageError
from expkit.jobs import root as job_root
from expkit.parameters import NonNegativeInt, PositiveFloat, PositiveInt, Range, Role
from expkit.runs.sweep import CASE, FOLD, SEED

MOST_TRIALS = 10_000

Point = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Makes the config a sweep: one run for each point.

    Attributes:
        grid: A list of values for each macro or parameter. Every combination is a trial.
        cases: Dicts of settings that change together, each combined with the grid. A case may have a 'name' for its
            directory, and an 'include' of a gin file that applies to it alone.
        seeds: A number of seeds, or a list of them. Every point runs with each.
        search: For each macro or parameter, a list of choices or a range: ('uniform', low, high), or the same with
            'log', 'int' or 'log_int'.
        trials: The number of a search's trials, including failed and pruned ones. Raise it to continue the search.
        sampler: 'bayesian' uses Optuna's TPE once five trials have ended.
        search_seed: The sampler's seed.
        wave: How many trials are drawn together; raise it to keep more machines busy. The default is 5, or with pruning
            the number of which one reaches the last rung. A random search without pruning draws all at once.
        pruning: Stops weak trials early, by successive halving.
        rungs: The number of points at which halving compares trials. The last is the end of training.
        reduction_factor: One in so many trials goes on from a rung, rounded up, and trains so many times as far.
        metric: The metric that ranks trials. A search and pruning need one.
        direction: Whether the highest or lowest value is best. It may be left out if the metric declares it.
        folds: Cross-validates over this many folds of the training split.
        fold_seed: The seed that assigns examples to folds.
        timeout: The seconds after which a trial saves, stops and counts as failed. One that hangs is killed after a
            further tenth of that, from 5 to 60 s. On Slurm, all starts of a job count, and time in the queue does not.
            The next command resumes the trial with the full time.
    """

    grid: Mapping[str, tuple[Any, ...]] | None = None
    cases: tuple[Mapping[str, Any], ...] | None = None
    seeds: PositiveInt | tuple[NonNegativeInt, ...] | None = None
    search: Mapping[str, Any] | None = None
    trials: PositiveInt = 20
    sampler: Literal["bayesian", "random"] = "bayesian"
    search_seed: NonNegativeInt = 0
    wave: PositiveInt | None = None
    pruning: bool = False
    rungs: Annotated[int, Range(at_least=2, at_most=10)] = 3
    reduction_factor: Annotated[int, Range(at_least=2, at_most=100)] = 3
    metric: str | None = None
    direction: Literal["max", "min"] | None = None
    folds: Annotated[int, Range(at_least=2)] | None = None
    fold_seed: NonNegativeInt = 0
    timeout: PositiveFloat | None = None


COMPONENT = registry.Component("sweep", Sweep, role=Role.LAUNCH)
registry.add(COMPONENT)

_SEARCH_ONLY = ("trials", "sampler", "search_seed", "wave")
_PRUNING_ONLY = ("rungs", "reduction_factor")


class SweepConfig:
    """A config split into its sweep and the rest.

    Attributes:
        base: The config without the sweep.
        macros: The names of macros that the sweep's own settings read.
        included: The gin file of each case that has one, by the case's name.
    """

    def __init__(self, source: Source) -> None:
        self._bindings = effect.latest_by_name(filter(_is_sweep, source.bindings))
        self._source = source
        self.base = dataclasses.replace(source, bindings=[b for b in source.bindings if not _is_sweep(b)])
        self.macros: set[str] = set()
        self.sweep = Sweep(**{name: self._convert(binding) for name, binding in self._bindings.items()})
        self.included: dict[str, Source] = {}
        self._cases = [self._case(dict(case)) for case in self.sweep.cases or ()]
        self.is_job = job_root.is_root_of(b for own in (self.base, *self.included.values()) for b in own.bindings)
        self.seed_key = Key("", job_root.NAME if self.is_job else "Experiment", "seed")

    @classmethod
    def of(cls, source: Source) -> "SweepConfig | None":
        """Returns None if the config is a single run."""
        if not any(map(_is_sweep, source.bindings)):
            return None
        config = cls(source)
        config.check()
        return config

    def points(self) -> Iterator[Point]:
        """Yields each case with each combination of the grid, the seeds and the folds, which vary fastest."""
        grid = self.sweep.grid or {}
        for case in self._cases or [{}]:
            for values in itertools.product(*grid.values()):
                yield from self.repeats({**case, **dict(zip(grid, values, strict=True))})

    def repeats(self, point: Point) -> list[Point]:
        """Returns a setting with each seed and each fold."""
        seeds = range(self.sweep.seeds) if isinstance(self.sweep.seeds, int) else self.sweep.seeds
        seeded = [point] if seeds is None else [{**point, SEED: seed} for seed in seeds]
        return [{**own, FOLD: fold} for own in seeded for fold in range(self.sweep.folds or 0)] or seeded

    def bindings(self, point: Point) -> list[Binding]:
        """Returns a point's values, apart from its fold and its case's name, as bindings to apply after `base`."""
        values = ((key, value) for key, value in point.items() if key not in (FOLD, CASE))
        return [
            Binding(self.seed_key if key == SEED else self._key(key), value, self.origin(key)) for key, value in values
        ]

    def fold_bindings(self, fold: int, training_data: Any, own_sets: Any = None) -> list[Binding]:
        """Returns the bindings that train on all folds of `training_data` but one, and evaluate on that one.

        Given the config's `own_sets`, they also evaluate on the test splits among those.
        """
        selector, scope = "dataset.cross_validation", "held_out_fold"
        chosen = {"source": training_data, "folds": self.sweep.folds, "fold": fold, "seed": self.sweep.fold_seed}
        tests = {"test": Reference("", "dataset.test_splits")} if own_sets else {}
        values = {Key("", selector, name): value for name, value in chosen.items()} | {
            Key(scope, selector, "held_out"): True,
            Key("", "Experiment", "train_data"): Reference("", selector),
            Key("", "Experiment", "eval_data"): {"eval": Reference(scope, selector), **tests},
        }
        values |= {Key("", "dataset.test_splits", "sets"): own_sets} if own_sets else {}
        return [Binding(key, value, self._bindings["folds"].origin) for key, value in values.items()]

    def case_keys(self, name: str) -> list[str]:
        """Returns the keys that the case of this name sets."""
        return [key for case in self._cases if case.get(CASE) == name for key in case]

    def _case(self, case: Point) -> Point:
        """Takes a case's 'name' and 'include' out of its values, unless the config has macros that are called so."""
        where = self._bindings["cases"].origin
        read = {
            leaf.name for binding in self.base.bindings for leaf in leaves(binding.value) if isinstance(leaf, Macro)
        }
        name, file = (None if key in read else case.pop(key, None) for key in ("name", "include"))
        if any(not (value is None or (isinstance(value, str) and value.strip())) for value in (name, file)):
            raise UsageError(f"{where}: a case's 'name' and 'include' must be text.")
        if file:
            path = syntax.find(file, where)
            name, source = name or path.stem, syntax.read([path])
            if nested := [binding for binding in source.bindings if binding.key.selector in ("sweep", "study")]:
                raise UsageError(f"{nested[0].origin}: a file that a case includes cannot set {nested[0].key}.")
            self.included[name] = source
        return {CASE: name, **case} if name else case

    def origin(self, key: str) -> Origin:
        return self._statement(key).origin

    def later_than_sweep(self, key: str) -> list[Binding]:
        """Returns the statements of other sources that follow the one that sweeps `key`."""
        statement = self._statement(key)
        index = max(i for i, binding in enumerate(self._source.bindings) if binding.key == statement.key)
        later = self._source.bindings[index + 1 :]
        flags = [binding for binding in self._source.bindings if binding.origin.file is None]
        return [
            b for b in (*later, *flags) if not _is_sweep(b) and (b in flags or b.origin.file != statement.origin.file)
        ]

    def _statement(self, key: str) -> Binding:
        for name in ("grid", "search"):
            if key in (getattr(self.sweep, name) or ()):
                return self._bindings[name]
        return self._bindings["cases" if any(key in case for case in self._cases) else "seeds"]

    def _key(self, text: str) -> Key:
        try:
            return _parsed_key(text)
        except (UsageError, ValueError):
            raise UsageError(f"{self.origin(text)}: {text!r} is not the name of a macro or a parameter.") from None

    def _convert(self, binding: Binding) -> Any:
        value = self._expand(binding.value)
        # Macros may stand for a whole list. As single values they stay macros, for the trial to expand.
        if isinstance(value, dict):
            value = {key: self._expand(item) for key, item in value.items()}
        return names.converted(binding, value, COMPONENT)

    def _expand(self, value: Any) -> Any:
        definitions = {binding.key: binding.value for binding in self.base.bindings}
        while isinstance(value, Macro) and Key.macro(value.name) in definitions:
            self.macros.add(value.name)
            value = definitions.pop(Key.macro(value.name))
        return value

    def check(self, is_stage: bool = False) -> None:
        """Refuses settings that contradict each other. A stage of a study need not sweep anything."""
        sweep = self.sweep

        def refuse(name: str, problem: str) -> UsageError:
            return UsageError(f"{self._bindings.get(name, next(iter(self._bindings.values()))).origin}: {problem}")

        listed = [name for name in ("grid", "cases", "seeds") if getattr(sweep, name) is not None]
        if sweep.search and {"grid", "cases"} & set(listed):
            raise refuse("search", "sweep.search draws its own settings, so it takes no sweep.grid or sweep.cases.")
        if not (listed or sweep.search or sweep.folds or is_stage):
            raise refuse("search", "a sweep needs any of sweep.grid, .cases, .search, .seeds and .folds.")
        if "fold_seed" in self._bindings and not sweep.folds:
            raise refuse("fold_seed", "sweep.fold_seed has no effect without sweep.folds.")
        if self.is_job and sweep.folds:
            raise refuse("folds", "sweep.folds needs a training run, and this config is a job.")
        if idle := [name for name in _PRUNING_ONLY if name in self._bindings and not sweep.pruning]:
            raise refuse(idle[0], f"sweep.{idle[0]} has no effect without sweep.pruning.")
        named = [case[CASE] for case in self._cases if CASE in case]
        if len(set(named)) < len(named):
            raise refuse("cases", f"two cases are named {max(named, key=named.count)!r}. Give each its own 'name'.")
        if (sweep.direction or sweep.search or sweep.pruning) and not sweep.metric:
            raise refuse("metric", "set sweep.metric, the score by which trials are compared.")
        if idle := [name for name in _SEARCH_ONLY if name in self._bindings and not sweep.search]:
            raise refuse(idle[0], f"sweep.{idle[0]} has no effect without sweep.search.")

        sizes = {key: len(values) for key, values in (sweep.grid or {}).items()}
        sizes["sweep.cases"] = 1 if sweep.cases is None else len(sweep.cases)
        sizes["sweep.seeds"] = len(sweep.seeds) if isinstance(sweep.seeds, tuple) else sweep.seeds or 1
        if empty := [key for key, size in sizes.items() if not size]:
            raise refuse(listed[0], f"{empty[0]} has no values, so the sweep has no trials.")
        if (
            count := (sweep.trials if sweep.search else 1) * math.prod(sizes.values()) * (sweep.folds or 1)
        ) > MOST_TRIALS:
            raise refuse(
                [*listed, "trials" if sweep.search else "folds"][0],
                f"this sweep has {count:,} trials; the limit is {MOST_TRIALS:,}.",
            )
        if sweep.seeds is not None and SEED in (sweep.grid or sweep.search or ()):
            raise refuse("seeds", f"{SEED} is in sweep.{'grid' if sweep.grid else 'search'} too.")
        axes = [*(sweep.grid or ()), *([] if sweep.seeds is None else [SEED])]
        if twice := [key for key in axes if any(key in case for case in self._cases)]:
            raise refuse(listed[0], f"{twice[0]} is in sweep.cases too.")


def text(point: Point) -> dict[str, str]:
    return {key: render(value) for key, value in point.items()}


@functools.cache
def _parsed_key(text: str) -> Key:
    (binding,) = syntax.read([], [f"{text.removeprefix('%')} = 0"]).bindings
    return binding.key


def _is_sweep(binding: Binding) -> bool:
    return binding.key.selector == COMPONENT.selector and not binding.key.scope
