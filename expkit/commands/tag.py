"""`--mode=tag` and `--mode=untag`."""

from expkit import redaction
from expkit.commands.request import Request
from expkit.errors import UsageError
from expkit.runs import finding, marks
from expkit.runs.marks import Marks
from expkit.runs.results import Result
from expkit.runtime import console


def change(request: Request) -> Result:
    """Marks a run, or each current run of a sweep or study. Returns the number of `runs`."""
    folder, removes = request.run, request.mode == "untag"
    assert folder
    given = Marks(tuple(request.tags), () if request.note is None else (redaction.redact(request.note),))
    given.check()
    if not (runs := list(finding.current_runs(folder))):
        folder.require(" Name a run, a sweep or a study.")
    had = [Marks.read(run) for run in runs]
    if removes and not any({*own.tags, *own.notes} & {*given.tags, *given.notes} for own in had):
        raise UsageError(f"No run at {folder} has {given}.")
    names = (str(run.path.relative_to(folder.path)) if run is not folder else folder.path.name for run in runs)
    console.show(
        console.columns({name: str(marks.change(run, given, removes)) for name, run in zip(names, runs, strict=True)})
    )
    return {"runs": len(runs)}
