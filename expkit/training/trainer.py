"""One attempt at training a run: picks up where it stands, trains, exports, and keeps its record true."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from expkit.config import settings
from expkit.config.settings import Change, Settings
from expkit.errors import ExpkitError, Preempted, UsageError
from expkit.evaluation import reselect_best
from expkit.runs import children, configs, continuing, directions, history, origin, requeue
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.runs.origin import Training
from expkit.runs.provenance import describe, versions
from expkit.runs.record import Status, as_json
from expkit.runtime import console, device_memory
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.session.session import Session
from expkit.storage import atomic
from expkit.training import resume, update_finished_run
from expkit.training.loop import Loop
from expkit.training.reporter import Reporter
from expkit.training.saver import Saver

log = logging.getLogger(__name__)

_END = 20_000  # How much of each end of an error goes into run.json.
_CHOICES = tuple(f"Experiment.{name}" for name in ("batch_size", "learning_rate", "scale_rate", "precision"))


class Trainer:
    """Reads the state of `run`, whose trainer's lock the caller holds. Nothing changes until it trains or updates.

    Args:
        rehearsal: The run is thrown away, so it must stay out of the mirror and of the log file.
    """

    def __init__(
        self, provenance: Provenance, devices: Devices, run: RunDirectory, options: Options, rehearsal: bool = False
    ) -> None:
        self.run, self.provenance, self.devices = run, provenance, devices
        self.mirror = None if rehearsal else resume.mirror_of(provenance.spec, run)
        options = requeue.remaining(options, run, self.mirror)
        self._options, self._rehearsal, choice = options, rehearsal, options.checkpoint
        self.loop: Loop | None = None
        self._will_evaluate = False
        self._directions: directions.Declared = {}
        point = resume.ResumePoint(
            provenance, devices, run, self.mirror, choice, options.allow_changes, options.restart
        )
        self._resume, self._origin = point, point.weights
        self.record, self._checkpoint, self._changes = point.record, point.checkpoint, point.changes
        self._goes_back = choice is not None and bool(self._checkpoint) and self.step < self.record.step
        self._resumed_step = self._checkpoint.step if self._checkpoint else None
        if devices.workers.count > 1 and not options.restart:  # The others read the checkpoint from the run directory.
            point.take_from_mirror()

    @property
    def step(self) -> int:
        return self.loop.step if self.loop else self._checkpoint.step if self._checkpoint else 0

    @property
    def doubts(self) -> list[str]:
        """Why the data of a finished run could not be compared with what trained and scored it."""
        return self._resume.doubts

    @property
    def exports(self) -> bool:
        """A run that has been exported must not keep older weights there, even if the options ask for no export."""
        return self._options.exports or self.run.saved_model.exists()

    def is_finished(self) -> bool:
        return self.record.status == "completed" and self.step == self.record.step and not self._changes

    def update_finished_run(self) -> None:
        """Brings a finished run in line with the settings and evaluation data that it may still change."""
        assert self._checkpoint
        self._resume.take_from_mirror()
        update_finished_run.apply(
            self.run, self.provenance, self.devices, self.record, self._checkpoint, self._resume.has_evaluation_data
        )

    def prepare(self, will_evaluate: bool) -> Loop:
        """Builds and checks everything, before anything is written."""
        provenance, checkpoint, point = self.provenance, self._checkpoint, self._resume
        configs.require_no_secret(provenance.spec.code, self.run)
        inputs, data = provenance.inputs, provenance.sources.training.info
        if checkpoint:
            resume.require_same_class_order(checkpoint.data, data)
            moved = resume.hardware_changes(checkpoint.state["choices"], self.devices.choices)
            # If a changed setting explains the new values, that change is listed already.
            is_explained = any(change.key.startswith(_CHOICES) for change in self._changes)
            continuing.require_consent(self.run, [] if is_explained else moved, self._options.allow_changes)
            self._changes += [] if is_explained else moved
        if self.step > (total := self.devices.budget(data).total_steps):
            raise UsageError(
                f"{self.run} is at step {self.step}, beyond the new last step, {total}. Go back with --checkpoint=STEP."
            )
        memory = checkpoint.memory if checkpoint else {}
        session = Session.for_training(provenance, self.devices, memory, caches_features=not self._rehearsal)
        self.loop = Loop(session, checkpoint, self._origin_of, self._options)
        self._checkpoint = point.checkpoint = None
        self._will_evaluate = will_evaluate
        self._directions = self.loop.rehearse(will_evaluate)
        if checkpoint and self._changes:
            self._check_actions(self.loop, origin.for_training(inputs))
        config = configs.text(provenance.spec, defaults=True)
        changes = self._changes if checkpoint else []
        if 0 < self.step < total:
            changes = [*changes, *point.weights.upgrade(inputs)]
        # Building and rehearsing have shown which files are read.
        self._origin = point.weights.continued(self.step, provenance.inputs, changes, config)
        return self.loop

    def _origin_of(self, step: int) -> Training:
        if step == self._resumed_step:
            return self._resume.weights
        return self._origin.having_read(self.provenance.files.inputs())

    def _check_actions(self, loop: Loop, inputs: Settings) -> None:
        """Has actions forget scores that no longer compare, and refuses changes if an action would stop at once."""
        before, now = (origin.for_evaluation(side) for side in (self._resume.weights.inputs, inputs))
        forgetful = [a for a in loop.actions.values() if a.metric and not origin.are_comparable(before, now, a.metric)]
        for action in forgetful:
            action.state.clear()
        logged = next((row for row in history.read(self._resume.source) if row["step"] == loop.step), None)
        if logged and loop.would_stop(logged, self.run, skipped=forgetful):
            raise continuing.no_steps_left(self.run, self._changes)

    def train(self, loop: Loop, last_step: int | None = None) -> None:
        """Trains to the end and exports. Given `last_step`, or at the options' share of the steps, it pauses."""
        run, built = self.run, loop.session.built
        end = loop.step_at(self._options.share) if last_step is None else last_step
        with self._attempt(loop):
            with (
                Saver(run, self.record, self.mirror, built.experiment) as saver,
                Reporter(run, built, loop.stepper, loop.shared, loop.step, self._will_evaluate) as reporter,
            ):
                control = loop.control(run, reporter.events)
                loop.train(reporter, saver, control, end)
            if last_step is not None or (end < built.budget.total_steps and not control.stop_reason):
                return self._end("paused")
            if control.stop_reason:
                log.info("Stopped early at step %d: %s.", loop.step, control.stop_reason)
            with run.lock("export"):
                atomic.recover(run.export, run.saved_model.name)
                if self.exports:
                    loop.writer.exporter.write(run.saved_model, loop.step)
            self._write_configs()  # Again: by now every component has been called.
            self._end("completed", control.stop_reason and f"Stopped early: {control.stop_reason}")
        return self.push()

    def push(self) -> None:
        if self.mirror:
            self.mirror.push()

    @contextlib.contextmanager
    def _attempt(self, loop: Loop) -> Iterator[None]:
        device_memory.reset_peaks(self.devices.names)
        self._begin(loop)
        try:
            self.push()  # So that a mirror that cannot be written shows before the first step.
            if self.step:
                is_new = update_finished_run.concerns_best(
                    change["key"] for change in self.record.attempts[-1]["changes"]
                )
                reselect_best.choose(self.run, self.provenance, self.record, loop.actions, is_new)
            yield
        except Preempted as stop:
            self._end("preempted", f"Stopped by {stop.signal}")
            self.push()
            raise
        except BaseException as error:
            message = str(error) if isinstance(error, ExpkitError) else f"{type(error).__name__}: {error}"
            log.error("%s", message, exc_info=not isinstance(error, ExpkitError), extra={"file_only": True})
            with contextlib.suppress(OSError):  # A full disk may be the very cause.
                short = message if len(message) <= 2 * _END else f"{message[:_END]}\n...\n{message[-_END:]}"
                self._end("failed", short, error)
            raise

    def _begin(self, loop: Loop) -> None:
        run, spec, record = self.run, self.provenance.spec, self.record
        if self._options.restart:
            continuing.restart(run, self.mirror)
        self._resume.take_from_mirror()
        if not self._rehearsal:
            console.log_to_file(run.logs / "train.log")
            children.announce(run, self.provenance.files.parents())
        atomic.recover(run.checkpoints)
        for file in (run.record, run.metrics, run.config, run.operative_config):
            atomic.recover(run.path, file.name)
        changes = settings.changes(record.settings, spec.settings) if record.attempts else []
        changes += [change for change in self._changes if change not in changes]
        details = {**describe(spec), **self.devices.describe()}
        self._announce(loop.session, changes, details)
        diverges = self._goes_back or bool(self._changes) or self._origin.changes != list(self._resume.weights.changes)
        resume.clear_the_way(run, self.step, self._resume.damaged, diverges=diverges)
        update_finished_run.adopt_evaluation(run, self.provenance, record)
        directions.write(run, self._directions)
        loop.session.datasets.exposure.seen.write(run.seen)
        record.begin_attempt(self.step, {**details, "changes": as_json(changes), "parent": loop.parent})
        record.total_steps = loop.session.built.budget.total_steps
        record.settings, record.origin = spec.settings, self._origin.as_json()
        self._write_configs()
        record.write(run)
        requeue.note_applied(self._options, run)

    def _write_configs(self) -> None:
        update_finished_run.write_configs(
            self.run, self.provenance.spec, has_changed=bool(self.record.attempts[-1]["changes"])
        )

    def _announce(self, session: Session, changes: list[Change], details: dict[str, Any]) -> None:
        if overview := session.datasets.overview():
            log.info("Data:%s", overview)
        weights = sum(int(np.prod(variable.shape)) for variable in session.model.trainable_variables)
        log.info(
            "%s %s parameters on %s examples: %s of %d, on %d replica(s).",
            f"Resuming from step {self.step}. Training" if self.step else "Training",
            f"{weights:,}",
            f"{session.built.data.examples:,}",
            f"{session.built.budget.total_steps:,} step(s)",
            session.built.budget.batch_size,
            self.devices.replicas,
        )
        if secrets := dict.fromkeys(str(own.binding.key) for own in self.provenance.spec.secrets):
            log.info("The secret in %s is not stored, and is no part of the run's identity.", " and ".join(secrets))
        for change in changes:
            log.info("Changed %s", change)
        if self._resume.rate_jump:
            log.warning("%s", self._resume.rate_jump)
        if edited := [change.key for change in self._changes if origin.is_code(change.key)]:
            log.warning("The %s has been edited, so the steps from here on use other code.", ", ".join(edited))
        if details["tensor_float_32"] and self.devices.precision == "float32":
            log.info("Matrix products use TensorFloat-32. For full float32, set Experiment.tensor_float_32 = False.")
        earlier = self.record.attempts[-1] if self.step else {}
        for key in ("threads", "replicas", "onednn", "tensor_float_32", "versions"):
            old, new = earlier.get(key, details[key]), details[key]
            if key == "versions":  # An attempt knows only the packages that it has imported.
                names = [name for name in sorted(new) if (old.get(name) or new[name]) != new[name]]
                old, new = ({name: own[name] for name in names} for own in (old, new))
            if old != new:
                log.warning(
                    "The last attempt had other %s (%s, now %s), so results may differ from an uninterrupted run's.",
                    *(key, old, new),
                )

    def _end(self, status: Status, message: str | None = None, error: BaseException | None = None) -> None:
        self.record.origin = self._origin.having_read(self.provenance.files.inputs()).as_json()
        self.record.end_attempt(status, message, error)
        self.record.attempts[-1]["peak_memory"] = device_memory.peaks(self.devices.names)
        self.record.attempts[-1]["versions"] |= versions(list(sys.modules))
        self.record.write(self.run)
