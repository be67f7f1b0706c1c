"""Keeps a sweep's directory: which trials it has, their frozen configs, and how they ended."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import shlex
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from expkit.config import settings
from expkit.config.settings import Settings
from expkit.errors import RunError, UsageError
from expkit.launch.job import Job
from expkit.runs import choosing, configs, continuing, leaks, origin, out_of_fold, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.mirror import SweepMirror
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runs.sweep import FOLD, Entry, SweepRecord
from expkit.runs.swept_values import Resolver
from expkit.runtime import console
from expkit.storage import atomic
from expkit.studies import data_check, hparams, pool, scores
from expkit.studies.plan import Point
from expkit.studies.trial_job import TrialJob
from expkit.studies.trials import Lineage, Trial, name_of

if TYPE_CHECKING:
    from expkit.commands.request import Request

log = logging.getLogger(__name__)

Rebuild = Callable[[Point, Lineage], Trial]


class Ledger:
    """The trials of the sweep in `folder`, as one request works on them. The directory changes only from `begin` on.

    Attributes:
        results: What the trials that this request has run returned, by name.
        doubts: Why the results of finished trials are not verified.
        failures: Why each trial that this request has run in vain has failed.
    """

    def __init__(self, request: Request, folder: RunDirectory, mirror: SweepMirror | None = None) -> None:
        self.request, self.folder, self.mirror = request, folder, mirror
        self.results: dict[str, Result] = {}
        self.doubts: list[str] = []
        self.record = SweepRecord()
        if not request.restart:
            own = SweepRecord.read(folder) if folder.sweep.exists() else SweepRecord()
            self.record = (mirror and mirror.record_if_ahead()) or own
            self.record.trials = own.trials | self.record.trials
        self._by_identity = {entry.identity: entry.name for entry in self.record.trials.values()}
        self.failures: dict[str, str] = {}
        self._has_begun = False
        self._known: dict[str, data_check.Data] = {}

    def run(self, name: str) -> RunDirectory:
        return RunDirectory(self.folder.path / name)

    def recognise(self, trial: Trial) -> Trial:
        """Returns the trial under the name with which it has run before, if it has."""
        return dataclasses.replace(trial, name=self._by_identity.get(trial.identity, trial.name))

    def place(self, trials: list[Trial], rebuild: Rebuild) -> list[Trial]:
        """Gives each trial the name of its directory."""
        trials = list(map(self.recognise, trials))
        if len({trial.name for trial in trials}) == len(trials):
            return trials
        return [dataclasses.replace(trial, name=f"{trial.name}-{trial.identity[:6]}") for trial in trials]

    def data_of(self, trials: list[Trial]) -> list[data_check.Data]:
        """Describes the data that new runs of these trials would read."""
        return data_check.of_configs([trial.spec for trial in trials], self.record.divided_by, self._known)

    def require_no_test(self, trials: list[Trial]) -> None:
        """Refuses a metric of a test split. Trials with the same evaluation sets are taken to agree on that."""
        if self.record.metric and self.request.mode in ("train", "train_then_eval", "check"):
            distinct = {_sets_of(trial): trial for trial in trials}
            for data in self.data_of(list(distinct.values())):
                choosing.require_no_test("sweep.metric", self.record.metric, origin.sets_of(data.inputs))

    def finished(self, trials: list[Trial]) -> list[bool]:
        """Says for each trial whether the request has nothing to do for it. Raises if one would be refused."""
        found = data_check.of_finished([(self.run(trial.name), trial.spec) for trial in trials], self.request)
        self.doubts += [doubt for data in found for doubt in data.doubts]
        return [self.is_finished(trial, data.inputs) for trial, data in zip(trials, found, strict=True)]

    def reason(self, trial: Trial) -> str:
        """Says why an unfinished trial that has not failed is to do."""
        if not (run := self.run(trial.name)).exists():
            return "it is new"
        if (record := Record.read(run)).status != "completed":
            return f"it stopped at step {record.step} of {record.total_steps}"
        changes = settings.changes(record.settings, trial.spec.settings)
        return listed(changes) if changes else "it has no result of the present evaluation"

    def keep_only(self, names: Collection[str], search: str | None) -> None:
        """A sweep keeps every trial that it has ever had."""

    def is_finished(self, trial: Trial, data: Settings | None = None) -> bool:
        """Raises if the trial has been trained with other settings, code or `data`, unless that is allowed."""
        run = self.run(trial.name)
        if not continuing.is_finished(run, trial.spec, self.request, data):
            return False
        files = Files(trial.spec)
        files.recall(origin.Training.of_run(Record.read(run)).inputs)
        self.doubts += files.doubts
        return FOLD not in trial.settings or bool(out_of_fold.stored(run))

    def begin(self) -> None:
        """Sets the sweep aside if it is to restart, or else fetches what its mirror has and it lacks."""
        if self._has_begun:
            return
        self._has_begun = True
        self.folder.adopt()
        if self.request.restart:
            if busy := [path for path in self.folder.path.glob("*/") if RunDirectory(path).has_trainer()]:
                raise UsageError(f"A trainer is running in {busy[0]}. Stop it before you restart the sweep.")
            continuing.restart(self.folder, *([*self.mirror.trials(), self.mirror] if self.mirror else ()))
        elif self.mirror:
            self.mirror.pull()

    def enter(self, trial: Trial) -> Job:
        """Freezes a trial's config and returns its job. The entry is written by the next `save`."""
        configs.keep_code(trial.spec, self.folder)
        text = configs.text(trial.spec, defaults=False)
        # Named by content, so that a queued job keeps its own when the sweep is launched again.
        config = Path("configs", f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.gin")
        if not (path := self.folder.path / config).exists() or path.read_text("utf-8") != text:
            atomic.write_text(path, text)
        identity, parents = trial.origin or trial.identity, dict(trial.lineage.parents)
        self.record.trials[trial.name] = Entry(trial.name, trial.settings, config.as_posix(), identity, parents=parents)
        request, fold = self.request, None
        if FOLD in trial.settings and request.trains:
            fold = int(trial.settings[FOLD]), int(trial.spec.settings["dataset.cross_validation.folds"]["value"])
        return TrialJob(
            path,
            self.run(trial.name).path,
            request.mode,
            request.checkpoint,
            request.allow_changes,
            request.eval_timeout,
            provenance.hashes(trial.spec.modules),
            data=trial.data if request.trains else {},
            fold=fold,
        )

    def follow_move(self, trial: Trial) -> None:
        """Gives a finished trial's stored config the paths that its files and data have now."""
        continuing.follow_move(self.run(trial.name), trial.spec)

    def has_other_parent(self, trial: Trial) -> bool:
        """True if a finished run started from other weights than its parent has now."""
        stored = origin.Training.of_run(Record.read(self.run(trial.name))).inputs
        parents = {key: entry for key, entry in stored.items() if origin.is_parent(entry)}
        return bool(origin.differences(parents, Files(trial.spec).recall(parents)))

    def history(self, name: str) -> list[str]:
        """Says what changed on the way to a trial's weights."""
        return origin.history(Record.read(self.run(name))) if self.run(name).exists() else []

    def save(self) -> None:
        self.record.write(self.folder)
        if self.mirror:
            self.mirror.push()

    def describe_for_tensorboard(self, trial: Trial) -> None:
        """Lets the HParams view show the trial, with the metrics that it finds in the folders below."""
        swept, name = Resolver(self.folder).values(self.record.trials[trial.name]), trial.name
        if trial.origin:  # In a study, other stages have trials of the same names.
            swept, name = {"stage": repr(self.folder.path.name), **swept}, f"{self.folder.path.name}/{name}"
        hparams.describe_trial(self.run(trial.name), name, swept)

    def note_end(self, trial: pool.Running) -> None:
        name = trial.run.path.name
        entry = self.record.trials[name]
        if trial.child.code and entry.outcome != "pruned":
            self.failures[name] = f"{pool.complaint(trial)} (see {trial.output})"
            log.warning("The trial %s failed: %s", trial.name, self.failures[name])
            if self.request.trains:
                entry.outcome, entry.code = "failed", trial.child.code
                self.save()
        else:
            log.info("%s %s.", "Pruned" if trial.child.code else "Finished", trial.name)

    def note_failed_job(self, name: str) -> None:
        entry = self.record.trials[name]
        entry.outcome, self.failures[name] = "failed", f"its job did not finish it (see {self.folder.logs / 'slurm'})"
        self.save()

    def conclude(self, names: list[str]) -> Result:
        """Prints a line for each trial, and returns their results as `<trial>/<key>`. Raises if any has failed."""
        results = {name: self.result(name) for name in names}
        if self.request.mode != "export" and not RunDirectory(self.folder.path.parent).study.exists():
            hparams.describe_all(self.folder, [self.folder], results.values())
        lines = {
            name: f"{self._status(name)}  {console.inline(self._shown(result))}" for name, result in results.items()
        }
        doubts = "".join(f"\n  Not verified: {doubt}" for doubt in dict.fromkeys(self.doubts))
        doubts += "".join(f"\n  Mixed history: {name}: {own}" for name in names for own in self.history(name))
        doubts += "".join(f"\n  Note: {name}: {note}" for name in names for note in leaks.notes(results[name]))
        tables = f"\nOut-of-fold predictions: {found[0].parent.parent}" if (found := self.join_folds()) else ""
        console.show(
            f"\nTrials\n{console.columns(lines)}{doubts}\n{tables}\nCompare them with: {self._report_command()}"
        )
        if self.failures:
            causes = "".join(f"\n  {name}: {why}" for name, why in self.failures.items())
            raise RunError(f"{len(self.failures)} of {len(names)} trials failed:{causes}")
        keys = {key for result in results.values() for key in result}
        if self.record.metric and any("/" in key for key in keys) and not any(map(self.score, results.values())):
            raise UsageError(
                f"sweep.metric: no trial has '{self.record.metric}'. They have: {', '.join(sorted(keys))}."
            )
        return {f"{name}/{key}": value for name, result in results.items() for key, value in result.items()}

    def join_folds(self) -> list[Path]:
        """Brings the out-of-fold tables up to date, and returns them."""
        return out_of_fold.write(self.folder, self.record, name_of) if self.request.trains else []

    def latest_result(self, name: str) -> Result:
        """Returns the stored result of the trial's latest checkpoint, if it has one."""
        run = self.run(name)
        return origin.result_of(Results(run), Record.read(run)) if run.exists() else {}

    def result(self, name: str) -> Result:
        """A trial that has just been evaluated may have had overrides, or another checkpoint."""
        run, returned = self.run(name), self.results.get(name, {})
        if name in self.failures or not run.exists():
            return {}
        is_scored = any("/" in key for key in returned)
        if is_scored and self.request.mode in ("eval", "continuous_eval"):
            return returned
        record = Record.read(run)
        self.doubts += origin.doubts(Results(run), record.step, record)
        return origin.result_of(Results(run), record)

    def score(self, numbers: Result) -> Result:
        """Returns the sweep's metric among `numbers`, if it is there. Its name may leave out the main set."""
        return scores.named(self.record.metric, numbers)

    def _shown(self, result: Result) -> Result:
        return self.score(result) or {k: v for k, v in console.headline(result).items() if not leaks.is_count(k)}

    def _status(self, name: str) -> str:
        run = self.run(name)
        outcome = "failed" if name in self.failures else self.record.trials[name].outcome
        return f"{outcome or (Record.read(run).status if run.exists() else 'not started'):<11}"

    def _report_command(self) -> str:
        return shlex.join(["expkit", "--mode=report", f"--run_dir={self.folder}"])


def _sets_of(trial: Trial) -> str:
    own = trial.spec.settings
    return repr([own[key]["value"] for key in sorted(own) if key == "Experiment.eval_data" or key.endswith(".split")])


def listed(changes: list[settings.Change], most: int = 3) -> str:
    return "; ".join(map(str, changes[:most])) + (f"; and {len(changes) - most} more" if changes[most:] else "")
