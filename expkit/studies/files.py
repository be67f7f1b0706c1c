"""Reads the gin files of a study, and finds its stages."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from expkit import registry
from expkit.config import effect, names, report_settings, syntax
from expkit.config.statements import Binding, Key, Origin, Source
from expkit.errors import UsageError, suggest
from expkit.jobs import root as job_root
from expkit.runs.launch import Launch
from expkit.studies.sweep import SweepConfig

EVERY_STAGE = "*"
ADDRESSED = re.compile(r"\s*(\*|[\w.+-]+):[ \t]*([^\s#].*)", re.DOTALL)
_RESERVED = ("logs", "set_aside")


@dataclasses.dataclass(frozen=True)
class _Settings:
    """Makes the file a stage of a study, which needs the runs of other gin files.

    Attributes:
        after: For each macro, a file that runs first. This file then runs once for each of that parent's runs, with the
            macro bound to the run's directory. For a job, the macro is its output folder or, with a pair such as
            ('prepare.gin', 'clean.csv'), one file in that.
        after_best: The same, for only the runs of the parent's best setting by the mean of its `sweep.metric`.
        after_all: The same dict, but this file runs once, with the macro bound to the list of all the parent's runs.
        best_of: A file with a `sweep.metric`. This file runs with the values that its best setting has swept, and loads
            no weights from it.
        parts: The files that make up the study. A stage that several files need runs once.
    """

    after: Mapping[str, str | tuple[str, str]] | None = None
    after_best: Mapping[str, str | tuple[str, str]] | None = None
    after_all: Mapping[str, str | tuple[str, str]] | None = None
    best_of: str | None = None
    parts: tuple[str, ...] | None = None


# Not registered, since a user's own configurable may be called `study`.
_COMPONENT = registry.Component("study", _Settings)


@dataclasses.dataclass(frozen=True)
class Need:
    """What a stage takes from another, through the `study.` setting `kind`.

    Attributes:
        macro: Empty for `best_of`, which binds the swept settings themselves.
        file: The part of a job's output that the macro names, or '' for all of it.
    """

    kind: str
    macro: str
    stage: str
    origin: Origin
    file: str = ""

    @property
    def takes_best(self) -> bool:
        return self.kind in ("after_best", "best_of")

    @property
    def is_paired(self) -> bool:
        """Whether the stage runs once for each of the parent's runs that it takes."""
        return self.kind in ("after", "after_best")


@dataclasses.dataclass(frozen=True)
class StageFile:
    """A stage as its file and the command line describe it.

    Attributes:
        name: The file's stem, and the name of its folder.
        optional: The bindings that the command line gives to every stage, and that need not take effect in this one.
        overriding: The bindings that follow its `study.best_of`, and so win over the winner's values.
    """

    name: str
    config: SweepConfig
    needs: tuple[Need, ...] = ()
    optional: tuple[Binding, ...] = ()
    overriding: tuple[Binding, ...] = ()


@dataclasses.dataclass(frozen=True)
class Study:
    """Stages, parents first. A sweep is a study of one stage, and has no `name`.

    Attributes:
        report: The gin text of the `report.` bindings in its first file and on the command line.
        command: The flags that name its files and bindings.
        launch: The same flags, with the text of every gin file.
    """

    stages: tuple[StageFile, ...]
    name: str | None = None
    report: str = ""
    command: tuple[str, ...] = ()
    launch: Launch | None = None


def read(files: Sequence[str | Path], bindings: Sequence[str]) -> Study | None:
    """Returns the study or sweep that a command line describes, or None for a single run."""
    with syntax.recording() as texts:
        study = _read(files, bindings)
    launch = Launch(str(Path.cwd()), list(map(str, files)), list(bindings), texts)
    return study and dataclasses.replace(study, launch=launch)


def _read(files: Sequence[str | Path], bindings: Sequence[str]) -> Study | None:
    addressed = [match.groups() for text in bindings if (match := ADDRESSED.fullmatch(text))]
    source = syntax.read(files, [text for text in bindings if not ADDRESSED.fullmatch(text)])
    if any(_is_study(binding, source) for binding in source.bindings):
        flags = [*(f"--gin_file={name}" for name in files), *(f"--gin_bindings={text}" for text in bindings)]
        return dataclasses.replace(_Reader(source, addressed).study(), command=tuple(flags))
    if addressed:
        raise UsageError(
            f'--gin_bindings="{":".join(addressed[0])}" names a stage, but this config is no study. Leave out '
            f"'{addressed[0][0]}:'."
        )
    config = SweepConfig.of(source)
    report = report_settings.text(report_settings.among(source))
    return Study((StageFile("", config),), report=report) if config else None


class _Reader:
    def __init__(self, top: Source, addressed: Sequence[Sequence[str]]) -> None:
        assert top.first_file
        self._top, self._top_file = top, top.first_file
        self._flags = [(stage, text, syntax.read([], [text])) for stage, text in addressed]
        self._launching = [binding for binding in top.bindings if binding.key.selector in ("slurm", "dask")]
        self._stages: dict[Path, StageFile | None] = {}  # None is a file that only lists parts.
        self._used: set[Binding] = set()

    def study(self) -> Study:
        self._visit(self._top_file, ())
        stages = tuple(filter(None, self._stages.values()))
        known = [stage.name for stage in stages]
        if not stages:
            raise UsageError(f"{self._top_file}: study.parts names no file that runs anything.")
        for stage, text, flag in self._flags:
            if stage not in (EVERY_STAGE, *known):
                raise UsageError(
                    f'--gin_bindings="{stage}:{text}": there is no stage {stage!r}.{suggest(stage, known)} There are: '
                    f"{', '.join(known)}."
                )
            if not self._used.issuperset(flag.bindings):
                raise UsageError(f'--gin_bindings="{stage}:{text}" has no effect: no stage sets it.')
        return Study(stages, self._top_file.stem, report_settings.text(report_settings.among(self._top)))

    def _visit(self, path: Path, trail: tuple[Path, ...]) -> StageFile | None:
        if path in self._stages:
            return self._stages[path]
        source = self._top if path == self._top_file else syntax.read([path])
        is_stage = any(
            b.key.selector in ("Experiment", job_root.NAME, "sweep") and b.origin.file for b in source.bindings
        )
        source, optional = self._with_flags(path.stem, source) if is_stage else (source, [])
        own = effect.latest_by_name(binding for binding in source.bindings if _is_study(binding, source))
        rest = [binding for binding in source.bindings if not _is_study(binding, source)]
        values = {name: names.converted(binding, binding.value, _COMPONENT) for name, binding in own.items()}

        def follow(file: str, origin: Origin) -> StageFile | None:
            found, way = syntax.find(file, origin), (*trail, path)
            if found in way:
                cycle = " -> ".join(member.name for member in (*way[way.index(found) :], found))
                raise UsageError(f"{origin}: these files need each other: {cycle}")
            return self._visit(found, way)

        needs = []
        for name in ("after", "after_best", "after_all"):
            for macro, target in (values.get(name) or {}).items():
                file, part = (target, "") if isinstance(target, str) else target
                needs.append(_need(name, macro, follow(file, own[name].origin), own[name].origin, part))
        overriding = []
        if file := values.get("best_of"):
            needs.append(_need("best_of", "", follow(file, own["best_of"].origin), own["best_of"].origin))
            later = source.bindings[source.bindings.index(own["best_of"]) :]
            overriding = [binding for binding in later if binding in rest and binding not in optional]
        if is_stage or needs or "parts" not in own:
            launching = [binding for binding in self._launching if binding not in rest]
            config = SweepConfig(dataclasses.replace(source, bindings=[*launching, *rest]))
            stage = StageFile(path.stem, config, tuple(needs), tuple(optional), tuple(overriding))
            self._check(stage, path)
            self._stages[path] = stage
        else:
            self._refuse_settings(path, rest)
            self._stages[path] = None
        for file in values.get("parts") or ():
            follow(file, own["parts"].origin)
        return self._stages[path]

    def _with_flags(self, name: str, source: Source) -> tuple[Source, list[Binding]]:
        """Appends the bindings for every stage, and then those for this one."""
        imports, shared, own = list(source.imports), [], []
        present = {binding.key for binding in source.bindings}
        for stage, _, flag in self._flags:
            imports += flag.imports if stage in (EVERY_STAGE, name) else []
            own += flag.bindings if stage == name else []
            if stage == EVERY_STAGE:  # It changes a sweep that is there, and does not turn every stage into one.
                shared += [b for b in flag.bindings if b.key in present or b.key.selector not in ("sweep", "study")]
        self._used.update(own)
        is_job = job_root.is_root_of(source.bindings)
        fitting = {binding: _for_job(binding, present) if is_job else binding for binding in shared}
        fitting = {b: own for b, own in fitting.items() if own and (is_job or b.key.selector != job_root.NAME)}
        self._used.update(fitting)
        shared = list(filter(None, fitting.values()))
        optional = [binding for binding in shared if binding.key.selector not in ("sweep", "study")]
        return dataclasses.replace(source, imports=imports, bindings=[*source.bindings, *shared, *own]), optional

    def _check(self, stage: StageFile, path: Path) -> None:
        stage.config.check(is_stage=True)
        twin = next((other for other, known in self._stages.items() if known and known.name == stage.name), None)
        if twin or stage.name in _RESERVED or stage.name.startswith("."):
            rival = f"{twin} has that name too" if twin else "the study needs that name itself"
            raise UsageError(f"{path}: a stage's folder is named after its file, and {rival}. Rename the file.")
        stages = {known.name: known.config for known in self._stages.values() if known}
        own, macros = stage.config.sweep, [need.macro for need in stage.needs]
        for need in stage.needs:
            parent = stages[need.stage].sweep
            if need.file and not stages[need.stage].is_job:
                raise UsageError(f"{need.origin}: {need.stage} is no job, so it has no output with {need.file!r}.")
            if macros.count(need.macro) > 1:
                raise UsageError(
                    f"{need.origin}: {need.macro} is in more than one of study.after, .after_best and .after_all."
                )
            if need.takes_best and not parent.metric:
                raise UsageError(f"{need.origin}: study.{need.kind} needs sweep.metric in the stage {need.stage}.")
            if (
                need.is_paired
                and own.folds
                and parent.folds
                and (own.folds, own.fold_seed) != (parent.folds, parent.fold_seed)
            ):
                raise UsageError(
                    f"{need.origin}: {need.stage} has other folds than this stage, so it would have trained on "
                    "examples that this one holds out. Give both the same sweep.folds and sweep.fold_seed."
                )

    def _refuse_settings(self, path: Path, bindings: Sequence[Binding]) -> None:
        report_settings.read(for_report := list(filter(report_settings.is_setting, bindings)))
        if idle := [binding for binding in bindings if binding not in (*self._launching, *for_report)]:
            key = idle[0].key
            raise UsageError(
                f"{idle[0].origin}: {key} has no effect, since {path.name} only lists parts. Set it in a stage's own "
                f'file, or with --gin_bindings="STAGE:{key}=..." for one stage and "*:{key}=..." for all.'
            )


def _need(kind: str, macro: str, parent: StageFile | None, origin: Origin, file: str = "") -> Need:
    if not parent:
        raise UsageError(f"{origin}: the file for {macro or kind} only lists parts, so it has no runs of its own.")
    if kind != "best_of" and not re.fullmatch(r"%?[\w/]+", macro):
        raise UsageError(f"{origin}: {macro!r} is not the name of a macro.")
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise UsageError(f"{origin}: {file!r} must be a path within the output of {parent.name}.")
    return Need(kind, macro.removeprefix("%"), parent.name, origin, file)


def _for_job(binding: Binding, present: set[Key]) -> Binding | None:
    """Returns what a binding for every stage means to a job, if anything. Naming a component would load TensorFlow."""
    key = binding.key
    if key in (Key("", "Experiment", "mirror"), Key("", "Experiment", "seed")):
        return Binding(key._replace(selector=job_root.NAME), binding.value, binding.origin)
    selectors = {"", job_root.NAME, "sweep", "study", "slurm", "dask", *(own.selector for own in present)}
    return binding if key.selector in selectors or key.selector.startswith("job.") else None


def _is_study(binding: Binding, source: Source) -> bool:
    key = binding.key
    is_ours = key.name in _COMPONENT.parameters or not source.imports or suggest(key.name, _COMPONENT.parameters)
    return key.selector == _COMPONENT.selector and not key.scope and bool(is_ours)
