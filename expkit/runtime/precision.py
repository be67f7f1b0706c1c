"""Chooses the floating-point precision for the devices at hand."""

import logging
from collections.abc import Sequence

import tensorflow as tf

log = logging.getLogger(__name__)


def resolve(precision: str, devices: Sequence[str]) -> str:
    """Returns the name of a Keras dtype policy. 'auto' takes the fastest that all of `devices` have hardware for."""
    if precision != "auto":
        return precision
    specs = [tf.DeviceSpec.from_string(device) for device in devices]
    if all(spec.device_type == "TPU" for spec in specs):
        chosen, reason = "mixed_bfloat16", "a TPU"
    elif all(spec.device_type == "GPU" for spec in specs):
        gpus = tf.config.get_visible_devices("GPU")
        details = (tf.config.experimental.get_device_details(gpus[spec.device_index]) for spec in specs)
        capability = min(tuple(detail.get("compute_capability", (0, 0))) for detail in details)
        chosen = "mixed_bfloat16" if capability >= (8, 0) else "mixed_float16" if capability >= (7, 0) else "float32"
        reason = "compute capability {}.{}".format(*capability)
    else:
        chosen, reason = "float32", "a CPU"
    log.info("Precision is %s, for %s.", chosen, reason)
    return chosen
