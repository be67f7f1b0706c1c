"""Hands the batches of an input pipeline to a strategy's replicas."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops

from expkit.data.source import untuned

Batches = Callable[[tf.distribute.InputContext], tf.data.Dataset]

_device_dataset = multi_device_iterator_ops._create_device_dataset


def distribute(strategy: tf.distribute.Strategy, batches: Batches) -> Iterable[Any]:
    """Returns what `strategy.run` takes, from a function that gives one input pipeline's per-replica batches."""
    on_cpu = all("CPU" in device for device in strategy.extended.worker_devices)
    if on_cpu and strategy.num_replicas_in_sync == 1:  # The strategy's own iterator would halve a small model's speed.
        return batches(tf.distribute.InputContext())
    multi_device_iterator_ops._create_device_dataset = _untuned_on_cpu
    options = tf.distribute.InputOptions(experimental_fetch_to_device=not on_cpu)
    return strategy.distribute_datasets_from_function(batches, options)


def _untuned_on_cpu(*arguments: Any) -> tf.data.Dataset:
    """No option reaches the dataset that TensorFlow makes for each replica. Other devices are left as they are."""
    dataset = _device_dataset(*arguments)
    return untuned(dataset) if "CPU" in dataset._variant_tensor.device else dataset
