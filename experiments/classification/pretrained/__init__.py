"""Encoders that start from trained weights. Importing this package registers them."""

from expkit.experiments.classification.pretrained.keras_models import FromFile, KerasApplication
from expkit.experiments.classification.pretrained.parent_run import FromRun
from expkit.experiments.classification.pretrained.source import Pretrained, Weights
from expkit.experiments.classification.pretrained.timm import TimmResnet

__all__ = ["FromFile", "FromRun", "KerasApplication", "Pretrained", "TimmResnet", "Weights"]
