"""Shuffled batches from files in the page cache. expkit's own caches are off unless a row says otherwise."""

import functools
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from benchmarks.speed import samples
from benchmarks.speed.contest import Baseline, Contest, Lap
from expkit import data
from expkit.experiments.medical.example import write_file

_VOLUME = (48, 48, 48)
Reader = Callable[[Path, int], tf.data.Dataset]


def _draw(read: Reader, batch_size: int, count: int, folder: Path, lap: Lap) -> None:
    @tf.function
    def draw(batches: tf.data.Iterator) -> None:
        for _ in tf.range(count):
            next(batches)

    batches = iter(read(folder, batch_size))
    while True:
        draw(batches)
        lap.rate(count * batch_size)


def _contest(
    work: str, write: Callable[[Path], None], ours: Reader, theirs: tuple[str, Reader, float], batch: int, count: int
) -> Contest:
    name, reader, target = theirs
    own, other = (functools.partial(_draw, read, batch, count) for read in (ours, reader))
    return Contest(work, "examples/s", own, [Baseline(name, other, target)], write, turns=3)


def _batches(source: data.Source, batch_size: int) -> tf.data.Dataset:
    tf.config.experimental.enable_op_determinism()  # As in a run: it lets TensorFlow rewrite the pipeline.
    context = tf.distribute.InputContext()
    return data.training_batches(
        source, seed=0, batch_size=batch_size, first_step=0, context=context, prepare=lambda example, *_: example
    )


def _image_folder(
    work: str, stored: tuple[int, int], side: int, batch: int, count: int, memory_gib: float = 0, disk_gib: float = 0
) -> Contest:
    def source(folder: Path) -> Any:
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        return data.image_folder(folder / "images", "all", side, cache_gib=memory_gib, disk_cache_gib=disk_gib)

    def theirs(folder: Path, batch_size: int) -> tf.data.Dataset:
        options = {"batch_size": batch_size, "image_size": (side, side), "crop_to_aspect_ratio": True}
        return keras.utils.image_dataset_from_directory(folder / "images", **options).repeat()

    baseline = ("`image_dataset_from_directory`", theirs, 10 if disk_gib else 1)
    write = functools.partial(_write_images, stored)
    return _contest(
        work, write, lambda folder, batch_size: _batches(source(folder), batch_size), baseline, batch, count
    )


def _write_images(size: tuple[int, int], folder: Path) -> None:
    samples.write_image_folder(folder / "images", size, 1024)


def _write_volumes(folder: Path) -> None:
    rng = np.random.default_rng(0)
    scan, mask = rng.random((*_VOLUME, 2), np.float32), np.eye(2, dtype=np.uint8)[rng.integers(2, size=_VOLUME)]
    for number in range(200):
        write_file(folder / f"train/{number}.hdf5", str(number), {"scan": scan}, {"mask": mask}, one_hot=["mask"])


def _volumes(folder: Path, batch_size: int) -> tf.data.Dataset:
    return _batches(data.hdf5(folder, cache=False), batch_size)


def _generator(folder: Path, batch_size: int) -> tf.data.Dataset:
    def examples() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        paths = list(folder.glob("train/*"))
        while True:
            for path in random.sample(paths, len(paths)):
                with h5py.File(path) as file:
                    yield file["feature/scan"][()], file["label/mask"][()].astype(np.float32)

    generated = tf.data.Dataset.from_generator(examples, output_signature=(tf.TensorSpec([*_VOLUME, 2]),) * 2)
    return generated.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def _records(work: str, shape: tuple[int, ...], per_shard: int, batch: int, count: int) -> Contest:
    """Returns a TFRecord contest. Both sides use a 512 MiB shuffle buffer, and an epoch is about three times that."""

    def ours(folder: Path, batch_size: int) -> tf.data.Dataset:
        return _batches(data.example_records(**samples.record_settings(folder / "shards", shape)), batch_size)

    def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
        example = tf.io.parse_single_example(record, features)
        return tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), shape), example["label"]

    def theirs(folder: Path, batch_size: int) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(list(map(str, folder.glob("shards/*"))), num_parallel_reads=tf.data.AUTOTUNE)
        examples = records.shuffle(2**29 // int(np.prod(shape))).repeat().map(decode, tf.data.AUTOTUNE)
        return examples.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)

    write = functools.partial(_write_records, shape, per_shard)
    return _contest(work, write, ours, ("A parallel `TFRecordDataset`", theirs, 0.95), batch, count)


def _write_records(shape: tuple[int, ...], per_shard: int, folder: Path) -> None:
    samples.write_raw_images(folder / "shards", shape, per_shard, shards=64)


CONTESTS = {
    "photos": _image_folder("Image folder, photos to 224 px", samples.PHOTO, 224, batch=32, count=16),
    "cached": _image_folder(
        "Image folder, photos in the default cache", samples.PHOTO, 224, batch=32, count=32, memory_gib=1
    ),
    "thumbnails": _image_folder("Image folder, 32 px", (32, 32), 32, batch=128, count=64),
    # The first turn, which is not counted, fills the disk cache. Memory holds a tenth of the photos.
    "disk": _image_folder("Image folder, photos in the disk cache", samples.PHOTO, 224, 32, 64, 0.014, disk_gib=10),
    "disk32": _image_folder("Image folder, 32 px in the disk cache", (32, 32), 32, 128, 128, disk_gib=10),
    "hdf5": _contest("HDF5, 1 MB each", _write_volumes, _volumes, ("An h5py generator", _generator, 2), 4, 200),
    "tiles": _records("TFRecord, 256 kB each", (256, 256, 4), per_shard=100, batch=8, count=800),
    "records": _records("TFRecord, 3 kB each", (32, 32, 3), per_shard=8000, batch=128, count=200),
}
