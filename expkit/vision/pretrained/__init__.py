"""Encoders that start from trained weights. Importing this package registers them."""

from expkit.vision.pretrained.hugging_face import HuggingFace, TimmResnet
from expkit.vision.pretrained.keras_models import FromFile, KerasApplication
from expkit.vision.pretrained.source import Pretrained, Weights

__all__ = ["FromFile", "HuggingFace", "KerasApplication", "Pretrained", "TimmResnet", "Weights"]
