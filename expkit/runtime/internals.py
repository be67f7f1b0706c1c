"""Every use of a private name of TensorFlow, Keras or TFDS, each with the reason why no public one serves.

Any release of those libraries may change these names. So pyproject.toml caps their versions, and
tests/runtime/test_internals.py checks what each function here relies on.
"""

import collections
import contextlib
import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.eager import context, record
from tensorflow.python.framework import config, kernels, ops
from tensorflow.python.ops import control_flow_util, gen_nn_ops
from tensorflow.python.util import _pywrap_util_port, _pywrap_utils

from expkit.runtime import process_state

_KERAS_NAME_COUNTS = "object_name_uids"
_KERAS_RANDOM_STATE = ("global_random_seed", "global_seed_generator")
_KERAS_BOOKKEEPING = re.compile(
    r"_(tracker|\w*nodes\w*|operations_by_depth|loss_ids|auto_config|call_signature\w*|self_\w+)"
)
_group_keys = itertools.count(1000, 1000)


def preserve_global_state() -> None:
    """Has the global seeds of TensorFlow and Keras, and op determinism, put back at the end of the run.

    The public API can set each of them, but cannot read them back.
    """
    for name in ("_seed", "_rng"):  # Each eager random op draws its own seed from the second.
        process_state.preserve(context.context(), name)
    for name in _KERAS_RANDOM_STATE:
        process_state.preserve(global_state.GLOBAL_STATE_TRACKER, name)
    process_state.on_exit(set_op_determinism, config.is_op_determinism_enabled())


@contextlib.contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seeds Python, NumPy, TensorFlow and Keras within the block. Their generators go on afterwards as they were."""
    with process_state.restored():
        process_state.preserve_generators()
        preserve_global_state()
        keras.utils.set_random_seed(seed)
        yield


def keep_kernels_when_seeding() -> None:
    """Until the run ends, setting the global seed does not make TensorFlow optimise every graph again.

    It does that to reset the kernels of stateful random ops, so this is only for code that has none.
    """

    def set_seed(own: Any, seed: int | None) -> None:
        own._seed, own._rng = seed, random.Random(seed)

    process_state.set_attribute(context.Context, "_set_global_seed", set_seed)


def set_op_determinism(enabled: bool) -> None:
    """The public API can only turn it on."""
    if enabled:
        config.enable_op_determinism()
    else:
        config.disable_op_determinism()


def is_op_determinism_enabled() -> bool:
    return config.is_op_determinism_enabled()


def has_computed() -> bool:
    """Whether TensorFlow has set up its devices, after which it cannot join other workers."""
    current = context.context_safe()
    return bool(current and current._initialized)


def runtime_started() -> bool:
    """Whether TensorFlow has looked for devices or run an op. Every public way of asking would start it."""
    current = context.context_safe()
    return bool(current and (current._initialized or current._physical_devices))


def uses_onednn() -> bool:
    """TF_ENABLE_ONEDNN_OPTS does not tell: TensorFlow reads it once, and its default depends on the processor."""
    return _pywrap_util_port.IsMklEnabled()


def onednn_takes_bfloat16() -> bool:
    """Otherwise TensorFlow falls back to far slower kernels, and says so only in its log."""
    return uses_onednn() and _pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(tf.bfloat16)


def in_xla() -> bool:
    """Whether the graph that is being traced will be compiled by XLA."""
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_differentiated(tensor: tf.Tensor) -> bool:
    """Whether a gradient tape is recording what is computed from `tensor`."""
    return record.should_record_backprop([tensor])


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies AutoGraph on each call, also inside a `tf.function` that has turned it off.

    The public `tf.autograph.to_graph` takes neither bound methods nor callable objects in that way.
    """
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph_api.convert(recursive=True, user_requested=False, conversion_ctx=enabled)(function)


def exempt_from_autograph(package: str) -> None:
    """Keeps AutoGraph out of a package until the run ends. The public `do_not_convert` takes single functions."""
    rules = (autograph_config.DoNotConvert(package), *autograph_config.CONVERSION_RULES)
    process_state.set_attribute(autograph_config, "CONVERSION_RULES", rules)


def set_cpu_replica_options(options: tf.data.Options) -> None:
    """Gives `options` to the dataset that TensorFlow makes for each CPU replica, until the run ends.

    The options of the input pipeline do not reach those datasets.
    """
    create = multi_device_iterator_ops._create_device_dataset

    def create_with_options(*arguments: Any) -> tf.data.Dataset:
        dataset = create(*arguments)
        return dataset.with_options(options) if "CPU" in dataset._variant_tensor.device else dataset

    process_state.set_attribute(multi_device_iterator_ops, "_create_device_dataset", create_with_options)


def replace_gradient(op_type: str, replace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Gives an op the gradient function `replace(its own)` until the run ends.

    The public `gradient_override_map` does not reach a `GradientTape`.
    """
    entries = ops._gradient_registry._registry
    original = entries[op_type]
    process_state.on_exit(entries.__setitem__, op_type, original)
    entries[op_type] = {**original, "type": replace(original["type"])}


def replace_conv2d(replace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Has `replace(TensorFlow's function)` make every `Conv2D` op until the run ends, for all layers and `tf.nn`."""
    process_state.set_attribute(gen_nn_ops, "conv2d", replace(gen_nn_ops.conv2d))


def conv2d(*inputs: tf.Tensor, **settings: Any) -> tf.Tensor:
    """Takes the arguments of the public `tf.raw_ops.Conv2D`, which `replace_conv2d` does not reach."""
    return gen_nn_ops.conv2d(*inputs, **settings)


def needs_gradient(op: Any, index: int) -> bool:
    """Whether the tape that calls a gradient function has a use for the gradient of that input of `op`."""
    return index not in (getattr(op, "skip_input_indices", None) or ())


def replace_moments(layer: keras.layers.BatchNormalization, moments: Callable[..., Any]) -> None:
    """Has the layer call `moments(inputs, mask)` for its batch statistics until the run ends."""
    process_state.set_attribute(layer, "_moments", moments)


def registered_kernels(op_type: str) -> list[Any]:
    """Returns the `KernelDef`s of an op for all devices, present or not. XLA's appear after its first compilation."""
    return list(kernels.get_registered_kernels_for_op(op_type).kernel)


def mirrored_strategy(devices: Sequence[str]) -> tf.distribute.MirroredStrategy:
    """Returns a `MirroredStrategy` whose collectives have keys of their own.

    Every strategy numbers them from the same start, and the runtime refuses a key that once had another shape or group.
    """
    strategy = tf.distribute.MirroredStrategy.__new__(tf.distribute.MirroredStrategy)
    strategy._collective_key_base = next(_group_keys)
    tf.distribute.MirroredStrategy.__init__(strategy, devices)
    return strategy


def abort_collectives(reason: str) -> None:
    """Makes this process's running and later collective ops raise `DeadlineExceededError`. Any thread may call it.

    The public API can only give each op a timeout of its own.
    """
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, reason)


def keep_tfds_offline() -> None:
    """Keeps TFDS away from its cloud bucket until the run ends. It has no public switch for that."""
    from tensorflow_datasets.core.utils import gcs_utils  # Late, since importing TFDS takes seconds.

    process_state.set_attribute(gcs_utils, "_is_gcs_disabled", True)


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Numbers unnamed layers from the start. The public `clear_session` would also reset a notebook's own state."""
    previous = global_state.get_global_attribute(_KERAS_NAME_COUNTS)
    global_state.set_global_attribute(_KERAS_NAME_COUNTS, collections.defaultdict(int))
    try:
        yield
    finally:
        global_state.set_global_attribute(_KERAS_NAME_COUNTS, previous)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns `model` and every layer in it, at any depth. The public `layers` stops at a layer that is no model."""
    return model._flatten_layers()


def set_path(variable: keras.Variable, path: str) -> None:
    """The public `path` is read-only, and is derived from the name scope in which a variable is made."""
    variable._path = path


def move_into(variable: keras.Variable, other: keras.Variable) -> None:
    """Has `variable` keep its value in the memory of `other` from now on, where the graphs of that one find it."""
    other.value.assign(variable.value)
    variable._value = other.value


def own_attributes(operation: Any) -> dict[str, Any]:
    """Returns the attributes of a layer or a Keras metric, without the bookkeeping that holds ids of objects."""
    return {name: value for name, value in vars(operation).items() if not _KERAS_BOOKKEEPING.fullmatch(name)}


def variable_index(optimizer: keras.optimizers.Optimizer, variable: tf.Variable) -> int:
    """Returns the place of `variable` among those that `optimizer` was built for, as Keras's own optimizers do."""
    return optimizer._get_variable_index(variable)


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly inside `layer`. The public `layers` exists for models alone."""
    return layer._flatten_layers(include_self=False, recursive=False)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that `layer` made itself. The public `weights` includes those of its inner layers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def clear_added_losses(model: keras.Layer) -> None:
    """Forgets what `add_loss` has collected. Keras does so only for the layer that is called."""
    model._clear_losses()


def take_over_decay(optimizer: keras.optimizers.Optimizer, variable: keras.Variable) -> bool:
    """Stops a built optimizer from decaying `variable`, and returns whether it would have.

    The public `exclude_from_weight_decay` must come before `build`, and replaces the optimizer's own exclusions.
    """
    decays = optimizer._use_weight_decay(variable)
    optimizer._weight_decay_by_var_key[optimizer._var_key(variable)] = False
    return decays


def keras_mask(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask that a layer or a loss has attached to its result."""
    return masking.get_keras_mask(tensor)


def metric_rises(metric: keras.metrics.Metric) -> bool | None:
    """Whether higher values of a Keras metric are better, or None if it does not say."""
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))
