"""Pictures of the inputs, targets and predictions of a set's first examples."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from expkit.data.images.decoding import encode_png
from expkit.task import Metric

_DEVIATIONS = 2


class Previews(Metric):
    """Draws one PNG for each input, target and prediction, with the first `count` examples side by side.

    Return `measure` among the results of `Task.evaluate`.
    """

    def __init__(self, inputs: Sequence[str], targets: Sequence[str], count: int) -> None:
        self._count = count
        # A prediction is displayed in its target's range. Using its own would hide a wrong brightness or tint.
        self._ranges = {f"input_{key}": f"input_{key}" for key in inputs}
        self._ranges |= {f"{role}_{key}": f"target_{key}" for key in targets for role in ("target", "prediction")}
        self._kept: dict[str, list[np.ndarray]] = {name: [] for name in self._ranges}
        self.inputs = tuple(self._ranges)

    def measure(self, data: Mapping[str, tf.Tensor], predictions: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns the bands to be drawn, from scaled inputs and targets in `data`."""
        results = {}
        for name in self.inputs:
            role, _, key = name.partition("_")
            tiles = (predictions if role == "prediction" else data)[key]
            results[name] = tf.gather(tiles, _bands(key, tiles.shape[-1]), axis=-1)
        return results

    def update(self, results: Mapping[str, np.ndarray]) -> None:
        for name, kept in self._kept.items():
            kept.extend(tile.copy() for tile in results[name][: self._count - len(kept)])

    def result(self) -> dict[str, float]:
        return {}

    def files(self) -> dict[str, bytes]:
        return {
            f"{name}.png": encode_png(np.hstack(list(map(_stretch, self._kept[name], self._kept[reference]))))
            for name, reference in self._ranges.items()
        }


def _bands(key: str, count: int) -> list[int]:
    """Returns the bands for red, green and blue, or the one for grey. Sentinel-2 stores blue first."""
    if count < 3:
        return [0, 1, 1] if count == 2 else [0]
    return [2, 1, 0] if key.startswith("s2_") else [0, 1, 2]


def _stretch(tile: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Maps `tile` to uint8. The display range is the reference's min to max if grey, or else each band's mean ± 2σ."""
    if tile.shape[-1] == 1:
        low, span = reference.min(), np.ptp(reference)
    else:
        span = 2 * _DEVIATIONS * reference.std((0, 1))
        low = reference.mean((0, 1)) - span / 2
    unit = (tile - low) / np.where(span > 0, span, 1)
    return np.rint(255 * np.nan_to_num(unit).clip(0, 1)).astype(np.uint8)
