"""sweep.json: the trials of a sweep, each of which is a run directory beside it."""

import dataclasses
from typing import Any

from expkit.runs import atomic
from expkit.runs.directory import RunDirectory
from expkit.runs.record import FORMAT_VERSION, check_format


@dataclasses.dataclass
class Entry:
    """One trial.

    Attributes:
        name: The name of its directory.
        settings: The gin text of each swept value.
        config: Its frozen config, relative to the sweep's directory.
        identity: A hash of all its settings, by which it is found again if a new axis changes its name.
        outcome: 'pruned', or 'failed' with its last exit code in `code`; otherwise see its run.json.
    """

    name: str
    settings: dict[str, str]
    config: str
    identity: str
    outcome: str | None = None
    code: int | None = None


@dataclasses.dataclass
class SweepRecord:
    """Every trial that was ever planned here, by name. Only the process that holds the sweep's lock writes it."""

    format_version: int = FORMAT_VERSION
    is_search: bool = False
    metric: str | None = None
    direction: str | None = None
    trials: dict[str, Entry] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, folder: RunDirectory) -> "SweepRecord":
        return cls.parse(atomic.read_json(folder.sweep), str(folder.sweep))

    @classmethod
    def parse(cls, stored: dict[str, Any], where: str) -> "SweepRecord":
        check_format(stored["format_version"], where)
        return cls(**{**stored, "trials": {entry["name"]: Entry(**entry) for entry in stored["trials"]}})

    def write(self, folder: RunDirectory) -> None:
        atomic.write_json(folder.sweep, {**vars(self), "trials": [vars(entry) for entry in self.trials.values()]})
