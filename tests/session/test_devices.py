import tensorflow as tf

from expkit.runtime import patches, process_state
from expkit.session.devices import Devices


def test_no_replica_has_an_autotuner_to_wait_for(monkeypatch):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    batches, tuned = Devices(None, strategy, None).distribute(lambda context: tf.data.Dataset.range(4).batch(2)), []
    iterate = tf.data.Dataset.__iter__
    monkeypatch.setattr(tf.data.Dataset, "__iter__", lambda d: tuned.append(d.options().autotune.enabled) or iterate(d))
    with process_state.restored():
        patches.apply_to_tensorflow(["replica_iterators"])
        assert [part.numpy().tolist() for part in next(iter(batches)).values] == [[0, 1], [2, 3]]
    assert tuned == [False, False]
