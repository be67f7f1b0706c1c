"""Synthetic data of typical sizes."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

PHOTO = (375, 500)  # ImageNet's commonest size.


def write_arrays(folder: Path, shape: tuple[int, ...], examples: int) -> None:
    """Writes random images with ten classes, for `arrays` and `array_bindings`."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(examples, *shape), dtype=np.uint8)
    np.savez(folder / "arrays.npz", x_train=images, y_train=np.arange(examples, dtype=np.int32) % 10)


def arrays(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / "arrays.npz") as stored:
        return stored["x_train"], stored["y_train"]


def array_bindings(folder: Path) -> list[str]:
    path = str(folder / "arrays.npz")
    return ["Experiment.train_data = @dataset.npz", f"dataset.npz.path = {path!r}", "Experiment.eval_data = None"]


def jpeg(seed: int, size: tuple[int, int]) -> bytes:
    """Returns a JPEG of noisy colour blobs, which takes about 80 kB at the size `PHOTO`."""
    rng = np.random.default_rng(seed)
    blobs = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(size[::-1])
    grainy = np.clip(np.asarray(blobs) + rng.normal(0, 10, (*size, 1)), 0, 255).astype(np.uint8)
    Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def write_image_folder(folder: Path, size: tuple[int, int], count: int) -> None:
    """Writes `count` JPEG files in two classes, of which 32 are distinct."""
    images = [jpeg(seed, size) for seed in range(32)]
    for number in range(count):
        (path := folder / f"{number % 2}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(images[number % len(images)])


def write_shards(folder: Path, examples: Iterable[Mapping[str, bytes | int]], shards: int) -> None:
    """Writes `examples` as one TFRecord file, and links to it under `shards` names."""
    folder.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / "0.records")) as writer:
        for example in examples:
            record = tf.train.Example()
            for key, value in example.items():
                feature = record.features.feature[key]
                (feature.bytes_list if isinstance(value, bytes) else feature.int64_list).value.append(value)
            writer.write(record.SerializeToString())
    for shard in range(1, shards):
        (folder / f"{shard}.records").symlink_to("0.records")


def write_raw_images(folder: Path, shape: tuple[int, ...], per_shard: int, shards: int) -> None:
    rng = np.random.default_rng(0)
    images = (rng.integers(256, size=shape, dtype=np.uint8).tobytes() for _ in range(per_shard))
    write_shards(folder, ({"image": image, "label": index % 10} for index, image in enumerate(images)), shards)


def record_settings(folder: Path, shape: tuple[int | None, ...], encoding: str = "raw") -> dict[str, object]:
    """Returns the arguments of `dataset.example_records` for what `write_shards` wrote."""
    features = {"image": {"dtype": "uint8", "shape": list(shape), "encoding": encoding}, "label": {"dtype": "int32"}}
    return {"path": folder, "features": features, "class_names": list("0123456789")}
