"""Encoders that start from trained weights. Importing this package registers them."""

from expkit.vision.pretrained.keras_models import FromFile, KerasApplication
from expkit.vision.pretrained.parent_run import FromRun
from expkit.vision.pretrained.source import Pretrained, Weights
from expkit.vision.pretrained.timm import TimmResnet

__all__ = ["FromFile", "FromRun", "KerasApplication", "Pretrained", "TimmResnet", "Weights"]
