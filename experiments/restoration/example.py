"""Writes a small data set in decloud's layout: python -m expkit.experiments.restoration.example FOLDER

The ground is real: the red, green and blue of scikit-learn's two photographs, a temple and a flower. Everything else
is synthetic: the near-infrared band, the clouds and their shadows, the changes between dates, the radar, the elevation
and the timestamps. It shows that the method runs and learns, and says nothing about satellite images.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from expkit.experiments.restoration.records import SHAPES, TYPES

Example = dict[str, np.ndarray]

# The photographs are cut into ten vertical strips, so that no pixel is in two splits. The splits are interleaved
# because the edges are mostly sky and blur, which would inflate the scores of a split taken from one side.
STRIPS = {"train": (0, 1, 3, 5, 7, 9), "valid": (2, 6), "test": (4, 8)}
_DAYS = {"tm1": -5, "t": 0, "tp1": 5}


def write_example(folder: Path, tile: int = 64, counts: Sequence[int] = (120, 24, 24)) -> None:
    """Writes the record folders `train`, `valid` and `test`, with `counts` examples of up to 64×64 pixels."""
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    for number, ((split, strips), count) in enumerate(zip(STRIPS.items(), counts, strict=True)):
        rng = np.random.default_rng(number)
        grounds = _tiles([np.hsplit(photo, 10)[strip] for photo in photos for strip in strips], tile, count, rng)
        write_records(folder / split, [_observe(ground, rng) for ground in grounds])


def write_records(folder: Path, examples: Sequence[Example], per_shard: int = 100) -> None:
    """Writes examples as decloud does: shards of serialised tensors, and two JSON files that describe them."""
    folder.mkdir(parents=True)
    first = examples[0]
    types = {key: tf.as_dtype(value.dtype).name for key, value in first.items()}
    (folder / TYPES).write_text(json.dumps(types, indent=2), "utf-8")
    (folder / SHAPES).write_text(json.dumps({key: [None, *value.shape] for key, value in first.items()}), "utf-8")
    for shard, start in enumerate(range(0, len(examples), per_shard)):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.records")) as writer:
            for example in examples[start : start + per_shard]:
                record = tf.train.Example()
                for key, value in example.items():
                    record.features.feature[key].bytes_list.value.append(tf.io.serialize_tensor(value).numpy())
                writer.write(record.SerializeToString(deterministic=True))


def _tiles(strips: Sequence[np.ndarray], side: int, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yields tiles of a grid in random order, each once before any comes again."""
    grid = [
        strip[top : top + side, left : left + side]
        for strip in strips
        for top in range(0, strip.shape[0] - side + 1, side)
        for left in range(0, strip.shape[1] - side + 1, side)
    ]
    for index in np.resize(rng.permutation(len(grid)), count):
        yield grid[index] / 255


def _observe(rgb: np.ndarray, rng: np.random.Generator) -> Example:
    """Simulates the satellite observations of one ground tile on three dates."""
    side = len(rgb)
    red, green, blue = np.moveaxis(rgb, -1, 0)
    ground = 0.5 * np.stack([blue, green, red, 0.7 * green + 0.3 * red], axis=-1)
    example = {"s2_target": _quantize(ground, 10000, np.int16)}
    for date, days in _DAYS.items():
        seen = ground * (1 + 0.01 * days * rng.normal(size=4))
        cover = _smooth_noise(side, rng) + rng.uniform(-0.6, 0.3) - 0.4 * bool(days)
        cloud = (1.5 * cover).clip(0, 1)
        shadow = np.roll(cloud, side // 8, axis=(0, 1))
        seen = seen * (1 - 0.4 * shadow) * (1 - cloud) + rng.uniform(0.6, 0.9) * cloud
        example[f"s2_{date}"] = _quantize(seen, 10000, np.int16)
        backscatter = 0.1 + np.stack([rgb.mean(axis=-1), np.abs(red - blue)], axis=-1) / 2
        example[f"s1_{date}"] = _quantize(backscatter * rng.gamma(5, 1 / 5, backscatter.shape), 65535, np.uint16)
        example[f"s2_timestamp_{date}"] = np.array(1.6e9 + 86400 * days)
    example["dem"] = _quantize(0.05 + 0.01 * _smooth_noise(side // 2, rng), 10000, np.int16)
    return example


def _smooth_noise(side: int, rng: np.random.Generator) -> np.ndarray:
    """Returns [side, side, 1] of mostly low-frequency noise, with a standard deviation of about 1."""
    octaves = [
        np.asarray(Image.fromarray(rng.standard_normal((cells, cells), np.float32)).resize((side, side))) * 3 / cells
        for cells in (3, 6, 12)
    ]
    return np.sum(octaves, axis=0)[..., None]


def _quantize(values: np.ndarray, scale: int, dtype: type[np.integer]) -> np.ndarray:
    return np.rint(values.clip(0, 1) * scale).astype(dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if taken := [split for split in STRIPS if (folder / split).exists()]:
        parser.error(f"{folder / taken[0]} exists already. Name a new folder.")
    try:
        write_example(folder)
    except OSError as error:
        parser.error(f"Cannot write {error.filename}: {error.strerror}.")
    print(f"Wrote {', '.join(STRIPS)} in {folder}: real photographs, with synthetic infrared, clouds, radar and DEM.")


if __name__ == "__main__":
    main()
