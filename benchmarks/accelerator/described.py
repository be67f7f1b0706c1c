"""A data set for lowering, which needs only shapes."""

import tensorflow as tf

import expkit
from benchmarks.accelerator.workloads import WORKLOADS
from expkit.data import IndexedSource


@expkit.register("dataset", "described_images")
class DescribedImages(IndexedSource):
    """Has the shapes of a workload's data, and is never read."""

    def __init__(self, workload: str) -> None:
        own = WORKLOADS[workload]
        features = {"image": tf.TensorSpec([own.side, own.side, 3], tf.uint8), "label": tf.TensorSpec([], tf.int32)}
        self.info = expkit.DataInfo(own.examples, features, tuple(map(str, range(own.classes))))
