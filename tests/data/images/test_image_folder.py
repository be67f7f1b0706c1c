import logging
import os
import shutil
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import expkit
from expkit.data import image_folder, subset
from expkit.errors import UsageError
from tests.data.batches import evaluate, train
from tests.data.pictures import classes, labelled, write
from tests.runs_on_disk import assert_resumes_exactly

CONFIG = """
import tests.data.glance
Experiment.task = @task.glance
Experiment.batch_size = 4
Experiment.train_steps = 8
Experiment.train_data = @dataset.image_folder
dataset.image_folder.size = 8
dataset.image_folder.path = 'data'
dataset.image_folder.skip_unreadable = True
"""


def held_out(path, **options):
    return {key: source.paths for key, source in image_folder(path, "held_out", **options).items()}


def test_clutter_is_left_out_and_classes_agree_across_splits(tmp_path):
    decomposed = unicodedata.normalize("NFD", "été")
    write(tmp_path, "x/Train/cat/a.JPG", "x/Train/été/deep/猫.jpeg", "x/Train/dog/a.png", f"x/val/{decomposed}/b.png")
    write(tmp_path, "x/Train/cat/._a.jpg", "x/Train/.ipynb_checkpoints/a.png", "__MACOSX/x/a.png", ".DS_Store")
    write(tmp_path, "x/Train/cat/Thumbs.db", "x/Train/cat/@eaDir/a.jpg", "x/README.txt")
    assert labelled(image_folder(tmp_path)) == {
        "Train/cat/a.JPG": "cat",
        "Train/dog/a.png": "dog",
        "Train/été/deep/猫.jpeg": "été",
    }
    validation = image_folder(tmp_path, "validation")
    assert validation.info.class_names == ("cat", "dog", "été") and validation.labels().tolist() == [2]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train/a/1 val/a/2 test/a/3", {"": ["val/a/2.png"], "test": ["test/a/3.png"]}),
        ("train/a/1 test/a/3", {"test": ["test/a/3.png"]}),
        ("train/a/1 train/a/2 test/a/3", {"": ["train/a/2.png"], "test": ["test/a/3.png"]}),
        ("train/a/1 valid/a/2 test/3 unlabelled/4", {"": ["valid/a/2.png"]}),
        ("1 2 3", {}),
        ("images/1 images/2", {}),
        ("train/1 test/2", {}),
    ],
)
def test_held_out_gives_what_exists(tmp_path, caplog, files, expected):
    caplog.set_level(logging.INFO)
    assert held_out(write(tmp_path, *(f"{name}.png" for name in files.split()))) == expected
    assert ("nothing to evaluate" in caplog.text) == (not expected)


def test_class_names(tmp_path):
    assert image_folder(classes(tmp_path / "a", train=3, car=3)).info.class_names == ("car", "train")
    assert image_folder(classes(tmp_path / "b", **{"10": 3, "2": 3})).info.class_names == ("2", "10")
    given = image_folder(tmp_path / "b", "all", class_names=["x", "10", "2"])
    assert given.labels().tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ("a/1 a/2 b/1 3", {}, "3.png is in no class folder"),
        ("train/a/1 val/a/1 validation/a/1", {}, "name the same split"),
        ("train/a/1 holdout/a/1", {}, "looks like a split"),
        ("train/cat/1 test/Cat/1", {}, "classes 'Cat' and 'cat'"),
        ("train/a/1 val/photos/1", {}, "shares no class"),
        ("train/a/1 val/a/1", {"validation_fraction": 0.1}, "validation_fraction has no effect"),
        ("train/a/1 val/a/1", {"split_seed": 1}, "split_seed has no effect"),
        ("train/a/1 val/a/1", {"split": "test"}, "has no split 'test'"),
        ("train/a/1 val/a/1", {"group_column": "patient"}, "apply to a table"),
        ("a/1 b/1", {}, "too few different examples"),
        ("a/1 b/1", {"class_names": ["a"]}, "class_names lacks"),
        ("", {}, "holds no images"),
    ],
)
def test_refusals(tmp_path, files, options, message):
    with pytest.raises(UsageError, match=message):
        image_folder(write(tmp_path, *(f"{name}.png" for name in files.split())), **options)


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = classes(tmp_path / "data", a=2)
    (root / "b").symlink_to(classes(tmp_path, elsewhere=2) / "elsewhere")
    assert image_folder(root, "all").info.examples == 4
    (root / "a" / "up").symlink_to(root)
    with pytest.raises(UsageError, match="links to a folder that contains it"):
        image_folder(root)


def test_fractions_are_disjoint_and_follow_the_pictures_alone(tmp_path):
    def pictures(root, split, **options):
        source = image_folder(root, split, test_fraction=0.1, **options)
        return {(root / path).read_bytes() for path in source.paths}

    root = classes(tmp_path / "data", a=40, b=10)
    parts = [pictures(root, split) for split in ("train", "validation", "test")]
    assert len(set().union(*parts)) == sum(map(len, parts)) == 50
    # Were this choice to change, stored runs would find their data changed.
    assert image_folder(root, "test", test_fraction=0.1).paths == ["a/2.png", "a/25.png", "a/26.png", "b/3.png"]
    assert pictures(root, "validation", split_seed=1) != parts[1]
    assert pictures(root, "train", labels=False) == parts[0]

    for path in sorted(root.glob("*/*")):
        shutil.copy(path, path.with_name(f"copy {path.name}"))
        path.rename(path.with_name(f"renamed {path.name}"))
    old, _ = set().union(*parts), write(root, *(f"a/new {number}.png" for number in range(20)))
    assert [pictures(root, split) & old for split in ("train", "validation", "test")] == parts


@pytest.mark.parametrize("size", [8, None])
def test_batches_pair_each_file_with_its_label(tmp_path, size):
    def prepare(example, random, training):
        return example | {"image": tf.ensure_shape(example["image"], [8, 8, 3])}

    source = image_folder(classes(tmp_path, a=5, b=3), "all", size=size, cache_gib=500 / 2**30)
    files = {np.asarray(Image.open(path)).tobytes(): "ab".index(path.parent.name) for path in tmp_path.glob("*/*")}
    rows = train(source, 4, batch_size=4, replicas=2, prepare=prepare)
    for epoch in (slice(8), slice(8, 16)):
        assert dict(zip(map(np.ndarray.tobytes, rows["image"][epoch]), rows["label"][epoch], strict=True)) == files


@pytest.mark.slow
def test_an_unreadable_image_is_fatal_unless_skipped(tmp_path, caplog):
    root = classes(tmp_path, a=5, b=5)
    validation, bad = held_out(root), root / image_folder(root).paths[0]
    bad.write_text("<html>")
    with pytest.raises(UsageError, match=f"{bad} is not an image.*skip_unreadable"):
        evaluate(image_folder(root, size=8))
    source = image_folder(root, size=8, skip_unreadable=True)
    assert source.info.examples == len(evaluate(source, batch_size=7)["label"]) == 7
    assert "Skipping 1 of the 8" in caplog.text and str(bad) in caplog.text
    assert held_out(root, skip_unreadable=True) == validation


def test_the_fingerprint_follows_the_data_and_not_its_place(tmp_path):
    def fingerprint(root):
        return image_folder(root, "all").info.fingerprint

    root = classes(tmp_path / "data", a=2, b=2)
    Image.new("RGB", (8, 8), "red").save(root / "a/flat.bmp")
    seen = {fingerprint(root), fingerprint(shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy))}
    assert len(seen) == 1
    for change in (
        lambda: Image.new("RGB", (8, 8), "blue").save(root / "a/flat.bmp"),
        lambda: (root / "a/flat.bmp").rename(root / "b/flat.bmp"),
        lambda: (root / "a/0.png").unlink(),
    ):
        change()
        assert fingerprint(root) not in seen
        seen.add(fingerprint(root))


def test_one_listing_serves_all_splits_until_a_folder_changes(tmp_path, monkeypatch):
    root, listed, scandir = classes(tmp_path, a=5, b=5), [], os.scandir
    monkeypatch.setattr("expkit.storage.file_index._SETTLED_NS", -(10**9))
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert image_folder(root).info.examples + len(held_out(root)[""]) == 10
    assert sum(str(folder).startswith(str(root)) for folder in listed) == 3
    assert image_folder(write(root, "a/new.png"), "all").info.examples == 11


@pytest.mark.slow
def test_a_subset_of_mixed_sizes_resumes(tmp_path):
    def corner(example, random, training):
        return example | {"image": tf.ensure_shape(example["image"][:8, :8], [8, 8, 3])}

    def images(steps, first_step):
        source = subset(lambda: image_folder(root, skip_unreadable=True), 0.7)
        return train(source, steps, batch_size=4, first_step=first_step, prepare=corner)["image"]

    root = classes(tmp_path, a=9, b=8, shape=lambda place: (9 + place % 3, 12))
    (root / "a/bad.png").write_text("<html>")
    np.testing.assert_array_equal(images(7, 0)[8:], images(5, 2))


@pytest.mark.slow
def test_resume_is_exact_and_notices_changed_data(workdir):
    root = classes(workdir / "data", a=9, b=8, shape=lambda place: (9 + place % 3, 12))
    (root / "a/bad.png").write_text("<html>")
    (workdir / "folder.gin").write_text(CONFIG)
    assert_resumes_exactly([], "folder.gin")
    write(root, "b/new.png", "b/newer.png")
    with pytest.raises(UsageError, match="fingerprint"):
        expkit.run("folder.gin", mode="train", run_dir="resumed")
