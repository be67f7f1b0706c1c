"""Keeps the directory of a study's stage, in which a changed run does not replace the earlier one but supersedes it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from expkit.config.settings import Change, Settings
from expkit.errors import UsageError
from expkit.runs import code_inputs, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.mirror import SweepMirror
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runs.sweep import SweepRecord
from expkit.studies import data_check
from expkit.studies.ledger import Ledger, Rebuild, listed
from expkit.studies.trials import Trial

if TYPE_CHECKING:
    from expkit.commands.request import Request


class StageLedger(Ledger):
    """Finds a trained run by its stored origin, and one that has yet to be trained by its `Trial.origin`.

    A run's directory never moves, since its children's configs name it.

    Args:
        known: The data that has been described so far, which all stages share.
    """

    def __init__(
        self, request: Request, folder: RunDirectory, mirror: SweepMirror | None, known: dict[str, data_check.Data]
    ) -> None:
        super().__init__(request, folder, mirror)
        self._known = known
        study = RunDirectory(folder.path.parent)
        if not (request.restart or folder.sweep.exists()):  # A new stage divides the data as its parents do.
            others = (RunDirectory(path.parent) for path in study.path.glob(f"*/{folder.sweep.name}"))
            self.record.divided_by = next((SweepRecord.read(other).divided_by for other in others), "content")
        self._origins: dict[str, Training] = {}
        self._taken = set(self.record.trials)
        self._before = {repr(entry.settings): entry.name for entry in self.record.current()}

    def identify(self, trials: list[Trial]) -> list[Trial]:
        """Returns the trials with their `data` and `origin`. Raises if their data cannot be read."""
        identified, seen = [], set()
        for trial, found in zip(trials, self.data_of(trials), strict=True):
            data = {} if _reads_parents(trial) else found.inputs
            if not _reads_parents(trial):
                if problem := next((doubt for doubt in found.doubts if "cannot be read" in doubt), None):
                    raise UsageError(f"{trial.spec.origin}: {problem}")
                self.doubts += found.doubts
            lineage = trial.lineage
            aliases = {path: lineage.identities[macro] for macro, path in lineage.parents.items()}
            identity = origin.identity(_training_inputs(trial, data), aliases)
            # Trials that differ only in their evaluation each have a directory.
            identity = next(own for n in itertools.count() if (own := identity + (f"+{n}" if n else "")) not in seen)
            seen.add(identity)
            identified.append(dataclasses.replace(trial, origin=identity, data=data))
        return identified

    def place(self, trials: list[Trial], rebuild: Rebuild) -> list[Trial]:
        trials = self.identify(trials)
        unclaimed = self._trained()
        by_settings: dict[str, list[str]] = {}
        for name in unclaimed:
            by_settings.setdefault(repr(self.record.trials[name].settings), []).append(name)
        # Runs with the same swept values come first, so that trials which differ only in evaluation keep their own.
        found = [self._claim(own, by_settings.get(repr(own.settings), ()), unclaimed, rebuild) for own in trials]
        return [
            placed or self._claim(trial, list(unclaimed), unclaimed, rebuild) or self._untrained(trial)
            for trial, placed in zip(trials, found, strict=True)
        ]

    def _trained(self) -> dict[str, Training]:
        """Returns the origin of each run that has a checkpoint, those that are not superseded first."""
        for name in self.record.trials.keys() - self._origins.keys():
            if (run := self.run(name)).exists() and (record := Record.read(run)).step:
                self._origins[name] = Training.of_run(record)
        entries = sorted(self.record.trials.values(), key=lambda entry: entry.is_superseded)
        return {entry.name: self._origins[entry.name] for entry in entries if entry.name in self._origins}

    def _claim(
        self, trial: Trial, names: Iterable[str], unclaimed: dict[str, Training], rebuild: Rebuild
    ) -> Trial | None:
        """Returns the trial under the first of `names` whose run it would repeat, and takes that from `unclaimed`."""
        trained_with = origin.for_training(trial.spec.settings)
        chosen = {key: s["value"] for key, s in trained_with.items() if not (s["default"] or s.get("is_path"))}
        for name in (name for name in names if name in unclaimed):
            stored, parents, kept = unclaimed[name], self.record.trials[name].parents, trial
            # Most runs differ in a setting, which is far quicker to see than the rest.
            if any(key not in stored.inputs or stored.inputs[key]["value"] != text for key, text in chosen.items()):
                continue
            if _names_in_study(parents) != _names_in_study(trial.lineage.parents):
                continue
            if parents != trial.lineage.parents and _reads_parents(trial):
                # The study has moved. Data from a parent is not opened to compare it, so the old path must stay.
                rebuilt = rebuild(trial.point, trial.lineage.at(parents))
                kept = dataclasses.replace(trial, spec=rebuilt.spec, lineage=rebuilt.lineage)
            if not (_has_changed_on_the_way(stored) or _changes(stored, kept)):
                del unclaimed[name]
                return dataclasses.replace(kept, name=name)
        return None

    def _untrained(self, trial: Trial) -> Trial:
        name = self._by_identity.get(trial.origin)
        if not name or name in self._origins:
            name, copy = trial.name, 0
            while not self._is_free(name):
                copy += 1
                name = f"{trial.name}-{trial.origin[:6]}" + (f"-{copy}" if copy > 1 else "")
            self._by_identity[trial.origin] = name
            self._taken.add(name)
        return dataclasses.replace(trial, name=name)

    def _is_free(self, name: str) -> bool:
        return name not in self._taken and (self.request.restart or not self.run(name).exists())

    def finished(self, trials: list[Trial]) -> list[bool]:
        return [self.is_finished(trial, trial.data) for trial in trials]

    def keep_only(self, names: Collection[str], search: str | None) -> None:
        """Marks every other run as superseded, apart from the pruned and failed trials of the present `search`."""
        for entry in self.record.trials.values():
            entry.is_superseded = entry.name not in names and not (search and entry.search == search and entry.outcome)

    def reason(self, trial: Trial) -> str:
        earlier = self._before.get(repr(trial.settings))
        if self.run(trial.name).exists() or not (earlier and self.run(earlier).exists()):
            return super().reason(trial)
        paths = [repr(path) for path in trial.lineage.parents.values()]
        changes = _changes(Training.of_run(Record.read(self.run(earlier))), trial)
        own = [change for change in changes if change.new not in paths]
        return listed(own) if own else "its parent has changed"


def _training_inputs(trial: Trial, data: Settings) -> Settings:
    return origin.for_training(origin.of_config(trial.spec) | data)


def _reads_parents(trial: Trial) -> bool:
    """Whether its data comes from a parent's directory. The parent's identity then stands for it."""
    paths = [repr(path) for path in trial.lineage.parents.values()]
    read = (setting["value"] for key, setting in trial.spec.settings.items() if origin.is_dataset_setting(key))
    return any(path in value for value in read for path in paths)


def _changes(stored: Training, trial: Trial) -> list[Change]:
    """Returns how the trial's settings, data, code and files differ from those that trained a run."""
    files = Files(trial.spec).recall(stored.inputs)
    return origin.differences(stored.inputs, _training_inputs(trial, trial.data) | files)


def _has_changed_on_the_way(stored: Training) -> bool:
    """True if someone has trained it on with other settings. Other hardware or a new release is no reason to rerun."""
    keys = {change["key"] for change in stored.changes} - {code_inputs.RELEASE}
    return any(not key.endswith(" in effect") for key in keys)


def _names_in_study(parents: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    return {macro: Path(path).parts[-2:] for macro, path in parents.items()}
