"""decloud's record folders and plain Example records: values, order, counts and faults."""

import concurrent.futures
import gzip
import json
import os
import shutil
import zlib

import numpy as np
import pytest
import tensorflow as tf

from expkit.data import example_records
from expkit.data.records import files
from expkit.data.records.files import survey
from expkit.errors import UsageError
from expkit.experiments.restoration.example import write_records
from expkit.experiments.restoration.records import tensor_records
from tests.data import batches

TYPES, SHAPES = "output_types.json", "output_shape.json"


def example(number, **changes):
    values = {
        "id": np.array(number, np.int64),
        "s1_t": np.full((2, 2, 2), 65535 - number, np.uint16),
        "s2_t": np.full((2, 2, 4), -number, np.int16),
        "time": np.array(1.6e9 + number + 0.25),
        **changes,
    }
    return {key: value for key, value in values.items() if value is not None}


def edit(file, **changes):
    table = {**json.loads(file.read_text()), **changes}
    file.write_text(json.dumps({key: value for key, value in table.items() if value is not None}))


def write_plain(file, records, compression=""):
    with tf.io.TFRecordWriter(str(file), compression) as writer:
        for features in records:
            record = tf.train.Example()
            for key, values in features.items():
                kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(values[0])]
                getattr(record.features.feature[key], kind).value.extend(values)
            writer.write(record.SerializeToString())


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("expkit.storage.file_index._SETTLED_NS", -(10**9))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    write_records(tmp_path / "train", [example(number) for number in range(23)], per_shard=2)
    return tmp_path / "train"


@pytest.fixture
def counted(monkeypatch):
    names = []
    monkeypatch.setattr(files, "survey", lambda shard: names.append(shard.name) or survey(shard))
    return names


@pytest.mark.slow
def test_every_record_is_read_in_the_order_of_the_shard_numbers(folder, caplog):
    (folder / "0.geojson").write_text("{}")
    (folder / "._0.records").write_text("left by macOS")
    rows = batches.evaluate(tensor_records(folder), batch_size=23)
    for key in example(0):
        np.testing.assert_array_equal(rows[key], np.stack([example(number)[key] for number in range(23)]), strict=True)
    assert not caplog.records


def test_unlisted_keys_are_passed_over_and_one_shard_can_be_read(folder):
    for name in (TYPES, SHAPES):
        edit(folder / name, time=None)
    assert sorted(tensor_records(folder).info.features) == ["id", "s1_t", "s2_t"]
    one = tensor_records(folder / "11.records", keys=["id"])
    assert (one.info.examples, list(one.info.features)) == (1, ["id"])


@pytest.mark.slow
def test_one_sorted_shard_is_mixed_anew_each_epoch_and_resumes(tmp_path):
    write_records(tmp_path / "one", [example(number) for number in range(24)])
    source = tensor_records(tmp_path / "one", keys=["id"])
    ids = batches.train(source, 6)["id"].tolist()
    assert sorted(ids[:24]) == sorted(ids[24:]) == list(range(24))
    assert list(range(24)) != ids[:24] != ids[24:]
    assert batches.train(source, 2, first_step=4)["id"].tolist() == ids[32:]


def test_a_list_of_splits_names_all_but_the_first(folder):
    shutil.copytree(folder, folder.with_name("winter"))
    sets = tensor_records(folder.parent, ["train", "winter"], like="absent")
    assert list(sets) == ["", "winter"]
    assert sets[""].info.fingerprint == sets["winter"].info.fingerprint
    with pytest.raises(UsageError, match="a different name for each"):
        tensor_records(folder.parent, ["train", "winter", "winter"])


def test_counts_are_remembered_until_a_shard_changes(folder, counted, cache, tmp_path):
    listing = sorted(folder.iterdir())
    before = tensor_records(folder).info
    assert tensor_records(folder).info == before
    assert len(counted) == 12
    assert sorted(folder.iterdir()) == listing

    # Other content, with the same size and modification time.
    write_records(tmp_path / "other", [example(50), example(51)])
    status = (folder / "3.records").stat()
    (tmp_path / "other/0.records").replace(folder / "3.records")
    os.utime(folder / "3.records", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tensor_records(folder).info.fingerprint != before.fingerprint
    assert counted[12:] == ["3.records"]

    (file,) = cache.glob("expkit/index/*")
    for damage in (b"", file.read_bytes()[:-9], file.read_bytes().replace(b"\2\0\0", b"\3\0\0")):
        file.write_bytes(damage)
        assert tensor_records(folder).info.examples == 23


def test_a_shard_too_new_for_its_times_to_show_a_change_is_not_remembered(folder, cache, monkeypatch):
    monkeypatch.setattr("expkit.storage.file_index._SETTLED_NS", 10**12)
    tensor_records(folder)
    assert not cache.exists()


def test_counting_survives_concurrent_runs_and_an_unwritable_cache(folder, cache, counted, monkeypatch):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: tensor_records(folder).info.examples, range(4))) == {23}
    counted.clear()
    tensor_records(folder)
    assert not counted
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / TYPES))
    assert tensor_records(folder).info.examples == 23


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_a_shard_cut_anywhere_within_a_record_is_refused(folder, compress):
    whole = compress((folder / "1.records").read_bytes())
    for size in set(range(len(whole))) - ({len(whole) // 2} if compress is bytes else set()):
        (folder / "1.records").write_bytes(whole[:size])
        with pytest.raises(UsageError, match=r"1\.records"):
            survey(folder / "1.records")


def test_a_plain_file_that_starts_like_gzip_is_plain(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "a")) as writer:
        writer.write(bytes(0x088B1F))
    assert (tmp_path / "a").read_bytes().startswith(b"\x1f\x8b\x08")
    assert not survey(tmp_path / "a")[0].compression


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / TYPES).unlink(), f"{TYPES} is missing"),
        (lambda folder: (folder / SHAPES).write_text("{"), f"{SHAPES} cannot be read as JSON"),
        (lambda folder: (folder / TYPES).write_text('{"id": "int64", "id": "int8"}'), f"{TYPES} lists 'id' twice"),
        (lambda folder: edit(folder / SHAPES, s2_t=None), f"{SHAPES} lacks 's2_t'"),
        (lambda folder: edit(folder / SHAPES, s2_t=[2, 2, 4]), f"{SHAPES}: 's2_t' .* starts with null"),
        (lambda folder: edit(folder / TYPES, s2_t="short"), f"{TYPES}: 's2_t' has the type 'short'"),
        (lambda folder: edit(folder / TYPES, s2_t="uint16"), "0.records .* 's2_t' that is not the uint16"),
        (lambda folder: [shard.unlink() for shard in folder.glob("*.records")], "train holds no record files"),
        (lambda folder: (folder / "5.records").write_text("version 1 of a pointer"), "5.records is not a TFRecord"),
        (shutil.rmtree, "train does not exist"),
    ],
)
def test_a_faulty_folder_is_refused_at_once(folder, damage, message):
    tensor_records(folder)  # What was remembered must hide nothing.
    damage(folder)
    with pytest.raises(UsageError, match=message):
        tensor_records(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "place"),
    [(None, 1), (np.zeros((2, 2, 4), np.uint16), 2), (np.zeros((2, 4, 2), np.int16), 2)],
)
def test_a_record_of_another_schema_is_named_with_its_file_and_key(tmp_path, value, place):
    records = [example(number) for number in range(4)]
    records[1 + place] = example(9, s2_t=value)
    write_records(tmp_path / "a", records, per_shard=2)
    with pytest.raises(UsageError, match=rf"1\.records cannot be decoded: record {place} (lacks|has a) 's2_t'"):
        batches.evaluate(tensor_records(tmp_path / "a"))


def test_a_split_unlike_the_training_set_is_named(folder):
    write_records(folder.with_name("larger"), [example(0, s2_t=np.zeros((4, 4, 4), np.int16))])
    assert tensor_records(folder.parent, "larger", like="train").info.examples == 1
    write_records(folder.with_name("valid"), [example(0, s2_t=np.zeros((2, 2, 3), np.int16))])
    with pytest.raises(UsageError, match=f"valid/{SHAPES} has 's2_t'"):
        tensor_records(folder.parent, "valid", like="train")


def test_an_absent_shard_is_refused_unless_that_is_allowed(folder, caplog):
    (folder / "4.records").rename(folder / "4.records.part")
    with pytest.raises(UsageError, match=r"has 11 shard.* lacks 1: 4\.records\..*allow_missing_shards"):
        tensor_records(folder)
    assert "4.records.part" in caplog.text
    assert tensor_records(folder, allow_missing_shards=True).info.examples == 21
    assert tensor_records(folder, "1*.records").info.examples == 5


def test_a_copy_of_a_shard_is_refused(folder):
    shutil.copy(folder / "4.records", folder / "4 (1).records")
    with pytest.raises(UsageError, match=r"4 \(1\)\.records.* hold the same records"):
        tensor_records(folder)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz", "a.tfrecords.zlib", "part.bin"])
def test_the_content_tells_the_compression_under_any_name(tmp_path, compression, name):
    (tmp_path / "data").mkdir()
    noise = np.random.default_rng(0).bytes(50_000)
    write_plain(tmp_path / "data" / name, [{"n": [n], "noise": [noise * n]} for n in range(3)], compression)
    source = example_records(tmp_path / "data", {"n": {"dtype": "int64"}})
    assert [int(source.decode(record)["n"]) for record in source.records(source.shards[0].path)] == [0, 1, 2]
    assert source.info.examples == 3


def test_joined_zlib_files_are_refused_since_tensorflow_reads_only_the_first(folder):
    (folder / "1.records").write_bytes(2 * zlib.compress((folder / "1.records").read_bytes()))
    with pytest.raises(UsageError, match="joined"):
        survey(folder / "1.records")


def test_records_under_another_name_beside_shards_are_refused(folder):
    (folder / "11.records").rename(folder / "rest.bin")
    with pytest.raises(UsageError, match=r"rest\.bin holds records"):
        tensor_records(folder)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("t.tfrecord-00000-of-00003 t.tfrecord-00001-of-00003", "lacks 1: t.tfrecord-00002-of-00003"),
        ("t-00001-of-00003.tfrecord.gz t-00002-of-00003.tfrecord.gz", "lacks 1: t-00000-of-00003.tfrecord.gz"),
        ("t_1_of_3.tfrec t_3_of_3.tfrec", "lacks 1: t_2_of_3.tfrec"),
        ("a-0-of-2 a-1-of-2 b-0-of-2", "lacks 1: b-1-of-2"),
        ("part-000.tfrecord part-007.tfrecord", "lacks 6: part-001.tfrecord"),
        ("t.tfrecord-0 t.tfrecord-2", "lacks 1: t.tfrecord-1"),
        ("2.records 3.records 4.records", "lacks 1: 1.records"),
        ("v80.tfrec v81.tfrec v83.tfrec", "lacks 1: v82.tfrec"),
        ("train00-2071.tfrec train01-2071.tfrec train03-2061.tfrec", "lacks 1: train02-"),
        ("f1-p0.tfrec f1-p1.tfrec f2-p0.tfrec f2-p2.tfrec", "lacks 1: f2-p1.tfrec"),
        ("0.tfrec 500.tfrec 1500.tfrec", "lacks 1: 1000.tfrec"),
        ("t-0-of-2 t-1-of-2 t-1-of-2.gz", "both t-1-of-2 and t-1-of-2.gz"),
        ("t-0-of-2 t-1-of-2 t-0-of-1", "two writings"),
        ("0.records 1.records 01.records", "both 01.records and 1.records"),
        ("a.tfrecord a.tfrecord.gz", "both a.tfrecord and a.tfrecord.gz"),
        ("t-1-of-2 t-2-of-2 u-0-of-1", None),
        ("1.records 2.records", None),
        ("v80.tfrec v81.tfrec", None),
        ("2019.tfrec 2021.tfrec patient17.tfrec patient340.tfrec a.tfrec", None),
        ("0.tfrec 500.tfrec 1000.tfrec", None),
    ],
)
def test_names_show_a_missing_or_doubled_shard(tmp_path, names, message):
    for name in names.split():
        (tmp_path / name).touch()
    if message:
        with pytest.raises(UsageError, match=message):
            files.list_shards(tmp_path)
    else:
        assert len(files.list_shards(tmp_path)) == len(names.split())


def test_plain_examples_in_every_encoding_with_mixed_compression(tmp_path):
    pixels = np.arange(4 * 2 * 3 * 3, dtype=np.uint8).reshape(4, 2, 3, 3)
    records = [
        {
            "image/encoded": [tf.io.encode_png(image).numpy()],
            "label": [number % 2],
            "list": [float(value) for value in image.flat],
            "raw": [(-image.astype("<i2")).tobytes()],
        }
        for number, image in enumerate(pixels)
    ]
    write_plain(tmp_path / "train-00000-of-00002", records[:3], "GZIP")
    write_plain(tmp_path / "train-00001-of-00002", records[3:], "ZLIB")
    write_plain(tmp_path / "valid-00000-of-00001", records)
    features = {
        "image": {"dtype": "uint8", "shape": [2, 3, 3], "encoding": "image", "key": "image/encoded"},
        "label": {"dtype": "int32"},
        "list": {"dtype": "float32", "shape": [2, 3, 3]},
        "raw": {"dtype": "int16", "shape": [2, 3, 3], "encoding": "raw"},
    }
    rows = batches.evaluate(example_records(tmp_path, features, "train-*", ["even", "odd"]), batch_size=4)
    assert rows["label"].tolist() == [0, 1, 0, 1]
    for values in (rows["image"], rows["list"], -rows["raw"]):
        np.testing.assert_array_equal(values, pixels)


@pytest.mark.parametrize(
    ("description", "classes", "message"),
    [
        ({"dtype": "uint8"}, (), "record 2 has a 'label' .* does not fit uint8"),
        ({"dtype": "int32"}, ("a", "b"), "record 2 has a 'label' .* none of 2 classes"),
        ({"dtype": "int32", "shape": [2]}, (), "record 1 has a 'label'"),
        ({"dtype": "int32", "shap": []}, (), "Did you mean 'shape'"),
    ],
)
@pytest.mark.slow
def test_plain_examples_that_do_not_fit_their_description(tmp_path, description, classes, message):
    write_plain(tmp_path / "a.tfrecord.gz", [{"label": [1]}, {"label": [256]}], "GZIP")
    with pytest.raises(UsageError, match=message):
        batches.evaluate(example_records(tmp_path / "a.tfrecord.gz", {"label": description}, class_names=classes))
