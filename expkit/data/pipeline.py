"""Turns a source into the batches of one input pipeline, for `strategy.distribute_datasets_from_function`.

`training_batches` and `evaluation_batches` yield one batch for each of the pipeline's replicas in turn. With `b`
examples per replica, replica `r` gets rows `[r * b, (r + 1) * b)` of the global batch. Iterate inside
`faults.reading(source)`, so that data errors are raised as `UsageError`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from expkit.data.padding import Padding, vary
from expkit.data.source import Features, Source, untuned
from expkit.errors import UsageError
from expkit.randomness import Purpose, Random, fold
from expkit.runtime import machine

Prepare = Callable[[Features, Random, bool], Features]

# The feature of an exact batch that says which rows are examples, bool [batch]. The others only even out the replicas.
IS_EXAMPLE = "expkit:is_example"

_STEPS_AHEAD = 4
_SHAPE = "expkit:shape:"


class Batching(NamedTuple):
    """How a task takes the examples of one data set. The default is batches that all have one shape.

    Attributes:
        padding: Brings the examples of a training batch to the size of the largest.
        exact: Whether to evaluate examples as they are. A batch then ends wherever their shape changes, is not filled
            up to the batch size, and has the feature `IS_EXAMPLE`.
    """

    padding: Padding | None = None
    exact: bool = False


def training_batches(
    source: Source,
    *,
    seed: int,
    batch_size: int,
    first_step: int,
    context: tf.distribute.InputContext,
    prepare: Prepare,
    padding: Padding | None = None,
) -> tf.data.Dataset:
    """Returns endless batches from `first_step` on. The global batch at a step depends only on the seed and the step.

    A batch can span an epoch boundary, and each epoch contains every example once. With `padding`, the examples
    of each global batch are padded to its largest, whatever the number of replicas.
    """
    _require_examples(source)
    start = first_step * batch_size
    key = fold(seed, Purpose.TRAINING_INPUT)

    def prepare_at(example: Features, row: tf.Tensor) -> Features:
        return prepare(example, Random(key, (start + row)[None]), True)

    references = source.shuffled(fold(seed, Purpose.ORDER), start, batch_size)
    # With a known infinite cardinality, workers skip the check at every step of whether all of them still have data.
    references = references.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    if padding and vary((examples := _prepared(source, references, prepare_at)).element_spec):
        batches = _shares(padding.batches(examples, batch_size), context, batch_size)
        return batches.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return _load(source, references, batch_size, context, prepare_at)


def evaluation_batches(
    source: Source,
    *,
    seed: int,
    batch_size: int,
    context: tf.distribute.InputContext,
    prepare: Prepare,
    examples: int,
    exact: bool = False,
) -> tf.data.Dataset:
    """Returns the first `examples` examples in a fixed order, padded to full global batches with copies of the last.

    `Batching` explains `exact`.
    """
    _require_examples(source)
    if not 0 < examples <= source.info.examples:
        raise UsageError(f"Cannot evaluate {examples} examples of a data set that has {source.info.examples}.")
    key = fold(seed, Purpose.EVALUATION_INPUT)

    def prepare_at(example: Features, row: tf.Tensor) -> Features:
        return prepare(example, Random(key, tf.minimum(row, examples - 1)[None]), False)

    def pad(references: Any) -> Any:
        return tf.nest.map_structure(
            lambda part: tf.gather(part, tf.minimum(tf.range(batch_size), tf.shape(part)[0] - 1)), references
        )

    if exact:
        prepared = _prepared(source, source.ordered(examples, batch_size), prepare_at)
        return _shares(_exact_batches(prepared, batch_size, context.num_replicas_in_sync), context, None)
    return _load(source, source.ordered(examples, batch_size).map(pad), batch_size, context, prepare_at)


def has_one_shape(example: Features) -> bool:
    """Whether the example that `Task.prepare` is traced with stands for examples that can be batched as they are.

    It is False for concrete values, whose shapes say nothing about the other examples.
    """
    return all(tf.is_symbolic_tensor(value) and value.shape.is_fully_defined() for value in example.values())


def _needs_no_preparation(source: Source, prepare_at: Callable[[Features, tf.Tensor], Features]) -> bool:
    """Whether the examples have one shape, and `prepare_at` returns them unchanged and has no side effect."""
    is_unchanged, specs = False, source.info.features

    def compare(example: Features, row: tf.Tensor) -> None:
        nonlocal is_unchanged
        prepared = prepare_at(dict(example), row)
        is_unchanged = prepared.keys() == example.keys() and all(prepared[name] is example[name] for name in example)

    if not all(spec.shape.is_fully_defined() for spec in specs.values()):
        return False
    traced = tf.function(compare, autograph=False).get_concrete_function(specs, tf.TensorSpec([], tf.int64))
    return is_unchanged and not traced.graph.control_outputs


def _require_examples(source: Source) -> None:
    if source.info.examples < 1:
        raise UsageError(f"The data set {type(source).__name__} has no examples.")


def _load(
    source: Source,
    references: tf.data.Dataset,
    batch_size: int,
    context: tf.distribute.InputContext,
    prepare_at: Callable[[Features, tf.Tensor], Features],
) -> tf.data.Dataset:
    """Loads this pipeline's rows of each global batch.

    `prepare_at` receives an example and its position in the concatenation of all global batches.
    """
    replicas = context.num_replicas_in_sync
    if batch_size % replicas:
        raise UsageError(f"A batch of {batch_size} cannot be divided among {replicas} replicas.")
    per_replica = batch_size // replicas
    own_rows = batch_size // context.num_input_pipelines
    first_row = own_rows * context.input_pipeline_id

    def shares(batch: tf.Tensor) -> tf.Tensor:
        own = batch[first_row : first_row + own_rows]
        return tf.reshape(own, [own_rows // per_replica, per_replica, *batch.shape[1:]])

    if replicas > 1:
        references = references.map(lambda batch: tf.nest.map_structure(shares, batch)).unbatch()

    def load_and_prepare(count: tf.Tensor, reference: tf.Tensor) -> Features:
        return prepare_at(source.load(reference), count // own_rows * batch_size + first_row + count % own_rows)

    if loads_batches := _needs_no_preparation(source, prepare_at):
        batches = source.load_batches(references, per_replica)
    else:
        numbered = references.unbatch().enumerate()
        examples = numbered.map(load_and_prepare, num_parallel_calls=machine.cores(), deterministic=True)
        batches = examples.batch(per_replica, drop_remainder=True)
    _require_fixed_shapes(batches.element_spec)
    return untuned(
        batches if source.only_copies and loads_batches else _ahead(batches, _STEPS_AHEAD * own_rows // per_replica)
    )


def _prepared(
    source: Source, references: tf.data.Dataset, prepare_at: Callable[[Features, tf.Tensor], Features]
) -> tf.data.Dataset:
    """Loads the examples of all replicas, for batches whose shape depends on them all."""
    numbered = references.unbatch().enumerate()
    return numbered.map(lambda row, reference: prepare_at(source.load(reference), row), machine.cores(), True)


def _exact_batches(examples: tf.data.Dataset, batch_size: int, replicas: int) -> tf.data.Dataset:
    """Returns global batches of at most `batch_size` consecutive examples of one shape, and some copies of the last."""
    specs = examples.element_spec
    varying = [name for name, spec in specs.items() if not spec.shape.is_fully_defined()]

    def with_shapes(example: Features) -> Features:
        return example | {_SHAPE + name: tf.shape(example[name]) for name in varying}

    def divide(block: Features) -> tf.data.Dataset:
        count = tf.shape(block[next(iter(specs))])[0]
        shapes = tf.concat([tf.zeros([count, 1], tf.int32), *(block[_SHAPE + name] for name in varying)], axis=1)
        changes = tf.cast(tf.where(tf.reduce_any(shapes[1:] != shapes[:-1], axis=1))[:, 0], tf.int32) + 1

        def cut(start: tf.Tensor, stop: tf.Tensor) -> Features:
            rows = start + tf.range((stop - start + replicas - 1) // replicas * replicas)
            batch = {name: tf.gather(block[name], tf.minimum(rows, stop - 1)) for name in specs}
            for name in varying:
                size = tf.concat([[-1], block[_SHAPE + name][start]], 0)
                batch[name] = tf.ensure_shape(tf.slice(batch[name], 0 * size, size), [None, *specs[name].shape])
            return batch | {IS_EXAMPLE: rows < stop}

        bounds = tf.concat([[0], changes], 0), tf.concat([changes, [count]], 0)
        return tf.data.Dataset.from_tensor_slices(bounds).map(cut)

    return examples.map(with_shapes).padded_batch(batch_size).flat_map(divide)


def _shares(batches: tf.data.Dataset, context: tf.distribute.InputContext, batch_size: int | None) -> tf.data.Dataset:
    """Divides global batches, whose size may be unknown, among this pipeline's replicas."""
    replicas = context.num_replicas_in_sync
    own = replicas // context.num_input_pipelines
    first = own * context.input_pipeline_id

    def divide(values: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(values)
        parts = tf.reshape(values, tf.concat([[replicas, shape[0] // replicas], shape[1:]], 0))[first : first + own]
        return tf.ensure_shape(parts, [own, batch_size and batch_size // replicas, *values.shape[1:]])

    return untuned(
        _ahead(batches.map(lambda batch: tf.nest.map_structure(divide, batch)).unbatch(), _STEPS_AHEAD * own)
    )


def _ahead(batches: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Prefetches `count` batches with a parallel identity map.

    `Dataset.prefetch` is avoided because it logs "SEVERE STARVATION" whenever a batch has waited in the buffer for
    long, as happens during an evaluation.
    """
    options = tf.data.Options()
    options.experimental_optimization.noop_elimination = False
    return batches.map(lambda batch: batch, num_parallel_calls=count, deterministic=True).with_options(options)


def _require_fixed_shapes(specs: dict[str, tf.TensorSpec]) -> None:
    for name, spec in specs.items():
        if not spec.shape.is_fully_defined():
            raise UsageError(
                f"The feature {name!r} has shape {spec.shape[1:]}, so examples may differ in size and cannot be "
                "batched. Set the task's image size if it has one. In a task of your own, crop, pad or resize in "
                "`prepare`, and state the resulting shape with `tf.ensure_shape` if TensorFlow cannot infer it. For "
                "task.supervised, use `padded_batch` in the pipeline, or mask the padding in the model with "
                "Embedding(mask_zero=True) or Masking."
            )
