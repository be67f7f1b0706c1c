"""Studies with real processes and real training. test_ledger.py and test_scheduler.py check the decisions."""

import contextlib
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.runs_on_disk import assert_same_run, csv_rows, flags, load
from tests.studies import project
from tests.studies.project import attempts, exact_error, expected, replace

pytestmark = [pytest.mark.slow, pytest.mark.bare]

PAPER = ("--gin_file=paper.gin", "--jobs=2")
LOW, HIGH = "LEARNING_RATE=0.01", "LEARNING_RATE=0.02"
RUNS = [f"final/{HIGH}", f"first/{LOW}", f"first/{HIGH}", f"second/{LOW}", f"second/{HIGH}"]


@pytest.fixture(autouse=True)
def files(workdir):
    project.write()


def reported():
    return {row["run"]: float(row["eval/error"]) for row in csv_rows("runs/paper/report.csv")}


def started_by(cli):
    before = attempts()
    cli(*PAPER)
    return sorted(name.partition("-")[0] for name, count in attempts().items() if before.get(name) != count)


def assert_right():
    assert exact_error(0.02) > exact_error(0.015) > exact_error(0.01)
    values = [expected(0.02, 0.1), expected(0.01), expected(0.02), expected(0.01, 0.03), expected(0.02, 0.03)]
    assert reported() == dict(zip(RUNS, values, strict=True))


@pytest.mark.bare("export")
def test_a_study_waits_fails_goes_on_and_equals_its_runs_alone(start, cli, workdir):
    Path(f"hold-{HIGH}").touch()
    study = start(*PAPER).until(f"Finished second/{LOW}")
    assert "2 done, 1 running, 2 waiting." in cli(*PAPER, "--mode=status").stdout
    assert "Another trainer" in cli(*PAPER, code=2).stderr
    Path(f"fail-{HIGH}").touch()
    Path(f"hold-{HIGH}").unlink()
    assert f"could not start:\n  first/{HIGH}: ValueError: Told to fail." in study.wait(1).stderr
    Path(f"fail-{HIGH}").unlink()
    assert started_by(cli) == [RUNS[0], RUNS[2], RUNS[4]]
    assert_right()
    exported = sorted(path.parents[2] for path in Path("runs/paper").rglob("saved_model.pb"))
    assert exported == [Path("runs/paper", RUNS[0])]  # Nothing says whether a lower `error` is better in `second`.

    parent = workdir / "runs/paper/first" / LOW
    cli("--gin_file=child.gin", *flags(f"PARENT = '{parent}'", "LEARNING_RATE = 0.03"), "--run_dir=alone")
    assert_same_run("alone", f"runs/paper/second/{LOW}")

    # An export must not be left with older weights.
    cli(*PAPER, "--gin_bindings=final:Experiment.train_steps=7", "--allow_changes")
    assert load(f"runs/paper/{RUNS[0]}/export/saved_model/export.json")["step"] == 7


def test_a_search_and_its_child_follow_files_and_metrics_and_stay_current_after_a_move(cli, workdir, monkeypatch):
    def command(*more):
        return cli("--gin_file=final.gin", "--run_dir=runs/paper", *more, cwd=Path.cwd())

    def final_error():
        (value,) = (value for name, value in reported().items() if name.startswith("final/"))
        return pytest.approx(value, rel=1e-4)

    replace(
        "first.gin", "grid = {'LEARNING_RATE': [0.01, 0.02]}", "search = {'LEARNING_RATE': [0.02]}\nsweep.trials = 1"
    )
    replace("line_task.py", "line_constants.WEIGHT", "float(Path('factor.txt').read_text())")
    Path("factor.txt").write_text("1")
    command()
    assert final_error() == exact_error(0.02, 0.1)
    first = attempts()

    monkeypatch.chdir(shutil.move(workdir, workdir.with_name(f"{workdir.name}-moved")))
    Path("line_constants.py").write_text("WEIGHT = 1.0\nSCALE = 2.0\n")
    assert "Not verified" not in command().stdout
    assert (final_error(), attempts()) == (2 * exact_error(0.02, 0.1), first)
    assert not any(f"{workdir}/" in path.read_text() for path in Path("runs").glob("*/*/*/config.gin"))

    Path("factor.txt").write_text("0.5")
    assert "content of factor.txt: " in command("--mode=status").stdout
    command()
    assert (final_error(), len(attempts())) == (2 * exact_error(0.01, 0.05), 4)


def test_after_kills_the_same_command_finishes_with_the_same_results(start):
    Path(f"hold-{HIGH}").touch()
    study = start(*PAPER).until(f"Started second/{LOW}")
    children = psutil.Process(study.pid).children()
    study.kill()  # Its children save and stop by themselves, and the next command waits for that.
    study = start(*PAPER).until(" to run, ")
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    children = psutil.Process(study.until(f"Started first/{HIGH}").pid).children()
    study.kill()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.send_signal(signal.SIGKILL)
    again = start(*PAPER)
    Path(f"hold-{HIGH}").unlink()
    again.wait(0)
    assert list(attempts()) == RUNS
    assert attempts()[f"first/{LOW}"] == 1
    assert_right()


def test_a_job_runs_the_code_that_was_launched_and_refuses_other_data(cli, workdir):
    replace("first.gin", "[0.01, 0.02]", "[0.01]")
    setup = """
        from pathlib import Path
        from expkit.engines.local import LocalEngine
        from tests.runs.line import START, edit
        submit = LocalEngine.submit
        def after_an_edit(self, job, *rest):
            edit(START, weight=3.0, train_data=2 if job.directory.path.parent.name == "second" else 0)
            return submit(self, job, *rest)
        LocalEngine.submit = after_an_edit
    """
    assert "The data changed after this run was planned" in cli("--gin_file=second.gin", setup=setup, code=1).stderr
    assert load(f"runs/second/first/{LOW}/result.json")["eval/error"] == expected(0.01)
    assert "so the copy in" in Path(f"runs/second/first/{LOW}/logs/console.log").read_text()
