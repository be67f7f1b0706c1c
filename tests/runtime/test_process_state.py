"""After a run, however it ends, the caller's process is as it was."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import textwrap

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.framework import config as tf_config

import expkit
from expkit.data import ArraySource
from expkit.runtime import internals
from tests.config.configs import write
from tests.runs_on_disk import load, tensors

SEEN = {}
LAYERS = []


@gin.configurable
def callers_own(size=1):
    return size


@expkit.register("dataset")
def guest_images():
    return ArraySource({"x": np.random.default_rng(0).normal(size=(8, 4, 4, 3))})


@expkit.register("task", "guest")
class Guest(expkit.Task):
    """Keeps its layers where the test can see them."""

    def __init__(self, uses_gin: bool = False):
        if uses_gin:
            SEEN["size"] = callers_own()

    def build(self, data):
        layers = [keras.layers.Conv2D(8, 1, 2, name="conv"), keras.layers.BatchNormalization(name="norm")]
        LAYERS.extend(layers)
        return keras.Sequential([keras.Input((4, 4, 3)), *layers], name="model")

    def loss(self, model, batch, step):
        return tf.reduce_mean(model(batch["x"], training=True) ** 3), {}


@expkit.register("action", "end", operating=True)
class End(expkit.Action):
    def __init__(self, how: str = "well"):
        self.how = how

    def __call__(self, results, control):
        SEEN.update(state(), layers=patched_layers())
        if self.how == "preempted":
            os.kill(os.getpid(), signal.SIGTERM)
        elif self.how != "well":
            raise {"failed": ZeroDivisionError, "interrupted": KeyboardInterrupt}[self.how]


@pytest.fixture
def run(workdir):
    SEEN.clear()
    LAYERS.clear()
    config = """
        Experiment.task = @task.guest
        Experiment.train_data = @dataset.guest_images
        Experiment.actions = [@action.end]
        Experiment.batch_size = 4
        Experiment.train_steps = 2
        Experiment.log_every = 1
    """
    yield lambda *bindings, run_dir="run": expkit.run(write("guest.gin", config), bindings, "train", run_dir)
    gin.clear_config()


def state():
    return {
        "determinism": tf_config.is_op_determinism_enabled(),
        "environment": dict(os.environ),
        "autograph": autograph.CONVERSION_RULES,
        "iterators": multi_device_iterator_ops._create_device_dataset,
        "gin": (gin.config_str(), gin.operative_config_str(), gin.config_is_locked(), gin.current_scope()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "path": sys.path[:],
        "collector": gc.isenabled(),
        "policy": keras.config.dtype_policy().name,
    }


def patched_layers():
    names = {name for layer in LAYERS for name in ("call", "convolution_op") if name in vars(layer)}
    return names | {"synchronized" for layer in LAYERS if getattr(layer, "synchronized", False)}


def draws():
    return random.random(), np.random.rand(), float(tf.random.uniform([])), float(keras.random.uniform([]))


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("well", None),
        ("failed", ZeroDivisionError),
        ("preempted", expkit.Preempted),
        ("interrupted", KeyboardInterrupt),
    ],
)
@pytest.mark.slow
def test_everything_is_as_before(run, monkeypatch, how, error):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    keras.utils.set_random_seed(123)
    expected = [draws(), draws()]
    keras.utils.set_random_seed(123)
    first = draws()
    gin.parse_config("SIZE = 5\ncallers_own.size = %SIZE")
    gin.finalize()
    bindings = [f"action.end.how = '{how}'", "Experiment.strategy = @strategy.mirrored", "mirrored.cpu_replicas = 2"]

    with gin.config_scope("mine"):
        before = state()
        if error:
            with pytest.raises(error):
                run(*bindings)
        else:
            run(*bindings)
        assert state() == before

    assert [first, draws()] == expected
    assert callers_own() == 5
    assert patched_layers() == set()
    assert SEEN["layers"] == {"call", "convolution_op", "synchronized"}
    assert all(SEEN[name] != before[name] for name in ("determinism", "environment", "autograph", "iterators", "gin"))


@pytest.mark.slow
def test_determinism_that_the_caller_turned_on_stays_on(run):
    tf.random.set_seed(0)
    tf.config.experimental.enable_op_determinism()
    try:
        run("Experiment.deterministic_ops = False")
        assert (SEEN["determinism"], tf_config.is_op_determinism_enabled()) == (False, True)
    finally:
        tf_config.disable_op_determinism()


@pytest.mark.slow
def test_loading_and_predicting_leave_it_alone_too(run):
    run()
    keras.utils.set_random_seed(7)
    expected = draws()
    keras.utils.set_random_seed(7)
    gin.bind_parameter("callers_own.size", 3)
    before = state()
    LAYERS.clear()
    expkit.load("run").predict(x=np.zeros([1, 4, 4, 3]))
    assert (state(), draws()) == (before, expected)
    assert patched_layers() == {"convolution_op"}  # Without it, training the loaded model would go wrong.


@pytest.mark.slow
def test_the_patches_have_a_switch_and_change_only_the_last_bits(run):
    before = state()
    run("Experiment.patches = ['onednn_convolutions']", run_dir="plain")
    assert SEEN["layers"] == {"convolution_op"}
    assert (SEEN["autograph"], SEEN["iterators"]) == (before["autograph"], before["iterators"])
    run()
    for name, value in tensors("run").items():
        np.testing.assert_allclose(value, tensors("plain")[name], atol=3e-3 if "conv/bias" in name else 1e-4)
    # Without any patch, this model's convolution would meet oneDNN's bug.
    refused = pytest.raises(expkit.UsageError, match="oneDNN can give wrong gradients")
    with refused if internals.uses_onednn() else contextlib.nullcontext():
        run("Experiment.patches = []", "Experiment.train_steps = 0", run_dir="none")


@pytest.mark.slow
def test_a_callers_binding_is_refused_only_where_the_run_would_ignore_it(run):
    gin.bind_parameter("callers_own.size", 5)
    with pytest.raises(expkit.UsageError, match=r"callers_own\.size was bound from Python"):
        run("task.guest.uses_gin = True")
    run("task.guest.uses_gin = True", "callers_own.size = 7")
    assert (SEEN["size"], callers_own()) == (7, 5)

    gin.bind_parameter("optimizer.adam.beta_1", 0.5)
    with pytest.raises(expkit.UsageError, match=r"optimizer\.adam\.beta_1 was bound from Python"):
        run(run_dir="other")
    assert gin.query_parameter("optimizer.adam.beta_1") == 0.5


def in_new_process(code, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "KERAS_"))}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(command, env=clean | environment, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_so_does_the_run_that_first_imports_tensorflow_and_a_run_records_whether_onednn_is_on(workdir):
    code = """
        import gc, os, random, gin, numpy as np
        gin.finalize()
        import expkit
        random.seed(1), np.random.seed(1)
        short = ["Experiment.train_steps = 1", "Experiment.eager = True", "task.classification.encoder = @model.mlp"]
        expkit.run("classify.gin", short, "train")
        assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())
        assert os.environ["KERAS_BACKEND"] == "jax" and "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ
        assert gc.get_freeze_count() == 0 and gin.config_is_locked()
        import tensorflow as tf
        assert tf.compat.v1.get_seed(None) == (None, None)
        tf.random.uniform([])  # With determinism on and no seed, this would raise.
        del os.environ["TF_ENABLE_ONEDNN_OPTS"]  # As where the processor's default is off.
        expkit.run("classify.gin", short, "train", "run")
        assert "TF_ENABLE_ONEDNN_OPTS" not in os.environ
    """
    in_new_process(code, KERAS_BACKEND="jax", TF_ENABLE_ONEDNN_OPTS="0")
    assert load("run/run.json")["attempts"][0]["onednn"] == "0"


def test_keras_with_another_backend_is_named(run, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(expkit.UsageError, match="new process with KERAS_BACKEND=tensorflow"):
        run()
