import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_image

from expkit import Random
from expkit.augment.planes import from_pixels, to_images
from expkit.augment.randaugment import OPERATIONS, RandAugment, apply

PHOTO = load_sample_image("flower.jpg")[100:340:6, 200:488:6] // 2 + 20


def with_pillow(image, name, strength):
    def affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    across, down = (int(strength * side * 150 / 331) for side in image.size)
    enhancers = {"brightness": "Brightness", "colour": "Color", "contrast": "Contrast", "sharpness": "Sharpness"}
    if name in enhancers:
        return getattr(ImageEnhance, enhancers[name])(image).enhance(1 + 0.9 * strength)
    return {
        "identity": image,
        "shear_x": affine(1, 0.3 * strength, 0, 0, 1, 0),
        "shear_y": affine(1, 0, 0, 0.3 * strength, 1, 0),
        "translate_x": affine(1, 0, -across, 0, 1, 0),
        "translate_y": affine(1, 0, 0, 0, 1, -down),
        "rotate": image.rotate(30 * strength),
        "posterize": ImageOps.posterize(image, 8 - round(4 * abs(strength))),
        "solarize": ImageOps.solarize(image, 255 * (1 - abs(strength))),
        "autocontrast": ImageOps.autocontrast(image),
        "equalize": ImageOps.equalize(image),
    }[name]


@pytest.mark.parametrize(("strength", "channels"), [(0.71, 3), (-0.53, 3), (0.71, 1)])
def test_every_operation_is_pillows(strength, channels):
    pixels, count = PHOTO[..., :channels], len(OPERATIONS)
    changed = to_images(apply(from_pixels(np.stack([pixels] * count)), tf.range(count), tf.fill([count], strength)))
    for name, ours in zip(OPERATIONS, changed.numpy() * 255, strict=True):
        theirs = np.asarray(with_pillow(Image.fromarray(pixels.squeeze()), name, strength)).reshape(ours.shape)
        # Pillow truncates to whole levels, and computes coordinates in fixed point.
        assert np.mean(abs(ours - theirs) > 1.7) <= (0.005 if name == "rotate" else 0), name


@pytest.mark.slow
def test_an_example_gets_the_same_view_in_any_batch_and_under_xla():
    def views(first, count):
        return RandAugment().view(
            tf.constant(np.stack([PHOTO] * count)), (20, 24), Random(1, tf.range(first, first + count))
        )

    whole = views(0, 12).numpy()
    np.testing.assert_allclose(views(8, 4), whole[8:], atol=1e-6)
    assert np.mean(abs(tf.function(lambda: views(0, 12), jit_compile=True)() - whole) > 0.01) < 0.01
    assert len({view.tobytes() for view in whole}) > 9
