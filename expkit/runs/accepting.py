"""Keeps a run current across an edit of its code or files that the user has called harmless."""

from expkit.config.settings import Change, Settings
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.runs import best, configs, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.mirror import Mirror
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage import atomic


def accept(run: RunDirectory, spec: Spec, data: Settings) -> list[Change]:
    """Records the present code and files beside the run's own, and returns how they differ.

    Raises `UsageError` if its training settings, its data or a parent have changed, which no edit of code explains.
    """
    with run.locked():
        record, results, files = Record.read(run), Results(run), Files(spec)
        trained, evaluation = record.training.inputs, results.evaluation() or {}
        now = origin.of_config(spec) | data | files.recall(evaluation) | files.recall(trained)
        edits = origin.differences(trained, origin.for_training(now))
        if others := [change for change in edits if not _is_edit(change.key, trained | now)]:
            raise UsageError(f"--mode=accept takes edits of code and files, and there is more: {others[0]}")
        scored = origin.differences(evaluation, origin.for_evaluation(now)) if evaluation else []
        edits += [change for change in scored if _is_edit(change.key, evaluation | now) and change not in edits]
        if not edits:
            return []
        configs.keep_code(spec.code, run)
        if evaluation:
            results.set_evaluation(origin.with_accepted(evaluation, origin.for_evaluation(now), edits))
        if (chosen_by := run.best / best.ORIGIN).exists():
            stored = atomic.read_json(chosen_by)
            atomic.write_json(chosen_by, origin.with_accepted(stored, {k: now[k] for k in now if k in stored}, edits))
        # The record comes last, so that after a kill the same command finds the edits again.
        record.origin = record.training.as_json() | {
            "inputs": origin.with_accepted(trained, origin.for_training(now), edits)
        }
        record.amend(edits, accepted_code=spec.code.name)
        record.write(run)
        if mirror := Mirror.of(spec, run):
            mirror.push()
    return edits


def _is_edit(key: str, inputs: Settings) -> bool:
    return origin.is_code(key) or ("place" in inputs[key] and not origin.is_parent(inputs[key]))
