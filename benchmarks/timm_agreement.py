"""Compares the features of a loaded timm ResNet with a forward pass in NumPy that shares no code with it.

    python -m benchmarks.timm_agreement timm/resnet18.a1_in1k timm/resnet50.a1_in1k

The inputs are scikit-learn's two sample photographs. timm's own classifier is applied to the features too: a mistake
that both passes shared would show as nonsense there. For the pagoda in china.jpg, ImageNet's 442 is a bell
cote and 698 a palace.
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

from expkit import DataInfo
from expkit.experiments.classification import Classification
from expkit.vision.pretrained import TimmResnet
from tests.vision.timm_reference import forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", nargs="+")
    photographs = load_sample_images()
    images = np.stack(photographs.images)[:, :, 106:533]
    images = tf.cast(tf.image.resize(images, (224, 224), antialias=True), tf.uint8).numpy()
    features = {"image": tf.TensorSpec([224, 224, 3], tf.uint8), "label": tf.TensorSpec([], tf.int32)}
    for weights in parser.parse_args().weights:
        task = Classification(pretrained=lambda weights=weights: TimmResnet(weights))
        model = task.build(DataInfo(2, features, ("a", "b")))
        tensors = load_file(task.initialize(model)["file"])
        served = task.serve(model, {"image": tf.constant(images)})["features"].numpy()
        expected = forward(tensors, images / 255)
        print(f"{weights}: features reach {expected.max():.2f} and differ by {np.abs(served - expected).max():.1e}")
        for name, logits in zip(
            photographs.filenames, served @ tensors["fc.weight"].T + tensors["fc.bias"], strict=True
        ):
            print(f"  {Path(name).name}: classes {np.argsort(-logits)[:3].tolist()}")


if __name__ == "__main__":
    main()
