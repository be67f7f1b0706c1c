"""Scores for how close a predicted image is to its target. Predictions are not clipped before they are scored."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from expkit.errors import UsageError
from expkit.evaluation.scores.score import Score
from expkit.parameters import PositiveFloat
from expkit.registry import register

_SSIM_WINDOW = 11


class _SquaredError(Score):
    kinds = ("values",)
    parts = ("error",)

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        errors = tf.square(tf.ensure_shape(prediction, target.shape) - target)
        # All examples of a set have the same size, so the mean of their means equals the mean over all values.
        return {"error": tf.reduce_mean(errors, axis=list(range(1, errors.shape.rank)))}


@register("metric", "mse")
class MSE(_SquaredError):
    """The mean squared difference over all values of the set."""

    name = "mse"
    is_per_example = True
    higher_is_better = False

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {self.name: parts["error"].mean()}


@register("metric", "psnr")
class PSNR(_SquaredError):
    """The peak signal-to-noise ratio in dB, 10·log₁₀(peak² / MSE), computed from the MSE of the whole set.

    The mean of per-image PSNRs, which is also in common use, would be higher.

    Args:
        peak: The largest possible pixel value.
    """

    name = "psnr"
    is_per_example = True
    higher_is_better = True

    def __init__(self, peak: PositiveFloat = 1.0) -> None:
        self._peak = peak

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        with np.errstate(divide="ignore"):
            return {self.name: 10 * np.log10(self._peak**2 / parts["error"].mean())}


@register("metric", "ssim")
class SSIM(Score):
    """Structural similarity in 11×11 Gaussian windows (σ = 1.5), averaged over positions, bands and examples.

    Args:
        peak: The dynamic range of the pixel values.
    """

    name = "ssim"
    is_per_example = True
    higher_is_better = True
    kinds = ("values",)
    parts = ("similarity",)

    def __init__(self, peak: PositiveFloat = 1.0) -> None:
        self._peak = peak

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        if target.shape.rank != 4 or any(side is not None and side < _SSIM_WINDOW for side in target.shape[1:3]):
            raise UsageError(
                f"metric.ssim needs images [height, width, bands] of 11×11 or more, not {target.shape[1:]}."
            )
        return {"similarity": tf.image.ssim(target, tf.ensure_shape(prediction, target.shape), self._peak)}

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {self.name: parts["similarity"].mean()}


@register("metric", "spectral_angle")
class SpectralAngle(Score):
    """The arccosine, in radians, of the mean cosine between each pixel's true and predicted bands.

    It is not the mean of the angles. A pixel whose target is zero in every band has no direction and is left out; a
    prediction that is zero in every band counts as a right angle.
    """

    name = "spectral_angle"
    is_per_example = True
    higher_is_better = False
    kinds = ("values",)
    parts = ("gap", "pixels")

    def measure(self, target: tf.Tensor, prediction: tf.Tensor) -> dict[str, tf.Tensor]:
        if target.shape.rank < 2 or target.shape[-1] == 1:
            raise UsageError(f"metric.spectral_angle needs several bands, and the target is {target.shape[1:]}.")
        prediction = tf.ensure_shape(prediction, target.shape)
        true_norm, norm = (tf.norm(values, axis=-1, keepdims=True) for values in (target, prediction))
        # This is 1 − cosine, in a form that stays accurate at small angles.
        gap = tf.reduce_sum(tf.square(target / true_norm - prediction / norm), axis=-1, keepdims=True) / 2
        counted = tf.not_equal(true_norm, 0)
        gap = tf.where(counted, tf.where(tf.equal(norm, 0), 1.0, gap), 0.0)
        axes = list(range(1, gap.shape.rank))
        return {"gap": tf.reduce_sum(gap, axes), "pixels": tf.reduce_sum(tf.cast(counted, tf.int32), axes)}

    def summarize(self, parts: Mapping[str, np.ndarray]) -> dict[str, float]:
        pixels = parts["pixels"].sum()
        return {self.name: np.arccos(np.maximum(1 - parts["gap"].sum() / pixels, -1)) if pixels else np.nan}
