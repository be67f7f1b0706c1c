"""decloud's U-Net, which encodes several dates of one place with the same weights."""

import functools
from collections.abc import Sequence

import keras

from expkit.errors import UsageError
from expkit.models.tiles import ELEVATION, Shapes, halvings, joined, tile_inputs
from expkit.parameters import PositiveInt
from expkit.registry import register

_SELECTOR = "model.multi_date_unet"
_DATES = ("tm1", "t", "tp1", "t0", "t1", "t2", "t3", "t4", "t5")


@register("model")
def multi_date_unet(
    inputs: Shapes,
    outputs: Shapes,
    /,
    widths: Sequence[PositiveInt] = (64, 128, 256, 512, 512, 512),
    dates: Sequence[Sequence[str]] | None = None,
    static: Sequence[str] | None = None,
) -> keras.Model:
    """A U-Net with one encoder shared by all dates, and a decoder that receives the skip connections of every date.

    An input or output that is smaller than the largest tile by a power of two enters or leaves at its own resolution.

    Args:
        widths: The number of channels at each resolution. Tile sides must be multiples of 2 ** (len(widths) - 1).
        dates: A list of input keys for each date. The default is whichever of `s1_<date>` and `s2_<date>` exist, and
            also `s2_20m_<date>` if an output is named `s2_20m_*`.
        static: The keys of inputs that are the same for all dates. The default is the elevation `dem`, if it exists.
    """
    dates = _present_dates(inputs, outputs) if dates is None else dates
    static = ([ELEVATION] if ELEVATION in inputs else []) if static is None else static
    if not widths or not dates or not all(dates):
        raise UsageError(f"{_SELECTOR} needs at least one width, and at least one date with at least one key.")
    tiles = tile_inputs(_SELECTOR, inputs, [*(key for keys in dates for key in keys), *static])
    shapes = {**{key: inputs[key] for key in tiles}, **outputs}
    levels = halvings(_SELECTOR, shapes, len(widths) - 1)
    for keys in dates:
        if all(levels[key] for key in keys):
            raise UsageError(f"{_SELECTOR}: none of {list(keys)} is as large as the largest tile. Each date needs one.")
    height, width, _ = shapes[min(levels, key=levels.__getitem__)]
    if height % (multiple := 2 ** (len(widths) - 1)) or width % multiple:
        raise UsageError(
            f"{_SELECTOR} with {len(widths)} widths needs sides that are multiples of {multiple}, and the tiles are "
            f"{height}×{width}. Give it fewer widths."
        )

    @functools.cache
    def shared(name: str, channels: int, size: int, stride: int = 1) -> keras.layers.Conv2D:
        return keras.layers.Conv2D(channels, size, stride, "same", activation="relu", name=name)

    encoded: dict[int, keras.KerasTensor] = {}
    skips = []
    for level, channels in enumerate(widths):
        fixed = [shared(f"{key}_conv", widths[0], 3)(tiles[key]) for key in static if levels[key] == level]
        for date, keys in enumerate(dates):
            name = f"date{date}_level{level}"
            parts = [shared(f"down{level}", channels, 3, 2)(encoded[date])] if level else []
            if arriving := [tiles[key] for key in keys if levels[key] == level]:
                # A date that lacks a sensor has different bands, so it needs its own first convolution.
                bands = "_".join(str(tile.shape[-1]) for tile in arriving)
                stem = shared(f"stem{level}_bands_{bands}", channels, 3 if level else 5)
                parts.append(stem(joined(arriving, f"{name}_bands")))
            x = keras.layers.Add(name=f"{name}_sum")(parts) if len(parts) > 1 else parts[0]
            encoded[date] = joined([x, *fixed], f"{name}_static")
        skips.append(list(encoded.values()))

    decoded = {len(widths) - 1: joined(skips[-1], "bottom")}
    for level in reversed(range(min(levels[key] for key in outputs), len(widths) - 1)):
        up = keras.layers.Conv2DTranspose(widths[level], 3, 2, "same", activation="relu", name=f"up{level}")
        decoded[level] = joined([up(decoded[level + 1]), *skips[level]], f"up{level}_skips")
    # The heads use float32, because bfloat16's 8 significant bits would limit the PSNR to about 60 dB.
    heads = {
        key: keras.layers.Conv2D(shape[2], 5, padding="same", dtype="float32", name=f"{key}_head")(decoded[levels[key]])
        for key, shape in sorted(outputs.items())
    }
    return keras.Model(tiles, heads, name="multi_date_unet")


def _present_dates(inputs: Shapes, outputs: Shapes) -> list[list[str]]:
    sensors = ["s1", "s2", "s2_20m"] if any(key.startswith("s2_20m_") for key in outputs) else ["s1", "s2"]
    dates = [[key for sensor in sensors if (key := f"{sensor}_{date}") in inputs] for date in _DATES]
    if not any(dates):
        raise UsageError(
            f"{_SELECTOR} finds no input named s1_<date> or s2_<date> among {sorted(inputs)}. Name the keys of each "
            f"date in {_SELECTOR}.dates, as in [['before'], ['after']]."
        )
    return [keys for keys in dates if keys]
