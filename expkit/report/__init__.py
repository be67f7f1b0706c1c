"""Compares runs: in the terminal, in report.csv and in report.html. Nothing here loads TensorFlow."""

import errno
import logging
import tempfile
from pathlib import Path

from expkit.errors import UsageError
from expkit.report import finding, page, sheet, terminal
from expkit.report.comparison import Comparison
from expkit.runs import atomic
from expkit.runtime import console

log = logging.getLogger(__name__)


def write(folder: Path) -> dict[str, float]:
    """Prints a comparison of the runs in `folder`, and writes report.csv and report.html there.

    Returns the final metrics as `<run>/<metric>`. Values that are not final are left out.
    """
    comparison, page_file = _written(folder)
    terminal.show(comparison)
    console.show(terminal.printable(f"Wrote {page_file.with_suffix('.csv')} and {page_file}"))
    runs = comparison.runs
    return {f"{run.name}/{name}": run.last[name].value for run in runs for name in run.last if run.is_final(name)}


def refresh(study: Path) -> Path:
    """Writes a study's report without printing it, unless no stage or run has changed since. Returns the page."""
    page_file, watched = study / "report.html", ("study.json", "*/sweep.json", "*/*/", "*/*/evals/*/")
    newest = max(path.stat().st_mtime_ns for pattern in watched for path in study.glob(pattern))
    return page_file if page_file.exists() and page_file.stat().st_mtime_ns > newest else _written(study)[1]


def _written(folder: Path) -> tuple[Comparison, Path]:
    folder = folder.absolute()
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Give --run_dir a run, a sweep or a folder of runs.")
    runs, problems = finding.find(folder)
    if not runs:
        raise UsageError(" ".join([f"There are no runs in {folder}.", *problems]))
    comparison = Comparison(runs, problems)

    files = {"report.csv": sheet.text(comparison), "report.html": page.text(comparison, folder.name)}
    try:
        _save(folder, files)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        log.warning("%s is read-only, so the report goes to a temporary folder.", folder)
        folder = Path(tempfile.mkdtemp(prefix="expkit-report-"))
        _save(folder, files)
    return comparison, folder / "report.html"


def _save(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        atomic.write_text(folder / name, text)
