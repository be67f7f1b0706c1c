"""The restoration task, from record folders to the export."""

import functools
import io
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from skimage import metrics

import expkit
from expkit.data import DataInfo
from expkit.errors import UsageError
from expkit.experiments.restoration import Restoration, example, scaling
from expkit.experiments.restoration.previews import Previews
from expkit.experiments.restoration.records import tensor_records
from expkit.experiments.restoration.task import _flip
from expkit.models.multi_date import multi_date_unet
from expkit.models.single_date import single_date_resnet
from expkit.randomness import Random
from expkit.session import builder
from tests.data import batches
from tests.runs_on_disk import TWO_REPLICAS, assert_same_run, load, rows, tensors

pytestmark = pytest.mark.bare

SMALL = [
    "model.multi_date_unet.widths=[4, 4]",
    "task.restoration.flips=True",
    "task.restoration.borders=[2, 32]",
    "task.restoration.metrics=[@metric.mse, @metric.psnr]",
    "action.keep_best.export=False",
    "VALIDATION=['valid', 'test']",
    "Experiment.train_steps=6",
    "Experiment.eval_batch_size=4",
    "Experiment.optimizer=@optimizer.sgd",
    "LEARNING_RATE=0.05",
]


def run(data, run_dir, *bindings, mode="train", base=SMALL):
    return expkit.run("restoration.gin", [f"DATA_DIR={str(data)!r}", *base, *bindings], mode, run_dir)


def read(data, split):
    source = tensor_records(data, split)
    return batches.evaluate(source, batch_size=source.info.examples)


def info(arrays):
    return DataInfo(1, {key: tf.TensorSpec(values.shape[1:], values.dtype) for key, values in arrays.items()})


def serve(folder):
    loaded = tf.saved_model.load(str(folder / "export/saved_model"))
    return loaded, sorted(loaded.signatures["serving_default"].structured_input_signature[1])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    example.write_example(folder, tile=16, counts=(10, 5, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    run(data, folder, mode="train_then_eval")
    return folder


@pytest.mark.slow
@pytest.mark.bare("export")
def test_every_set_is_scored_as_numpy_scores_the_export(data, whole):
    result, (loaded, keys) = load(whole / "result.json"), serve(whole)
    assert keys == ["dem", "s1_t", "s1_tm1", "s1_tp1", "s2_t", "s2_tm1", "s2_tp1"]
    for name, split, count in (("eval", "valid", 5), ("test", "test", 3)):
        raw = read(data, split)
        outputs = loaded.signatures["serving_default"](**{key: raw[key] for key in keys})
        target, prediction = raw["s2_target"].astype(float), outputs["s2_target"].numpy().astype(float) * 10000
        expected = {"examples": count, "loss": np.abs(prediction - target).mean() / 10000}
        for prefix, estimate in (("", prediction), ("input_", raw["s2_t"].astype(float))):
            expected[f"{prefix}mse"] = metrics.mean_squared_error(target, estimate)
            expected[f"{prefix}psnr"] = metrics.peak_signal_noise_ratio(target, estimate, data_range=10000)
        assert {key: result[f"{name}/{key}"] for key in expected} == pytest.approx(expected, rel=1e-5)
        np.testing.assert_allclose(outputs["s2_target_pad2"], prediction[:, 2:-2, 2:-2], rtol=1e-5)
        assert Image.open(whole / f"details/step-6/{name}/prediction_s2_target.png").size == (16 * min(count, 4), 16)
    assert load(whole / "best/best.json")["value"] == min(row.get("eval/loss", 1e9) for row in rows(whole))


@pytest.mark.slow
@pytest.mark.bare("export")
def test_the_export_takes_other_tile_sizes(data, whole):
    (loaded, keys), raw = serve(whole), read(data, "test")
    outputs = loaded.signatures["serving_default"](**{key: np.tile(raw[key], (1, 5, 6, 1)) for key in keys})
    assert (outputs["s2_target"].shape, outputs["s2_target_pad32"].shape) == ((3, 80, 96, 4), (3, 16, 32, 4))


@pytest.mark.slow
def test_a_resume_mid_epoch_ends_with_the_same_bits(data, whole, tmp_path):
    resumed = shutil.copytree(whole, tmp_path / "run")
    record = (resumed / "run.json").read_text()
    (resumed / "run.json").write_text(record.replace('"completed"', '"preempted"'))
    shutil.rmtree(resumed / "checkpoints/ckpt-6")
    run(data, resumed)
    assert load(resumed / "run.json")["attempts"][-1]["first_step"] == 5
    assert_same_run(resumed, whole)


@pytest.mark.slow
def test_two_replicas_equal_one(data, whole, tmp_path):
    run(data, tmp_path / "run", *TWO_REPLICAS)
    for one, two in zip(tensors(whole).values(), tensors(tmp_path / "run").values(), strict=True):
        np.testing.assert_allclose(two, one, atol=1e-6)
    assert rows(tmp_path / "run")[-1] == pytest.approx(rows(whole)[-1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.bare("export")
def test_zero_steps_only_export_with_the_other_network(data, tmp_path):
    network = ["task.restoration.network=@model.single_date_resnet", "model.single_date_resnet.blocks=1"]
    run(data, tmp_path / "run", "Experiment.train_steps=0", "model.single_date_resnet.width=2", base=network)
    assert serve(tmp_path / "run")[1] == ["dem", "s1_t", "s2_t"]
    assert load(tmp_path / "run/export/saved_model/export.json")["step"] == 0


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(
    "network",
    [functools.partial(multi_date_unet, widths=[4, 4]), functools.partial(single_date_resnet, blocks=1, width=4)],
)
@pytest.mark.slow
def test_mixed_precision_gives_the_float32_loss_and_gradients(data, network, policy):
    batch = read(data, "test")
    batch["s1_t"][:, 0, 0] = 65535  # Beyond float16 until it is scaled.
    found = []
    for name in ("float32", policy):
        keras.utils.set_random_seed(0)
        with builder.policy(name):
            model = (task := Restoration(network)).build(info(batch))
        with tf.GradientTape() as tape:
            loss, _ = task.loss(model, tf.nest.map_structure(tf.constant, batch), None)
            scaled = loss * 1024
        assert loss.dtype == model.output["s2_target"].dtype == tf.float32
        found.append(
            (float(loss), np.concatenate([np.ravel(g) for g in tape.gradient(scaled, model.trainable_weights)]))
        )
    (loss, gradient), (mixed_loss, mixed_gradient) = found
    assert mixed_loss == pytest.approx(loss, rel=0.01)
    tolerance = 0.05 if policy == "mixed_float16" else 0.15  # bfloat16 has three bits fewer.
    assert 0 < np.linalg.norm(mixed_gradient - gradient) < tolerance * np.linalg.norm(gradient)


def crossed(inputs, outputs):
    tiles = {key: keras.Input(shape, name=key) for key, shape in reversed(inputs.items())}
    return keras.Model(tiles, {"z": tiles["p"] * 1, "a": tiles["q"] * 1})


def test_targets_of_one_shape_are_matched_by_name():
    batch = {key: tf.fill([2, 4, 4, 1], value) for key, value in {"z": 10.0, "a": 300.0, "p": 3.0, "q": 20.0}.items()}
    task = Restoration(crossed, targets=["z", "a"], scales={"z": 10, "a": 100, "p": 2, "q": 4})
    model = task.build(info(batch))
    loss, logs = task.loss(model, batch, None)
    assert (float(loss), float(logs["z/loss"]), float(logs["a/loss"])) == (2.5, 0.5, 2.0)
    results, scores = tf.nest.map_structure(np.asarray, task.evaluate(model, batch, None)), {}
    for metric in task.metrics():
        metric.update(results)
        scores |= metric.result()
    expected = {
        "loss": 2.5,
        "z/loss": 0.5,
        "a/loss": 2,
        "z/mse": 25,
        "a/mse": 40000,
        "z/psnr": 6.0206,
        "a/psnr": -6.0206,
    }
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["s2_targt"]}, "Did you mean 's2_target'"),
        ({"inputs": ["s2_t", "s2_target"]}, "also a target"),
        ({"inputs": ["s2_t", "mask"]}, r"\['mask'\], which .* does not use"),
        ({"scales": {"s3": 1}}, "'s3' decides the scale of none"),
        ({"baselines": {"s2_target": "mask"}}, "a key of the same shape"),
        ({"network": lambda inputs, _: multi_date_unet(inputs, {"other": (4, 4, 4)}, [1])}, r"returns \['other'\]"),
    ],
)
def test_settings_that_do_not_fit_the_data(settings, message):
    arrays = {
        key: np.zeros((1, 4, 4, bands), np.int16) for key, bands in {"s2_t": 4, "s2_target": 4, "mask": 1}.items()
    }
    with pytest.raises(UsageError, match=message):
        Restoration(**{"network": functools.partial(multi_date_unet, widths=[1]), **settings}).build(info(arrays))


def test_scales_go_by_the_longest_prefix_and_are_not_guessed_for_floats():
    specs = {key: tf.TensorSpec([], tf.int16) for key in ("s1_t", "s2_t", "s2_target", "dem")}
    assert scaling.resolve(specs, {}) == {"s1_t": 65535, "s2_t": 10000, "s2_target": 10000, "dem": 10000}
    assert scaling.resolve(specs, {"s": 2, "s2_ta": 3}) == {"s1_t": 2, "s2_t": 2, "s2_target": 3, "dem": 10000}
    with pytest.raises(UsageError, match=r"'s2_t' \(float32\)"):
        scaling.resolve({"s2_t": tf.TensorSpec([], tf.float32)}, {})


def test_flips_move_all_keys_alike():
    coarse = np.tile(np.arange(4.0).reshape(1, 2, 2, 1), (100, 1, 1, 1))
    tiles = {"coarse": tf.constant(coarse), "fine": tf.constant(coarse.repeat(2, 1).repeat(2, 2))}
    flipped = _flip(tiles, Random(0, tf.range(100)))
    np.testing.assert_array_equal(flipped["fine"][:, ::2, ::2], flipped["coarse"])
    assert len(np.unique(flipped["coarse"], axis=0)) == 8


@pytest.mark.bare("description")
def test_previews_show_red_first_and_a_prediction_on_its_targets_range():
    target = np.zeros((1, 1, 2, 4), np.float32)
    target[0, 0, :, 2] = [1, 3]  # Mean 2 and deviation 1: the range is 0 to 4.
    previews = Previews([], ["s2_target"], 1)
    results = previews.measure({"s2_target": tf.constant(target)}, {"s2_target": tf.constant(target * 2)})
    previews.update(tf.nest.map_structure(np.asarray, results))
    reds = {name: np.asarray(Image.open(io.BytesIO(png)))[0, :, 0].tolist() for name, png in previews.files().items()}
    assert reds == {"target_s2_target.png": [64, 191], "prediction_s2_target.png": [128, 255]}


@pytest.mark.slow
def test_the_splits_of_the_example_share_no_pixel(tmp_path, monkeypatch):
    columns = np.broadcast_to(np.arange(640)[None, :, None] // 4, (64, 640, 3)).astype(np.uint8)
    monkeypatch.setattr("sklearn.datasets.load_sample_images", lambda: type("Photos", (), {"images": [columns]}))
    example.write_example(tmp_path, counts=(6, 2, 2))
    seen = [set(read(tmp_path, split)["s2_target"][..., 0].flat) for split in example.STRIPS]
    assert sum(map(len, seen)) == len(set.union(*seen)) == 160
