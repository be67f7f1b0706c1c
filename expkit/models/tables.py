"""Turns the raw columns of `dataset.table` into numbers, inside the model, so that the export takes raw values."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from expkit.errors import UsageError


def table_inputs(data: Any) -> tuple[dict[str, keras.KerasTensor], keras.KerasTensor]:
    """Returns a Keras input for each column by name, and all of them encoded as float32 [batch, width].

    A number is standardised. A missing one becomes the mean, with a flag if the column had gaps in training. A calendar
    field is two sines and two cosines. A category is one-hot, and text is a bag of words. Unknown ones are zeros.

    Args:
        data: The `DataInfo` of the training split, which holds the statistics and vocabularies.
    """
    if "table" not in data.facts:
        raise UsageError("This model reads the columns of a table, so Experiment.train_data must be a dataset.table.")
    inputs, parts = {}, []
    for column in data.facts["table"]["columns"]:
        name = column["name"]
        inputs[name] = keras.Input((), dtype="float32" if column["kind"] == "number" else "string", name=name)
        cells = inputs[name] if column["kind"] == "text" else keras.ops.expand_dims(inputs[name], 1)
        parts += _number(cells, column) if column["kind"] == "number" else _words(cells, column)
    # A dot keeps these names apart from those of the columns.
    return inputs, keras.layers.Concatenate(dtype="float32", name="table.encoded")(parts)


def _number(cells: keras.KerasTensor, column: Mapping[str, Any]) -> list[keras.KerasTensor]:
    missing = keras.ops.isnan(cells)
    if "period" in column:  # December is next to January. The second harmonic lets a year or a day have two peaks.
        angles = keras.ops.where(missing, 0.0, cells) * np.array([[2, 4]], "float32") * (np.pi / column["period"])
        return [keras.ops.where(missing, 0.0, wave(angles)) for wave in (keras.ops.sin, keras.ops.cos)]
    values = (keras.ops.where(missing, column["mean"], cells) - column["mean"]) / column["deviation"]
    return [values, keras.ops.cast(missing, "float32")] if column["has_missing"] else [values]


def _words(cells: keras.KerasTensor, column: Mapping[str, Any]) -> list[keras.KerasTensor]:
    if not column["vocabulary"]:
        return []
    options = {"vocabulary": column["vocabulary"], "output_mode": "multi_hot", "name": f"{column['name']}.lookup"}
    layer = keras.layers.TextVectorization if column["kind"] == "text" else keras.layers.StringLookup
    # The first column is for unknown values. Training would leave its weights as they were initialised.
    return [keras.ops.cast(layer(**options)(cells)[:, 1:], "float32")]
