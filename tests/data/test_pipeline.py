import itertools
import re
import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config as tf_config

from expkit.data import (
    ArraySource,
    DataInfo,
    IndexedSource,
    RecordSource,
    Shard,
    digits,
    has_one_shape,
    reading,
    require,
    training_batches,
)
from expkit.data.records.in_memory import CachedSource
from expkit.errors import UsageError
from expkit.randomness import Purpose, Random, fold
from tests.data.batches import evaluate, train, unchanged

SIZE = 103
ID = {"id": tf.TensorSpec([], tf.int64)}


class Reader(IndexedSource):
    def __init__(self, read=lambda index: {"id": index}, features=ID):
        self.info = DataInfo(SIZE, features)
        self.read = read

    def describe(self, index):
        return f"scans/größe '{index}'.h5"


class Numbers(RecordSource):
    def __init__(self, folder, counts, declared=None):
        self.shards = []
        for number in range(len(counts)):
            path = str(folder / f"part-{number}.tfrecord")
            with tf.io.TFRecordWriter(path) as writer:
                for index in range(sum(counts[:number]), sum(counts[: number + 1])):
                    writer.write(np.int64(index).tobytes())
            self.shards.append(Shard(path, (declared or counts)[number]))
        self.info = DataInfo(sum(declared or counts), ID)

    def decode(self, record):
        return {"id": tf.io.decode_raw(record, tf.int64)[0]}


@pytest.fixture(params=["arrays", "reader", "records"])
def source(request, tmp_path):
    if request.param == "records":
        return Numbers(tmp_path, [48, 0, 54, 1])
    return Reader() if request.param == "reader" else ArraySource({"id": np.arange(SIZE)})


@pytest.mark.slow
def test_epochs_are_fresh_permutations_fixed_by_seed_and_position(source):
    ids = train(source, 39)["id"]
    epochs = ids[: 3 * SIZE].reshape(3, SIZE)
    assert (np.sort(epochs) == np.arange(SIZE)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert (train(source, 2, seed=1)["id"] != ids[:16]).any()
    assert (train(source, 1, batch_size=300)["id"] == ids[:300]).all()
    tf.random.set_seed(123)
    resumed = train(source, 24, first_step=15, workers=2, replicas=4)["id"]
    tf.random.set_seed(None)
    assert (resumed == ids[15 * 8 :]).all()


def test_a_late_start_does_not_replay_earlier_epochs(source):
    assert sorted(train(source, 1, first_step=10**10, batch_size=SIZE)["id"]) == list(range(SIZE))


@pytest.mark.parametrize("kind", ["reader", "records"])
@pytest.mark.slow
def test_files_are_read_ahead_of_training_although_ops_are_deterministic(kind, tmp_path, request):
    request.addfinalizer(tf_config.disable_op_determinism)
    tf.config.experimental.enable_op_determinism()  # As in a run. One stateful op then makes all of it sequential.
    reached, positions = threading.Event(), itertools.count()

    def note(index):
        if next(positions) == 4 * 50:
            reached.set()
        return index

    source = Reader() if kind == "reader" else Numbers(tmp_path, [48, 55])
    load = source.load
    source.load = lambda reference: {
        "id": tf.reshape(tf.numpy_function(note, [load(reference)["id"]], tf.int64, False), [])
    }
    context = tf.distribute.InputContext()
    batches = iter(training_batches(source, seed=0, batch_size=50, first_step=0, context=context, prepare=unchanged))
    next(batches)
    assert reached.wait(10)


@pytest.mark.parametrize("base", [ArraySource, CachedSource])
@pytest.mark.slow
def test_a_subclass_may_count_on_one_batch_axis(base, tmp_path):
    class Counted(base):
        def load(self, reference):
            return {"id": super().load(reference)["id"] + 1000 * tf.cast(tf.rank(reference), tf.int64)}

    source = Counted({"id": np.arange(SIZE)} if base is ArraySource else Numbers(tmp_path, [SIZE]))
    assert set(train(source, 3)["id"] // 1000) == {1}


def test_indexed_order_matches_a_plain_splitmix_sort():
    def mix(key, *values):
        for value in values:
            key = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
            key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
            key ^= key >> 31
        return key

    epochs = [sorted(range(SIZE), key=lambda i: -(mix(7, 1, epoch, i) ^ 2**63)) for epoch in range(200)]
    # Long enough to cross from one stretch of positions into the next.
    ids = train(ArraySource({"id": np.arange(SIZE)}), 20, seed=7, batch_size=1000)["id"]
    assert (ids == np.ravel(epochs)[:20_000]).all()


@pytest.mark.slow
def test_one_sorted_shard_gives_mixed_batches(tmp_path):
    labels = train(Numbers(tmp_path, [5000]), 3, batch_size=64)["id"].reshape(3, 64) // 500
    assert all(len(set(batch)) >= 8 for batch in labels)


@pytest.mark.parametrize(
    ("batch_size", "examples", "workers", "replicas"), [(1, SIZE, 1, 1), (200, SIZE, 1, 2), (16, 50, 2, 4)]
)
def test_evaluation_is_in_order_and_padded(source, batch_size, examples, workers, replicas):
    ids = evaluate(source, batch_size=batch_size, examples=examples, workers=workers, replicas=replicas)["id"]
    assert list(ids) == [*range(examples), *[examples - 1] * (-examples % batch_size)]


def test_a_worker_reads_only_its_own_rows():
    seen = set()
    source = Reader(lambda index: seen.add(index) or {"id": index})
    source.info = DataInfo(10_000, ID)
    others = set(train(ArraySource({"id": np.arange(10_000)}), 4)["id"].reshape(4, 8)[:, :4].flat)
    context = tf.distribute.InputContext(2, 1, 2)
    list(training_batches(source, seed=0, batch_size=8, first_step=0, context=context, prepare=unchanged).take(4))
    assert seen
    assert not seen & others


@pytest.mark.slow
def test_mirrored_replicas_get_consecutive_rows():
    source = ArraySource({"id": np.arange(SIZE)})
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    batches = strategy.distribute_datasets_from_function(
        lambda context: training_batches(source, seed=0, batch_size=8, first_step=0, context=context, prepare=unchanged)
    )
    parts = strategy.experimental_local_results(next(iter(batches))["id"])
    assert (np.concatenate(parts) == train(source, 1)["id"]).all()


@pytest.mark.slow
def test_a_prepare_that_only_checks_its_example_runs_too():
    def prepare(example, random, training):
        require(example["id"] < 0, "It was checked.")
        return example

    with pytest.raises(UsageError, match="It was checked"):
        train(Reader(), 1, prepare=prepare)


def test_examples_that_prepare_leaves_alone_are_loaded_in_batches(monkeypatch):
    source = ArraySource({"id": np.arange(8)})
    monkeypatch.setattr(source, "load_batches", lambda references, size: references.map(lambda rows: {"batch": rows}))
    assert set(train(source, 1, prepare=lambda example, *_: example if has_one_shape(example) else {})) == {"batch"}


@pytest.mark.slow
def test_prepare_draws_by_position():
    def prepare(example, random, training):
        return {"draw": random.uniform()[0], "training": tf.constant(training)}

    varying = Reader(lambda index: {"x": np.zeros(index)}, {"x": tf.TensorSpec([None], tf.float32)})
    rows = train(varying, 3, first_step=12, workers=2, replicas=4, prepare=prepare)
    assert rows["training"].all()
    assert (rows["draw"] == Random(fold(0, Purpose.TRAINING_INPUT), tf.range(96, 120)).uniform().numpy()).all()
    rows = evaluate(varying, examples=20, workers=2, replicas=2, prepare=prepare)
    assert not rows["training"].any()
    assert (rows["draw"][:20] == Random(fold(0, Purpose.EVALUATION_INPUT), tf.range(20)).uniform().numpy()).all()
    assert set(train(Reader(), 1, prepare=prepare)) == {"draw", "training"}
    with pytest.raises(UsageError, match=r"'x'.*differ in size.*prepare"):
        train(varying, 1)


@pytest.mark.parametrize(("actual", "declared", "word"), [(33, 32, "more"), (17, 32, "fewer"), (0, 32, "fewer")])
@pytest.mark.slow
def test_a_wrong_count_fails_within_the_declared_batches(tmp_path, actual, declared, word):
    source = Numbers(tmp_path, [16, actual], declared=[16, declared])
    with pytest.raises(UsageError, match=rf"part-1\.tfrecord holds {word} records"):
        evaluate(source, drain=False)
    with pytest.raises(UsageError, match=rf"part-1\.tfrecord holds {word} records"):
        train(source, 6)


@pytest.mark.slow
def test_a_damaged_file_is_named(tmp_path):
    source = Numbers(tmp_path, [40, 40])
    path = tmp_path / "part-1.tfrecord"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UsageError, match=r"part-1\.tfrecord cannot be read: truncated record"):
        train(source, 10)


@pytest.mark.slow
def test_an_undecodable_record_is_traced_to_its_file(tmp_path):
    source = Numbers(tmp_path, [8, 1])
    with tf.io.TFRecordWriter(source.shards[1].path) as writer:
        writer.write(b"abc")
    with pytest.raises(UsageError, match=r"part-1\.tfrecord cannot be decoded"):
        evaluate(source)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: {"id": [1, 2]}, "'id' has shape [2]"),
        (lambda: {"id": 0.5}, "'id' has float64 values"),
        (lambda: {"di": 1}, "has the features ['di']"),
        (lambda: {}["mask"], "KeyError: 'mask'"),
    ],
)
def test_a_readers_fault_names_its_file(result, message):
    source = Reader(lambda index: result() if index == 5 else {"id": index})
    with pytest.raises(UsageError, match="^" + re.escape(f"scans/größe '5'.h5: {message}")):
        evaluate(source)


@pytest.mark.slow
def test_faults_come_out_of_a_compiled_distributed_loop(tmp_path):
    def broken(index):
        raise UsageError("no mask")

    damaged = Numbers(tmp_path, [40])
    (tmp_path / "part-0.tfrecord").write_bytes(b"not a record file at all")
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for source, message in (Reader(broken), r"h5: no mask$"), (damaged, r"part-0\.tfrecord cannot be read"):
        options = {"seed": 0, "batch_size": 8, "first_step": 0, "prepare": unchanged}
        batches = strategy.distribute_datasets_from_function(
            lambda context, source=source, options=options: training_batches(source, context=context, **options)
        )
        with pytest.raises(UsageError, match=message), reading(source):
            tf.function(lambda iterator: next(iterator))(iter(batches))


def test_other_errors_pass_unchanged():
    with pytest.raises(tf.errors.InvalidArgumentError), reading(Reader()):
        tf.reshape([1, 2, 3], [2])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"x": [1, 2], "label": [0]}, "equally long"),
        ({"x": []}, "not empty"),
        ({"x": [[1], [1, 2]]}, "differ in shape"),
        ({"label": [0, 2]}, "holds 2"),
        ({"label": [0, -1]}, "holds -1"),
    ],
)
def test_bad_arrays_are_refused(features, message):
    with pytest.raises(UsageError, match=message):
        ArraySource(features, ["a", "b"])


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    reference = load_digits()
    assert (digits().info.examples, digits("test").info.examples) == (1297, 500)
    rows = evaluate(digits("test"), batch_size=500)
    assert (rows["label"] == reference.target[1297:]).all()
    assert (rows["image"][..., 0] == np.rint(reference.images[1297:] * 255 / 16)).all()
    assert digits("train[:80%]").info.examples + digits("train[80%:]").info.examples == 1297
    assert digits("train[-297:]").info == digits("train[1000:]").info != digits("train[:297]").info


@pytest.mark.parametrize(
    ("split", "message"),
    [("tset", "mean 'test'"), ("train[:2000]", "beyond"), ("train[5:5]", "none"), ("train[5]", "Write it like")],
)
def test_bad_splits_are_refused(split, message):
    with pytest.raises(UsageError, match=message):
        digits(split)
