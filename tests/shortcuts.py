"""Turns off work that a run of a few steps never earns back, which saves a third of its time.

None of that work is expkit's own. A test that is marked `real_defaults` takes no shortcut, in the commands that it
starts either. The tests of kernels and of stored bits have that mark, and so has a run of each method.
"""

import contextlib
import os

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.util import tf_stack

_EXTRACT_STACK, _FSYNC = tf_stack.extract_stack, os.fsync
_SET_OPS_AS_FUNCTIONS = pywrap_tfe.TFE_ContextOptionsSetRunEagerOpAsFunction
_MUTATION_LOCK = tf.Graph._mutation_lock
_ONE_STACK = tf_stack.extract_stack()  # XLA crashes on an empty one.

are_taken = False


def switch(on):
    """Takes the shortcuts from now on, or stops doing so. It does not start TensorFlow's runtime."""
    global are_taken
    if on == are_taken:
        return
    are_taken = on
    # Grappler takes longer to optimise a graph than a test runs it. Without it, results can round differently.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": on})
    # Each traced op records the Python stack, so that its failure can name the line that made it.
    tf_stack.extract_stack = (lambda stacklevel=1: _ONE_STACK) if on else _EXTRACT_STACK
    # Each traced op takes a lock, which only keeps a graph from changing while a session of TensorFlow 1 runs it.
    tf.Graph._mutation_lock = contextlib.nullcontext if on else _MUTATION_LOCK
    # Each kind of eager op is first wrapped in a graph, and again after every change of the global seed.
    pywrap_tfe.TFE_ContextOptionsSetRunEagerOpAsFunction = lambda options, _: _SET_OPS_AS_FUNCTIONS(options, not on)
    if handle := context.context()._context_handle:
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(handle, not on)
        pywrap_tfe.TFE_ContextClearCaches(handle)
    # Only a loss of power needs it: what a killed process has written is kept without.
    os.fsync = (lambda descriptor: None) if on else _FSYNC
