import functools

import keras
import numpy as np
import pytest

from expkit.errors import UsageError
from expkit.models.resnet import resnet
from expkit.models.small import convnet, mlp
from expkit.session import builder

ENDPOINTS = ["initial_conv", "initial_max_pool", *(f"block_group{group}" for group in range(1, 5)), "final_avg_pool"]
IMAGES = np.random.default_rng(0).random((2, 9, 12, 3), "float32")
narrow_resnet = functools.partial(resnet, depth=18, width_multiplier=1 / 16)


@pytest.mark.slow
def test_resnet50_has_the_published_size_and_shapes():
    model = resnet((224, 224, 3))
    # torchvision's ResNet-50 has 25,557,032 parameters, 2,049,000 of them in its classifier.
    assert sum(np.prod(variable.shape) for variable in model.trainable_variables) == 25_557_032 - 2_049_000
    shapes = [(112, 112, 64), (56, 56, 64), (56, 56, 256), (28, 28, 512), (14, 14, 1024), (7, 7, 2048), (2048,)]
    assert [model.get_layer(name).output.shape[1:] for name in ENDPOINTS] == shapes
    assert {variable.path.split("_")[0] for variable in model.variables} == {"stem", *(f"group{i}" for i in "1234")}
    zeros = [variable.path for variable in model.variables if variable.name == "gamma" and not variable.numpy().any()]
    assert len(zeros) == 16 and all(path.endswith("_bn3/gamma") for path in zeros)


@pytest.mark.parametrize(
    ("side", "stem", "after"), [(32, "auto", 32), (33, "auto", 9), (32, "large", 8), (64, "small", 64)]
)
def test_the_stem_follows_the_image_size_unless_forced(side, stem, after):
    assert narrow_resnet((side, side, 1), stem=stem).get_layer("initial_max_pool").output.shape[1:] == (after, after, 4)


@pytest.mark.parametrize("factory", [narrow_resnet, convnet, mlp])
@pytest.mark.slow
def test_paths_are_stable_and_models_round_trip(factory, tmp_path):
    model = factory(IMAGES.shape[1:])
    paths = [variable.path for variable in model.variables]
    assert len(set(paths)) == len(paths)
    assert [layer.name for layer in factory(IMAGES.shape[1:]).layers] == [layer.name for layer in model.layers]
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(IMAGES), model(IMAGES))


@pytest.mark.parametrize("factory", [narrow_resnet, convnet, functools.partial(convnet, pooling="flatten"), mlp])
def test_features_are_float32_under_mixed_precision(factory):
    with builder.policy("mixed_bfloat16"):
        features = factory(IMAGES.shape[1:])(IMAGES, training=True)
    assert features.dtype == "float32" and features.shape.rank == 2


@pytest.mark.parametrize(
    ("factory", "shape", "settings", "key"),
    [
        (resnet, (8, 8), {}, "model.resnet needs images"),
        (convnet, (8, 8, 1), {"widths": [4]}, "model.convnet.strides"),
        (convnet, (None, None, 1), {"pooling": "flatten"}, "model.convnet.pooling"),
        (mlp, (None, 3), {}, "model.mlp"),
    ],
)
def test_unsuitable_settings_are_refused(factory, shape, settings, key):
    with pytest.raises(UsageError, match=key):
        factory(shape, **settings)
