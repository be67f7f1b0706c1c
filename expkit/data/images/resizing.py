"""Resizes a decoded image with antialiasing."""

import math

import cv2
import numpy as np

from expkit.data.images.decoding import Size

# Images are decoded in parallel already, and a pool of threads would not survive a fork.
cv2.setNumThreads(0)


def fitted(image: np.ndarray, size: Size) -> np.ndarray:
    """Crops the centre of [height, width, channels] to the aspect ratio of `size`, and resizes it to that.

    To shrink it by half or more, each pixel is the mean over its area. For less, the image is blurred in proportion
    and then interpolated.
    """
    height, width, channels = image.shape
    if (height, width) == size:
        return image
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    top, left = (height - rows) // 2, (width - columns) // 2
    centre = image[top : top + rows, left : left + columns]
    if channels <= 4:
        return _resized(centre, size, scale).reshape(*size, channels)
    return np.stack([_resized(centre[..., band], size, scale) for band in range(channels)], 2)


def _resized(image: np.ndarray, size: Size, scale: float) -> np.ndarray:
    if 1 < scale < 2:  # Here the mean over areas would take longer than decoding the image.
        image = cv2.GaussianBlur(image, (3, 3), math.sqrt(scale**2 - 1) / 2)
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if scale >= 2 else cv2.INTER_LINEAR)
