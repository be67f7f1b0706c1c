"""The interface of whatever runs jobs."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from expkit.config.spec import Spec
from expkit.jobs.job import Job
from expkit.runs.progress import Progress
from expkit.runs.results import Result

# What a job asks for: the object that each launcher in its config makes, such as `slurm`, by that name.
Resources = dict[str, Any]


def resources_of(spec: Spec) -> Resources:
    return {name: factory() for name, factory in spec.launchers.items()}


@dataclasses.dataclass(eq=False)
class Handle:
    """A submitted job.

    Attributes:
        id: The queue's name for it, once it has one.
        host: Where it runs, and empty while it waits for a host. None if the engine has no hosts.
        progress: What its host has last reported.
    """

    job: Job
    id: str | None = None
    host: str | None = None
    progress: Progress | None = None


class Ended(NamedTuple):
    """A job's exit code, and either its result or why it failed."""

    handle: Handle
    code: int
    result: Result
    failure: str = ""


class Attempt(NamedTuple):
    """A job that has ended, with the share of the steps that it was to reach, and what to say if it has not."""

    run: Path
    share: Fraction
    failure: str


class Engine(Protocol):
    """Starts jobs and reports their ends. It knows nothing of sweeps, results or retries.

    Attributes:
        is_queue: Its jobs outlive this process. It then takes jobs whose parents have yet to end, and `poll` only
            hands them over. A queue calls the command again when they have ended.
    """

    is_queue: bool

    def has_room(self) -> bool:
        """Whether `submit` may be called now."""

    def submit(self, job: Job, resources: Resources, after: Sequence[Handle] = ()) -> Handle:
        """Runs the job once all of `after` have succeeded. Only a queue is given any."""

    def poll(self) -> list[Ended]:
        """Waits a moment, and returns the jobs that have ended since the last call."""

    def cancel(self, handles: Sequence[Handle]) -> None:
        """Has these jobs save and stop, or never start."""

    def close(self) -> None:
        """Ends whatever it has kept for later jobs."""
