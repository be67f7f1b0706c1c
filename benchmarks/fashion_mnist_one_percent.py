"""Compares fine-tuning a SimCLR run with training from scratch, on 1% of Fashion-MNIST's labels.

    python run.py --gin_file=simclr_fashion_mnist.gin --run_dir=runs/simclr_fm
    python benchmarks/fashion_mnist_one_percent.py runs/simclr_fm

Both arms run simclr_finetune.gin with one architecture, and a seed gives both the same labelled images. The
pretraining run's probe saw every label, so only its encoder is used, which received no gradient from the probe.
"""

import argparse
import logging
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import expkit

SCRATCH = [
    "LEARNING_RATE = 0.008",  # Each arm uses whichever of 0.002 and 0.008 did better with --validate.
    "task.classification.pretrained = None",
    "task.classification.classifier = 'random'",
    "model.convnet.widths = [32, 64, 128]",
    "model.convnet.strides = [2, 2, 2]",
    "model.convnet.pooling = 'flatten'",
]


def data(data_dir: str | None, seed: int, validate: bool) -> list[str]:
    labelled, scored = ("train[:55000]", "train[55000:]") if validate else ("train", "test")
    return [
        "Experiment.train_data = @dataset.subset",
        "dataset.subset.source = @train/dataset.tfds",
        "dataset.subset.fraction = 0.01",
        f"dataset.subset.seed = {seed}",
        "Experiment.eval_data = {'eval': @eval/dataset.tfds}",
        "dataset.tfds.name = 'fashion_mnist'",
        f"dataset.tfds.data_dir = {data_dir!r}",
        f"train/dataset.tfds.split = {labelled!r}",
        f"eval/dataset.tfds.split = {scored!r}",
        "augment.crop_and_flip.flip_probability = 0.5",
        "Experiment.eval_every_epochs = None",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pretrained", help="A finished run of simclr_fashion_mnist.gin.")
    parser.add_argument("--data_dir", help="The TFDS directory.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true", help="Scores held-out training images, not the test split.")
    parser.add_argument("--binding", action="append", default=[], help="For both arms. Repeatable.")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    arms = {"fine-tuned": [f"PRETRAINED = {arguments.pretrained!r}"], "from scratch": SCRATCH}
    lines = []
    for arm, start in arms.items():
        scores = []
        for seed in arguments.seeds:
            bindings = [*start, *data(arguments.data_dir, seed, arguments.validate), f"Experiment.seed = {seed}"]
            with tempfile.TemporaryDirectory() as scratch:
                run_dir = Path(scratch, "run")
                result = expkit.run("simclr_finetune.gin", bindings + arguments.binding, "train_then_eval", run_dir)
            scores.append(result["eval/label_top_1_accuracy"])
        each = ", ".join(f"{score:.2%}" for score in scores)
        lines.append(f"{arm}: {each}; mean {statistics.mean(scores):.2%}")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
