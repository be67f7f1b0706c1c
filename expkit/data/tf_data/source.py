"""`dataset.from_tf_data`: a function that returns a `tf.data.Dataset`."""

import collections
import dataclasses
import functools
import logging
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.identities import Identities
from expkit.data.padding import Padding, infer, vary
from expkit.data.parts import Selection
from expkit.data.source import DataInfo, Features, Source, batches_of
from expkit.data.tf_data import elements, survey
from expkit.errors import UsageError, suggest
from expkit.parameters import PositiveInt
from expkit.registry import register
from expkit.runtime import internals

log = logging.getLogger(__name__)

_WORTH_MENTIONING = 100_000
# How far a pipeline is read in advance to learn what training will see, unless two epochs are longer.
_MOST_FORESEEN = 100_000


@register("dataset")
def from_tf_data(
    function: Callable[..., Any],
    examples: PositiveInt | None = None,
    class_names: Sequence[str] = (),
    batched: bool | None = None,
    cache: bool = False,
    padding: Mapping[str, float | str] | None = None,
) -> Source:
    """A `tf.data` pipeline of your own, with the elements that `model.fit` takes.

    Args:
        function: Returns the `tf.data.Dataset`. It is called several times, and must build a new pipeline each time.
        examples: The number of examples in an epoch, which an endless pipeline needs. None counts them in a pass that
            also fingerprints them. With a number, a change to the first epoch is noticed.
        class_names: The class names in index order. The default is the dataset's attribute `class_names`, if any.
        batched: Whether the elements are batches, which are then regrouped to `Experiment.batch_size`. None infers it
            from their shapes.
        cache: Whether to keep one pass in memory, random augmentation included. Each epoch is then a full permutation,
            and a resume reads nothing again.
        padding: The value that pads a feature of varying length, by the feature's name. The default is the value that
            the first 512 examples show, or else 0.
    """
    pipeline = _Pipeline(function, examples, class_names, batched, padding)
    return _InMemory(pipeline, np.ones(pipeline.info.examples, bool)) if cache else pipeline


class _InMemory(Selection):
    """One pass of a pipeline, which need not be the pass that counted it."""

    def identities(self) -> Identities:
        return survey.identify(batches_of(self, self.info.examples), self.info.features, self.padding() or Padding())

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        return self.info.facts


class _Pipeline(Source):
    """A user's pipeline as a source. Its references are the examples themselves, in the pipeline's own order.

    The pipeline is built anew for every use and always under one seed, so that its shuffles and random ops start from
    the same state in every process.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        examples: int | None,
        class_names: Sequence[str],
        batched: bool | None,
        padding: Mapping[str, float | str] | None,
    ) -> None:
        self._function, self._class_names, self._batched = function, tuple(class_names), batched
        self._title = getattr(function, "__name__", repr(function))
        # The run has seeded Python's generator. Its state is left alone, so that all splits get the same seed and a
        # random division into splits agrees between them.
        generator = random.Random()
        generator.setstate(random.getstate())
        self._seed = generator.getrandbits(31)

        own = self._build(self._seed)
        size = int(own.cardinality())
        if size == tf.data.INFINITE_CARDINALITY and not examples:
            raise UsageError(f"{self._title} never ends. Set dataset.from_tf_data.examples, or leave out its repeat().")
        if size >= 0 and examples not in (None, size):
            raise UsageError(f"dataset.from_tf_data.examples is {examples}, but {self._title} has {size}.")
        self._is_counted = not examples
        self._may_be_longer = bool(examples) and size < 0
        self._padding = self._find_padding(padding or {})
        first, second = self._read(own, survey.SAMPLE, 1), self._read(own, survey.SAMPLE, 2)
        if not first.hashes.size:
            raise UsageError(f"{self._title} gives no examples.")
        self._repeats = first.starts_like(second)
        self._is_deterministic = first.starts_like(self._read(self._build(self._seed), survey.SAMPLE, 3))
        if not self._is_deterministic:
            log.warning(
                "%s is not deterministic: built twice with one seed, it gave different examples. The run cannot be "
                "repeated or resumed exactly, and a change to the data goes unnoticed. Draw random numbers with "
                "TensorFlow ops, or from a seeded generator that is made inside the function.",
                self._title,
            )
        if not examples:
            log.info("Reading %s once, to count and fingerprint its examples.", self._title)
        self._second, self._pass = second, None
        # Under one seed for all runs, so that those of a sweep over seeds agree that their data is the same.
        common = self._read(self._build(0), survey.SAMPLE, 1)
        if not examples:
            self._pass = self._read(self._build(self._seed), None, 1)
            size = len(self._pass.hashes)
        if self._pass and len(common.hashes) == survey.SAMPLE:
            if common.is_among(self._pass):  # The seed decides only the order, so one pass serves both purposes.
                rest = collections.Counter(self._pass.hashes.tolist()) - collections.Counter(common.hashes.tolist())
                common = common._replace(hashes=np.append(common.hashes, np.fromiter(rest.elements(), np.int64)))
            else:
                common = self._read(self._build(0), None, 1)
        fingerprint = common.fingerprint if self._is_deterministic else ""
        self.info = DataInfo(examples or size, dict(own.element_spec), self._class_names, fingerprint)

    def checksum(self) -> str:
        return self._checksum

    @functools.cached_property
    def _checksum(self) -> str:
        if self._is_counted or not self._is_deterministic or self.info.examples <= survey.SAMPLE:
            return self.info.fingerprint
        return self._read(self._build(0), self.info.examples, 1).fingerprint

    def shuffled(self, key: tf.Tensor, start: int, batch_size: int) -> tf.data.Dataset:
        if self._repeats and not start:
            log.info("%s gives its examples in one order. Shuffle in it, or set cache = True.", self._title)
        if self._repeats and start > 3 * self.info.examples and (length := self._period()):
            start %= length
        if not self._is_deterministic and start:
            log.warning("%s is not deterministic, so it starts again from its beginning.", self._title)
            start = 0
        if start > _WORTH_MENTIONING:
            log.info("Reading past the first %s examples of %s, to resume exactly.", f"{start:,}", self._title)
        return self._packed(self._build(self._seed).repeat().skip(start)).batch(batch_size, drop_remainder=True)

    def ordered(self, examples: int, batch_size: int) -> tf.data.Dataset:
        if self._pass and len(self._pass.hashes) < examples:
            raise UsageError(self._shortfall(self._pass))
        first = self._build(self._seed).take(examples).apply(tf.data.experimental.assert_cardinality(examples))
        batches = self._packed(first).batch(batch_size)
        # Every evaluation must see the same examples, also after a resume.
        return batches if self._repeats and self._is_deterministic else batches.cache()

    def load(self, reference: Any) -> Features:
        return {
            name: reference[name]
            if spec.shape.is_fully_defined()
            else tf.ensure_shape(tf.io.parse_tensor(reference[name], spec.dtype), spec.shape)
            for name, spec in self.info.features.items()
        }

    def load_batches(self, references: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        specs = self.info.features
        return references.map(
            lambda batch: {name: tf.ensure_shape(batch[name], [batch_size, *specs[name].shape]) for name in specs}
        )

    def labels(self) -> np.ndarray:
        self._require_one_order()
        return super().labels()

    def example_groups(self) -> Sequence[Hashable] | None:
        self._require_one_order()
        return super().example_groups()

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        if len(rows) < self.info.examples:
            self._require_one_order()
        return self.info.facts

    def identities(self) -> Identities:
        """Returns the identities from the pass that counted the examples. Without such a pass, it reads one epoch."""
        if self._pass is None:
            self._pass = self._read(self._build(self._seed), self.info.examples, 1)
            if len(self._pass.hashes) < self.info.examples:
                log.warning("%s An epoch therefore repeats some examples.", self._shortfall(self._pass))
        first, second = self._pass.identities, self._second.identities
        assert first is not None and second is not None
        if len(first) < self.info.examples:  # Training repeats the pipeline to fill an epoch.
            first = first.select(np.arange(self.info.examples) % len(first))
        return dataclasses.replace(first, later=np.setdiff1d(second.contents, first.contents))

    def further_identities(self, drawn: int) -> tuple[Identities | None, bool]:
        """Training does not stop at `examples`, so this reads as far as training will, or up to a limit."""
        epoch = self.info.examples
        # In a pipeline that is not deterministic, training may begin with other examples than this pass does.
        wanted = max(drawn, survey.SAMPLE) if self._is_deterministic else max(drawn, survey.SAMPLE, 2 * epoch)
        if not self._may_be_longer or wanted <= epoch:
            return None, True
        limit = min(wanted, max(2 * epoch, _MOST_FORESEEN))
        found = self._read(self._build(self._seed), limit, 1).identities
        assert found is not None
        if epoch < len(found) < limit:
            log.warning(
                "dataset.from_tf_data.examples is %d, but %s has %d. Training uses them all.",
                *(epoch, self._title, len(found)),
            )
        only_repeats = np.isin(found.contents[-(limit // 4) :], found.contents[: -(limit // 4)]).all()
        is_complete = bool(len(found) < limit or (limit >= drawn and self._is_deterministic) or only_repeats)
        if not is_complete:
            log.warning(
                "%s still gives new examples after %s, so the scores may count examples that training has seen. Give "
                "it an end, and leave out dataset.from_tf_data.examples: expkit repeats it itself.",
                *(self._title, f"{limit:,}"),
            )
        return found, is_complete

    def padding(self) -> Padding | None:
        return self._padding

    def _find_padding(self, given: Mapping[str, float | str]) -> Padding | None:
        examples = self._build(self._seed)
        specs = examples.element_spec
        varying = [name for name, spec in specs.items() if not spec.shape.is_fully_defined()]
        for name, value in given.items():
            if name not in varying:
                raise UsageError(
                    f"dataset.from_tf_data.padding: {self._title} has no feature {name!r} whose length varies."
                    + suggest(name, varying)
                )
            if isinstance(value, str) != (specs[name].dtype == tf.string):
                raise UsageError(
                    f"dataset.from_tf_data.padding: {name!r} is {specs[name].dtype.name}, and {value!r} is not."
                )
        if not (self._has_dense_batches and vary(specs)):
            return Padding(given) if given else None
        found = infer(survey.sequences(examples, self._title))
        return dataclasses.replace(found, values={**found.values, **given})

    def _shortfall(self, found: survey.Pass) -> str:
        return f"dataset.from_tf_data.examples is {self.info.examples}, but {self._title} has {len(found.hashes)}."

    def _require_one_order(self) -> None:
        if not self._is_deterministic:
            raise UsageError(f"{self._title} is not deterministic, so its examples cannot be selected by their place.")

    def _build(self, seed: int) -> tf.data.Dataset:
        with tf.init_scope(), tf.device("CPU:0"), internals.global_seed(seed):
            made = self._function()
            if not isinstance(made, tf.data.Dataset):
                raise UsageError(f"{self._title} must return a tf.data.Dataset, not a {type(made).__name__}.")
            self._class_names = self._class_names or tuple(map(str, getattr(made, "class_names", None) or ()))
            is_batched = elements.is_batched(made.element_spec, self._title, self._batched)
            self._has_dense_batches = is_batched and not elements.is_ragged(made.element_spec)
            if is_batched:
                made = made.unbatch()
            has_classes = bool(self._class_names)
            return made.map(lambda *parts: elements.as_features(parts[0] if len(parts) == 1 else parts, has_classes))

    def _packed(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        """Serialises features whose shape varies, so that references can be batched."""
        varying = {name for name, spec in self.info.features.items() if not spec.shape.is_fully_defined()}
        if not varying:
            return examples
        return examples.map(lambda one: {**one, **{name: tf.io.serialize_tensor(one[name]) for name in varying}})

    def _read(self, examples: tf.data.Dataset, limit: int | None, ambient_seed: int) -> survey.Pass:
        return survey.read(examples, limit, ambient_seed, self._title, self._padding or Padding())

    def _period(self) -> int:
        """Returns the length of a pass if two whole passes are equal, so that a resume may skip them; otherwise 0."""
        length = self.info.examples
        if len(self._read(self._build(self._seed), length + 1, 1).hashes) != length:
            return 0
        twice = self._read(self._build(self._seed).repeat(), 2 * length, 1).hashes
        return length if np.array_equal(twice[:length], twice[length:]) else 0
