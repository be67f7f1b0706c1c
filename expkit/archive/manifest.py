"""expkit.json: what an archive holds and claims."""

import dataclasses
import json
from typing import Any

from expkit.archive.cells import Cell
from expkit.config.settings import Settings

NAME, FORMAT_VERSION = "expkit.json", 1
PROJECT, RUNS = "project", "runs"


@dataclasses.dataclass(frozen=True)
class PackedRun:
    """`step` is its last. `inputs` has no path of the author's machine."""

    stage: str | None
    status: str
    step: int
    is_job: bool
    inputs: Settings
    packages: dict[str, str]
    hardware: dict[str, str]
    scores: dict[str, float | None]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Paths are relative to the archive's folder `PROJECT`.

    Attributes:
        name: The name of the folder that was packed, since a table may show it.
        report: The `report.` bindings that shape the table.
        data: For each file or folder that the runs read, the SHA-256 of every file, by what follows in its path.
        lineages: For each cell, the stages that it stems from.
        included: Which of 'data' and 'weights' it has.
        members: The SHA-256 of each other member.
    """

    name: str
    gin_files: list[str]
    bindings: list[str]
    python_path: list[str]
    report: str
    data: dict[str, dict[str, str]]
    runs: dict[str, PackedRun]
    cells: list[Cell]
    lineages: list[list[str | None]]
    included: list[str]
    members: dict[str, str] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "Manifest":
        runs = {name: PackedRun(**own) for name, own in stored["runs"].items()}
        return cls(**{**stored, "runs": runs, "cells": [Cell(**own) for own in stored["cells"]]})

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1) + "\n"
