"""Stateless augmentation of whole batches. Importing this package registers the augmentations.

The operations in `geometry`, `colour` and `blur` work on "planes": float32 [batch, channels, height, width] in [0, 1].
The module `planes` converts to and from that layout.
"""

from expkit.augment import aligned, blur, colour, geometry, mixing, planes, randaugment, scan_patches, supervised, views

__all__ = [
    "aligned",
    "blur",
    "colour",
    "geometry",
    "mixing",
    "planes",
    "randaugment",
    "scan_patches",
    "supervised",
    "views",
]
