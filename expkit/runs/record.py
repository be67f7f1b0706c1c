"""run.json: a run's status, its settings, and each attempt at it."""

import dataclasses
import datetime
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from expkit import redaction
from expkit.config.settings import Change, Settings
from expkit.errors import UsageError
from expkit.runs import migration
from expkit.runs.directory import RunDirectory
from expkit.runs.origin import Training, files_of, for_training, keeping_accepted
from expkit.runs.outputs import Output
from expkit.storage import atomic

FORMAT_VERSION = 2

DividedBy = Literal["content", "name"]
Status = Literal["running", "completed", "paused", "preempted", "failed"]


@dataclasses.dataclass
class Record:
    """The contents of run.json. Only the trainer writes it.

    Attributes:
        step: The step of the newest checkpoint.
        message: Why the run failed or stopped early.
        id: Tells this run from another of the same name.
        origin: See `origin.Training`.
        amendments: The settings that were changed once the run was complete, none of which affects its weights.
        divided_by: What expkit's own splits and folds of its data go by. A run keeps the splits that it began with.
        is_job: It calls a function or runs a command. Its `step` is the last of its curves, or 1.
        output: What a finished job has written.
    """

    format_version: int = FORMAT_VERSION
    status: Status = "running"
    step: int = 0
    total_steps: int = 0
    message: str | None = None
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    attempts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    settings: Settings = dataclasses.field(default_factory=dict)
    origin: dict[str, Any] | None = None
    amendments: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    divided_by: DividedBy = "content"
    is_job: bool = False
    output: Output | None = None

    @classmethod
    def read(cls, run: RunDirectory) -> "Record":
        return cls.parse(atomic.read_json(run.record), str(run.record))

    @classmethod
    def parse(cls, stored: Any, where: str) -> "Record":
        if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
            raise UsageError(f"{where} was not written by expkit, so this is not a run directory.")
        check_format(stored["format_version"], where)
        stored = migration.record(stored)
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored})

    def write(self, run: RunDirectory) -> None:
        atomic.write_json(run.record, vars(self))

    @property
    def training(self) -> Training:
        """What the latest attempt trains with."""
        return Training(**self.origin) if self.origin else Training(self.id, for_training(self.settings))

    def training_of(self, step: int, stored: Mapping[str, Any] | None) -> Training:
        """Returns the origin that a checkpoint has `stored`, or without one what this record tells of its step."""
        if not stored:
            return self.training.at(step)
        own = Training(**stored)
        own = dataclasses.replace(own, inputs=keeping_accepted(self.training.inputs, own.inputs))
        # The run may have read or written further files after this checkpoint.
        return own.having_read(files_of(self.training.inputs)) if own.is_same_line(self.training) else own

    def history(self, step: int | None = None) -> list[str]:
        """Says what changed on the way to the weights of `step`, by default the latest."""
        return self.training.at(self.step if step is None else step).history()

    def progress(self) -> str:
        """Says how far an unfinished run has got."""
        if self.status == "paused":
            return f"it has paused at step {self.step} of {self.total_steps}"
        return "it was stopped" if self.is_job else f"it stopped at step {self.step} of {self.total_steps}"

    def begin_attempt(self, step: int, details: dict[str, Any]) -> None:
        if self.attempts and self.attempts[-1]["status"] == "running":
            self.attempts[-1]["status"] = "killed"
        self.attempts.append({"status": "running", "started": _now(), "first_step": step, **details})
        self.status, self.step, self.message = "running", step, None

    def amend(self, changes: Iterable[Change], **details: str) -> None:
        self.amendments.append({"time": _now(), "step": self.step, "changes": as_json(changes), **details})

    def accepted(self) -> list[str]:
        """Returns a sentence about each input whose edit was accepted as harmless."""
        keys = (change["key"] for own in self.amendments if "accepted_code" in own for change in own["changes"])
        return [f"An edit of the {key} was accepted as harmless." for key in dict.fromkeys(keys)]

    def end_attempt(self, status: Status, message: str | None = None, error: BaseException | None = None) -> None:
        message = message and redaction.redact(message)
        self.attempts[-1].update(status=status, ended=_now(), last_step=self.step, message=message)
        self.attempts[-1].update({"error": type(error).__name__} if error else {})
        self.status, self.message = status, message


def failed_with(run: RunDirectory, kind: type[BaseException]) -> bool:
    """Whether the run's latest attempt has ended with an error of this class."""
    record = Record.read(run) if run.exists() else None
    return bool(record and record.status == "failed" and record.attempts[-1].get("error") == kind.__name__)


def check_format(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{where} has format {version}, and this expkit reads up to {FORMAT_VERSION}. Upgrade it.")


def as_json(changes: Iterable[Change]) -> list[dict[str, str | None]]:
    return [{"key": c.key, "old": c.old, "new": c.new, "role": c.role.name.lower()} for c in changes]


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
