"""Compares the features and the speed of loaded transformers with those of Hugging Face's `transformers`.

    python -m benchmarks.vit_agreement --python=OTHER/bin/python facebook/dinov2-small google/vit-base-patch16-224

OTHER is an environment with torch and transformers. The inputs are scikit-learn's two sample photographs, at the
model's own size and at another, for which the position embedding is resized. Each side is timed on the same cores, one
after the other: `transformers` at its best batch size, and expkit as it fills the feature cache.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_sample_images

from expkit.data import ArraySource
from expkit.experiments.classification import Classification
from expkit.session.frozen import FrozenFeatures
from expkit.vision.pretrained import HuggingFace

TOLERANCE = 1e-4
REFERENCE = """
import sys, time, numpy as np, torch, transformers
name, folder, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = transformers.AutoModel.from_pretrained(name).eval()
processor = transformers.AutoImageProcessor.from_pretrained(name)
options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
results = {}
with torch.inference_mode():
    for size, images in np.load(f"{folder}/images.npz").items():
        pixels = processor(list(images), do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        tokens = model(pixels, **options).last_hidden_state
        results[size] = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy()
    speeds = []
    for batch in (1, 4, 32):
        pixels = torch.rand(batch, 3, 224, 224)
        model(pixels)
        start = time.perf_counter()
        for _ in range(count // batch):
            model(pixels)
        speeds.append(count / (time.perf_counter() - start))
np.savez(f"{folder}/reference.npz", speed=max(speeds), **results)
"""


def built(name: str, source: ArraySource) -> tuple[Classification, object]:
    size = tuple(source.info.features["image"].shape[:2])
    task = Classification(pretrained=lambda: HuggingFace(name, features="both"), image_size=size, freeze="all")
    model = task.build(source.info)
    task.initialize(model)
    return task, model


def labelled(images: np.ndarray) -> ArraySource:
    return ArraySource({"image": images, "label": np.arange(len(images)) % 2}, ["a", "b"])


def images_per_second(name: str, count: int) -> float:
    warm, timed = (
        labelled(np.random.default_rng(n).integers(256, size=(n, 224, 224, 3), dtype="uint8")) for n in (4, count)
    )
    task, model = built(name, timed)
    features = FrozenFeatures(task, model, task.frozen_part(model), "CPU:0", 0)
    features.of(warm, 4, "warm-up")
    start = time.perf_counter()
    features.of(timed, count, "noise")
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--python", required=True, help="An interpreter that has torch and transformers.")
    parser.add_argument("--images", type=int, default=64, help="How many to time, a multiple of 32.")
    arguments, photographs, agrees = parser.parse_args(), np.stack(load_sample_images().images), True
    crops = {"224×224": photographs[:, 100:324, 200:424], "112×336": photographs[:, 100:212, 100:436]}
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "images.npz"), **crops)
            subprocess.run([arguments.python, "-c", REFERENCE, name, folder, str(arguments.images)], check=True)
            reference = dict(np.load(Path(folder, "reference.npz")))
            for size, images in crops.items():
                task, model = built(name, labelled(images))
                features = task.serve(model, {"image": tf.constant(images)})["features"].numpy()
                difference = np.abs(features - reference[size]).max()
                agrees &= difference <= TOLERANCE
                print(f"{name} at {size}: differs by {difference:.1e}, on features up to {np.abs(features).max():.1f}")
            with mock.patch("expkit.storage.cache.root", lambda: Path(folder)):
                speed = images_per_second(name, arguments.images)
        print(f"{name}: {speed:.1f} images/s, and transformers {reference['speed']:.1f}")
    raise SystemExit(0 if agrees else f"The features differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
