"""Prints a comparison."""

import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import rich.box
import rich.console
import rich.table
from rich.cells import cell_len

from expkit.report import ranking, tables
from expkit.report.comparison import Comparison
from expkit.runtime import console

_MOST_ROWS, _MOST_SETTINGS, _MOST_SCORES, _LONGEST_VALUE = 100, 6, 2, 100
_TITLE_WIDTH, _NARROWEST_TEXT, _WIDTH_OF_LOGS = 13, 16, 200


def show(comparison: Comparison, contrasts: tables.Table, verdicts: Sequence[tables.Verdict]) -> None:
    """Prints as much as a screen can take, and says what is left to the files."""
    settings, scores = comparison.leading[:_MOST_SETTINGS], comparison.scores[:_MOST_SCORES]
    _print_table(tables.runs(comparison, settings, scores), settings, scores)
    say("", ", ".join(f"{count} {status}" for status, count in comparison.statuses().items()) + ".")
    if more := [key for key in comparison.settings if key not in settings]:
        say(f"More settings differ: {_some(more)}.")
    if more := comparison.scores[_MOST_SCORES:]:
        say(f"More metrics: {_some(more)}.")
    if any(metric in run.last and not run.is_final(metric) for run in comparison.runs for metric in scores):
        say(tables.LEGEND)
    if unverified := comparison.unverified():
        say(unverified)
    for goal in filter(None, map(comparison.goals.get, scores)):
        say(f"{goal.metric}: {ranking.describe(goal)}.")

    # Damage comes first, so that it is never among what is cut.
    noted = sorted((run for run in comparison.runs if run.notes), key=lambda run: run.status != "damaged")
    if notes := [*comparison.problems, *(f"{run.name} ({run.status}): {' '.join(run.notes)}" for run in noted)]:
        say("", "Notes", *(f"  {note}" for note in notes[:_MOST_ROWS]))
        _print_rest(len(notes))
    if (means := tables.seeds(comparison, settings, scores)).rows:
        say("", "Mean ± standard deviation over seeds")
        _print_table(means, settings, scores)
    for verdict in verdicts:
        outcome = f": {verdict.value}  {verdict.subject}" if verdict.value else ""
        say("", verdict.title + outcome.rstrip(), f"  {verdict.remark}")
    for first, second, metric, difference, interval, method, outlook in contrasts.rows:
        bounds = interval.text and f", 95% interval {interval.text}"
        say("", f"{first.text} minus {second.text}", f"  {metric.text}: {difference.text}{bounds}; {method.text}.")
        if outlook.text:
            say(f"  {outlook.text}")
    say("")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey, and what the output's encoding lacks."""
    spelt = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return spelt.encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str) -> None:
    options: Any = {"subsequent_indent": "  ", "break_on_hyphens": False, "break_long_words": False}
    # Only a terminal gets wrapped lines, so that a log can still be searched.
    width = _width() if sys.stdout.isatty() else sys.maxsize
    console.show("\n".join(textwrap.fill(printable(line), width, **options) for line in lines))


def _width() -> int:
    return shutil.get_terminal_size((_WIDTH_OF_LOGS, 0)).columns


def _print_rest(rows: int) -> None:
    if rows > _MOST_ROWS:
        say(f"... and {rows - _MOST_ROWS} more, in report.csv and report.html.")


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


def _print_table(table: tables.Table, settings: Sequence[str], scores: Sequence[str]) -> None:
    """To fit the terminal, it leaves out whole columns and then folds long text. It never cuts a number."""
    titles = [_stacked(printable(title)) for title in table.header]
    rows = [[printable(cell.text) for cell in row] for row in table.rows[:_MOST_ROWS]]
    widths = {
        place: max(map(cell_len, [*title.split("\n"), *(row[place] for row in rows)]))
        for place, title in enumerate(titles)
    }
    has_names = table.header[0] in ("run", "first run")
    texts = [place for place in widths if table.header[place] in settings or (has_names and not place)]
    widths |= {place: min(widths[place], _LONGEST_VALUE) for place in texts if place}

    def excess() -> int:
        return sum(widths.values()) + 2 * (len(widths) - 1) - _width()

    # A run's name repeats its swept settings, so those can go. Without names, they tell the rows apart.
    droppable = settings if has_names else ()
    spare = [*(f"best {score}" for score in scores[:0:-1]), *droppable[::-1], *scores[:0:-1]]
    dropped = []
    for title in [*spare, *(f"best {score}" for score in scores[:1]), "step"]:
        if excess() > 0 and title in table.header:
            del widths[table.header.index(title)]
            dropped.append(title)
    while excess() > 0 and (wide := [place for place in texts if widths.get(place, 0) > _NARROWEST_TEXT]):
        widths[max(wide, key=widths.__getitem__)] -= 1

    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for place, width in widths.items():
        shown.add_column(titles[place], width=width, overflow="fold")
    for row in rows:
        shown.add_row(*(row[place] for place in widths))
    renderer = rich.console.Console(markup=False, emoji=False, highlight=False, width=10_000)
    with renderer.capture() as rendered:
        renderer.print(shown)
    console.show(rendered.get().removesuffix("\n"))
    _print_rest(len(table.rows))
    if dropped:
        say(f"Left out, to fit the terminal: {_some(dropped[::-1])}.")
