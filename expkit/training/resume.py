"""Decides where a trainer picks up, and whether it may."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from expkit.config import settings
from expkit.config.settings import Change, Settings
from expkit.config.spec import Spec
from expkit.data import DataInfo
from expkit.errors import RunError, UsageError
from expkit.parameters import Role
from expkit.runs import checkpoints, origin, set_aside
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.session.checkpoint import Checkpoint, Damaged
from expkit.session.files import Files
from expkit.session.session import Session

if TYPE_CHECKING:
    from expkit.commands.request import Request

log = logging.getLogger(__name__)

_LENGTH = tuple(f"Experiment.{name}" for name in ("train_steps", "train_epochs", "steps_per_epoch", "batch_size"))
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


def weighty_changes(record: Record, spec: Spec) -> list[Change]:
    """Returns the changes to the settings that would alter the weights."""
    return origin.differences(origin.for_training(record.settings), origin.for_training(spec.settings))


def accepted_changes(
    run: RunDirectory,
    record: Record,
    weights: Training,
    inputs: Settings,
    has_steps_left: bool,
    allowed: bool,
    advice: str = "",
) -> list[Change]:
    """Returns how `inputs` differ from what produced `weights`, and raises unless training may go on with them."""
    wanted = origin.for_training(inputs)
    changes = origin.differences(weights.inputs, wanted)
    if changes and not has_steps_left:
        raise no_steps_left(run, changes)
    if changes or record.status != "completed":
        # Skip changes that the latest attempt already accepted with --allow_changes.
        accepted = Training.of_run(record).inputs
        if origin.TRAINING_DATA not in accepted:
            accepted = {key: setting for key, setting in weights.inputs.items() if origin.is_data(key)} | accepted
        require_consent(run, origin.differences(accepted, wanted), allowed, advice)
    return changes


def is_finished(run: RunDirectory, spec: Spec, request: Request, data: Settings | None = None) -> bool:
    """Whether `request` would find nothing to do. Raises if it is sure to be refused. It builds and fetches nothing.

    Args:
        data: The inputs of the experiment's data, as far as they are known.
    """
    if request.restart:
        return False
    mirror = Mirror.of(spec, run)
    copy = mirror.record() if mirror and mirror.is_ahead() else None
    if not (copy or (run.exists() and checkpoints.steps(run))):
        return False
    record, inputs = copy or Record.read(run), origin.of_config(spec) | (data or {})
    weights = mirror.weights() if mirror and copy else Training.of_run(record).at(record.step)
    if not copy and origin.TRAINING_DATA not in weights.inputs:
        weights = dataclasses.replace(weights, inputs=weights.inputs | checkpoints.training_data(run))
    files = Files(spec)
    inputs |= files.recall(Results(run).evaluation()) | files.recall(weights.inputs)
    # The length in epochs is left to the trainer, which knows the number of examples and of replicas.
    keys = [change.key for change in origin.differences(weights.inputs, origin.for_training(inputs))]
    total = spec.root.arguments["train_steps"].value
    if total is None and not any(key.startswith(_LENGTH) or origin.is_data(key) for key in keys):
        total = record.total_steps
    has_steps_left = bool(request.checkpoint) or total is None or record.step < total
    if copy and not record.step:
        return False
    changes = accepted_changes(run, record, weights, inputs, has_steps_left, request.allow_changes)
    if copy or changes or request.checkpoint or record.status != "completed":
        return False
    results, evaluation = Results(run), origin.for_evaluation(inputs)
    on_record = set_aside.evaluation_on_record(results, record) or {}
    has_only_moved = all(change in moves(record, spec) for change in settings.changes(record.settings, spec.settings))
    if not has_only_moved or origin.differences(on_record, evaluation):
        return False
    has_data = any(map(origin.is_data, results.evaluation() or [origin.TRAINING_DATA]))
    wants_result = request.mode == "train_then_eval" and bool(spec.root.arguments["eval_data"].value) and has_data
    return not wants_result or bool(origin.result_of(results, record))


def moves(record: Record, spec: Spec) -> list[Change]:
    """Returns the changed paths of data and files, which are compared by what they lead to."""
    changes = settings.changes(record.settings, spec.settings)
    # TFDS's directory is an operating setting. Other such paths, as a mirror's, are no inputs.
    changes = [change for change in changes if change.role > Role.OPERATING or origin.is_dataset_setting(change.key)]
    return [change for change in changes if change.old and change.new and spec.settings[change.key].get("is_path")]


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


def require_consent(run: RunDirectory, changes: list[Change], allowed: bool, advice: str = "") -> None:
    if changes and not allowed:
        raise UsageError(
            _listed(run, changes)
            + "Add --allow_changes to resume with the new ones, add --restart to set the run aside and train from the "
            f"start, or choose another --run_dir.{advice}"
        )


def no_steps_left(run: RunDirectory, changes: Sequence[Change]) -> UsageError:
    return UsageError(
        _listed(run, changes)
        + "No step is left to train, so even with --allow_changes its results would not be those of the new ones. Add "
        "--restart to set the run aside and train from the start, or choose another --run_dir."
    )


def _listed(run: RunDirectory, changes: Sequence[Change]) -> str:
    return f"{run} was trained with other settings, data or code:\n" + "".join(f"  {change}\n" for change in changes)


def rate_jump(session: Session, checkpoint: Checkpoint, changes: Sequence[Change]) -> str:
    """Describes how a new length of the run moves the schedule's learning rate at the checkpoint, if it does."""
    state, step = checkpoint.state, checkpoint.step
    last, base = state["logs"].get("learning_rate"), state["choices"]["rate"]
    if last is None or not any(change.key.startswith(_LENGTH) or origin.is_data(change.key) for change in changes):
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
