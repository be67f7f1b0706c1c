"""Data sets, and the pipeline that turns them into batches. Importing this package registers the built-in ones."""

from expkit.data.arrays import ArraySource
from expkit.data.cache import CachedSource
from expkit.data.digits import digits
from expkit.data.faults import reading, require
from expkit.data.image_folder import image_folder
from expkit.data.indexed import IndexedSource
from expkit.data.npz import npz
from expkit.data.pipeline import evaluation_batches, training_batches
from expkit.data.records import RecordSource, Shard
from expkit.data.source import DataInfo, Features, Source
from expkit.data.subset import subset
from expkit.data.tfds import tfds

__all__ = [
    "ArraySource",
    "CachedSource",
    "DataInfo",
    "Features",
    "IndexedSource",
    "RecordSource",
    "Shard",
    "Source",
    "digits",
    "evaluation_batches",
    "image_folder",
    "npz",
    "reading",
    "require",
    "subset",
    "tfds",
    "training_batches",
]
