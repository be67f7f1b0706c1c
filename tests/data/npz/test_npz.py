import shutil

import numpy as np
import pytest

from expkit.data import npz
from expkit.errors import UsageError
from tests.data.batches import evaluate

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0])


@pytest.fixture
def save(tmp_path):
    def save(**arrays):
        arrays = {"x_train": IMAGES, "y_train": LABELS, **arrays}
        np.savez(tmp_path / "data.npz", **{key: array for key, array in arrays.items() if array is not None})
        return tmp_path / "data.npz"

    return save


def rows(source):
    return evaluate(source, batch_size=source.info.examples)


@pytest.mark.parametrize(
    ("images", "labels", "options"),
    [
        (IMAGES, LABELS[:, None], {}),
        (IMAGES / 255, np.eye(3)[LABELS], {}),
        (IMAGES.astype(np.float32), LABELS.astype(float), {}),
        (IMAGES.transpose(0, 3, 1, 2), np.array(["ant", "bee", "cat"])[LABELS], {}),
        (IMAGES.astype(">i4"), np.array([b"z", b"y", b"x"])[LABELS], {"class_names": ["z", "y", "x"]}),
        (IMAGES / 255e3, LABELS, {"pixel_range": (0, 1e-3)}),
        (IMAGES / 127.5 - 1, LABELS.astype(np.uint8), {"pixel_range": (-1, 1)}),
    ],
)
def test_common_forms_give_the_same_examples(save, images, labels, options):
    source = npz(save(x_train=images, y_train=labels), **options)
    found = rows(source)
    assert (found["image"].dtype, found["label"].dtype, len(source.info.class_names)) == (np.uint8, np.int32, 3)
    assert np.array_equal(found["image"], IMAGES)
    assert np.array_equal(found["label"], LABELS)


def test_grey_images_vectors_and_missing_labels(save):
    assert npz(save(x_train=IMAGES[..., 0])).info.features["image"].shape == [5, 7, 1]
    assert np.array_equal(rows(npz(save(x_train=-np.eye(6))))["features"], -np.eye(6))
    for source in npz(save(), label_key=None), npz(save(y_train=None)), npz(save(x_extra=IMAGES), "extra"):
        assert (set(source.info.features), source.info.class_names) == ({"image"}, ())


def test_classes_agree_when_a_split_lacks_one(save):
    names = np.array(["ant", "bee", "cat"])
    path = save(y_train=names[LABELS], x_test=IMAGES[:2], y_test=names[[2, 1]])
    for source in npz(path, "test"), npz(path, image_key="x_test", label_key="y_test"):
        assert source.info.class_names == npz(path, "train[:1]").info.class_names == ("ant", "bee", "cat")
        assert list(rows(source)["label"]) == [2, 1]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x_train": (IMAGES - 128.0) / 64}, {}, "'x_train'.*standardised"),
        ({"x_train": IMAGES / 16}, {}, "pixel_range"),
        ({"x_train": IMAGES.astype(np.uint16) * 200}, {}, "pixel_range"),
        ({"x_train": IMAGES / 255e3}, {}, "lose much of their detail. Set pixel_range"),
        ({"x_train": 0.9 + IMAGES / 255e2}, {}, "lose much of their detail"),
        ({}, {"pixel_range": (0, 1)}, "outside"),
        ({"x_train": np.where(np.arange(6)[:, None, None, None] == 4, np.nan, IMAGES)}, {}, "NaN.*example 4"),
        ({"x_train": IMAGES[:, :3]}, {}, "where the channels are"),
        ({"x_train": IMAGES[:0]}, {}, "empty"),
        ({"x_train": np.array([{}] * 6)}, {}, "pickled"),
        ({"y_train": LABELS[:5]}, {}, "6 examples, but 'y_train' has 5"),
        ({"y_train": LABELS - 1}, {}, "label -1"),
        ({"y_train": LABELS / 4}, {}, "0.25"),
        ({"y_train": np.ones((6, 3))}, {}, "not one-hot"),
        ({"y_test": np.array(["a"])}, {}, "strings and others numbers"),
        ({"y_train": None, "Y_train": LABELS}, {}, "Did you mean 'Y_train'"),
        ({"x_test": IMAGES}, {"image_key": "x_test"}, "different splits"),
        ({}, {"class_names": ["a", "b"]}, "only 2 names"),
        ({}, {"label_key": "labels"}, "no 'labels'"),
        ({}, {"split": "trian"}, "Did you mean 'train'"),
        ({"images": IMAGES}, {"image_key": "images", "split": "test"}, "would be the training data"),
    ],
)
def test_faults_name_the_file_and_the_cause(save, arrays, options, message):
    with pytest.raises(UsageError, match=message) as raised:
        npz(save(**arrays), **options)
    assert "data.npz" in str(raised.value)


def test_unreadable_files(save, tmp_path):
    path = save()
    whole = path.read_bytes()
    for content, message in (whole[:-40], "truncated"), (whole[:400] + b"xx" + whole[402:], "damaged"):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=message):
            npz(path)
    with pytest.raises(UsageError, match="No such file"):
        npz(tmp_path / "absent.npz")


def test_fingerprint_follows_content_and_slice_but_not_location(save, tmp_path):
    original = npz(save()).info.fingerprint
    assert npz(shutil.copy(save(), tmp_path / "moved.npz")).info.fingerprint == original
    assert npz(save(), "train[1:]").info.fingerprint != original
    assert npz(save(y_train=np.roll(LABELS, 1))).info.fingerprint != original
