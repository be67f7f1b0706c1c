"""Writes a mask for each scan in a folder, in the scan's own format."""

import collections
import contextlib
import logging
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from expkit.data.file_names import entries
from expkit.data.scans import formats, volumes
from expkit.data.scans.cases import Case, scans_in
from expkit.data.scans.formats import dicom, itk, nifti
from expkit.errors import UsageError
from expkit.experiments.medical.segmentation import inference
from expkit.prediction import Prediction

log = logging.getLogger(__name__)


def write_all(
    cases: Sequence[Case], segmenters: Sequence[inference.Segmenter], values: Sequence[int], prediction: Prediction
) -> None:
    """Predicts and writes each case's mask, after checking every header and output path."""
    paths, output, note = _paths(cases, prediction), prediction.output, f"expkit {prediction.describe()}"
    for case, path in zip(cases, paths, strict=True):
        segmenters[0].plan.grid.shape_of(volumes.Header.read(case.images[0]))
        prediction.check_free(*_replaced(path))
    labels = np.array(values, np.min_scalar_type(max(values)))
    with prediction.progress("Predicting", len(cases)) as show:
        for case, path in zip(cases, paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            classes = inference.classes_of(case.images, segmenters, path.parent)
            write(path, labels[classes], volumes.Header.read(case.images[0]), note)
            show(advance=1)
    if output.is_dir() and (others := [scan for scan in scans_in(output) if scan not in paths]):
        log.warning("%s also holds %d scan(s) or mask(s) from before, such as %s.", output, len(others), others[0].name)


def write(path: Path, labels: np.ndarray, image: volumes.Header, note: str) -> None:
    """Replaces only an earlier prediction, and only once all the files of the new one are complete."""
    earlier = _replaced(path)
    Prediction.check_free(*earlier)
    # The libraries choose formats and the names of further files by the name that they are given.
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder, contextlib.ExitStack() as stack:
        volumes.write_mask(Path(folder, path.name), labels, image, note)
        written = {path.parent / file.relative_to(folder): file for file in Path(folder).rglob("*") if file.is_file()}
        for target, file in written.items():
            file.rename(stack.enter_context(Prediction.staged(target)))
    for file in set(earlier) - written.keys():  # The last slices of a longer series.
        file.unlink(missing_ok=True)


def _replaced(path: Path) -> list[Path]:
    """Returns the files that a mask at `path` takes the place of."""
    if formats.of(path) is dicom and not path.is_file():
        return entries(path) if path.is_dir() else []
    return [path, path.with_suffix(".raw")] if path.suffix.lower() in itk.DETACHED else [path]


def _paths(cases: Sequence[Case], prediction: Prediction) -> list[Path]:
    output = prediction.output
    if formats.suffix(output.name) and len(cases) == 1:
        are_pictures = formats.is_picture(output) and formats.is_picture(cases[0].images[0])
        if not (are_pictures or formats.of(output) in (nifti, itk)):
            raise UsageError(f"--output must be a folder, or a NIfTI, NRRD or MetaImage file, and is {output}.")
        return [output]
    if formats.suffix(output.name) or output.is_file() or prediction.wants_rows:
        raise UsageError(f"--output must be a folder for the masks of {len(cases)} scan(s), and is {output}.")
    paths = []
    for case in cases:
        scan = case.images[0]
        # A name from a table must not lead out of the folder.
        name = re.sub(r"[/\\\0]|^\.", "_", case.name)
        paths.append(output / (formats.stem(name) if formats.of(scan) is dicom else name + formats.suffix(scan.name)))
    for path, count in collections.Counter(paths).items():
        if count > 1:
            raise UsageError(f"Two cases would both be written to {path}. Give them other names.")
    return paths
