"""Describes how a feature is stored in a `tf.train.Example`, and decodes it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError, suggest

ENCODINGS = ("list", "raw", "image", "tensor")

_DTYPES = (
    *("bool", "string", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


@dataclasses.dataclass(frozen=True)
class Field:
    """One feature, stored under `key`.

    Attributes:
        shape: The shape for one example. None stands for a dimension that varies.
        encoding: 'list' is the Example's native list of numbers or strings. The others are a single byte string: 'raw'
            holds little-endian values in C order, 'image' a PNG or JPEG, and 'tensor' the output of
            `tf.io.serialize_tensor`.
    """

    key: str
    dtype: tf.DType
    shape: tuple[int | None, ...]
    encoding: str

    @property
    def decodes_batches(self) -> bool:
        return self.encoding in ("list", "raw")

    @property
    def stored(self) -> tf.io.FixedLenFeature:
        if self.encoding != "list":
            return tf.io.FixedLenFeature([], tf.string)
        kind = tf.string if self.dtype == tf.string else tf.float32 if self.dtype.is_floating else tf.int64
        return tf.io.FixedLenFeature(self.shape, kind)

    def decode(self, stored: tf.Tensor, batch: tuple[int, ...] = ()) -> tf.Tensor:
        """Decodes one value, or a batch of shape `batch`.

        A wrong dtype or shape is an error: values never overflow silently, and are never truncated or padded.
        """
        shape = (*batch, *self.shape)
        if self.encoding == "tensor":
            value = tf.io.parse_tensor(stored, self.dtype)
        elif self.encoding == "raw":
            value = tf.io.decode_raw(stored, self.dtype)
            value = tf.reshape(tf.ensure_shape(value, [*batch, math.prod(size or 0 for size in self.shape)]), shape)
        elif self.encoding == "image":
            value = tf.io.decode_image(stored, self.shape[2], self.dtype, expand_animations=False)
        else:
            value = stored if stored.dtype == self.dtype else tf.cast(stored, self.dtype)
            if stored.dtype == tf.int64 != self.dtype:
                fits = tf.reduce_all(tf.cast(value, tf.int64) == stored)
                tf.raw_ops.Assert(condition=fits, data=[f"a value does not fit {self.dtype.name}"])
        return tf.ensure_shape(value, shape)

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


def decode(record: tf.Tensor, fields: Mapping[str, Field]) -> Features:
    """Returns the features of a serialised Example, keyed like `fields`. Other keys in the record are ignored.

    `record` may be a batch if `decodes_batches` is true for every field.
    """
    # `faults.reading` recognises this scope name, and treats any error inside it as a data error.
    with tf.name_scope("ParseExample"):
        stored = tf.io.parse_example(record, {field.key: field.stored for field in fields.values()})
        return {name: field.decode(stored[field.key], tuple(record.shape)) for name, field in fields.items()}


def parse_field(place: str, name: str, description: Mapping[str, Any]) -> Field:
    """Validates a dict with 'dtype' and, optionally, 'shape', 'encoding' and 'key', and returns it as a `Field`."""

    def wrong(problem: str) -> UsageError:
        return UsageError(f"{place}: {name!r} {problem}")

    entries = ("dtype", "shape", "encoding", "key")
    if unknown := description.keys() - entries:
        entry = min(unknown)
        raise wrong(f"has an entry {entry!r}, which is none of {', '.join(entries)}.{suggest(entry, entries)}")
    type_name, shape = description.get("dtype"), description.get("shape", [])
    encoding, key = description.get("encoding", "list"), description.get("key", name)
    if type_name not in _DTYPES:
        raise wrong(f"has the type {type_name!r}, which is none of {', '.join(_DTYPES)}.")
    if not isinstance(shape, list | tuple) or not all(
        size is None or (type(size) is int and size > 0) for size in shape
    ):
        raise wrong(f"has the shape {shape!r}, which is not a list of positive whole numbers.")
    if encoding not in ENCODINGS:
        raise wrong(f"has the encoding {encoding!r}, which is none of {', '.join(ENCODINGS)}.")
    if not key or not isinstance(key, str):
        raise wrong(f"has the key {key!r}, which is no name.")
    dtype = tf.as_dtype(type_name)
    if encoding in ("list", "raw") and None in shape:
        raise wrong(f"needs every size of its shape, since the encoding {encoding!r} does not store them.")
    if (encoding == "raw" and dtype == tf.string) or (encoding == "list" and dtype.is_complex):
        raise wrong(f"cannot be {type_name} in the encoding {encoding!r}.")
    if encoding == "image" and (type_name not in ("uint8", "uint16") or len(shape) != 3 or shape[2] not in (1, 3, 4)):
        raise wrong("is an image, so it needs the type uint8 or uint16 and a shape [height, width, 1 or 3 or 4].")
    return Field(key, dtype, tuple(shape), encoding)
