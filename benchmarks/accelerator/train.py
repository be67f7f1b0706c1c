"""Trains the lowered step of simclr_cifar10.gin on images in class folders, and reports its probe's test accuracy.

    python -m benchmarks.accelerator.train FOLDER/cifar10 IMAGES

IMAGES has train/<class>/ and test/<class>/, with 32 px images of ten classes. The number of steps and their learning
rates are those that `lower` wrote. This needs jax and Pillow, and no TensorFlow.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.accelerator.lowered import Lowered, Program


def read(folder: Path, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    files = [(path, label) for label, name in enumerate(classes) for path in sorted((folder / name).glob("[!.]*"))]
    images = np.stack([np.asarray(Image.open(path).convert("RGB")) for path, _ in files])
    return images, np.array([label for _, label in files], np.int32)


def accuracy(program: Program, state: list, images: np.ndarray, labels: np.ndarray, batch_size: int) -> float:
    padded = np.resize(images, (-(-len(images) // batch_size) * batch_size, *images.shape[1:]))
    logits = np.concatenate([program(state, batch) for batch in padded.reshape(-1, batch_size, *images.shape[1:])])
    return float(np.mean(logits[: len(labels)].argmax(axis=1) == labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()
    lowered, classes = Lowered(arguments.folder), sorted(path.name for path in arguments.images.glob("train/[!.]*/"))
    if len(classes) != lowered.workload.classes:
        raise SystemExit(f"{arguments.images}/train has {len(classes)} class folders, not {lowered.workload.classes}.")
    (images, labels), test = (read(arguments.images / split, classes) for split in ("train", "test"))
    step, logits, state = Program(lowered, "step"), Program(lowered, "logits"), lowered.initial_state()

    rng, rates, started = np.random.default_rng(0), lowered.description["rates"], time.monotonic()
    order = itertools.chain.from_iterable(rng.permutation(len(images)) for _ in itertools.count())
    for number, rate in enumerate(rates):
        rows = np.fromiter(order, np.int64, lowered.batch_size)
        logs = step.step(state, images[rows], labels[rows], number, rate)
        if (number + 1) % max(1, len(rates) // 10) == 0:
            print(
                f"step {number + 1}/{len(rates)}  loss {float(logs[0]):.3f}  {time.monotonic() - started:.0f} s",
                flush=True,
            )
    score = accuracy(logits, state, *test, lowered.description["evaluated_batch_size"])
    epochs = len(rates) * lowered.batch_size / len(images)
    print(f"After {epochs:.0f} epochs on {len(images):,} images, the probe's test accuracy is {score:.1%}.")


if __name__ == "__main__":
    main()
