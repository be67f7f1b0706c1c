"""`--mode=status`: where each run stands, and why. It changes nothing."""

from __future__ import annotations

import collections
import datetime
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from expkit.engines import slurm
from expkit.errors import UsageError
from expkit.jobs import scores
from expkit.runs import checkpoints, finding, history, leaks
from expkit.runs.directory import RunDirectory
from expkit.runs.marks import Marks
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runs.sweep import Entry, StudyRecord, SweepRecord
from expkit.runtime import console

if TYPE_CHECKING:
    from expkit.studies.plan import Plan
    from expkit.studies.stage import Node

DONE, RUNNING, FAILED, WAITING, TO_DO = STATES = "done", "running", "failed", "waiting", "to do"


class Row(NamedTuple):
    name: str
    state: str
    reason: str = ""
    run: RunDirectory | None = None


def of_plan(plan: Plan) -> Result:
    """Compares the gin files, the code and the data as they are now with the directory."""
    jobs, rows = slurm.queued(plan.folder), []
    for stage in plan.stages:
        rows += [_of_node(node, jobs)._replace(run=node.run) for node in (*stage.nodes, *stage.dropped)]
        ledger, planned = stage.ledger, {node.trial.name for node in (*stage.nodes, *stage.dropped)}
        for entry in ledger.record.trials.values():  # A search's trials that ended without a score.
            if stage.search and entry.search == stage.search.database and entry.outcome and entry.name not in planned:
                run = ledger.run(entry.name)
                rows.append(Row(stage.qualified(entry.name), *_on_record(run, entry, jobs), run))
        if not stage.is_planned:
            rows.append(Row(stage.name, WAITING, f"its runs depend on the results of {' and '.join(stage.awaited())}"))
        elif stage.search and stage.search.undrawn:
            rows.append(Row(stage.name or "search", TO_DO, f"{stage.search.undrawn} trial(s) are still to be drawn"))
    counts = show(rows)
    for doubt in dict.fromkeys(doubt for stage in plan.stages for doubt in stage.ledger.doubts):
        console.show(f"Not verified: {doubt}")
    return counts


def _of_node(node: Node, jobs: Mapping[str, str]) -> Row:
    if node.state in ("done", "unscored"):
        return Row(node.name, DONE, _caveats(node.run))
    if node.state == "pruned":
        return Row(node.name, DONE, _pruned(Record.read(node.run)))
    if node.state == "paused":
        return Row(node.name, WAITING, "for the other trials to reach its rung")
    ledger = node.stage.ledger
    state, reason = _on_record(node.run, ledger.record.trials.get(node.trial.name), jobs)
    if state in (RUNNING, FAILED, WAITING):
        return Row(node.name, state, reason)
    reason = ledger.reason(node.trial)
    if parent := next((parent for parent in node.parents if not parent.is_done), None):
        return Row(node.name, WAITING, f"for {parent.name}; {reason}")
    return Row(node.name, TO_DO, reason)


def of_run(run: RunDirectory, is_finished: Callable[[], bool]) -> Result:
    """`is_finished` compares a single run's config, code and data with its directory, and raises if they conflict."""
    state, reason = _on_record(run, None, {})
    try:
        if not is_finished() and state == DONE:
            state, reason = TO_DO, "its evaluation or its operating settings have changed, or it has no result"
    except UsageError as refusal:
        state, reason = TO_DO, " ".join(str(refusal).split())
    return show([Row(run.path.name, state, reason, run)])


def of_directory(folder: RunDirectory) -> Result:
    """Reads the runs, sweeps and studies in a folder as their last commands have planned them, without TensorFlow."""
    rows = []
    for unit in finding.units(folder):
        below = "" if unit.path == folder.path else f"{unit.path.relative_to(folder.path)}/"
        for row in _recorded(unit):
            rows.append(row._replace(name=below[:-1] if below and unit.exists() else below + row.name))
    counts = show(rows)
    console.show("To compare that with your gin files, code and data as they are now, add --gin_file.")
    return counts


def _recorded(folder: RunDirectory) -> Iterator[Row]:
    if folder.exists():
        yield Row(folder.path.name, *_on_record(folder, None, {}), folder)
        return
    study, jobs = StudyRecord.read(folder) if folder.study.exists() else StudyRecord(stages=[""]), slurm.queued(folder)
    for stage in (RunDirectory(folder.path / name) for name in study.stages):
        for entry in SweepRecord.read(stage).current() if stage.sweep.exists() else ():
            run = RunDirectory(stage.path / entry.name)
            state, reason = _on_record(run, entry, jobs)
            parents = (RunDirectory(path) for path in entry.parents.values()) if state == TO_DO else ()
            if awaited := next((own for own in parents if _on_record(own, None, {})[0] != DONE), None):
                state, reason = WAITING, f"for {'/'.join(awaited.path.parts[-2:])}"
            yield Row(str(run.path.relative_to(folder.path)), state, reason, run)
    yield from (Row(name, WAITING, "some of its runs depend on results to come") for name in study.unplanned)


def _on_record(run: RunDirectory, entry: Entry | None, jobs: Mapping[str, str]) -> tuple[str, str]:
    record, job = Record.read(run) if run.exists() else None, entry and entry.job
    if run.has_trainer() or jobs.get(job or "") == "RUNNING":
        return RUNNING, _progress(run, record) if record else ""
    if job in jobs:
        return WAITING, f"in Slurm's queue, as job {job}"
    if entry and entry.outcome == "pruned":
        return DONE, _pruned(record) if record else "pruned"
    if run.timed_out.exists() and not (record and record.status == "completed"):
        return FAILED, run.timed_out.read_text()
    if (record and record.status == "failed") or (entry and entry.outcome == "failed"):
        return FAILED, ((record and record.message) or f"see {run.logs}").strip().partition("\n")[0]
    if not record:
        return TO_DO, "it is new"
    return (DONE, _caveats(run)) if record.status == "completed" else (TO_DO, record.progress())


def _progress(run: RunDirectory, record: Record) -> str:
    """Gives the latest logged step and score. The time left assumes the speed of this attempt so far."""
    log = run.draft / run.metrics.name if record.is_job else run.metrics
    rows = (
        scores.curves(run.draft, {})
        if record.is_job and log.exists()
        else {own.pop("step"): own for own in history.read(run)}
    )
    step, attempt = max([record.step, *rows]), record.attempts[-1]
    parts = (
        [f"step {step}" + (f" of {record.total_steps}" if record.total_steps else "")]
        if step or not record.is_job
        else []
    )
    values = {name: value for row in rows.values() for name, value in row.items() if value is not None}
    named = (name for name in console.headline(values) if name.startswith("eval/") and not leaks.is_count(name))
    if name := next(named, "train/total_loss" if "train/total_loss" in values else next(iter(values), "")):
        parts.append(f"{name} {console.number(values[name])}")
    if attempt["first_step"] < step < record.total_steps and record.status == "running" and log.exists():
        spent = log.stat().st_mtime - datetime.datetime.fromisoformat(attempt["started"]).timestamp()
        left = (record.total_steps - step) * spent / (step - attempt["first_step"]) - (
            time.time() - log.stat().st_mtime
        )
        parts.append(f"about {datetime.timedelta(seconds=round(max(0, left)))} left")
    return ", ".join(parts)


def _pruned(record: Record) -> str:
    return f"pruned at step {record.step} of {record.total_steps}"


def _caveats(run: RunDirectory) -> str:
    """Says what a reader of a finished run's result must know."""
    record, results = Record.read(run), Results(run)
    mixed = [f"Mixed history: {change}" for change in record.history()]
    doubts = [f"Not verified: {doubt}" for doubt in results.doubts(record.step, record)]
    notes = leaks.notes(results.read(record.step)) if results.path(record.step).exists() else []
    lost = [checkpoints.LOST] if checkpoints.lacks_latest(run, record) else []
    return " ".join([*lost, *mixed, *record.accepted(), *doubts, *(notes if notes and results.current(record) else [])])


def show(rows: list[Row]) -> Result:
    """Prints the rows, and returns how many have each state."""
    counts = collections.Counter(row.state for row in rows)
    remarks = {row.name: [row.reason, str(Marks.read(row.run)) if row.run else ""] for row in rows}
    lines = {row.name: f"{row.state:<7}  {'  '.join(filter(None, remarks[row.name]))}".rstrip() for row in rows}
    total = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]) or "There are no runs yet"
    console.show(f"{console.columns(lines)}\n{total}.")
    return {state: counts[state] for state in STATES}
