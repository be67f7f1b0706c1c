"""Keeps the directory of a study's stage, in which a changed run does not replace the earlier one but supersedes it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING

from expkit.config.settings import Settings
from expkit.errors import UsageError
from expkit.runs import origin
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import SweepMirror
from expkit.runs.record import Record
from expkit.studies import data_check
from expkit.studies.ledger import Ledger, Rebuild, listed
from expkit.studies.trials import Trial

if TYPE_CHECKING:
    from expkit.commands.request import Request


class StageLedger(Ledger):
    """Finds a run by its `Trial.origin`. Its directory never moves, since its children's configs name it.

    Args:
        known: The data that has been described so far, which all stages share.
    """

    def __init__(
        self, request: Request, folder: RunDirectory, mirror: SweepMirror | None, known: dict[str, data_check.Data]
    ) -> None:
        super().__init__(request, folder, mirror)
        self._known = known
        self._taken = set(self.record.trials)
        self._before = {repr(entry.settings): entry.name for entry in self.record.current()}

    def identify(self, trials: list[Trial]) -> list[Trial]:
        """Returns the trials with their `data` and `origin`. Raises if their data cannot be read."""
        identified, seen = [], set()
        for trial, found in zip(trials, data_check.of_configs([t.spec for t in trials], self._known), strict=True):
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
        return [self._place(trial, rebuild) for trial in self.identify(trials)]

    def _place(self, trial: Trial, rebuild: Rebuild) -> Trial:
        name = self._by_identity.get(trial.origin)
        if name in self.record.trials and (run := self.run(name)).exists() and (record := Record.read(run)).step:
            kept, parents = trial, self.record.trials[name].parents
            if parents != trial.lineage.parents and parents.keys() == trial.lineage.parents.keys():
                # The study has moved. This run has its parents' weights already, and its config names their old place.
                rebuilt = rebuild(trial.point, trial.lineage.at(parents))
                kept = dataclasses.replace(trial, spec=rebuilt.spec, lineage=rebuilt.lineage)
            if _is_what_it_was_planned_as(record, kept):
                return dataclasses.replace(kept, name=name)
            self.record.trials[name].identity, name = "", None
        if not name:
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
        stored = origin.Training.of_run(Record.read(self.run(earlier))).inputs
        paths = [repr(path) for path in trial.lineage.parents.values()]
        changes = origin.differences(stored, _training_inputs(trial, trial.data))
        own = [change for change in changes if change.new not in paths]
        return listed(own) if own else "its parent has changed"


def _training_inputs(trial: Trial, data: Settings) -> Settings:
    return origin.for_training(origin.of_config(trial.spec) | data)


def _reads_parents(trial: Trial) -> bool:
    """Whether its data comes from a parent's directory. The parent's identity then stands for it."""
    paths = [repr(path) for path in trial.lineage.parents.values()]
    read = (setting["value"] for key, setting in trial.spec.settings.items() if origin.is_dataset_setting(key))
    return any(path in value for value in read for path in paths)


def _is_what_it_was_planned_as(record: Record, trial: Trial) -> bool:
    """It is not if its data changed while the study ran, or if someone has trained it on with other settings."""
    trained = origin.Training.of_run(record)
    has_changed = any(not change["key"].endswith(" in effect") for change in trained.changes)
    return not (has_changed or origin.differences(trained.inputs, _training_inputs(trial, trial.data)))
