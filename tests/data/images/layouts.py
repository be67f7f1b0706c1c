"""Writes small image data sets in the layouts that people download. Image `n` has the class `NAMES[n % 3]`."""

import numpy as np
from PIL import Image

NAMES = ["ant", "bee", "cow"]
TRAIN, HELD_OUT = range(12), range(12, 18)


def pixels(number):
    """A bar whose place shows the class, on noise that tells the images apart."""
    image = np.random.default_rng(number).integers(0, 60, (12, 12), np.uint8)
    image[4 * (number % 3) : 4 * (number % 3) + 4] += 180
    return image


def write(root, images=(), tables=None):
    """`images` are pairs of a pattern and numbers, and `tables` maps a file's name to lines or to such pairs."""

    def filled(pattern, number):
        flags = ",".join(str(int(number % 3 == place)) for place in range(3))
        return pattern.format(n=number, name=NAMES[number % 3], index=number % 3, flags=flags, ink=number / 7 + 0.01)

    for pattern, numbers in images:
        for number in numbers:
            (path := root / filled(pattern, number)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels(number)).save(path, "JPEG" if path.suffix.lower() in (".jpg", ".jpeg") else None)
    for name, parts in (tables or {}).items():
        lines = [[part] if isinstance(part, str) else [filled(part[0], number) for number in part[1]] for part in parts]
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f"{line}\n" for part in lines for line in part), "utf-8")
    return root
