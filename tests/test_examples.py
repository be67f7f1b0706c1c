"""The files in examples/ are short, use the documented interface, pass the check, and learn."""

import ast
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import expkit
from tests.runs_on_disk import TWO_REPLICAS, bits
from tests.shrunk import NO_JITTER, ONE_LAYER, UNTRACED

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
NAMES = ["dcgan", "diabetes", "distillation", "moco", "text"]
TEACHER = ["model.convnet.widths = [16]", "model.convnet.strides = [2]", "model.convnet.pooling = 'flatten'"]

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.bare]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    scores = expkit.run(
        "classify.gin", ["Experiment.train_epochs = 8", "task.classification.augment = None", *TEACHER], run_dir=folder
    )
    return folder, scores["test/label_top_1_accuracy"]


def run(name, *bindings, **options):
    return expkit.run(EXAMPLES / f"{name}.gin", bindings, **options)


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_short_and_uses_only_documented_names(name):
    assert sorted(path.stem for path in EXAMPLES.glob("*.gin")) == NAMES
    code, manual = (EXAMPLES / f"{name}.py").read_text(), (ROOT / "docs/api.md").read_text()
    assert len(code.splitlines()) < 100
    used = set(re.findall(r"(?<!import )(?<!from )expkit(?:\.\w+)+", code))
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("expkit"):
            used |= {node.module if "parameters" in node.module else f"{node.module}.{a.name}" for a in node.names}
    assert used
    assert [own for own in used if f"### `{own}`" not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.bare("forecast")
def test_an_example_resumes_exactly_on_two_replicas_in_mixed_precision(name, request, monkeypatch, capsys):
    """The check compares every variable, MoCo's queue and the teacher's weights among them."""
    own = {"moco": [*ONE_LAYER, NO_JITTER], "text": ["causal_convnet.width = 4", "causal_convnet.depth = 2"]}.get(
        name, []
    )
    if name == "distillation":
        own = [f"TEACHER = {str(request.getfixturevalue('teacher')[0])!r}"]
    if name != "dcgan":  # The forecast for GPUs takes as long as the rest. Only this example has several updates.
        monkeypatch.setattr("expkit.modes.gpu_check.report", lambda *built: None)
    small = ["Experiment.batch_size = 4", "Experiment.eval_batch_size = 4"]  # A CPU only emulates float16.
    run(name, *own, *small, *TWO_REPLICAS, "Experiment.precision = 'mixed_float16'", mode="check")
    printed = capsys.readouterr().err
    assert "interrupted at step 2 equals the uninterrupted one at step 4" in printed and "would fail" not in printed


def before_and_after(name, steps, *bindings):
    untrained = run(name, *bindings, "Experiment.train_steps = 0", UNTRACED, run_dir="0")
    return untrained, run(name, *bindings, f"Experiment.train_steps = {steps}", run_dir=f"{steps}")


@pytest.mark.slow
@pytest.mark.real_defaults
def test_moco_improves_on_its_untrained_encoder():
    before, after = before_and_after("moco", 400, "Experiment.batch_size = 64")
    assert 1 - after["eval/knn_accuracy"] < (1 - before["eval/knn_accuracy"]) / 2


@pytest.mark.slow
@pytest.mark.real_defaults
def test_the_gan_approaches_the_digits_and_draws_them():
    before, after = before_and_after("dcgan", 800)
    assert after["eval/pixel_frechet"] < before["eval/pixel_frechet"] / 4
    (picture,) = Path("800/details/step-800").rglob("samples.png")
    assert np.asarray(Image.open(picture)).shape == (256, 256)


@pytest.mark.slow
def test_the_student_learns_from_a_frozen_teacher_that_is_needed_only_at_the_start(teacher):
    shutil.copytree(teacher[0], "teacher")
    scores = run("distillation", "TEACHER = 'teacher'", run_dir="run")
    assert scores["test/teacher_accuracy"] == teacher[1]
    assert scores["test/accuracy"] > 0.85
    trained = bits("run")
    run("distillation", "TEACHER = 'teacher'", run_dir="run", restart=True)
    assert bits("run") == trained
    shutil.rmtree("teacher")
    again = run("distillation", "TEACHER = 'teacher'", "Experiment.eval_batch_size = 50", run_dir="run", mode="eval")
    assert again["test/teacher_accuracy"] == teacher[1]
    student, blank = expkit.load("run"), np.zeros((1, 8, 8, 1), np.uint8)
    expected = softmax(student.model.student(blank), axis=1)
    np.testing.assert_allclose(student.predict(image=blank)["probabilities"], expected, atol=1e-6)


@pytest.mark.slow
def test_the_regression_explains_part_of_the_variance():
    assert run("diabetes", run_dir="run")["eval/r2_score"] > 0.3


@pytest.mark.slow
@pytest.mark.real_defaults
def test_the_text_model_beats_the_frequencies_of_bytes():
    """Those alone give about 3.1 nats per byte."""
    assert (
        run(
            "text",
            "Experiment.train_steps = 150",
            "causal_convnet.width = 32",
            "causal_convnet.depth = 2",
            run_dir="run",
        )["eval/loss"]
        < 2.4
    )


@pytest.mark.slow
@pytest.mark.bare("pictures")
def test_the_paper_goes_from_raw_files_to_its_figure_with_no_subject_in_two_splits(workdir, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "activity", workdir / "activity"))
    small = ["*:Experiment.train_steps = 2", "*:Experiment.eager = True", "*:sweep.trials = 2", "*:sweep.seeds = 1"]
    results = expkit.run("paper.gin", small)
    assert sum(key.endswith("test/accuracy") for key in results) == 2 + 1 + 2
    assert not any(value for key, value in results.items() if key.endswith("left_out"))
    with np.load("runs/paper/prepare/base/output/windows.npz") as arrays:
        assert [len(set(arrays[f"subject_{split}"])) for split in ("train", "val", "test")] == [6, 3, 3]
    assert Image.open("runs/paper/paper/base/output/accuracy.png").size == (800, 400)
    assert "no context" in Path("runs/paper/table.md").read_text()

    source = Path("wrist/windows.py")
    source.write_text(source.read_text().replace("/ 100", "/ 100.0"))
    capsys.readouterr()
    expkit.run("paper.gin", small)
    assert re.findall(r"Started (\w+)", capsys.readouterr().err) == ["prepare"]
