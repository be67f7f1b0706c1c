"""Where a run stands when a trainer starts, locally or in its mirror, and how the command differs from that."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from expkit.config.settings import Change, Settings
from expkit.config.spec import Spec
from expkit.data import DataInfo, splits
from expkit.errors import RunError, UsageError
from expkit.optimizers.budget import Budget
from expkit.parameters import Role
from expkit.runs import checkpoints, continuing, origin, set_aside, sweep
from expkit.runs.continuing import LENGTH_SETTINGS
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.session.checkpoint import Checkpoint, Damaged
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance

log = logging.getLogger(__name__)

_NOTABLE_JUMP = 1.1


def mirror_of(spec: Spec, run: RunDirectory) -> Mirror | None:
    """Returns the run's mirror, which tells the copies of two projects with the same config apart by their data."""

    def data(record: Record) -> Settings:
        # Sources of its own, since the trainer's must not be opened under another run's division.
        splits.follow(record.divided_by)
        return Provenance.of(spec).sources.readable_inputs()[0]

    return Mirror.of(spec, run, data)


class ResumePoint:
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
        provenance: Provenance,
        devices: Devices,
        run: RunDirectory,
        mirror: Mirror | None,
        choice: str | None,
        allow_changes: bool,
        restart: bool,
    ) -> None:
        self._provenance, self._devices = provenance, devices
        self._run, self._mirror, self._allow_changes = run, mirror, allow_changes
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
            trained = self.record.training.inputs
            self.changes = origin.differences(trained, origin.for_training(provenance.inputs))

    def _read(self, choice: str | None) -> None:
        copy = self._mirror.record() if self._mirror else None
        if not (self._mirror and self._mirror.is_ahead()):
            self.record = Record.read(self._run) if self._run.exists() else Record()
            can_fetch = bool(copy and copy.step and not choice)
            try:
                self.checkpoint, self.damaged = _read_checkpoint(self._run, self.record, choice)
                if not (can_fetch and self.damaged and copy and self.checkpoint and copy.step > self.checkpoint.step):
                    return
            except RunError:
                if not can_fetch:
                    raise
        assert self._mirror and copy
        if copy.step and not choice:  # So that a command which is refused downloads nothing.
            self._compare(copy, self._mirror.weights(), copy.step)
        self.source, self.record = self._mirror.download(), copy
        self.checkpoint, damaged = _read_checkpoint(self.source, copy, choice)
        self.damaged = [checkpoints.path(self._run, checkpoints.step_of(folder)) for folder in damaged]

    def _compare(self, record: Record, weights: Training, step: int, saved: Checkpoint | None = None) -> list[Change]:
        provenance = self._provenance
        splits.follow(record.divided_by)
        provenance.files.recall(weights.inputs)
        if saved:
            provenance.files.recall(Results(self.source).evaluation())
        inputs = self._readable_inputs(record, step)
        if not (changes := origin.differences(weights.inputs, origin.for_training(inputs))):
            return continuing.accepted_changes(self._run, record, weights, inputs, True, self._allow_changes)
        budget = self._devices.budget(provenance.sources.training.info)
        has_steps_left = step < budget.total_steps
        if saved and has_steps_left:
            self.rate_jump = _rate_jump(self._devices, budget, saved, changes)
        advice = f"\n{self.rate_jump}" if self.rate_jump else ""
        return continuing.accepted_changes(
            self._run, record, weights, inputs, has_steps_left, self._allow_changes, advice
        )

    def _readable_inputs(self, record: Record, step: int) -> Settings:
        """A finished run still prints its result once its data is gone, and says that it is not verified."""
        if record.status != "completed" or step != record.step:
            return self._provenance.inputs
        data, self.doubts = self._provenance.sources.readable_inputs()
        inputs = self._provenance.config_inputs | self._provenance.files.inputs() | data
        self.has_evaluation_data = not self.doubts or bool(origin.for_evaluation(data))
        self.doubts += self._provenance.files.doubts
        if not self.has_evaluation_data and origin.differences(*map(origin.for_evaluation, (record.settings, inputs))):
            self.has_evaluation_data = True
            return inputs | self._provenance.evaluation_inputs  # Other evaluation settings need their data.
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


def _read_checkpoint(run: RunDirectory, record: Record, choice: str | None) -> tuple[Checkpoint | None, list[Path]]:
    """Returns the chosen checkpoint or else the newest sound one, and the damaged folders that were passed over."""
    if choice not in (None, "latest"):
        checkpoint = Checkpoint.read(checkpoints.find(run, str(choice)))
        if checkpoint.step not in checkpoints.steps(run):
            raise UsageError(
                f"Training cannot go back to step {checkpoint.step}: only its weights were kept, not its optimizer."
            )
        return Checkpoint.read(checkpoints.path(run, checkpoint.step)), []
    damaged: list[Path] = []
    for step in reversed(checkpoints.steps(run)):
        try:
            return Checkpoint.read(checkpoints.path(run, step)), damaged
        except Damaged as error:
            log.warning("%s\nFalling back to the checkpoint before it.", error)
            damaged.append(checkpoints.path(run, step))
    if damaged or record.step:
        raise RunError(
            f"{run} had reached step {record.step}, but has no sound checkpoint. Nothing was changed. Restore "
            f"{run.checkpoints} from a copy, or start again with --restart."
        )
    return None, []


def require_same_class_order(old: DataInfo, new: DataInfo) -> None:
    if old.class_names != new.class_names and set(old.class_names) == set(new.class_names):
        raise UsageError("The classes of the training data are in another order than in the checkpoint.")


def hardware_changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    """Compares two `Devices.choices`."""
    return [
        Change(f"{key} in effect", str(old[key]), str(new[key]), Role.TRAINING)
        for key in old
        if old[key] != new.get(key, old[key])
    ]


def _rate_jump(devices: Devices, budget: Budget, checkpoint: Checkpoint, changes: Sequence[Change]) -> str:
    """Describes how a new length of the run moves the schedule's learning rate at the checkpoint, if it does."""
    state, step = checkpoint.state, checkpoint.step
    last, base = state["logs"].get("learning_rate"), state["choices"]["rate"]
    if last is None or not any(
        change.key.startswith(LENGTH_SETTINGS) or origin.is_data(change.key) for change in changes
    ):
        return ""
    # With the earlier base rate, so that a change to that does not count as a jump.
    same_step = float(devices.experiment.schedule(base, budget)(tf.constant(step - 1, tf.int64)))
    low, high = sorted((last, same_step * state["rate_scale"]))
    if high <= low * _NOTABLE_JUMP:
        return ""
    schedule = devices.experiment.schedule(devices.learning_rate, budget)
    following = float(schedule(tf.constant(step, tf.int64))) * state["rate_scale"]
    return (
        f"The schedule depends on the length of the run, so at step {step} the learning rate jumps from {last:.3g} to "
        f"{following:.3g}. The result will differ from that of a run of {budget.total_steps:,} steps. For such "
        "a run, use --restart. For a smaller jump, go back with --checkpoint=STEP. To go on at a learning rate of your "
        "choice, set Experiment.schedule = @schedule.constant and Experiment.learning_rate."
    )


def clear_the_way(run: RunDirectory, step: int, damaged: list[Path], diverges: bool) -> None:
    """Sets aside what training on from `step` would contradict or overwrite."""
    if damaged:
        folder = set_aside.new_folder(run, "damaged")
        for path in damaged:
            set_aside.move(run, path, folder)
        log.warning("Resuming from step %d. What was damaged is now in %s.", step, folder)
    had_best = run.best.exists()
    if diverges and (aside := set_aside.after_step(run, step)):
        has_lost_best = had_best and not run.best.exists()
        lost_best = (
            " The best checkpoint was among it, and is chosen again from the earlier ones." if has_lost_best else ""
        )
        log.warning("Going back to step %d. What came later is now in %s.%s", step, aside, lost_best)
