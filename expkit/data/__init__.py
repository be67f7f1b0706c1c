"""Data sets, and the pipeline that turns them into batches. Importing this package registers the built-in ones."""

from expkit.data.arrays import ArraySource
from expkit.data.cache import CachedSource
from expkit.data.corruptions import CorruptedSource, corrupted
from expkit.data.digits import digits
from expkit.data.example_records import example_records
from expkit.data.faults import reading, require
from expkit.data.hdf5 import hdf5
from expkit.data.image_folder import image_folder
from expkit.data.indexed import IndexedSource
from expkit.data.npz import npz
from expkit.data.pipeline import evaluation_batches, training_batches
from expkit.data.records import RecordSource, Shard
from expkit.data.source import DataInfo, Features, Source
from expkit.data.subset import subset
from expkit.data.suites import cifar10_c, corruption_suite
from expkit.data.tensor_records import tensor_records
from expkit.data.tfds import tfds

__all__ = [
    "ArraySource",
    "CachedSource",
    "CorruptedSource",
    "DataInfo",
    "Features",
    "IndexedSource",
    "RecordSource",
    "Shard",
    "Source",
    "cifar10_c",
    "corrupted",
    "corruption_suite",
    "digits",
    "evaluation_batches",
    "example_records",
    "hdf5",
    "image_folder",
    "npz",
    "reading",
    "require",
    "subset",
    "tensor_records",
    "tfds",
    "training_batches",
]
