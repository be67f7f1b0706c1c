"""report.csv and report_groups.csv: a row for each run, and for each setting, with numbers at full precision."""

from expkit.report import differences, tables
from expkit.report.comparison import Comparison
from expkit.report.ranking import Spread
from expkit.report.run import Run
from expkit.runs.sweep import is_repeat
from expkit.storage.spreadsheet import as_text, csv_file


def text(comparison: Comparison) -> str:
    return _csv(*of_runs(comparison))


def groups_text(comparison: Comparison) -> str:
    settings = [key for key in comparison.settings if not is_repeat(key)]
    kinds = ("mean", "deviation", "seeds", "failed")
    header = [
        "group",
        "first run",
        "sweep",
        "seeds",
        *settings,
        *(f"{k} {m}" for m in comparison.scores for k in kinds),
        tables.MIXED,
    ]
    rows: list[list[object]] = []
    for place, group in enumerate(comparison.groups, 1):
        rows.append([place, group.runs[0].name, group.runs[0].sweep, group.seeds, *map(group.value, settings)])
        for metric in comparison.scores:
            rows[-1] += [*(group.spread(metric) or (None, None, 0)), group.failures(metric)]
        rows[-1].append("yes" if tables.is_mixed(group) else "no")
    return _csv(header, rows)


def _csv(header: list[str], rows: list[list[object]]) -> str:
    return csv_file([map(as_text, header), *(map(_cell, row) for row in rows)]).decode()


def of_runs(comparison: Comparison) -> tuple[list[str], list[list[object]]]:
    """A metric's own column has only final values, so that averaging it elsewhere is safe; `latest` has the rest."""
    parents = {run.text: parent.text for run, parent, _ in tables.parents(comparison).rows}
    rows = {}
    for place, group in enumerate(comparison.groups, 1):
        spreads = {metric: group.spread(metric) for metric in comparison.scores if group.seeds > 1}
        for run in group.runs:
            about = {"run": run.name, "status": run.status, "step": run.step, "total_steps": run.total_steps}
            about |= {"group": place, "parent": parents.get(run.name), "notes": " ".join(run.notes)}
            about[tables.MIXED] = "yes" if run.changes else "no"
            about["verified"] = "yes" if run.is_verified else "no"
            about |= {"tags": " ".join(run.marks.tags), "note": " ".join(run.marks.notes)} if run.marks else {}
            rows[run.name] = about | _values(comparison, run) | _means(run, spreads)

    used = dict.fromkeys(column for row in rows.values() for column in row)
    kinds = ("{}", "latest {}", "best {}", "best step {}", "mean {}", "deviation {}", "seeds {}")
    headline = [kind.format(metric) for metric in comparison.metrics for kind in kinds]
    first = [
        "run",
        "status",
        "step",
        "total_steps",
        "group",
        *comparison.settings,
        *headline,
        "parent",
        tables.MIXED,
        "verified",
        "notes",
    ]
    header = [column for column in dict.fromkeys([*first, *used]) if column in used]

    return header, [[rows[run.name].get(column) for column in header] for run in comparison.runs]


def _values(comparison: Comparison, run: Run) -> dict[str, object]:
    row: dict[str, object] = {key: run.value(key) for key in comparison.settings}
    row |= dict.fromkeys(comparison.metrics)
    row |= {metric if run.is_final(metric) else f"latest {metric}": last.value for metric, last in run.last.items()}
    for metric, goal in comparison.goals.items():
        if best := run.best(goal):
            row |= {f"best {metric}": best.value, f"best step {metric}": best.step}
    return row


def _means(run: Run, spreads: dict[str, Spread | None]) -> dict[str, object]:
    return {
        f"{kind} {metric}": value
        for metric, spread in spreads.items()
        if spread and run.is_final(metric)
        for kind, value in spread._asdict().items()
    }


def _cell(value: object) -> object:
    """Escapes text that a spreadsheet would run, but not a negative number."""
    is_text = isinstance(value, str) and not (value.startswith("-") and isinstance(differences.parsed(value), float))
    return as_text(str(value)) if is_text else value
