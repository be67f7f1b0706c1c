"""Writes small NIfTI data sets."""

import json

import nibabel
import numpy as np

SHAPE = (6, 7, 5)


def save(path, values, affine=None, spacing=(1, 1, 1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1.0]) if affine is None else affine), path)
    return path


def image(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).uniform(1, 100, shape).astype(np.float32)


def mask(shape=SHAPE, values=(1, 2)):
    labels = np.zeros(shape, np.uint8)
    for place, value in enumerate(values, 1):
        labels[place, 2:5, 1:3] = value
    return labels


def challenge(root, described=None, suffixes=("",), count=5, values=(1, 2)):
    for number in range(count):
        for channel, suffix in enumerate(suffixes):
            save(root / f"imagesTr/c{number}{suffix}.nii.gz", image(10 * number + channel))
        save(root / f"labelsTr/c{number}.nii.gz", mask(values=values))
    if described:
        (root / "dataset.json").write_text(json.dumps(described))
    return root


def subjects(root, names, files=("T1", "FLAIR", "mask")):
    for number, name in enumerate(names):
        for channel, file in enumerate(files):
            values = mask() if file.endswith(("mask", "seg")) else image(10 * number + channel)
            save(root / name / f"{file.format(name)}.nii.gz", values)
    return root
