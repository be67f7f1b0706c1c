"""Replaces the examples of a data set by what the frozen part of a task computes from them."""

import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import xxhash

from expkit import data
from expkit.data import Features, Source
from expkit.data.feature_store import FeatureStore
from expkit.protocols import FROZEN_FEATURES
from expkit.runtime import console, device_memory, signals
from expkit.runtime.tracing import user_code
from expkit.session.frozen_function import FrozenFunction
from expkit.task import Task

log = logging.getLogger(__name__)

_BLOCK = 64  # The examples in a file of the cache, and so the most that a kill loses.
_MOST_BYTES = 2**32


class FrozenFeatures:
    """Features are stored under a hash of the function's graph, the weights that it reads, and the example.

    So no setting has to be known to matter, and runs share features whatever their split, seed or subset.

    Args:
        function: What the task's `frozen_part` returned.
    """

    def __init__(
        self, task: Task, model: keras.Model, function: Callable[[Features, bool], tf.Tensor], device: str, seed: int
    ) -> None:
        self._task, self._model, self._function, self._device, self._seed = task, model, function, device, seed
        self._traced: dict[str, FrozenFunction | None] = {}
        self._stores: dict[str, FeatureStore] = {}
        self._sources: dict[tuple[str, int, int], Source] = {}

    def of(self, source: Source, examples: int, name: str) -> Source:
        """Returns the features and labels of the first `examples` for the present weights, or else `source`."""
        blocks = data.evaluation_batches(
            source,
            seed=self._seed,
            batch_size=_BLOCK,
            context=tf.distribute.InputContext(),
            prepare=user_code(self._task.prepare),
            examples=examples,
        )
        specs = {
            key: spec for key, spec in sorted(blocks.element_spec.items()) if key != "label" and spec.dtype != tf.string
        }
        if repr(specs) not in self._traced:
            self._traced[repr(specs)] = self._trace(specs)
        function = self._traced[repr(specs)]
        if not function or 4 * source.info.examples * math.prod(function.traced.outputs[0].shape[1:]) > _MOST_BYTES:
            return source
        key = function.digest(), id(source), examples
        if key not in self._sources:
            store = self._stores.setdefault(key[0], FeatureStore(key[0]))
            with data.reading(source), device_memory.explained("computing features", "Use smaller images."):
                self._sources[key] = self._compute(function, store, blocks, examples, name)
        return self._sources[key]

    def _trace(self, specs: dict[str, tf.TensorSpec]) -> FrozenFunction | None:
        """Returns None if an example's result could vary."""
        in_training, function = (
            FrozenFunction(functools.partial(_call, self._function, training), specs, self._device)
            for training in (True, False)
        )
        adds_losses = any(map(tf.is_symbolic_tensor, self._model.losses))
        if function.is_repeatable and function.description == in_training.description and not adds_losses:
            return function
        log.info("Features are computed at every step, since the frozen layers have dropout or other state.")
        return None

    def _compute(
        self, function: FrozenFunction, store: FeatureStore, blocks: tf.data.Dataset, examples: int, name: str
    ) -> Source:
        hashes, labels = [], []
        for names, _, label in _hashed(function, blocks):
            hashes += names
            labels += [] if label is None else [label]
        if missing := store.missing(hashes):
            log.info(
                "Computing the features of %s example(s) of %s, to keep in %s.", f"{len(missing):,}", name, store.folder
            )
            start = time.monotonic()
            with console.progress(f"Features of {name}", 0, len(missing)) as show:
                before = len(store.values)
                # The first pass leaves out the blocks that other processes are computing, so that they share the work.
                for wait in (False, True):
                    for names, inputs, _ in _hashed(function, blocks) if store.missing(hashes) else ():
                        _complete(function, store, names, inputs, wait)
                        show(completed=min(len(missing), len(store.values) - before))
            log.info("That took %.0f s.", time.monotonic() - start)
        features = {FROZEN_FEATURES: np.stack([store.values[own] for own in hashes[:examples]])}
        return data.ArraySource(features | ({"label": np.concatenate(labels)[:examples]} if labels else {}))


def _call(function: Callable[[Features, bool], tf.Tensor], training: bool, batch: Features) -> tf.Tensor:
    return user_code(function)(batch, training)


def _complete(
    function: FrozenFunction, store: FeatureStore, names: list[str], inputs: dict[str, np.ndarray], wait: bool
) -> None:
    if store.missing(names):
        with store.claim(names, wait) as is_ours:
            if is_ours and (missing := store.missing(names)):
                store.add(missing, function(inputs, [names.index(name) for name in missing]))


def _hashed(
    function: FrozenFunction, blocks: tf.data.Dataset
) -> Iterator[tuple[list[str], dict[str, np.ndarray], Any]]:
    """Yields each block's hashes, its inputs for `function`, and its labels or None."""
    for block in blocks.as_numpy_iterator():
        signals.check()
        inputs = {key: block[key] for key in function.inputs}
        rows = (b"".join(values[row].tobytes() for values in inputs.values()) for row in range(_BLOCK))
        yield list(map(xxhash.xxh128_hexdigest, rows)), inputs, block.get("label")
