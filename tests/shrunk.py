"""How to run each shipped config in seconds. A new config needs a row in `SHRUNK`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import expkit
from expkit.commands.runner import run as run_unshrunk
from expkit.config import syntax
from expkit.experiments.medical import phantoms
from expkit.experiments.medical.example import write_file as write_scan
from expkit.experiments.restoration.example import write_example as write_tiles
from tests.data import pictures
from tests.data.cifar10_c_fixture import write_cifar10, write_cifar10_c
from tests.data.tfds_fixture import write_tfds
from tests.vision import timm_reference, vit_reference

BRIEF = [
    "Experiment.train_steps=2",
    "Experiment.batch_size=4",
    "Experiment.eval_batch_size=4",
    "Experiment.eval_steps=2",
]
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

    def write(folder):
        if not (folder / name).exists():
            write_tfds(folder, name, {"train": 12, evaluation_split: 6}, image_shape, classes=10)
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
    run_unshrunk("simclr.gin", [*BRIEF, *CONVNET], "train", folder / "simclr")
    return [f"PRETRAINED={str(folder / 'simclr')!r}"]


def tiles(folder):
    if not (folder / "tiles").exists():
        write_tiles(folder / "tiles", tile=16, counts=(8, 4, 4))
    return [f"DATA_DIR={str(folder / 'tiles')!r}"]


def scans(folder):
    for number, split in enumerate(["train"] * 6 + ["validation"] * 2):
        image = np.random.default_rng(number).random((6, 6, 1))
        labels = {"mask": image > 0.5, "stained": number % 2}
        write_scan(folder / f"scans/{split}/{number}_patch_0.hdf5", str(number), {"feature": image}, labels)
    return [f"DATA_DIR={str(folder / 'scans')!r}"]


def niftis(inner):
    def write(folder):
        if not (folder / "phantoms").exists():
            phantoms.write(folder / "phantoms", cases=20, side=10)
        return [f"DATA_DIR={str(folder / 'phantoms' / inner)!r}"]

    return write


def cifar10_and_fog(folder):
    if not (folder / "named").exists():
        write_cifar10(folder / "named")
        write_cifar10_c(folder / "named", ["fog_5"])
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
RESNET = ["model.resnet.depth=18", "model.resnet.width_multiplier=0.0625"]
UNET = ["task.medical.network=@model.unet", "model.unet.depth=2", "model.unet.width=2"]

SHRUNK = {
    "baseline_cifar10.gin": Shrunk(
        ["model.preact_resnet.units=1", "model.preact_resnet.width=4", "model.preact_resnet.groups=2"],
        tfds("cifar10", "test", (32, 32, 3)),
    ),
    "classify.gin": Shrunk(CONVNET),
    "classify_fashion_mnist.gin": Shrunk(
        CONVNET,
        tfds("fashion_mnist", "test", (28, 28, 1)),
    ),
    "classify_folder.gin": Shrunk(CONVNET, photos),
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
    "restoration.gin": Shrunk([], tiles),
    "segment.gin": Shrunk(["model.planned_unet.width=2"], niftis("")),
    "simclr.gin": Shrunk(CONVNET),
    "simclr_cifar10.gin": Shrunk(RESNET, tfds("cifar10", "test", (32, 32, 3))),
    "simclr_fashion_mnist.gin": Shrunk(CONVNET, tfds("fashion_mnist", "test", (28, 28, 1))),
    "simclr_finetune.gin": Shrunk([], simclr_run),
    "simclr_linear_eval.gin": Shrunk([], simclr_run),
    "simclr_imagenet.gin": Shrunk([*RESNET, "task.simclr.image_size=32"], tfds("imagenet2012", "validation", None)),
    "table.gin": Shrunk([], table),
}


def bindings_for(files):
    """Returns the bindings that shrink whichever shipped config `files` are or include."""
    bindings = syntax.read(files).bindings
    if any(binding.key.selector == "study" for binding in bindings):
        return [f"*:{binding}" for binding in (*BRIEF, *CONVNET)]
    read = {binding.origin.file for binding in bindings}
    rows = [row for name, row in SHRUNK.items() if syntax.SHIPPED / name in read]
    found = rows[-1].bindings(Path.cwd() / "shrunk-data") if rows else []
    has_own_encoder = any(b.key.name == "encoder" and syntax.SHIPPED not in b.origin.file.parents for b in bindings)
    return [binding for binding in found if not (has_own_encoder and binding in CONVNET)]


def apply_to_run():
    """Makes `expkit.run` shrink shipped configs, for the rest of this process."""
    run = expkit.run

    def listed(value):
        return [value] if isinstance(value, str | Path) else list(value or ())

    def shrunk_run(gin_files=(), bindings=(), *arguments, **options):
        return run(gin_files, [*bindings_for(listed(gin_files)), *listed(bindings)], *arguments, **options)

    expkit.run = shrunk_run
