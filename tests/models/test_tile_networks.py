"""The multi-date U-Net and the single-date residual network."""

import numpy as np
import pytest

from expkit.errors import UsageError
from expkit.models.multi_date import multi_date_unet
from expkit.models.single_date import single_date_resnet

OPTICAL = {f"s2_{date}": (32, 32, 4) for date in ("tm1", "t", "tp1")}
RADAR = {f"s1_{date}": (32, 32, 2) for date in ("tm1", "t", "tp1")}
COARSE = {f"s2_20m_{date}": (16, 16, 6) for date in ("tm1", "t", "tp1")}
DEM, TARGET = {"dem": (16, 16, 1)}, {"s2_target": (32, 32, 4)}


def weights(*convolutions):
    return sum(size * size * before * after + after for size, before, after in convolutions)


def tiles(shapes):
    return {key: np.random.default_rng(0).random((1, *shape), np.float32) for key, shape in shapes.items()}


def test_the_default_unet_has_one_encoder_of_the_published_sizes():
    encoder = [(5, 6, 64), (3, 64, 128), (3, 1, 64), (3, 128 + 64, 256), (3, 256, 512), (3, 512, 512), (3, 512, 512)]
    decoder = [(3, 3 * 512, 512), (3, 4 * 512, 512), (3, 4 * 512, 256), (3, 4 * 256, 128), (3, 128 + 3 * 192, 64)]
    model = multi_date_unet(OPTICAL | RADAR | DEM, TARGET)
    assert model.count_params() == weights(*encoder, *decoder, (5, 4 * 64, 4))


@pytest.mark.parametrize(
    ("used", "ignored", "outputs"),
    [
        (OPTICAL, COARSE | {"s2_cld_t": (32, 32, 1)}, TARGET),
        (RADAR | {"s2_tm1": (32, 32, 4)} | DEM, {}, {"s2_t": (32, 32, 4)}),
        (OPTICAL | COARSE | DEM, {}, TARGET | {"s2_20m_target": (16, 16, 6)}),
    ],
)
def test_the_unet_takes_the_keys_that_are_present(used, ignored, outputs):
    model = multi_date_unet(used | ignored, outputs, widths=[2, 2, 2])
    assert model.input.keys() == used.keys()
    assert {key: tuple(tile.shape[1:]) for key, tile in model(tiles(used)).items()} == outputs


def test_the_residual_network_adds_its_input_back():
    model = single_date_resnet(OPTICAL | RADAR | DEM, TARGET, blocks=2, width=3)
    assert sorted(model.input) == ["dem", "s1_t", "s2_t"]
    assert model.count_params() == weights((3, 7, 3), *[(3, 3, 3)] * 4, (3, 3, 4))
    kernel = model.get_layer("correction").kernel
    kernel.assign(0 * kernel)
    inputs = tiles({"s2_t": (6, 10, 4), "s1_t": (6, 10, 2), "dem": (3, 5, 1)})
    np.testing.assert_array_equal(model(inputs)["s2_target"], inputs["s2_t"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: multi_date_unet({"noisy": (32, 32, 4)}, TARGET), "model.multi_date_unet.dates"),
        (lambda: multi_date_unet(OPTICAL, TARGET, widths=[1] * 7), "multiples of 64"),
        (lambda: multi_date_unet(OPTICAL | {"dem": (12, 12, 1)}, TARGET), "'dem' is 12×12"),
        (lambda: single_date_resnet(RADAR, TARGET), "needs 's2_t'"),
        (lambda: single_date_resnet(OPTICAL, {"s2_target": (32, 32, 1)}), "one output shaped like 's2_t'"),
    ],
)
def test_data_that_does_not_fit_is_refused(build, message):
    with pytest.raises(UsageError, match=message):
        build()
