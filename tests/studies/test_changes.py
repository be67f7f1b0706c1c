"""Sweeps whose data, code or evaluation change, and their mirrors."""

import shutil

import pytest

from tests.runs.line import START, edit, expected, files
from tests.runs_on_disk import load

pytestmark = pytest.mark.slow


def sweep(*bindings, run_dir="sweep", seeds=2):
    flags = (f"--gin_bindings={binding}" for binding in (f"sweep.seeds={seeds}", *bindings))
    return ["--gin_file=line.gin", f"--run_dir={run_dir}", "--jobs=2", *flags]


def printed(process):
    return [float(line.split()[-1]) for line in process.stdout.splitlines() if "eval/error" in line]


def shown(project):
    return [pytest.approx(expected(project).expected, rel=1e-3)] * 2


def test_a_finished_sweep_is_refused_evaluated_again_or_restarted(cli, workdir):
    START.write()
    assert printed(cli(*sweep())) == shown(START)
    before = files("sweep")
    for changes, named in (({"train_data": 2}, "training data: "), ({"weight": 1.5}, "code of line_constants: ")):
        edit(START, **changes)
        assert named in cli(*sweep(), "--allow_changes", code=2).stderr
    assert files("sweep") == before

    new = edit(START, eval_data=3)
    assert printed(cli(*sweep())) == shown(new)
    assert "0 to run" in cli(*sweep()).stderr
    other = edit(new, eval_file="b")
    assert printed(cli(*sweep(), "--mode=eval", "--checkpoint=latest")) == shown(other)

    last = edit(other, weight=1.5)
    assert printed(cli(*sweep(), "--restart")) == shown(last)
    assert load("sweep/set_aside/1-restart/seed=0/result.json")["eval/error"] == expected(new)


def test_a_queued_trial_runs_the_code_that_was_launched(cli, workdir):
    START.write()
    setup = """
        from pathlib import Path
        from expkit.studies.pool import Pool
        start = Pool.start
        def after_an_edit(self, job):
            Path("line_constants.py").write_text("WEIGHT = 3.0\\nSCALE = 9.0\\n")
            start(self, job)
        Pool.start = after_an_edit
    """
    assert printed(cli(*sweep(), setup=setup)) == shown(START)
    assert "so the copy in" in (workdir / "sweep/seed=1/logs/console.log").read_text()


def test_two_sweeps_share_a_mirror_and_each_comes_back_whole(cli, workdir):
    projects = {"a/sweep": START, "b/sweep": edit(START, rate=0.2)}
    for folder, project in projects.items():
        project.write()
        assert printed(cli(*sweep("Experiment.mirror='drive'", run_dir=folder))) == shown(project)
    before = {folder: files(folder) for folder in projects}
    for name in "ab":
        shutil.rmtree(name)

    edit(START, rate=0.3)
    assert "0.1 -> 0.3" in cli(*sweep("Experiment.mirror='drive'", run_dir="a/sweep"), code=2).stderr
    assert not (workdir / "a/sweep").exists()
    for folder, project in projects.items():
        project.write()
        # With one seed, so that the other trial comes back although the command does not ask for it.
        assert "0 to run" in cli(*sweep("Experiment.mirror='drive'", run_dir=folder, seeds=1)).stderr
        kept = {path: content for path, content in before[folder].items() if path.parent.name != "tensorboard"}
        assert kept.items() <= files(folder).items()


def test_a_search_comes_back_from_its_mirror_and_refuses_edited_code(cli, workdir):
    def search(trials):
        bindings = [
            "search={'LEARNING_RATE': ('log', 0.01, 0.2)}",
            "metric='error'",
            "direction='min'",
            f"trials={trials}",
        ]
        return sweep("Experiment.mirror='drive'", *(f"sweep.{binding}" for binding in bindings), seeds=None)

    START.write()
    first = printed(cli(*search(1)))
    shutil.rmtree("sweep")
    edit(START, weight=1.5)
    assert "code of line_constants" in cli(*search(1), code=2).stderr
    assert not (workdir / "sweep").exists()
    START.write()
    assert printed(cli(*search(2)))[:1] == first
    assert [len(load(path)["attempts"]) for path in workdir.glob("sweep/*/run.json")] == [1, 1]
