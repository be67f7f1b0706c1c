"""The scores of each case and structure, their means, and a picture of the worst cases."""

import heapq
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expkit.data.scans import volumes
from expkit.data.scans.prepared import Scan
from expkit.evaluation.surfaces import Agreement, compare
from expkit.experiments.medical.segmentation.targets import Targets
from expkit.experiments.medical.slices import COLOURS
from expkit.storage.spreadsheet import as_text, csv_file
from expkit.task import Metric

_SHOWN = 4
_VIEWS = ("sagittal", "coronal", "axial")


class Cases(Metric):
    """Writes cases.csv and worst.png.

    A structure's score is the mean over the cases in which either mask has it, and the set's is the mean of those.
    """

    def __init__(self, targets: Targets) -> None:
        self._targets, self._structures = targets, list(targets.scored)
        self._columns = [f"{score}/{name}" for score in Agreement._fields for name in self._structures]
        self.inputs = ("case", "truth", "predicted", "scan", *self._columns)
        self.higher_is_better = {key: not key.startswith("hd95") for key in (*Agreement._fields, *self._columns)}
        self._rows: list[list[Any]] = []
        self._worst: list[tuple[float, str, list[np.ndarray], tuple[float, ...]]] = []

    def measure(
        self, scan: Scan, header: volumes.Header, truth: np.ndarray, predicted: np.ndarray, tolerance: float
    ) -> dict[str, Any]:
        """Returns one case's results from its class indices. Voxels that nobody has labelled count for nothing."""
        is_labelled = truth < len(self._targets.values)
        results: dict[str, Any] = {"case": scan.name, "scan": scan.encode()}
        results |= {"truth": truth * is_labelled, "predicted": predicted * is_labelled}
        for name, classes in self._targets.scored.items():
            is_member = np.isin(range(len(self._targets.values) + 1), classes)
            masks = is_member[truth], is_member[predicted] & is_labelled
            agreement = compare(*masks, header.spacing, tolerance)
            results |= {f"{score}/{name}": value for score, value in agreement._asdict().items()}
        return results

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        for row, name in enumerate(results["case"].tolist()):
            self._rows.append([name, *(float(results[key][row]) for key in self._columns)])
            dice = _mean(self._rows[-1][1 : 1 + len(self._structures)])
            if not math.isnan(dice) and (len(self._worst) < _SHOWN or dice < self._worst[-1][0]):
                image, header, _ = volumes.read_image(Scan.decode(results["scan"][row]).images[:1])
                views = _views(image[..., 0], results["truth"][row], results["predicted"][row])
                self._worst = heapq.nsmallest(
                    _SHOWN, [*self._worst, (dice, name, views, header.spacing)], lambda c: c[:2]
                )

    def result(self) -> dict[str, float]:
        each = {key: _mean([row[place] for row in self._rows]) for place, key in enumerate(self._columns, 1)}
        means = {score: _mean([each[f"{score}/{name}"] for name in self._structures]) for score in Agreement._fields}
        return means | each

    def per_example(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        columns = {key: results[key].astype(np.float64) for key in self._columns}
        each = {
            score: zip(*(columns[f"{score}/{name}"] for name in self._structures), strict=True)
            for score in Agreement._fields
        }
        return {score: np.array(list(map(_mean, cases))) for score, cases in each.items()} | columns

    def files(self) -> dict[str, bytes]:
        rows = [[as_text(name), *("" if math.isnan(value) else value for value in own)] for name, *own in self._rows]
        table = {"cases.csv": csv_file([["case", *self._columns], *rows])}
        return table | ({"worst.png": self._picture()} if self._worst else {})

    def _picture(self) -> bytes:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        figure = Figure(figsize=(2.6 * len(self._worst) + 1, 8), layout="constrained")
        panels = figure.subplots(3, len(self._worst), squeeze=False)
        titles = self._targets.titles
        colours = [COLOURS[index % len(COLOURS)] for index in range(len(titles))]
        for column, (dice, name, views, spacing) in zip(panels.T, self._worst, strict=True):
            column[0].set_title(f"{name}\nDice {dice:.3f}", fontsize=9, parse_math=False)
            for axis, (panel, (image, truth, predicted)) in enumerate(zip(column, views, strict=True)):
                across, up = (size for other, size in enumerate(spacing) if other != axis)
                shown = {"origin": "lower", "aspect": up / across, "interpolation": "nearest"}
                panel.imshow(image, cmap="gray", vmin=np.percentile(image, 1), vmax=np.percentile(image, 99), **shown)
                panel.imshow(np.array([(0, 0, 0, 0), *((*c, 0.4) for c in colours)])[predicted.astype(int)], **shown)
                for index in np.unique(truth[truth > 0]).astype(int):
                    edges = [np.arange(-1, side + 1) for side in truth.shape[::-1]]
                    panel.contour(*edges, np.pad(truth == index, 1), [0.5], colors=[colours[index - 1]], linewidths=1.2)
                panel.set(xticks=[], yticks=[], xlim=(-0.5, image.shape[1] - 0.5), ylim=(-0.5, image.shape[0] - 0.5))
        for panel, view in zip(panels[:, 0], _VIEWS, strict=True):
            panel.set_ylabel(view)
        title = "Lines are the reference, and areas the prediction"
        handles = [Patch(color=colour) for colour in colours]
        legend = figure.legend(handles, titles, loc="outside lower center", ncols=4, title=title)
        for text in legend.get_texts():
            text.set_parse_math(False)
        figure.savefig(content := io.BytesIO(), format="png", dpi=90, metadata={"Software": None})
        return content.getvalue()


def _views(image: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> list[np.ndarray]:
    """Returns (image, truth, prediction) in the slice along each axis that has the most errors."""
    errors = truth != predicted
    marked = errors if errors.any() else truth > 0
    places = [marked.sum(axis=others).argmax() for others in ((1, 2), (0, 2), (0, 1))]
    return [np.stack([part.take(at, axis).T for part in (image, truth, predicted)]) for axis, at in enumerate(places)]


def _mean(values: Sequence[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan
