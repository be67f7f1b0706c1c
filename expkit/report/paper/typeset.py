"""Writes the table as Markdown and as LaTeX. A name stays text in both."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from expkit.report import tables
from expkit.report.paper.table import PaperTable

MARK = "Written by expkit. The next report replaces this file."

_LATEX = {letter: "\\" + letter for letter in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # After a line break or a rule, it would begin an argument. So would a star.
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
}


class Cell(NamedTuple):
    text: str
    is_best: bool = False


class Sheet(NamedTuple):
    """The table as text. The first `labels` columns name the row."""

    header: list[str]
    rows: list[list[Cell]]
    labels: int
    notes: list[str]


def sheet(table: PaperTable) -> Sheet:
    keys, header = table.keys, [table.keys.title(key) for key in table.row_keys]
    rows = [[Cell(keys.shown(text)) for text in place] for place in table.rows]
    for column in table.columns:
        where = ", ".join(
            f"{keys.title(k)} = {keys.shown(v)}" for k, v in zip(table.column_keys, column.place, strict=True)
        )
        header.append(f"{where}: {keys.heading(column.metric)}" if where else keys.heading(column.metric))
        scale, decimals = keys.scale(column.metric), table.decimals(column.metric)
        best = [group for shown in table.by_stage(column) for group in table.best(column, shown)]
        for row, place in zip(rows, table.rows, strict=True):
            group = table.cells.get((place, column.place))
            spread, failed = group and group.spread(column.metric), group and group.failures(column.metric)
            if not (group and spread) or math.isnan(spread.mean):
                row.append(Cell(f"{failed} of {group.seeds} failed" if group and failed else ""))
                continue
            numbers = (f"{scale * own:.{decimals}f}" for own in (spread.mean, spread.deviation) if own is not None)
            caveat = tables.caveat(group, column.metric)
            row.append(Cell(" ± ".join(numbers) + caveat, any(group is own for own in best)))
    seeds: dict[tuple[str | None, ...], list[str]] = {}
    for (place, _), group in table.cells.items():
        seeds.setdefault(place, []).append(str(group.seeds))
    for row, place in zip(rows, table.rows, strict=True):
        row.append(Cell("/".join(seeds[place]) if len(set(seeds[place])) > 1 else seeds[place][0]))
    return Sheet([*header, "seeds"], rows, len(table.row_keys), table.notes)


def markdown(own: Sheet, contrasts: tables.Table) -> str:
    def lines(header: list[str], rows: list[list[Cell]], labels: int) -> str:
        rule = ["---"] * labels + ["---:"] * (len(header) - labels)
        cells = [list(map(markdown_text, header)), rule, *(_row(row, markdown_text, "**{}**") for row in rows)]
        return "\n".join(f"| {' | '.join(row)} |" for row in cells)

    parts = [f"<!-- {MARK} -->", lines(own.header, own.rows, own.labels), *map(markdown_text, own.notes)]
    if contrasts.rows:
        parts.append(lines(contrasts.header, [[Cell(cell.text) for cell in row] for row in contrasts.rows], 3))
    return "\n\n".join(parts) + "\n"


def latex(own: Sheet) -> str:
    """Returns a `tabular` for `\\input`, which needs the package booktabs."""
    rows = [list(map(_latex, own.header)), *(_row(row, _latex, r"\textbf{{{}}}") for row in own.rows)]
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        *(f"% {one_line(note)}" for note in (MARK, *own.notes)),
        rf"\begin{{tabular}}{{{'l' * own.labels}{'r' * (len(own.header) - own.labels)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"),
    ]
    return "\n".join(lines) + "\n"


def _row(row: list[Cell], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold.format(escape(cell.text)) if cell.is_best else escape(cell.text) for cell in row]


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def markdown_text(text: str) -> str:
    # An underscore between letters means nothing, and is common in names.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#]", r"\\\g<0>", one_line(text))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(letter, letter) for letter in one_line(text))
    return re.sub(r"(?<=([-',]))(?=\1)", "{}", escaped)  # Two of these would merge into another sign.
