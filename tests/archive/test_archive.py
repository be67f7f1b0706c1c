"""Packing and verifying, with a paper of jobs."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import expkit
from expkit import report
from expkit.archive import unpacking
from expkit.archive.cells import Cell, Verdict
from expkit.commands import study
from expkit.runs import configs, provenance
from tests.jobs import project
from tests.studies import fakes
from tests.studies.project import replace

SECRET = "hunter2-canary-9X"


@pytest.fixture
def paper(workdir, monkeypatch):
    """Runs the paper in author/, with its data outside that folder, and returns a function that packs it."""
    monkeypatch.setattr(study, "LocalEngine", fakes.Engine)
    for name in ("author", "store", "reader"):
        Path(name).mkdir()
    monkeypatch.chdir("author")
    Path("steps.py").write_text(project.STEPS)
    Path("paper_util.py").write_text(project.UTIL)
    (workdir / "store/raw.txt").write_text("1.0 2.0 3.0 6.0")
    Path("clean.gin").write_text(
        f"import steps\nJob.function = @job.clean\njob.clean.raw = '{workdir}/store/raw.txt'  # From {workdir}/author\n"
        f"# https://me:{SECRET}@localhost/raw\nJob.mirror = '{workdir}/mirror'\n"
    )
    Path("fit.gin").write_text(
        "import steps\nJob.function = @job.fit\nstudy.after = {'TABLE': ('clean.gin', 'numbers.json')}\n"
        "job.fit.table = %TABLE\nsweep.grid = {'job.fit.guess': [1.0, 2.0]}\nsweep.seeds = 2\nsweep.metric = 'loss'\n"
    )
    expkit.run("fit.gin", "fit:job.fit.shift = 0.5", run_dir="runs/paper")

    def pack(name="paper.zip", **options):
        monkeypatch.chdir(workdir / "author")
        expkit.run(mode="pack", run_dir="runs/paper", output=workdir / "reader" / name, **options)
        monkeypatch.chdir(workdir / "reader")
        return members(name)

    return pack


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(file, content):
    with zipfile.ZipFile(file, "w") as archive:
        for name, own in content.items():
            archive.writestr(name, own)


def verify(run_dir="verified", **options):
    return expkit.run(mode="verify", input="paper.zip", run_dir=run_dir, **options)


@pytest.mark.slow
def test_an_archive_has_no_secret_or_path_is_the_same_each_time_and_verifies_elsewhere(paper, workdir, capsys):
    replace("fit.gin", "[1.0, 2.0]", "[9.0]")  # An edit since the launch is no part of it.
    content = paper()
    for word in (SECRET, str(workdir), "Job.mirror = '[", "1.0 2.0 3.0 6.0"):
        assert not [name for name, own in content.items() if word.encode() in own or word in name]
    assert "numpy==" in content["requirements.txt"].decode()
    (row,) = [line for line in content["README.md"].decode().splitlines() if line.startswith("| ") and "loss" in line]
    assert ("| 0, 1 |" in row, "in 5 run(s)" in row, "1 setting(s) in clean, 2 setting(s) in fit" in row) == (True,) * 3
    assert "2 time(s) for these runs, 4 with all that were tried" in row

    (workdir / "author/runs/paper/report.html").unlink()
    paper("again.zip")
    assert Path("again.zip").read_bytes() == Path("paper.zip").read_bytes()

    for name in ("author", "mirror"):
        shutil.rmtree(workdir / name)
    with pytest.raises(expkit.UsageError, match=r"needs the data 'elsewhere/1/raw\.txt'"):
        verify()
    shutil.move(workdir / "store/raw.txt", "raw.txt")
    assert verify() == verify() == {"identical": 1, "within": 0}
    assert Path("verified/archive/project/ran.log").read_text().split() == ["clean", *["fit"] * 4]
    assert not (workdir / "mirror").exists()

    capsys.readouterr()
    Path("raw.txt").write_text("1 2 3 -6")
    with pytest.raises(expkit.RunError, match=r"1 cell\(s\)"):
        verify()
    assert "First differing input: the data file elsewhere/1/raw.txt has other content" in capsys.readouterr().out


@pytest.mark.slow
def test_with_its_data_it_needs_nothing_else_and_a_differing_package_is_named(paper, workdir, monkeypatch, capsys):
    content = paper(include="data")
    shutil.rmtree(workdir / "store")
    stated = json.loads(content["expkit.json"])
    stated["cells"][0]["values"] = {name: own + 0.5 for name, own in stated["cells"][0]["values"].items()}
    rewrite("paper.zip", content | {"expkit.json": json.dumps(stated)})
    versions = provenance.versions
    monkeypatch.setattr(provenance, "versions", lambda modules: versions(modules) | {"numpy": "0.1"})
    with pytest.raises(expkit.RunError):
        verify()
    assert "First differing input: the package numpy: " in capsys.readouterr().out


@pytest.mark.slow
def test_a_hostile_or_damaged_archive_is_refused_before_anything_is_written(paper, monkeypatch):
    content = paper()
    link = zipfile.ZipInfo("project/link")
    link.external_attr = 0o120777 << 16
    leading_out = json.dumps({**json.loads(content["expkit.json"]), "data": {"../../x": {}}})
    for change, message in [
        ({"../evil.py": ""}, "would lead out"),
        ({"/tmp/evil.py": ""}, "would lead out"),
        ({"expkit.json": leading_out}, "would lead out"),
        ({link: "/etc"}, "is a link"),
        ({"table.md": "99.9"}, "'table.md' has another hash"),
        ({"project/sitecustomize.py": ""}, "was added or removed"),
        ({"expkit.json": "[]"}, "is damaged"),
    ]:
        rewrite("paper.zip", content | change)
        with pytest.raises(expkit.UsageError, match=message):
            verify()
    rewrite("paper.zip", content)
    with pytest.raises(expkit.UsageError, match="is not empty"):
        verify("..")
    monkeypatch.setattr(unpacking, "MOST_BYTES", 1000)
    with pytest.raises(expkit.UsageError, match="which is the limit"):
        verify()
    Path("paper.zip").write_bytes(Path("paper.zip").read_bytes()[:-500])
    with pytest.raises(expkit.UsageError, match="is damaged"):
        verify()
    assert [path.name for path in Path().iterdir()] == ["paper.zip"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("HOME = '{folder}/data'", r"own\.py:2 has a path of this machine"), (f"password = '{SECRET}'", "hold a secret")],
)
def test_code_that_would_give_the_author_away_is_refused(workdir, monkeypatch, line, message):
    monkeypatch.setattr(configs, "require_no_secret", lambda *_: None)  # As in a run of 0.2.0.
    code = "import expkit\n{}\n@expkit.register('job')\ndef own(output, /):\n    return {{'loss': 1}}\n"
    Path("own.py").write_text(code.format(line.format(folder=workdir)))
    Path("own.gin").write_text("import own\nJob.function = @job.own")
    expkit.run("own.gin", run_dir="run")
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run(mode="pack", run_dir="run", output="run.zip")
    assert not Path("run.zip").exists()


@pytest.mark.slow
def test_a_script_is_packed_with_its_command(workdir):
    Path("job.sh").write_text('#!/bin/sh\necho "{\\"loss\\": $(cat number.txt)}" > "$1/result.json"')
    Path("job.sh").chmod(0o755)
    Path("number.txt").write_text("3")
    Path("job.gin").write_text("Job.command = ['./job.sh', '{output}', 'number.txt']")
    expkit.run("job.gin", run_dir="run")
    expkit.run(mode="pack", run_dir="run", output="paper.zip")
    assert [name for name in members("paper.zip") if "project" in name] == ["project/config.gin", "project/job.sh"]
    assert verify() == {"identical": 1, "within": 0}
    assert report.read(Path("verified/rerun")).runs[0].last["eval/loss"].value == 3


@pytest.mark.parametrize(
    ("theirs", "ours", "verdict"),
    [
        ([1.0, 3.0], [3.0, 1.0], Verdict.IDENTICAL),
        ([1.0, None], [1.0, None], Verdict.IDENTICAL),
        ([1.0, 3.0], [2.4, 4.4], Verdict.WITHIN),  # Their standard deviation is 1.41.
        ([1.0, 3.0], [2.5, 4.5], Verdict.DIFFERENT),
        ([1.0, 3.0], [2.0], Verdict.DIFFERENT),
        ([1.0, 3.0], [2.0, None], Verdict.DIFFERENT),
        ([1.0], [1.0000001], Verdict.DIFFERENT),
    ],
)
def test_a_cell_holds_within_one_standard_deviation_of_its_seeds(theirs, ours, verdict):
    first, second = (Cell("", "eval/loss", dict(enumerate(own)), "") for own in (theirs, ours))
    assert first.judge(second) is verdict
