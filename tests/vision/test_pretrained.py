import functools
import json
import logging
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit import DataInfo, UsageError
from expkit.build_facts import recalling
from expkit.experiments.classification import Classification
from expkit.models.small import convnet
from expkit.vision import FromRun
from expkit.vision.pretrained import FromFile, KerasApplication, TimmResnet, scaling
from tests.runs_on_disk import bits, load, tensors
from tests.training.short_runs import EAGER
from tests.vision import timm_reference

pytestmark = pytest.mark.bare

IMAGES = np.random.default_rng(0).integers(256, size=(2, 38, 45, 3), dtype="uint8")
DIGITS = tuple("0123456789")


def build(pretrained, images=IMAGES, names=DIGITS, **settings):
    task = Classification(pretrained=pretrained, **{"image_size": images.shape[1:3]} | settings)
    features = {"image": tf.TensorSpec(images.shape[1:], tf.uint8), "label": tf.TensorSpec([], tf.int32)}
    return task, task.build(DataInfo(2, features, names))


def served(pretrained, images=IMAGES, **settings):
    task, model = build(pretrained, images, **settings)
    task.initialize(model)
    return task.serve(model, {"image": tf.constant(images)})


def assert_close(actual, expected):
    """Close, beside the difference that the input makes."""
    np.testing.assert_array_less(np.abs(np.asarray(actual) - expected), 1e-3 * np.ptp(expected, axis=0).max())


@pytest.fixture
def printed(caplog, monkeypatch):
    logger = logging.getLogger("expkit.vision.pretrained.source")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, logger.name)
    return caplog


@pytest.mark.parametrize("bottleneck", [False, True])
def test_timm_weights_compute_what_numpy_does(tmp_path, bottleneck):
    weights = timm_reference.random_resnet(bottleneck, (1, 2, 1, 1))
    path = timm_reference.write(tmp_path / "net.safetensors", weights)
    assert_close(served(lambda: TimmResnet(path))["features"], timm_reference.forward(weights, IMAGES / 255))


def test_a_timm_config_decides_the_normalisation_and_grey_is_repeated(tmp_path):
    timm_reference.write(tmp_path / "model.safetensors")
    inputs = {"mean": [0.5, 0.4, 0.3], "std": [0.5, 0.6, 0.7]}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": inputs}))
    expected = timm_reference.forward(timm_reference.random_resnet(), IMAGES[..., [0, 0, 0]] / 255, **inputs)
    assert_close(served(lambda: TimmResnet(str(tmp_path)), IMAGES[..., :1])["features"], expected)
    (tmp_path / "config.json").write_text('{"architecture": "resnetblur18"}')
    with pytest.raises(UsageError, match="is a resnetblur18"):
        build(lambda: TimmResnet(str(tmp_path)))


@pytest.mark.slow
def test_an_unloaded_variable_is_an_error_unless_excluded(tmp_path, printed):
    weights = timm_reference.random_resnet()
    del weights["layer3.0.bn1.running_var"]
    weights["layer4.0.bn2.bias"] = np.zeros(3, "float32")
    path = timm_reference.write(tmp_path / "net.safetensors", weights)
    with pytest.raises(UsageError, match=r"missing: group3_block1_bn1/moving_variance .*\[10\] here, \[3\] in the"):
        served(lambda: TimmResnet(path))
    with pytest.raises(UsageError, match="'group5' matches no variable"):
        served(lambda: TimmResnet(path, ["group5"]))
    task, model = build(lambda: TimmResnet(path, ["group3_block1_bn1/", "^group4.*bn2/beta"]))
    assert len(task.initialize(model)["excluded"]) == 5
    assert all(line in printed.text for line in ("loaded: 55 var", "excluded: 5 var", "missing: none", "of fc"))
    assert (next(v for v in model.weights if v.path == "group3_block1_bn1/gamma").numpy() == 1).all()


def test_unusable_timm_files_are_refused(tmp_path):
    extra = timm_reference.random_resnet() | {"layer1.0.se.fc1.weight": np.zeros(1, "float32")}
    timm_reference.write(tmp_path / "se.safetensors", extra)
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "se.safetensors").read_bytes()[:-9])
    for name, message in {"se": "has layer1.0.se", "cut": "cannot be read", "absent": "there is no"}.items():
        with pytest.raises(UsageError, match=message):
            build(functools.partial(TimmResnet, str(tmp_path / f"{name}.safetensors")))


def randomised(model):
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if variable.name in ("gamma", "beta", "moving_mean", "moving_variance", "bias"):
            variable.assign(variable + rng.uniform(0, 0.2, variable.shape))
    return model


def test_a_keras_file_survives_its_own_removal_with_its_adapted_statistics(tmp_path):
    normalise = keras.layers.Normalization()
    normalise.adapt(IMAGES)
    layers = [keras.Input((16, 16, 3)), normalise, keras.layers.Conv2D(4, 3, name="maps", trainable=False)]
    layers += [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, activation="softmax")]
    keras.Sequential(layers).save(path := tmp_path / "net.keras")
    with pytest.raises(UsageError, match="must name the layer"):
        build(lambda: FromFile(path, "0..255"))

    with recalling({}):
        task, model = build(lambda: FromFile(path, "0..255", "maps"))
        task.initialize(model)
        path.unlink()
        task, again = build(lambda: FromFile(path, "0..255", "maps"))
    again.set_weights(model.get_weights())
    expected = np.mean(layers[2]((IMAGES - IMAGES.mean((0, 1, 2))) / IMAGES.std((0, 1, 2))), axis=(1, 2))
    assert_close(task.serve(again, {"image": IMAGES})["features"], expected)
    assert len(again.trainable_weights) == 4


@pytest.mark.slow
def test_a_weights_file_needs_to_cover_the_architecture(tmp_path):
    two, three = (functools.partial(convnet, widths=[4] * depth, strides=[2] * depth) for depth in (2, 3))
    source = randomised(two((8, 8, 3)))
    source.save_weights(path := tmp_path / "net.weights.h5")
    assert_close(served(lambda: FromFile(path, "0..1", None, two, (8, 8, 3)))["features"], source_on(source, IMAGES))
    with pytest.raises(UsageError, match="missing: block3_conv/kernel"):
        served(lambda: FromFile(path, "0..1", None, three, (8, 8, 3)))
    served(lambda: FromFile(path, "0..1", None, three, (8, 8, 3), ["^block3"]))


def source_on(model, images):
    x = images / 255
    for layer in model.layers[1:]:
        x = layer(x)
    return x


def test_an_application_brings_its_preprocessing(tmp_path, monkeypatch):
    def Tiny(include_top, weights):
        model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(4, 3)])
        if weights:
            model.load_weights(weights)
        return model

    Tiny.__module__ = keras.applications.ResNet50.__module__
    monkeypatch.setattr(keras.applications, "ResNet50", Tiny)
    source = Tiny(False, None)
    source.save_weights(path := tmp_path / "net.weights.h5")
    expected = np.mean(source(keras.applications.resnet.preprocess_input(IMAGES.astype("float32"))), axis=(1, 2))
    actual = served(lambda: KerasApplication("ResNet50", path))["features"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_the_preprocessing_of_every_application_is_known():
    for name in filter(lambda name: name[0].isupper(), dir(keras.applications)):
        KerasApplication(name)
    modes = {"densenet": "torch", "vgg16": "caffe", "resnet_v2": "-1..1", "efficientnet": "0..255"}
    assert {name: scaling.identify(getattr(keras.applications, name).preprocess_input) for name in modes} == modes


SHORT = [EAGER, "Experiment.train_steps=4", "Experiment.batch_size=16", "Experiment.checkpoint_every=2"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent") / "run"
    small = ["model.convnet.widths=[4, 6]", "model.convnet.strides=[1, 2]", "task.simclr.projection_hidden_width=5"]
    expkit.run("simclr.gin", [*SHORT, *small, "Experiment.eval_data=None"], "train", folder)
    return folder


@pytest.mark.slow
@pytest.mark.bare("export", "pictures")
def test_linear_evaluation_changes_no_bit_of_the_backbone_and_outlives_its_parent(parent, workdir, cli):
    shutil.copytree(parent, "parent")
    bindings = [*SHORT, "PRETRAINED='parent'", "model.from_run.checkpoint=2", "model.from_run.feature_layer=1"]
    command = ["--gin_file=simclr_linear_eval.gin", "--run_dir=run", *(f"--gin_bindings={b}" for b in bindings)]
    assert "loaded: 15 variable(s)" in cli(*command).stderr
    trained, source = bits("run"), bits("parent", 2)
    backbone = [name for name in trained if name.startswith("model:") and "classifier" not in name]
    assert len(backbone) == 15 and all(trained[name] == source[name] != bits("parent")[name] for name in backbone)
    assert tensors("run")["model:classifier/kernel"].any()
    origin = load("run/run.json")["attempts"][0]["parent"]
    assert (origin["run_id"], origin["step"]) == (load("parent/run.json")["id"], 2)

    shutil.rmtree("parent")
    assert "Weights from" not in cli(*command, "--checkpoint=2", "--mode=train_then_eval").stderr
    assert bits("run") == trained
    assert Path("run/details/step-4/eval/confusion_matrix.png").exists()
    grey = IMAGES[:, :8, :8, :1]
    child = expkit.load("run").predict(image=grey)
    assert_close(keras.models.load_model("run/export/model.keras")(grey / 255)["features"], child["features"])
    for source in (lambda: FromRun(Path("run")), lambda: FromFile(Path("run/export/model.keras"), "0..1")):
        task, model = build(source, grey)
        task.initialize(model)
        assert_close(task.serve(model, {"image": grey})["features"], child["features"])
        assert len(model.trainable_weights) == 11


@pytest.mark.parametrize("status", ["completed", "preempted"])
@pytest.mark.slow
def test_an_unfinished_parent_draws_a_warning(parent, workdir, caplog, status):
    shutil.copytree(parent, "parent")
    Path("parent/run.json").write_text(json.dumps(load("parent/run.json") | {"status": status}))
    served(lambda: FromRun(Path("parent")), IMAGES[..., :1])
    assert ("unfinished. This run starts from its step 4" in caplog.text) == (status == "preempted")


@pytest.mark.slow
def test_a_parent_gives_its_size_and_on_request_its_classifier(parent):
    grey = IMAGES[..., :1]
    expected = expkit.load(parent).predict(image=grey)
    assert_close(
        served(lambda: FromRun(parent), grey, image_size=None, classifier="parent")["logits"], expected["logits"]
    )
    own, rotated = (
        served(lambda: FromRun(parent), grey, classifier="parent", names=names)["logits"]
        for names in (DIGITS, (*DIGITS[1:], DIGITS[0]))
    )
    assert_close(rotated, np.roll(own, -1, axis=1))
    larger = served(lambda: FromRun(parent), grey, classifier="zeros")
    assert not larger["logits"].numpy().any()
    assert_close(larger["features"], source_on(expkit.load(parent).model.get_layer("convnet"), grey))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ({"checkpoint": "best"}, {}, "no best checkpoint"),
        ({"feature_layer": 3}, {}, "2 projection layer"),
        ({"feature_layer": 1}, {"classifier": "parent"}, "on feature_layer 0"),
        ({}, {"classifier": "parent", "names": tuple("abcdefghij")}, "other classes"),
        ({}, {"images": IMAGES}, "1 channel"),
    ],
)
@pytest.mark.slow
def test_what_a_parent_cannot_give_is_refused(parent, source, settings, message):
    with pytest.raises(UsageError, match=message):
        served(lambda: FromRun(parent, **source), **{"images": IMAGES[..., :1]} | settings)
