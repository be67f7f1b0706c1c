"""Metrics for one output of a model. Importing this package registers them as `metric.<name>`."""

from expkit.evaluation.scores.classes import Accuracy, Auc, Dice, Sensitivity, Specificity
from expkit.evaluation.scores.fidelity import MSE, PSNR, SSIM, SpectralAngle
from expkit.evaluation.scores.score import Score, Scored
from expkit.evaluation.scores.survival import Concordance

__all__ = [
    "MSE",
    "PSNR",
    "SSIM",
    "Accuracy",
    "Auc",
    "Concordance",
    "Dice",
    "Score",
    "Scored",
    "Sensitivity",
    "Specificity",
    "SpectralAngle",
]
