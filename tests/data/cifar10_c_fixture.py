"""Writes random images where TFDS looks for CIFAR-10 and CIFAR-10-C."""

import json
import shutil
import tempfile
from pathlib import Path

from tests.data.tfds_fixture import write_tfds

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def write_cifar10(data_dir):
    folder = write_tfds(data_dir, "cifar10", {"train": 12, "test": 6}, (32, 32, 3), classes=10)
    (folder / "label.labels.txt").write_text("\n".join(CLASSES) + "\n")


def write_cifar10_c(data_dir, configs):
    """Writes configs such as 'fog_5'. As in the real ones, the classes have numbers for names."""
    with tempfile.TemporaryDirectory() as scratch:
        written = write_tfds(Path(scratch), "corrupted", {"test": 6}, (32, 32, 3), classes=10, seed=1)
        (written / "label.labels.txt").unlink()
        info = json.loads((written / "dataset_info.json").read_text())
        for config in configs:
            folder = shutil.copytree(written, data_dir / "cifar10_corrupted" / config / "1.0.0")
            for shard in folder.glob("corrupted-*"):
                shard.rename(folder / f"cifar10_{shard.name}")
            own = {"name": "cifar10_corrupted", "configName": config}
            (folder / "dataset_info.json").write_text(json.dumps(info | own))
