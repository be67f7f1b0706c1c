"""The project of `project.py` with inputs from outside its config: a parent run, files, a package and TFDS's files."""

import contextlib
import dataclasses
import functools
import importlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

import expkit
from benchmarks.histories.project import Project, points, weights_after
from expkit import registry
from expkit.runtime import internals

PARENT, SITE, RECORDS = Path("parent"), Path("site-packages"), Path("tfds")
# Rows of zeros, which add no gradient. They put the points beyond the records that a fingerprint samples.
_PADDING = 32

OWN = """
from pathlib import Path

import expkit
from expkit.parameters import Evaluation
from line_task import Line


@expkit.register("task", "child")
class Child(Line):
    def __init__(self, parent: Path, factor: Path, weigh, offset: Evaluation[float] = 0.0):
        super().__init__(offset)
        self.parent, self.factor, self.weigh = parent, factor, weigh

    def initialize(self, model):
        model.set_weights(expkit.load(self.parent).model.get_weights())

    def loss(self, model, batch, step):
        with open("opened.txt") as file:
            factor = float(file.read()) * float(self.factor.read_text())
        return factor * self.weigh() * super().loss(model, batch, step)[0], {}

    def evaluate(self, model, batch, rng):
        shift = float(Path(__file__).with_name("shift.txt").read_text())
        return super().evaluate(model, {**batch, "y": batch["y"] - shift}, rng)
"""

PACKAGE = """
import expkit


@expkit.register("loss")
def line_weight():
    return {}
"""

GIN = """
import line_child
import line_package

Experiment.task = @task.child
task.child.parent = 'parent'
task.child.factor = 'factor.txt'
task.child.weigh = @loss.line_weight
task.child.offset"""

FROM_TFDS = f"""
Experiment.train_data = @dataset.tfds
dataset.tfds.name = 'line'
dataset.tfds.data_dir = '{RECORDS}'
dataset.tfds.download = False
dataset.tfds.features = ['x', 'y']
Experiment.batch_size = {_PADDING + 8}
"""


@dataclasses.dataclass(frozen=True)
class Child(Project):
    """Each new field is the content of something outside the config.

    Attributes:
        parent: The learning rate of the parent run.
        factor, opened, package: Factors of the loss: in a file that a setting names, in one that only the code names,
            and in an installed package.
        shift: A further offset, in a file that only evaluation reads.
    """

    parent: float = 0.01
    factor: float = 1.0
    opened: float = 1.0
    package: float = 1.0
    shift: float = 0.0

    @property
    def training(self):
        return *super().training, self.factor, self.opened, self.package, self.parent

    @property
    def evaluation(self):
        offset, version = super().evaluation
        return offset + self.shift, version

    @property
    def loss_factor(self):
        return self.weight * self.factor * self.opened * self.package * 8 / (_PADDING + 8)

    @property
    def start(self):
        return weights_after([Project(rate=self.parent)] * 2)

    def write(self, folder=Path()):
        super().write(folder)
        gin = (folder / "line.gin").read_text().replace("Experiment.task = @task.line\ntask.line.offset", GIN)
        gin = re.sub(r"(?m)^(Experiment.train_data|train/|Experiment.batch_size).*\n", "", gin) + FROM_TFDS
        texts = {"factor.txt": self.factor, "opened.txt": self.opened, "shift.txt": self.shift}
        for name, text in {"line.gin": gin, "line_child.py": OWN, **texts}.items():
            (folder / name).write_text(str(text))
        for name in (PARENT, SITE, RECORDS):
            shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(Path(_parent(self.parent).name, "run"), folder / PARENT)
        shutil.copytree(_records(self.train_data).name, folder / RECORDS)
        (folder / SITE).mkdir()
        (folder / SITE / "line_package.py").write_text(PACKAGE.format(self.package))
        _forget_package()
        return self


@contextlib.contextmanager
def installed():
    """Puts the working directory's package on Python's path."""
    sys.path.append(site := str(SITE.absolute()))
    try:
        yield
    finally:
        sys.path.remove(site)
        _forget_package()


def _forget_package():
    """Has the next command import the package anew, as another process would."""
    sys.modules.pop("line_package", None)
    registry.forget(["line_package"])
    importlib.invalidate_caches()


@functools.cache
def _parent(rate):
    """Returns a temporary folder with a run of two steps, which has only its own copy of its code."""
    folder = tempfile.TemporaryDirectory()
    with contextlib.chdir(folder.name), contextlib.redirect_stdout(quiet := io.StringIO()):
        Project(rate=rate, steps=2, keep_best=False).write()
        with contextlib.redirect_stderr(quiet):
            expkit.run("line.gin", mode="train", run_dir="run")
        for path in Path().glob("*.py"):
            path.unlink()
    return folder


@functools.cache
def _records(version):
    """Returns a temporary TFDS directory with that version of the training points."""
    folder = tempfile.TemporaryDirectory()
    x, y = (np.insert(values, [0] * _PADDING, 0, axis=0) for values in points(version, True))
    features = {"x": tfds.features.Tensor(shape=(2,), dtype=np.float32), "y": tfds.features.Scalar(np.float32)}
    internals.keep_tfds_offline()
    with (
        tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]),
        contextlib.redirect_stdout(quiet := io.StringIO()),
        contextlib.redirect_stderr(quiet),
    ):
        tfds.dataset_builders.store_as_tfds_dataset(
            name="line",
            version="1.0.0",
            features=tfds.features.FeaturesDict(features),
            split_datasets={"train": ((row, {"x": x[row], "y": y[row]}) for row in range(len(y)))},
            data_dir=folder.name,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            disable_shuffling=True,
        )
    return folder
