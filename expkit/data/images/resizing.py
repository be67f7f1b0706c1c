"""Resizes a decoded image with antialiasing."""

import cv2
import numpy as np

from expkit.data.images.decoding import Size

# Images are decoded in parallel already, and a pool of threads would not survive a fork.
cv2.setNumThreads(0)


def fitted(image: np.ndarray, size: Size) -> np.ndarray:
    """Crops the centre of [height, width, channels] to the aspect ratio of `size`, and resizes it to that.

    A smaller image is the mean over the area that each of its pixels covers, and a larger one is interpolated.
    """
    height, width, channels = image.shape
    if (height, width) == size:
        return image
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    top, left = (height - rows) // 2, (width - columns) // 2
    centre = image[top : top + rows, left : left + columns]
    method = cv2.INTER_AREA if scale > 1 else cv2.INTER_LINEAR
    if channels <= 4:
        return cv2.resize(centre, size[::-1], interpolation=method).reshape(*size, channels)
    return np.stack([cv2.resize(centre[..., band], size[::-1], interpolation=method) for band in range(channels)], 2)
