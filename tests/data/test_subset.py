import numpy as np
import pytest

from expkit.data import ArraySource, subset, tfds
from expkit.errors import UsageError
from tests.data.batches import evaluate, train
from tests.data.tfds_fixture import write_tfds

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [300, 100, 20]))


def numbered():
    return ArraySource({"number": np.arange(420), "label": LABELS}, ["a", "b", "c"])


def chosen(*arguments, **options):
    source = subset(numbered, *arguments, **options)
    rows = evaluate(source, batch_size=source.info.examples)
    assert (rows["label"] == LABELS[rows["number"]]).all()
    return set(rows["number"].tolist()), np.bincount(rows["label"]).tolist(), source.info.fingerprint


@pytest.mark.slow
def test_fractions_are_balanced_nested_and_seeded():
    small, large, reseeded = chosen(0.01), chosen(0.1), chosen(0.1, seed=1)
    assert (small[1], large[1]) == ([3, 1, 1], [30, 10, 2])
    assert small[0] < large[0] != reseeded[0] and large[2] != reseeded[2]
    assert chosen(0.1) == large
    assert chosen(0.2, equal_classes=True)[1] == [28, 28, 20]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.slow
def test_a_stream_gives_the_same_examples_each_epoch_and_resumes(tmp_path, cache):
    write_tfds(tmp_path, "toy", {"train": 24}, (4, 4, 1), classes=3)
    whole = evaluate(tfds("toy", data_dir=tmp_path, download=False))
    labels = dict(zip(map(np.ndarray.tobytes, whole["image"]), whole["label"], strict=True))

    def half():
        return subset(lambda: tfds("toy", data_dir=tmp_path, download=False, cache=cache), 0.5)

    rows = train(half(), 6, batch_size=4)
    images = [image.tobytes() for image in rows["image"]]
    assert [labels[image] for image in images] == rows["label"].tolist()
    assert np.bincount(rows["label"][:12]).tolist() == [4, 4, 4]
    assert set(images[:12]) == set(images[12:]) and images[:12] != images[12:]
    assert (train(half(), 4, batch_size=4, first_step=2)["image"] == rows["image"][8:]).all()


def test_data_without_labels_is_refused():
    with pytest.raises(UsageError, match="no class labels"):
        subset(lambda: ArraySource({"number": np.arange(4)}), 0.5)
