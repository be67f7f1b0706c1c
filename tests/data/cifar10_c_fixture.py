"""Writes random images where TFDS looks for CIFAR-10 and CIFAR-10-C."""

import tempfile
from pathlib import Path

from tests.data.tfds_fixture import write_config, write_tfds

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def write_cifar10(data_dir):
    folder = write_tfds(data_dir, "cifar10", {"train": 12, "test": 6}, (32, 32, 3), classes=10)
    (folder / "label.labels.txt").write_text("\n".join(CLASSES) + "\n")


def write_cifar10_c(data_dir, configs):
    """Writes configs such as 'fog_5'. As in the real ones, the classes have numbers for names."""
    with tempfile.TemporaryDirectory() as scratch:
        written = write_tfds(Path(scratch), "corrupted", {"test": 6}, (32, 32, 3), classes=10, seed=1)
        (written / "label.labels.txt").unlink()
        for config in configs:
            write_config(written, data_dir, "cifar10_corrupted", config)
