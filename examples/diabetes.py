"""Regression on a table, with a model of your own: the diabetes data of Efron et al. (2004), from scikit-learn."""

import csv
import tempfile
from pathlib import Path

import keras
import sklearn.datasets

import expkit
import expkit.data
import expkit.models


@expkit.register("dataset")
def diabetes(split: str = "train"):
    """Writes the data as a CSV file and reads that. For a file that you have, bind dataset.table itself."""
    study = sklearn.datasets.load_diabetes(scaled=False)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "diabetes.csv")).open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*study.feature_names, "progression"])
            writer.writerows([*row, target] for row, target in zip(study.data, study.target, strict=True))
        return expkit.data.table(path, target="progression", split=split, categorical=["sex"])


@expkit.register("model")
def wide_and_deep(data: expkit.DataInfo, width: int = 16):
    """A linear model plus a small network, on columns that are encoded with the training split's statistics."""
    inputs, encoded = expkit.models.table_inputs(data)
    hidden = keras.layers.Dropout(0.5)(keras.layers.Dense(width, "relu")(encoded))
    standardised = keras.layers.Dense(1, dtype="float32")(keras.layers.Concatenate()([encoded, hidden]))
    target = data.facts["table"]["target"]
    return keras.Model(inputs, standardised * target["deviation"] + target["mean"])
