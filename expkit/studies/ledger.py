"""Keeps the directory of a sweep or of a study's stage: which run each trial has, and how it ended.

A changed trial does not replace its earlier run, but supersedes it. A run's directory never moves, since the configs
of its children name it.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path

from expkit.config import settings
from expkit.config.reads import Target
from expkit.config.settings import Change
from expkit.errors import Diverged, UsageError
from expkit.jobs.job import Data, Job
from expkit.runs import (
    checkpoints,
    choosing,
    code_inputs,
    configs,
    continuing,
    origin,
    out_of_fold,
    provenance,
    rungs,
    set_aside,
)
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.mirror import Mirror, SweepMirror
from expkit.runs.options import Options
from expkit.runs.origin import Training
from expkit.runs.record import Record, failed_with
from expkit.runs.results import Results
from expkit.runs.sweep import FOLD, Entry, SweepRecord
from expkit.storage import atomic
from expkit.studies.sweep import Point
from expkit.studies.trials import Lineage, Trial, name_of

log = logging.getLogger(__name__)

Rebuild = Callable[[Point, Lineage], Trial]


class Ledger:
    """The runs in `folder`, as one command sees them. Only the methods from `begin` on write anything.

    Args:
        options: What is to be done with the runs. A mode that does not train compares them as training would.
        known_data: The data that has been described so far, which all stages share.

    Attributes:
        doubts: Why finished runs could not be compared with their data or files.
    """

    def __init__(
        self,
        folder: RunDirectory,
        kind: type[Job],
        options: Options,
        mirror: SweepMirror | None,
        known_data: dict[str, Data],
    ) -> None:
        self.folder, self.kind, self.options, self.mirror, self._known_data = folder, kind, options, mirror, known_data
        self.doubts: list[str] = []
        self.record, self._is_behind_mirror = SweepRecord(), False
        if not options.restart:
            own, copy = SweepRecord.read_or_begin(folder), mirror and mirror.record_if_ahead()
            self.record, self._is_behind_mirror = copy or own, bool(copy)
            self.record.trials = own.trials | self.record.trials
        self._current = {repr(entry.settings): entry.name for entry in self.record.current()}
        self._by_identity = {entry.identity: entry.name for entry in self.record.trials.values()}
        self._runs: dict[str, RunDirectory] = {}
        self._records: dict[str, Record] = {}
        self._digests: dict[Target, str | None] = {}  # Of parents and files, for the length of one call.
        self._placed: dict[str, str] = {}  # The identity that each new directory is given to.

    def run(self, name: str) -> RunDirectory:
        if name not in self._runs:
            self._runs[name] = RunDirectory(self.folder.path / name)
        return self._runs[name]

    def identify(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns the trials with their `data` and `identity`. Refuses a metric of one of their test splits."""
        identified, seen = [], set()
        readable = [trial.spec for trial in trials if not (trial.lineage.is_pending and trial.reads_parents)]
        found = dict(zip(readable, self.kind.data_of(readable, self.record.divided_by, self._known_data), strict=True))
        for trial in trials:
            data = found.get(trial.spec, Data({}, []))
            if not self.options.uses_weights:
                choosing.require_no_test("sweep.metric", self.record.metric, origin.sets_of(data.inputs))
            trial = dataclasses.replace(trial, data=Data({}, []) if trial.reads_parents else data)
            self.doubts += trial.data.doubts
            identity = origin.identity(origin.for_training(trial.inputs), trial.lineage.aliases)
            # Trials that differ only in their evaluation each have a directory.
            identity = next(own for n in itertools.count() if (own := identity + (f"+{n}" if n else "")) not in seen)
            seen.add(identity)
            identified.append(dataclasses.replace(trial, identity=identity))
        return identified

    def place(self, trials: Sequence[Trial], rebuild: Rebuild) -> list[Trial]:
        """Names each trial after the stored run that it would repeat or may continue, or else after a new directory."""
        trials, unclaimed = self.identify(trials), self._started()
        return [
            claimed or self._continued(trial, unclaimed) or self._new(trial)
            for trial, claimed in zip(trials, self._claim_all(trials, unclaimed, rebuild), strict=True)
        ]

    def has_finished(self, trials: Sequence[Trial], rebuild: Rebuild) -> bool:
        """Whether each of these trials would repeat a finished run. It places none of them."""
        claimed = self._claim_all(self.identify(trials), self._started(), rebuild)
        return all(claimed) and all(self.finished(list(filter(None, claimed))))

    def _claim_all(self, trials: list[Trial], unclaimed: dict[str, Training], rebuild: Rebuild) -> list[Trial | None]:
        self._digests.clear()
        alike: dict[str, list[str]] = {}
        for name in unclaimed:
            alike.setdefault(repr(self.record.trials[name].settings), []).append(name)
        # Runs with the same swept values come first, so that trials which differ only in evaluation keep their own.
        found = [self._claim(own, alike.get(repr(own.settings), ()), unclaimed, rebuild) for own in trials]
        return [
            claimed or self._claim(trial, list(unclaimed), unclaimed, rebuild)
            for trial, claimed in zip(trials, found, strict=True)
        ]

    def _started(self) -> dict[str, Training]:
        """Returns the origin of each run that a trainer has begun, those that are not superseded first."""
        for name in self.record.trials.keys() - self._records.keys():
            if (run := self.run(name)).exists():
                self._records[name] = Record.read(run)
        entries = sorted(self.record.trials.values(), key=lambda entry: entry.is_superseded)
        return {own.name: self._records[own.name].training for own in entries if own.name in self._records}

    def _claim(
        self, trial: Trial, names: Iterable[str], unclaimed: dict[str, Training], rebuild: Rebuild
    ) -> Trial | None:
        """Returns the trial under the first of `names` whose run it would repeat, and takes that from `unclaimed`."""
        if trial.lineage.is_changing:
            return None
        trained_with = origin.for_training(trial.spec.settings)
        chosen = {key: s["value"] for key, s in trained_with.items() if not (s["default"] or s.get("is_path"))}
        for name in (name for name in names if name in unclaimed):
            stored, entry, kept = unclaimed[name], self.record.trials[name], trial
            # Most runs differ in a setting, which is far quicker to see than the rest.
            if any(key not in stored.inputs or stored.inputs[key]["value"] != text for key, text in chosen.items()):
                continue
            if not _has_same_parents(entry, trial.lineage):
                continue
            if trial.lineage.trained(entry.parents) != trial.lineage.trained() and trial.reads_parents:
                # The study has moved. Data from a parent is not opened to compare it, so the old path must stay.
                rebuilt = rebuild(trial.point, trial.lineage.at(entry.parents))
                kept = dataclasses.replace(trial, spec=rebuilt.spec, lineage=rebuilt.lineage)
            if (entry.allows_changes or not _has_mixed_history(stored)) and not self._changes(stored, kept):
                del unclaimed[name]
                return dataclasses.replace(kept, name=name)
        return None

    def _continued(self, trial: Trial, unclaimed: dict[str, Training]) -> Trial | None:
        """Names a changed trial after the current run with its swept values, if the options allow using that."""
        name = self._current.get(repr(trial.settings), "")
        is_allowed = (
            self.options.allow_changes and not trial.lineage.is_changing
        ) or self.options.takes_runs_as_they_are
        if name not in unclaimed or not is_allowed:
            return None
        if self.options.trains:
            if not self.kind.has_weights and self._records[name].status == "completed":
                return None
            try:
                self.kind.is_finished(self.run(name), trial.spec, self.options, trial.data.inputs, Files(trial.spec))
            except UsageError:  # No step is left to train with the changes.
                return None
            if not _has_same_parents(self.record.trials[name], trial.lineage):
                return None
        del unclaimed[name]
        return dataclasses.replace(trial, name=name, is_changed=True)

    def _new(self, trial: Trial) -> Trial:
        self.require_data(trial)
        name = self._by_identity.get(trial.identity)
        if not name or name in self._records or self._placed.get(name, trial.identity) != trial.identity:
            numbered = (f"{trial.name}-{trial.identity[:6]}-{copy}" for copy in itertools.count(2))
            names = itertools.chain([trial.name, f"{trial.name}-{trial.identity[:6]}"], numbered)
            name = self._by_identity[trial.identity] = next(filter(self._is_free, names))
        self._placed[name] = trial.identity
        return dataclasses.replace(trial, name=name)

    def _is_free(self, name: str) -> bool:
        """The name of a deleted run stays taken, since its children and its mirror still know it."""
        run = self.run(name)
        if name in self._placed or (run.exists() and not self.options.restart):
            return False
        return name not in self.record.trials or (
            run.path.exists() and not (self._is_behind_mirror or run.cleaned.exists())
        )

    def require_data(self, trial: Trial) -> None:
        """Refuses a new run whose data cannot be read, unless it is to run on a node that may have the data."""
        if trial.data.unreadable and not ("slurm" in trial.spec.launchers or self.options.takes_runs_as_they_are):
            raise UsageError(f"{trial.spec.origin}: {trial.data.unreadable}")

    def finished(self, trials: Sequence[Trial]) -> list[bool]:
        """Says for each placed trial whether training would find nothing to do."""
        options = self.options if self.options.trains else Options()
        self._digests.clear()

        def is_finished(run: RunDirectory, trial: Trial) -> bool:
            files = Files(trial.spec, self._digests)
            data, is_lost = trial.data.inputs, self.has_lost_weights(trial)
            if trial.is_changed or not self.kind.is_finished(run, trial.spec, options, data, files, is_lost):
                return False
            self.doubts += files.doubts
            return FOLD not in trial.settings or bool(out_of_fold.stored(run))

        return [is_finished(self.run(trial.name), trial) for trial in trials]

    def has_reached(self, trial: Trial, share: Fraction) -> bool:
        """Whether an unfinished trial has trained a share of its steps, and the scores that it has are current."""
        run = self.run(trial.name)
        if self.options.restart or not run.exists() or (trial.is_changed and self.options.trains):
            return False
        record, results = Record.read(run), Results(run)
        step = rungs.step_at(share, record.total_steps, record.settings)
        if self.options.takes_runs_as_they_are:
            return record.step >= step or record.status == "completed"
        if record.status == "completed" or record.step < step or not (record.step > step or results.current(record)):
            return False
        inputs = trial.inputs | Files(trial.spec, self._digests).recall(results.evaluation())
        return record.is_job or continuing.has_same_evaluation(results, record, inputs)

    def would_fail(self, trial: Trial) -> bool:
        """True for a run that has diverged, since it would again. A mode that does not train takes any failure so."""
        run, entry = self.run(trial.name), self.record.trials.get(trial.name)
        if not self.options.trains and entry and entry.outcome == "failed":
            return True
        return not (trial.is_changed or self.options.restart) and failed_with(run, Diverged)

    def has_lost_weights(self, trial: Trial) -> bool:
        """True for a completed run whose last checkpoint has been deleted, and that no mirror can bring back."""
        run, record = self.run(trial.name), self._records.get(trial.name)
        # The record from the time of planning spares most runs another reading.
        if not record or not checkpoints.lacks_latest(run, record) or not checkpoints.is_last_lost(run):
            return False
        mirror = Mirror.of(trial.spec, run)
        return not (mirror and mirror.record())

    def prepare_to_train(self, trial: Trial) -> None:
        """Sets a run aside that has no checkpoint left to go on from."""
        run = self.run(trial.name)
        if self.has_lost_weights(trial) and not checkpoints.steps(run):
            with run.locked():
                folder = set_aside.everything(run, "lost-checkpoints")
            log.warning("The checkpoints of %s were deleted, so it trains again. The rest is now in %s.", run, folder)

    def earlier(self, trial: Trial) -> RunDirectory | None:
        """Returns the stored run that a trial goes on with, or else the current one with its swept values."""
        names = (trial.name, self._current.get(repr(trial.settings), ""))
        return next((self.run(name) for name in names if name in self._records), None)

    def reason(self, trial: Trial) -> str:
        """Says why an unfinished trial that has not failed is to do."""
        if (run := self.run(trial.name)).exists() and not trial.is_changed:
            if self.has_lost_weights(trial):
                return "its last checkpoint was deleted, and a child or a new evaluation needs it"
            if (record := Record.read(run)).status != "completed":
                return record.progress()
            if record.is_job:
                return "its output has been changed or deleted"
            changes = settings.changes(record.settings, trial.spec.settings)
            return _listed(changes) or "it has no result of the present evaluation"
        if not (earlier := self._records.get(self._current.get(repr(trial.settings), ""))):
            return "it is new"
        paths = [repr(path) for path in trial.lineage.aliases]
        changes = [
            c for c in self._changes(earlier.training, trial) if not any(path in (c.new or "") for path in paths)
        ]
        return _listed(changes) or "its parent has changed"

    def _changes(self, stored: Training, trial: Trial) -> list[Change]:
        """Returns how the trial's settings, data, code and files differ from those that trained a run."""
        files = Files(trial.spec, self._digests).recall(stored.inputs)
        return origin.differences(stored.inputs, origin.for_training(trial.inputs) | files)

    def has_other_parent(self, trial: Trial) -> bool:
        """True if a finished run started from other weights than its parent has now."""
        stored = Record.read(self.run(trial.name)).training.inputs
        parents = {key: entry for key, entry in stored.items() if origin.is_parent(entry)}
        return bool(origin.differences(parents, Files(trial.spec).recall(parents)))

    def entry(self, trial: Trial) -> Entry:
        """Returns what the record says of a placed trial once it is entered."""
        earlier = self.record.trials.get(trial.name)
        entry = Entry(
            trial.name, trial.settings, trial.config_file, trial.identity, parents=dict(trial.lineage.parents)
        )
        entry.won, entry.won_in = trial.won, trial.lineage.won_in
        entry.allows_changes = (trial.is_changed and self.options.trains) or bool(earlier and earlier.allows_changes)
        return entry

    def begin(self) -> None:
        """Sets everything aside if the options say to restart, or else fetches what the mirror has and this lacks."""
        self.folder.adopt()
        if self.options.restart:
            if busy := [path for path in self.folder.path.glob("*/") if RunDirectory(path).has_trainer()]:
                raise UsageError(f"A trainer is running in {busy[0]}. Stop it before you restart.")
            continuing.restart(self.folder, self.mirror)
        elif self.mirror:
            self.mirror.pull()

    def freeze(self, trial: Trial, exports: bool = False, draws: bool = True) -> Job:
        """Stores a trial's config and code, and returns the job that runs them."""
        configs.keep_code(trial.spec.code, self.folder)
        path = self.folder.path / trial.config_file
        if not path.exists() or path.read_text("utf-8") != trial.text:
            atomic.write_text(path, trial.text)
        key = self.kind.process_key_of(trial.spec)
        # A tracker has no report to draw them.
        draws |= any(own.selector in ("action.mlflow", "action.wandb") for own in trial.spec.components)
        return self.kind(
            self.run(trial.name),
            dataclasses.replace(self.options.for_job(exports), draws=draws, reuses_graphs=bool(key)),
            path,
            modules=provenance.hashes(trial.spec.modules),
            data=trial.data.inputs,
            fold=int(trial.settings[FOLD]) if FOLD in trial.settings else None,
            process_key=key,
        )

    def follow_move(self, trial: Trial) -> None:
        """Writes the new paths of moved data into a finished run. Most have none, as planning has seen."""
        record = self._records.get(trial.name)
        if not record or continuing.moves(record, trial.spec):
            continuing.follow_move(self.run(trial.name), trial.spec)

    def supersede_all_but(self, names: set[str], search: str | None) -> None:
        """The pruned and failed trials of the present `search` stay current too."""
        for entry in self.record.trials.values():
            entry.is_superseded = entry.name not in names and not (search and entry.search == search and entry.outcome)

    def save(self) -> None:
        self.record.write(self.folder)
        if self.mirror:
            self.mirror.push()

    def join_folds(self) -> list[Path]:
        """Brings the out-of-fold tables up to date, and returns them."""
        return out_of_fold.write(self.folder, self.record, name_of)


def _has_mixed_history(stored: Training) -> bool:
    """True if someone has trained it on with other settings. Other hardware or a new release is no reason to rerun."""
    keys = {change["key"] for change in stored.changes} - {code_inputs.RELEASE}
    return any(not key.endswith(" in effect") for key in keys)


def _has_same_parents(entry: Entry, lineage: Lineage) -> bool:
    """Compares their names within the study, which may have moved."""
    old, new = (
        {macro: Path(path).parts[-2:] for macro, path in lineage.trained(own).items()} for own in (entry.parents, None)
    )
    return old == new


def _listed(changes: list[Change], most: int = 3) -> str:
    return "; ".join(map(str, changes[:most])) + (f"; and {len(changes) - most} more" if changes[most:] else "")
