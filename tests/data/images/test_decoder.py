"""The current decoder against Pillow and NumPy: deep images, orientation, antialiasing and damaged JPEGs."""

import io
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageOps

from expkit import UsageError
from expkit.data import image_folder
from expkit.data.images.decoder import Decoder
from expkit.vision import ImageTask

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


@pytest.mark.parametrize("odd", [np.uint8(WIDE[..., 0]), np.float32(WIDE[..., 0] / 4096)])
def test_a_mixture_of_depths_is_refused_until_the_odd_file_is_skipped(tmp_path, odd):
    for place, name in enumerate("abc"):
        tifffile.imwrite(tmp_path / f"{name}.tif", odd if name == "a" else WIDE[..., place])
    with pytest.raises(UsageError, match=r"1 of 3 images, such as a\.tif, differ in their depth"):
        image_folder(tmp_path, "all")
    source = image_folder(tmp_path, "all", channels=1, skip_unreadable=True)
    np.testing.assert_array_equal(np.dstack([source.read(row)["image"] for row in (0, 1)]), WIDE[..., 1:3])
    assert image_folder(tmp_path, "all", full_precision=False).read(1)["image"].dtype == np.uint8


def test_a_model_of_8_bits_is_given_no_deep_file(tmp_path):
    Image.fromarray(WIDE[..., 0]).save(file := tmp_path / "a.png")
    with pytest.raises(UsageError, match="more bits or bands than the training images"):
        Decoder(1, None)(str(file))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_pages_of_a_tiff_are_read_only_as_told(tmp_path, dtype):
    values = VALUES[..., :5].astype(dtype)
    first, *others = (Image.fromarray(values[..., page]) for page in range(5))
    first.save(file := tmp_path / "stack.tif", save_all=True, append_images=others)
    with pytest.raises(UsageError, match=r"such as stack\.tif, have several pages\. Set dataset\.image_folder\.pages"):
        image_folder(tmp_path)
    with pytest.raises(UsageError, match="several pages"):
        Decoder(1, None)(str(file))
    np.testing.assert_array_equal(image_folder(tmp_path, pages="bands").read(0)["image"], values)
    np.testing.assert_array_equal(image_folder(tmp_path, channels=1, pages="first").read(0)["image"], values[..., :1])


def test_an_array_whose_bands_are_not_evident_is_a_stack(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(values := WIDE[:, :6], 2, 0), **MINISBLACK)
    with pytest.raises(UsageError, match="several pages"):
        image_folder(tmp_path)
    np.testing.assert_array_equal(image_folder(tmp_path, pages="bands").read(0)["image"], values)


def test_an_overview_is_no_page_and_an_animation_is_counted(tmp_path, caplog):
    values = np.uint8(VALUES[..., 0])
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(values, metadata=None)
        file.write(values[:2, :5], subfiletype=1, metadata=None)
    Image.fromarray(values).save(tmp_path / "b.gif", save_all=True, append_images=[Image.fromarray(255 - values)])
    np.testing.assert_array_equal(image_folder(tmp_path, "all", channels=1).read(0)["image"][..., 0], values)
    assert "first frame is read of 1 animation(s), such as b.gif" in caplog.text


def test_nan_is_counted_does_not_spread_and_cannot_be_all_there_is(tmp_path, caplog):
    values = np.float32(VALUES[..., 0])
    values[0, 0], values[2:4, 2:4] = np.inf, np.nan
    tifffile.imwrite(tmp_path / "a.tif", values)
    expected = np.ma.masked_invalid(values).reshape(3, 2, 4, 2).mean(axis=(1, 3)).filled(np.nan)
    found = image_folder(tmp_path, size=(3, 4), channels=1).read(0)["image"]
    np.testing.assert_allclose(found[..., 0], expected, rtol=1e-6)
    assert "5 value(s) in 1 image(s), such as a.tif" in caplog.text
    tifffile.imwrite(tmp_path / "a.tif", values * np.nan)
    with pytest.raises(UsageError, match="only NaN or no data"):
        image_folder(tmp_path).read(0)


def test_the_no_data_value_of_an_8_bit_geotiff_becomes_the_mean(tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", np.uint8([[10, 255], [20, 60]]), extratags=[(42113, "s", 0, "255")])
    assert image_folder(tmp_path, channels=1).read(0)["image"].ravel().tolist() == [10, 30, 20, 60]
    assert "1 value(s) in 1 image(s)" in caplog.text


def test_the_model_sees_nan_as_the_mean_of_its_images_band():
    task = SimpleNamespace(window={"low": [0, 0], "high": [4096, 4096]})
    images = np.float32([VALUES[..., :2], VALUES[..., 2:4] / 9])
    images[0, :4, :, 0] = images[1, 1, 1] = np.nan
    expected = np.where(np.isnan(images), np.nanmean(images, axis=(1, 2), keepdims=True), images) * 255 / 4096
    np.testing.assert_allclose(ImageTask._levels(task, tf.constant(images)), expected, rtol=1e-5)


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
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
        expected = np.asarray(ImageOps.fit(upright, size[::-1]) if size else upright)
        assert np.abs(Decoder(3, size)(str(path)).astype(int) - expected).mean() < tolerance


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
