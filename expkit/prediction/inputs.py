"""What a model can be asked to predict on: image files, raw arrays, or the rows of a table."""

import collections
import concurrent.futures
import dataclasses
import logging
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from expkit.data.images import tables
from expkit.data.images.decoder import Decoder
from expkit.data.images.listing import TABLE_SUFFIXES, list_images
from expkit.data.source import DataInfo
from expkit.data.tabular import roles
from expkit.data.tabular.columns import Schema
from expkit.data.tabular.header import read_sheet
from expkit.data.tabular.sheet import Sheet
from expkit.errors import UsageError

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

# Decoded photos of varying size go to the model once they take this many bytes, however large the batch.
_PENDING_BYTES = 2**26
_DECODED_AT_ONCE = 16
# A column with longer cells is free text, which a prediction does not repeat.
_LONGEST_KEPT = 200


class Predictor(Protocol):
    """The part of `expkit.Trained` that prediction uses. Importing that class here would make an import cycle."""

    @property
    def task(self) -> Any: ...
    @property
    def data(self) -> DataInfo: ...
    @property
    def inputs(self) -> dict[str, tf.TensorSpec]: ...
    @property
    def members(self) -> Sequence["Predictor"]: ...
    def describe(self) -> str: ...
    def combine(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> Arrays: ...
    def predict(self, **inputs: npt.ArrayLike) -> Arrays: ...


@dataclasses.dataclass(frozen=True)
class Kept:
    """What predictions keep of a table's rows: their `places` below the header, and columns by heading."""

    places: list[int]
    columns: dict[str, list[str]]

    @classmethod
    def of(cls, sheet: Sheet, inputs: Collection[str | None]) -> "Kept":
        """Keeps the identifiers, and all else that the model does not read, such as labels and groups."""
        unread = [own for own in sheet.columns if own not in inputs or roles.is_named_identifier(own)]
        columns = {own: list(sheet.columns[own]) for own in unread if sheet.columns[own].declared != "nested"}
        short = {own: cells for own, cells in columns.items() if max(map(len, cells)) <= _LONGEST_KEPT}
        return cls(sheet.places.tolist(), short)


class ImageInputs:
    """Decodes files as `dataset.image_folder` did for the run: to its channels, and to its size if it had one."""

    def __init__(
        self, trained: Predictor, root: Path, files: list[str], paths: list[str], kept: Kept | None = None
    ) -> None:
        self._trained, self._root, self._files = trained, root, files
        self.paths, self.count, self.kept = paths, len(paths), kept
        self._name, spec = _image_input(trained)
        height, width, channels = spec.shape
        stored = trained.data.facts.get("decoder")
        self._decoder = (
            Decoder.from_json(stored) if stored else Decoder(channels, (height, width) if height and width else None)
        )

    def predict(self, rows: range) -> Arrays:
        results: dict[int, Arrays] = {}
        pending: dict[int, np.ndarray] = {}
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for start in range(0, len(rows), _DECODED_AT_ONCE):
                part = rows[start : start + _DECODED_AT_ONCE]
                pending.update(zip(part, pool.map(self._decode, part), strict=True))
                if part[-1] == rows[-1] or sum(image.nbytes for image in pending.values()) > _PENDING_BYTES:
                    results |= self._predict_by_shape(pending)
                    pending = {}
        names = results[rows[0]]
        for name in names:
            if len({results[row][name].shape for row in rows}) > 1:
                raise UsageError(f"The output {name!r} differs in shape between images. Predict on one size at a time.")
        return {name: np.concatenate([results[row][name] for row in rows]) for name in names}

    def _decode(self, row: int) -> np.ndarray:
        image = self._decoder(str(self._root / self._files[row]))
        if self._decoder.stored_bands and (missing := np.isnan(image).sum()):
            log.warning("%d of the %d values of %s are NaN or have no data.", missing, image.size, self.paths[row])
        return image

    def _predict_by_shape(self, pixels: dict[int, np.ndarray]) -> dict[int, Arrays]:
        by_shape = collections.defaultdict(list)
        for row, image in pixels.items():
            by_shape[image.shape].append(row)
        results = {}
        for rows in by_shape.values():
            outputs = _predict(self._trained, {self._name: np.stack([pixels[row] for row in rows])})
            for place, row in enumerate(rows):
                results[row] = {name: values[place : place + 1] for name, values in outputs.items()}
        return results


class ArrayInputs:
    """Arrays under the names of the model's inputs. A model with one input takes a lone array of any name."""

    paths = kept = None

    def __init__(self, trained: Predictor, file: Path) -> None:
        self._trained, self._file = trained, file
        self._arrays = {}
        for name, array in self._load(list(trained.inputs)).items():
            shape = trained.inputs[name].shape
            grey = array.ndim == 3 and shape.rank == 4 and shape[3] == 1
            self._arrays[name] = array[..., None] if grey else array
        lengths = {name: len(array) if array.ndim else 0 for name, array in self._arrays.items()}
        self.count = max(lengths.values())
        if not self.count or min(lengths.values()) != self.count:
            raise UsageError(f"The arrays in {file} must be equally long and not empty, but have lengths {lengths}.")

    def predict(self, rows: range) -> Arrays:
        batch = {name: array[rows.start : rows.stop] for name, array in self._arrays.items()}
        for name, values in batch.items():
            if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                row = rows[np.argwhere(~finite)[0][0]]
                raise UsageError(f"{self._file}: {name!r} holds NaN or infinity in example {row}.")
        return _predict(self._trained, batch)

    def _load(self, names: list[str]) -> Arrays:
        try:
            loaded = np.load(self._file, mmap_mode="r", allow_pickle=False)
            stored = {"one array": loaded} if isinstance(loaded, np.ndarray) else loaded
            keys = list(stored) if len(stored) == len(names) == 1 else names
            if not set(keys) <= set(stored):
                raise UsageError(f"This model takes {_describe(self._trained)}. {self._file} has {', '.join(stored)}.")
            return {name: stored[key] for name, key in zip(names, keys, strict=True)}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"Cannot read arrays from {self._file}: {error}") from None


class TableInputs:
    """The rows of a table with the input columns of the run's `dataset.table`, read as training inferred."""

    paths = None

    def __init__(self, trained: Predictor, file: Path, settings: Mapping[str, Any]) -> None:
        schema = Schema.from_facts(trained.data.facts["table"])
        schema = dataclasses.replace(schema, inputs=[own for own in schema.inputs if own.name in trained.inputs])
        headings = [column.heading for column in schema.inputs]
        sheet = read_sheet(file, dataclasses.replace(schema.reading, **settings), headings, keeps_empty_rows=True)
        self._trained, self._arrays = trained, schema.read(sheet, schema.mark_of(sheet))
        self.count, self.kept = len(sheet), Kept.of(sheet, list(map(sheet.find, headings)))
        sheet.report()

    def predict(self, rows: range) -> Arrays:
        return _predict(
            self._trained, {name: np.asarray(own[rows.start : rows.stop]) for name, own in self._arrays.items()}
        )


def open_inputs(trained: Predictor, path: Path, settings: Mapping[str, Any]) -> ImageInputs | ArrayInputs | TableInputs:
    """Returns the examples at `path`. Their `paths` are relative to a folder, or as a table spells them.

    Args:
        settings: Attributes of `Reading` that override the ones stored in training.
    """
    if path.is_dir() and not ("table" in trained.data.facts and any(path.rglob("*.parquet"))):
        _image_input(trained)  # First, so that a model that takes no images says so.
        listing = list_images(path)
        return ImageInputs(trained, listing.root, listing.images, listing.images)
    if path.suffix.lower() in (".npz", ".npy"):
        return ArrayInputs(trained, path)
    if "table" in trained.data.facts:
        return TableInputs(trained, path, settings)
    if path.name.lower().endswith(TABLE_SUFFIXES):
        table = tables.read_paths(path, settings.get("encoding"))
        table.sheet.report()
        return ImageInputs(trained, table.root, table.paths, table.written, Kept.of(table.sheet, [table.used["path"]]))
    return ImageInputs(trained, path.parent, [path.name], [path.name])


def _image_input(trained: Predictor) -> tuple[str, tf.TensorSpec]:
    name, *more = trained.inputs
    spec = trained.data.features.get(name)
    takes_pixels = spec is not None and spec.dtype == tf.uint8 and spec.shape.rank == 3 and spec.shape[2] in (1, 3)
    if more or spec is None or not (takes_pixels or "decoder" in trained.data.facts):
        raise UsageError(f"This model takes {_describe(trained)}, not image files. Give arrays in an .npz file.")
    return name, spec


def _predict(trained: Predictor, batch: Arrays) -> Arrays:
    outputs = trained.predict(**batch)
    count = len(next(iter(batch.values())))
    for name, values in outputs.items():
        if np.shape(values)[:1] != (count,):
            raise UsageError(f"The task's output {name!r} has shape {np.shape(values)}, not a row for each example.")
    return outputs


def _describe(trained: Predictor) -> str:
    return ", ".join(f"{name!r} as {spec.dtype.name} {spec.shape}" for name, spec in trained.inputs.items())
