"""Measures what SimCLR pretraining adds on the digits when labels are scarce.

    python benchmarks/simclr_few_labels.py --seeds 0 1 2

For each seed it exports the encoder of simclr.gin untrained and trained, fits logistic regression to the standardised
features of five training images a class, and scores it on the test split. Both encoders get the same draws of labels.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

RUN = Path(__file__).resolve().parents[1] / "run.py"
TRAINING_EXAMPLES = 1297
LABELS_PER_CLASS = 5
DRAWS = 20


def export(run_dir: Path, bindings: list[str]) -> Path:
    """Trains simclr.gin, unless `run_dir` holds the finished run, and returns its SavedModel."""
    flags = ["--gin_file=simclr.gin", "--mode=train", f"--run_dir={run_dir}"]
    flags += [f"--gin_bindings={binding}" for binding in bindings]
    subprocess.run([sys.executable, RUN, *flags], check=True, stdout=sys.stderr)
    return run_dir / "export" / "saved_model"


def score(saved_model: Path, images: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the test accuracy of the few-label classifier, as a mean over draws, and that of the online probe."""
    model = tf.saved_model.load(str(saved_model))
    outputs = model.signatures["serving_default"](image=images)
    features, test = outputs["features"].numpy(), slice(TRAINING_EXAMPLES, None)
    classes = [np.flatnonzero(labels[:TRAINING_EXAMPLES] == digit) for digit in range(10)]
    generator = np.random.default_rng(0)
    accuracies = []
    for _ in range(DRAWS):
        rows = np.concatenate([generator.choice(members, LABELS_PER_CLASS, replace=False) for members in classes])
        classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        accuracies.append(classifier.fit(features[rows], labels[rows]).score(features[test], labels[test]))
    return float(np.mean(accuracies)), float(np.mean(outputs["class_id"].numpy()[test] == labels[test]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--runs", type=Path, help="Keeps the runs here and reuses them. By default they are deleted.")
    arguments = parser.parse_args()
    digits = load_digits()
    images = np.rint(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    with tempfile.TemporaryDirectory() as scratch:
        runs = arguments.runs or Path(scratch)
        for seed in arguments.seeds:
            seeded = f"Experiment.seed = {seed}"
            untrained = export(runs / f"untrained-{seed}", [seeded, "Experiment.train_steps = 0"])
            before, _ = score(untrained, images, digits.target)
            after, probe = score(export(runs / f"trained-{seed}", [seeded]), images, digits.target)
            print(
                f"seed {seed}: untrained {before:.1%}, pretrained {after:.1%}, "
                f"gain {100 * (after - before):.1f} points; online probe with all labels {probe:.1%}"
            )


if __name__ == "__main__":
    main()
