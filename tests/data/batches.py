"""Draws global batches as NumPy arrays."""

import numpy as np
import tensorflow as tf

from expkit.data import evaluation_batches, reading, training_batches


def unchanged(example, random, training):
    return example


def train(source, steps, *, seed=0, batch_size=8, first_step=0, workers=1, replicas=1, prepare=unchanged):
    """Returns the rows of `steps` global batches."""

    def pipeline(context):
        options = {"seed": seed, "batch_size": batch_size, "first_step": first_step, "prepare": prepare}
        batches = training_batches(source, context=context, **options)
        assert batches.cardinality() == tf.data.INFINITE_CARDINALITY
        return batches.take(steps * replicas // workers)

    return _rows(source, pipeline, batch_size, workers, replicas)


def evaluate(source, *, batch_size=8, examples=None, workers=1, replicas=1, prepare=unchanged, drain=True):
    """Returns the rows of every global batch, padding included. Without `drain`, never asks for a batch too many."""
    examples = examples or source.info.examples

    def pipeline(context):
        options = {"seed": 0, "batch_size": batch_size, "examples": examples, "prepare": prepare}
        batches = evaluation_batches(source, context=context, **options)
        return batches if drain else batches.take(-(-examples // batch_size) * replicas // workers)

    return _rows(source, pipeline, batch_size, workers, replicas)


def _rows(source, pipeline, batch_size, workers, replicas):
    with reading(source):
        datasets = [pipeline(tf.distribute.InputContext(workers, worker, replicas)) for worker in range(workers)]
        assert all(spec.shape[0] == batch_size // replicas for spec in datasets[0].element_spec.values())
        drawn = [list(dataset.as_numpy_iterator()) for dataset in datasets]
    own = replicas // workers
    ordered = [batch for at in range(0, len(drawn[0]), own) for batches in drawn for batch in batches[at : at + own]]
    return {name: np.concatenate([batch[name] for batch in ordered]) for name in ordered[0]}
