"""Finds the checkpoint from which a trainer picks up, and sets aside what training on from it would contradict."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from expkit.config.settings import Change
from expkit.data import DataInfo
from expkit.errors import RunError, UsageError
from expkit.parameters import Role
from expkit.runs import checkpoints, origin, set_aside
from expkit.runs.continuing import LENGTH_SETTINGS
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.session.checkpoint import Checkpoint, Damaged
from expkit.session.session import Session

log = logging.getLogger(__name__)

_NOTABLE_JUMP = 1.1


def read_checkpoint(run: RunDirectory, record: Record, choice: str | None) -> tuple[Checkpoint | None, list[Path]]:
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


def data_changes(old: DataInfo, new: DataInfo) -> list[Change]:
    if old.class_names != new.class_names and set(old.class_names) == set(new.class_names):
        raise UsageError("The classes of the training data are in another order than in the checkpoint.")
    before, after = (f"{data.examples:,} examples, fingerprint {data.fingerprint or 'none'}" for data in (old, new))
    return [] if before == after else [Change("training data", before, after, Role.TRAINING)]


def hardware_changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    """Compares two `Session.hardware_choices`."""
    return [
        Change(f"{key} in effect", str(old[key]), str(new[key]), Role.TRAINING)
        for key in old
        if old[key] != new.get(key, old[key])
    ]


def rate_jump(session: Session, checkpoint: Checkpoint, changes: Sequence[Change]) -> str:
    """Describes how a new length of the run moves the schedule's learning rate at the checkpoint, if it does."""
    state, step = checkpoint.state, checkpoint.step
    last, base = state["logs"].get("learning_rate"), state["choices"]["rate"]
    if last is None or not any(
        change.key.startswith(LENGTH_SETTINGS) or origin.is_data(change.key) for change in changes
    ):
        return ""
    # With the earlier base rate, so that a change to that does not count as a jump.
    same_step = float(session.experiment.schedule(base, session.budget)(tf.constant(step - 1, tf.int64)))
    low, high = sorted((last, same_step * state["rate_scale"]))
    if high <= low * _NOTABLE_JUMP:
        return ""
    schedule = session.experiment.schedule(session.learning_rate, session.budget)
    following = float(schedule(tf.constant(step, tf.int64))) * state["rate_scale"]
    return (
        f"The schedule depends on the length of the run, so at step {step} the learning rate jumps from {last:.3g} to "
        f"{following:.3g}. The result will differ from that of a run of {session.budget.total_steps:,} steps. For such "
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
