"""What expkit relies on in the private parts of TensorFlow and Keras. A failure here means that upstream has changed.

The global state is covered by test_process_state.py, and the iterators by tests/session/test_devices.py.
"""

import ast
import inspect
import os
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from packaging.requirements import Requirement

from expkit.runtime import internals, process_state

ROOT = Path(__file__).parents[2]
# The private names of other libraries, and of expkit's own classes.
NOT_TENSORFLOWS = re.compile(
    r"(self|cls|super\(\)|gin\.config|atexit|sys|os|child|alone|plan|t|trial|DistributedServe)\._\w+"
    r"|BatchStep\._global_step|Block\._steps|SweepMirror\._INDEX|reading\._fits"
    r"|.*\._(replace|asdict|fields|make)"
)


@pytest.mark.slow
def test_no_other_module_uses_a_private_name():
    found = []
    for path in [*(ROOT / "expkit").rglob("*.py"), *(ROOT / "experiments").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if path.name != "internals.py" else ():
            text = ast.unparse(node) if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute) else ""
            is_private = isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr)
            if re.search(r"tensorflow\.python|keras\.src", text) or (
                is_private and not NOT_TENSORFLOWS.fullmatch(text)
            ):
                found.append(f"{path.relative_to(ROOT)}:{node.lineno}: {text}")
    assert found == []


@pytest.mark.parametrize("package", ["tensorflow", "keras"])
def test_the_versions_are_capped_at_the_tested_ones(package):
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (allowed,) = (requirement.specifier for requirement in requirements if requirement.name == package)
    major, minor, *_ = version(package).split(".")
    assert version(package) in allowed
    assert f"{major}.{int(minor) + 1}" not in allowed


def test_the_state_of_the_runtime_can_be_read():
    tf.constant(0) + 1
    assert internals.runtime_started()
    assert internals.uses_onednn() == (os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1")


@pytest.mark.parametrize("xla", [False, True])
def test_a_trace_knows_whether_xla_compiles_it(xla):
    assert bool(tf.function(lambda: tf.constant(internals.in_xla()), jit_compile=xla, autograph=False)()) == xla


def test_a_tensor_knows_whether_it_is_differentiated():
    watched, other = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        assert (internals.is_differentiated(watched), internals.is_differentiated(other)) == (True, False)


def test_autograph_can_be_turned_on_for_a_function_and_off_for_a_package():
    def outer(function):
        return tf.function(lambda x: internals.with_autograph(function)(x), autograph=False)(tf.constant(-2))

    def magnitude(x):
        return x if x > 0 else -x

    def exempt(x):
        return -x if x < 0 else x

    assert outer(magnitude) == 2
    with process_state.restored(), pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        internals.exempt_from_autograph("tests")
        outer(exempt)


def test_tfds_has_its_switch():
    from tensorflow_datasets.core.utils import gcs_utils

    with process_state.restored():
        process_state.set_attribute(gcs_utils, "_is_gcs_disabled", False)
        internals.keep_tfds_offline()
        assert gcs_utils._is_gcs_disabled
    assert "_is_gcs_disabled" in inspect.getsource(gcs_utils.gcs_listdir)


def test_names_start_again_and_carry_on_afterwards():
    before = keras.layers.Dense(1).name, keras.layers.Dense(1).name
    with internals.fresh_names():
        assert keras.layers.Dense(1).name == "dense"
    assert keras.layers.Dense(1).name not in ("dense", *before)


def test_layers_variables_and_optimizers():
    block = keras.layers.Layer()
    block.parts = {"inner": [keras.layers.Dense(1)]}
    assert internals.all_layers(block) == [block, block.parts["inner"][0]]

    variables = [keras.Variable(0.0), keras.Variable(1.0)]
    internals.set_path(variables[0], "some/path")
    assert variables[0].path == "some/path"
    optimizer = keras.optimizers.SGD()
    optimizer.build(variables)
    assert internals.variable_index(optimizer, variables[1].value) == 1


def test_a_layer_names_its_own_weights_and_inner_layers():
    inner = keras.layers.Dense(2, activity_regularizer="l2")
    outer = keras.Sequential([inner])
    outer(tf.ones([1, 3]))
    assert inner in internals.inner_layers(outer)
    assert (len(internals.own_weights(outer)), len(internals.own_weights(inner)), len(outer.losses)) == (0, 2, 1)
    internals.clear_added_losses(outer)
    assert outer.losses == []


def test_masks_and_the_directions_of_metrics_can_be_read():
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    assert internals.keras_mask(embedded).numpy().tolist() == [[True, False]]
    metrics = (keras.metrics.AUC(), keras.metrics.MeanAbsoluteError(), keras.metrics.Sum())
    assert list(map(internals.metric_rises, metrics)) == [True, False, None]
