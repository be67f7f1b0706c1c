"""Turns a sweep's points into checked configs with names."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Iterable, Sequence

from expkit import registry
from expkit.config.modules import Module
from expkit.config.spec import Spec, Strictness
from expkit.config.statements import Binding, Key
from expkit.errors import UsageError
from expkit.studies import plan
from expkit.studies.plan import Plan, Point

log = logging.getLogger(__name__)

_LONGEST_NAME = 100


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep. `settings` has the gin text of the swept values that take effect in it."""

    name: str
    settings: dict[str, str]
    spec: Spec

    @property
    def identity(self) -> str:
        """Equal for trials that are the same run, however they are named."""
        chosen = sorted((key, s["value"]) for key, s in self.spec.settings.items() if not s["default"])
        return hashlib.sha256(repr(chosen).encode()).hexdigest()[:16]


class Expander:
    """Builds trials from a config that was read once, so that later edits to its files change nothing."""

    def __init__(self, sweep: Plan, root: registry.Component, modules: list[Module]) -> None:
        self.plan, self._root, self._modules = sweep, root, modules

    def base(self) -> Spec:
        """Returns the config without its sweep, which names the sweep's directory. It need not be complete."""
        return Spec(self.plan.base, self._root, self._modules, Strictness.NAMES)

    def trial(self, point: Point) -> Trial:
        bindings = self.plan.bindings(point)
        try:
            spec = self._spec(bindings, Strictness.VALUES)
        except UsageError as error:
            shown = ", ".join(f"{key}={value}" for key, value in plan.text(point).items())
            raise UsageError(f"{error}\nThis is the trial with {shown}.") from None
        keys = [spec.key(binding) for binding in bindings]
        if len(set(keys)) < len(keys):
            raise UsageError(f"{bindings[0].origin}: {max(keys, key=keys.count)} is swept twice.")
        effective = {key: value for (key, value), b in zip(point.items(), bindings, strict=True) if b not in spec.idle}
        return Trial(_name(plan.text(effective)), plan.text(effective), spec)

    def check(self, points: Iterable[Point]) -> list[Trial]:
        """Returns the distinct trials of `points`, once every binding is known to take effect in at least one."""
        points = list(points)
        trials = [self.trial(point) for point in points]
        self._refuse_idle(points, trials)
        distinct = list({trial.identity: trial for trial in reversed(trials)}.values())[::-1]
        if len(distinct) < len(trials) and not self.plan.sweep.search:
            log.info("%d of the %d points repeat another, and run once.", len(trials) - len(distinct), len(trials))
        return distinct

    def _refuse_idle(self, points: Sequence[Point], trials: Sequence[Trial]) -> None:
        effective = {key for trial in trials for key in trial.settings}
        swept: set[Key] = set()
        for key, point, trial in {key: (key, p, t) for p, t in zip(points, trials, strict=True) for key in p}.values():
            (binding,) = self.plan.bindings({key: point[key]})
            swept.add(full := trial.spec.key(binding))
            if key not in effective:
                raise UsageError(f"{binding.origin}: {key} has no effect in any trial: {trial.spec.explain(full)}")
            if rivals := [later for later in self.plan.later_than_sweep(key) if trial.spec.key(later) == full]:
                raise UsageError(f"{rivals[0].origin}: {key} has no effect, since {binding.origin} sweeps it.")

        # A binding that no trial uses is excused if a later file or the sweep has replaced its component.
        idle = set.intersection(*(trial.spec.idle for trial in trials))
        excused = swept | {Key.macro(name) for name in self.plan.macros}
        first = trials[0].spec
        if problems := first.effect_problems({binding for binding in idle if first.key(binding) not in excused}):
            raise UsageError("\n".join(problems))

    def _spec(self, bindings: list[Binding], strictness: Strictness) -> Spec:
        source = dataclasses.replace(self.plan.base, bindings=[*self.plan.base.bindings, *bindings])
        return Spec(source, self._root, self._modules, strictness)


def _name(values: dict[str, str]) -> str:
    """Names a trial by its settings. Where that loses characters or case, a hash keeps the names apart."""
    short = [key.rpartition(".")[2] for key in values]
    labels = short if len(set(short)) == len(short) else list(values)
    shown = [re.sub(r"^@\w+\.|^%|^'|'$", "", value) for value in values.values()]
    full = ",".join(f"{label}={value}" for label, value in zip(labels, shown, strict=True)) or "base"
    name = re.sub(r"[^A-Za-z0-9_=.,+-]+", "_", full)[:_LONGEST_NAME]
    plain = name == full and all(value == value.lower() or value in ("True", "False", "None") for value in shown)
    return name if plain else f"{name}-{hashlib.sha256(repr(values).encode()).hexdigest()[:6]}"
