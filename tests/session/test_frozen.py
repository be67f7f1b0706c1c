"""The cache of a frozen encoder's features: the same results, each example computed once, and never stale."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.data import ArraySource
from expkit.data.feature_store import FeatureStore
from expkit.experiments.classification import Classification
from expkit.models.small import mlp
from expkit.models.vit import vit
from expkit.protocols import FROZEN_FEATURES
from expkit.session.frozen import FrozenFeatures
from expkit.session.frozen_function import FrozenFunction
from tests.runs_on_disk import weights
from tests.training.short_runs import EAGER, assert_repeats_from

pytestmark = pytest.mark.bare

IMAGES = np.random.default_rng(0).integers(256, size=(150, 6, 6, 1), dtype="uint8")
PROBE = [
    "task.classification.freeze='all'",
    "task.classification.augment=None",
    "task.classification.dropout=0.1",
    "model.convnet.widths=[4, 4]",
    "model.convnet.strides=[2, 2]",
    "Experiment.train_steps=12",
]


@pytest.fixture(autouse=True)
def computed(tmp_path, monkeypatch):
    """The size of each block that is computed, into an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sizes, call = [], FrozenFunction.__call__
    monkeypatch.setattr(FrozenFunction, "__call__", lambda *given: sizes.append(len(given[2])) or call(*given))
    return sizes


def features(images=IMAGES, encoder=lambda shape: mlp(shape, [5]), seed=0, **settings):
    """Returns what a new process would get from the cache, and what the model computes."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    source = ArraySource({"image": images, "label": np.arange(len(images)) % 2}, ["a", "b"])
    task = Classification(encoder, freeze="all", **settings)
    model = task.build(source.info)
    cached = FrozenFeatures(task, model, task.frozen_part(model), "CPU:0", 0).of(source, len(images), "set")
    return cached.load(tf.range(len(images))).get(FROZEN_FEATURES), task.serve(model, {"image": images})["features"]


@pytest.mark.slow
def test_each_example_is_computed_once_in_whatever_set_or_order(computed):
    np.testing.assert_allclose(*features(IMAGES[:100]), atol=1e-6)
    assert sum(computed) == 100
    np.testing.assert_allclose(*features(IMAGES[::-1]), atol=1e-6)
    assert sum(computed) == 150


@pytest.mark.slow
def test_other_weights_or_preprocessing_never_get_old_features(computed):
    for settings in ({}, {"seed": 1}, {"central_fraction": 0.7}):
        np.testing.assert_allclose(*features(IMAGES[:9], **settings), atol=1e-5)
    assert computed == [9, 9, 9]


@pytest.mark.slow
def test_a_transformer_is_compiled_and_gives_the_same():
    np.testing.assert_allclose(*features(IMAGES[:5], lambda shape: vit(shape, 3, 4, 2, 2)), atol=1e-5)


@pytest.mark.slow
def test_a_kill_or_a_damaged_file_loses_one_block(computed, monkeypatch, tmp_path):
    add = FeatureStore.add
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FeatureStore, "add", lambda *given: add(*given) if len(computed) < 3 else 1 / 0)
        features()
    file = min(tmp_path.rglob("*.npz"))
    content = bytearray(file.read_bytes())
    content[-600] ^= 1
    file.write_bytes(content)
    computed.clear()
    np.testing.assert_allclose(*features(), atol=1e-6)
    assert sorted(computed) == [22, 64]


@pytest.mark.slow
def test_an_unwritable_cache_costs_only_time(tmp_path):
    (tmp_path / "cache").write_text("a file")
    np.testing.assert_allclose(*features(), atol=1e-6)


@pytest.mark.parametrize("kind", ["Dropout", "ActivityRegularization"])
@pytest.mark.slow
def test_layers_that_act_in_training_are_not_cached(kind):
    def encoder(shape):
        layers = [keras.layers.Flatten(), keras.layers.Dense(3), getattr(keras.layers, kind)(0.5)]
        return keras.Sequential([keras.Input(shape), *layers])

    assert features(IMAGES[:4], encoder)[0] is None


@pytest.mark.slow
def test_a_run_learns_and_scores_the_same_with_and_without(workdir, computed):
    two = ["Experiment.strategy=@strategy.mirrored", "strategy.mirrored.devices=['CPU:0', 'CPU:1']"]
    settings = [*PROBE, "task.classification.dropout=0", "Experiment.metrics=[@metric.knn]"]
    plain = expkit.run("classify.gin", [*settings, EAGER, "task.classification.cache_features=False"], run_dir="plain")
    assert not computed
    assert expkit.run("classify.gin", [*settings, *two], run_dir="cached") == pytest.approx(plain, abs=1e-4)
    for ours, theirs in zip(weights("cached"), weights("plain"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    expkit.run("classify.gin", [*settings, EAGER, "Experiment.train_steps=1"], "train", "second")
    assert sum(computed) == 1797


@pytest.mark.slow
def test_a_cached_run_resumes_exactly(workdir, computed):
    cadence = ["Experiment.checkpoint_every_epochs=None", "Experiment.checkpoint_every=5", "Experiment.log_every=1"]
    assert_repeats_from(5, "classify.gin", [*PROBE, *cadence])
    assert computed


@pytest.mark.slow
def test_a_check_computes_no_features(workdir, computed):
    assert expkit.run("classify.gin", [*PROBE, EAGER], "check")["global_step"] == 4
    assert not computed
