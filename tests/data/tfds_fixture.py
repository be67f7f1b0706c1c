"""Writes small, real TFDS directories."""

import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds


def write_tfds(
    data_dir: Path,
    name: str,
    splits: dict[str, int],
    image_shape: tuple[int | None, int | None, int] | None,
    classes: int,
    *,
    unlabelled: Collection[str] = (),
    shards: int = 1,
    seed: int = 0,
) -> Path:
    """Writes random images that `dataset.tfds` finds under `name`, which may be a public one. Returns their folder.

    Example `i` of a split has the label `i % classes`, and `i % 256` in its first pixel.

    Args:
        data_dir: The TFDS root.
        name: The data set's name.
        splits: The number of examples by split.
        image_shape: A height or width of None varies from 24 to 47. None alone stands for (None, None, 3).
        classes: 0 leaves out the label.
        unlabelled: Splits whose labels are -1.
        shards: Files per split.
        seed: Decides the pixels.
    """
    shape = image_shape or (None, None, 3)
    random = np.random.default_rng(seed)
    features = {"image": tfds.features.Image(shape=shape)}
    if classes:
        features["label"] = tfds.features.ClassLabel(names=[f"class {index}" for index in range(classes)])

    def examples(split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        for index in range(splits[split]):
            image = random.integers(0, 256, [size or random.integers(24, 48) for size in shape], np.uint8)
            image[0, 0] = index % 256
            label = {"label": -1 if split in unlabelled else index % classes} if classes else {}
            yield index, {"image": image, **label}

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    with tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]):
        public = name in tfds.list_builders(with_community_datasets=False)
        builder = tfds.dataset_builders.store_as_tfds_dataset(
            name=name,
            version=(tfds.builder_cls(name).VERSION if public else None) or "1.0.0",
            features=tfds.features.FeaturesDict(features),
            split_datasets={split: examples(split) for split in splits},
            data_dir=data_dir,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards),
        )
    return Path(builder.data_dir)


def write_config(written: Path, data_dir: Path, name: str, config: str, version: str = "1.0.0") -> None:
    """Copies a folder that `write_tfds` returned to where TFDS looks for one config of the data set `name`."""
    folder = shutil.copytree(written, data_dir / name / config / version)
    for shard in folder.glob("*.tfrecord*"):
        shard.rename(folder / f"{name}-{shard.name.partition('-')[2]}")
    info = json.loads((written / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(
        json.dumps(info | {"name": name, "configName": config, "version": version})
    )
