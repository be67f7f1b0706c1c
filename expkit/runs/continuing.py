"""Decides whether a stored run is finished, and whether a command may continue it. It builds and trains nothing."""

import dataclasses
import logging
import re
from collections.abc import Sequence

from expkit.config import settings, syntax
from expkit.config.settings import Change, Settings
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.parameters import Role
from expkit.runs import checkpoints, origin, set_aside
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.mirror import Mirror
from expkit.runs.mirrored_folder import MirroredFolder
from expkit.runs.options import Options
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage import atomic

log = logging.getLogger(__name__)

LENGTH_SETTINGS = tuple(
    f"Experiment.{name}" for name in ("train_steps", "train_epochs", "steps_per_epoch", "batch_size")
)
PATH = re.compile(r"'/[^'\n]*'")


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
        accepted = record.training.inputs
        if origin.TRAINING_DATA not in accepted:
            accepted = {key: setting for key, setting in weights.inputs.items() if origin.is_data(key)} | accepted
        require_consent(run, origin.differences(accepted, wanted), allowed, advice)
    return changes


def is_finished(
    run: RunDirectory, spec: Spec, options: Options, data: Settings, files: Files | None = None, is_lost: bool = False
) -> bool:
    """Whether a command with `options` would find nothing to do. Raises if it is sure to be refused.

    Args:
        data: The inputs of the experiment's data, as far as they are known.
        is_lost: Its weights are known to be gone, and only its result is asked for.
    """
    if options.restart:
        return False
    mirror = Mirror.of(spec, run, lambda _: data)
    copy = mirror.record() if mirror and mirror.is_ahead() else None
    if not (copy or is_lost or (run.exists() and checkpoints.steps(run))):
        return False
    record, inputs = copy or Record.read(run), origin.of_config(spec) | data
    weights = mirror.weights() if mirror and copy else record.training.at(record.step)
    if not copy and origin.TRAINING_DATA not in weights.inputs:
        weights = dataclasses.replace(weights, inputs=weights.inputs | checkpoints.training_data(run))
    results, files = Results(run), files or Files(spec)
    stored_evaluation = results.evaluation()
    inputs |= files.recall(stored_evaluation) | files.recall(weights.inputs)
    # The length in epochs is left to the trainer, which knows the number of examples and of replicas.
    keys = [change.key for change in origin.differences(weights.inputs, origin.for_training(inputs))]
    total = spec.root.arguments["train_steps"].value
    if total is None and not any(key.startswith(LENGTH_SETTINGS) or origin.is_data(key) for key in keys):
        total = record.total_steps
    has_steps_left = bool(options.checkpoint) or total is None or record.step < total
    if copy and not record.step:
        return False
    changes = accepted_changes(run, record, weights, inputs, has_steps_left, options.allow_changes)
    if copy or changes or options.checkpoint or record.status != "completed":
        return False
    if not (is_lost or checkpoints.path(run, record.step).exists()):
        return False
    has_only_moved = all(change in moves(record, spec) for change in settings.changes(record.settings, spec.settings))
    if not has_only_moved or not has_same_evaluation(results, record, inputs):
        return False
    has_data = any(map(origin.is_data, stored_evaluation or [origin.TRAINING_DATA]))
    wants_result = options.mode == "train_then_eval" and bool(spec.root.arguments["eval_data"].value) and has_data
    return not wants_result or bool(results.current(record))


def has_same_evaluation(results: Results, record: Record, inputs: Settings) -> bool:
    """Whether the run's stored scores were made as `inputs` would make them."""
    on_record = results.evaluation() or set_aside.evaluation_on_record(results, record) or {}
    return not origin.differences(on_record, origin.for_evaluation(inputs))


def moves(record: Record, spec: Spec) -> list[Change]:
    """Returns the changed paths of data and files, which are compared by what they lead to."""
    changes = settings.changes(record.settings, spec.settings)
    # TFDS's directory is an operating setting. Other such paths, as a mirror's, are no inputs.
    changes = [change for change in changes if change.role > Role.OPERATING or origin.is_dataset_setting(change.key)]
    return [change for change in changes if change.old and change.new and spec.settings[change.key].get("is_path")]


def follow_move(run: RunDirectory, spec: Spec) -> None:
    """Writes the new paths into the configs of a run for which `is_finished` holds. It builds nothing."""
    if not moves(Record.read(run), spec):
        return
    with run.locked():
        record = Record.read(run)
        changes = moves(record, spec)
        renamed: dict[str, str] = {}
        for change in changes:
            renamed.update(zip(PATH.findall(change.old or ""), PATH.findall(change.new or ""), strict=False))
        written = [line for line in spec.text(defaults=False).split("\n") if line.startswith("import ")]
        imports = {line.partition(f"  {syntax.FOUND_IN}")[0]: line for line in written}
        for config in (run.config, run.operative_config):
            text = PATH.sub(lambda old: renamed.get(old[0], old[0]), config.read_text("utf-8"))
            lines = [imports.get(line.partition(f"  {syntax.FOUND_IN}")[0], line) for line in text.split("\n")]
            atomic.write_text(config, "\n".join(lines))
        record.amend(changes)
        record.settings = spec.settings
        record.write(run)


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


def restart(run: RunDirectory, *mirrors: MirroredFolder | None) -> None:
    """Sets a run or sweep aside, so that it trains from the start. The caller holds the trainer's lock."""
    # The mirrors come first, or the next start would fetch the old run again.
    for mirror in filter(None, mirrors):
        mirror.set_aside()
    if folder := set_aside.everything(run, "restart", copied=[run.code]):
        log.warning("Starting again. What was here is now in %s.", folder)
