"""Where a run stands when a trainer starts, locally or in its mirror, and how the command differs from that."""

from pathlib import Path

from expkit.config.settings import Change, Settings
from expkit.data import splits
from expkit.errors import RunError
from expkit.runs import checkpoints, continuing, origin, set_aside, sweep
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.session.checkpoint import Checkpoint
from expkit.session.session import Session
from expkit.training import resume


class State:
    """Reads the run, and raises if the command may not go on with it. It changes nothing until `take_from_mirror`.

    Attributes:
        source: The run directory, or the hidden folder with the download of a mirror that is ahead of it.
        damaged: The checkpoints that were passed over.
        weights: What produced the checkpoint.
        changes: How the command's training settings, data and code differ from that.
        doubts: What could not be compared.
        rate_jump: A warning about the learning rate, if there is reason for one.
    """

    def __init__(
        self,
        session: Session,
        run: RunDirectory,
        mirror: Mirror | None,
        choice: str | None,
        allow_changes: bool,
        restart: bool,
    ) -> None:
        self._session, self._run, self._mirror, self._allow_changes = session, run, mirror, allow_changes
        self.source, self.record = run, Record()
        self.checkpoint: Checkpoint | None = None
        self.damaged: list[Path] = []
        self.doubts: list[str] = []
        self.has_evaluation_data, self.rate_jump = True, ""
        self._is_taken = restart
        set_aside.finish_moving(run)
        if not restart:
            self._read(choice)
        if not self.checkpoint:
            self.record.divided_by = sweep.division_for(run)
            splits.follow(self.record.divided_by)
        self.weights = self.checkpoint.training(self.record) if self.checkpoint else Training(self.record.id, {})
        self.changes: list[Change] = []
        if self.checkpoint:
            self.changes = self._compare(self.record, self.weights, self.checkpoint.step, self.checkpoint)
        elif self.record.attempts:  # Nothing was saved, but a best checkpoint may have been kept.
            self.changes = origin.differences(Training.of_run(self.record).inputs, origin.for_training(session.inputs))

    def _read(self, choice: str | None) -> None:
        copy = self._mirror.record() if self._mirror else None
        if not (self._mirror and self._mirror.is_ahead()):
            self.record = Record.read(self._run) if self._run.exists() else Record()
            can_fetch = bool(copy and copy.step and not choice)
            try:
                self.checkpoint, self.damaged = resume.read_checkpoint(self._run, self.record, choice)
                if not (can_fetch and self.damaged and copy and self.checkpoint and copy.step > self.checkpoint.step):
                    return
            except RunError:
                if not can_fetch:
                    raise
        assert self._mirror and copy
        if copy.step and not choice:  # So that a command which is refused downloads nothing.
            self._compare(copy, self._mirror.weights(), copy.step)
        self.source, self.record = self._mirror.download(), copy
        self.checkpoint, damaged = resume.read_checkpoint(self.source, copy, choice)
        self.damaged = [checkpoints.path(self._run, checkpoints.step_of(folder)) for folder in damaged]

    def _compare(self, record: Record, weights: Training, step: int, saved: Checkpoint | None = None) -> list[Change]:
        session = self._session
        splits.follow(record.divided_by)
        session.files.recall(weights.inputs)
        if saved:
            session.files.recall(Results(self.source).evaluation())
        inputs = self._readable_inputs(record, step)
        if not (changes := origin.differences(weights.inputs, origin.for_training(inputs))):
            return continuing.accepted_changes(self._run, record, weights, inputs, True, self._allow_changes)
        has_steps_left = step < session.budget.total_steps
        if saved and has_steps_left:
            self.rate_jump = resume.rate_jump(session, saved, changes)
        advice = f"\n{self.rate_jump}" if self.rate_jump else ""
        return continuing.accepted_changes(
            self._run, record, weights, inputs, has_steps_left, self._allow_changes, advice
        )

    def _readable_inputs(self, record: Record, step: int) -> Settings:
        """A finished run still prints its result once its data is gone, and says that it is not verified."""
        if record.status != "completed" or step != record.step:
            return self._session.inputs
        data, self.doubts = self._session.sources.readable_inputs()
        inputs = self._session.config_inputs | self._session.files.inputs() | data
        self.has_evaluation_data = not self.doubts or bool(origin.for_evaluation(data))
        self.doubts += self._session.files.doubts
        if not self.has_evaluation_data and origin.differences(*map(origin.for_evaluation, (record.settings, inputs))):
            self.has_evaluation_data = True
            return inputs | self._session.evaluation_inputs  # Other evaluation settings need their data.
        return inputs

    def take_from_mirror(self) -> None:
        """Puts the download in place, or else fetches the files that the run has lost. It does so once."""
        if self._mirror and not self._is_taken:
            self._is_taken = True
            if self.source is self._run:
                self._mirror.restore_lost_files()
            else:
                self._mirror.install()
                self.source = self._run
