"""Writes small image files."""

import zlib

import numpy as np
from PIL import Image


def write(root, *names, shape=(8, 8)):
    """Writes noise that the name decides, as PNG whatever the suffix. `shape` may be a function of the place."""
    for place, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        size = shape(place) if callable(shape) else shape
        pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(root / name, "PNG")
    return root


def classes(root, shape=(8, 8), **counts):
    names = [f"{name}/{index}.png" for name, count in counts.items() for index in range(count)]
    return write(root, *names, shape=shape)


def labelled(source):
    """Returns each file's class by its path."""
    return {path: source.info.class_names[label] for path, label in zip(source.paths, source.labels(), strict=True)}
