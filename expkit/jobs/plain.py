"""The job that calls a function or runs a command. Nothing here loads TensorFlow."""

import contextlib
import itertools
import json
import logging
import random
import signal
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from expkit import registry
from expkit.config import code, reach, reads, spec, templates
from expkit.config.reads import Read, Target
from expkit.config.settings import Change, Settings
from expkit.config.spec import Spec
from expkit.config.statements import Source
from expkit.errors import ExpkitError, Preempted, RunError, UsageError
from expkit.jobs import command, root, scores, trace
from expkit.jobs.job import Data, Job
from expkit.parameters import Role
from expkit.runs import (
    children,
    code_inputs,
    configs,
    continuing,
    environment,
    origin,
    outputs,
    provenance,
    requeue,
    rungs,
    score_names,
    set_aside,
)
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files, named_in_command
from expkit.runs.mirror import Mirror
from expkit.runs.options import Options
from expkit.runs.origin import Training
from expkit.runs.record import DividedBy, Record, Status, as_json
from expkit.runs.results import Result, Results
from expkit.runtime import signals
from expkit.storage import atomic

log = logging.getLogger(__name__)


class PlainJob(Job):
    """Writes into a hidden folder, which becomes output/ once the job has succeeded."""

    has_weights = False
    preload = "expkit.jobs.plain"

    @classmethod
    def root(cls) -> registry.Component:
        environment.installed()  # Once, and not in each forked job.
        return root.COMPONENT

    @classmethod
    def data_of(cls, specs: Sequence[Spec], divided_by: DividedBy, known: dict[str, Data]) -> list[Data]:
        found: dict[tuple, Data] = {}  # Not `known`, since an earlier stage may have changed the files.
        keys = [_key(checked) for checked in specs]
        for key, checked in zip(keys, specs, strict=True):
            if key not in found:
                found[key] = Data(_command_inputs(checked) if key else {}, [])
        return [found[key] for key in keys]

    @classmethod
    def check(cls, spec: Spec) -> None:
        function, words = (spec.root.arguments[name].value for name in ("function", "command"))
        if bool(function) == bool(words):
            raise UsageError(f"{spec.origin}: a job needs either Job.function or Job.command.")
        if cls.can_pause(spec) != bool(spec.root.arguments["steps"].value):
            raise UsageError(f"{spec.origin}: Job.steps fills in {{steps}} in Job.command, so each needs the other.")
        if function:
            function.require_arguments([root.SEED])
        elif not spec.launchers.keys() & {"slurm", "dask"}:
            command.program(command.words(spec, root.OUTPUT)[0])
        if "local_workers" in spec.launchers:
            raise UsageError(f"{spec.origin}: local_workers trains one model with several processes, and no job.")

    @classmethod
    def reads_seed(cls, spec: Spec) -> bool:
        words = spec.root.arguments["command"].value
        return not words or root.SEED in templates.names(words)

    @classmethod
    def can_pause(cls, spec: Spec) -> bool:
        return root.STEPS in templates.names(spec.root.arguments["command"].value or ())

    @classmethod
    def full_name(cls, score: str) -> str:
        return score_names.full(score)

    @classmethod
    def is_finished(
        cls, run: RunDirectory, spec: Spec, options: Options, data: Settings, files: Files, is_lost: bool = False
    ) -> bool:
        if options.restart or not run.exists():
            return False
        record = Record.read(run)
        is_there = record.status == "completed" and outputs.is_intact(run.output, record.output)
        return is_there and not changes(record, spec, data, files) and bool(Results(run).current(record))

    def run(self) -> Result:
        with loaded(self.source()) as checked:
            return carry_out(self.options, checked, self.directory, echoes=False)


@contextlib.contextmanager
def loaded(source: Source) -> Iterator[Spec]:
    with reads.recording(), spec.load(source, root.COMPONENT) as checked:
        yield checked


def changes(record: Record, checked: Spec, data: Settings, files: Files) -> list[Change]:
    """Returns how the config, its code and its files differ from those of a stored job."""
    stored = record.training.inputs
    return origin.differences(stored, origin.for_training(origin.of_config(checked) | data) | files.recall(stored))


def carry_out(options: Options, checked: Spec, run: RunDirectory, echoes: bool = True) -> Result:
    """Runs the job unless it is finished, and returns its scores. What an earlier version of it left is set aside."""
    PlainJob.check(checked)
    with run.locked():
        mirror = Mirror.of(checked, run)
        set_aside.finish_moving(run)
        if options.restart:
            continuing.restart(run, mirror)
            requeue.note_applied(options, run)
        elif mirror:
            mirror.pull()
        attempt = _Attempt(checked, run, options.allow_changes, mirror)
        try:
            if not attempt.is_finished():
                attempt.run(echoes, options.share)
        finally:
            if mirror and run.exists():
                mirror.push()
        return Results(run).current(attempt.record)


class _Attempt:
    def __init__(self, checked: Spec, run: RunDirectory, allows_changes: bool, mirror: Mirror | None) -> None:
        self._spec, self._run, self._mirror, self._allows_changes = checked, run, mirror, allows_changes
        self._ignored = checked.root.arguments["ignored"].value
        self._files, self._data = Files(checked), PlainJob.data_of([checked], "content", {})[0].inputs
        self.record = Record.read(run) if run.exists() else Record(is_job=True)
        if not self.record.is_job:
            raise UsageError(f"--run_dir: {run} holds a training run, and this config is a job.")
        self._changes = changes(self.record, checked, self._data, Files(checked)) if run.exists() else []

    def is_finished(self) -> bool:
        run, record = self._run, self.record
        if record.status != "completed" or self._changes or not Results(run).current(record):
            return False
        if not run.output.exists() and outputs.is_intact(run.draft, record.output):  # It was killed at its very end.
            self._publish()
        return outputs.is_intact(run.output, record.output)

    def run(self, echoes: bool, share: Fraction) -> None:
        words = self._spec.root.arguments["command"].value
        if missing := [path for path in self._spec.root.arguments["inputs"].value if not path.exists()]:
            raise UsageError(f"Job.inputs: there is no {missing[0]}.")
        for own in (self._spec.code, command.script_of(self._spec)):
            configs.require_no_secret(own, self._run)
        self._clear_the_way(resumes=bool(words))
        named = self._named_inputs()
        if self.record.status == "paused":  # Or the scores of a rung could pass for the final ones.
            (self._run.draft / "result.json").unlink(missing_ok=True)
        before = self._begin()
        steps = max(self.record.step, rungs.step_at(share, self.record.total_steps))
        try:
            result = self._run_command(named, echoes, steps) if words else self._call_function(named)
            self._require_unchanged(before)
            self._complete(scores.in_file(self._run.draft) | result, steps)
        except Preempted as stop:
            self._end("preempted", f"Stopped by {stop.signal}")
            raise
        except BaseException as error:
            with contextlib.suppress(OSError):
                message = str(error) if isinstance(error, ExpkitError) else f"{type(error).__name__}: {error}"
                self._end("failed", message, error=error)
            raise
        if self.record.status == "completed":
            self._publish()

    def _clear_the_way(self, resumes: bool) -> None:
        """A command may go on from its own unfinished output, if that stems from the same inputs."""
        run, record = self._run, self.record
        edited = [o.path for o in trace.read(run) if o.kind == "read" and o.stamp != reads.stamp(o.path)]
        is_other = bool(self._changes or set(edited) - {own.path for own in trace.read(run) if own.kind == "write"})
        goes_on = run.exists() and record.status != "completed" and (self._allows_changes or not is_other)
        if not goes_on:
            if run.exists():
                why = "; ".join(map(str, self._changes)) or f"{edited[0] if edited else run.output} has changed"
                if self._mirror:
                    self._mirror.set_aside()
                folder = set_aside.everything(run, "earlier-job", copied=[run.code, run.logs])
                log.warning("The job runs again (%s). What was here is now in %s.", why, folder)
            self.record, self._changes = Record(is_job=True), []
        if is_other or not (goes_on and resumes):
            run.trace.unlink(missing_ok=True)
        if run.draft.is_symlink():
            run.draft.unlink()
        elif run.draft.exists() and not (goes_on and resumes):
            if resumes and any(run.draft.iterdir()):
                run.draft.rename(set_aside.new_folder(run, "unfinished") / run.output.name)
            else:
                atomic.remove(run.draft)
        run.draft.mkdir(exist_ok=True)

    def _named_inputs(self) -> list[Path]:
        """Returns what the settings and the words name, apart from what is around the job or holds a run's logs."""
        paths = [path for key, own in self._spec.paths.items() if self._files.counts(key) for path in own]
        paths += [Path(entry["place"]["path"]).absolute() for entry in origin.files_of(self._data).values()]
        return [
            path
            for path in paths
            if path.exists() and not (self._run.path.is_relative_to(path) or Path.cwd().is_relative_to(path))
            if not (RunDirectory(path).exists() or any(map(path.is_relative_to, self._ignored)))
        ]

    def _unobserved(self) -> list[Path]:
        """The files of the runs that it names count through their results."""
        named = [path for paths in self._spec.paths.values() for path in paths]
        return [self._run.path, *self._ignored, *(path for path in named if RunDirectory(path).exists())]

    def _begin(self) -> Settings:
        run, record, checked = self._run, self.record, self._spec
        inputs = self._inputs()
        record.origin = record.training.continued(0, inputs, self._changes, "").as_json()
        record.settings = checked.settings
        record.total_steps = checked.root.arguments["steps"].value or 0
        record.begin_attempt(
            min(record.step, record.total_steps), {**provenance.describe(checked), "changes": as_json(self._changes)}
        )
        configs.keep_code(checked.code, run)
        for path, defaults in ((run.config, False), (run.operative_config, True)):
            atomic.write_text(path, configs.text(checked, defaults))
        children.announce(run, self._files.parents())
        record.write(run)
        return inputs

    def _inputs(self) -> Settings:
        return origin.of_config(self._spec) | self._files.inputs() | self._data

    def _call_function(self, named: list[Path]) -> Result:
        function, seed = (self._spec.root.arguments[name].value for name in ("function", "seed"))
        takes_seed = root.SEED in function.__signature__.parameters
        random.seed(seed)
        np.random.seed(seed)
        with signals.passed_to(_interrupt), reads.protecting(named, self._unobserved()):
            value = function(self._run.draft, **({root.SEED: seed} if takes_seed else {}))
        signals.check()  # The function may have caught the interruption.
        if code_inputs.is_dynamic(self._spec):
            _note_other_modules(self._spec)
        return scores.returned(value, function)

    def _run_command(self, named: list[Path], echoes: bool, steps: int) -> Result:
        words = command.words(self._spec, self._run.draft, reveals=True, steps=steps)
        script = command.code_of(words)[0]
        configs.keep_code(script, self._run)
        try:
            command.run(words, self._run, trace.environment(self._run, named, self._unobserved()), echoes)
        finally:
            trace.replay(self._run, {file.path for file in script.files.values()})
        return {}

    def _require_unchanged(self, before: Settings) -> None:
        """Finds the writes that Python could not refuse, such as those of native code."""
        changed = [change.key for change in origin.differences(before, before | Files(self._spec).recall(before))]
        # What a word names only now is something that the command has made.
        now = origin.files_of(PlainJob.data_of([self._spec], "content", {})[0].inputs)
        made = {key: entry for key, entry in now.items() if key not in before}
        self._data |= {
            key: origin.file_entry(origin.NOT_COMPARED, Role.TRAINING, e["place"]) for key, e in made.items()
        }
        opened = (read for target, read in reads.current().reads.items() if target.part == reads.CONTENT)
        edited = (read.file for read in opened if not read.is_code and reads.stamp(read.file) not in (read.stamp, None))
        changed += [f"content of {file}" for file in edited]
        if changed:
            raise RunError(
                f"The {changed[0]} changed while the job ran, and a job may not change its inputs. Have it write into "
                "its output. If the file is no input, such as a cache, list it in Job.ignored."
            )

    def _complete(self, result: Result, steps: int) -> None:
        """Stores the scores, and ends the attempt. It pauses the job if `steps` are fewer than its total."""
        run, record = self._run, self.record
        result.pop("global_step", None)
        rows = scores.curves(run.draft, result)
        if rows:
            lines = (json.dumps({"step": step, **atomic.json_numbers(row)}) + "\n" for step, row in rows.items())
            atomic.write_text(run.metrics, "".join(lines))
        atomic.flush(run.draft)
        record.step, training, pauses = steps, self._training(), steps < record.total_steps
        if not pauses:
            record.step = record.total_steps = max([1, steps, *rows])
            record.output = outputs.describe(run.draft)
        Results(run).write(record.step, result, {}, {"weights": training.as_json(), "evaluation": {}})
        self._end("paused" if pauses else "completed", training=training)

    def _publish(self) -> None:
        self._run.draft.rename(self._run.output)
        # The files may name each other by the paths under which they were written.
        with contextlib.suppress(OSError):
            self._run.draft.symlink_to(Path("..", self._run.output.name))

    def _training(self) -> Training:
        return self.record.training.having_read(origin.files_of(self._inputs()))

    def _end(
        self,
        status: Status,
        message: str | None = None,
        training: Training | None = None,
        error: BaseException | None = None,
    ) -> None:
        self.record.origin = (training or self._training()).as_json()
        script = command.script_of(self._spec).files.values()
        imported = [*sys.modules, *(name for file in script for name in file.imports())]
        self.record.attempts[-1]["versions"] |= provenance.versions(imported)
        self.record.end_attempt(status, message, error)
        self.record.write(self._run)


def _interrupt(received: signal.Signals) -> None:
    raise Preempted(received.name)


def _key(checked: Spec) -> tuple:
    """Equal for commands that name the same code and files."""
    if not checked.root.arguments["command"].value:
        return ()
    words = command.words(checked, "")
    module = [word for before, word in itertools.pairwise(words) if before == "-m"]
    return words[0], *module, *_named(checked, words), checked.root.arguments["ignored"].value


def _named(checked: Spec, words: list[str]) -> list[str]:
    """A macro that is a path counts as a setting, so that a move of its file changes nothing."""
    in_settings = {str(path) for name in checked.macros for path in checked.paths.get(name, ())}
    named = command.named_paths(words)
    return [text for text in named if not any(map(Path(text).absolute().is_relative_to, in_settings))]


def _command_inputs(checked: Spec) -> Settings:
    words = command.words(checked, "")
    script, name = command.code_of(words)
    digests = reach.divided(tuple(script.files.values()), script=name) if name else {}
    inputs = {
        code_inputs.TRAINING + module: code_inputs.of_module(own.training, script.files[module].digest, default=False)
        for module, own in digests.items()
    }
    skipped = [*(file.path for file in script.files.values()), *checked.root.arguments["ignored"].value]
    named = (text for text in _named(checked, words) if not any(map(Path(text).absolute().is_relative_to, skipped)))
    return inputs | named_in_command(named)


def _note_other_modules(checked: Spec) -> None:
    """Code that imports by a computed name may have used any module that is loaded."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # Any attribute of a lazy module would load it.
        is_other = name not in checked.code.files and name.partition(".")[0] not in code.NOT_THE_USERS
        if is_other and isinstance(file, str) and not code.is_installed(path := Path(file).absolute()):
            read = Read(path, reads.stamp(path), path.is_relative_to(Path.cwd()), is_code=True)
            reads.note_input(Target(path), read)
