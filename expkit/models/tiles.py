"""Helpers for image-to-image networks, which map input tiles to output tiles.

The factory of such a network takes two dicts: the shapes of the available inputs and those of the required outputs,
each [height, width, bands] by name. The model takes a dict of the inputs that it uses, at any tile size, and returns a
dict of float32 outputs.
"""

from collections.abc import Iterable, Mapping, Sequence

import keras

from expkit.errors import UsageError, suggest

Shapes = Mapping[str, Sequence[int]]

ELEVATION = "dem"


def tile_inputs(selector: str, shapes: Shapes, keys: Iterable[str]) -> dict[str, keras.KerasTensor]:
    """Returns a float32 input of any height and width for each of `keys`, which `shapes` must have."""
    inputs = {}
    for key in keys:
        if key not in shapes:
            raise UsageError(f"{selector} needs {key!r}, and its inputs are {sorted(shapes)}.{suggest(key, shapes)}")
        inputs[key] = keras.Input((None, None, shapes[key][2]), dtype="float32", name=key)
    return inputs


def halvings(selector: str, shapes: Shapes, most: int) -> dict[str, int]:
    """Returns, for each tile, how many times the largest tile must be halved to reach its size."""
    height, width = max(tuple(shape[:2]) for shape in shapes.values())
    levels = {(height / 2**level, width / 2**level): level for level in range(most + 1)}
    for key, shape in shapes.items():
        if (shape[0], shape[1]) not in levels:
            raise UsageError(
                f"{selector}: {key!r} is {shape[0]}×{shape[1]}. It must be {height}×{width} like the largest tile, or "
                f"that halved up to {most} time(s)."
            )
    return {key: levels[shape[0], shape[1]] for key, shape in shapes.items()}


def joined(tensors: Sequence[keras.KerasTensor], name: str, dtype: str | None = None) -> keras.KerasTensor:
    return keras.layers.Concatenate(dtype=dtype, name=name)(list(tensors)) if len(tensors) > 1 else tensors[0]
