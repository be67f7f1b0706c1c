"""A job as it travels to a host: with its config and code, and with what the host must fetch and check first."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from expkit.config import secrets, settings, spec
from expkit.config.spec import Spec
from expkit.engines import workers
from expkit.engines.engine import Resources
from expkit.errors import ExpkitError, Preempted
from expkit.jobs import command
from expkit.jobs.job import Job, isolated
from expkit.runs import files, mirrored_folder, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.mirror_claim import Lease
from expkit.runs.record import DividedBy, Record
from expkit.runs.results import Result
from expkit.runtime import console, process_state, signals
from expkit.storage import atomic, locks

_PLACED = ".expkit-scripts.json"


class Unfit(NamedTuple):
    """The host must get no more work. The reason completes "it ..."."""

    reason: str


class Interrupted(NamedTuple):
    """The attempt has ended through no fault of the job, which is to start again."""

    reason: str


@dataclasses.dataclass(frozen=True, repr=False)  # Dask would log its secrets.
class Order:
    """Calling it on a host carries out the job, at the paths that it has on the command's machine.

    Attributes:
        frozen: The content of its config and of the copy of its code.
        scripts: The content of a command's Python script and modules.
        digests: The hashes of the files that its settings or words name, apart from data sets.
        environment: Its secrets.
        mirror: Where it finds itself and its parents, on a host that cannot see the run directory.
        leases: The copy there of each parent, and its own, which alone has a claim.
        checks_data: Whether this host has yet to compare its data sets with the job's.
    """

    job: Job
    resources: Resources
    frozen: Mapping[Path, bytes]
    scripts: Mapping[Path, bytes]
    digests: Mapping[Path, str]
    divided_by: DividedBy
    environment: Mapping[str, str]
    mirror: str | Path | None = None
    leases: Mapping[Path, Lease] = dataclasses.field(default_factory=dict)
    checks_data: bool = False

    @classmethod
    def of(cls, job: Job, resources: Resources, checked: Spec, divided_by: DividedBy) -> "Order":
        """`divided_by` applies if the run has yet to begin."""
        assert job.config
        folder = job.directory if job.config.is_relative_to(job.directory.path) else RunDirectory(job.config.parents[1])
        divided_by = Record.read(job.directory).divided_by if job.directory.exists() else divided_by
        frozen = [job.config, *mirrored_folder.visible_files(folder.code / checked.code.name)]
        frozen += [folder.sweep] if divided_by != "content" and folder.sweep.exists() else []
        scripts = command.script_of(checked).files.values()
        counted = files.Files(checked)
        named = [path for key, paths in checked.paths.items() if counted.counts(key) for path in paths]
        named += [Path(entry["place"]["path"]).absolute() for entry in origin.files_of(job.data).values()]
        ignored = checked.root.arguments["ignored"].value if checked.is_job else ()
        named = [path for path in named if not any(map(path.is_relative_to, ignored))]
        inputs = (path for path in named if not (Path.cwd().is_relative_to(path) or RunDirectory.around(path)))
        return cls(
            job,
            resources,
            {path: path.read_bytes() for path in frozen},
            {file.path: file.content for file in scripts},
            {path: digest for path in inputs if (digest := files.digest_of(path)) != "empty"},
            divided_by,
            {name: value for name, value in os.environ.items() if name.startswith(secrets.PREFIX)},
        )

    @property
    def data_key(self) -> str:
        """Equal for jobs with the same data sets, and empty for one without any."""
        values = [(key, entry["value"]) for key, entry in sorted(self.job.data.items()) if origin.is_data(key)]
        return repr(values) if values else ""

    def __call__(self) -> Result | Unfit | Interrupted:
        run = self.job.directory
        with process_state.restored(), _turn(run):
            for name, value in self.environment.items():
                process_state.set_environment(name, value)
            try:
                unfit = self._fetch()
            except ExpkitError as error:
                return Interrupted(str(error))
            if unfit := unfit or self._compare():
                return unfit
            try:
                result = workers.run(self.job, self.resources)
            except BaseException:
                if obstacle := self._send_back():
                    return obstacle
                raise
            return self._send_back() or result

    def _fetch(self) -> Unfit | None:
        if self.mirror:
            run = self.job.directory
            process_state.set_environment(Lease.VARIABLE, self.leases[run.path].text(run))
            with isolated(run):
                if not (own := Mirror(self.mirror, run)).holds_claim():
                    return Unfit("sees neither the run directory nor what this command writes to Experiment.mirror")
                own.follow()
                for parent in (RunDirectory(path) for path in self.leases if path != run.path):
                    with _turn(parent):
                        Mirror(self.mirror, parent, lease=self.leases[parent.path]).follow()
        for path, content in self.frozen.items():
            if not (path.exists() and path.read_bytes() == content):
                atomic.write_bytes(path, content)
        return self._place_scripts()

    def _place_scripts(self) -> Unfit | None:
        """Writes the scripts that the host lacks, and replaces only those that an earlier job has written."""
        for path, content in self.scripts.items():
            if path.exists() and path.read_bytes() == content:
                continue
            notes = path.with_name(_PLACED)
            with locks.lock(notes.with_suffix(".lock")):
                placed = atomic.read_json(notes) if notes.exists() else {}
                if path.exists() and _hash(path.read_bytes()) not in placed.get(path.name, ()):
                    return Unfit(f"has another {path}")
                atomic.write_json(notes, placed | {path.name: [*placed.get(path.name, ()), _hash(content)]})
                atomic.write_bytes(path, content)
                path.chmod(0o755)
        return None

    def _compare(self) -> Unfit | None:
        for path, digest in self.digests.items():
            if files.digest_of(path) != digest:
                return Unfit(f"has other data in {path}" if path.exists() else f"has no {path}")
        if not self.checks_data:
            return None
        try:
            with isolated(self.job.directory):
                root = self.job.root()
                with spec.load(self.job.source(), root) as checked:
                    (data,) = self.job.data_of([checked], self.divided_by, {})
        except Preempted:
            raise
        except ExpkitError as error:
            return Unfit(f"cannot read the data: {error}")
        if data.unreadable:
            return Unfit(f"lacks data. {data.unreadable}")
        changes = origin.differences(self.job.data, data.inputs)
        return Unfit(f"has other data ({changes[0]})") if changes else None

    def _send_back(self) -> Interrupted | None:
        """A job writes some files after its last push, and one that fails does not push at all."""
        try:
            if self.mirror and self.job.directory.exists():
                Mirror(self.mirror, self.job.directory).push_if_changed()
        except ExpkitError as error:
            console.errors.print(f"Error: {error}")  # The command may no longer be listening.
            return Interrupted(str(error))
        return None


def parents_of(checked: Spec, run: RunDirectory) -> list[RunDirectory]:
    """Returns the runs that a config names, and those that their settings name in turn."""
    found: dict[Path, RunDirectory] = {}
    waiting = [path for paths in checked.paths.values() for path in paths]
    while waiting:
        parent = RunDirectory.around(waiting.pop())
        if parent and parent.path not in (run.path, *found):
            found[parent.path] = parent
            if not (record := Record.read(parent)).is_job:
                waiting += [Path(path) for own in record.settings.values() for path in settings.paths_in(own["value"])]
    return list(found.values())


@contextlib.contextmanager
def _turn(run: RunDirectory) -> Iterator[None]:
    """Waits for an earlier attempt, which may still be saving after its host was given up."""
    lock = run.lock("dispatch")
    while True:
        with contextlib.suppress(locks.Busy):
            held = lock.acquire(timeout=0.5)
            break
        signals.check()
    with held:
        yield


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
