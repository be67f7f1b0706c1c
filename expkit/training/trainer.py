"""One attempt at training a run: picks up where it stands, trains, exports, and keeps its record true."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from expkit.config import settings
from expkit.config.settings import Change
from expkit.errors import ExpkitError, Preempted, UsageError
from expkit.runs import atomic, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.record import Record, Status
from expkit.runtime import console
from expkit.session.session import Session
from expkit.training import resume
from expkit.training.loop import Loop
from expkit.training.reporter import Reporter
from expkit.training.saver import Saver

log = logging.getLogger(__name__)


class Trainer:
    """Reads the state of `run`, whose trainer's lock the caller holds. Nothing is changed until `train`.

    Args:
        choice: A step to go back to.
        rehearsal: The run is thrown away, so it must stay out of the mirror and of the log file.
    """

    def __init__(
        self,
        session: Session,
        run: RunDirectory,
        allow_changes: bool = False,
        choice: str | None = None,
        rehearsal: bool = False,
    ) -> None:
        self.run = run
        self._rehearsal = rehearsal
        self.session = session
        location = self.session.experiment.mirror
        self.mirror = Mirror(location, run) if location and not rehearsal else None
        if self.mirror:
            self.mirror.pull()
        self.record = Record.read(run) if run.exists() else Record()
        self.loop: Loop | None = None
        self._allow_changes = allow_changes
        self._will_evaluate = False
        self._checkpoint, self._damaged = resume.read_checkpoint(run, self.record, choice)
        self._goes_back = choice is not None and bool(self._checkpoint) and self.step < self.record.step
        self._changes = resume.weighty_changes(self.record, session.spec) if self.record.attempts else []
        if self._checkpoint:
            self.session.memory = self._checkpoint.memory
            resume.require_consent(run, self._changes, allow_changes)

    @property
    def step(self) -> int:
        return self.loop.step if self.loop else self._checkpoint.step if self._checkpoint else 0

    def is_finished(self) -> bool:
        return self.record.status == "completed" and self.step == self.record.step and not self._changes

    def prepare(self, will_evaluate: bool) -> Loop:
        """Builds and checks everything, before anything is written."""
        if self._checkpoint:
            self._changes += resume.data_changes(self._checkpoint.data, self.session.data)
            self._changes += resume.hardware_changes(self._checkpoint.state["choices"], self.session.hardware_choices)
            resume.require_consent(self.run, self._changes, self._allow_changes)
        if self.step > (total := self.session.budget.total_steps):
            raise UsageError(
                f"{self.run} is at step {self.step}, beyond the new last step, {total}. Go back with --checkpoint=STEP."
            )
        self.loop, self._checkpoint = Loop(self.session, self._checkpoint), None
        self._will_evaluate = will_evaluate
        self.loop.rehearse(will_evaluate)
        return self.loop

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
                session.exporter.write(run.saved_model, loop.step)
            self._write_configs()  # Again: by now every component has been called.
            self._end("completed", control.stop_reason and f"Stopped early: {control.stop_reason}")
        return self.push()

    def push(self) -> None:
        if self.mirror:
            self.mirror.push()

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        self._begin()
        try:
            self.push()  # So that a mirror that cannot be written shows before the first step.
            yield
        except Preempted as stop:
            self._end("preempted", f"Stopped by {stop.signal}")
            self.push()
            raise
        except BaseException as error:
            message = str(error) if isinstance(error, ExpkitError) else f"{type(error).__name__}: {error}"
            log.error("%s", message, exc_info=not isinstance(error, ExpkitError), extra={"file_only": True})
            with contextlib.suppress(OSError):  # A full disk may be the very cause.
                self._end("failed", message[-2000:])
            raise

    def _begin(self) -> None:
        run, session, record = self.run, self.session, self.record
        if not self._rehearsal:
            console.log_to_file(run.logs / "train.log")
        atomic.recover(run.checkpoints)
        for file in (run.record, run.metrics, run.config, run.operative_config):
            atomic.recover(run.path, file.name)
        changes = settings.changes(record.settings, session.spec.settings) if record.attempts else []
        changes += [change for change in self._changes if change not in changes]
        details = {**provenance.describe(session.spec.modules), **session.describe()}
        self._announce(changes, details)
        record.begin_attempt(
            self.step,
            {**details, "changes": [_as_json(change) for change in changes], "parent": self.loop and self.loop.parent},
        )
        record.total_steps = session.budget.total_steps
        resume.clear_the_way(run, self.step, self._damaged, diverges=self._goes_back or bool(self._changes))
        record.settings = session.spec.settings
        self._write_configs()
        record.write(run)

    def _write_configs(self) -> None:
        run, spec = self.run, self.session.spec
        # A request made from the stored config has every default spelt out, and would hide what was asked for.
        if spec.origin != run.operative_config.resolve() or self.record.attempts[-1]["changes"]:
            atomic.write_text(run.config, spec.text(defaults=False))
        atomic.write_text(run.operative_config, spec.text(defaults=True))

    def _announce(self, changes: list[Change], details: dict[str, Any]) -> None:
        session = self.session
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
        if details["modules_at_launch"] not in (None, details["modules"]):
            log.warning("The code of %s has been edited since this run was launched.", ", ".join(details["modules"]))
        earlier = self.record.attempts[-1] if self.step else details
        for key in ("threads", "replicas", "onednn", "versions", "modules"):
            old, new = earlier.get(key), details[key]
            if old != new:
                if key == "versions" and old:
                    old, new = (dict(sorted(a.items() - b.items(), key=str)) for a, b in ((old, new), (new, old)))
                log.warning(
                    "The last attempt had other %s (%s, now %s), so results may differ from an uninterrupted run's.",
                    *("code in its modules" if key == "modules" else key, old, new),
                )

    def _end(self, status: Status, message: str | None = None) -> None:
        self.record.end_attempt(status, message)
        self.record.write(self.run)


def _as_json(change: Change) -> dict[str, str | None]:
    return {"key": change.key, "old": change.old, "new": change.new, "role": change.role.name.lower()}
