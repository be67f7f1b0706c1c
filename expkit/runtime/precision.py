"""Chooses the floating-point precision for the devices at hand."""

import logging
from collections.abc import Sequence

import tensorflow as tf

from expkit.runtime import internals, machine, process_state

log = logging.getLogger(__name__)

_AMPERE = (8, 0)


def resolve(precision: str, devices: Sequence[str]) -> str:
    """Returns the name of a Keras dtype policy. 'auto' takes the fastest that all of `devices` have hardware for."""
    if precision == "mixed_bfloat16" and "CPU" in devices[0] and not internals.onednn_takes_bfloat16():
        log.warning("On this CPU, convolutions in bfloat16 are many times slower. Set Experiment.precision = 'auto'.")
    if precision != "auto":
        return precision
    specs = [tf.DeviceSpec.from_string(device) for device in devices]
    if all(spec.device_type == "TPU" for spec in specs):
        chosen, reason = "mixed_bfloat16", "a TPU"
    elif all(spec.device_type == "GPU" for spec in specs):
        capability = min(_capabilities(devices))
        chosen = "mixed_bfloat16" if capability >= _AMPERE else "mixed_float16" if capability >= (7, 0) else "float32"
        reason = "compute capability {}.{}".format(*capability)
    elif machine.multiplies_bfloat16() and internals.onednn_takes_bfloat16():
        chosen, reason = "mixed_bfloat16", "a CPU with bfloat16 instructions"
    else:
        chosen, reason = "float32", "a CPU"
    log.info("Precision is %s, for %s.", chosen, reason)
    return chosen


def forbid_tensor_float_32() -> None:
    """Has GPUs multiply float32 at its full precision, until the run ends."""
    switch = tf.config.experimental.enable_tensor_float_32_execution
    process_state.on_exit(switch, tf.config.experimental.tensor_float_32_execution_enabled())
    switch(False)


def uses_tensor_float_32(devices: Sequence[str]) -> bool:
    """Whether float32 matrix products and convolutions on one of `devices` keep only 10 bits of mantissa."""
    is_allowed = tf.config.experimental.tensor_float_32_execution_enabled()
    return is_allowed and any(capability >= _AMPERE for capability in _capabilities(devices))


def _capabilities(devices: Sequence[str]) -> list[tuple[int, ...]]:
    """Returns the compute capability of each GPU. One that is only imagined, by `--mode=check`, is an Ampere."""
    gpus = tf.config.get_visible_devices("GPU")
    indices = (spec.device_index for spec in map(tf.DeviceSpec.from_string, devices) if spec.device_type == "GPU")
    return [
        tuple(tf.config.experimental.get_device_details(gpus[index]).get("compute_capability", (0, 0)))
        if index < len(gpus)
        else _AMPERE
        for index in indices
    ]
