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
    terminal.show(comparison)
    console.show(terminal.printable(f"Wrote {' and '.join(str(folder / name) for name in files)}"))
    return {f"{run.name}/{name}": run.last[name].value for run in runs for name in run.last if run.is_final(name)}


def _save(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        atomic.write_text(folder / name, text)
