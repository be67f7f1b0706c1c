"""sweep.json: the trials of a sweep, each of which is a run directory beside it."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expkit.errors import ExpkitError
from expkit.runs import migration
from expkit.runs.directory import RunDirectory
from expkit.runs.record import FORMAT_VERSION, DividedBy, check_format
from expkit.storage import atomic

# Keys among a trial's swept values. An inherited key has its stage before it, as in "pretrain:LEARNING_RATE".
SEED, FOLD, CASE = "Experiment.seed", "sweep.fold", "sweep.case"


def is_repeat(key: str) -> bool:
    """Whether trials that differ only in this swept value repeat one *setting*, and are averaged."""
    return key.rpartition(":")[2] in (SEED, FOLD)


def setting(swept: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    """Returns what the repeats of one setting have in common."""
    return frozenset(item for item in swept.items() if not is_repeat(item[0]))


@dataclasses.dataclass
class Entry:
    """One trial.

    Attributes:
        name: The name of its directory.
        settings: The gin text of each swept value.
        config: Its frozen config, relative to the sweep's directory.
        identity: A hash of its training settings, data and code, and of its parents' identities. It finds the
            directory of a run that has yet to start.
        outcome: 'pruned', 'failed' with its last exit code in `code`, or 'unscored' if it is finished and its
            search's trial has no score. Otherwise see its run.json.
        parents: The directory of the parent behind each macro of `study.after`.
        won: The keys of `settings` whose values are those of the best setting of the stage `won_in`.
        is_superseded: The present config no longer produces it.
        search: The database of the search that drew it.
        job: The Slurm job that it was last submitted as.
        allows_changes: It was trained on with --allow_changes, and stays current despite its mixed history.
    """

    name: str
    settings: dict[str, str]
    config: str
    identity: str
    outcome: str | None = None
    code: int | None = None
    parents: dict[str, str] = dataclasses.field(default_factory=dict)
    is_superseded: bool = False
    search: str | None = None
    job: str | None = None
    allows_changes: bool = False
    won: list[str] = dataclasses.field(default_factory=list)
    won_in: str = ""


@dataclasses.dataclass
class SweepRecord:
    """Every trial that was ever planned here, by name. Only the process that holds the sweep's lock writes it.

    Attributes:
        searches: The database of each search that has been made here, by a hash of all that its scores depend on.
        divided_by: As in `Record`, for its new trials, so that all are scored on the same examples.
        timeout: `sweep.timeout`, as the last command had it. So are `reduction_factor`, and `rungs`, which is 1
            without pruning.
    """

    format_version: int = FORMAT_VERSION
    is_search: bool = False
    metric: str | None = None
    direction: str | None = None
    trials: dict[str, Entry] = dataclasses.field(default_factory=dict)
    searches: dict[str, str] = dataclasses.field(default_factory=dict)
    divided_by: DividedBy = "content"
    timeout: float | None = None
    rungs: int = 1
    reduction_factor: int = 3

    @classmethod
    def read(cls, folder: RunDirectory) -> "SweepRecord":
        return cls.parse(atomic.read_json(folder.sweep), str(folder.sweep))

    @classmethod
    def read_or_begin(cls, folder: RunDirectory) -> "SweepRecord":
        """A new stage of a study divides the data as the other stages do."""
        if folder.sweep.exists():
            return cls.read(folder)
        study = RunDirectory(folder.path.parent)
        others = study.path.glob(f"*/{folder.sweep.name}") if study.study.exists() else ()
        return cls(divided_by=next((cls.read(RunDirectory(path.parent)).divided_by for path in others), "content"))

    @classmethod
    def parse(cls, stored: dict[str, Any], where: str) -> "SweepRecord":
        check_format(stored["format_version"], where)
        stored = migration.sweep(stored)
        return cls(**{**stored, "trials": {entry["name"]: Entry(**entry) for entry in stored["trials"]}})

    def current(self) -> list[Entry]:
        return [entry for entry in self.trials.values() if not entry.is_superseded]

    def write(self, folder: RunDirectory) -> None:
        _write_if_changed(folder.sweep, {**vars(self), "trials": [vars(entry) for entry in self.trials.values()]})


def division_for(run: RunDirectory) -> DividedBy:
    """Returns how a run that starts from step 0 divides its data: as its sweep does, if it is a trial."""
    folder = RunDirectory(run.path.parent)
    return SweepRecord.read(folder).divided_by if folder.sweep.exists() else "content"


@dataclasses.dataclass
class StudyRecord:
    """study.json. Each stage is a sweep's directory beside it.

    Attributes:
        stages: Those that the study has now, parents first. Any other folder is superseded as a whole.
        unplanned: The stages whose runs are not all known yet, since they depend on results.
        command: The flags that name the study's files and bindings.
    """

    format_version: int = FORMAT_VERSION
    stages: list[str] = dataclasses.field(default_factory=list)
    unplanned: list[str] = dataclasses.field(default_factory=list)
    command: str = ""

    @classmethod
    def read(cls, folder: RunDirectory) -> "StudyRecord":
        stored = atomic.read_json(folder.study)
        check_format(stored["format_version"], str(folder.study))
        return cls(**migration.study(stored))

    def write(self, folder: RunDirectory) -> None:
        _write_if_changed(folder.study, vars(self))


def _write_if_changed(file: Path, content: dict[str, Any]) -> None:
    """The file's time tells whether the report is out of date."""
    with contextlib.suppress(OSError, ExpkitError):
        if atomic.read_json(file) == content:
            return
    atomic.write_json(file, content)


class Resolver:
    """Replaces the macros among swept values, such as `%RATE`, by what the frozen configs in `folder` say."""

    def __init__(self, folder: RunDirectory) -> None:
        self._folder = folder
        self._records: dict[Path, SweepRecord] = {}

    def values(self, entry: Entry) -> dict[str, str]:
        """Returns the gin text of each swept value. A macro that cannot be looked up stays as it is."""
        texts = {key: str(text) for key, text in entry.settings.items()}
        return {key: self._value(entry, key, text) if "%" in text else text for key, text in texts.items()}

    def _value(self, entry: Entry, key: str, text: str) -> str:
        stage, _, own_key = key.rpartition(":")
        with contextlib.suppress(OSError, ExpkitError, StopIteration, UnicodeError):
            folder = RunDirectory(self._folder.path.parent / stage) if stage else self._folder
            if stage:
                if folder.path not in self._records:
                    self._records[folder.path] = SweepRecord.read(folder)
                entry = next(own for own in self._records[folder.path].current() if own.settings.get(own_key) == text)
            config = (folder.path / entry.config).read_text("utf-8")
            return _expanded(text, dict(re.findall(r"^([\w/]+) = (.*)$", config, re.MULTILINE)))
        return text


def _expanded(text: str, macros: Mapping[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        rest = {name: value for name, value in macros.items() if name != found[1]}
        return _expanded(macros[found[1]], rest) if found[1] in macros else found[0]

    # Quoted text is matched too, so that a percent sign in it is left alone.
    return re.sub(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|%([\w/]+)""", replace, text)
