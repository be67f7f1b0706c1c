"""TFDS data sets that are not images with one label."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import expkit
from expkit.data import tfds as read

kinds = tfds.features


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    features = {
        "text": kinds.Text(),
        "tokens": kinds.Sequence(np.int64),
        "sentences": kinds.Sequence(kinds.Sequence(np.int64)),
        "meta": {"vector": kinds.Tensor(shape=(2,), dtype=np.float64), "stars": np.float32},
        "mood": kinds.ClassLabel(names=["sad", "glad"]),
    }

    def example(n):
        meta = {"vector": np.array([n, -n], float), "stars": n / 2}
        return {
            "text": f"réview {n}",
            "tokens": list(range(n)),
            "sentences": [[1], [2, 3]],
            "meta": meta,
            "mood": n % 2,
        }

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.dataset_builders.store_as_tfds_dataset(
        name="reviews",
        version="1.0.0",
        features=kinds.FeaturesDict(features),
        split_datasets={"train": ((n, example(n)) for n in range(6))},
        data_dir=folder,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )
    return lambda **options: read("reviews", data_dir=folder, download=False, **options)


def examples(source):
    return list(source.ordered(6, 6).unbatch().map(source.load).as_numpy_iterator())


def test_text_and_tensors_are_read_with_the_class(reviews):
    source = reviews(features=["text", "tokens", "meta"])
    assert source.info.class_names == ("sad", "glad")
    assert source.info.features["meta_vector"] == tf.TensorSpec([2], tf.float32)
    assert source.info.features["tokens"] == tf.TensorSpec([None], tf.int64)
    found = {
        (one["text"].decode(), tuple(one["tokens"]), one["meta_vector"][1], one["label"]) for one in examples(source)
    }
    assert found == {(f"réview {n}", tuple(range(n)), -n, n % 2) for n in range(6)}


@pytest.mark.parametrize("cache", [False, True])
def test_any_tensor_can_be_the_target(reviews, cache):
    source = reviews(features=["text"], label_key="meta/stars", cache=cache)
    assert source.info.class_names == ()
    batch = next(iter(source.load_batches(source.ordered(6, 6), 6)))
    assert dict(zip(batch["text"].numpy(), batch["label"].numpy(), strict=True)) == {
        f"réview {n}".encode(): n / 2 for n in range(6)
    }
    assert source.info.fingerprint != reviews(features=["text"]).info.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "'sentences' of reviews 'train' is not one dense tensor"), ({"features": ["txt"]}, "no feature 'txt'")],
)
def test_a_feature_that_cannot_be_read_is_named(reviews, options, message):
    with pytest.raises(expkit.UsageError, match=message):
        reviews(**options)
