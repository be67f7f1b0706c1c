"""Prediction for whole GeoTIFF scenes and for record folders."""

import numpy as np
import pytest
import rasterio
import tensorflow as tf
from scipy import ndimage

import expkit
from expkit.data.source import examples_of
from expkit.experiments.restoration import scenes
from expkit.experiments.restoration.records import tensor_records
from tests.shrunk import finished
from tests.shrunk import tiles as write_tiles

PLACE = rasterio.Affine(10, 0, 500_000, 0, -10, 4_800_000)


def save(file, values, coarseness=1, **profile):
    file.parent.mkdir(exist_ok=True)
    height, width, bands = values.shape
    profile = {"crs": "EPSG:32631", "transform": PLACE @ rasterio.Affine.scale(coarseness), **profile}
    with rasterio.open(file, "w", "GTiff", width, height, bands, dtype=values.dtype, **profile) as raster:
        raster.write(np.moveaxis(values, -1, 0))


def read(file):
    with rasterio.open(file) as raster:
        return np.moveaxis(raster.read(), 0, -1), raster.profile


def pixels(*shape, dtype=np.int16):
    return np.random.default_rng(sum(shape)).integers(1, 5000, shape).astype(dtype)


def restorer(predict, targets=("out",)):
    inputs = {"fine": tf.TensorSpec([32, 32, 2], tf.int16), "coarse": tf.TensorSpec([16, 16, 1], tf.int16)}
    return scenes.Restorer(inputs, dict.fromkeys(targets, inputs["fine"]), predict, None, 3, "test")


def blurred(tiles):
    """Pads with zeros as a convolution does, so each tile's border is wrong."""
    both = tiles["fine"] + tiles["coarse"].repeat(2, 1).repeat(2, 2).astype(np.float32)
    return {"out": ndimage.uniform_filter(both, (1, 3, 3, 1), mode="constant")}


@pytest.mark.parametrize("shape", [(301, 77), (20, 90)])
def test_tiles_give_the_whole_scenes_result_in_its_place(tmp_path, shape):
    fine, coarse = pixels(*shape, 2), pixels(*(-(-side // 2) for side in shape), 1)
    save(tmp_path / "scene/fine.tif", fine)
    save(tmp_path / "scene/Coarse.TIFF", coarse, 2)
    scenes.restore(restorer(blurred), tmp_path / "scene", tmp_path / "out.tif")
    found, profile = read(tmp_path / "out.tif")
    assert (profile["transform"], profile["crs"], found.dtype, found.shape) == (
        PLACE,
        "EPSG:32631",
        np.int16,
        fine.shape,
    )
    even = np.pad(fine, [(0, shape[0] % 2), (0, shape[1] % 2), (0, 0)])
    whole = blurred({"fine": even[None], "coarse": coarse[None]})["out"][0, : shape[0], : shape[1]]
    # Tiles that merely touch would be off by a third of about 5000.
    np.testing.assert_allclose(found[1:-1, 1:-1], whole[1:-1, 1:-1], atol=5)


def test_holes_stay_holes_and_nothing_else_becomes_one(tmp_path):
    fine = pixels(40, 40, 2)
    fine[:7, 30:] = 0
    save(tmp_path / "scene/fine.tif", fine, nodata=0)
    save(tmp_path / "scene/coarse.tif", pixels(20, 20, 1), 2)
    scenes.restore(restorer(lambda tiles: {"out": 0.0 * tiles["fine"]}), tmp_path / "scene", tmp_path / "restored")
    found, profile = read(tmp_path / "restored/out.tif")
    assert profile["nodata"] == 0
    np.testing.assert_array_equal(found == 0, fine == 0)


def smoothing(dtype, bands):
    spec = tf.TensorSpec([16, 16, bands], dtype)

    def predict(tiles):
        return {"out": ndimage.uniform_filter(np.float32(tiles["in"]), (1, 3, 3, 1))}

    return scenes.Restorer({"in": spec}, {"out": spec}, predict, None, 3, "test")


@pytest.mark.parametrize(
    ("dtype", "blank", "marked_by"),
    [
        ("int16", -32768, "nodata"),
        ("float32", float(np.finfo(np.float32).min), "nodata"),
        ("float32", np.nan, "nothing"),
        ("uint8", 255, "mask"),
        ("uint8", 255, "alpha"),
    ],
)
def test_no_hole_reaches_the_model_and_the_result_has_the_same(tmp_path, dtype, blank, marked_by):
    values, is_valid = np.full((300, 40, 3), 50, dtype), np.ones((300, 40), bool)
    is_valid[:35, 5:] = is_valid[280, 9] = False
    values[~is_valid] = blank
    stored = np.dstack([values, np.uint8(is_valid) * 255]) if marked_by == "alpha" else values
    save(tmp_path / "in.tif", stored, nodata=blank if marked_by == "nodata" else None)
    if marked_by == "mask":
        with rasterio.open(tmp_path / "in.tif", "r+") as raster:
            raster.write_mask(is_valid)
    scenes.restore(smoothing(dtype, 3), tmp_path / "in.tif", tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as raster:
        np.testing.assert_array_equal(raster.dataset_mask() > 0, is_valid)
        np.testing.assert_allclose(raster.read()[:, is_valid], 50, rtol=1e-5)


def test_a_scene_keeps_what_its_bands_mean_and_a_fourth_is_no_alpha(tmp_path):
    values = np.full((20, 20, 4), [9, 9, 9, 0], np.uint8)
    save(tmp_path / "in.tif", values)
    meaning = {"scales": (0.1, 1, 2, 3), "offsets": (-1, 0, 0, 5), "descriptions": ("R", "G", None, "NIR")}
    with rasterio.open(tmp_path / "in.tif", "r+") as raster:
        for name, own in meaning.items():
            setattr(raster, name, own)
    scenes.restore(smoothing("uint8", 4), tmp_path / "in.tif", tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as raster:
        assert {name: getattr(raster, name) for name in meaning} == meaning
        assert [own.name for own in raster.colorinterp] == ["red", "green", "blue", "undefined"]
        assert raster.dataset_mask().all()
    np.testing.assert_array_equal(read(tmp_path / "out.tif")[0], values)


def test_a_vertical_datum_moves_no_pixel(tmp_path):
    save(tmp_path / "scene/fine.tif", pixels(40, 40, 2))
    save(tmp_path / "scene/coarse.tif", pixels(20, 20, 1), 2, crs="EPSG:32631+3855")
    scenes.restore(restorer(blurred), tmp_path / "scene", tmp_path / "out.tif")
    assert read(tmp_path / "out.tif")[1]["crs"] == "EPSG:32631"


@pytest.mark.parametrize(
    ("values", "profile", "message"),
    [
        (pixels(20, 20, 2), {}, r"has 2 band\(s\) of int16"),
        (pixels(20, 20, 1, dtype=np.float32), {}, r"has 1 band\(s\) of float32"),
        (pixels(20, 25, 1), {}, "is not on the grid"),
        (pixels(20, 20, 1), {"crs": "EPSG:32632"}, "is not on the grid"),
        (pixels(20, 20, 1), {"transform": PLACE @ rasterio.Affine(2, 0, 1, 0, 2, 0)}, "is not on the grid"),
    ],
)
def test_a_raster_that_does_not_fit_is_refused_by_name(tmp_path, values, profile, message):
    save(tmp_path / "scene/fine.tif", pixels(40, 40, 2))
    save(tmp_path / "scene/coarse.tif", values, 2, **profile)
    with pytest.raises(expkit.UsageError, match=rf"coarse\.tif {message}"):
        scenes.restore(restorer(blurred), tmp_path / "scene", tmp_path / "out.tif")


def test_only_an_earlier_prediction_is_replaced(tmp_path):
    save(tmp_path / "scene/fine.tif", pixels(40, 40, 2))
    save(tmp_path / "scene/coarse.tif", pixels(20, 20, 1), 2)
    for _ in range(2):
        scenes.restore(restorer(blurred), tmp_path / "scene", tmp_path / "out.tif")
    with pytest.raises(expkit.UsageError, match="not a prediction"):
        scenes.restore(restorer(blurred), tmp_path / "scene", tmp_path / "scene/fine.tif")


@pytest.mark.slow
def test_a_run_predicts_records_and_a_scene(workdir):
    finished("restoration.gin").copy("run")
    write_tiles(workdir)
    model = expkit.load("run")
    tiles = [
        {key: example[key] for key in model.inputs}
        for example in examples_of(tensor_records(workdir / "tiles", "test"), 4)
    ]
    expected = model.predict(**{key: np.stack([own[key] for own in tiles]) for key in model.inputs})["s2_target"]
    expkit.run([], [], "predict", "run", input="tiles/test", output="tiles.npz")
    np.testing.assert_allclose(np.load("tiles.npz")["s2_target"], expected, atol=1e-5)

    for key, values in tiles[0].items():
        save(workdir / f"scene/{key}.tif", values, 16 // len(values))
    expkit.run([], [], "predict", "run", input="scene", output="clear.tif")
    np.testing.assert_allclose(read("clear.tif")[0], expected[0] * 10000, atol=0.6)
