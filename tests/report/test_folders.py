"""Folders that are at work, damaged, read-only or oddly named."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from expkit import UsageError, report
from expkit.runs.results import Results
from expkit.storage import atomic
from tests.report.written import ACCURACY, run, sheet, sweep


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_run_is_running_only_while_its_trainer_lives(tmp_path, compare):
    folder = run(tmp_path / "one", 0.5, status="running")
    with folder.metrics.open("a") as file:
        file.write('{"step": 20, "train/total_loss": 1}\n{"step": 30, "tra')
    (folder.path / ".result_30.json.1234.draft").write_text("{")
    with folder.locked():
        text, _ = compare()
    assert "one running 20/100 (0.5)" in text and "Notes" not in text
    assert compare()[1]["one"]["status"] == "killed"


@pytest.mark.slow
def test_the_command_loads_no_tensorflow_and_writes_only_its_own_files(tmp_path):
    run(tmp_path / "runs/one", 0.5, status="running")
    before = files(tmp_path)
    command = [sys.executable, "-X", "importtime", Path(__file__).parents[2] / "run.py", "--mode=report"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "killed" in done.stdout and "tensorflow" not in done.stderr and "keras" not in done.stderr
    written = {path.name for path, _ in files(tmp_path).items() ^ before.items()}
    assert written == {"report.csv", "report.html", "report_groups.csv", "table.md", "table.tex"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", b"{"),
        ("run.json", b"\xff\x00"),
        ("run.json", None),
        ("run.json", b'{"format_version": 99}'),
        ("run.json", b'{"format_version": 1, "attempts": [{}], "settings": {"a": 1}}'),
        ("metrics.jsonl", b'\x00\x00\n{"step": 10}\n'),
        ("metrics.jsonl", b'{"step": 10, "eval/accuracy": "high"}\n'),
        ("metrics.jsonl", b'{"step": 10, "eval/acc'),
        ("result_10.json", b"[]"),
    ],
)
def test_a_damaged_run_is_flagged_and_spoils_nothing(tmp_path, compare, name, content):
    sweep(tmp_path, [(1, 0, "completed", 0.5), (1, 1, "completed", 0.7), (1, 2, "completed", 0.99)])
    path = tmp_path / "RATE=1,seed=2" / name
    path.write_bytes(content) if content else path.unlink()
    text, _ = compare()
    assert f"RATE=1,seed=2 (damaged): {name}" in text
    assert "0.6 ± 0.14 (2 of 3 seeds)" in text and "Best trial: 0.7 " in text
    assert str(tmp_path) not in (tmp_path / "report.html").read_text("utf-8")


def test_the_trials_of_a_damaged_sweep_are_still_listed(tmp_path, compare):
    sweep(tmp_path, [(1, 0, "completed", 0.5)])
    (tmp_path / "sweep.json").write_text("{}")
    text, rows = compare()
    assert "sweep.json is damaged" in text and rows["RATE=1,seed=0"][ACCURACY] == "0.5"


def test_a_result_that_vanishes_is_no_damage(tmp_path, compare, monkeypatch):
    run(tmp_path / "one", 0.5)
    monkeypatch.setattr(Results, "steps", lambda self: [10, 20])
    assert compare()[1]["one"]["status"] == "completed"


def test_a_sweep_that_has_not_begun(tmp_path, compare):
    sweep(tmp_path, [(1, 0, None), (2, 0, None)])
    text, rows = compare()
    assert "2 not started" in text and "No best trial" in text and rows["RATE=2,seed=0"]["RATE"] == "2"


def test_a_read_only_folder_gets_its_report_elsewhere(tmp_path, monkeypatch, capsys):
    run(tmp_path / "runs/one", 0.5)
    staged = atomic.staged

    def refusing(path):  # Permissions would not stop root.
        if path.parent.name == "runs":
            raise OSError(errno.EROFS, "Read-only file system")
        return staged(path)

    monkeypatch.setattr(atomic, "staged", refusing)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    report.write(tmp_path / "runs")
    (elsewhere,) = tmp_path.glob("expkit-report-*")
    assert str(elsewhere) in capsys.readouterr().out and "one" in sheet(elsewhere)


@pytest.mark.parametrize("name", ["", "missing"])
def test_a_folder_without_runs_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match=r"There (is|are) no"):
        report.write(tmp_path / name)
    assert not files(tmp_path)


def test_names_stay_text_in_the_csv_and_the_terminal(tmp_path, compare):
    run(tmp_path / "=1+1", -0.5, metric="=set/x", settings={"a.b": "@model.resnet", "a.c": "-1"})
    run(tmp_path / "[red]\x1b[2J\udcff", 0.5)
    text, rows = compare()
    assert r"[red]\x1b[2J\udcff" in text
    assert [rows["'=1+1"][column] for column in ("'=set/x", "a.b", "a.c")] == ["-0.5", "'@model.resnet", "-1"]
