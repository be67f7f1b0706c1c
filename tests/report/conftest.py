import re

import pytest

from expkit import report
from tests.report.written import sheet


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Drawing takes a second, so only the tests with `figure` in their name do it."""
    if "figure" not in request.node.name:
        monkeypatch.setattr("expkit.report.paper.figures.draw", lambda table: {})


@pytest.fixture
def no_outlook(monkeypatch):
    """Finding how many more seeds would settle a difference takes far longer than its interval does."""
    monkeypatch.setattr("expkit.report.intervals.MOST_SEEDS", 0)


@pytest.fixture
def compare(tmp_path, capsys):
    """Reports on a folder. Returns what was printed, with runs of spaces made one, and the rows of report.csv."""

    def compare(folder=tmp_path):
        report.write(folder)
        return re.sub(r" +", " ", capsys.readouterr().out), sheet(folder)

    return compare
