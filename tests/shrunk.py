"""How to run each shipped config in seconds, and a finished run of each. A new config needs a row in `SHRUNK`."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import expkit
from expkit.config import syntax
from expkit.experiments.medical import phantoms
from expkit.experiments.medical.example import write_file as write_scan
from expkit.experiments.restoration.example import write_example as write_tiles
from tests import once
from tests.data import pictures
from tests.data.cifar10_c_fixture import write_cifar10, write_cifar10_c
from tests.data.tfds_fixture import write_tfds
from tests.processes import Process
from tests.vision import timm_reference, vit_reference

BRIEF = [
    "Experiment.train_steps=2",
    "Experiment.batch_size=4",
    "Experiment.eval_batch_size=4",
    "Experiment.eval_steps=2",
]
# For a run of a step or two whose traced step another test covers. Tracing takes longer than those steps do.
UNTRACED = "Experiment.eager=True"
SLICES = ["train/dataset.tfds.split='train[:75%]'", "eval/dataset.tfds.split='train[75%:]'"]


@dataclasses.dataclass(frozen=True)
class Shrunk:
    """`model` makes the model small. `data` writes data under a folder and returns the bindings that read it."""

    model: Sequence[str]
    data: Callable[[Path], list[str]] = lambda folder: []

    def bindings(self, folder):
        return [*BRIEF, *self.model, *self.data(folder)]

    def flags(self, folder):
        return [f"--gin_bindings={binding}" for binding in self.bindings(folder)]


def tfds(name, evaluation_split, image_shape):
    """Data with a test split validates on a slice of its training split."""
    splits = {"train": 12, evaluation_split: 6}

    def write(folder):
        once.copied(name, lambda new: write_tfds(new, name, splits, image_shape, classes=10), folder)
        return [f"DATA_DIR={str(folder)!r}", "dataset.tfds.download=False", *SLICES * (evaluation_split == "test")]

    return write


def photos(folder):
    pictures.classes(folder / "photos", lambda place: (20 + place, 30), cat=6, dog=6)
    return [f"DATA_DIR={str(folder / 'photos')!r}"]


def photos_and_timm_weights(folder):
    return [*photos(folder), f"PRETRAINED={timm_reference.write(folder / 'resnet.safetensors')!r}"]


def photos_and_dinov2(folder):
    return [*photos(folder), f"PRETRAINED={vit_reference.write(folder / 'dinov2')!r}"]


def simclr_run(folder):
    return [f"PRETRAINED={str(finished('simclr.gin').run)!r}"]


def tiles(folder):
    once.copied("tiles", lambda new: write_tiles(new, tile=16, counts=(8, 4, 4)), folder / "tiles")
    return [f"DATA_DIR={str(folder / 'tiles')!r}"]


def scans(folder):
    for number, split in enumerate(["train"] * 6 + ["validation"] * 2):
        image = np.random.default_rng(number).random((6, 6, 1))
        labels = {"mask": image > 0.5, "stained": number % 2}
        write_scan(folder / f"scans/{split}/{number}_patch_0.hdf5", str(number), {"feature": image}, labels)
    return [f"DATA_DIR={str(folder / 'scans')!r}"]


def niftis(inner):
    def write(folder):
        once.copied("phantoms", lambda new: phantoms.write(new, cases=20, side=10), folder / "phantoms")
        return [f"DATA_DIR={str(folder / 'phantoms' / inner)!r}"]

    return write


def cifar10_and_fog(folder):
    def write(new):
        write_cifar10(new)
        write_cifar10_c(new, ["fog_5"])

    once.copied("cifar10-and-fog", write, folder / "named")
    offline = ["dataset.tfds.download=False", "dataset.cifar10_c.download=False", *SLICES]
    return [f"DATA_DIR={str(folder / 'named')!r}", "dataset.cifar10_c.corruptions=['fog']", *offline]


def table(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = [f"{place * 1.5},{'ab'[place % 2]},{'yes' if place % 3 else 'no'}" for place in range(20)]
    (folder / "rows.csv").write_text("\n".join(["size,kind,sold", *rows]))
    return [f"TABLE={str(folder / 'rows.csv')!r}", "TARGET='sold'"]


def adapting(task):
    """A ResNet's second derivatives take many seconds to trace."""
    return [f"task.{task}.encoder=@model.mlp", "model.mlp.widths=[16]", f"task.{task}.adapt_pairs=1"]


MT3 = [*adapting("mt3"), "task.mt3.task_size=4"]
ONE_CORRUPTION = "dataset.corruption_suite.corruptions=['contrast']"
CONVNET = ["model.convnet.widths=[4, 4]", "model.convnet.strides=[2, 2]"]
ONE_LAYER = ["model.convnet.widths=[4]", "model.convnet.strides=[2]"]
NO_JITTER = "augment.simclr_views.jitter_strength=0.0"  # Its random numbers take a fifth of a step's tracing.
# In place of a ResNet-18's eight blocks: one with a stride and a projection, and one without.
FEW_BLOCKS = (0, 2, 0, 0)
RESNET = ["model.resnet.depth=18", "model.resnet.width_multiplier=0.0625"]
UNET = ["task.medical.network=@model.unet", "model.unet.depth=2", "model.unet.width=2"]

SHRUNK = {
    "baseline_cifar10.gin": Shrunk(
        ["model.preact_resnet.units=1", "model.preact_resnet.width=4", "model.preact_resnet.groups=2"],
        tfds("cifar10", "test", (32, 32, 3)),
    ),
    "classify.gin": Shrunk(ONE_LAYER),
    "classify_fashion_mnist.gin": Shrunk(ONE_LAYER, tfds("fashion_mnist", "test", (28, 28, 1))),
    "classify_folder.gin": Shrunk(ONE_LAYER, photos),
    "classify_scans.gin": Shrunk([*UNET, "model.unet.depth=1"], niftis("cases.csv")),
    "finetune.gin": Shrunk([], photos_and_timm_weights),
    "medical.gin": Shrunk(UNET, scans),
    "joint_cifar10.gin": Shrunk(adapting("joint"), cifar10_and_fog),
    "mt3.gin": Shrunk([*MT3, ONE_CORRUPTION]),
    "mt3_cifar10.gin": Shrunk(MT3, cifar10_and_fog),
    "mt3_fashion_mnist.gin": Shrunk(
        [*MT3, ONE_CORRUPTION, "test/dataset.tfds.split='test'"],
        tfds("fashion_mnist", "test", (28, 28, 1)),
    ),
    "probe.gin": Shrunk([], photos_and_dinov2),
    "restoration.gin": Shrunk(["model.multi_date_unet.widths=[4, 4]"], tiles),
    "segment.gin": Shrunk(["model.planned_unet.width=2", "task.segment.depth=2"], niftis("")),
    "simclr.gin": Shrunk([*ONE_LAYER, NO_JITTER]),
    "simclr_cifar10.gin": Shrunk(RESNET, tfds("cifar10", "test", (32, 32, 3))),
    "simclr_fashion_mnist.gin": Shrunk(ONE_LAYER, tfds("fashion_mnist", "test", (28, 28, 1))),
    "simclr_finetune.gin": Shrunk([], simclr_run),
    "simclr_linear_eval.gin": Shrunk([], simclr_run),
    "simclr_imagenet.gin": Shrunk([*RESNET, "task.simclr.image_size=32"], tfds("imagenet2012", "validation", None)),
    "table.gin": Shrunk([], table),
}


# These are run with TensorFlow's real defaults.
ONE_PER_METHOD = ("simclr.gin", "classify.gin", "mt3.gin", "medical.gin", "restoration.gin")


@dataclasses.dataclass(frozen=True)
class Finished:
    """A shipped config's run, which the whole suite shares. `bindings` are those that it was made with."""

    run: Path
    bindings: list[str]
    stdout: str
    stderr: str

    def copy(self, target):
        """Returns a copy of the run, for a test that writes to it."""
        return Path(shutil.copytree(self.run, target))


def finished(name):
    """Trains, evaluates and exports the shipped config `name` from the command line, unless a test has already."""

    def train(folder):
        bindings = SHRUNK[name].bindings(folder / "data")
        process = Process(
            f"--gin_file={name}",
            "--mode=train_then_eval",
            *(f"--gin_bindings={binding}" for binding in bindings),
            cwd=folder,
            setup=f"from expkit.models.resnet import _BLOCKS_PER_GROUP; _BLOCKS_PER_GROUP[18] = {FEW_BLOCKS}",
            real_defaults=name in ONE_PER_METHOD,
        ).wait(0)
        (folder / "command.json").write_text(json.dumps([bindings, process.stdout, process.stderr]))

    folder = once.made(name, train)
    (run,) = folder.glob(f"runs/{name.removesuffix('.gin')}-*")
    return Finished(run, *json.loads((folder / "command.json").read_text()))


def bindings_for(files):
    """Returns the bindings that shrink whichever shipped config `files` are or include."""
    bindings = syntax.read(files).bindings
    if any(binding.key.selector == "Job" for binding in bindings):
        return []
    has_own_encoder = any(b.key.name == "encoder" and syntax.SHIPPED not in b.origin.file.parents for b in bindings)
    if any(binding.key.selector == "study" for binding in bindings):
        return [f"*:{binding}" for binding in (*BRIEF, *([UNTRACED] if has_own_encoder else [*ONE_LAYER, NO_JITTER]))]
    read = {binding.origin.file for binding in bindings}
    rows = [row for name, row in SHRUNK.items() if syntax.SHIPPED / name in read]
    found = rows[-1].bindings(Path.cwd() / "shrunk-data") if rows else []
    return [binding for binding in found if not (has_own_encoder and binding in ONE_LAYER)]


def apply_to_run():
    """Makes `expkit.run` shrink shipped configs, for the rest of this process."""
    run = expkit.run

    def listed(value):
        return [value] if isinstance(value, str | Path) else list(value or ())

    def shrunk_run(gin_files=(), bindings=(), *arguments, **options):
        return run(gin_files, [*bindings_for(listed(gin_files)), *listed(bindings)], *arguments, **options)

    expkit.run = shrunk_run
