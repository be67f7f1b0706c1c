"""`dataset.from_tf_data`."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.data import from_tf_data, subset
from expkit.data.padding import Padding, infer
from tests.runs_on_disk import TOY, TWO_REPLICAS, assert_resumes_exactly

pytestmark = pytest.mark.bare

Dataset = tf.data.Dataset
POINTS = np.random.default_rng(0).normal(size=(30, 4)).astype("float32")
LABELS = np.arange(30) % 3


def plain():
    return Dataset.from_tensor_slices(({"point": POINTS}, LABELS))


def augmented():
    noisy = plain().shuffle(30).map(lambda x, y: ({"point": x["point"] + tf.random.normal([4])}, y), tf.data.AUTOTUNE)
    return noisy.batch(7).prefetch(2)


def from_numpy_generator():
    def examples():
        for row in np.random.permutation(30):
            yield {"point": POINTS[row]}, LABELS[row]

    return Dataset.from_generator(examples, output_signature=plain().element_spec)


def with_keras_layer():
    noise = keras.layers.GaussianNoise(1.0)
    return plain().map(lambda x, y: ({"point": noise(x["point"], training=True)}, y))


@expkit.register("dataset")
def own_pipeline(name: str):
    return globals()[name]()


def config(name):
    return [
        "Experiment.train_data = @dataset.from_tf_data",
        "from_tf_data.function = @dataset.own_pipeline",
        "from_tf_data.class_names = ['a', 'b', 'c']",
        f"own_pipeline.name = {name!r}",
    ]


def drawn(source, count, start=0):
    batch = next(iter(source.load_batches(source.shuffled(tf.constant(0, tf.uint64), start, count), count)))
    return batch["point"].numpy()


@pytest.mark.slow
def test_a_run_on_a_random_pipeline_resumes_exactly(workdir):
    assert_resumes_exactly([*config("augmented"), *TWO_REPLICAS, "Experiment.train_steps = 10"], TOY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "cache"), [(plain, False), (augmented, False), (with_keras_layer, False), (augmented, True)]
)
def test_a_pipeline_that_is_opened_again_continues_its_stream(function, cache):
    def opened():
        keras.utils.set_random_seed(5)
        return from_tf_data(function, cache=cache)

    tf.config.experimental.enable_op_determinism()
    np.testing.assert_array_equal(drawn(opened(), 20, start=137), drawn(opened(), 157)[137:])


@pytest.mark.slow
def test_every_epoch_is_shuffled_and_augmented_anew():
    first, second = np.sort(drawn(from_tf_data(augmented), 60).reshape(2, -1), axis=1)
    noise = [np.sum(epoch) - POINTS.sum() for epoch in (first, second)]
    assert abs(noise[0] - noise[1]) > 1e-2


@pytest.mark.slow
def test_a_pipeline_that_is_not_deterministic_says_so(caplog):
    source = from_tf_data(from_numpy_generator, class_names="abc")
    assert "from_numpy_generator is not deterministic" in caplog.text
    assert (source.info.examples, source.info.fingerprint) == (30, "")
    with pytest.raises(expkit.UsageError, match="not deterministic"):
        subset(lambda: source, 0.5)


@pytest.mark.slow
def test_every_evaluation_sees_the_same_examples():
    batches = from_tf_data(augmented).ordered(10, 10)
    np.testing.assert_array_equal(next(iter(batches))["point"], next(iter(batches))["point"])


@pytest.mark.slow
def test_the_fingerprint_follows_the_data_and_not_the_seed():
    def fingerprint(seed, last):
        keras.utils.set_random_seed(seed)
        values = np.append(np.arange(600), last)
        return from_tf_data(lambda: Dataset.from_tensor_slices(values).shuffle(10)).info.fingerprint

    assert fingerprint(1, 5) == fingerprint(2, 5) != fingerprint(1, 6)


@pytest.mark.slow
def test_an_edit_beyond_the_sample_of_an_endless_pipeline_changes_its_checksum():
    def checksum(seed, last):
        keras.utils.set_random_seed(seed)
        values = np.append(np.arange(600), last)
        return from_tf_data(lambda: Dataset.from_tensor_slices(values).shuffle(10).repeat(), examples=601).checksum()

    assert checksum(1, 5) == checksum(2, 5) != checksum(1, 6)


@pytest.mark.slow
def test_a_random_division_agrees_between_the_splits():
    def part(training):
        return Dataset.from_tensor_slices(np.flatnonzero((np.random.rand(100) < 0.8) == training))

    sources = [from_tf_data(lambda training=training: part(training)) for training in (True, False)]
    rows = [next(iter(source.ordered(source.info.examples, 100)))["input"] for source in sources]
    assert sorted(np.concatenate(rows)) == list(range(100))


def test_it_leaves_the_global_generators_alone():
    def draws(between):
        keras.utils.set_random_seed(3)
        between()
        return np.random.rand(), float(tf.random.uniform([])), float(keras.initializers.RandomNormal()([]))

    assert draws(lambda: from_tf_data(augmented)) == draws(lambda: None)


Named = collections.namedtuple("Named", "left right")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("element", "names"),
    [
        (POINTS[:, 0], {"input"}),
        ((np.zeros((30, 2, 2, 1), np.uint8), LABELS), {"image", "label"}),
        (
            ((POINTS, POINTS), {"a": LABELS, "b": POINTS}, LABELS),
            {"input_0", "input_1", "label_a", "label_b", "sample_weight"},
        ),
        ({"image": POINTS, "label": LABELS, "more": {"id": LABELS}}, {"image", "label", "more_id"}),
        ((Named(POINTS, POINTS), LABELS), {"left", "right", "label"}),
    ],
)
def test_features_are_named_alike_with_and_without_batches(element, names):
    single = from_tf_data(lambda: Dataset.from_tensor_slices(element)).info
    assert (set(single.features), single.examples) == (names, 30)
    assert from_tf_data(lambda: Dataset.from_tensor_slices(element).batch(4), batched=True).info == single


@pytest.mark.slow
def test_examples_may_differ_in_shape():
    source = from_tf_data(lambda: Dataset.range(1, 5).map(lambda n: (tf.range(n), n)))
    references = source.ordered(4, 3).unbatch()
    assert [source.load(one)["input"].numpy().tolist() for one in references] == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]


@pytest.mark.slow
def test_a_subset_keeps_examples_with_their_labels():
    half = subset(lambda: from_tf_data(lambda: plain().shuffle(30), class_names="abc"), 0.5)
    chosen = half.load(tf.range(15))
    assert np.bincount(chosen["label"]).tolist() == [5, 5, 5]
    assert [LABELS[(point == POINTS).all(1)][0] for point in chosen["point"].numpy()] == half.labels().tolist()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda: plain().repeat(), {}, "never ends"),
        (plain, {"examples": 29}, "is 29, but plain has 30"),
        (lambda: plain().batch(4, drop_remainder=True), {}, "Set dataset.from_tf_data.batched"),
        (lambda: plain().take(0), {}, "no examples"),
        (lambda: [1, 2], {}, "must return a tf.data.Dataset"),
        (lambda: Dataset.from_tensors(tf.ragged.constant([[1], [1, 2]])), {"batched": False}, "within one example"),
        (plain, {"padding": {"point": 1}}, "no feature 'point' whose length varies"),
        (lambda: Dataset.from_tensor_slices(["no such file"]).map(tf.io.read_file), {}, "fails while it is read"),
    ],
)
def test_what_cannot_work_is_refused(function, options, message):
    with pytest.raises(expkit.UsageError, match=message):
        from_tf_data(function, **options)


@pytest.mark.slow
def test_a_pipeline_that_ends_before_its_epoch_is_repeated_in_training_but_never_scored_twice(caplog):
    source = from_tf_data(lambda: plain().filter(lambda x, y: True), examples=45)
    contents = source.identities().contents.tolist()
    assert contents[30:] == contents[:15] and len(set(contents)) == 30 and "repeats some examples" in caplog.text
    np.testing.assert_array_equal(drawn(source, 45), POINTS[np.arange(45) % 30])
    with pytest.raises(expkit.UsageError, match=r"is 45, but .* has 30"):
        source.ordered(45, 5)


def longer():
    points = np.random.default_rng(1).normal(size=(700, 4)).astype("float32")
    return Dataset.from_tensor_slices(({"point": points}, np.arange(700) % 3)).filter(lambda x, y: True)


def endless():
    return longer().repeat()


def end_of_longer():
    return longer().skip(680).concatenate(plain())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["longer", "endless"])
def test_what_training_draws_beyond_its_epoch_counts_as_seen(workdir, name):
    bindings = [
        *config(name),
        "Experiment.train_data = @train/dataset.from_tf_data",
        "train/from_tf_data.examples = 550",
        "Experiment.eval_data = {'eval': @eval/dataset.from_tf_data}",
        "eval/own_pipeline.name = 'end_of_longer'",
        "Experiment.batch_size = 100",
    ]
    for steps, left_out in ((6, 0), (7, 20)):
        scores = expkit.run(TOY, [*bindings, f"Experiment.train_steps = {steps}"], run_dir="run", allow_changes=True)
        assert (scores["eval/left_out"], scores["eval/examples"]) == (left_out, 50 - left_out)


@pytest.mark.slow
def test_a_pipeline_that_is_not_read_to_its_end_is_complete_only_if_it_repeats(monkeypatch):
    monkeypatch.setattr("expkit.data.tf_data.source._MOST_FORESEEN", 1000)
    assert from_tf_data(endless, examples=100).further_identities(10**9)[1]
    assert not from_tf_data(Dataset.counter, examples=100).further_identities(10**9)[1]


def test_a_corrupted_pipeline_reports_what_training_draws_beyond_an_epoch():
    pictures = np.random.default_rng(0).integers(256, size=(9, 4, 4, 3), dtype=np.uint8)
    clean = from_tf_data(lambda: Dataset.from_tensor_slices(pictures).filter(lambda _: True), 5, batched=False)
    assert len(expkit.data.CorruptedSource(clean, "contrast", 1, 0).further_identities(9)[0]) == 9


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
def test_a_sequence_is_the_same_example_however_it_is_padded(cache):
    sequences = Dataset.range(1, 9).map(lambda n: (tf.range(1, n + 1), 1.0))
    pipelines = [lambda: sequences, lambda: sequences.ragged_batch(3), lambda: sequences.padded_batch(3)]
    pipelines.append(lambda: sequences.padded_batch(5, padding_values=(np.int64(-1), 0.0)))
    assert len({from_tf_data(one, cache=cache).identities().contents.tobytes() for one in pipelines}) == 1


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[3, 1, 2], [4, -1, -1]], Padding({"x": -1})),
        ([[3, 1, 2], [9, 9, 4]], Padding({"x": 9}, in_front=True)),
        ([[3, 5, 2], [4, 2, 0], [2, 0, 0]], Padding({"x": 0})),  # 2 ends each sequence.
        ([[1, 2]] * 9 + [[1, 2, 3]] * 9, Padding()),
        ([[1, 0, 1, 1], [0, 1, 0, 0]], Padding()),
        ([[b"a", b"b", b"c"], [b"b", b"<pad>", b"<pad>"]], Padding({"x": b"<pad>"})),
    ],
)
def test_padded_rows_show_their_padding(rows, expected):
    assert infer({"x": list(map(np.array, rows))}) == expected


@pytest.mark.parametrize("turn", [1, -1])
def test_an_attention_mask_does_not_mislead_about_the_padded_end(turn):
    tokens = np.array([[5, 6, 7, 8, 9, 4], [6, 5, 8, 7, 1, 1], [7, 9, 5, 4, 6, 1]])[:, ::turn]
    found = infer({"tokens": list(tokens), "mask": list(1 * (tokens != 1))})
    assert found == Padding({"tokens": 1, "mask": 0}, in_front=turn < 0)


@pytest.mark.slow
def test_sequences_are_padded_in_front_on_request():
    sequences = Dataset.range(1, 4).map(lambda n: {"x": tf.range(1, n + 1), "y": n})
    (batch,) = Padding({"x": -1}, in_front=True).batches(sequences, 3).as_numpy_iterator()
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[-1, -1, 1], [-1, 1, 2], [1, 2, 3]], [1, 2, 3])


def test_a_pipeline_that_is_bound_directly_gets_a_hint(workdir):
    with pytest.raises(expkit.UsageError, match=r"Bind it to dataset\.from_tf_data\.function"):
        expkit.run(TOY, ["Experiment.train_data = @dataset.own_pipeline", "own_pipeline.name = 'plain'"], "check")
