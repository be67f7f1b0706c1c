"""Figures for one output of a model. Importing this package registers them as `metric.<name>`."""

from expkit.scores.fidelity import MSE, PSNR, SSIM, SpectralAngle
from expkit.scores.score import Score, Scored

__all__ = ["MSE", "PSNR", "SSIM", "Score", "Scored", "SpectralAngle"]
