import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit import DataInfo, UsageError
from expkit.session.checkpoint import Checkpoint, Damaged
from tests.toy import Network

DATA = DataInfo(7, {"image": tf.TensorSpec([None, 4, 3], tf.uint8)}, ("a", "ü"), "print")


def build(width=4):
    keras.backend.clear_session(free_memory=False)
    model = Network(width, 0.5)
    model(tf.zeros([1, 4]))
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    return {"model": model.variables, "optimizer": optimizer.variables}


def values(variables):
    return [variable.numpy().tolist() for group in variables.values() for variable in group]


def test_every_variable_comes_back_as_it_was_when_captured(tmp_path):
    variables = build()
    everything = [variable for group in variables.values() for variable in group]
    assert {"moving_mean", "seed_generator_state", "iteration"} <= {variable.name for variable in everything}
    for index, variable in enumerate(everything):
        variable.assign(np.full(variable.shape, index + 2))
    expected = values(variables)
    checkpoint = Checkpoint.capture(3, DATA, {"key": [0.1]}, variables)
    for variable in everything:
        variable.assign_add(tf.ones_like(variable))
    checkpoint.write(tmp_path / "ckpt-3")

    fresh, stored = build(), Checkpoint.read(tmp_path / "ckpt-3")
    stored.restore(fresh)
    assert values(fresh) == expected
    assert (stored.step, stored.data, stored.state) == (3, DATA, {"key": [0.1]})


@pytest.mark.slow
def test_a_restore_is_whole_or_nothing():
    checkpoint = Checkpoint.capture(1, DATA, {}, build())
    variables = build()
    variables["optimizer"].pop()
    before = values(variables)
    with pytest.raises(UsageError, match=r"out_bias_velocity float32\[3\] is only in the checkpoint"):
        checkpoint.restore(variables)
    assert values(variables) == before


def test_an_edited_manifest_is_damage(tmp_path):
    Checkpoint.capture(3, DATA, {"rate_scale": 1.0}, build()).write(tmp_path / "ckpt")
    manifest = tmp_path / "ckpt/manifest.json"
    manifest.write_text(manifest.read_text().replace("1.0", "9.0"))
    with pytest.raises(Damaged, match="checksum"):
        Checkpoint.read(tmp_path / "ckpt")
