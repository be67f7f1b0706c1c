"""A piece of work in a run directory, which any process can carry out."""

import abc
import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from expkit import registry
from expkit.config import gin_state, reads, syntax
from expkit.config.settings import Settings
from expkit.config.spec import Spec
from expkit.config.statements import Source
from expkit.errors import RunError
from expkit.runs import configs, continuing, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.options import Options
from expkit.runs.record import DividedBy
from expkit.runs.results import Result
from expkit.runtime import console, full_disk, process_state, signals
from expkit.storage import atomic


class Data(NamedTuple):
    """The inputs that describe a config's data, and a sentence about each part that could not be described."""

    inputs: Settings
    doubts: list[str]

    @property
    def unreadable(self) -> str:
        """Says which data cannot be read, or is empty."""
        return next((doubt for doubt in self.doubts if "cannot be read" in doubt), "")


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC):
    """What planners and engines know of any work. A subclass is one kind of work, such as training.

    An engine may pickle a job, and importing its class must not load TensorFlow: the new process first chooses its
    GPUs and threads.

    Attributes:
        config: A frozen config without sweep or launcher, which names a copy of the user's code. Editing the user's
            files therefore changes nothing. None means the run's own stored config.
        bindings: Apply after the config.
        modules: The hash of each of the user's modules at launch. The run records it.
        data: The data that the plan expects. The job fails if it has used other data.
        fold: The fold that it holds out and predicts.
        timeout: The seconds after which its engine ends it.
        process_key: Jobs with the same key may run in one process, one after the other. None asks for a new process.
        has_weights: Whether this kind leaves checkpoints, which can be evaluated and exported.
        preload: The module to import before such jobs are forked, so that each need not.
    """

    directory: RunDirectory
    options: Options
    config: Path | None = None
    bindings: tuple[str, ...] = ()
    modules: dict[str, str] | None = None
    data: Settings = dataclasses.field(default_factory=dict)
    fold: int | None = None
    timeout: float | None = None
    process_key: str | None = None
    prints_result: bool = True

    has_weights: ClassVar[bool] = True
    preload: ClassVar[str] = "expkit.modes.preload"

    @classmethod
    @abc.abstractmethod
    def root(cls) -> registry.Component:
        """Returns the root of this kind's configs, once every built-in component is registered."""

    @classmethod
    @abc.abstractmethod
    def data_of(cls, specs: Sequence[Spec], divided_by: DividedBy, known: dict[str, Data]) -> list[Data]:
        """Describes the data that each config would read now. `known` has what earlier calls found, and gains more."""

    @classmethod
    @abc.abstractmethod
    def check(cls, spec: Spec) -> None:
        """Raises `UsageError` if the config cannot run on the resources that it asks for."""

    @classmethod
    def is_finished(
        cls, run: RunDirectory, spec: Spec, options: Options, data: Settings, files: Files, is_lost: bool = False
    ) -> bool:
        """Whether the job would find nothing to do. See `continuing.is_finished`."""
        return continuing.is_finished(run, spec, options, data, files, is_lost)

    @classmethod
    def reads_seed(cls, spec: Spec) -> bool:
        return True

    @classmethod
    def process_key_of(cls, spec: Spec) -> str | None:
        return None

    @classmethod
    def can_pause(cls, spec: Spec) -> bool:
        """Whether the job follows `Options.share`."""
        return True

    @classmethod
    def full_name(cls, score: str) -> str:
        """Returns the name under which reports know a score that a config names."""
        return score

    @abc.abstractmethod
    def run(self) -> Result:
        """Does the work. Of several workers, all but the first return an empty result."""

    def source(self) -> Source:
        if self.config:
            return syntax.read([self.config], self.bindings)
        self.directory.require()
        return configs.read_stored(self.directory.operative_config, self.bindings, self.options)

    def note_timeout(self) -> str:
        """Marks the run as having timed out, and returns that as the reason of a failure."""
        reason = f"it timed out after sweep.timeout = {self.timeout:g} s"
        atomic.write_text(self.directory.timed_out, reason)
        return reason

    def __call__(self) -> Result:
        output = contextlib.nullcontext() if self.prints_result else contextlib.redirect_stdout(io.StringIO())
        with isolated(self.directory), output:
            process_state.set_environment(provenance.LAUNCHED_WITH, json.dumps(self.modules))
            return self.run()


@contextlib.contextmanager
def isolated(run: RunDirectory | None = None) -> Iterator[None]:
    """Spans a command or a job, and then restores the process's logging, signals, bindings and generators.

    Args:
        run: Where it writes, if that is known. It helps to tell which disk is full.
    """
    with console.logging_to_console(), signals.deferred(), process_state.restored(), gin_state.suspended():
        process_state.preserve_generators()
        try:
            with reads.recording():
                yield
        except Exception as error:
            if full := full_disk.behind(error, [run.path] if run else console.log_folders()):
                raise full from None
            if not isinstance(error, OSError):
                raise
            raise RunError(f"A file could not be read or written: {error}") from error
