"""The files that count as inputs, and how they are found again."""

import contextlib
import re
import shutil
import sys
from pathlib import Path

import pytest

import expkit
from benchmarks.histories import outside
from benchmarks.histories.outside import Child
from expkit import experiment, registry
from expkit.config import reads, spec, syntax
from expkit.runs import origin
from expkit.runs.files import Files
from tests.runs.line import edit, expected, files, refusal, run, stopped_at
from tests.runs_on_disk import csv_rows, load
from tests.shrunk import BRIEF
from tests.training.short_runs import EAGER

pytestmark = pytest.mark.bare

OWN = """
import functools, glob, json, os
from pathlib import Path
import numpy as np, tensorflow as tf
import expkit

@expkit.register("task")
def reader(path: Path | None = None, text: str = ""):
    {}

@functools.cache
def cached():
    return Path("a.txt").read_text()
"""
CONFIG = ["import own_reader", "Experiment.task = @task.reader", "Experiment.train_data = @dataset.digits"]


@pytest.fixture
def project(workdir, monkeypatch):
    (workdir / "project/folder").mkdir(parents=True)
    monkeypatch.chdir(workdir / "project")
    for name in ("a.txt", "folder/b.txt", "../outside.txt"):
        Path(name).write_text("1")
    yield
    registry.forget(["own_reader"])
    sys.modules.pop("own_reader", None)


@contextlib.contextmanager
def loaded(*bindings):
    with reads.recording(), spec.load(syntax.read([], [*CONFIG, *bindings]), experiment.COMPONENT) as checked:
        yield checked


def inputs_after(body, *bindings):
    """Returns the inputs once the user's function with this body has been called."""
    Path("own_reader.py").write_text(OWN.format(body))
    with loaded(*bindings) as checked:
        found = Files(checked)
        found.inputs()
        checked.root().task()
        return checked.settings | found.inputs()


def changed(stored, *bindings):
    with loaded(*bindings) as checked:
        return [change.key for change in origin.differences(stored, checked.settings | Files(checked).recall(stored))]


@pytest.mark.parametrize(
    ("body", "bindings", "edited", "key"),
    [
        ("open('a.txt').close()", [], "a.txt", "content of a.txt"),
        ("np.loadtxt('../outside.txt')", [], "../outside.txt", "content of ../outside.txt"),
        ("Path('a.txt').resolve().read_text()", [], "a.txt", "content of a.txt beside own_reader"),
        ("pass\nTABLE = Path('a.txt').read_text()", [], "a.txt", "content of a.txt"),
        ("glob.glob('folder/*')", [], "folder/new.txt", "names in folder"),
        ("tf.io.read_file(str(path))", ["reader.path = 'a.txt'"], "a.txt", "content of task.reader.path"),
        ("tf.io.read_file(text)", ["reader.text = 'a.txt'"], "a.txt", "content of task.reader.text"),
        ("(path / 'b.txt').read_text()", ["reader.path = 'folder'"], "folder/b.txt", "content of task.reader.path"),
        ("(path / 'a.txt').read_text()", ["reader.path = '.'"], "a.txt", "content of a.txt in task.reader.path"),
    ],
)
def test_a_file_that_is_read_counts_by_its_content_wherever_the_project_is(
    project, tmp_path_factory, monkeypatch, body, bindings, edited, key
):
    stored = inputs_after(body, *bindings)
    original = Path(edited).absolute()
    monkeypatch.chdir(shutil.copytree("..", tmp_path_factory.mktemp("copy") / "all") / "project")
    original.write_text("3")
    assert changed(stored, *bindings) == []
    Path(edited).write_text("2")
    assert key in changed(stored, *bindings)


def test_a_path_may_change_if_the_content_does_not(project):
    stored = inputs_after("path.read_text()", "reader.path = 'a.txt'")
    assert changed(stored, "reader.path = 'folder/b.txt'") == []
    assert changed(stored, "reader.path = 'typo.txt'") == ["task.reader.path"]


def test_an_absolute_path_in_the_code_does_not_follow_a_copy(project, workdir, monkeypatch):
    stored = inputs_after(f"open('{workdir}/project/a.txt').close()")
    monkeypatch.chdir(shutil.copytree(".", workdir / "copy"))
    (workdir / "project/a.txt").write_text("2")
    assert changed(stored) == [f"content of {workdir}/project/a.txt"]


def test_a_module_that_keeps_what_it_has_read_is_imported_again(project):
    first = inputs_after("cached()")
    Path("a.txt").write_text("2")
    assert [change.key for change in origin.differences(first, inputs_after("cached()"))] == ["content of a.txt"]


@pytest.mark.parametrize(
    ("body", "bindings"),
    [
        ("Path('a.txt').write_text(Path('a.txt').read_text() + '1')", []),
        ("path.read_text(); path.write_text('2')", ["reader.path = 'a.txt'"]),
        ("(path / 'log.txt').write_text('2')", ["reader.path = 'folder'"]),
        ("os.listdir('.'); open(np.__file__).close(); import wave", []),
        ("Path(os.environ['XDG_CACHE_HOME'], 'kept.txt').read_text()", []),
    ],
)
def test_outputs_libraries_and_caches_do_not_count(project, workdir, monkeypatch, body, bindings):
    (workdir / "cache").mkdir()
    (workdir / "cache/kept.txt").write_text("1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(workdir / "cache"))
    stored = origin.files_of(inputs_after(body, *bindings))
    assert {entry["value"] for entry in stored.values()} <= {origin.NOT_COMPARED}


def test_too_many_files_leave_the_result_not_verified(project, monkeypatch):
    monkeypatch.setattr(reads, "MOST_FILES", 1)
    stored = inputs_after("open('a.txt').close(); open('folder/b.txt').close()")
    assert "would go unnoticed" in origin.Training("", stored).doubts()[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("child")):
        child = Child(keep_best=False).write()
        with outside.installed():
            assert run()["eval/error"] == expected(child)
    return folder, child


@pytest.fixture
def child(trained, workdir):
    """The project of a finished run, which has been copied here with its parent."""
    shutil.copytree(trained[0], workdir, dirs_exist_ok=True)
    with outside.installed():
        yield trained[1]


@pytest.mark.slow
def test_the_files_of_data_sets_are_left_to_their_fingerprints(child):
    assert set(origin.files_of(load("run/run.json")["origin"]["inputs"])) == {
        "content of opened.txt",
        "content of task.child.factor",
        "weights of task.child.parent (latest)",
    }


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"parent": 0.05}, "weights of task.child.parent (latest): "),
        ({"factor": 0.5}, "content of task.child.factor: "),
        ({"opened": 0.5}, "content of opened.txt: "),
        ({"package": 0.5}, "code of line_package: "),
    ],
)
def test_a_finished_run_refuses_other_contents(child, changes, named):
    before = files("run")
    edit(child, **changes)
    assert named in refusal(allow_changes=True)
    assert files("run") == before


@pytest.mark.parametrize("changes", [{"shift": 0.5}, {"scale": 2.0}])
@pytest.mark.slow
def test_what_only_evaluation_reads_is_evaluated_again(child, changes):
    new = edit(child, **changes)
    assert run()["eval/error"] == expected(new) != expected(child).expected
    assert expkit.run(mode="eval", run_dir="run")["eval/error"] == expected(new)
    assert len(load("run/run.json")["attempts"]) == 1
    assert not Path("run/evals").exists()


@pytest.mark.slow
def test_the_runs_copy_of_the_code_reads_the_files_of_the_copied_project(child):
    run()
    new = edit(child, weight=1.5, shift=0.5)
    assert expkit.run(mode="eval", run_dir="run")["eval/error"] == expected(child, scored=new)


@pytest.mark.bare("export")
def test_export_and_predict_refuse_a_file_that_has_changed_since_training(child, capsys):
    edit(child, factor=0.5)
    with pytest.raises(expkit.UsageError, match=r"content of task.child.factor: .*\nPut them back"):
        run(mode="export")
    run(mode="export", allow_changes=True)
    assert "The model may differ from the one that was trained" in capsys.readouterr().err
    (override,) = load("run/export/saved_model/origin.json")["overrides"]
    assert override.startswith("content of task.child.factor: ")
    Path("new.npy").touch()
    with pytest.raises(expkit.UsageError, match=r"content of task.child.factor: .*\nPut them back"):
        run(mode="predict", input="new.npy", output="new.csv")


@pytest.mark.slow
def test_a_copy_is_current_and_a_deleted_parent_only_leaves_a_doubt(child, capsys):
    assert expkit.run("line.gin", mode="status", run_dir="run")["done"] == 1
    assert run()["eval/error"] == expected(child)
    assert not re.search("Evaluated|Warning|Not verified", "".join(capsys.readouterr()))
    shutil.rmtree("parent")
    assert run()["eval/error"] == expected(child)
    assert re.search("Not verified: .*parent cannot be read any more", capsys.readouterr().out)


@pytest.mark.slow
def test_a_resume_with_edited_code_needs_consent_and_is_marked_everywhere(child, capsys):
    stopped_at(4, restart=True)
    edit(child, weight=1.5)
    assert re.search(r"code of line_constants \(the top level\): .*--allow_changes to resume", refusal(), re.DOTALL)
    for options in ({"allow_changes": True}, {}, {"mode": "status"}):
        capsys.readouterr()
        run(**options)
        assert re.search("Mixed history: code of line_constants was .* until step 4", capsys.readouterr().out)
    expkit.run(mode="report", run_dir="run")
    assert "(mixed history)" in capsys.readouterr().out
    assert csv_rows("run/report.csv")[0]["mixed history"] == "yes"
    for name in ("report.html", "table.md", "table.tex"):
        assert re.search(r"\d \(mixed history\)", Path("run", name).read_text())


@pytest.mark.slow
def test_a_run_inside_its_parents_directory_still_follows_the_parent(child):
    run(run_dir="parent/inside")
    shutil.move("parent/inside", "inside")
    edit(child, parent=0.05)
    assert "weights of task.child.parent (latest): " in refusal(run_dir="inside")


@pytest.mark.slow
def test_a_file_that_prepare_reads_counts(child):
    prepare = "\n    def prepare(self, example, *others):\n"
    prepare += "        Path('crop.txt').read_text()\n        return example\n"
    Path("line_child.py").write_text(outside.OWN + prepare)
    Path("crop.txt").write_text("1")
    run(restart=True)
    Path("crop.txt").write_text("2")
    assert "content of crop.txt: " in refusal()


@pytest.mark.slow
def test_a_replaced_pretrained_file_is_refused(workdir):
    import keras

    def save(value):
        layer = keras.layers.Conv2D(2, 1, kernel_initializer=keras.initializers.Constant(value))
        keras.Sequential([keras.Input([8, 8, 1]), layer]).save("own.keras")

    bindings = [
        *BRIEF,
        EAGER,
        "task.classification.encoder = None",
        "task.classification.pretrained = @model.from_file",
    ]
    bindings += ["model.from_file.path = 'own.keras'", "model.from_file.inputs = '0..1'"]
    save(1.0)
    expkit.run("classify.gin", bindings, "train", "run")
    save(2.0)
    with pytest.raises(expkit.UsageError, match=r"content of model\.from_file\.path: "):
        expkit.run("classify.gin", bindings, "train", "run")
