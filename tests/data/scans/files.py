"""Writes small data sets of scans."""

import json
import struct

import nibabel
import numpy as np
import SimpleITK

SHAPE = (6, 7, 5)


def save(path, values, affine=None, spacing=(1, 1, 1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1.0]) if affine is None else affine), path)
    return path


def convert(source, path):
    """ITK reads the NIfTI file by itself, so the result owes nothing to expkit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(SimpleITK.ReadImage(source), path)
    return path


def series(folder, values, affine=None, uid="1.2.3.4", suffix=".dcm"):
    """Writes CT slices byte by byte, by the DICOM standard. Their names have no order, and their intercepts differ."""
    folder.mkdir(parents=True, exist_ok=True)
    lps = np.diag([-1, -1, 1, 1]) @ (np.eye(4) if affine is None else affine)
    spacing = np.linalg.norm(lps[:3, :3], axis=0)

    def element(group, number, kind, value):
        if kind == "DS":
            value = "\\".join(f"{own:.8g}" for own in np.ravel(value))
        data = struct.pack("<H", value) if kind == "US" else value if kind == "OW" else value.encode()
        data += (b"\0" if kind == "UI" else b" ") * (len(data) % 2)
        length = struct.pack("<xxI", len(data)) if kind == "OW" else struct.pack("<H", len(data))
        return struct.pack("<HH", group, number) + kind.encode() + length + data

    for z, name in enumerate(np.random.default_rng(0).permutation(values.shape[2])):
        ct, intercept = "1.2.840.10008.5.1.4.1.1.2", -1024 + z
        meta = element(2, 2, "UI", ct) + element(2, 3, "UI", f"{uid}.{z}") + element(2, 16, "UI", "1.2.840.10008.1.2.1")
        sizes = {0x10: values.shape[1], 0x11: values.shape[0], 0x100: 16, 0x101: 16, 0x102: 15, 0x103: 0, 2: 1}
        elements = [
            *((8, 0x16, "UI", ct), (8, 0x18, "UI", f"{uid}.{z}"), (8, 0x60, "CS", "CT"), (0x10, 0x20, "LO", "P1")),
            *((0x20, 0xD, "UI", "1.2.3"), (0x20, 0xE, "UI", uid), (0x20, 0x52, "UI", "1.2.3.9")),
            (0x20, 0x32, "DS", (lps @ (0, 0, z, 1))[:3]),
            (0x20, 0x37, "DS", (lps[:3, :3] / spacing).T[:2]),
            *((0x28, number, "US", value) for number, value in sizes.items()),
            *((0x28, 4, "CS", "MONOCHROME2"), (0x28, 0x30, "DS", spacing[1::-1])),
            *((0x28, 0x1052, "DS", intercept), (0x28, 0x1053, "DS", 1)),
            (0x7FE0, 0x10, "OW", (values[..., z].T.astype(int) - intercept).astype("<u2").tobytes()),
        ]
        start = bytes(128) + b"DICM" + struct.pack("<HH2sHI", 2, 0, b"UL", 4, len(meta)) + meta
        body = b"".join(element(*own) for own in sorted(elements, key=lambda own: own[:2]))
        (folder / f"IM{name}{suffix}").write_bytes(start + body)
    return folder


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
