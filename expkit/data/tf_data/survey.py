"""Reads a pipeline to count its examples, and to learn whether it gives the same ones again."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from expkit.data import census
from expkit.data.faults import cause
from expkit.data.identities import Identities
from expkit.data.padding import Padding, is_sequence
from expkit.data.source import Features, batched
from expkit.errors import UsageError
from expkit.runtime import internals

SAMPLE = 512
_HASH = "expkit:hash"


class Pass(NamedTuple):
    """What one pass has given: a hash of each example, int64 [examples], and their identities unless it is empty."""

    hashes: np.ndarray
    identities: Identities | None

    def starts_like(self, other: "Pass") -> bool:
        return np.array_equal(self.hashes[:SAMPLE], other.hashes[:SAMPLE])

    def is_among(self, other: "Pass") -> bool:
        return bool(np.isin(self.hashes, other.hashes).all())

    @property
    def fingerprint(self) -> str:
        """Beyond the sample, whose order is known to repeat, it covers the examples and not their order."""
        return hashlib.sha256(self.hashes[:SAMPLE].tobytes() + np.sort(self.hashes).tobytes()).hexdigest()[:16]


def read(examples: tf.data.Dataset, limit: int | None, ambient_seed: int, title: str, padding: Padding) -> Pass:
    """Reads at most `limit` examples.

    `ambient_seed` seeds the global generators meanwhile. Two passes with different ones expose a pipeline that draws
    from those while it runs, which a resumed run could not repeat.
    """
    hashed = examples.take(limit or -1).map(lambda example: {**example, _HASH: _hash(example)})
    hashes = [np.zeros(0, np.int64)]

    def without_hash(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        hashes.append(batch.pop(_HASH))
        return batch

    with internals.global_seed(ambient_seed), _explained(title):
        batches = map(without_hash, batched(hashed))
        first = next(batches, None)
        identities = identify(itertools.chain([first], batches), examples.element_spec, padding) if first else None
    return Pass(np.concatenate(hashes), identities)


def identify(batches: Iterable[census.Batch], specs: Mapping[str, tf.TensorSpec], padding: Padding) -> Identities:
    """A sequence is the same example however far it was padded. Sequences come in batches of one."""
    sequences = [name for name, spec in specs.items() if is_sequence(spec)]
    stripped = ({**one, **{name: padding.stripped(name, one[name][0])[None] for name in sequences}} for one in batches)
    return census.take(stripped).identities


def sequences(examples: tf.data.Dataset, title: str) -> dict[str, list[np.ndarray]]:
    """Returns the first examples' values of each feature whose length varies."""
    names = [name for name, spec in examples.element_spec.items() if is_sequence(spec)]
    with internals.global_seed(1), _explained(title):
        sample = list(batched(examples.take(SAMPLE))) if names else []
    return {name: [one[name][0] for one in sample] for name in names}


@contextlib.contextmanager
def _explained(title: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise UsageError(f"{title} fails while it is read: {cause(error)}") from None


def _hash(example: Features) -> tf.Tensor:
    parts = tf.concat([tf.fingerprint(tf.reshape(example[name], [1, -1])) for name in sorted(example)], axis=1)
    return tf.bitcast(tf.fingerprint(parts)[0], tf.int64)
