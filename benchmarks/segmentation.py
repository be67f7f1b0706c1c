"""Scores predicted masks, and measures the memory of whole-volume and whole-scene prediction.

    python -m benchmarks.segmentation score MASKS TRUTH
    python -m benchmarks.segmentation volume --structures 2 14
    python -m benchmarks.segmentation cases --counts 20 200
    python -m benchmarks.segmentation scene --sides 2000 8000

`score` compares each mask in MASKS with the file of that name in TRUTH, with DeepMind's surface-distance library and
not with expkit's code. `volume` predicts a 512×512×300 CT with the default plan for such data. `cases` trains on 96³
scans, and `scene` restores a square scene of seven rasters. The data is synthetic, and the weights are barely trained.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np

_SENSORS = {"s1": (2, np.uint16, 1), "s2": (4, np.int16, 1)}


def measured(label: str, *flags: str) -> None:
    """Runs expkit in a fresh process, and prints its time and peak memory unless `label` is empty."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, Path(__file__).parents[1] / "run.py", *flags], stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    if label:
        print(f"{label}: {time.perf_counter() - started:.0f} s, peak {usage.ru_maxrss / 1024:,.0f} MiB", flush=True)


def bound(*bindings: str) -> list[str]:
    return [f"--gin_bindings={binding}" for binding in bindings]


def write_scans(folder: Path, count: int, shape: tuple[int, ...], structures: int) -> None:
    for number in range(count):
        mask = np.zeros(shape, np.uint8)
        for value in range(1, structures + 1):
            mask[4 * value : 4 * value + 4, 20:60, 20:60] = value
        image = np.random.default_rng(number).integers(-1000, 1000, shape, np.int16)
        for name, values in (("imagesTr", image), ("labelsTr", mask)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.diag([-0.8, 0.8, 1.5, 1])), folder / name / f"{number}.nii")


def score(masks: Path, truths: Path) -> None:
    import surface_distance

    rows = []
    for file in sorted(masks.glob("*.nii*")):
        truth = nibabel.Nifti1Image.load(truths / file.name)
        wanted, found = truth.get_fdata(), nibabel.Nifti1Image.load(file).get_fdata()
        for value in np.unique(wanted[wanted > 0]):
            pair = wanted == value, found == value
            distances = surface_distance.compute_surface_distances(*pair, truth.header.get_zooms()[:3])
            surface = surface_distance.compute_surface_dice_at_tolerance(distances, 1.0)
            hausdorff = surface_distance.compute_robust_hausdorff(distances, 95)
            rows.append([surface_distance.compute_dice_coefficient(*pair), surface, hausdorff])
    print("{} structures: Dice {:.4f}, surface Dice {:.4f}, HD95 {:.3f} mm".format(len(rows), *np.mean(rows, axis=0)))


def volume(folder: Path, structures: int, overlap: float) -> None:
    write_scans(folder / "data", 2, (512, 512, 300), structures)
    run = f"--run_dir={folder / 'run'}"
    training = bound(f"DATA_DIR='{folder / 'data'}'", "Experiment.train_steps=0")
    measured("", "--gin_file=segment.gin", "--mode=train", run, *training)
    files = f"--input={folder / 'data/imagesTr/0.nii'}", f"--output={folder / 'masks'}"
    settings = bound(f"task.segment.overlap={overlap}")
    measured(f"512×512×300, {structures} structures", "--mode=predict", run, *files, *settings)


def cases(folder: Path, count: int) -> None:
    write_scans(folder / "data", count, (96, 96, 96), 2)
    small = "task.segment.patch_size=[16, 16, 16]", "model.planned_unet.width=4", "Experiment.train_steps=200"
    flags = bound(f"DATA_DIR='{folder / 'data'}'", *small)
    measured(f"{count} scans", "--gin_file=segment.gin", "--mode=train", f"--run_dir={folder / 'run'}", *flags)


def scene(folder: Path, side: int) -> None:
    import rasterio

    subprocess.run([sys.executable, "-m", "expkit.experiments.restoration.example", folder / "tiles"], check=True)
    run = f"--run_dir={folder / 'run'}"
    training = bound(f"DATA_DIR='{folder / 'tiles'}'", "Experiment.train_steps=2")
    measured("", "--gin_file=restoration.gin", "--mode=train", run, *training)
    (folder / "scene").mkdir()
    dated = {f"{key}_{date}": kind for date in ("tm1", "t", "tp1") for key, kind in _SENSORS.items()}
    for key, (bands, dtype, factor) in {**dated, "dem": (1, np.int16, 2)}.items():
        size, place = side // factor, rasterio.Affine(10 * factor, 0, 5e5, 0, -10 * factor, 48e5)
        file = folder / f"scene/{key}.tif"
        with rasterio.open(file, "w", "GTiff", size, size, bands, "EPSG:32631", place, dtype, tiled=True) as raster:
            for band in range(bands):
                raster.write(np.random.default_rng(band).integers(5000, size=(size, size), dtype=dtype), band + 1)
    files = f"--input={folder / 'scene'}", f"--output={folder / 'clear.tif'}"
    measured(f"{side}×{side}", "--mode=predict", run, *files, *bound("task.restoration.scene_tile=256"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["score", "volume", "cases", "scene"])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--structures", type=int, nargs="+", default=[2])
    parser.add_argument("--overlap", type=float, default=0.5)
    parser.add_argument("--counts", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--sides", type=int, nargs="+", default=[2000, 8000])
    given = parser.parse_args()
    if given.what == "score":
        score(*given.folders)
        return
    for size in {"volume": given.structures, "cases": given.counts, "scene": given.sides}[given.what]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
            if given.what == "volume":
                volume(Path(folder), size, given.overlap)
            else:
                (cases if given.what == "cases" else scene)(Path(folder), size)


if __name__ == "__main__":
    main()
