import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets

from expkit.data import tfds
from expkit.errors import UsageError
from tests.data.batches import evaluate, train
from tests.data.tfds_fixture import write_tfds


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tfds")
    write_tfds(root, "toy", {"train": 120, "test": 10}, (4, 4, 1), 3, unlabelled=["test"], shards=3)
    write_tfds(root, "imagenet2012", {"train": 12}, None, 5)
    return root


def load(root, name="toy", split="train", **options):
    return tfds(name, split, data_dir=root, download=False, **options)


def ids(rows):
    return list(rows["image"][:, 0, 0, 0])


@pytest.mark.slow
def test_a_slice_holds_what_tfds_itself_reads(root):
    source = load(root, split="train[25%:75%]")
    assert (source.info.examples, source.info.class_names) == (60, ("class 0", "class 1", "class 2"))
    builder = tensorflow_datasets.builder_from_directory(root / "toy/1.0.0")
    in_order = tensorflow_datasets.ReadConfig(interleave_cycle_length=1)
    expected = next(iter(builder.as_dataset("train[25%:75%]", batch_size=60, read_config=in_order)))
    found = evaluate(source, batch_size=60)
    assert all(np.array_equal(found[name], expected[name]) for name in ("image", "label"))
    assert sorted(ids(train(source, 2, batch_size=60))) == sorted(ids(found) * 2)


@pytest.mark.slow
def test_the_cache_serves_training_once_the_files_are_gone(root, tmp_path):
    shutil.copytree(root / "toy", tmp_path / "toy")
    source = load(tmp_path, cache=True)
    first = train(source, 15)
    shutil.rmtree(tmp_path / "toy")
    assert sorted(ids(first)) == list(range(120))
    assert (first["label"] == np.array(ids(first)) % 3).all()
    assert ids(train(source, 5, first_step=10)) == ids(first)[80:]


@pytest.mark.parametrize("cache", [False, True])
def test_varying_sizes_go_through_prepare(root, cache):
    def crop(example, random, training):
        return {**example, "image": tf.ensure_shape(example["image"][:8, :8], [8, 8, 3])}

    source = load(root, "imagenet2012", cache=cache)
    assert source.info.features["image"].shape.as_list() == [None, None, 3]
    assert sorted(ids(train(source, 3, batch_size=4, prepare=crop))) == list(range(12))


@pytest.mark.slow
def test_missing_labels_are_never_handed_on(root):
    source = load(root, split="test")
    assert (set(evaluate(source)), source.info.class_names) == ({"image"}, ())
    with pytest.raises(UsageError, match="without one"):
        load(root, split="train+test")
    assert set(load(root, split="train+test", labels=False).info.features) == {"image"}


@pytest.mark.slow
def test_a_builder_of_ones_own_is_prepared_and_its_labels_are_checked(tmp_path):
    features = tensorflow_datasets.features

    class OwnScans(tensorflow_datasets.core.GeneratorBasedBuilder):
        VERSION = tensorflow_datasets.core.Version("1.0.0")

        def _info(self):
            labels = {name: features.ClassLabel(names=["no", "yes"]) for name in ("ill", "old")}
            described = features.FeaturesDict({"scan": features.Image(shape=(2, 2, 1)), "patient": labels})
            return self.dataset_info_from_configs(features=described, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for index in range(40):
                patient = {"ill": index % 2, "old": -1 if index == 39 else 0}
                yield index, {"scan": np.zeros((2, 2, 1), np.uint8), "patient": patient}

    with pytest.raises(UsageError, match="label_key to one of 'patient/ill', 'patient/old'"):
        tfds("own_scans", data_dir=tmp_path)
    assert list(evaluate(load(tmp_path, "own_scans", label_key="patient/ill"))["label"]) == [0, 1] * 20
    with pytest.raises(UsageError, match="without one"):
        evaluate(load(tmp_path, "own_scans", label_key="patient/old"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "cifar_10"}, "Did you mean 'cifar10'"),
        ({"name": "toys"}, "Did you mean 'toy'"),
        ({"name": "toy:2.0.0"}, "It has 'toy:1.0.0'"),
        ({"name": "mnist"}, "not prepared.*download is False"),
        ({"name": "huggingface:mnist"}, "community"),
        ({"split": "trian[:5]"}, "Did you mean 'train'"),
        ({"split": "train[:200%]"}, "Cannot read the split"),
        ({"split": "train[25%:90]"}, "one unit"),
        ({"split": "train[5:5]"}, "no examples"),
        ({"split": "train[:500]"}, "beyond the 120"),
        ({"split": "train[:60]+train[50:]"}, "twice"),
        ({"image_key": "imag"}, "Did you mean 'image'"),
    ],
)
def test_wrong_requests_are_explained(root, options, message):
    with pytest.raises(UsageError, match=message):
        load(root, **options)


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
def test_a_truncated_shard_is_named(root, tmp_path, cache):
    shutil.copytree(root / "toy", tmp_path / "toy")
    shard = next(tmp_path.rglob("*train.tfrecord-00001*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UsageError, match=shard.name):
        train(load(tmp_path, cache=cache), 15)


@pytest.mark.slow
def test_fingerprint_follows_content_and_slice_but_not_location(root, tmp_path):
    for seed in 0, 1:
        write_tfds(tmp_path / str(seed), "toy", {"train": 120}, (4, 4, 1), 3, shards=3, seed=seed)
    original = load(root).info.fingerprint
    assert load(tmp_path / "0").info.fingerprint == original
    assert load(tmp_path / "1").info.fingerprint != original
    assert load(root, split="train[1:]").info.fingerprint != original
