"""Which examples a score may count, decided without training. The expected counts come from Python's sets."""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from expkit import UsageError, data
from expkit.data import leakage
from expkit.data.parts import Remainder
from expkit.data.source import examples_of
from expkit.data.tfds import source as tfds_source
from expkit.runs.seen import Seen
from expkit.storage import file_index
from tests.data import every_format
from tests.data.every_format import FORMATS, write_table
from tests.data.tfds_fixture import write_tfds

pytestmark = pytest.mark.bare

EVERY_FORMAT = pytest.mark.parametrize("write", FORMATS, ids=lambda write: write.__name__)


def opened(write, root, numbers, groups=None):
    return write(Path(tempfile.mkdtemp(dir=root)), list(numbers), groups)


def seen_in(source, with_labels=True):
    return Seen.of(source.identities().marks(), with_labels)


def scored(source, seen, allowed="nothing"):
    return leakage.leave_out("eval", source, source.identities(), seen, allowed)


@pytest.mark.slow
@EVERY_FORMAT
def test_copies_and_groups_are_left_out_whatever_their_name_or_label(tmp_path, write):
    training = opened(write, tmp_path, [1, 2, 3, 4], ["p1", "p2", "p3", "p4"])
    evaluation = opened(write, tmp_path, [2, 10, 11, 12, 1], ["p5", "p6", "P3", "p7", "p8"])
    found = scored(evaluation, seen_in(training))
    assert (found.left_out.tolist(), found.is_copy.tolist(), found.was_seen.sum()) == (
        [0, 2, 4],
        [True, False, True],
        0,
    )
    whole = list(examples_of(evaluation, 5))
    np.testing.assert_equal(list(examples_of(found.source, found.source.info.examples)), [whole[1], whole[3]])
    with pytest.raises(UsageError, match="Nothing of the evaluation set 'eval' is left"):
        scored(training, seen_in(training))


@pytest.mark.slow
def test_a_picture_is_the_same_in_every_format(tmp_path):
    kinds = ("arrays", "npz", "images", "records", "prepared", "pipeline")
    contents = [opened(getattr(every_format, kind), tmp_path, [1, 2]).identities().contents.tolist() for kind in kinds]
    assert contents == [contents[0]] * len(kinds) and len(set(contents[0])) == 2


EXAMPLES = st.lists(st.tuples(st.integers(0, 24), st.integers(0, 39)), min_size=2, max_size=8)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    write=st.sampled_from([every_format.arrays, every_format.npz, every_format.images, every_format.table]),
    ancestors=st.lists(st.tuples(EXAMPLES, st.booleans(), st.integers(0, 2)), min_size=1, max_size=3),
    evaluation=EXAMPLES,
    has_groups=st.booleans(),
    allowed=st.sampled_from(["nothing", "unlabelled", "all"]),
)
def test_exactly_what_any_ancestor_saw_is_left_out(write, ancestors, evaluation, has_groups, allowed):
    def source(examples):
        return opened(write, root, [n for n, _ in examples], [f"p{group}" for _, group in examples] * has_groups)

    with tempfile.TemporaryDirectory() as root:
        seen, known = Seen(), {True: [], False: []}
        for examples, with_labels, skipped in ancestors:
            mask = np.arange(len(examples)) != skipped
            (seen | seen_in(Remainder(source(examples), mask), with_labels)).write(folder := Path(root, "s"))
            seen = Seen.read(file := next(folder.iterdir()))
            file.unlink()
            known[with_labels] += itertools.compress(examples, mask)

        def among(examples):
            numbers, groups = {n for n, _ in examples}, {group for _, group in examples if has_groups}
            return {place for place, (n, group) in enumerate(evaluation) if n in numbers or group in groups}

        every = among(known[True] + known[False])
        expected = {"nothing": every, "unlabelled": among(known[True]), "all": set()}[allowed]
        if len(expected) == len(evaluation):
            with pytest.raises(UsageError, match="Nothing of"):
                scored(source(evaluation), seen, allowed)
        else:
            found = scored(source(evaluation), seen, allowed)
            assert (found.left_out.tolist(), found.was_seen.sum()) == (sorted(expected), len(every - expected))
            assert found.source.info.examples == len(evaluation) - len(expected)


def categories(seed, count):
    """Four columns with 96 combinations, so that nearly every row has a twin by chance."""
    return np.random.default_rng(seed).integers(0, [2, 3, 4, 4], (count, 4))


def category_table(file, values, **options):
    write_table(
        file, [*"abcd", "y"], [[*(f"c{v}" for v in row), "ab"[place % 2]] for place, row in enumerate(values)], None
    )
    return data.table(file, "y", **options)


def test_rows_that_repeat_by_chance_are_no_copies_but_the_same_rows_are(tmp_path):
    training = category_table(tmp_path / "a.csv", categories(0, 1000))
    validation = data.table(tmp_path / "a.csv", "y", "validation")
    assert 150 < validation.info.examples < 250
    other = category_table(tmp_path / "b.csv", categories(1, 300), validation_fraction=0)
    assert scored(validation, seen_in(training)).left_out.size == scored(other, seen_in(training)).left_out.size == 0

    reseeded = data.table(tmp_path / "a.csv", "y", "validation", split_seed=1)
    shared = set(reseeded.example_names()) & set(training.example_names())
    assert {reseeded.example_names()[row] for row in scored(reseeded, seen_in(training)).left_out} == shared != set()


def test_overlapping_slices_are_found_even_among_rows_that_repeat(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=categories(0, 500), y_train=np.arange(500) % 2)
    training, evaluation = (data.npz(tmp_path / "a.npz", split) for split in ("train[:400]", "train[350:]"))
    assert scored(evaluation, seen_in(training)).left_out.tolist() == list(range(50))
    one, other = (data.ArraySource({"x": categories(seed, 500)}) for seed in (0, 1))
    assert scored(other, seen_in(one)).left_out.size == 0
    with pytest.raises(UsageError, match="Nothing of"):
        scored(one, seen_in(one))


@pytest.mark.parametrize(("columns", "decimals", "are_copies"), [(1, 2, False), (2, 4, True), (4, 1, True)])
def test_precise_numbers_rule_chance_out(columns, decimals, are_copies):
    values = np.random.default_rng(0).uniform(0, 8, (150, columns)).round(decimals)
    found = scored(data.ArraySource({"x": values[80:]}), seen_in(data.ArraySource({"x": values[:100]})))
    assert found.left_out.tolist() == list(range(20 * are_copies))


def test_a_sentence_rules_chance_out_and_a_category_does_not():
    countries = [f"Republic no. {number}" for number in range(30)]
    sentences = [f"This is the sentence with the number {number}." for number in range(30)]
    for texts, copies in ((countries, 0), (sentences, 30)):
        training, evaluation = (data.ArraySource({"text": own * 3}) for own in (texts[:20], texts[10:]))
        assert scored(evaluation, seen_in(training)).left_out.size == copies


def test_a_blank_picture_is_no_copy():
    pictures = np.concatenate([every_format.stacked(range(4))["image"], np.zeros((2, 6, 6, 3), np.uint8)])
    training, evaluation = (data.ArraySource({"image": pictures[rows]}) for rows in ([0, 1, 4], [1, 2, 5]))
    assert scored(evaluation, seen_in(training)).left_out.tolist() == [0]


def test_a_corrupted_picture_counts_as_the_clean_one():
    corrupted = data.CorruptedSource(data.digits("train[90:110]"), "contrast", 5, 0)
    assert scored(corrupted, seen_in(data.digits("train[:100]"))).left_out.tolist() == list(range(10))


def test_a_tables_split_follows_its_values(tmp_path):
    def held_out(rows, split="validation", **options):
        file = write_table(
            tmp_path / "a.csv", ["Row ID", *"abc", "y"], [[at, *row] for at, row in enumerate(rows)], None
        )
        source = data.table(file, "y", split, **options)
        return sorted(rows[int(name) - 1] for name in source.example_names())

    rows = [(*np.random.default_rng(n).normal(size=3).round(4).tolist(), "ab"[n % 2]) for n in range(130)]
    first = held_out(rows[:100])
    assert 10 < len(first) < 30 and held_out(sorted(rows[:100])) == first == held_out(rows[:100], ignore=["b"])
    assert [row for row in held_out(rows) if row in rows[:100]] == first
    assert held_out(rows[:100] * 3) == sorted(first * 3)


@pytest.mark.parametrize("heading", ["patient_id", "Patient", "Subject ID", "group"])
@pytest.mark.parametrize("ignore", [False, True])
def test_a_tables_group_is_recognised_and_is_no_input(tmp_path, heading, ignore):
    file = write_table(tmp_path / "a.csv", [heading, "x", "y"], [[n // 3, n / 7, "ab"[n % 2]] for n in range(90)], None)
    parts = [data.table(file, "y", split, ignore=[heading] * ignore) for split in ("train", "validation")]
    assert set(parts[0].info.features) == {"x", "label"}
    assert set(parts[0].example_groups()).isdisjoint(parts[1].example_groups())
    assert len(data.table(file, "y", group_column="").info.features) == 3


@pytest.mark.parametrize("write", [every_format.arrays, every_format.images, every_format.table])
def test_folds_keep_copies_together_whatever_their_order(tmp_path, write):
    def folds(numbers):
        source = opened(write, tmp_path, numbers)
        parts = [data.cross_validation(lambda: source, 3, fold, held_out=True) for fold in range(3)]
        return [sorted(numbers[row] for row in part.rows) for part in parts]

    numbers = [*range(12), *range(6)]
    found = folds(numbers)
    assert sum(len(set(fold)) for fold in found) == 12 and sum(map(len, found)) == 18
    assert folds(numbers[-2:] + numbers[:-2]) == found


@pytest.mark.slow
def test_a_pipeline_is_identified_by_the_pass_that_counts_it():
    made = []

    def examples():
        for number in range(700):
            made.append(number)
            yield np.random.default_rng(number).normal(size=4)

    source = data.from_tf_data(
        lambda: tf.data.Dataset.from_generator(examples, output_signature=tf.TensorSpec([4])).shuffle(20), batched=False
    )
    assert len(set(source.identities().contents.tolist())) == 700 and made.count(699) == 1


@pytest.mark.slow
@pytest.mark.parametrize("reshuffles", [True, False])
def test_a_pipeline_that_is_shuffled_anew_before_it_is_divided_is_refused(reshuffles):
    def part(cut):
        shuffled = lambda: tf.data.Dataset.from_tensor_slices(values).shuffle(100, None, reshuffles)  # noqa: E731
        return data.from_tf_data(lambda: cut(shuffled()), batched=False)

    values = np.random.default_rng(0).normal(size=(100, 4))
    training, evaluation = part(lambda whole: whole.take(80)), part(lambda whole: whole.skip(80))
    assert scored(evaluation, seen_in(training)).left_out.size == 0
    if reshuffles:
        with pytest.raises(UsageError, match="reshuffle_each_iteration=False"):
            leakage.require_one_epoch("eval", evaluation.identities(), training.identities())
    else:
        leakage.require_one_epoch("eval", evaluation.identities(), training.identities())


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("tfds")
    write_tfds(root, "own", {"train": 300, "test": 4}, (4, 4, 1), classes=2)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_tfds_slices_overlap_and_a_label_deep_in_a_file_counts(prepared, tmp_path, monkeypatch, is_large):
    def split(name):
        return data.tfds("own", name, data_dir=root, download=False)

    root = shutil.copytree(prepared, tmp_path / "copy")
    monkeypatch.setattr(tfds_source, "_MOST_DECODED_BYTES", 0 if is_large else 2**30)
    assert scored(split("train[190:]"), seen_in(split("train[:200]"))).left_out.tolist() == list(range(10))
    assert [split(name).info.is_test for name in ("train", "test", "train+test", "all")] == [False, True, True, True]

    before = split("train").checksum()
    assert before == data.tfds("own", data_dir=prepared, download=False).checksum()
    (file,) = root.rglob("own-train.tfrecord*")
    stored = list(tf.data.TFRecordDataset(str(file)).as_numpy_iterator())
    edited = tf.train.Example.FromString(stored[150])
    edited.features.feature["label"].int64_list.value[0] ^= 1
    with tf.io.TFRecordWriter(str(file)) as writer:
        for record in [*stored[:150], edited.SerializeToString(), *stored[151:]]:
            writer.write(record)
    assert split("train").checksum() != before


@pytest.mark.parametrize("cache", [False, True])
def test_a_stream_is_decoded_once_for_all_starts(prepared, tmp_path, monkeypatch, cache):
    passes, ordered = [], data.RecordSource.ordered
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(file_index, "_SETTLED_NS", 0)
    monkeypatch.setattr(data.RecordSource, "ordered", lambda *own: passes.append(own[1]) or ordered(*own))
    for _ in range(2):
        source = data.tfds("own", data_dir=prepared, download=False, cache=cache)
        assert source.checksum() and len(source.identities()) == 300
    assert passes == [300]
