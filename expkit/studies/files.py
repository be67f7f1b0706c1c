"""Reads the gin files of a study, and finds its stages."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from expkit import registry
from expkit.config import names, report_settings, syntax
from expkit.config.statements import Binding, Origin, Source
from expkit.errors import UsageError, suggest
from expkit.studies.sweep import SweepConfig

EVERY_STAGE = "*"
_ADDRESSED = re.compile(r"\s*(\*|[\w.+-]+):[ \t]*([^\s#].*)", re.DOTALL)
_RESERVED = ("logs", "set_aside")


@dataclasses.dataclass(frozen=True)
class _Settings:
    after: Mapping[str, str] | None = None
    after_best: Mapping[str, str] | None = None
    parts: tuple[str, ...] | None = None


# Not registered, since a user's own configurable may be called `study`.
_COMPONENT = registry.Component("study", _Settings)


@dataclasses.dataclass(frozen=True)
class Need:
    """One entry of `study.after` or `study.after_best`."""

    macro: str
    stage: str
    takes_best: bool
    origin: Origin


@dataclasses.dataclass(frozen=True)
class StageFile:
    """A stage as its file and the command line describe it.

    Attributes:
        name: The file's stem, and the name of its folder.
        optional: The bindings that the command line gives to every stage, and that need not take effect in this one.
    """

    name: str
    config: SweepConfig
    needs: tuple[Need, ...] = ()
    optional: tuple[Binding, ...] = ()


@dataclasses.dataclass(frozen=True)
class Study:
    """Stages, parents first. A sweep is a study of one stage, and has no `name`.

    Attributes:
        report: The gin text of the `report.` bindings in its first file and on the command line.
        command: The flags that name its files and bindings.
    """

    stages: tuple[StageFile, ...]
    name: str | None = None
    report: str = ""
    command: tuple[str, ...] = ()


def read(files: Sequence[str | Path], bindings: Sequence[str]) -> Study | None:
    """Returns the study or sweep that a command line describes, or None for a single run."""
    addressed = [match.groups() for text in bindings if (match := _ADDRESSED.fullmatch(text))]
    source = syntax.read(files, [text for text in bindings if not _ADDRESSED.fullmatch(text)])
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
        self._launching = [binding for binding in top.bindings if binding.key.selector == "slurm"]
        self._stages: dict[Path, StageFile | None] = {}  # None is a file that only lists parts.
        self._used: set[Binding] = set()

    def study(self) -> Study:
        self._visit(self._top_file, ())
        stages = tuple(filter(None, self._stages.values()))
        known = [stage.name for stage in stages]
        if not stages:
            raise UsageError(f"{self._top_file}: study.parts names no file that trains anything.")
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
        is_stage = any(b.key.selector in ("Experiment", "sweep") and b.origin.file for b in source.bindings)
        source, optional = self._with_flags(path.stem, source) if is_stage else (source, [])
        own = {binding.key.name: binding for binding in source.bindings if _is_study(binding, source)}
        rest = [binding for binding in source.bindings if not _is_study(binding, source)]
        values = {name: names.converted(binding, binding.value, _COMPONENT) for name, binding in own.items()}

        def follow(file: str, origin: Origin) -> StageFile | None:
            found, way = syntax.find(file, origin), (*trail, path)
            if found in way:
                cycle = " -> ".join(member.name for member in (*way[way.index(found) :], found))
                raise UsageError(f"{origin}: these files need each other: {cycle}")
            return self._visit(found, way)

        needs = [
            _need(macro, follow(file, own[name].origin), name == "after_best", own[name].origin)
            for name in ("after", "after_best")
            for macro, file in (values.get(name) or {}).items()
        ]
        if is_stage or needs or "parts" not in own:
            launching = [binding for binding in self._launching if binding not in rest]
            config = SweepConfig(dataclasses.replace(source, bindings=[*launching, *rest]))
            stage = StageFile(path.stem, config, tuple(needs), tuple(optional))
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
        self._used.update(shared, own)
        optional = [binding for binding in shared if binding.key.selector not in ("sweep", "study")]
        return dataclasses.replace(source, imports=imports, bindings=[*source.bindings, *shared, *own]), optional

    def _check(self, stage: StageFile, path: Path) -> None:
        stage.config.check(is_stage=True)
        twin = next((other for other, known in self._stages.items() if known and known.name == stage.name), None)
        if twin or stage.name in _RESERVED or stage.name.startswith("."):
            rival = f"{twin} has that name too" if twin else "the study needs that name itself"
            raise UsageError(f"{path}: a stage's folder is named after its file, and {rival}. Rename the file.")
        parents = {known.name: known.config.sweep for known in self._stages.values() if known}
        own, macros = stage.config.sweep, [need.macro for need in stage.needs]
        for need in stage.needs:
            parent = parents[need.stage]
            if macros.count(need.macro) > 1:
                raise UsageError(f"{need.origin}: {need.macro} is in both study.after and study.after_best.")
            if own.pruning:
                raise UsageError(f"{need.origin}: sweep.pruning compares single runs, so its stage can have no parent.")
            if need.takes_best and not parent.metric:
                raise UsageError(f"{need.origin}: study.after_best needs sweep.metric in the stage {need.stage}.")
            if own.folds and parent.folds and (own.folds, own.fold_seed) != (parent.folds, parent.fold_seed):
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


def _need(macro: str, parent: StageFile | None, takes_best: bool, origin: Origin) -> Need:
    if not parent:
        raise UsageError(f"{origin}: the file for {macro} only lists parts, so it has no runs of its own.")
    if not re.fullmatch(r"%?[\w/]+", macro):
        raise UsageError(f"{origin}: {macro!r} is not the name of a macro.")
    return Need(macro.removeprefix("%"), parent.name, takes_best, origin)


def _is_study(binding: Binding, source: Source) -> bool:
    key = binding.key
    is_ours = key.name in _COMPONENT.parameters or not source.imports or suggest(key.name, _COMPONENT.parameters)
    return key.selector == _COMPONENT.selector and not key.scope and bool(is_ours)
