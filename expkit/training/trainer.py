"""One attempt at training a run: picks up where it stands, trains, exports, and keeps its record true."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from expkit.config import settings
from expkit.config.settings import Change, Settings
from expkit.errors import ExpkitError, Preempted, UsageError
from expkit.evaluation import reselect_best
from expkit.runs import configs, continuing, directions, history, origin, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.record import Status, as_json
from expkit.runtime import console, device_memory
from expkit.session.session import Session
from expkit.storage import atomic
from expkit.training import resume, update_finished_run
from expkit.training.loop import Loop
from expkit.training.reporter import Reporter
from expkit.training.saver import Saver
from expkit.training.state import State

log = logging.getLogger(__name__)

_END = 20_000  # How much of each end of an error goes into run.json.
_CHOICES = tuple(f"Experiment.{name}" for name in ("batch_size", "learning_rate", "scale_rate", "precision"))


class Trainer:
    """Reads the state of `run`, whose trainer's lock the caller holds. Nothing changes until `train` or `amend`.

    Args:
        choice: A step to go back to.
        rehearsal: The run is thrown away, so it must stay out of the mirror and of the log file.
        restart: Set the run aside, and train from the start.
    """

    def __init__(
        self,
        session: Session,
        run: RunDirectory,
        allow_changes: bool = False,
        choice: str | None = None,
        rehearsal: bool = False,
        restart: bool = False,
    ) -> None:
        self.run, self.session = run, session
        self._rehearsal, self._restart, self._allow_changes = rehearsal, restart, allow_changes
        self.mirror = None if rehearsal else Mirror.of(session.spec, run)
        self.loop: Loop | None = None
        self._will_evaluate = False
        self._state = state = State(session, run, self.mirror, None if restart else choice, allow_changes, restart)
        self.record, self._checkpoint, self._changes = state.record, state.checkpoint, state.changes
        self._goes_back = choice is not None and bool(self._checkpoint) and self.step < self.record.step
        if self._checkpoint:
            session.memory = self._checkpoint.memory
            session.continue_from(self.step, state.weights)
        if session.workers.count > 1 and not restart:  # The others read the checkpoint from the run directory.
            state.take_from_mirror()

    @property
    def step(self) -> int:
        return self.loop.step if self.loop else self._checkpoint.step if self._checkpoint else 0

    @property
    def doubts(self) -> list[str]:
        """Why the data of a finished run could not be compared with what trained and scored it."""
        return self._state.doubts

    def is_finished(self) -> bool:
        return self.record.status == "completed" and self.step == self.record.step and not self._changes

    def amend(self) -> None:
        """Brings a finished run in line with the settings and evaluation data that it may still change."""
        assert self._checkpoint
        self._state.take_from_mirror()
        update_finished_run.amend(
            self.run, self.session, self.record, self._checkpoint, self._state.has_evaluation_data
        )

    def prepare(self, will_evaluate: bool) -> Loop:
        """Builds and checks everything, before anything is written."""
        session, checkpoint, state = self.session, self._checkpoint, self._state
        inputs = session.inputs
        if checkpoint:
            resume.data_changes(checkpoint.data, session.data)  # Raises if the classes are in another order.
            moved = resume.hardware_changes(checkpoint.state["choices"], session.hardware_choices)
            # A setting that has changed is listed already.
            is_explained = any(change.key.startswith(_CHOICES) for change in self._changes)
            continuing.require_consent(self.run, [] if is_explained else moved, self._allow_changes)
            self._changes += [] if is_explained else moved
        if self.step > (total := session.budget.total_steps):
            raise UsageError(
                f"{self.run} is at step {self.step}, beyond the new last step, {total}. Go back with --checkpoint=STEP."
            )
        if not (checkpoint or self._rehearsal):
            session.begin_to_cache()
        self.loop, self._checkpoint, state.checkpoint = Loop(session, checkpoint), None, None
        self._will_evaluate = will_evaluate
        self.loop.rehearse(will_evaluate)
        if checkpoint and self._changes:
            self._check_actions(self.loop, origin.for_training(inputs))
        config = configs.text(session.spec, defaults=True)
        changes = self._changes if checkpoint else []
        if 0 < self.step < total:
            changes = [*changes, *state.weights.upgrade(inputs)]
        # Building and rehearsing have shown which files are read.
        session.origin = state.weights.continued(self.step, session.inputs, changes, config)
        return self.loop

    def _check_actions(self, loop: Loop, inputs: Settings) -> None:
        """Has actions forget scores that no longer compare, and refuses changes if an action would stop at once."""
        before, now = (origin.for_evaluation(side) for side in (self._state.weights.inputs, inputs))
        forgetful = [a for a in loop.actions.values() if a.metric and not origin.are_comparable(before, now, a.metric)]
        for action in forgetful:
            action.state.clear()
        logged = next((row for row in history.read(self._state.source) if row["step"] == loop.step), None)
        if logged and loop.would_stop(logged, self.run, skipped=forgetful):
            raise continuing.no_steps_left(self.run, self._changes)

    def train(self, loop: Loop, last_step: int | None = None) -> None:
        """Trains to the end and exports; or, given `last_step`, stops there as if preempted."""
        run, session = self.run, self.session
        end = session.budget.total_steps if last_step is None else last_step
        with self._attempt():
            with (
                Saver(run, self.record, self.mirror, session.experiment) as saver,
                Reporter(run, session, loop.stepper, loop.step, self._will_evaluate) as reporter,
            ):
                control = loop.control(run, reporter.events)
                loop.train(reporter, saver, control, end)
            if last_step is not None:
                return self._end("preempted")
            if control.stop_reason:
                log.info("Stopped early at step %d: %s.", loop.step, control.stop_reason)
            with run.lock("export"):
                atomic.recover(run.export, run.saved_model.name)
                # A study's runs are exported on demand. One that has been must not keep older weights.
                if not run.is_in_study() or run.saved_model.exists():
                    session.exporter.write(run.saved_model, loop.step)
            self._write_configs()  # Again: by now every component has been called.
            self._end("completed", control.stop_reason and f"Stopped early: {control.stop_reason}")
        return self.push()

    def push(self) -> None:
        if self.mirror:
            self.mirror.push()

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        device_memory.reset_peaks(self.session.devices)
        self._begin()
        try:
            self.push()  # So that a mirror that cannot be written shows before the first step.
            if self.step:
                is_new = update_finished_run.concerns_best(
                    change["key"] for change in self.record.attempts[-1]["changes"]
                )
                reselect_best.choose(self.run, self.session, self.record, is_new)
            yield
        except Preempted as stop:
            self._end("preempted", f"Stopped by {stop.signal}")
            self.push()
            raise
        except BaseException as error:
            message = str(error) if isinstance(error, ExpkitError) else f"{type(error).__name__}: {error}"
            log.error("%s", message, exc_info=not isinstance(error, ExpkitError), extra={"file_only": True})
            with contextlib.suppress(OSError):  # A full disk may be the very cause.
                self._end(
                    "failed", message if len(message) <= 2 * _END else f"{message[:_END]}\n...\n{message[-_END:]}"
                )
            raise

    def _begin(self) -> None:
        run, session, record = self.run, self.session, self.record
        assert session.origin
        if self._restart:
            continuing.restart(run, self.mirror)
        self._state.take_from_mirror()
        if not self._rehearsal:
            console.log_to_file(run.logs / "train.log")
        atomic.recover(run.checkpoints)
        for file in (run.record, run.metrics, run.config, run.operative_config):
            atomic.recover(run.path, file.name)
        changes = settings.changes(record.settings, session.spec.settings) if record.attempts else []
        changes += [change for change in self._changes if change not in changes]
        details = {**provenance.describe(session.spec.modules, session.spec.code.packages), **session.describe()}
        self._announce(changes, details)
        diverges = self._goes_back or bool(self._changes) or session.origin.changes != list(self._state.weights.changes)
        resume.clear_the_way(run, self.step, self._state.damaged, diverges=diverges)
        update_finished_run.adopt_evaluation(run, session, record)
        directions.write(run, session.directions)
        session.exposure.seen.write(run.seen)
        record.begin_attempt(
            self.step,
            {**details, "changes": as_json(changes), "parent": self.loop and self.loop.parent},
        )
        record.total_steps = session.budget.total_steps
        record.settings, record.origin = session.spec.settings, session.origin.as_json()
        self._write_configs()
        record.write(run)

    def _write_configs(self) -> None:
        update_finished_run.write_configs(
            self.run, self.session.spec, has_changed=bool(self.record.attempts[-1]["changes"])
        )

    def _announce(self, changes: list[Change], details: dict[str, Any]) -> None:
        session = self.session
        if overview := session.overview():
            log.info("Data:%s", overview)
        weights = sum(int(np.prod(variable.shape)) for variable in session.model.trainable_variables)
        log.info(
            "%s %s parameters on %s examples: %s of %d, on %d replica(s).",
            f"Resuming from step {self.step}. Training" if self.step else "Training",
            f"{weights:,}",
            f"{session.data.examples:,}",
            f"{session.budget.total_steps:,} step(s)",
            session.budget.batch_size,
            session.replicas,
        )
        for change in changes:
            log.info("Changed %s", change)
        if self._state.rate_jump:
            log.warning("%s", self._state.rate_jump)
        if edited := [change.key for change in self._changes if origin.is_code(change.key)]:
            log.warning("The %s has been edited, so the steps from here on use other code.", ", ".join(edited))
        if details["tensor_float_32"] and session.precision == "float32":
            log.info("Matrix products use TensorFloat-32. For full float32, set Experiment.tensor_float_32 = False.")
        earlier = {
            "tensor_float_32": details["tensor_float_32"],
            **(self.record.attempts[-1] if self.step else details),
        }
        for key in ("threads", "replicas", "onednn", "tensor_float_32", "versions"):
            old, new = earlier.get(key), details[key]
            if old != new:
                if key == "versions" and old:
                    old, new = (dict(sorted(a.items() - b.items(), key=str)) for a, b in ((old, new), (new, old)))
                log.warning(
                    "The last attempt had other %s (%s, now %s), so results may differ from an uninterrupted run's.",
                    *(key, old, new),
                )

    def _end(self, status: Status, message: str | None = None) -> None:
        assert self.session.origin
        self.record.origin = self.session.origin.having_read(self.session.files.inputs()).as_json()
        self.record.end_attempt(status, message)
        self.record.attempts[-1]["peak_memory"] = device_memory.peaks(self.session.devices)
        self.record.write(self.run)
