import pytest

from expkit import report
from expkit.commands import study
from tests.studies import fakes
from tests.studies.fakes import world

__all__ = ["world"]


@pytest.fixture
def here(workdir, monkeypatch):
    """Has a study run its jobs in this process, and write no report."""
    monkeypatch.setattr(study, "LocalEngine", fakes.Engine)
    monkeypatch.setattr(report, "refresh", lambda folder: folder / "report.html")
