"""Turns a sweep's points into checked configs with names."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from expkit.config import secrets
from expkit.config.modules import Module
from expkit.config.settings import Settings
from expkit.config.spec import Spec, Strictness
from expkit.config.statements import Binding, Key, Source
from expkit.errors import UsageError
from expkit.jobs.job import Data, Job
from expkit.redaction import HIDDEN
from expkit.runs import configs, origin
from expkit.runs.sweep import CASE, FOLD, SEED
from expkit.studies import sweep
from expkit.studies.files import StageFile
from expkit.studies.sweep import Point

log = logging.getLogger(__name__)

_LONGEST_NAME = 100
# A case cannot be named like a file or folder of the sweep itself.
_RESERVED = re.compile(r"code|configs|logs|out_of_fold|set_aside|.*\.(csv|html|db|json|md|tex|pdf|png|svg)|\..*")


@dataclasses.dataclass(frozen=True)
class Lineage:
    """What a run of a study takes from its parents.

    Attributes:
        key: The parents' names.
        labels: The parents' swept values, as gin text.
        parents: The directory of each parent, by its macro.
        by_content: The macros of the parents that are jobs. Those count by their output, whichever run has made it.
        bindings: The macros, and the seed.
        aliases: What stands for each bound path in the run's own identity.
        winner: The swept values of the best setting of the stage `won_in`, each with its key in `Trial.settings`.
            That is None for what a case's file sets.
        is_pending: A job has yet to write the output that it names.
        is_changing: A parent is about to be trained on with changes, so no stored child of it is current.
    """

    key: tuple[str, ...] = ()
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    parents: Mapping[str, str] = dataclasses.field(default_factory=dict)
    bindings: tuple[Binding, ...] = ()
    by_content: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    winner: Mapping[Binding, str | None] = dataclasses.field(default_factory=dict)
    won_in: str = ""
    is_pending: bool = False
    is_changing: bool = False

    def trained(self, parents: Mapping[str, str] | None = None) -> dict[str, str]:
        """Returns the `parents`, by default its own, that are training runs. A job counts only by its output."""
        return {
            macro: path
            for macro, path in (self.parents if parents is None else parents).items()
            if macro not in self.by_content
        }

    def at(self, parents: Mapping[str, str]) -> "Lineage":
        """Returns the lineage with its trained parents in other directories."""
        moved = {Key.macro(macro): path for macro, path in self.trained(parents).items()}
        bindings = (dataclasses.replace(b, value=moved[b.key]) if b.key in moved else b for b in self.bindings)
        return dataclasses.replace(self, parents={**self.parents, **self.trained(parents)}, bindings=tuple(bindings))


_NO_PARENTS = Lineage()


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep. `settings` has the gin text of the swept values that take effect in it.

    Attributes:
        idle: The bindings that supply no value, apart from those that only its fold displaces.
        case_keys: The keys that its named case sets.
        data: What it would read, once a ledger has identified it.
        identity: A hash of its training settings, data and code, and of its parents' identities.
        is_changed: It is named after a run with other inputs, which the command is to use all the same.
    """

    name: str
    settings: dict[str, str]
    spec: Spec
    point: Point = dataclasses.field(default_factory=dict)
    lineage: Lineage = _NO_PARENTS
    idle: Set[Binding] = frozenset()
    case_keys: Set[str] = frozenset()
    data: Data = dataclasses.field(default_factory=lambda: Data({}, []))
    identity: str = ""
    is_changed: bool = False

    @property
    def inputs(self) -> Settings:
        """Its settings, code and data."""
        return origin.of_config(self.spec) | self.data.inputs

    @property
    def won(self) -> list[str]:
        """The keys of `settings` whose values come from `study.best_of`."""
        return [label for binding, label in self.lineage.winner.items() if label and binding not in self.idle]

    @property
    def scored_identity(self) -> str:
        """`identity`, with all that decides its scores and its best checkpoint."""
        inputs = origin.for_evaluation(self.spec.settings | self.data.inputs)
        inputs |= {key: s for key, s in self.spec.settings.items() if "keep_best" in key or ".eval_every" in key}
        return self.identity + origin.identity(inputs, self.lineage.aliases if self.lineage.by_content else {})

    @functools.cached_property
    def text(self) -> str:
        """Its frozen config."""
        return configs.text(self.spec, defaults=False)

    @property
    def config_file(self) -> str:
        """Where a sweep stores `text`. It is named by its content, so that a queued job keeps its own config."""
        return f"configs/{hashlib.sha256(self.text.encode()).hexdigest()[:16]}.gin"

    @property
    def reads_parents(self) -> bool:
        """Whether its data comes from a parent's directory. The parent's identity then stands for that data."""
        lineage = self.lineage
        paths = [repr(path) for path in (*lineage.trained().values(), *(lineage.aliases if lineage.is_pending else ()))]
        read = (setting["value"] for key, setting in self.spec.settings.items() if origin.is_dataset_setting(key))
        return bool(paths) and any(path in value for value in read for path in paths)


class Expander:
    """Builds trials from a config that was read once, so that later edits to its files change nothing."""

    def __init__(self, file: StageFile, kind: type[Job], modules: list[Module]) -> None:
        """`modules` includes those that only a case imports."""
        self.config, self.kind, self._root, self._modules = file.config, kind, kind.root(), modules
        self._optional, self._overriding = file.optional, file.overriding
        self._unfolded: tuple[object, Trial] | None = None

    def base(self) -> Spec:
        """Returns the config without its sweep, which names the sweep's directory. It need not be complete."""
        return self._spec(None, [], Strictness.NAMES)

    def with_all_imports(self) -> Spec:
        """Returns `base` with the modules of every case too."""
        return Spec(self.config.base, self._root, self._modules, Strictness.NAMES)

    def trial(self, point: Point, lineage: Lineage = _NO_PARENTS) -> Trial:
        unfolded = {key: value for key, value in point.items() if key != FOLD}
        if not (self._unfolded and self._unfolded[0] == (repr(unfolded), lineage)):  # The folds of a point share it.
            self._unfolded = (repr(unfolded), lineage), self._without_fold(unfolded, lineage)
        trial = self._unfolded[1]
        if FOLD in point:
            trial = self._folded(trial, point)
        hidden = set(self.config.case_keys(point[CASE])) - {CASE} if CASE in point else set()
        name = name_of({key: _rounded(text) for key, text in trial.settings.items() if key not in hidden})
        return dataclasses.replace(trial, name=name, case_keys=hidden)

    def _without_fold(self, point: Point, lineage: Lineage) -> Trial:
        bindings = self.config.bindings(point)
        try:
            spec = self._spec(point.get(CASE), [*lineage.bindings, *bindings], Strictness.VALUES, lineage.winner)
            self._require_root(spec)
        except UsageError as error:
            shown = ", ".join(f"{key}={value}" for key, value in sweep.text(point).items())
            raise UsageError(f"{error}\nThis is the trial with {shown}." if shown else str(error)) from None
        keys = [spec.key(binding) for binding in bindings]
        if len(set(keys)) < len(keys):
            raise UsageError(f"{bindings[0].origin}: {max(keys, key=keys.count)} is swept twice.")
        swept = dict(zip((key for key in point if key != CASE), bindings, strict=True))
        stored = point | {key: self._stored_value(spec, key, binding) for key, binding in swept.items()}
        effective = sweep.text({key: value for key, value in stored.items() if swept.get(key) not in spec.idle})
        if SEED in point and not self.kind.reads_seed(spec):
            raise UsageError(f"{self.config.origin(SEED)}: the seed has no effect, since Job.command lacks {{seed}}.")
        won = {label: spec.stored_value(b) for b, label in lineage.winner.items() if label and b not in spec.idle}
        return Trial("", {**lineage.labels, **sweep.text(won), **effective}, spec, point, lineage, spec.idle)

    def _require_root(self, spec: Spec) -> None:
        if not (spec.is_job or "task" in spec.root.arguments):
            raise UsageError(f"{spec.origin} has nothing to run. Set Experiment.task, Job.function or Job.command.")
        try:
            spec.root.require_arguments()
        except UsageError as error:
            raise UsageError(f"{spec.origin}: {error}") from None

    def _stored_value(self, spec: Spec, key: str, binding: Binding) -> Any:
        value, swept = spec.stored_value(binding), self.config.sweep
        if secrets.among(value) and key in (swept.search or ()):
            raise UsageError(f"{binding.origin}: a search stores its choices, and {key} holds a secret. Use a macro.")
        if value == HIDDEN and secrets.among(value) and key in (swept.grid or ()):
            raise UsageError(
                f"{binding.origin}: {key} is a secret, so its values cannot tell runs apart. If it is none, annotate "
                "its parameter with expkit.parameters.NotSecret."
            )
        return value

    def _folded(self, unfolded: Trial, point: Point) -> Trial:
        case, bindings = point.get(CASE), [*unfolded.lineage.bindings, *self.config.bindings(point)]
        written = self._source(case, bindings, unfolded.lineage.winner).bindings
        training = [binding for binding in written if binding.key == Key("", "Experiment", "train_data")]
        if not training:
            raise UsageError("sweep.folds needs Experiment.train_data.")
        if any(binding.key == Key("", "Experiment", "reference_data") and binding.value for binding in written):
            raise UsageError(
                "sweep.folds cannot be used with Experiment.reference_data, which could hold the examples of the fold "
                "that is scored. Use the reference 'train', which is the rest of the folds."
            )
        spec = self._spec(
            case,
            [*bindings, *self.config.fold_bindings(point[FOLD], training[-1].value)],
            Strictness.VALUES,
            unfolded.lineage.winner,
        )
        displaced = spec.idle - unfolded.idle - {*training, *self._optional}
        if flags := [binding for binding in displaced if binding.origin.file is None and binding not in bindings]:
            raise UsageError(f"{flags[0].origin}: {flags[0].key} has no effect, since sweep.folds evaluates on a fold.")
        settings = {key: text for key, text in unfolded.settings.items() if key != FOLD} | {FOLD: str(point[FOLD])}
        return dataclasses.replace(unfolded, settings=settings, spec=spec, point=point)

    def with_test_splits(self, trial: Trial) -> Spec | None:
        """Returns the config of a fold's trial that also evaluates the test splits, if there may be any."""
        case, bindings = trial.point.get(CASE), [*trial.lineage.bindings, *self.config.bindings(trial.point)]
        written = {
            binding.key: binding.value for binding in self._source(case, bindings, trial.lineage.winner).bindings
        }
        training, sets = (written.get(Key("", "Experiment", name)) for name in ("train_data", "eval_data"))
        bindings += self.config.fold_bindings(trial.point[FOLD], training, sets)
        return self._spec(case, bindings, Strictness.VALUES, trial.lineage.winner) if sets else None

    def check(self, points: Iterable[Point], lineages: Sequence[Lineage] = (_NO_PARENTS,)) -> list[Trial]:
        """Returns the distinct trials of `points`, once every binding is known to take effect in at least one."""
        trials = self.trials(points, lineages)
        self._refuse_idle(trials)
        distinct = list({_chosen(trial.spec): trial for trial in reversed(trials)}.values())[::-1]
        if len(distinct) < len(trials) and not self.config.sweep.search:
            log.info("%d of the %d points repeat another, and run once.", len(trials) - len(distinct), len(trials))
        return distinct

    def trials(self, points: Iterable[Point], lineages: Sequence[Lineage]) -> list[Trial]:
        """Returns each point for each lineage. A fold goes only with the same fold of a parent."""
        pairs = itertools.product(lineages, list(points))
        matched = ((own, point) for own, point in pairs if own.labels.get(FOLD) in (None, str(point.get(FOLD))))
        if len(chosen := list(itertools.islice(matched, sweep.MOST_TRIALS + 1))) > sweep.MOST_TRIALS:
            raise UsageError(f"With its parents, {self.config.base.first_file} has over {sweep.MOST_TRIALS:,} runs.")
        return [self.trial(point, lineage) for lineage, point in chosen]

    def _refuse_idle(self, trials: Sequence[Trial]) -> None:
        effective = {key for trial in trials for key in trial.settings}
        swept: set[Key] = set()
        for key, trial in {key: own for own in trials for key in own.point if key not in (FOLD, CASE)}.items():
            (binding,) = self.config.bindings({key: trial.point[key]})
            swept.add(full := trial.spec.key(binding))
            if key not in effective:
                raise UsageError(f"{binding.origin}: {key} has no effect in any trial: {trial.spec.explain(full)}")
            later = (rival for rival in self.config.later_than_sweep(key) if rival not in self._optional)
            if rivals := [rival for rival in later if trial.spec.key(rival) == full]:
                raise UsageError(f"{rivals[0].origin}: {key} has no effect, since {binding.origin} sweeps it.")
        swept |= self._parents_macros(trials, swept) | self._winners_keys(trials)

        # A binding that no trial uses is excused if a later file or the sweep has replaced its component.
        excused = swept | {Key.macro(name) for name in self.config.macros}
        for case, source in [(None, self.config.base), *self.config.included.items()]:
            own = [trial for trial in trials if case in (None, trial.point.get(CASE))]
            idle = set(source.bindings).intersection(*(trial.idle for trial in own)) - set(self._optional)
            first = own[0].spec
            if problems := first.effect_problems({binding for binding in idle if first.key(binding) not in excused}):
                raise UsageError("\n".join(problems))

    def _parents_macros(self, trials: Sequence[Trial], swept: set[Key]) -> set[Key]:
        """Returns the macros of `study.after`, once each is known to take effect, and to override no flag."""
        macros = {binding.key: binding for binding in trials[0].lineage.bindings if not binding.key.selector}
        for key, binding in macros.items():
            if key in swept:
                raise UsageError(f"{binding.origin}: {key} is swept too.")
            if not any(own.key == key and own not in trial.idle for trial in trials for own in trial.lineage.bindings):
                raise UsageError(f"{binding.origin}: {key} has no effect: {trials[0].spec.explain(key)}")
        for flag in self.config.base.bindings:
            if flag.key in macros and flag.origin.file is None and flag not in self._optional:
                raise UsageError(f"{flag.origin}: {flag.key} has no effect, since {macros[flag.key].origin} sets it.")
        return set(macros)

    def _winners_keys(self, trials: Sequence[Trial]) -> set[Key]:
        """Returns the keys that `study.best_of` binds, unless none takes effect or its own file sets one again."""
        spec, winner = trials[0].spec, trials[0].lineage.winner
        keys = {spec.key(binding): binding for binding in winner}
        for rival in (own for own in self._overriding if spec.key(own) in keys):
            if rival.origin.file and rival.origin.file == keys[spec.key(rival)].origin.file:
                raise UsageError(
                    f"{rival.origin}: {rival.key} would replace the best value of study.best_of. Move it above that "
                    "line, or to a file that includes this one if that is what you want."
                )
        if keys and all(binding in trial.idle for trial in trials for binding in trial.lineage.winner):
            where = next(iter(winner)).origin
            raise UsageError(
                f"{where}: study.best_of has no effect: this stage uses none of {', '.join(map(str, keys))}."
            )
        return set(keys)

    def _source(self, case: str | None, bindings: list[Binding], winner: Collection[Binding] = ()) -> Source:
        base, included = self.config.base, self.config.included.get(case or "")
        # The command line comes after every file.
        files, flags = ([b for b in base.bindings if bool(b.origin.file) == is_file] for is_file in (True, False))
        written = [*files, *included.bindings, *flags] if included else base.bindings
        if winner:
            later = {*self._overriding, *(included.bindings if included else ())}
            written = [*(b for b in written if b not in later), *winner, *(b for b in written if b in later)]
        imports = [*base.imports, *(included.imports if included else ())]
        return dataclasses.replace(base, imports=imports, bindings=[*written, *bindings])

    def _spec(
        self, case: str | None, bindings: list[Binding], strictness: Strictness, winner: Collection[Binding] = ()
    ) -> Spec:
        source = self._source(case, bindings, winner)
        named = {statement.module for statement in source.imports}
        return Spec(source, self._root, [module for module in self._modules if module.name in named], strictness)


def _chosen(spec: Spec) -> frozenset[tuple[str, str]]:
    return frozenset((key, setting["value"]) for key, setting in spec.settings.items() if not setting["default"])


def _rounded(text: str) -> str:
    """Shortens a number with so many digits that it must have been sampled. The ledger keeps such names apart."""
    return f"{float(text):.3g}" if re.fullmatch(r"-?\d+\.\d{10,}(e[-+]\d+)?", text) else text


def name_of(values: dict[str, str]) -> str:
    """Names a trial by its settings. Where that loses characters or case, a hash keeps the names apart."""
    keys = [key.replace(":", ".") for key in values]
    short = [key.rpartition(".")[2] for key in keys]
    labels = short if len(set(short)) == len(short) else keys
    shown = [re.sub(r"^@\w+\.|^%|^'|'$", "", value) for value in values.values()]
    parts = zip(keys, labels, shown, strict=True)
    full = ",".join(value if key.endswith(CASE) else f"{label}={value}" for key, label, value in parts) or "base"
    name = re.sub(r"[^A-Za-z0-9_=.,+-]+", "_", full)[:_LONGEST_NAME]
    plain = (
        name == full
        and ("=" in name or not _RESERVED.fullmatch(name))
        and all(value == value.lower() or value in ("True", "False", "None") for value in shown)
    )
    return name if plain else f"{name.lstrip('.')}-{hashlib.sha256(repr(values).encode()).hexdigest()[:6]}"
