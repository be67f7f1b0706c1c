"""Encoders, from float images in [0, 1] to float32 features [batch, width]. Importing this package registers them.

Each is a functional model of standard Keras layers. Every layer is named, so that variable paths are the same in
every process.
"""

from expkit.models import multi_date, preactivation, resnet, single_date, small

__all__ = ["multi_date", "preactivation", "resnet", "single_date", "small"]
