"""The number by which each key's raw values are divided."""

from collections.abc import Mapping

import tensorflow as tf

from expkit.errors import UsageError, suggest

_SENTINEL = {"s1_": 65535.0, "s2_": 10000.0, "dem": 10000.0}


def resolve(specs: Mapping[str, tf.TensorSpec], given: Mapping[str, float]) -> dict[str, float]:
    """Returns each key's scale: the value for its longest prefix in `given`, or else decloud's default."""
    scales, used = {}, set()
    for key, spec in specs.items():
        if prefix := _longest_prefix(key, given):
            scales[key] = given[prefix]
            used.add(prefix)
        # Float and 8-bit data get no default. They may be scaled already, and dividing again would inflate the PSNR by
        # tens of dB.
        elif (prefix := _longest_prefix(key, _SENTINEL)) and spec.dtype.is_integer and spec.dtype.size > 1:
            scales[key] = _SENTINEL[prefix]
        else:
            raise UsageError(
                f"task.restoration.scales needs the number that brings {key!r} ({spec.dtype.name}) to about [0, 1], "
                f"as in {{{key!r}: 255}}. Give 1 if it is there already."
            )
    if unused := given.keys() - used:
        prefix = min(unused)
        raise UsageError(
            f"task.restoration.scales: {prefix!r} decides the scale of none of the keys in use, which are "
            f"{', '.join(sorted(specs))}.{suggest(prefix, specs)}"
        )
    return scales


def _longest_prefix(key: str, prefixes: Mapping[str, float]) -> str:
    return max(filter(key.startswith, prefixes), key=len, default="")
