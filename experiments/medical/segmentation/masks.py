"""Writes a mask for each scan in a folder."""

import collections
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from expkit.data.scans import nifti
from expkit.data.scans.cases import Case, scans_in
from expkit.errors import UsageError
from expkit.experiments.medical.segmentation import inference
from expkit.prediction import Prediction

log = logging.getLogger(__name__)


def write_all(
    cases: Sequence[Case], segmenters: Sequence[inference.Segmenter], values: Sequence[int], prediction: Prediction
) -> None:
    """Checks every header and file name first. Each mask is written whole or not at all."""
    files, output, note = _files(cases, prediction), prediction.output, prediction.describe()
    channels = len(segmenters[0].plan.grid.normalization)
    for case in cases:
        headers = nifti.read_headers(case.images, channels)
        segmenters[0].plan.grid.shape_of(headers[0])
    labels = np.array(values, np.min_scalar_type(max(values)))
    with prediction.progress("Predicting", len(cases)) as show:
        for case, file in zip(cases, files, strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            classes = inference.classes_of(case.images, segmenters, file.parent)
            nifti.write_mask(file, labels[classes], nifti.Header.read(case.images[0]), note)
            show(advance=1)
    if output.is_dir() and (others := [f for f in scans_in(output) if f not in files and nifti.is_prediction(f)]):
        log.warning(
            "%s also holds %d mask(s) from an earlier prediction, such as %s.", output, len(others), others[0].name
        )


def _files(cases: Sequence[Case], prediction: Prediction) -> list[Path]:
    output = prediction.output
    if nifti.is_nifti(output.name) and len(cases) == 1:
        files = [output]
    elif nifti.is_nifti(output.name) or output.is_file() or prediction.wants_rows:
        raise UsageError(f"--output must be a folder for the masks of {len(cases)} scan(s), and is {output}.")
    else:
        # A name from a table must not lead out of the folder.
        names = [re.sub(r"[/\\\0]|^\.", "_", case.name) for case in cases]
        suffixes = [case.images[0].name[len(nifti.stem(case.images[0].name)) :] for case in cases]
        files = [output / (name + suffix) for name, suffix in zip(names, suffixes, strict=True)]
    for file, count in collections.Counter(files).items():
        if count > 1:
            raise UsageError(f"Two cases would both be written to {file}. Give them other names.")
        if file.exists() and not nifti.is_prediction(file):
            raise UsageError(
                f"--output would replace {file}, which is not a prediction or has been edited. Choose another folder."
            )
    return files
