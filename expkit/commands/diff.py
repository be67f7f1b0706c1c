"""`--mode=diff`: how two runs differ, or a run and the files as they are now."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from expkit.config.code import File
from expkit.config.settings import Settings
from expkit.config.spec import Spec
from expkit.jobs import command
from expkit.parameters import Role
from expkit.runs import environment, origin, provenance, stored_code
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runtime import console

if TYPE_CHECKING:
    from expkit.studies.plan import Plan

_SECTIONS = ("settings", "code", "data", "packages", "hardware", "scores")


@dataclasses.dataclass(frozen=True)
class Side:
    name: str
    inputs: Settings
    code: Mapping[str, File]
    packages: Mapping[str, str]
    hardware: Mapping[str, str] = dataclasses.field(default_factory=dict)
    scores: Result | None = None

    @classmethod
    def of_run(cls, run: RunDirectory) -> Side:
        run.require(" --mode=diff compares single runs, so name a trial's directory.")
        record, results = Record.read(run), Results(run)
        inputs = results.all_inputs()
        machine = environment.packages(record.attempts), environment.hardware(record.attempts)
        return cls(str(run), inputs, stored_code.of(run, inputs), *machine, results.current(record))

    @classmethod
    def of_files(cls, spec: Spec, data: Settings, stored: Side) -> Side:
        inputs = origin.of_config(spec) | Files(spec).recall(stored.inputs) | data
        script = command.script_of(spec).files
        return cls("your files", inputs, {**spec.code.files, **script}, provenance.installed_packages())


def of_runs(run: RunDirectory, other: RunDirectory) -> Result:
    return show(Side.of_run(run), Side.of_run(other))


def of_config(run: RunDirectory, spec: Spec, data: Settings) -> Result:
    stored = Side.of_run(run)
    return show(stored, Side.of_files(spec, data, stored))


def of_plan(plan: Plan, only: RunDirectory | None) -> Result:
    """Compares each run that would not stay as it is, or `only` that one, with the trial that takes its place."""
    counts = dict.fromkeys(_SECTIONS, 0)
    pairs = ((node, node.stage.ledger.earlier(node.trial)) for node in plan.nodes)
    chosen = [(node, run) for node, run in pairs if run and (run.path == only.path if only else not node.is_done)]
    for node, run in chosen:
        found = of_config(run, node.trial.spec, node.trial.data.inputs)
        counts = {name: count + int(found[name]) for name, count in counts.items()}
    if not chosen:
        console.show("No stored run would be replaced by a run of these files. --mode=status lists what is to do.")
    return dict(counts)


def show(old: Side, new: Side) -> Result:
    """Prints the differences, and returns how many each section has."""
    changes = origin.differences(old.inputs, new.inputs)
    files = origin.files_of(old.inputs | new.inputs)
    in_code = [change for change in changes if origin.is_code(change.key)]
    in_data = [change for change in changes if origin.is_data(change.key) or change.key in files]
    sections = {
        "settings": [
            f"{change}{'  (affects no result)' if change.role is Role.OPERATING else ''}"
            for change in changes
            if change not in (*in_code, *in_data)
        ],
        "code": list(map(str, in_code)),
        "data": list(map(str, in_data)),
        "packages": _differing(old.packages, new.packages),
        "hardware": _differing(old.hardware, new.hardware),
        "scores": _scores(old.scores or {}, new.scores) if new.scores is not None else [],
    }
    # An edit that no run reaches is shown too, below the ones that count.
    shown = sections | {"code": [*sections["code"], *_unified(old.code, new.code)]}
    blocks = ["\n  ".join([f"\n{name.capitalize()}", *lines]) for name, lines in shown.items() if lines]
    console.show("\n".join([f"--- {old.name}", f"+++ {new.name}", *(blocks or ["\nThey do not differ."])]))
    return {name: len(lines) for name, lines in sections.items()}


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """What only one side has recorded is no difference."""
    return [f"{name}: {old[name]} -> {new[name]}" for name in old if new.get(name, old[name]) != old[name]]


def _scores(old: Result, new: Result) -> list[str]:
    lines = []
    for name in dict.fromkeys([*console.headline(old), *console.headline(new)]):
        if name in old and name in new and repr(old[name]) != repr(new[name]):
            before, after = console.number(old[name]), console.number(new[name])
            lines.append(f"{name}: {before} -> {after} ({new[name] - old[name]:+.3g})")
        elif (name in old) != (name in new):
            lines.append(
                f"{name}: {' -> '.join(console.number(own[name]) if name in own else 'none' for own in (old, new))}"
            )
    return lines


def _unified(old: Mapping[str, File], new: Mapping[str, File]) -> list[str]:
    lines: list[str] = []
    for name, file in sorted({**old, **new}.items()):
        texts = (own[name].content.decode(errors="replace").splitlines() if name in own else [] for own in (old, new))
        before, after = texts
        lines += difflib.unified_diff(before, after, f"a/{file.relative_path}", f"b/{file.relative_path}", lineterm="")
    return lines
