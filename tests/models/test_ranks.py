import numpy as np
import pytest

from expkit.models.densenet import densenet
from expkit.models.inception import inception_resnet
from expkit.models.plain import alexnet, ddsnet, vgg
from expkit.models.resnet import resnet
from expkit.models.unet import unet

THIN = {"width_multiplier": 1 / 32}
ENCODERS = {
    alexnet: THIN,
    vgg: THIN,
    ddsnet: THIN,
    resnet: {"depth": 18, "stem": "large", **THIN},
    densenet: {"growth": 1},
    inception_resnet: {"blocks": (1, 1, 1), **THIN},
}


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ENCODERS)
def test_an_encoder_takes_a_volume_that_is_too_thin_to_shrink(encoder):
    features = encoder((40, 5, 2, 2), **ENCODERS[encoder])(np.ones((2, 40, 5, 2, 2), np.float32))
    assert features.shape.rank == 2 and features.dtype == "float32" and np.isfinite(features).all()


@pytest.mark.parametrize(("encoder", "side", "last"), [(alexnet, 227, 6), (vgg, 224, 7), (ddsnet, 240, 5)])
def test_images_shrink_as_published(encoder, side, last):
    assert encoder((side, side, 3), **THIN).get_layer("flatten").input.shape[1:3] == (last, last)


@pytest.mark.parametrize("space", [(13, 6), (5, 5, 5), (9, 4, 1)])
def test_a_unet_gives_maps_of_any_size(space):
    outputs = unet((*space, 1), depth=3, width=2)(np.ones((1, *space, 1), np.float32))
    assert (outputs["maps"].shape, outputs["features"].shape) == ((1, *space, 2), (1, 8))
