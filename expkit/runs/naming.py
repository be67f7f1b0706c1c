"""Where a run lives when no --run_dir is given."""

from pathlib import Path

from expkit.config import settings
from expkit.config.spec import Spec
from expkit.errors import ExpkitError
from expkit.parameters import Role
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record

ROOT = Path("runs")
_MOST_LISTED = 5


def default_directory(spec: Spec, is_sweep: bool = False) -> RunDirectory:
    """For a sweep, `spec` is the config without it, so that adding trials finds the same directory."""
    digest = settings.digest(spec.settings, salt="sweep" if is_sweep else "")
    return RunDirectory(ROOT / f"{spec.origin.stem if spec.origin else 'run'}-{digest}")


def require_run(spec: Spec, run: RunDirectory) -> None:
    """Raises unless there is a run, and then lists the nearest ones."""
    if not run.exists():
        run.require(near_matches(spec, run))


def near_matches(spec: Spec, wanted: RunDirectory) -> str:
    """Lists the runs beside `wanted` whose settings are closest to `spec`, with their differences, if there are any."""
    found = []
    for record in wanted.path.parent.glob(f"*/{wanted.record.name}"):
        try:
            stored = Record.read(RunDirectory(record.parent)).settings
        except (ExpkitError, OSError):
            continue
        changes = settings.changes(stored, spec.settings, Role.TRAINING)
        differences = "; ".join(f"{change.key} = {change.old}" for change in changes[:4] if change.old)
        more = f" and {len(changes) - 4} more" if len(changes) > 4 else ""
        found.append((len(changes), f"\n  {record.parent}  ({differences or 'the same training settings'}{more})"))
    listed = "".join(line for _, line in sorted(found)[:_MOST_LISTED])
    return listed and f" The nearest runs, which --run_dir selects:{listed}"
