import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from expkit import UsageError
from expkit.data import ArraySource, CorruptedSource, cifar10_c, corruption_suite, tfds
from expkit.data.images import suites
from expkit.data.images.corruptions import CORRUPTIONS, corrupt
from tests.data import batches
from tests.data.cifar10_c_fixture import CLASSES, write_cifar10_c
from tests.data.tfds_fixture import write_tfds

pytestmark = pytest.mark.bare

NOISE = np.random.default_rng(0).integers(0, 256, (10, 20, 24, 3), np.uint8)
GREY = np.full((128, 128, 3), 102, np.uint8)  # 0.4.


def corrupted(image, name, severity=5, seed=0):
    return corrupt(tf.constant(image), name, severity, seed).numpy().astype(float)


def source(images=NOISE):
    return ArraySource({"image": images, "label": np.arange(len(images)) % 2}, ["a", "b"])


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_damage_grows_with_severity(name):
    smooth = ndimage.gaussian_filter(np.random.default_rng(1).normal(128, 300, (40, 48, 3)), (2, 2, 0))
    image = smooth.clip(0, 255).astype(np.uint8)
    errors = [np.square(corrupted(image, name, severity) - image).mean() for severity in range(1, 6)]
    assert np.all(np.diff([0, *errors]) > 0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 9, 4)])
def test_any_size_and_number_of_channels(shape):
    for name in CORRUPTIONS:
        assert corrupted(np.full(shape, 99, np.uint8), name).shape == shape


def test_noise_has_the_stated_statistics():
    assert corrupted(GREY, "gaussian_noise", 2).std() / 255 == pytest.approx(0.08, rel=0.02)
    shot = corrupted(GREY, "shot_noise", 2) / 255
    assert (shot.mean(), shot.var()) == pytest.approx((0.4, 0.4 / 60), rel=0.03)
    impulse = corrupted(GREY, "impulse_noise")
    assert [(impulse == value).mean() for value in (0, 102, 255)] == pytest.approx([0.085, 0.83, 0.085], abs=0.006)


def test_fixed_changes_match_numpy_and_scipy():
    image = NOISE[0]
    large = np.tile(image, (4, 4, 1))  # 80 pixels high, so lengths are 2.5 times as long.
    mean = image.mean(axis=(0, 1))
    coarse = image.reshape(10, 2, 12, 2, 3).mean(axis=(1, 3))
    for found, expected in [
        (corrupted(image, "brightness", 4), np.minimum(image + 51.0, 255)),
        (corrupted(image, "contrast"), mean + 0.15 * (image - mean)),
        (corrupted(image, "pixelate", 4), coarse.repeat(2, axis=0).repeat(2, axis=1)),
        (corrupted(image, "gaussian_blur"), ndimage.gaussian_filter(1.0 * image, (1, 1, 0), mode="nearest")),
        (corrupted(large, "gaussian_blur"), ndimage.gaussian_filter(1.0 * large, (2.5, 2.5, 0), mode="nearest")),
    ]:
        np.testing.assert_allclose(found, expected, atol=0.6)


def test_blurs_spread_a_point_over_a_disc_and_along_a_line():
    point = np.zeros((21, 21, 1), np.uint8)
    point[10, 10] = 255
    offsets = np.mgrid[-10:11, -10:11].reshape(2, -1)

    def spread(name, seed=0):
        mass = corrupted(point, name, seed=seed).ravel()
        np.testing.assert_allclose(offsets @ mass / 255, 0, atol=0.03)
        return np.linalg.eigh(np.cov(offsets, aweights=mass, ddof=0))

    assert spread("defocus_blur").eigenvalues == pytest.approx([2**2 / 4 + 1 / 12] * 2, abs=0.1)  # A pixel adds 1/12.
    (across, along), direction = spread("motion_blur")
    assert across < 0.25 and along == pytest.approx(5**2 / 12, abs=0.3)
    assert abs(direction[:, 1] @ spread("motion_blur", seed=1).eigenvectors[:, 1]) < 0.999


@pytest.mark.slow
def test_noise_depends_on_the_seed_and_the_example_alone():
    def read(images, seed=0, **options):
        return batches.evaluate(CorruptedSource(source(images), "gaussian_noise", 3, seed), **options)["image"][:10]

    first = read(NOISE)
    np.testing.assert_array_equal(read(NOISE[::-1], batch_size=6, replicas=2)[::-1], first)
    assert (read(NOISE, seed=1) != first).mean() > 0.8
    noise = first.astype(float) - NOISE
    assert abs(np.corrcoef(noise[0].ravel(), noise[1].ravel())[0, 1]) < 0.1


@pytest.mark.slow
def test_a_stream_of_varying_sizes_is_corrupted_and_resumes(tmp_path):
    write_tfds(tmp_path, "photos", {"train": 6}, None, classes=3)
    stream = tfds("photos", data_dir=tmp_path, download=False)
    trace = tf.function(lambda image: [corrupt(image, name, 5, 0) for name in CORRUPTIONS], autograph=False)
    assert len(trace.get_concrete_function(stream.info.features["image"]).outputs) == len(CORRUPTIONS)

    def corner(example, random, training):
        return example | {"image": tf.ensure_shape(example["image"][:8, :8], [8, 8, 3])}

    blurred, options = CorruptedSource(stream, "motion_blur", 5, 0), {"batch_size": 4, "prepare": corner}
    whole, clean = batches.train(blurred, 3, **options), batches.train(stream, 3, **options)
    np.testing.assert_array_equal(batches.train(blurred, 1, first_step=2, **options)["image"], whole["image"][8:])
    np.testing.assert_array_equal(whole["label"], clean["label"])
    assert whole["image"].std() < 0.7 * clean["image"].std()


def test_a_suite_names_its_sets_and_tells_them_apart():
    sets = corruption_suite(source, ["contrast", "pixelate"], name="mild")
    assert list(sets) == ["mild.contrast", "mild.pixelate"]
    assert len({each.info.fingerprint for each in (*sets.values(), source())}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corruptions": ["contrst"]}, "Did you mean 'contrast'"),
        ({"corruptions": ["contrast"] * 2}, "none twice"),
        ({"severity": 0}, "from 1 to 5"),
        ({"name": "a.b"}, "name cannot be"),
        ({"source": lambda: source(NOISE / 255)}, "uint8"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UsageError, match=message):
        corruption_suite(**{"source": source, **options})


def test_a_suites_mean_weighs_its_sets_equally():
    scores = {"eval/hits": 0.0, "eval/examples": 5, "c.a/hits": 0.2, "c.a/examples": 10, "c.a/recall/cat": 1.0}
    scores |= {"c.b/hits": 0.6, "c.b/examples": 30, "c.b/recall/cat": 1.0}
    assert suites.means(scores) == pytest.approx({"c/hits": 0.4, "c/examples": 40})
    with pytest.raises(UsageError, match="whose name the mean"):
        suites.means(scores | {"c/examples": 1})


@pytest.mark.slow
def test_cifar10_c_has_the_papers_fifteen_under_cifar10s_class_names(tmp_path):
    write_cifar10_c(tmp_path, [f"{name}_3" for name in suites.CIFAR10_C])
    sets = cifar10_c(severity=3, data_dir=tmp_path, download=False)
    assert len(sets) == 15 and "corrupted.gaussian_noise" in sets and "corrupted.gaussian_blur" not in sets
    assert {each.info.class_names for each in sets.values()} == {CLASSES}
    assert sorted(sets["corrupted.fog"].labels()) == list(range(6))
