"""The number by which each key's raw values are divided."""

from collections.abc import Mapping

import tensorflow as tf

from expkit.errors import UsageError, suggest

_SENTINEL = {"s1_": 65535.0, "s2_": 10000.0, "dem": 10000.0}


def resolve(specs: Mapping[str, tf.TensorSpec], given: Mapping[str, float]) -> dict[str, float]:
    """Returns each key's scale: that of its longest prefix in `given`, or else decloud's."""
    scales, used = {}, set()
    for key, spec in specs.items():
        if prefix := _longest_prefix(key, given):
            scales[key] = given[prefix]
            used.add(prefix)
        # Floats and bytes may have been scaled already, and dividing them again would add tens of dB to the PSNR.
        elif (prefix := _longest_prefix(key, _SENTINEL)) and spec.dtype.is_integer and spec.dtype.size > 1:
            scales[key] = _SENTINEL[prefix]
        else:
            raise UsageError(
                f"task.restoration.scales needs the number that brings {key!r} ({spec.dtype.name}) to about [0, 1], "
                f"as in {{{key!r}: 255}}. Give 1 if it is there already."
            )
    for prefix in sorted(given.keys() - used):
        raise UsageError(
            f"task.restoration.scales: {prefix!r} decides the scale of none of the keys in use, which are "
            f"{', '.join(sorted(specs))}.{suggest(prefix, specs)}"
        )
    return scales


def _longest_prefix(key: str, prefixes: Mapping[str, float]) -> str:
    return max(filter(key.startswith, prefixes), key=len, default="")
