"""Every change that expkit makes to TensorFlow or to a model's layers.

Each lasts until the run ends. `Experiment.patches` names those that are applied:

- 'autograph': AutoGraph skips expkit's own code, which has no Python control flow on tensors. Rewriting it would add
  seconds to every start.
- 'replica_iterators': the iterators of CPU replicas run without an autotuner. Closing an iterator waits for the
  autotuner's thread, which can sleep for up to a minute.
- 'fused_batch_norm': see `fused_norm`.
- 'onednn_convolutions': see `onednn`.
- 'packed_batch_norm': see `batch_norm`.
- 'max_pool_gradient': see `max_pool`.
- 'kernel_gradient': see `conv_gradients` and `kernel_gradient`.
- 'fused_bfloat16_norm': extends 'fused_batch_norm' to mixed bfloat16.
"""

from collections.abc import Collection
from typing import Literal, get_args

import keras
import tensorflow as tf

from expkit.runtime import conv_gradients, fused_norm, internals, max_pool, onednn, process_state

Patch = Literal[
    "autograph",
    "replica_iterators",
    "fused_batch_norm",
    "onednn_convolutions",
    "packed_batch_norm",
    "max_pool_gradient",
    "kernel_gradient",
    "fused_bfloat16_norm",
]
ALL_PATCHES: tuple[Patch, ...] = get_args(Patch)


def apply_to_tensorflow(chosen: Collection[Patch]) -> None:
    if "autograph" in chosen:
        internals.exempt_from_autograph("expkit")
    if "replica_iterators" in chosen:
        options = tf.data.Options()
        options.autotune.enabled = False
        internals.set_cpu_replica_options(options)
    if "max_pool_gradient" in chosen:
        max_pool.use_compilable_gradient()
    if "onednn_convolutions" in chosen:
        onednn.convolve_single_images_as_volumes()
    if "kernel_gradient" in chosen:
        conv_gradients.use_fast_gradients()


def apply_to_layers(model: keras.Model, chosen: Collection[Patch]) -> None:
    for layer in internals.all_layers(model):
        if "fused_batch_norm" in chosen:
            process_state.preserve(layer, "call")
            fused_norm.fuse(layer, in_bfloat16="fused_bfloat16_norm" in chosen)
        if "onednn_convolutions" in chosen:
            process_state.preserve(layer, "convolution_op")
            onednn.mend(layer)
