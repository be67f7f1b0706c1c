"""Reads one run directory, which may be in use, damaged or read-only. It creates nothing there."""

import ast
import collections
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np

from expkit.config.settings import Settings
from expkit.errors import ExpkitError
from expkit.report.run import Curve, Goal, Point, Run
from expkit.runs import directions, leaks, origin, score_names
from expkit.runs.directory import MAIN, RunDirectory
from expkit.runs.marks import Marks
from expkit.runs.record import Record, Status
from expkit.runs.results import Results, Standing
from expkit.runs.sweep import FOLD, SEED, Entry

# What reading raises for a file that cannot be opened or parsed, or that holds JSON of another shape.
DAMAGE = (ExpkitError, OSError, ValueError, TypeError, LookupError, AttributeError, SyntaxError, OverflowError)

_NUMBERS = {int, float, type(None)}
_LOG_TAIL, _LONGEST_CAUSE = 8000, 500
_ERROR = re.compile(r"^[\w.]*(error|exception):", re.MULTILINE | re.IGNORECASE)
_KEEP_BEST = "action.keep_best.metric"

Rows = dict[int, dict[str, float | None]]


def fill(run: Run, folder: RunDirectory, entry: Entry | None = None) -> Run:
    """Completes `run` from its directory and its sweep's entry. What is damaged shows in its status and notes."""
    faults: list[str] = []
    run.path = folder.path

    @contextlib.contextmanager
    def reading(path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # It is yet to be written, or has just been set aside.
        except DAMAGE as error:
            faults.append(explain(path, error))

    rows: Rows = {}
    record: Record | None = None
    with reading(folder.record):
        has_logged = folder.metrics.exists()  # Asked first, since a trainer writes its record before it logs.
        if has_logged and not folder.exists():
            faults.append(f"{folder.record.name} is missing.")
        record = _take_record(run, folder)
        evaluation = Results(folder).evaluation() or {}
        run.data |= {key: entry["value"] for key, entry in evaluation.items() if origin.is_data(key)}
        run.sources |= _sources(evaluation)
        run.is_verified = not record.training.doubts()
        run.test_splits = origin.sets_of(evaluation)
        run.directions = directions.read(folder)
    with reading(folder.metrics):
        _add_history(rows, folder, may_be_torn=run.status != "completed")
    evaluated: list[tuple[Results, int]] = []
    with reading(folder.path):
        evaluated = [(results, step) for results in Results.all(folder) for step in results.steps()]
    for results, step in evaluated:
        with reading(results.path(step)):
            scores = _checked(results.read(step))
            del scores["global_step"]
            if record and record.is_job:
                scores = score_names.all_in_full(scores)
            standing = results.standing(step, record) if record else Standing.UNVERIFIED
            if standing is Standing.STALE:
                run.notes.append(f"{results.path(step).name} is from other weights or data, and is left out.")
                continue
            run.is_verified &= standing is Standing.CURRENT
            prefix = "" if results.name == MAIN else f"{results.name}:"
            if prefix:
                run.test_splits |= {
                    prefix + name: own for name, own in origin.sets_of(results.evaluation() or {}).items()
                }
            rows[step] = rows.get(step, {}) | {prefix + metric: value for metric, value in scores.items()}
    with reading(folder.metrics):
        _take_rows(run, rows)
    run.notes += leaks.notes({name: last.value for name, last in run.last.items() if last.step == run.step})

    with reading(folder.marks):
        run.marks = Marks.read(folder)
    if entry:
        _hide_what_the_entry_shows(run, entry)
    scored = {step for results, step in evaluated if results.name == MAIN}
    # A sweep's entry is out of date if the trial has since been run by itself.
    has_recovered = run.status == "running" or (run.status == "completed" and run.step in scored)
    if entry and entry.outcome == "pruned":
        run.status, run.notes = "pruned", []
    elif folder.timed_out.exists() and not has_recovered:
        run.status, run.notes = "timed out", ["It took longer than sweep.timeout."]
    elif entry and entry.outcome == "failed" and not has_recovered:
        run.status = "failed"
    if run.status == "failed":
        with reading(folder.logs):
            _take_log(run, folder, record)
        run.cause = run.cause or _silent_exit(entry.code if entry else None)
        run.notes = list(dict.fromkeys([run.cause, *run.notes]))
    if faults:
        run.status = "damaged"
        run.notes += faults
    return run


def _take_log(run: Run, folder: RunDirectory, record: Record | None) -> None:
    """A trial that failed before or after training has its error only in what it printed."""
    in_training = bool(record and record.status == "failed")
    file = folder.logs / ("train.log" if in_training else "console.log")
    if record and record.is_job:
        file = folder.command_log if folder.command_log.exists() else folder.logs / "console.log"
    run.log = file.relative_to(folder.path).as_posix() if file.exists() else ""
    if in_training:
        run.error = str((record and record.message) or "")
        run.cause = _gist(run.error)
    elif run.log:
        with file.open("rb") as log:
            log.seek(max(0, file.stat().st_size - _LOG_TAIL))
            run.error = log.read().decode(errors="replace").strip()
        errors = list(_ERROR.finditer(run.error))
        run.cause = _gist(run.error[errors[-1].start() :] if errors else run.error.rpartition("\n")[2])[:_LONGEST_CAUSE]


def _silent_exit(code: int | None) -> str:
    if code and (code < 0 or code > 128):
        return f"Signal {-code if code < 0 else code - 128} ended it. If that is 9, it may have run out of memory."
    return f"It exited with {code or 'an error'}, and has left no message."


def _gist(message: str) -> str:
    """The first line says what kind of error it is. In TensorFlow's errors, the cause is near the end."""
    first, *rest = [line.strip() for line in message.strip().splitlines() if line.strip()] or [""]
    causes = [line for line in rest if not line.startswith(("[[", "File "))]
    return f"{first} ... {causes[-1]}" if causes else first


def _hide_what_the_entry_shows(run: Run, entry: Entry) -> None:
    """A parent's directory and the fold differ between the repeats of a setting, and the swept values name both."""
    run.has_planned_parents = bool(entry.parents)
    run.won, run.won_in = tuple(entry.won), entry.won_in
    run.parent_stages = (*(Path(path).parent.name for path in entry.parents.values()), *filter(None, [entry.won_in]))
    starts = {(repr(path), repr(f"{path}/output")[:-1]): Path(path).parent.name for path in entry.parents.values()}
    shown = {
        key: repr(stage)
        for start, stage in starts.items()
        for key, s in run.settings.items()
        if s["value"].startswith(start)
    }
    run.sources = {
        key: own
        for key, own in run.sources.items()
        if origin.is_parent(own) or own.get("place", {}).get("setting") not in shown
    }
    run.settings = {
        key: {**setting, "value": shown.get(key, setting["value"])}
        for key, setting in run.settings.items()
        if not (FOLD in entry.settings and key.endswith("dataset.cross_validation.fold"))
    }


def explain(path: Path, error: Exception) -> str:
    """Returns a sentence that names the file without its folder, since reports are passed on."""
    if isinstance(error, ExpkitError):
        return str(error).replace(str(path), path.name).rstrip(".") + "."
    if isinstance(error, OSError):
        return f"{path.name} cannot be read: {error.strerror}."
    return f"{path.name} is damaged: {error if isinstance(error, ValueError) else 'its contents have another shape'}."


def _take_record(run: Run, folder: RunDirectory) -> Record:
    record, killed = Record.read(folder), False
    if record.status == "running" and not folder.has_trainer():
        record = Record.read(folder)  # The trainer may have ended, or another begun, since the first look.
        killed = record.status == "running" and not folder.has_trainer()
    if record.status not in get_args(Status) or not record.attempts:
        raise ValueError("it has no status")
    if not all(isinstance(s["value"], str) and "role" in s and "default" in s for s in record.settings.values()):
        raise ValueError("a setting is not text")

    run.step, run.total_steps, run.id = int(record.step), int(record.total_steps), str(record.id)
    run.status, run.settings = "killed" if killed else record.status, record.settings
    run.is_job = record.is_job
    if record.is_job:  # Its seed repeats a setting as an experiment's does.
        run.settings = {SEED if key == "Job.seed" else key: setting for key, setting in record.settings.items()}
    if record.message:
        run.notes.append(_gist(record.message))
    run.attempts = record.attempts
    for key in filter(lambda key: key.endswith(_KEEP_BEST), record.settings):
        keys = key, key.removesuffix("metric") + "direction"
        metric, direction = (str(ast.literal_eval(record.settings[key]["value"]) or "") for key in keys)
        run.goals.append(Goal(metric, direction, "keep_best"))

    fresh = max((place for place, attempt in enumerate(record.attempts) if not attempt["first_step"]), default=0)
    # A resume from the checkpoint of step 0 does not load the parent again.
    first = next((a for a in record.attempts[fresh::-1] if a.get("parent") or a.get("changes")), {})
    run.parent = dict(first.get("parent") or {}) or None
    _take_origin(run, record)
    return record


def _take_origin(run: Run, record: Record) -> None:
    training = record.training
    if record.status == "completed":
        training = training.at(record.step)
    run.changes = tuple((int(change["step"]), str(change["key"]), str(change["old"])) for change in training.changes)
    run.notes += [*training.history(), *record.accepted()]
    run.code = str((record.attempts[-1].get("git") or {}).get("commit", ""))
    run.sources = _sources(training.inputs)
    run.data = {key: setting["value"] for key, setting in training.inputs.items() if origin.is_data(key)}


def _sources(inputs: Settings) -> Settings:
    known = {key: entry for key, entry in inputs.items() if entry["value"] != origin.NOT_COMPARED}
    return {key: entry for key, entry in known.items() if origin.is_code(key)} | origin.files_of(known)


def _add_history(rows: Rows, folder: RunDirectory, may_be_torn: bool) -> None:
    """Adds every valid line, then raises if there were others. A running trainer's last line may be incomplete."""
    *lines, tail = folder.metrics.read_text("utf-8", errors="replace").split("\n")
    unsound = []
    for number, line in enumerate([*lines, tail] if tail else lines, 1):
        try:
            row = _checked(json.loads(line))
            rows[int(row.pop("step"))] = row
        except DAMAGE:
            if number <= len(lines) or not may_be_torn:
                unsound.append(number)
    if unsound:
        raise ValueError(f"line {unsound[0]} cannot be read")


def _checked(row: dict[str, Any]) -> dict[str, Any]:
    if not _NUMBERS.issuperset(map(type, row.values())):
        raise ValueError("a value is not a number")
    return row


def _take_rows(run: Run, rows: Rows) -> None:
    steps: dict[str, list[int]] = collections.defaultdict(list)
    for step in sorted(rows):
        for metric in rows[step]:
            steps[metric].append(step)
    goals = [
        goal._replace(direction=goal.direction or directions.of(goal.metric, run.directions) or "")
        for goal in run.goals
    ]
    run.goals = [goal.completed(steps) for goal in goals if goal.direction]
    watched = {goal.metric for goal in run.goals}
    for metric, own in steps.items():
        has_curve = metric.count("/") < 2 or metric in watched
        values = np.array([rows[step][metric] for step in (own if has_curve else own[-1:])], float)
        values[np.isinf(values)] = np.nan
        run.last[metric] = Point(own[-1], float(values[-1]))
        if has_curve:
            run.curves[metric] = Curve(np.array(own, np.int64), values)
    if rows and run.status != "completed":
        run.step = max(run.step or 0, *rows)
