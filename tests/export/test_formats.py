import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import expkit
from expkit.export.formats import Onnx, isolated
from expkit.export.formats.format import Unconvertible, differences
from tests.runs_on_disk import TOY, load
from tests.shrunk import BRIEF, UNTRACED, finished, photos
from tests.toy import Toy

pytestmark = pytest.mark.bare("export")

VIT = ["task.classification.encoder=@model.vit", "model.vit.patch_size=4", "model.vit.width=6", "model.vit.depth=1"]


@expkit.register("task", "exotic")
class Exotic(Toy):
    def serve(self, model, inputs):
        return {"output": tf.math.lgamma(model(inputs["point"]))}


def export(format, run="run", **options):
    return expkit.run(mode="export", run_dir=run, format=format, **options)


@pytest.mark.slow
def test_a_classifier_runs_in_both_runtimes_and_no_file_outlives_its_weights(workdir, cli):
    settings = [
        "Experiment.train_steps=80",
        "Experiment.checkpoint_every=40",
        "model.convnet.widths=[32, 64]",
        "model.convnet.strides=[1, 2]",
    ]
    result = expkit.run("classify.gin", settings, run_dir="run")
    printed = cli("--run_dir=run", "--mode=export", "--format=litert_int8")
    assert "float32" in printed.stdout and "model_int8.tflite" in printed.stdout
    assert "WARNING" not in printed.stderr and "I0000" not in printed.stderr
    export("onnx")
    export("litert")
    images = np.random.default_rng(0).integers(256, size=(3, 11, 17, 1), dtype="uint8")
    expected = expkit.load("run").predict(image=images)
    session = onnxruntime.InferenceSession("run/export/model.onnx")
    from_onnx = dict(zip(expected, session.run(list(expected), {"image": images}), strict=True))
    for outputs in (from_onnx, Interpreter("run/export/model.tflite").get_signature_runner()(image=images)):
        assert outputs.keys() == expected.keys()
        np.testing.assert_allclose(outputs["logits"], expected["logits"], atol=1e-2)

    small, scores = Path("run/export/model_int8.tflite"), load("run/export/model_int8.tflite.json")["scores"]
    assert small.stat().st_size < 0.6 * Path("run/export/model.tflite").stat().st_size
    assert scores["float32"]["eval/loss"] == pytest.approx(result["eval/loss"], rel=1e-4)
    assert scores["float32"]["eval/loss"] != scores["int8"]["eval/loss"] == pytest.approx(result["eval/loss"], rel=0.1)
    # Calibration saw only 8×8 images, which must not fix the ranges in the resizing.
    features = Interpreter(str(small)).get_signature_runner()(image=images)["features"]
    assert abs(features - expected["features"]).mean() < 0.1 * abs(expected["features"]).mean()

    export("saved_model", checkpoint=40)
    assert sorted(path.name for path in Path("run/export").iterdir()) == ["model.keras", "saved_model"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["simclr.gin", "mt3.gin", "medical.gin", "restoration.gin", "segment.gin"])
def test_every_method_converts_and_scores_as_its_checkpoint(workdir, name):
    result = load(finished(name).copy("run") / "result.json")
    if name == "mt3.gin":  # A converted model does not adapt, and the run's AUC is that after adaptation.
        result = expkit.run((), "task.mt3.adapt_steps = 0", "eval", "run", checkpoint="latest")
    export("onnx")
    export("litert_int8")
    scores = load("run/export/model_int8.tflite.json")["scores"]["float32"]
    assert scores and scores == pytest.approx({key: result[key] for key in scores}, rel=1e-3)
    assert max(load("run/export/model.onnx.json")["differences"].values()) < 1e-4


@pytest.mark.slow
def test_a_transformer_converts_without_its_training_data(workdir):
    expkit.run("classify_folder.gin", [*BRIEF, *photos(workdir), *VIT], "train", "run")
    shutil.rmtree("photos")
    for format, file in {"onnx": "model.onnx", "litert": "model.tflite"}.items():
        export(format, output=format)
        assert load(f"{format}/{file}.json")["differences"]["logits"] < 1e-3
    with pytest.raises(expkit.UsageError, match="calibrated on the training data"):
        export("litert_int8")


@pytest.mark.slow
def test_a_table_goes_to_onnx_and_names_the_op_that_litert_lacks(workdir):
    finished("table.gin").copy("run")
    export("onnx")
    with pytest.raises(expkit.RunError, match="no built-in op for DenseBincount"):
        export("litert")
    assert [path.name for path in Path("run/export").glob("*.json")] == ["model.onnx.json"]


@pytest.mark.slow
def test_a_table_with_text_names_the_ops_that_onnx_lacks(workdir):
    Path("rows.csv").write_text("\n".join(["note,y", *(f"row number {n},{'ab'[n % 2]}" for n in range(50))]))
    expkit.run("table.gin", ["TABLE='rows.csv'", "TARGET='y'", "Experiment.train_steps=1"], "train", "run")
    with pytest.raises(expkit.RunError, match=r"cannot convert the op .*String"):
        export("onnx")


@pytest.mark.slow
def test_nothing_is_published_if_an_op_is_missing_or_the_outputs_differ(workdir, monkeypatch):
    expkit.run(TOY, ["Experiment.task=@task.exotic", "Experiment.train_steps=1", UNTRACED], "train", "exotic")
    with pytest.raises(expkit.RunError, match="cannot convert the op Lgamma"):
        export("onnx", "exotic")
    for run, seed in (("other", 1), ("run", 0)):
        expkit.run(TOY, [f"Experiment.seed={seed}", "Experiment.train_steps=1", UNTRACED], "train", run)
    export("onnx", "other")
    monkeypatch.setattr(Onnx, "convert", lambda *_: Path("other/export/model.onnx").read_bytes())
    with pytest.raises(expkit.RunError, match="differs from the checkpoint's by"):
        export("onnx")
    assert not [*workdir.glob("run/export/*.onnx*"), *workdir.glob("exotic/export/*.onnx*")]


@pytest.mark.slow
def test_a_runtimes_failure_is_a_message(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"nonsense")
    with isolated.runner(tmp_path / "model.onnx") as run, pytest.raises(RuntimeError, match="INVALID_PROTOBUF"):
        run(x=np.zeros(1))


def test_differences_count_nan_and_shapes():
    expected = [{"a": np.array([4.0, np.nan]), "b": np.array([1, 2])}]
    assert differences(expected, [{"a": np.array([3.0, np.nan]), "b": np.array([1, 3])}]) == {"a": 0.25, "b": 0.5}
    assert np.isnan(differences(expected, [{"a": np.array([np.nan] * 2), "b": np.array([1, 2])}])["a"])
    with pytest.raises(Unconvertible, match="instead of"):
        differences(expected, [{"a": np.zeros(2)}])


@pytest.mark.slow
def test_a_missing_extra_and_a_misplaced_flag_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(expkit.UsageError, match=r"extra `onnx`: pip install 'expkit\[onnx\]'"):
        Onnx()
    with pytest.raises(expkit.UsageError, match="needs --mode=export"):
        expkit.run(TOY, format="onnx")
    with pytest.raises(expkit.UsageError, match="not one of saved_model, onnx, litert"):
        export("tflite")
