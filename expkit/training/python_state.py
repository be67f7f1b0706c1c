"""A digest of the Python values that tracing could turn into constants."""

import dataclasses
import enum
import functools
import hashlib
import types
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from expkit.config.factory import Factory
from expkit.data import DataInfo
from expkit.runtime import internals
from expkit.task import Task

_PLAIN = (type(None), int, float, str, bytes, slice, range, enum.Enum, PurePath, np.dtype, type, types.ModuleType)
_DESCRIBED = (tf.DType, tf.TensorShape, tf.TypeSpec, Factory)
# These decide only the first values of variables, name a symbolic tensor, or follow from the settings.
_WITHOUT_EFFECT = (
    keras.initializers.Initializer,
    keras.random.SeedGenerator,
    keras.KerasTensor,
    tf.distribute.Strategy,
)


def digest(value: object, variables: Sequence[keras.Variable]) -> str:
    """Hashes everything that `value` holds, apart from the values of `variables`.

    An object that it cannot look into makes the digest unique.
    """
    hashed = hashlib.sha256(repr([(own.path, own.shape, own.dtype, own.trainable) for own in variables]).encode())
    # Each object stays referenced, so that no other can get its id.
    seen: dict[int, tuple[int, object]] = {id(own): (place, own) for place, own in enumerate(variables)}
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN + _DESCRIBED):
            hashed.update(repr(value).encode())
        elif id(value) in seen:
            hashed.update(f"<{seen[id(value)][0]}>".encode())
        else:
            seen[id(value)] = len(seen), value
            parts = list(_parts(value))
            hashed.update(f"<{type(value).__qualname__} {len(parts)}>".encode())
            waiting += parts
    return hashed.hexdigest()


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, _WITHOUT_EFFECT):
        return
    if isinstance(value, np.ndarray | np.generic | tf.Tensor | tf.Variable | keras.Variable):
        if tf.is_symbolic_tensor(value) or (tf.is_tensor(value) and value.dtype in (tf.resource, tf.variant)):
            yield uuid.uuid4().hex
            return
        array = np.asarray(value)
        content = array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
        yield from (array.dtype, str(array.shape), content)
    elif isinstance(value, tf.lookup.StaticHashTable):
        yield repr(sorted(zip(*(part.numpy().tolist() for part in value.export()), strict=True)))
        yield value.default_value
    elif isinstance(value, Mapping):
        yield from (part for item in value.items() for part in item)
    elif isinstance(value, Sequence):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, types.FunctionType):
        yield from (value.__module__, value.__qualname__, value.__defaults__, value.__kwdefaults__)
        yield from (cell.cell_contents for cell in value.__closure__ or ())
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, DataInfo):  # No graph reads these two, and they differ between folds.
        yield vars(dataclasses.replace(value, examples=0, fingerprint=""))
    elif isinstance(value, Task):
        yield {name: own for name, own in vars(value).items() if name != "_experiment_seed"}
    elif isinstance(value, keras.Operation | keras.Metric):
        yield internals.own_attributes(value)
    else:
        yield vars(value) if hasattr(value, "__dict__") else uuid.uuid4().hex
