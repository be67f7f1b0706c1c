"""Sweeps, searches and studies whose files, parents or metrics change, and which move."""

import shutil
from pathlib import Path

import pytest

from tests.runs.line import START, edit
from tests.runs_on_disk import csv_rows, load
from tests.studies import project
from tests.studies.project import attempts, exact_error, replace

pytestmark = pytest.mark.slow

SEARCH = """include 'common.gin'
sweep.search = {'LEARNING_RATE': [0.02]}
sweep.trials = 1
sweep.metric = 'error'
sweep.direction = 'min'
"""


@pytest.fixture(autouse=True)
def files(workdir, monkeypatch):
    """The first stage is a search, and the task's loss is multiplied by the number in a file."""
    (workdir / "here").mkdir()
    monkeypatch.chdir(workdir / "here")
    project.write()
    Path("first.gin").write_text(SEARCH)
    Path("paper.gin").write_text("study.parts = ['final.gin']\n")
    Path("factor.txt").write_text("1")
    replace("line_task.py", "line_constants.WEIGHT", "float(Path('factor.txt').read_text())")


@pytest.fixture
def command(cli):
    return lambda *flags, **options: cli(*flags, cwd=Path.cwd(), **options)


def final_error():
    (row,) = (row for row in csv_rows("runs/paper/report.csv") if row["run"].startswith("final/"))
    return pytest.approx(float(row["eval/error"]), rel=1e-4)


def test_a_study_follows_files_and_metrics_and_stays_current_after_a_move(command, workdir, monkeypatch):
    command("--gin_file=paper.gin")
    assert final_error() == exact_error(0.02, 0.1)
    first = attempts()

    monkeypatch.chdir(shutil.move(workdir / "here", workdir / "there"))
    assert "2 done." in command("--gin_file=paper.gin", "--mode=status").stdout
    moved = command("--gin_file=paper.gin")
    assert "0 to run" in moved.stderr and "Not verified" not in moved.stdout
    assert not any("/here" in path.read_text() for path in Path("runs").rglob("config.gin"))

    Path("line_constants.py").write_text("WEIGHT = 1.0\nSCALE = 2.0\n")
    command("--gin_file=paper.gin")
    assert (final_error(), attempts()) == (2 * exact_error(0.02, 0.1), first)

    Path("factor.txt").write_text("0.5")
    command("--gin_file=paper.gin")
    assert final_error() == 2 * exact_error(0.01, 0.05)
    both = attempts()
    Path("factor.txt").write_text("1")
    command("--gin_file=paper.gin")
    assert (final_error(), attempts(), len(both)) == (2 * exact_error(0.02, 0.1), both, 4)


def test_a_child_follows_a_deleted_parent_that_comes_back_with_other_weights(command):
    Path("first.gin").write_text("include 'common.gin'\nimport starting\nExperiment.task = @task.start\n")
    Path("starting.py").write_text(
        "import pathlib, expkit, line_task\n@expkit.register('task', 'start')\nclass Start(line_task.Line):\n"
        "    def loss(self, *inputs):\n"
        "        return float(pathlib.Path('start.txt').read_text()) * super().loss(*inputs)[0], {}\n"
    )
    replace("final.gin", "after_best", "after")
    Path("start.txt").write_text("1")
    command("--gin_file=paper.gin")
    shutil.rmtree("runs/paper/first/base")
    Path("start.txt").write_text("0.5")
    command("--gin_file=paper.gin")
    assert final_error() == exact_error(0.05, 0.1)


def test_a_search_of_format_1_in_a_study_goes_on_from_its_database(command):
    command("--gin_file=paper.gin")
    (database,) = Path("runs/paper/first").glob("*.db")
    database.rename(database.with_name("search-earlier.db"))
    replace("runs/paper/first/sweep.json", database.name, "search-earlier.db")
    replace("runs/paper/first/sweep.json", '"format_version": 2', '"format_version": 1')
    before = attempts()
    for _ in range(2):
        assert "0 to run" in command("--gin_file=paper.gin").stderr
    assert (attempts(), [path.name for path in database.parent.glob("*.db")]) == (before, ["search-earlier.db"])


def test_a_search_evaluates_again_after_an_edited_metric_and_refuses_an_edited_file(command, workdir, monkeypatch):
    search = "--gin_file=first.gin", "--run_dir=search"
    command(*search)
    monkeypatch.chdir(shutil.copytree(workdir / "here", workdir / "there"))
    Path("line_constants.py").write_text("WEIGHT = 1.0\nSCALE = 2.0\n")
    command(*search)
    (trial,) = Path("search").glob("000-*")
    assert load(trial / "result.json")["eval/error"] == pytest.approx(2 * exact_error(0.02), rel=1e-4)
    assert len(load(trial / "run.json")["attempts"]) == 1
    Path("factor.txt").write_text("0.5")
    assert "content of factor.txt: " in command(*search, code=2).stderr


def test_an_open_search_needs_consent_for_edited_code(command):
    search = "--gin_file=first.gin", "--run_dir=search", "--gin_bindings=sweep.trials=2"
    command(*search[:2])
    edit(START, weight=1.5)
    assert "--allow_changes to resume" in command(*search, code=2).stderr
    command(*search, "--allow_changes")
    command("--mode=report", "--run_dir=search")
    assert len({row["code of line_constants"] for row in csv_rows("search/report.csv")}) == 2
