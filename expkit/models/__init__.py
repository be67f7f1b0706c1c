"""Networks: encoders from float images in [0, 1] to features, and image-to-image networks.

Each is a functional model of standard Keras layers, except for a transformer's `tokens`. Every layer is named, so that
variable paths are the same in every process.
"""

from expkit.models import densenet, inception, multi_date, plain, preactivation, resnet, single_date, small, unet, vit
from expkit.models.tables import table_inputs

__all__ = [
    "densenet",
    "inception",
    "multi_date",
    "plain",
    "preactivation",
    "resnet",
    "single_date",
    "small",
    "table_inputs",
    "unet",
    "vit",
]
