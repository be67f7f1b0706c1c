"""`expkit.run`: checks a request's config, finds its run directory, and calls its mode."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from expkit.commands import clean, listing, status
from expkit.commands.request import Request
from expkit.config import gin_state, modules, reads, report_settings, spec, syntax
from expkit.errors import RunError, UsageError
from expkit.evaluation.polling import Poller
from expkit.modes import summary
from expkit.runs import configs, naming
from expkit.runs.directory import EARLY, RunDirectory
from expkit.runs.options import DEFAULT_EVAL_TIMEOUT, SAVED_MODEL
from expkit.runs.results import Result
from expkit.runtime import console, process_state, signals, startup
from expkit.studies import files
from expkit.studies.plan import Plan

log = logging.getLogger(__name__)


def run(
    gin_files: str | Path | Sequence[str | Path] | None = (),
    bindings: str | Sequence[str] | None = (),
    mode: str = "train_then_eval",
    run_dir: str | Path | None = None,
    *,
    checkpoint: int | str | None = None,
    allow_changes: bool = False,
    eval_timeout: float = DEFAULT_EVAL_TIMEOUT,
    input: str | Path | None = None,
    output: str | Path | None = None,
    jobs: int = 1,
    restart: bool = False,
    yes: bool = False,
    format: str = SAVED_MODEL,
) -> Result:
    """Does what the command line does with the flags of the same names. It can be called repeatedly.

    However the run ends, the caller's random generators, op determinism, environment variables, gin bindings and
    Keras layers are afterwards as they were. Only the weights of a model that the caller supplies have changed.

    Returns:
        `global_step` and, if the mode evaluates, `<set>/<metric>` and `<set>/examples`. Empty if the work was only
        submitted. For a sweep, each key has `<trial>/` before it, and for a study `<stage>/<trial>/`.

    Raises:
        UsageError: The arguments, config or data are wrong.
        RunError: The run failed. Errors in a component's own code are raised as they are.
        Preempted: A signal or Ctrl-C stopped the run, and its state is saved.
    """
    request = Request(
        gin_files=[gin_files] if isinstance(gin_files, str | Path) else list(gin_files or ()),
        bindings=[bindings] if isinstance(bindings, str) else list(bindings or ()),
        mode=mode,
        run=RunDirectory(run_dir) if run_dir else None,
        checkpoint=None if checkpoint is None else str(checkpoint),
        allow_changes=allow_changes,
        eval_timeout=eval_timeout,
        input=Path(input).expanduser() if input else None,
        output=Path(output).expanduser() if output else None,
        jobs=jobs,
        restart=restart,
        yes=yes,
        format=format,
    )
    with guest():
        return _dispatch(request)


@contextlib.contextmanager
def guest() -> Iterator[None]:
    """Runs a command in the caller's process, and leaves that as it was."""
    with console.logging_to_console(), signals.deferred(), process_state.restored(), gin_state.suspended():
        process_state.preserve_generators()
        try:
            with reads.recording():
                yield
        except OSError as error:
            raise RunError(f"A file could not be read or written: {error}") from error


def _dispatch(request: Request) -> Result:
    if request.mode == "list":
        source = request.source()
        startup.begin_run()
        with modules.imported(source.imports, source.code):
            console.show(listing.text())
        return {}
    if request.mode == "report":
        return _report(request)

    if request.run and not request.gin_files and request.mode in ("status", "clean"):
        return status.of_directory(request.run) if request.mode == "status" else clean.clean(request, request.run)

    is_stored = request.run and not request.gin_files and (request.run.sweep.exists() or request.run.study.exists())
    study = files.read(request.gin_files, request.bindings) if request.gin_files else None
    if (is_stored or study) and request.mode == "export" and request.output:
        raise UsageError("--output takes the export of one run. Name a trial's directory with --run_dir.")
    if is_stored:
        return sweeps().run_stored(request, request.run)
    if study:
        return sweeps().run_study(request, study)
    if request.jobs > 1:
        raise UsageError("--jobs has no effect, since this config is not a sweep.")
    return _watch(request) if request.watches else _once(request)


def _report(request: Request) -> Result:
    from expkit import report

    source = syntax.read(request.gin_files, request.bindings)
    bindings = report_settings.among(source)
    if idle := [binding for binding in source.bindings if binding.origin.file is None and binding not in bindings]:
        raise UsageError(f"{idle[0].origin}: --mode=report reads no config but the `report.` settings.")
    study = files.read(request.gin_files, []) if request.gin_files and not request.run else None
    if request.gin_files and not (request.run or (study and study.name)):
        raise UsageError("--mode=report reads no config but the `report.` settings, so name the runs with --run_dir.")
    folder = request.run.path if request.run else naming.ROOT / ((study and study.name) or "")
    return report.write(folder, bindings, replace=bool(request.gin_files))


def sweeps() -> Any:
    """Returns the module for sweeps and studies, which needs TensorFlow."""
    startup.begin_run()
    from expkit.commands import sweep

    return sweep


def _once(request: Request) -> Result:
    with _load(request) as checked:
        from expkit.commands import modes

        if request.mode == "check":
            return modes.check(checked)
        directory = _directory(request, checked)
        if request.mode == "status":
            return status.of_run(request, checked, directory)
        if (request.checkpoint or not request.trains) and not directory.exists():
            directory.require(naming.near_matches(checked, directory))
        if request.mode == "clean":
            return clean.clean(request, directory)
        mode: Any = {"export": modes.export, "predict": modes.predict}.get(request.mode, modes.evaluate)
        if request.trains:
            mode = modes.launch if checked.launchers else modes.train
        result = mode(request, checked, directory)
        if result and request.trains and request.gin_files:
            configs.keep_report_settings(checked.report, directory)
        return summary.show(result, directory)


def _watch(request: Request) -> Result:
    if request.run and not request.gin_files:
        syntax.read([], request.bindings)
    while True:
        if request.run and not request.gin_files:
            _await_trainer(request, request.run)
        with _load(request) as checked:
            from expkit.commands import modes
            from expkit.evaluation import watcher

            directory = _directory(request, checked)
            _await_trainer(request, directory, checked)
            with contextlib.suppress(watcher.Reconfigured):
                return summary.show(modes.evaluate(request, checked, directory), directory)
            log.info("The run has changed its settings, code or data, so the watcher reads them again.")


def _await_trainer(request: Request, directory: RunDirectory, checked: spec.Spec | None = None) -> None:
    if directory.exists():
        return
    near = naming.near_matches(checked, directory) if checked else ""
    log.info("There is no run at %s yet.%s", directory, near)
    directory.adopt()
    poller = Poller(directory, request.eval_timeout)
    directory.watch(EARLY)
    try:
        while not directory.exists():
            poller.wait("the trainer to begin", f"There is no run to evaluate.{near}")
    except BaseException:
        directory.unwatch(EARLY)
        directory.discard_if_unused()
        raise


@contextlib.contextmanager
def _load(request: Request) -> Iterator[spec.Spec]:
    source = request.source()  # Before TensorFlow, so that a syntax error shows at once.
    if Plan.of(source):
        raise UsageError("To sweep from a run's config, name it with --gin_file and choose another --run_dir.")
    startup.begin_run()
    signals.check()
    from expkit import experiment

    with reads.recording(), spec.load(source, experiment.COMPONENT) as checked:
        yield checked


def _directory(request: Request, checked: spec.Spec) -> RunDirectory:
    directory = request.run or naming.default_directory(checked)
    log.info("Run directory: %s", directory)
    return directory
