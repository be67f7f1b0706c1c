"""Freezes the first layers of an encoder."""

import keras

from expkit.errors import UsageError, suggest
from expkit.models.wiring import leaves
from expkit.optimizers.groups import BLOCK_NAME
from expkit.vision.pretrained.source import BAND_MIXER


def freeze(encoder: keras.Layer, last: int | str) -> None:
    """Freezes the layers up to and including `last`: a block's number (0 is the stem), a layer's name, or 'all'.

    In Keras, frozen batch normalisation uses its moving statistics and does not update them.
    """
    if last == "all":
        encoder.trainable = False
        return
    layers = [layer for layer in leaves(encoder) if layer.name != BAND_MIXER]  # The mixer has no trained weights.
    blocks = {int(block[1] or 0): i for i, layer in enumerate(layers) if (block := BLOCK_NAME.match(layer.name))}
    names = {layer.name: index for index, layer in enumerate(layers)}
    end = blocks.get(last) if isinstance(last, int) else names.get(last)
    if end is None:
        numbered = f"one of its blocks ({', '.join(map(str, sorted(blocks)))}), " if blocks else ""
        raise UsageError(
            f"task.classification.freeze is {last!r}. For this encoder it can be {numbered}the name of a layer such as "
            f"{layers[len(layers) // 2].name!r}, or 'all'.{suggest(str(last), [*names, 'all'])}"
        )
    if not any(layer.weights for layer in layers[: end + 1]):
        raise UsageError(f"task.classification.freeze = {last!r} has no effect: no layer up to there has weights.")
    for layer in layers[: end + 1]:
        layer.trainable = False
