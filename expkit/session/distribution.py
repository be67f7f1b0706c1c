"""Hands the batches of an input pipeline to a strategy's replicas."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

Batches = Callable[[tf.distribute.InputContext], tf.data.Dataset]


def distribute(strategy: tf.distribute.Strategy, batches: Batches) -> Iterable[Any]:
    """Returns what `strategy.run` takes, from a function that gives one input pipeline's per-replica batches."""
    on_cpu = all("CPU" in device for device in strategy.extended.worker_devices)
    if on_cpu and strategy.num_replicas_in_sync == 1:  # The strategy's own iterator would halve a small model's speed.
        return batches(tf.distribute.InputContext())
    options = tf.distribute.InputOptions(experimental_fetch_to_device=not on_cpu)
    return strategy.distribute_datasets_from_function(batches, options)
