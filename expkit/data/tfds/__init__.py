"""Image data sets from TensorFlow Datasets."""

from expkit.data.tfds.source import tfds

__all__ = ["tfds"]
