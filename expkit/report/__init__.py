"""Compares runs: in the terminal, in a page, and in tables and figures for a paper. Nothing here loads TensorFlow."""

import errno
import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from expkit.config import report_settings, syntax
from expkit.config.report_settings import ReportSettings
from expkit.config.statements import Binding
from expkit.errors import UsageError
from expkit.report import ensembles, finding, page, sheet, tables, terminal
from expkit.report.comparison import Comparison
from expkit.report.draws import Draws
from expkit.report.paper import contrasts, typeset
from expkit.report.paper.table import PaperTable
from expkit.runs.directory import RunDirectory
from expkit.runs.finding import is_unit
from expkit.runtime import console
from expkit.storage import atomic

log = logging.getLogger(__name__)


class _Written(NamedTuple):
    comparison: Comparison
    contrasts: tables.Table
    verdicts: list[tables.Verdict]
    folder: Path
    files: list[str]


def write(folder: Path, bindings: Sequence[Binding] = (), replace: bool = False) -> dict[str, float]:
    """Prints a comparison of the runs in `folder`, and writes the report's files there.

    Args:
        bindings: `report.` settings, which apply after those that the folder was launched with.
        replace: Use `bindings` alone.

    Returns:
        The final metrics as `<run>/<metric>`. Values that are not final are left out.
    """
    comparison, differences, verdicts, where, files = _written(folder, _settings(folder, bindings, replace))
    terminal.show(comparison, differences, verdicts)
    console.show(terminal.printable(f"Wrote {where / 'report.csv'} and {where / 'report.html'}"))
    terminal.say(f"For a paper, beside them: {', '.join(files[2:])}")
    runs = comparison.runs
    return {f"{run.name}/{name}": run.last[name].value for run in runs for name in run.last if run.is_final(name)}


def refresh(folder: Path) -> Path:
    """Writes a sweep's or study's report without printing it, unless nothing has changed since. Returns the page."""
    page_file = folder / "report.html"
    stages = "*/" if RunDirectory(folder).study.exists() else ""
    watched = ("study.json", ".expkit/report.gin", f"{stages}sweep.json", f"{stages}[!.]*/", f"{stages}*/evals/*/")
    newest = max(path.stat().st_mtime_ns for pattern in watched for path in folder.glob(pattern))
    if page_file.exists() and page_file.stat().st_mtime_ns > newest:
        return page_file
    try:
        return _written(folder, _settings(folder)).folder / page_file.name
    except UsageError as error:  # Perhaps the runs that the settings name have failed. That is the error to end on.
        log.warning("%s\nThe report is written with the default settings.", error)
        return _written(folder, ReportSettings()).folder / page_file.name


def read(folder: Path) -> Comparison:
    folder = folder.absolute()
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Give --run_dir a run, a sweep or a folder of runs.")
    runs, problems = finding.find(folder)
    if not runs:
        raise UsageError(" ".join([f"There are no runs in {folder}.", *problems]))
    return Comparison(runs, problems)


def table(folder: Path, bindings: Sequence[Binding] = (), replace: bool = False) -> PaperTable:
    """Returns the paper's table as `write` would make it."""
    return PaperTable(read(folder), _settings(folder, bindings, replace))


def _settings(folder: Path, bindings: Sequence[Binding] = (), replace: bool = False) -> ReportSettings:
    file = RunDirectory(folder).report_settings
    stored = syntax.read([file]).bindings if not replace and file.is_file() and file.stat().st_size else []
    return report_settings.read([*stored, *bindings])


def _written(folder: Path, settings: ReportSettings) -> _Written:
    from expkit.report.paper import figures  # Late, since matplotlib takes half a second to import.

    comparison, folder = read(folder), RunDirectory(folder).path
    _require_replaceable(folder)
    table = PaperTable(comparison, settings)
    draws, best = Draws(), ensembles.of_best(comparison)
    differences = contrasts.rows(table, settings, comparison.groups, draws)
    verdicts = [*tables.verdicts(comparison), *(own.verdict(len(comparison.rankings) > 1) for own in best)]
    paper = typeset.sheet(table)
    texts = {
        "report.csv": sheet.text(comparison),
        "report.html": page.text(comparison, folder, verdicts, table, differences, draws),
        "table.md": typeset.markdown(paper, differences),
        "table.tex": typeset.latex(paper),
        "report_groups.csv": sheet.groups_text(comparison),
    }
    if best:
        texts[ensembles.FILE] = json.dumps([own._asdict() for own in best], indent=2) + "\n"
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()} | figures.draw(table)
    try:
        _save(folder, files, (*figures.NAMES, ensembles.FILE))
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        log.warning("%s is read-only, so the report goes to a temporary folder.", folder)
        folder = Path(tempfile.mkdtemp(prefix="expkit-report-"))
        _save(folder, files, ())
    return _Written(comparison, differences, verdicts, folder, list(files))


def _require_replaceable(folder: Path) -> None:
    """A plain folder of runs, such as a project's own, may have someone else's file under a report's name."""
    if is_unit(RunDirectory(folder)):
        return
    for name, sign in {"report.html": b"expkit report", "report.csv": b"run,status"}.items():
        if (folder / name).is_file() and sign not in (folder / name).read_bytes():
            raise UsageError(f"The report would replace {folder / name}, which expkit did not write. Move it first.")


def _save(folder: Path, files: dict[str, bytes], optional: Sequence[str]) -> None:
    for name in ("table.md", "table.tex"):
        if (folder / name).exists() and typeset.MARK.encode() not in (folder / name).read_bytes():
            log.warning("%s is not expkit's, so it is left as it is. Move it to get the report's.", folder / name)
            del files[name]
    for name in set(optional) - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: name == "report.html"):  # The page's time stands for all of them.
        atomic.write_bytes(folder / name, files[name])
