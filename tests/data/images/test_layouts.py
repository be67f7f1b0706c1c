"""Image folders as people download them: the splits and labels that are read, and what is refused as ambiguous."""

import re

import numpy as np
import pytest

from expkit import UsageError
from expkit.data import image_folder
from tests.data.images.layouts import HELD_OUT, NAMES, TRAIN, write

ALL = range(18)


def both(train, held_out):
    return [(train, TRAIN), (held_out, HELD_OUT)]


def numbers(source):
    return [int(re.findall(r"\d+", path)[-1]) for path in source.paths]


FLAT = [("images/{n}.png", ALL)]
# The images and the tables of data sets with 12 training and 6 held-out images of three classes.
LAYOUTS = {
    "prefixed": (
        [
            *both("seg_train/seg_train/{name}/{n}.jpg", "seg_test/seg_test/{name}/{n}.jpg"),
            ("seg_pred/seg_pred/{n}.jpg", [20]),
        ],
        {},
    ),
    "suffixed": (both("archive/training_set/{name}/{n}.png", "archive/test_set/{name}/{n}.png"), {}),
    "camel case": (both("TrainImages/{name}/{n}.png", "ValidationData/{name}/{n}.png"), {}),
    "joined": (both("trainset/{name}/{n}.png", "val2017/{name}/{n}.png"), {}),
    "doubled": (both("train/train/{name}/{n}.png", "test/images/{name}/{n}.png"), {}),
    "splits in classes": (both("{name}/train/{n}.png", "{name}/test/{n}.png"), {}),
    "tiny imagenet": (
        both("train/{name}/images/{n}.JPEG", "val/images/val_{n}.JPEG"),
        {
            "val/val_annotations.txt": [("val_{n}.JPEG\t{name}\t0\t0\t9\t9", HELD_OUT)],
            "train/ant/ant_boxes.txt": [("{n}.JPEG\t0\t0\t9\t9", [0, 3])],
            "wnids.txt": NAMES,
        },
    ),
    "ids": (
        both("train_images/{n:04d}.png", "test_images/{n:04d}.png"),
        {
            "trainLabels.csv": ["id,breed", ("{n},{name}", TRAIN)],
            "test.csv": ["breed;image_id", ("{name};{n:04d}", HELD_OUT)],
            "sample_submission.csv": ["id,breed", ("{n:04d},ant", HELD_OUT)],
        },
    ),
    "lists": (
        FLAT,
        {
            "train.txt": [("images/{n}.png {name}", TRAIN)],
            "lists/val_list.txt": [("./images\\{n}.png  {name}", HELD_OUT)],
        },
    ),
    "lists without labels": (
        [("images/{name}/{n}.png", ALL)],
        {
            "meta/train.txt": [("{name}/{n}", TRAIN)],
            "meta/test.txt": [("{name}/{n}", HELD_OUT)],
            "meta/classes.txt": NAMES,
        },
    ),
    "lists beside all labels": (
        FLAT,
        {
            "train.txt": [("{n}.png", TRAIN)],
            "test.txt": [("{n}.png", HELD_OUT)],
            "all.csv": ["file,class", ("{n}.png,{name}", ALL)],
        },
    ),
    "hugging face": (
        both("data/train/{n}.png", "data/test/{n}.png"),
        {
            "data/train/metadata.csv": ["file_name,label", ("{n}.png,{name}", TRAIN)],
            "data/test/metadata.jsonl": [('{{"file_name": "{n}.png", "label": "{name}"}}', HELD_OUT)],
        },
    ),
    "roboflow": (
        both("train/{n}.png", "valid/{n}.png"),
        {
            "train/_classes.csv": ["filename, ant, bee, cow", ("{n}.png,{flags}", TRAIN)],
            "valid/_classes.csv": ["filename, ant, bee, cow", ("{n}.png,{flags}", HELD_OUT)],
            "README.dataset.txt": ['An "odd quote'],
        },
    ),
    "one table over split folders": (
        both("train/{n}.png", "test/{n}.png"),
        {"labels.csv": ["path,label", ("train/{n}.png,{name}", TRAIN), ("test/{n}.png,{name}", HELD_OUT)]},
    ),
    "a table that agrees with the folders": (
        both("train/{name}/{n}.png", "test/{name}/{n}.png"),
        {"Train.csv": ["Width,ClassId,Path", ("12,{index},train/{name}/{n}.png", TRAIN)]},
    ),
    "a table of other facts": (
        both("train/{name}/{n}.png", "test/{name}/{n}.png"),
        {"sources.csv": ["file,width,author", ("{n}.png,12,someone {n}", ALL)]},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_splits_and_labels(tmp_path, name):
    root = write(tmp_path, *LAYOUTS[name])
    (held_out,) = image_folder(root, "held_out", validation_fraction=0).values()
    for source, expected in ((image_folder(root, validation_fraction=0), TRAIN), (held_out, HELD_OUT)):
        assert source.info.class_names == tuple(NAMES)
        assert sorted(numbers(source)) == list(expected)
        assert source.labels().tolist() == [number % 3 for number in numbers(source)]


def test_a_test_folder_that_no_table_covers_has_no_labels(tmp_path):
    root = write(tmp_path, both("train/{n}.png", "test/{n}.png"), {"train.csv": ["id,label", ("{n},{index}", TRAIN)]})
    assert image_folder(root, validation_fraction=0).info.class_names == ("0", "1", "2")
    assert set(image_folder(root, "test").info.features) == {"image"}


def test_ids_that_recur_in_two_splits_belong_to_the_split_of_their_table(tmp_path):
    tables = {"train.csv": ["id,label", ("{n},{name}", TRAIN)], "test.csv": ["id,label", ("{n},{name}", range(6))]}
    root = write(tmp_path, [("train/{n}.png", TRAIN), ("test/{n}.png", range(6))], tables)
    assert {path.split("/")[0] for path in image_folder(root, "test").paths} == {"test"}


@pytest.mark.parametrize(
    "lines",
    [
        ["path,label", ("{n}.png,{name}", range(0, 12, 2)), ("{n}.png,{name}|big", range(1, 12, 2))],
        ["image_name,tags", ("{n},{name}", range(0, 12, 2)), ("{n},big {name}", range(1, 12, 2))],
        ["path,label", ("{n}.png,{name}", range(0, 12, 2)), ('{n}.png,"{name}, big"', range(1, 12, 2))],
        ["path,labels", ("{n}.png,['{name}']", range(0, 12, 2)), ("{n}.png,\"['{name}', 'big']\"", range(1, 12, 2))],
        ["path,ant,bee,cow,big", ("{n}.png,{flags},0", range(0, 12, 2)), ("{n}.png,{flags},1", range(1, 12, 2))],
    ],
)
def test_several_labels_are_read_however_they_are_written(tmp_path, lines):
    source = image_folder(write(tmp_path, [("{n}.png", TRAIN)], {"train.csv": lines}), validation_fraction=0)
    assert source.info.class_names == ("ant", "bee", "big", "cow")
    assert source.labels().tolist() == [[n % 3 == 0, n % 3 == 1, n % 2, n % 3 == 2] for n in numbers(source)]


@pytest.mark.parametrize(
    ("lines", "options", "names"),
    [
        (["path,ink", ("{n}.png,{ink}", TRAIN)], {}, ("ink",)),
        (["path,label", ("{n}.png,{ink}", TRAIN)], {}, ("label",)),
        (["path,ink,twice", ("{n}.png,{ink},{ink}", TRAIN)], {}, ("ink", "twice")),
        (["path,width,ink", ("{n}.png,12,{ink}", TRAIN)], {"label_column": "ink"}, ("ink",)),
    ],
)
def test_continuous_columns_are_a_regression(tmp_path, lines, options, names):
    source = image_folder(write(tmp_path, [("{n}.png", TRAIN)], {"labels.csv": lines}), **options)
    ink = np.array(numbers(source)) / 7 + 0.01
    assert (source.info.class_names, source.info.examples) == (names, 10)
    np.testing.assert_allclose(source.labels()[:, 0], ink, rtol=1e-6)
    assert source.info.facts["target"]["columns"][0] == pytest.approx({"mean": ink.mean(), "deviation": ink.std()})


def test_numbers_with_a_unit_are_not_taken_for_classes(tmp_path):
    root = write(tmp_path, [("{n}.png", TRAIN)], {"labels.csv": ["path,weight", ("{n}.png,{ink} kg", TRAIN)]})
    source = image_folder(root)
    np.testing.assert_allclose(source.labels()[:, 0], np.array(numbers(source)) / 7 + 0.01, rtol=1e-6)


MANY = [("{n}.png", range(30))]
AMBIGUOUS = [
    (
        [("train/{n}.png", TRAIN), ("test/{n}.png", HELD_OUT), ("car/{n}.png", [20, 21])],
        {},
        {"top_folders": "classes"},
        3,
    ),
    (both("bullet_train/{n}.png", "test_tube/{n}.png"), {}, {"top_folders": "classes"}, 2),
    (both("seg_train/{name}/{n}.png", "other/{name}/{n}.png"), {}, {"top_folders": "splits"}, 3),
    (
        [("{name}/{n}.png", TRAIN)],
        {"meta.csv": ["file,label", ("{n}.png,x", range(6)), ("{n}.png,y", range(6, 12))]},
        {"tables": []},
        3,
    ),
    (
        [("{name}/{n}.png", TRAIN)],
        {"meta.csv": ["file,label", ("{n}.png,x", range(6)), ("{n}.png,y", range(6, 12))]},
        {"tables": ["meta.csv"]},
        2,
    ),
    (
        MANY,
        {"a.csv": ["file,label", ("{n}.png,{name}", TRAIN)], "b.csv": ["file,label", ("{n}.png,x", TRAIN)]},
        {"tables": ["a.csv"]},
        3,
    ),
    (MANY, {"labels.csv": ["file,age", ("{n}.png,{n}", range(30))]}, {"kind": "values"}, 1),
    (MANY, {"labels.csv": ["file,width,colour", ("{n}.png,12,{name}", TRAIN)]}, {"label_column": "colour"}, 3),
    (MANY, {"labels.csv": ["file,label", ("{n}.png,{name}", TRAIN), "20.png,ant bee"]}, {"kind": "labels"}, 3),
    (MANY, {"labels.csv": ["file,label", ("{n}.png,{name}", TRAIN), "0.png,cow"]}, {"kind": "labels"}, 3),
]


@pytest.mark.parametrize(("images", "tables", "decision", "classes"), AMBIGUOUS)
def test_a_layout_with_two_readings_is_refused_with_the_setting_that_decides(
    tmp_path, images, tables, decision, classes
):
    root = write(tmp_path, images, tables)
    with pytest.raises(UsageError, match=rf"dataset\.image_folder\.{next(iter(decision))}"):
        image_folder(root)
    assert len(image_folder(root, validation_fraction=0, **decision).info.class_names) == classes


def test_names_with_spaces_commas_and_split_words_stay_classes(tmp_path):
    names = ["fox", "red fox", "tench, Tinca tinca"]
    lines = ["path,label", *(f'{n}.png,"{names[n % 3]}"' for n in TRAIN)]
    assert image_folder(write(tmp_path / "a", [("{n}.png", TRAIN)], {"labels.csv": lines})).info.class_names == tuple(
        names
    )
    folders = [("bullet_train/{n}.png", TRAIN), ("contest/{n}.png", HELD_OUT), ("bus/{n}.png", [20, 21])]
    assert image_folder(write(tmp_path / "b", folders)).info.class_names == ("bullet_train", "bus", "contest")


def test_a_missing_image_is_named_with_its_line(tmp_path):
    root = write(tmp_path, [("images/{n}.png", TRAIN)], {"train.txt": [("images/{n}.png {index}", range(13))]})
    with pytest.raises(UsageError, match=r"train.txt, line 13: .*images/12.png does not exist"):
        image_folder(root)
