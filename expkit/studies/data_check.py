"""Describes the data of runs for a command that only starts other processes, such as a sweep.

Opening data can start TensorFlow's runtime, after which a process cannot fork. So a child process does it.
"""

from __future__ import annotations

import dataclasses
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from expkit import experiment, registry
from expkit.config import settings, spec, syntax
from expkit.config.settings import Settings
from expkit.config.spec import Spec
from expkit.config.statements import StoredCode
from expkit.data import splits
from expkit.errors import RunError
from expkit.launch import processes
from expkit.runs import origin
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.record import DividedBy, Record
from expkit.runtime import console, signals, startup
from expkit.session.sources import Sources

if TYPE_CHECKING:
    from expkit.commands.request import Request


class Data(NamedTuple):
    """The inputs of an experiment's data, and why some are unknown."""

    inputs: Settings
    doubts: list[str]


def of_finished(runs: Sequence[tuple[RunDirectory, Spec]], request: Request) -> list[Data]:
    """Describes the data that each config names, if its run is complete or the data's path has changed.

    Other runs are checked by their trainers.
    """
    records = [None if request.restart else _record_if_due(run, checked) for run, checked in runs]
    due = [(checked, record) for (_, checked), record in zip(runs, records, strict=True) if record]
    keys = [f"{record.divided_by} {_key(checked)}" for checked, record in due]
    known = (
        _in_a_child({key: (one, record.divided_by) for key, (one, record) in zip(keys, due, strict=True)})
        if due
        else {}
    )
    found = map(known.__getitem__, keys)
    return [next(found) if record else Data({}, []) for record in records]


def _record_if_due(run: RunDirectory, checked: Spec) -> Record | None:
    mirror = Mirror.of(checked, run)
    record = mirror.record() if mirror and mirror.is_ahead() else Record.read(run) if run.exists() else None
    if not record:
        return None
    changes = settings.changes(record.settings, checked.settings)
    has_moved = any(origin.is_data_path(change.key, checked.settings) for change in changes)
    return record if record.status == "completed" or has_moved else None


def of_configs(specs: Sequence[Spec], divided_by: DividedBy, known: dict[str, Data] | None = None) -> list[Data]:
    """Describes the data of each config as a new run would read it, and opens what several have in common once.

    Args:
        known: What earlier calls have found. This one adds to it.
    """
    keys, known = [f"{divided_by} {_key(one)}" for one in specs], {} if known is None else known
    if distinct := {key: (checked, divided_by) for key, checked in zip(keys, specs, strict=True) if key not in known}:
        known |= _in_a_child(distinct)
    return [known[key] for key in keys]


def _in_a_child(distinct: dict[str, tuple[Spec, DividedBy]]) -> dict[str, Data]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "data.json")
        job = _Describe([(one.text(defaults=False), one.stored_code, rule) for one, rule in distinct.values()], output)
        child = processes.Child(job, {})
        try:
            while child.code is None:
                processes.wait([child], 0.5)
                signals.check()
        finally:
            child.kill()
        if child.code:
            raise RunError("The data could not be checked. The reason is above.")
        return {key: Data(*found) for key, found in zip(distinct, json.loads(output.read_bytes()), strict=True)}


def _key(checked: Spec) -> str:
    """Equal for configs with the same data. A user's own data set may draw from the global generators."""
    keys = checked.keys_behind("train_data", "eval_data", "reference_data")
    values = [(key, checked.settings[key]["value"]) for key in sorted(keys)]
    own = {selector for selector, part in registry.components().items() if not part.module.startswith("expkit")}
    if own.intersection(re.findall(r"@(?:[\w.]+/)*([\w.]+)", repr(values))):
        return repr([values, checked.settings["Experiment.seed"]["value"], checked.code.digests])
    return repr(values)


@dataclasses.dataclass(frozen=True)
class _Describe:
    configs: list[tuple[str, StoredCode | None, DividedBy]]
    output: Path

    def __call__(self) -> None:
        startup.load()
        found = []
        with console.muted():
            for text, code, divided_by in self.configs:
                splits.follow(divided_by)
                source = dataclasses.replace(syntax.read([], [text]), code=code)
                with spec.load(source, experiment.COMPONENT) as checked:
                    found.append(Sources(checked.root()).readable_inputs())
        self.output.write_text(json.dumps(found))
