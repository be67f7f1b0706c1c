"""The residual network of Meraner, Ebel, Zhu and Schmitt (2020), which corrects one image."""

from collections.abc import Sequence

import keras

from expkit.errors import UsageError
from expkit.models.tiles import ELEVATION, Shapes, halvings, joined, tile_inputs
from expkit.parameters import PositiveFloat, PositiveInt
from expkit.registry import register

_SELECTOR = "model.single_date_resnet"
_MOST_HALVINGS = 5


@register("model")
def single_date_resnet(
    inputs: Shapes,
    outputs: Shapes,
    /,
    blocks: PositiveInt = 16,
    width: PositiveInt = 256,
    residual_scale: PositiveFloat = 0.1,
    image: str = "s2_t",
    guides: Sequence[str] | None = None,
) -> keras.Model:
    """Residual blocks at full resolution, whose result is added to the input image. It takes tiles of any size.

    Args:
        blocks: The number of residual blocks.
        width: The number of channels in the residual blocks.
        residual_scale: The factor applied to each block's residual before it is added.
        image: The key of the input to correct. The single output has the same shape.
        guides: The keys of further inputs, which are upsampled to the image's size. The default is whichever of `s1_t`
            and `dem` exist.
    """
    guides = [key for key in ("s1_t", ELEVATION) if key in inputs and key != image] if guides is None else guides
    tiles = tile_inputs(_SELECTOR, inputs, [image, *guides])
    if [tuple(shape) for shape in outputs.values()] != [tuple(inputs[image])]:
        raise UsageError(
            f"{_SELECTOR} gives one output shaped like {image!r}, {list(inputs[image])}, and not {dict(outputs)}."
        )
    levels = halvings(_SELECTOR, {key: inputs[key] for key in tiles}, _MOST_HALVINGS)
    if levels[image]:
        raise UsageError(f"{_SELECTOR}.guides cannot be larger than {image!r}.")

    def convolve(x: keras.KerasTensor, name: str, activation: str | None = None) -> keras.KerasTensor:
        return keras.layers.Conv2D(width, 3, padding="same", activation=activation, name=name)(x)

    enlarged = [
        keras.layers.UpSampling2D(2 ** levels[key], name=f"{key}_enlarged")(tile) if levels[key] else tile
        for key, tile in tiles.items()
    ]
    x = convolve(joined(enlarged, "bands"), "stem", "relu")
    for block in range(1, blocks + 1):
        change = convolve(convolve(x, f"block{block}_conv1", "relu"), f"block{block}_conv2")
        change = keras.layers.Rescaling(residual_scale, name=f"block{block}_scale")(change)
        x = keras.layers.Add(name=f"block{block}_sum")([x, change])
    # These layers use float32, so that mixed precision does not round the input image that is added to the output.
    correction = keras.layers.Conv2D(inputs[image][2], 3, padding="same", dtype="float32", name="correction")(x)
    corrected = keras.layers.Add(dtype="float32", name="corrected")([tiles[image], correction])
    return keras.Model(tiles, dict.fromkeys(outputs, corrected), name="single_date_resnet")
