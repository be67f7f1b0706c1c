"""What a command prints at its end: the result, and where the files are."""

import shlex

from expkit.runs import leaks
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result, Results
from expkit.runtime import console
from expkit.storage import atomic


def show(result: Result, run: RunDirectory) -> Result:
    """Prints `result` unless it is empty, and returns it as a plain dict."""
    if not result:
        return {}
    outcome = result if isinstance(result, Outcome) else Outcome(result)
    results, step = outcome.results or Results(run), int(result["global_step"])
    export = outcome.export or run.saved_model
    places = {
        "run": run.path,
        "config": results.folder / run.operative_config.name,
        "output": run.output,
        "details": results.details(step),
        "predictions": results.folder / "predictions",
        "checkpoints": run.checkpoints,
        "best": run.best,
        "export": export,
        "curves": run.tensorboard,
    }
    rows = {name: str(path) for name, path in places.items() if path.exists()}
    if "curves" in rows:
        rows["curves"] = shlex.join(["tensorboard", "--logdir", rows["curves"]])
    if (export / "export.json").exists() and (exported := atomic.read_json(export / "export.json")["step"]) != step:
        rows["export"] += f"  (of step {exported})"
    record, shown = Record.read(run), console.headline(result)
    if record.is_job:
        shown = {name: value for name, value in result.items() if name != "global_step"}
    figures = console.columns({name: console.number(value) for name, value in shown.items()}) or "  The job is done."
    doubts = "".join(f"\n  Not verified: {doubt}" for doubt in outcome.doubts)
    doubts += "".join(f"\n  Mixed history: {change}" for change in record.history(step))
    doubts += "".join(f"\n  Note: {note}" for note in (*leaks.notes(result), *record.accepted()))
    console.show(f"\nResult\n{figures}{doubts}\n\nFiles\n{console.columns(rows)}")
    return dict(result)
