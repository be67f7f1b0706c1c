"""Writes a table and reads it back."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from expkit.data import table


def read(content, target="price", name="rows.csv", saved_as="utf-8", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(saved_as))
    return table(Path(name), target, **{"validation_fraction": 0, **options})


def columns(source):
    return {name: values.numpy().tolist() for name, values in source.load(tf.range(source.info.examples)).items()}


def facts(source):
    return {column["name"]: column for column in source.info.facts["table"]["columns"]}


def kinds(source):
    return {name: column["kind"] for name, column in facts(source).items()}


def numbered(count, row):
    return "\n".join(map(row, range(count)))


def with_column(cells, heading="c", **options):
    """Reads a table that has these cells beside a number and a class."""
    rows = [f'"{cell}",{np.sin(place):.4f},{"ab"[place % 2]}' for place, cell in enumerate(cells)]
    return read("\n".join([f"{heading},x,price", *rows]), **options)
