"""The current decoder against Pillow and NumPy: deep images, orientation, antialiasing and damaged JPEGs."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from expkit import UsageError
from expkit.data import image_folder
from expkit.data.images import decode
from expkit.data.images.decoder import Decoder

VALUES = np.random.default_rng(0).integers(0, 4096, (6, 8, 13))
MINISBLACK = {"photometric": "minisblack"}


def tiff(values, **options):
    return "tif", lambda path: tifffile.imwrite(path, values, **options)


def png(values):
    return "png", lambda path: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


WIDE = VALUES.astype(np.uint16)
DEEP = {
    "12-bit grey": (png(WIDE[..., 0]), WIDE[..., [0] * 3]),
    "16-bit colour with alpha": (png(WIDE[..., :4]), WIDE[..., :3]),
    "signed": (tiff(np.int16(VALUES[..., 0] - 2000)), VALUES[..., [0] * 3] - 2000),
    "float, compressed": (tiff(VALUES[..., 0] / 8 - 3, compression="lzw"), VALUES[..., [0] * 3] / 8 - 3),
    "interleaved bands": (tiff(WIDE, planarconfig="contig", **MINISBLACK), WIDE),
    "separate bands": (tiff(np.moveaxis(WIDE, 2, 0), planarconfig="separate", **MINISBLACK), WIDE),
    "bands as pages": (tiff(np.moveaxis(WIDE[..., :5], 2, 0), **MINISBLACK), WIDE[..., :5]),
    "an array with its bands last": (tiff(WIDE[..., :5], **MINISBLACK), WIDE[..., :5]),
    "8-bit RGB and infrared": (
        tiff(np.uint8(WIDE[..., :4]), photometric="rgb", extrasamples=[0]),
        np.uint8(WIDE[..., :4]),
    ),
    "no data": (
        tiff(np.int16(VALUES[..., 0]), extratags=[(42113, "s", 0, str(VALUES[0, 0, 0]))]),
        np.where(VALUES[0, 0, 0] == VALUES, np.nan, VALUES)[..., [0] * 3],
    ),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_image_keeps_every_value(tmp_path, name):
    (suffix, save), expected = DEEP[name]
    save(tmp_path / f"scan.{suffix}")
    source = image_folder(tmp_path)
    np.testing.assert_array_equal(source.read(0)["image"], expected)
    assert source.info.facts["window"]["low"] == np.nanmin(expected, axis=(0, 1)).tolist()
    assert source.info.facts["window"]["high"] == np.nanmax(expected, axis=(0, 1)).tolist()


def test_bands_are_chosen_and_resized_by_their_mean(tmp_path):
    DEEP["interleaved bands"][0][1](tmp_path / "tile.tif")
    means = VALUES.reshape(3, 2, 4, 2, 13).mean(axis=(1, 3))
    np.testing.assert_allclose(image_folder(tmp_path, size=(3, 4)).read(0)["image"], means)
    np.testing.assert_array_equal(image_folder(tmp_path, bands=[3, 2, 1]).read(0)["image"], VALUES[..., [3, 2, 1]])
    with pytest.raises(UsageError, match="13 band"):
        image_folder(tmp_path, bands=[13])


def test_a_mixture_of_depths_is_read_with_8_bits_and_a_warning(tmp_path, caplog):
    Image.fromarray(WIDE[..., 0]).save(tmp_path / "a.png")
    Image.fromarray(np.uint8(WIDE[..., 0])).save(tmp_path / "b.png")
    assert image_folder(tmp_path).read(0)["image"].dtype == np.uint8
    assert "a.png and b.png differ in their depth" in caplog.text


def photo(size=(96, 128), **options):
    blobs = Image.fromarray(np.random.default_rng(1).integers(256, size=(6, 8, 3), dtype=np.uint8))
    blobs.resize(size[::-1]).save(file := io.BytesIO(), "JPEG", quality=95, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_upright_as_in_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    (path := tmp_path / "photo.jpg").write_bytes(photo(exif=exif))
    for size, tolerance in ((None, 0.5), ((30, 40) if orientation < 5 else (40, 30), 5)):
        assert np.abs(Decoder(3, size)(str(path)).astype(int) - decode(path, 3, size)).mean() < tolerance


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("side", [17, 40, 75, 110])
def test_fine_stripes_are_averaged_and_not_aliased(tmp_path, suffix, side):
    stripes = np.tile(np.uint8([0, 255]), (200, 100))
    Image.fromarray(stripes).save(path := tmp_path / f"stripes.{suffix}", quality=100)
    assert np.abs(Decoder(1, (side, side))(str(path)) - 127.5).max() < 35


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(progressive):
    read, data = Decoder(3, None), photo(progressive=progressive)
    np.testing.assert_array_equal(read("cut.jpg", data[:-2]), read("whole.jpg", data))
    for length in (len(data) // 2, len(data) - 40):
        with pytest.raises(UsageError, match=r"half\.jpg cannot be read"):
            read("half.jpg", data[:length])
