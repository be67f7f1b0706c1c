"""Writes synthetic scans to try segment.gin and classify_scans.gin on.

    python -m expkit.experiments.medical.phantoms FOLDER

FOLDER gets the layout of the Medical Segmentation Decathlon, unlabelled scans in imagesTs, and the table cases.csv.
"""

import csv
import json
import sys
from pathlib import Path

import nibabel
import numpy as np

from expkit.experiments.medical import example

_LESION = 5


def write(folder: Path, cases: int = 20, side: int = 16) -> None:
    """Each scan is about `side` millimetres wide, and shows an organ with a lesion. Large lesions shorten survival."""
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rows: list[list[object]] = [["case", "image", "mask", "size", "event", "time"]]
    for number in range(cases + 2):
        rng, name = np.random.default_rng(number), f"phantom_{number:03d}.nii.gz"
        spacing = np.array([1, 1, 1.5]) * rng.uniform(0.9, 1.1)
        shape = np.round(side * rng.uniform(0.9, 1.1, 3) / spacing).astype(int)
        places = (np.moveaxis(np.indices(tuple(shape)), 0, -1) - shape / 2) * spacing / side
        centre, radius = rng.uniform(-0.08, 0.08, 3), (0.14, 0.22)[number % 2]
        mask = (np.linalg.norm(places - centre, axis=-1) < 0.36).astype(np.uint8)
        mask[np.linalg.norm(places - centre - rng.uniform(-0.06, 0.06, 3), axis=-1) < radius] = _LESION
        image = (1 + (mask > 0) + (mask == _LESION) + rng.normal(0, 0.15, tuple(shape))) * rng.uniform(50, 500)
        affine = np.diag([*spacing * (-1 if number % 3 else 1, 1, 1), 1])
        images = "imagesTr" if number < cases else "imagesTs"
        nibabel.save(nibabel.Nifti1Image(image.astype(np.int16), affine), folder / images / name)
        if number < cases:
            nibabel.save(nibabel.Nifti1Image(mask, affine), folder / "labelsTr" / name)
            outcome = [("small", "large")[number % 2], int(rng.random() < 0.8), round(rng.uniform(5, 9) / radius)]
            rows.append([name.split(".")[0], f"imagesTr/{name}", f"labelsTr/{name}", *outcome])
    labels = {"0": "background", "1": "organ", str(_LESION): "lesion"}
    (folder / "dataset.json").write_text(json.dumps({"modality": {"0": "MRI"}, "labels": labels}, indent=2))
    with (folder / "cases.csv").open("w", newline="") as table:
        csv.writer(table).writerows(rows)


if __name__ == "__main__":
    if complaint := example.write_into(sys.argv[1:], write, __doc__):
        print(complaint, file=sys.stderr)
        sys.exit(2)
    print(f"Wrote the phantoms to {sys.argv[1]}.")
