"""Where everything in a run directory is, and who may write there."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from expkit.config.types import output_around
from expkit.errors import UsageError
from expkit.storage import atomic, locks

# Names of evaluations: the run's own, and a placeholder for a watcher that started before the trainer.
MAIN = "main"
EARLY = "early"
TEST_OF_FOLDS = "test_of_folds"  # The evaluation of a fold's model on the test splits.
CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".gitkeep", ".ipynb_checkpoints"}
# A watcher holds the trainer's lock for an instant to see whether it is free.
_LOCK_PATIENCE_SECONDS = 2


def _below(name: str) -> "functools.cached_property[Path]":
    """Joins a path when it is first needed, since a plan makes thousands of run directories."""
    return functools.cached_property(lambda run: run.path / name)


class RunDirectory:
    """The paths of one run. Constructing it creates no files."""

    config = _below("config.gin")
    operative_config = _below("operative_config.gin")
    record = _below("run.json")
    sweep = _below("sweep.json")
    study = _below("study.json")
    metrics = _below("metrics.jsonl")
    logs = _below("logs")
    tensorboard = _below("tensorboard")
    checkpoints = _below("checkpoints")
    best = _below("best")
    former_best = _below("former_best")
    seen = _below("seen")
    code = _below("code")
    evals = _below("evals")
    export = _below("export")
    saved_model = _below("export/saved_model")
    output = _below("output")
    command_log = _below("logs/command.log")
    marks = _below("marks.json")
    set_aside = _below("set_aside")
    internal = _below(".expkit")
    incoming = _below(".expkit/incoming")  # A download from the mirror, until it has been checked.
    launch = _below(".expkit/launch.json")
    report_settings = _below(".expkit/report.gin")  # The `report.` bindings of the last launch.
    timed_out = _below(".expkit/timed_out")  # Says that `sweep.timeout` has ended the trial's last attempt.
    seconds_used = _below(".expkit/seconds_used")  # Of that timeout, by the earlier starts of its Slurm job.
    applied_flags = _below(".expkit/applied_flags.json")
    draft = _below(".expkit/output")  # A job's output, until the job has succeeded.
    trace = _below(".expkit/opened.jsonl")  # The files that a command has opened.
    cleaned = _below(".expkit/cleaned")  # The run has been deleted, and only other files are left.
    children = _below(".expkit/children")
    watchers = _below(".expkit/watchers")

    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise UsageError(
                f"--run_dir={path} is a URL, but a run needs a local or mounted folder for its locks and atomic "
                f"renames. To keep a copy there, use mirroring: --gin_bindings=\"Experiment.mirror='{path}'\""
            )
        self.path = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111  Links stay as they are.

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def around(cls, path: Path) -> "RunDirectory | None":
        """Returns the run that `path` is, or the job in whose output it lies."""
        run = cls(output.parent if (output := output_around(path)) else path)
        return run if run.exists() else None

    def exists(self) -> bool:
        """Whether a trainer has begun here."""
        return self.record.is_file()

    def adopt(self) -> None:
        """Makes the directory, unless it holds something that is not a run."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--run_dir: {self} is a file, not a run directory.")
        names = {entry.name for entry in self.path.glob("*")} - CLUTTER
        if names and not names & {self.internal.name, self.record.name, self.sweep.name, self.study.name}:
            raise UsageError(
                f"--run_dir: {self} is not empty (it has {min(names)}) and is not a run directory.{self._hint()}"
            )
        self.internal.mkdir(parents=True, exist_ok=True)

    def require(self, advice: str = "") -> None:
        """Raises unless there is a run here."""
        if not self.exists():
            raise UsageError(f"There is no run at {self}.{self._hint() or advice}")

    def _hint(self) -> str:
        owner = next((folder for folder in self.path.parents if (folder / self.record.name).is_file()), None)
        if owner and (step := re.search(r"ckpt-(\d+)", str(self.path.relative_to(owner)))):
            return f" Use --run_dir={owner} --checkpoint={step[1]}"
        return f" It is inside the run {owner}." if owner else ""

    def discard_if_unused(self) -> None:
        """Removes a directory that holds nothing but the locks of this process."""
        with contextlib.suppress(OSError):
            if [entry.name for entry in self.path.iterdir()] == [self.internal.name] and not self.watched():
                atomic.remove(self.internal)
                self.path.rmdir()

    def lock(self, name: str) -> locks.Lock:
        """Returns a lock between processes, which the operating system frees when its holder dies."""
        return locks.lock(self._lock_file(name))

    def tracker_fault(self, destination: str) -> Path:
        """Returns the file that says why the last upload failed, if it did."""
        return self.internal / f"{destination}.fault"

    def _lock_file(self, name: str) -> Path:
        return self.internal / f"{name}.lock"

    @contextlib.contextmanager
    def locked(self, kind: str = "single run") -> Iterator[None]:
        """Locks the directory for its only trainer, or for the only command that runs its sweep or study."""
        for other, marker in {"single run": self.record, "sweep": self.sweep, "study": self.study}.items():
            if other != kind and marker.is_file():
                raise UsageError(f"--run_dir: {self} holds a {other}, and this config is a {kind}.")
        self.adopt()
        try:
            held = self.lock("trainer").acquire(timeout=_LOCK_PATIENCE_SECONDS)
        except locks.Busy:
            raise UsageError(
                f"Another trainer is running in {self}: {self.trainer()}. Stop it, or choose another --run_dir or "
                "Experiment.seed."
            ) from None
        with held:
            try:
                yield
            finally:
                shutil.rmtree(self.incoming, ignore_errors=True)
                self.discard_if_unused()

    def has_trainer(self) -> bool:
        """Needs no write permission."""
        return locks.is_held(self._lock_file("trainer"))

    def trainer(self) -> str:
        """Names the process, given that `has_trainer`."""
        return locks.holder(self._lock_file("trainer"))

    def watch(self, name: str) -> None:
        """Asks the trainer to keep checkpoints until the evaluation `name` has scored them, even after a kill."""
        self.watchers.mkdir(parents=True, exist_ok=True)
        (self.watchers / name).touch()

    def unwatch(self, name: str) -> None:
        (self.watchers / name).unlink(missing_ok=True)

    def watched(self) -> list[str]:
        return [marker.name for marker in self.watchers.glob("*")]
