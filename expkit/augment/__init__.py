"""Stateless augmentation of whole batches. Importing this package registers the augmentations.

The operations in `geometry`, `colour` and `blur` work on the layout that `planes` describes.
"""

from expkit.augment import aligned, blur, colour, geometry, planes, supervised, views

__all__ = ["aligned", "blur", "colour", "geometry", "planes", "supervised", "views"]
