"""Records the settings that a run may change without training: its evaluation, and what it keeps."""

import dataclasses
import logging
from collections.abc import Iterable

from expkit import actions
from expkit.config import settings, syntax
from expkit.config.settings import Change
from expkit.config.spec import Spec
from expkit.evaluation import reselect_best
from expkit.evaluation.evaluator import Evaluator
from expkit.parameters import Role
from expkit.runs import checkpoints, code_inputs, configs, continuing, origin, set_aside
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results, Standing
from expkit.session.checkpoint import Checkpoint
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.session.session import Session
from expkit.storage import atomic

log = logging.getLogger(__name__)

_RETENTION = ("Experiment.keep_checkpoints", "Experiment.keep_for_watchers")


def apply(
    run: RunDirectory,
    provenance: Provenance,
    devices: Devices,
    record: Record,
    last: Checkpoint,
    has_evaluation_data: bool,
) -> None:
    """Applies and records the command's settings in a finished run, whose weights they do not affect."""
    spec, experiment = provenance.spec, provenance.experiment
    changes = settings.changes(record.settings, spec.settings)
    is_edited = _adopt_code(run, record, provenance)
    earlier = Results(run).evaluation() if has_evaluation_data else None
    is_other = earlier is not None and origin.differences(earlier, origin.for_evaluation(provenance.evaluation_inputs))
    # The stored config needs to know which arguments the components pass to each other.
    if changes or is_edited or is_other:
        session = Session.restored(provenance, devices, last)
        if is_other and session.datasets.evaluation and devices.workers.count == 1:
            Evaluator(session.built, session.datasets).sample()  # If it is refused, the results stay in place.
    if has_evaluation_data:
        configured, is_new = actions.build(experiment), concerns_best(change.key for change in changes)
        if is_new:
            actions.require_no_test(configured, provenance.test_splits, is_new=True)
        adopt_evaluation(run, provenance, record)
        reselect_best.choose(run, provenance, record, configured, is_new, last.memory)
    if not (changes or is_edited):
        return
    for change in changes:
        log.info("Changed %s", change)
    if idle := [change.key for change in changes if change.new and not _still_applies(change)]:
        log.warning(
            "No step is left to train, so these are recorded but have no effect unless you add --restart: %s.",
            ", ".join(idle),
        )
    if changes:
        record.amend(changes)
    record.settings = spec.settings
    write_configs(run, spec, has_changed=True, with_code=code_inputs.KNOWN in record.training.inputs)
    record.write(run)
    if any(change.key in _RETENTION for change in changes):
        checkpoints.prune(run, experiment.keep_checkpoints, experiment.keep_for_watchers)


def _adopt_code(run: RunDirectory, record: Record, provenance: Provenance) -> bool:
    """Notes in `record` the edits to code that training does not reach, and returns whether there were any."""
    trained, now = record.training, provenance.config_inputs
    if code_inputs.KNOWN not in trained.inputs:
        return False
    adopted = {key: now[key] if "whole" in now.get(key, {}) else own for key, own in trained.inputs.items()}
    record.origin = dataclasses.replace(trained, inputs=origin.keeping_accepted(trained.inputs, adopted)).as_json()
    copy = syntax.stored_code(run.operative_config.read_text("utf-8"), run.operative_config)
    return bool(provenance.spec.code.files) and not (copy and copy.folder.name == provenance.spec.code.name)


def _still_applies(change: Change) -> bool:
    is_kept = change.key in (*_RETENTION, "Experiment.mirror") or concerns_best([change.key])
    is_move = origin.is_dataset_setting(change.key) and bool(continuing.PATH.search(change.new or ""))
    return change.role is not Role.OPERATING or is_kept or is_move


def concerns_best(keys: Iterable[str]) -> bool:
    return any("action.keep_best" in key for key in keys)


def adopt_evaluation(run: RunDirectory, provenance: Provenance, record: Record) -> None:
    """Makes the command's evaluation the run's own. `record` still has the earlier settings."""
    results = Results(run)
    evaluation = origin.for_evaluation(provenance.evaluation_inputs)
    # A watcher holds the lock for a whole evaluation, so take it only if results must be set aside.
    is_stale = any(results.standing(step, record) is Standing.STALE for step in results.steps()[-1:])
    if is_stale or evaluation != results.evaluation():
        with results.lock():
            set_aside.other_evaluations(results, evaluation, record)


def write_configs(run: RunDirectory, spec: Spec, has_changed: bool, with_code: bool = True) -> None:
    """Without `with_code`, the configs do not claim that today's code is the run's."""
    if with_code:
        configs.keep_code(spec.code, run)
    # A request made from the stored config has every default spelt out, and would hide what was asked for.
    is_request = spec.origin != run.operative_config.resolve() or has_changed or not run.config.exists()
    for path, defaults in [*([(run.config, False)] if is_request else []), (run.operative_config, True)]:
        atomic.write_text(path, configs.text(spec, defaults) if with_code else spec.text(defaults))
