"""SimCLR's views alone, from stored images to the float batches that the network takes."""

import functools
from pathlib import Path

import keras
import tensorflow as tf

from benchmarks.speed import samples, usual
from benchmarks.speed.contest import Baseline, Contest, Lap
from expkit import Random, Source, data
from expkit.augment.views import SimclrViews
from expkit.experiments.simclr import SimCLR
from expkit.models.small import convnet
from expkit.randomness import fold

# Each is (side, jitter strength, blur, batch size, batches per lap). The first three follow the published recipes.
_SMALL, _LARGE = (32, 0.5, False, 512, 8), (224, 1.0, True, 32, 6)


def _ours(
    source: Source, lap: Lap, side: int, strength: float, blur: bool, batch_size: int, count: int, whole: bool = True
) -> None:
    """Times expkit's views. With `whole` False, it skips the part in the step, which an accelerator would run."""
    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()  # As in a run.
    task = SimCLR(convnet, functools.partial(SimclrViews, jitter_strength=strength, blur_probability=0.5 * blur), side)
    task.build(source.info)
    context = tf.distribute.InputContext()
    batches = data.training_batches(
        source, seed=0, batch_size=batch_size, first_step=0, context=context, prepare=task.prepare
    )

    @tf.function(autograph=False)
    def views(batch: data.Features, number: tf.Tensor) -> list[tf.Tensor]:
        return task.training_views(batch, Random(fold(0, number), tf.range(batch_size)))

    for number, batch in enumerate(batches, start=1):
        if whole:
            views(batch, tf.constant(number))
        if number % count == 0:
            lap.rate(count * batch_size)


def _theirs(images: tf.data.Dataset, lap: Lap, side: int, strength: float, blur: bool, size: int, count: int) -> None:
    for number, _ in enumerate(usual.pairs(images, side, strength, blur, size), start=1):
        if number % count == 0:
            lap.rate(count * size)


def _small(folder: Path, lap: Lap) -> None:
    _ours(data.npz(folder / "arrays.npz"), lap, *_SMALL)


def _usual_small(folder: Path, lap: Lap) -> None:
    _theirs(tf.data.Dataset.from_tensor_slices(samples.arrays(folder)).shuffle(10_000).repeat(), lap, *_SMALL)


def _write_photos(folder: Path) -> None:
    samples.write_shards(
        folder / "photos", ({"image": samples.jpeg(n, samples.PHOTO), "label": 0} for n in range(64)), 16
    )


def _large(folder: Path, lap: Lap, whole: bool = True) -> None:
    source = data.example_records(**samples.record_settings(folder / "photos", (None, None, 3), "image"))
    _ours(source, lap, *_LARGE, whole=whole)


def _usual_large(folder: Path, lap: Lap) -> None:
    def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
        example = tf.io.parse_single_example(record, features)
        return tf.io.decode_jpeg(example["image"], 3), example["label"]

    records = tf.data.TFRecordDataset(list(map(str, folder.glob("photos/*")))).shuffle(1024).repeat()
    _theirs(records.map(decode, num_parallel_calls=tf.data.AUTOTUNE), lap, *_LARGE)


CONTESTS = {
    "views32": Contest(
        "SimCLR's views, 32 px",
        "pairs/s",
        _small,
        [Baseline("`tf.image` per example", _usual_small, 2)],
        functools.partial(samples.write_arrays, shape=(32, 32, 3), examples=10_000),
        turns=3,
    ),
    "views224": Contest(
        "SimCLR's views, 224 px from JPEG",
        "pairs/s",
        _large,
        [Baseline("`tf.image` per example", _usual_large, 1)],
        _write_photos,
        turns=3,
    ),
    "host224": Contest(
        "The host's share of those views, given a GPU",
        "pairs/s",
        functools.partial(_large, whole=False),
        [Baseline("`tf.image` per example", _usual_large, None)],
        _write_photos,
        turns=3,
    ),
}
