"""`--mode=diff`, tags and notes, and status and clean on a folder."""

import datetime
import os
from pathlib import Path

import pytest

import expkit
from expkit.runs import history
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from tests.studies.fakes import world, write

__all__ = ["world"]

CHILD = "task.adding.parent = %PARENT\nstudy.after = {'PARENT': 'first.gin'}"
JOB = "import expkit\n\n\n@expkit.register('job')\ndef own(output, /, shift: float = 0):\n    return {'loss': %s}\n"


def job(run_dir, *bindings, loss="1 + shift + len(open('data.txt').read())", data="a"):
    Path("own.py").write_text(JOB % loss)
    Path("data.txt").write_text(data)
    Path("own.gin").write_text("import own\nJob.function = @job.own")
    return run_dir and expkit.run("own.gin", bindings, run_dir=run_dir)


def test_two_runs_differ_in_settings_code_data_packages_and_scores(workdir, capsys):
    job("a")
    job("b", "job.own.shift = 2", loss="2 + shift + len(open('data.txt').read())", data="bb")
    record = Record.read(RunDirectory("b"))
    record.attempts[-1]["versions"]["numpy"] = "0.1"
    record.write(RunDirectory("b"))
    counts = expkit.run(mode="diff", run_dir="a", against="b")
    assert counts == {"settings": 1, "code": 1, "data": 1, "packages": 1, "hardware": 0, "scores": 1}
    shown = capsys.readouterr().out
    for part in ("job.own.shift: 0", "-    return {'loss': 1 +", "+    return {'loss': 2 +", "loss: 2 -> 6 (+4)"):
        assert part in shown
    assert not any(expkit.run(mode="diff", run_dir="a", against="a").values())


def test_a_run_is_compared_with_the_files_as_they_are_now(workdir, capsys):
    job("a")
    job(None, loss="7", data="b")
    counts = expkit.run("own.gin", mode="diff", run_dir="a")
    assert (counts["code"], counts["data"], counts["settings"]) == (1, 1, 0)
    assert "+    return {'loss': 7}" in capsys.readouterr().out


def test_a_sweep_or_one_trial_is_compared_with_the_files(world):
    write(first="sweep.seeds = 2")
    expkit.run("first.gin", run_dir="it")
    assert not any(expkit.run("first.gin", mode="diff", run_dir="it").values())
    found = [expkit.run("first.gin", "RATE = 2", "diff", run)["settings"] for run in ("it", "it/seed=1")]
    assert found == [2, 1]


@pytest.mark.parametrize("mark", [{"tag": "good"}, {"note": "Keep\x1b[2J\nthis."}])
def test_clean_keeps_a_marked_run_and_its_parent_wherever_they_move(world, capsys, mark):
    write(first="", second=CHILD)
    expkit.run("second.gin", run_dir="runs/it")
    expkit.run(mode="tag", run_dir="runs/it/second/base", **mark)
    Path("runs").rename("moved")
    expkit.run(mode="status", run_dir="moved")
    assert ("#good" if "tag" in mark else "Note: Keep [2J this.") in capsys.readouterr().out
    expkit.run("second.gin", "first:RATE = 2", run_dir="moved/it")
    assert expkit.run(mode="clean", run_dir="moved", yes=True)["runs"] == 0
    expkit.run(mode="untag", run_dir="moved/it/second/base", **mark)
    assert expkit.run(mode="clean", run_dir="moved", yes=True)["runs"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "tag"}, "needs --tag=NAME or --note"),
        ({"mode": "tag", "tag": "two words"}, "must be one word"),
        ({"mode": "tag", "note": " "}, "must have some text"),
        ({"mode": "untag", "tag": "absent"}, "has #absent"),
        ({"mode": "status", "tag": "x"}, "--tag needs --mode=tag"),
        ({"mode": "diff"}, "either with the run"),
        ({"mode": "pack", "output": "data.txt"}, "data.txt"),
        ({"mode": "pack", "output": "a.zip", "include": "weight"}, "Did you mean 'weights'"),
    ],
)
def test_what_makes_no_sense_is_refused(workdir, options, message):
    job("a")
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run(run_dir="a", **options)


def test_status_has_a_running_jobs_step_score_and_time_left(workdir, capsys):
    run, record = RunDirectory("runs/a"), Record(total_steps=400)
    now = datetime.datetime.now(datetime.UTC)
    with run.locked():
        record.begin_attempt(100, {"started": (now - datetime.timedelta(hours=1)).isoformat()})
        record.write(run)
        history.append(run, 150, {"train/total_loss": 3.0, "eval/accuracy": 0.75})
        history.append(run, 200, {"train/total_loss": 2.0})
        os.utime(run.metrics, (now.timestamp() - 1800,) * 2)  # 100 steps took half an hour, half an hour ago.
        assert expkit.run(mode="status", run_dir="runs")["running"] == 1
    line = capsys.readouterr().out.splitlines()[0]
    assert line.startswith("  a  running  step 200 of 400, eval/accuracy 0.75, about 0:") and line[-10:-8] in (
        "29",
        "30",
    )
