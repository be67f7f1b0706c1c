"""Data sets, and the pipeline that turns them into batches. Importing this package registers the built-in ones."""

from expkit.data.arrays import ArraySource
from expkit.data.digits import digits
from expkit.data.faults import reading, require
from expkit.data.folds import cross_validation
from expkit.data.hdf5.source import hdf5
from expkit.data.images.corruptions import CorruptedSource, corrupted
from expkit.data.images.image_folder import image_folder
from expkit.data.images.suites import cifar10_c, corruption_suite
from expkit.data.indexed import IndexedSource
from expkit.data.npz.source import npz
from expkit.data.pipeline import evaluation_batches, has_one_shape, training_batches
from expkit.data.records.examples import example_records
from expkit.data.records.in_memory import CachedSource
from expkit.data.records.source import RecordSource, Shard
from expkit.data.scans.source import nifti
from expkit.data.source import DataInfo, Features, Source
from expkit.data.subset import subset
from expkit.data.tabular.table import table
from expkit.data.tf_data.source import from_tf_data
from expkit.data.tfds.source import tfds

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
    "cross_validation",
    "digits",
    "evaluation_batches",
    "example_records",
    "from_tf_data",
    "has_one_shape",
    "hdf5",
    "image_folder",
    "nifti",
    "npz",
    "reading",
    "require",
    "subset",
    "table",
    "tfds",
    "training_batches",
]
