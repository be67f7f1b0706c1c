import numpy as np
import pytest
from PIL import Image

from expkit.data import image_folder
from expkit.data.images import decode
from expkit.data.images.decoding import UnreadableImage

RED, GREY, WHITE = (200, 30, 30), (100, 100, 100), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (6, 4), colour)


def palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


FRAMES = {"save_all": True, "append_images": [plain("RGB", WHITE)]}
FORMS = {
    "upper.JPG": (plain("RGB", RED), {}, RED),
    "cmyk.jpeg": (plain("RGB", RED).convert("CMYK"), {}, RED),
    "grey.jpg": (plain("L", 100), {}, GREY),
    "is_png.jpg": (plain("RGB", RED), {"format": "PNG"}, RED),
    "plain.bmp": (plain("RGB", RED), {}, RED),
    "plain.webp": (plain("RGB", RED), {"lossless": True}, RED),
    "one_bit.png": (plain("1", 1), {}, WHITE),
    "palette.png": (palette(), {}, RED),
    "clear_palette.png": (palette(), {"transparency": 1}, WHITE),
    "half_clear.png": (plain("RGBA", (0, 0, 0, 155)), {}, GREY),
    "grey_alpha.png": (plain("LA", (0, 155)), {}, GREY),
    "deep.png": (plain("I;16", 25700), {}, GREY),
    "deep.pgm": (plain("I;16", 25700), {}, GREY),
    "deep_big_endian.tif": (Image.fromarray(np.full((4, 6), 25700, ">u2")), {}, GREY),
    "float.tiff": (plain("F", 100 / 255), {}, GREY),
    "animated.gif": (plain("RGB", RED), FRAMES, RED),
    "pages.tif": (plain("RGB", RED), FRAMES, RED),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_its_colour(tmp_path, name):
    image, options, colour = FORMS[name]
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(decode(tmp_path / name, 3), np.full((4, 6, 3), colour), atol=2)
    grey = np.dot(colour, [0.299, 0.587, 0.114])
    np.testing.assert_allclose(decode(tmp_path / name, 1, (3, 5)), np.full((3, 5, 1), grey), atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("size", [None, (16, 8)])
def test_exif_rotation_is_applied(tmp_path, suffix, size):
    pixels = np.zeros((128, 256), np.uint8)
    pixels[:, :128] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # The left side is the top.
    Image.fromarray(pixels).save(tmp_path / f"a.{suffix}", exif=exif)
    upright = decode(tmp_path / f"a.{suffix}", 1, size)
    assert upright.shape[:2] == (size or (256, 128))
    assert upright[0].min() > 240 and upright[-1].max() < 15


def test_size_crops_the_centre_and_does_not_squash(tmp_path):
    pixels = np.zeros((8, 24), np.uint8)
    pixels[:, 6:18] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert decode(tmp_path / "a.png", 1, (8, 8)).min() == 255


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_decode_gives_the_pixels_of_training(tmp_path, suffix):
    Image.effect_noise((90, 70), 50).save(tmp_path / f"a.{suffix}")
    trained_on = image_folder(tmp_path, "all", size=(16, 12)).read(0)["image"]
    np.testing.assert_array_equal(decode(tmp_path / f"a.{suffix}", 3, (16, 12)), trained_on)


def test_faults_name_the_file(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (tmp_path / "page.jpg").write_text("<html>")
    plain("F", 1500.0).save(tmp_path / "scale.tif")
    for name, cause in {"cut.jpg": "truncated", "page.jpg": "not an image", "scale.tif": "outside 0 to 1"}.items():
        with pytest.raises(UnreadableImage, match=f"{name}.*{cause}"):
            decode(tmp_path / name, 3)
