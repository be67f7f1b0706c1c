"""Tabulates accuracy by evaluation set and adaptation step."""

from collections.abc import Mapping
from typing import NamedTuple

from expkit.data.images import suites
from expkit.storage.spreadsheet import csv_file


class Row(NamedTuple):
    name: str
    examples: int
    accuracies: list[float]  # After 0, 1, ... steps.


def accuracy_after(steps: int) -> str:
    return f"accuracy_after_{steps}"


def rows(scores: Mapping[str, float], steps: int) -> list[Row]:
    """Returns a row for each set outside a suite, then rows for each suite's sets followed by the suite's mean.

    `scores` must already include the suites' means.
    """
    grouped = [name for suite, sets in suites.members(scores).items() for name in (*sets, suite)]
    alone = sorted({key.partition("/")[0] for key in scores} - set(grouped))
    return [
        Row(name, int(scores[f"{name}/examples"]), [scores[f"{name}/{accuracy_after(k)}"] for k in range(steps + 1)])
        for name in (*alone, *grouped)
    ]


def as_csv(table: list[Row]) -> bytes:
    header = ["set", "examples", *map(accuracy_after, range(len(table[0].accuracies)))]
    return csv_file([header, *([row.name, row.examples, *row.accuracies] for row in table)], "utf-8")


def as_text(table: list[Row]) -> str:
    width = max(len(row.name) for row in table)
    header = f"  {'':<{width}}  examples" + "".join(f"{step:>8}" for step in range(len(table[0].accuracies)))
    lines = (
        f"  {row.name:<{width}}  {row.examples:>8,}" + "".join(f"{value:>8.1%}" for value in row.accuracies)
        for row in table
    )
    return "\n".join([header, *lines])
