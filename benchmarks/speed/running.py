"""Whole runs: how long they take to start and to resume, and how much memory they need."""

import dataclasses
import functools
import itertools
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import expkit
from benchmarks.speed import samples, training
from benchmarks.speed.contest import Baseline, Contest, Lap, in_child
from expkit.runs import checkpoints, history
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.session.checkpoint import Checkpoint

_RUN = Path(__file__).parents[2] / "run.py"


def _until_file(arguments: list[str], file: str, folder: Path, lap: Lap) -> None:
    for number in itertools.count():
        (place := folder / f"{id(arguments)}-{number}").mkdir()
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, *arguments], cwd=place) as process:
            while not (place / file).exists():
                if process.poll():
                    raise SystemExit(process.returncode)
                time.sleep(0.01)
            seconds = time.perf_counter() - started
            process.kill()
        lap.report(seconds)


def _streamed(folder: Path, shape: tuple[int, ...]) -> Path:
    settings = samples.record_settings(folder, shape) | {"path": str(folder)}
    bindings = [f"dataset.example_records.{name} = {value!r}" for name, value in settings.items()]
    return training.config(
        folder.parent, [*training.MLP, "Experiment.train_data = @dataset.example_records", *bindings]
    )


def _write_runs(folder: Path) -> None:
    """Creates runs at steps 100 and 1,000,000. The second is a copy of the first, with its step and log advanced.

    With 51,200 examples, step 1,000,000 would fall on the start of an epoch. With the 51,210 used here, it is seven
    eighths of the way through one.
    """
    samples.write_raw_images(folder / "data/shards", (32, 32, 3), per_shard=5121, shards=10)
    config = _streamed(folder / "data/shards", (32, 32, 3))
    expkit.run(config, "Experiment.train_steps = 100", "train", folder / "100")
    late = RunDirectory(shutil.copytree(folder / "100", folder / "1000000"))
    (row,) = history.read(late)
    for step in range(200, 1_000_001, row.pop("step")):
        history.append(late, step, row)
    checkpoint = dataclasses.replace(Checkpoint.read(checkpoints.path(late, 100)), step=1_000_000)
    checkpoint.write(checkpoints.path(late, checkpoint.step))
    dataclasses.replace(Record.read(late), step=checkpoint.step).write(late)


def _resume(folder: Path, step: int) -> float:
    """Returns the seconds from the call, with TensorFlow imported, to the checkpoint of the next step."""
    shutil.rmtree(run := folder / "copy", ignore_errors=True)
    shutil.copytree(folder / str(step), run)
    started = time.time()
    expkit.run(bindings=f"Experiment.train_steps = {step + 1}", mode="train", run_dir=run, allow_changes=True)
    return checkpoints.path(RunDirectory(run), step + 1).stat().st_mtime - started


def _peak(config: Path, bindings: list[str]) -> float:
    """Returns the peak memory of a run, in MiB."""
    shutil.rmtree(run := config.with_name("run"), ignore_errors=True)
    expkit.run(config, bindings, "train", run)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _peak_by_steps(folder: Path, steps: int) -> float:
    bindings = [
        *samples.array_bindings(folder),
        f"Experiment.train_steps = {steps}",
        "Experiment.checkpoint_every = 100",
    ]
    return _peak(training.config(folder, training.MLP), bindings)


def _write_streams(folder: Path) -> None:
    for shards in (40, 400):
        samples.write_raw_images(folder / f"{shards}/shards", (256, 256, 4), per_shard=100, shards=shards)


def _peak_by_data(folder: Path, shards: int) -> float:
    """Trains for one epoch, on images that are scaled down first."""
    config = _streamed(folder / f"{shards}/shards", (256, 256, 4))
    return _peak(config, ["task.classification.image_size = 2", "task.classification.central_fraction = 0.01"])


def _write_photos(folder: Path) -> None:
    for count in (1000, 10_000):
        samples.write_image_folder(folder / str(count), samples.PHOTO, count)


def _peak_by_images(folder: Path, count: int) -> float:
    """Trains for one epoch. Both folders are larger than the memory cache, and the first turn fills the disk cache."""
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    bindings = [
        "Experiment.train_data = @dataset.image_folder",
        f"dataset.image_folder.path = {str(folder / str(count))!r}",
        "dataset.image_folder.size = 224",
        "dataset.image_folder.cache_gib = 0.1",
        "task.classification.image_size = 2",
    ]
    return _peak(training.config(folder, training.MLP), bindings)


def _repeat(measure: Callable[[Path, int], float], size: int, folder: Path, lap: Lap) -> None:
    while True:
        lap.report(in_child(measure, folder, size))


def _growth(
    work: str,
    unit: str,
    measure: Callable[[Path, int], float],
    sizes: tuple[int, int],
    smaller: tuple[str, float],
    prepare: Callable[[Path], None],
) -> Contest:
    large, small = (functools.partial(_repeat, measure, size) for size in sizes)
    return Contest(work, unit, large, [Baseline(smaller[0], small, smaller[1])], prepare, warms_up=False)


_ONE_STEP = [str(_RUN), "--gin_file=simclr.gin", "--gin_bindings=Experiment.train_steps=1", "--run_dir=run"]
_IMPORT = ["-c", "import tensorflow; open('imported', 'w')"]

CONTESTS = {
    "launch": Contest(
        "Launch to the checkpoint of a one-step `simclr.gin`",
        "s",
        functools.partial(_until_file, _ONE_STEP, "run/checkpoints/ckpt-1"),
        [Baseline("`import tensorflow`", functools.partial(_until_file, _IMPORT, "imported"), 1.7)],
        warms_up=False,
        turns=2,
    ),
    "resume": _growth(
        "Resuming a stream at step 1,000,000", "s", _resume, (1_000_000, 100), ("At step 100", 1.2), _write_runs
    ),
    "memory_steps": _growth(
        "Peak memory over 10,000 steps",
        "MiB",
        _peak_by_steps,
        (10_000, 1000),
        ("1,000 steps", 1.1),
        functools.partial(samples.write_arrays, shape=(8, 8, 1), examples=10_000),
    ),
    "memory_images": _growth(
        "Peak memory over 10,000 photos", "MiB", _peak_by_images, (10_000, 1000), ("1,000 photos", 1.1), _write_photos
    ),
    "memory_data": _growth(
        "Peak memory over a stream of 10 GB", "MiB", _peak_by_data, (400, 40), ("1 GB", 1.1), _write_streams
    ),
}
