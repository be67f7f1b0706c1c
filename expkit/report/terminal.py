"""Prints a comparison."""

import re
import sys
from collections.abc import Sequence

import rich.box
import rich.console
import rich.table

from expkit.report import directions, tables
from expkit.report.comparison import Comparison
from expkit.runtime import console

_MOST_ROWS, _MOST_SETTINGS, _MOST_SCORES, _LONGEST_VALUE = 100, 6, 2, 100
_TITLE_WIDTH = 13


def show(comparison: Comparison) -> None:
    """Prints as much as a screen can take, and says what is left to the files."""
    settings, scores = comparison.settings[:_MOST_SETTINGS], comparison.scores[:_MOST_SCORES]
    _print_table(tables.runs(comparison, settings, scores))
    _print("", ", ".join(f"{count} {status}" for status, count in comparison.statuses().items()) + ".")
    if more := comparison.settings[_MOST_SETTINGS:]:
        _print(f"More settings differ: {_some(more)}.")
    if more := comparison.scores[_MOST_SCORES:]:
        _print(f"More metrics: {_some(more)}.")
    if any(metric in run.last and not run.is_final(metric) for run in comparison.runs for metric in scores):
        _print(tables.LEGEND)
    if unverified := comparison.unverified():
        _print(unverified)
    for goal in filter(None, map(comparison.goals.get, scores)):
        _print(f"{goal.metric}: {directions.describe(goal)}.")

    # Damage comes first, so that it is never among what is cut.
    noted = sorted((run for run in comparison.runs if run.notes), key=lambda run: run.status != "damaged")
    if notes := [*comparison.problems, *(f"{run.name} ({run.status}): {' '.join(run.notes)}" for run in noted)]:
        _print("", "Notes", *(f"  {note}" for note in notes[:_MOST_ROWS]))
        _print_rest(len(notes))
    if (means := tables.seeds(comparison, settings, scores)).rows:
        _print("", "Mean ± standard deviation over seeds")
        _print_table(means)
    for verdict in tables.verdicts(comparison):
        outcome = f": {verdict.value}  {verdict.subject}" if verdict.subject else ""
        _print("", verdict.title + outcome, f"  {verdict.remark}")
    _print("")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey, and what the output's encoding lacks."""
    spelt = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return spelt.encode(encoding, "backslashreplace").decode(encoding)


def _print(*lines: str) -> None:
    console.show("\n".join(map(printable, lines)))


def _print_rest(rows: int) -> None:
    if rows > _MOST_ROWS:
        _print(f"... and {rows - _MOST_ROWS} more, in report.csv and report.html.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} others" if names[6:] else "") + " (see the files)"


def _stacked(title: str) -> str:
    """Breaks a title into lines that are about as narrow as the numbers below it."""
    lines = [""]
    for part in re.split(r"(?<=[./_])", title):
        if lines[-1] and len(lines[-1] + part) > _TITLE_WIDTH:
            lines.append("")
        lines[-1] += part
    return "\n".join(lines)


def _print_table(table: tables.Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for place, title in enumerate(table.header):
        shown.add_column(_stacked(printable(title)), no_wrap=True, max_width=_LONGEST_VALUE if place else None)
    for row in table.rows[:_MOST_ROWS]:
        shown.add_row(*(printable(cell.text) for cell in row))
    # Fitting the table to the terminal would cut digits off.
    renderer = rich.console.Console(markup=False, emoji=False, highlight=False, width=10_000)
    with renderer.capture() as rendered:
        renderer.print(shown)
    console.show(rendered.get().removesuffix("\n"))
    _print_rest(len(table.rows))
