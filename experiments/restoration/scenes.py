"""Restores a whole GeoTIFF scene in overlapping tiles, and keeps its georeferencing."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.file_names import entries
from expkit.errors import RunError, UsageError, extra, suggest
from expkit.evaluation import windows
from expkit.experiments.restoration.rasters import Raster
from expkit.prediction import Prediction
from expkit.prediction.outputs import WRITERS

SUFFIXES = (".tif", ".tiff")

_SOFTWARE = "TIFFTAG_SOFTWARE"
_BLOCK = 256
_CACHE_BYTES = 2**27
_OVERLAP = 0.5


@dataclasses.dataclass(frozen=True)
class Restorer:
    """A model that restores tiles.

    Attributes:
        inputs: The shape and dtype of each input tile in training, by key. `targets` describes the outputs likewise.
        predict: Maps a batch of raw input tiles to each target in raw units.
        tile: The side of a tile on the finest grid, or None for the size of the training tiles.
        note: Names the model in the files that are written.
        originals: For each target, the key of its degraded input, where that is known.
    """

    inputs: Mapping[str, tf.TensorSpec]
    targets: Mapping[str, tf.TensorSpec]
    predict: Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]
    tile: int | None
    batch_size: int
    note: str
    originals: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def trained_tile(self) -> tuple[int, ...]:
        return max(tuple(spec.shape[:2]) for spec in (*self.inputs.values(), *self.targets.values()))

    def coarseness(self, key: str) -> int:
        """Returns how many pixels of the finest grid make the side of one pixel of `key`."""
        shape = {**self.inputs, **self.targets}[key].shape
        factor = self.trained_tile[0] // shape[0]
        if (factor * shape[0], factor * shape[1]) != self.trained_tile:
            raise UsageError(f"Scenes need tiles that cover the same ground, and {key!r} is {shape[0]}×{shape[1]}.")
        return factor


def is_scene(path: Path) -> bool:
    return any(file.suffix.lower() in SUFFIXES for file in (entries(path) if path.is_dir() else [path]))


def restore(restorer: Restorer, input: Path, output: Path) -> None:
    """Reads `<key>.tif` for each input from the folder `input`. Writes the file `output`, or `<target>.tif` in it."""
    rasterio = extra("rasterio", "geotiff", "Predicting a GeoTIFF")
    with (
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True, GTIFF_REPORT_COMPD_CS=True),
        contextlib.ExitStack() as stack,
    ):
        files = _input_files(input, list(restorer.inputs))
        rasters = {key: Raster(file, restorer.inputs[key].shape[2], stack) for key, file in files.items()}
        scene = _Scene(restorer, rasters)
        for target, file in _output_files(output, list(restorer.targets)).items():
            with Prediction.staged(file) as draft:
                scene.write(target, draft)


class _Scene:
    """Open rasters that cover the same ground. Sizes are on the finest grid, except those of a named key."""

    def __init__(self, restorer: Restorer, rasters: Mapping[str, Raster]) -> None:
        from rasterio import Affine

        self._restorer, self._rasters = restorer, rasters
        self._factors = {key: restorer.coarseness(key) for key in (*restorer.inputs, *restorer.targets)}
        finest = min(rasters, key=self._factors.__getitem__)
        self._first, factor = rasters[finest].file, self._factors[finest]
        self._projection = rasters[finest].projection()
        self._shape = (self._first.height * factor, self._first.width * factor)
        self._transform = self._first.transform @ Affine.scale(1 / factor)
        self._tile = (restorer.tile, restorer.tile) if restorer.tile else restorer.trained_tile
        for key, raster in rasters.items():
            self._check(key, raster)
        for raster in rasters.values():
            raster.survey()

    def write(self, target: str, file: Path) -> None:
        import rasterio
        from rasterio.windows import Window

        spec, factor = self._restorer.targets[target], self._factors[target]
        dtype = np.dtype(np.float32 if spec.dtype.is_floating or spec.dtype.is_bool else spec.dtype.as_numpy_dtype)
        height, width = (math.ceil(side / factor) for side in self._shape)
        alike = self._alike(target)
        declared = (raster.file.nodata for raster in alike.values() if raster.file.nodata is not None)
        if (nodata := next(declared, None)) and abs(nodata) > float(np.finfo(np.float32).max):  # That of float64.
            nodata = math.nan
        profile = {"height": height, "width": width, "count": spec.shape[2], "dtype": dtype, "nodata": nodata}
        layout = {
            "tiled": True,
            "blockxsize": _BLOCK,
            "blockysize": _BLOCK,
            "compress": "deflate",
            "bigtiff": "if_safer",
            "photometric": "minisblack",  # Otherwise a fourth band of bytes would become alpha.
        }
        rows = self._rows(target, (height, width))
        with (
            rasterio.open(file, "w", driver="GTiff", **profile, **layout, **self._georeferencing(factor)) as written,
            Prediction.progress(f"Restoring {target}", height) as show,
        ):
            written.update_tags(**{_SOFTWARE: f"expkit {self._restorer.note}"})
            if area_or_point := self._first.tags().get("AREA_OR_POINT"):
                written.update_tags(AREA_OR_POINT=area_or_point)
            if alike:
                _describe_bands(written, self._original(target, alike))
            sources = alike or self._rasters
            needs_mask = nodata is None and all(raster.holes for raster in sources.values())
            for top in range(0, height, _BLOCK):
                strip = np.stack([_stored(row, dtype, nodata) for row in itertools.islice(rows, _BLOCK)])
                window = Window(0, top, width, len(strip))
                empty = self._is_empty(sources, factor, top, strip.shape)
                strip[empty] = nodata if nodata is not None else math.nan if dtype.kind == "f" else 0
                if needs_mask:
                    written.write_mask(~empty.any(axis=2), window=window)
                written.write(np.moveaxis(strip, -1, 0), window=window)
                show(advance=len(strip))

    def _alike(self, target: str) -> dict[str, Raster]:
        """Returns the inputs that have the target's bands and dtype."""
        spec = self._restorer.targets[target]
        return {
            key: self._rasters[key]
            for key, own in self._restorer.inputs.items()
            if (own.shape[2], own.dtype) == (spec.shape[2], spec.dtype)
        }

    def _original(self, target: str, alike: Mapping[str, Raster]) -> Raster:
        """Returns the input whose units the target has."""
        if (key := self._restorer.originals.get(target, "")) in alike:
            return alike[key]
        if len({(raster.of_bands("scales"), raster.of_bands("offsets")) for raster in alike.values()}) > 1:
            raise UsageError(
                f"The scenes {', '.join(alike)} differ in scale or offset. Name the one whose units {target!r} has in "
                f"task.restoration.baselines, as in {{{target!r}: {next(iter(alike))!r}}}."
            )
        return next(iter(alike.values()))

    def _rows(self, target: str, shape: tuple[int, int]) -> Iterator[np.ndarray]:
        factor = self._factors[target]

        def predict(corners: Sequence[windows.Corner]) -> np.ndarray:
            tiles = {
                key: np.stack([self._read(key, np.multiply(at, factor)) for at in corners]) for key in self._rasters
            }
            return self._restorer.predict(tiles)[target]

        # A strided network gives other values for a shifted tile, so all tiles begin on the grid of its strides.
        step = math.lcm(*self._factors.values(), math.gcd(*self._tile) // 2 or 1)
        step = step if step <= min(self._tile) else math.lcm(*self._factors.values())
        sides = zip(self._shape, self._tile, strict=True)
        axes = [[at // factor for at in windows.starts(side, size, _OVERLAP, step)] for side, size in sides]
        return windows.blended(predict, shape, [size // factor for size in self._tile], axes, self._restorer.batch_size)

    def _read(self, key: str, corner: np.ndarray) -> np.ndarray:
        """Returns a tile [height, width, bands], continued by its mirror image beyond the scene's edge."""
        raster, factor = self._rasters[key], self._factors[key]
        low, high = corner // factor, (corner + self._tile) // factor
        inside = np.stack([low, high], axis=1).clip(0, np.array(raster.file.shape)[:, None])
        margins = [*zip(inside[:, 0] - low, high - inside[:, 1], strict=True), (0, 0)]
        (top, bottom), (left, right) = inside.tolist()
        return np.pad(raster.filled(((top, bottom), (left, right))), margins, "symmetric")

    def _is_empty(self, rasters: Mapping[str, Raster], factor: int, top: int, shape: Sequence[int]) -> np.ndarray:
        """Returns where none of `rasters` has data, for a strip [rows, columns, bands] of a target."""
        empty = np.ones(shape, bool)
        for key, raster in rasters.items():
            rows, columns = (
                np.minimum((start + np.arange(size)) * factor // self._factors[key], side - 1)
                for start, size, side in zip((top, 0), shape[:2], raster.file.shape, strict=True)
            )
            is_valid = raster.read(((rows[0], rows[-1] + 1), (0, raster.file.width)))[1][
                np.ix_(rows - rows[0], columns)
            ]
            empty &= ~(is_valid if len(raster.bands) == shape[2] else is_valid.any(axis=2, keepdims=True))
        return empty

    def _georeferencing(self, factor: int) -> dict[str, Any]:
        from rasterio import Affine

        points, crs = self._first.gcps
        if not (points or self._first.rpcs):
            return {"crs": self._first.crs, "transform": self._transform @ Affine.scale(factor)}
        if math.ceil(self._shape[0] / factor) != self._first.height:
            raise UsageError(f"{self._first.name} is placed by control points, which fit no other resolution. Warp it.")
        return {"crs": crs or self._first.crs, "rpcs": self._first.rpcs} | (
            {"gcps": points} if points else {"transform": self._first.transform}
        )

    def _check(self, key: str, source: Raster) -> None:
        from rasterio import Affine

        spec, factor, raster = self._restorer.inputs[key], self._factors[key], source.file
        # The scales that the model divides by suit the training data's dtype alone.
        is_alike = spec.dtype.name == raster.dtypes[0] or (spec.dtype.is_floating and "float" in raster.dtypes[0])
        if len(source.bands) != spec.shape[2] or not is_alike:
            raise UsageError(
                f"{raster.name} has {raster.count} band(s) of {raster.dtypes[0]}, and the model takes {key!r} with "
                f"{spec.shape[2]} of {spec.dtype.name}."
            )
        if any(size % factor for size in self._tile):
            raise UsageError(f"task.restoration.scene_tile must be a multiple of {factor}, for the sake of {key!r}.")
        relative = ~(self._transform @ Affine.scale(factor)) @ raster.transform
        corners = np.array([(0, 0), (raster.width, 0), (0, raster.height)])
        is_placed = np.allclose([relative @ tuple(corner) for corner in corners], corners, rtol=0, atol=0.25)
        covers = all(abs(own * factor - side) < factor for own, side in zip(raster.shape, self._shape, strict=True))
        if source.projection() != self._projection or not covers or not (is_placed or raster.transform.is_identity):
            raise UsageError(
                f"{raster.name} is not on the grid of {self._first.name}. It needs the same projection and extent, "
                f"with {math.ceil(self._shape[1] / factor)}×{math.ceil(self._shape[0] / factor)} pixels."
            )


def _describe_bands(written: Any, original: Raster) -> None:
    from rasterio.enums import ColorInterp

    for attribute in ("scales", "offsets", "units", "descriptions"):
        setattr(written, attribute, original.of_bands(attribute))
    unfit = (ColorInterp.alpha, ColorInterp.palette)
    written.colorinterp = [ColorInterp.undefined if own in unfit else own for own in original.of_bands("colorinterp")]


def _stored(row: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    if not np.isfinite(row).all():
        raise RunError("The model's output is not finite. Choose a checkpoint from before it diverged.")
    if dtype.kind == "f":
        return row if nodata is None else np.where(row == nodata, np.nextafter(row, np.float32("inf")), row)
    limits = np.iinfo(dtype)
    values = np.rint(row, dtype=np.float64).clip(limits.min, limits.max).astype(dtype)
    if nodata is not None:  # A predicted value must not read as a hole.
        values[values == nodata] = nodata + (1 if nodata < limits.max else -1)
    return values


def _input_files(input: Path, keys: Sequence[str]) -> dict[str, Path]:
    if not input.is_dir():
        if len(keys) > 1:
            raise UsageError(f"--input must be a folder with {', '.join(f'{key}.tif' for key in keys)}.")
        return {keys[0]: input}
    found: dict[str, Path] = {}
    for file in (file for file in entries(input) if file.suffix.lower() in SUFFIXES):
        if (other := found.setdefault(file.stem.casefold(), file)) != file:
            raise UsageError(f"{input} has both {other.name} and {file.name}. Remove one.")
    if absent := [key for key in keys if key.casefold() not in found]:
        key = absent[0]
        raise UsageError(f"{input} lacks {key}.tif.{suggest(key, found)} The model takes {', '.join(keys)}.")
    return {key: found[key.casefold()] for key in keys}


def _output_files(output: Path, targets: Sequence[str]) -> dict[str, Path]:
    if output.suffix.lower() in SUFFIXES and len(targets) == 1:
        files = {targets[0]: output}
    elif output.suffix.lower() in (*SUFFIXES, *WRITERS) or output.is_file():
        either = "a .tif file or " if len(targets) == 1 else ""
        raise UsageError(f"--output must be {either}a folder for {', '.join(targets)}, and is {output}.")
    else:
        files = {target: output / f"{target}.tif" for target in targets}
    Prediction.check_free(*files.values())
    return files
