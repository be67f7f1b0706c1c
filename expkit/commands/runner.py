"""`expkit.run`: checks a request, and hands it to the module for its mode and its kind of config."""

from collections.abc import Sequence
from pathlib import Path

from expkit.commands import clean, diff, listing, single, status, tag
from expkit.commands.request import Request
from expkit.config import modules, report_settings, syntax
from expkit.errors import UsageError
from expkit.jobs.job import isolated
from expkit.runs import naming
from expkit.runs.directory import RunDirectory
from expkit.runs.options import DEFAULT_EVAL_TIMEOUT, SAVED_MODEL
from expkit.runs.results import Result
from expkit.runtime import console, startup
from expkit.studies import files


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
    jobs: int | None = None,
    restart: bool = False,
    yes: bool = False,
    format: str = SAVED_MODEL,
    against: str | Path | None = None,
    tag: str | Sequence[str] = (),
    note: str | None = None,
    include: str | Sequence[str] = (),
    quick: bool = False,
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
        against=RunDirectory(against) if against else None,
        tags=[tag] if isinstance(tag, str) else list(tag),
        note=note,
        include=include.split(",") if isinstance(include, str) else list(include),
        quick=quick,
    )
    with isolated(request.run):
        return _dispatch(request)


def _dispatch(request: Request) -> Result:
    if request.mode == "list":
        source = request.source()
        startup.begin_run()
        with modules.imported(source.imports, source.code):
            console.show(listing.text())
        return {}
    if request.mode == "report":
        return _report(request)
    if request.mode in ("tag", "untag"):
        return tag.change(request)
    if request.run and request.against:
        return diff.of_runs(request.run, request.against)
    if request.mode in ("pack", "verify"):
        from expkit.commands import pack, verify  # Late, since they import the report.

        return pack.pack(request) if request.mode == "pack" else verify.verify(request, _dispatch)

    if request.run and not request.gin_files and request.mode in ("status", "clean"):
        return (
            status.of_directory(request.run) if request.mode == "status" else clean.of_directory(request, request.run)
        )

    described = files.read(request.gin_files, request.bindings) if request.gin_files else None
    is_stored = request.run and not request.gin_files and (request.run.sweep.exists() or request.run.study.exists())
    if described or is_stored:
        from expkit.commands import study  # Late, since a single run has no use for the report's imports.

        return study.run(request, described)
    return single.run(request)


def _report(request: Request) -> Result:
    from expkit import report

    unaddressed = [text for text in request.bindings if not files.ADDRESSED.fullmatch(text)]
    finds_folder = bool(request.gin_files) and not request.run
    source = syntax.read(request.gin_files, unaddressed if finds_folder else request.bindings)
    bindings = report_settings.among(source)
    if finds_folder:
        return report.write(_default_folder(request).path, bindings, replace=True)
    if idle := [binding for binding in source.bindings if binding.origin.file is None and binding not in bindings]:
        raise UsageError(f"{idle[0].origin}: --mode=report reads no config but the `report.` settings.")
    return report.write(request.run.path if request.run else naming.ROOT, bindings, replace=bool(request.gin_files))


def _default_folder(request: Request) -> RunDirectory:
    """Returns where the same flags train. Unless it is a study, that takes checking the config, to hash it."""
    from expkit.commands import study

    described = files.read(request.gin_files, request.bindings)
    return study.default_folder(described) if described else single.default_folder(request)
