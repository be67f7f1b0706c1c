import shutil

import keras
import ml_dtypes
import numpy as np
import pytest

import expkit
from expkit import UsageError
from expkit.vision.pretrained import HuggingFace
from tests.runs_on_disk import BLANK, load
from tests.shrunk import BRIEF, photos
from tests.training.short_runs import EAGER
from tests.vision import timm_reference, vit_reference
from tests.vision.test_pretrained import build, served

pytestmark = pytest.mark.bare

IMAGES = np.random.default_rng(0).integers(256, size=(2, 20, 12, 3), dtype="uint8")


@pytest.mark.parametrize(("kind", "prefix", "size"), [("vit", "vit.", (12, 12)), ("dinov2", "", (20, 8))])
def test_the_features_are_numpys_at_any_size(tmp_path, kind, prefix, size):
    images, folder = IMAGES[:, : size[0], : size[1]], vit_reference.write(tmp_path, kind, prefix=prefix)
    tokens = vit_reference.forward(kind, vit_reference.random_weights(kind), images / 255)
    features = served(lambda: HuggingFace(folder, features="both"), images)["features"]
    np.testing.assert_allclose(features, np.concatenate([tokens[:, 0], tokens[:, 1:].mean(1)], 1), atol=1e-4)
    assert HuggingFace(folder).size == {"vit": (12, 12), "dinov2": (8, 8)}[kind]


@pytest.mark.slow
def test_weights_in_bfloat16_and_configs_with_a_byte_order_mark_are_read(tmp_path):
    weights = {name: value.astype(ml_dtypes.bfloat16) for name, value in vit_reference.random_weights("vit").items()}
    folder = vit_reference.write(tmp_path, "vit", weights)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), "utf-8-sig")
    tokens = vit_reference.forward(
        "vit", {name: value.astype("float32") for name, value in weights.items()}, IMAGES / 255
    )
    np.testing.assert_allclose(served(lambda: HuggingFace(folder), IMAGES)["features"], tokens[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "swin"}, "is a swin"),
        ({"use_swiglu_ffn": True}, "with SwiGLU"),
        ({"hidden_act": "quick_gelu"}, "with quick_gelu"),
        ({"num_hidden_layers": 1}, "has encoder.layer.1"),
        ({"patch_size": "four"}, "describe no such network"),
    ],
)
def test_another_architecture_is_refused_with_the_readable_ones(tmp_path, settings, reason):
    folder = vit_reference.write(tmp_path, **settings)
    with pytest.raises(UsageError, match=f"{reason}.* reads ViT and DINOv2 .* ResNets"):
        served(lambda: HuggingFace(folder), IMAGES)


@pytest.mark.parametrize("kind", ["vit", "dinov2", "timm"])
def test_weights_whose_normalisation_is_unknown_are_refused_until_it_is_given(tmp_path, kind):
    if kind == "timm":
        timm_reference.write(tmp_path / "model.safetensors")
    else:
        vit_reference.write(tmp_path, kind)
    name = "config.json" if kind == "timm" else "preprocessor_config.json"
    (tmp_path / name).write_text("{}")
    for _ in ("without the values", "without the file"):
        with pytest.raises(UsageError, match=rf"has no {name} with .* set model\.hugging_face\.inputs"):
            build(lambda: HuggingFace(str(tmp_path)))
        (tmp_path / name).unlink(missing_ok=True)
    layer = HuggingFace(str(tmp_path), inputs="-1..1").network((8, 8)).get_layer("input_scaling")
    np.testing.assert_allclose(layer(IMAGES / 255), IMAGES / 127.5 - 1, atol=1e-6)


def test_a_resnet_refuses_a_transformers_settings(tmp_path):
    path = timm_reference.write(tmp_path / "net.safetensors")
    with pytest.raises(UsageError, match=r"have no effect, since .* is a ResNet"):
        build(lambda: HuggingFace(path, drop_path=0.1))


@pytest.mark.slow
@pytest.mark.bare("export")
def test_finetune_gin_needs_only_the_name_and_trains_the_transformer_gently(workdir):
    folder = vit_reference.write(workdir / "dino")
    one_step = [*BRIEF, "Experiment.train_steps=1", "schedule.warmup_cosine.warmup_epochs=0"]
    settings = [*one_step, "task.classification.freeze=1", "task.classification.classifier='random'"]
    expkit.run("finetune.gin", [*settings, *photos(workdir), f"PRETRAINED={folder!r}"], run_dir="run")
    shutil.rmtree(folder)
    now = {weight.path: weight.numpy() for weight in expkit.load("run").model.weights}
    before = vit_reference.random_weights("dinov2")
    np.testing.assert_array_equal(now["block1_mlp_output/bias"], before["encoder.layer.0.mlp.fc2.bias"])
    # Adam's first step moves every weight by the rate.
    np.testing.assert_allclose(abs(now["final_norm/beta"] - before["layernorm.bias"]), 0.002 * 0.02, rtol=0.02)
    np.testing.assert_allclose(abs(now["classifier/bias"]), 0.002, rtol=0.02)
    assert keras.saving.load_model("run/export/model.keras")(np.zeros([1, 96, 96, 3]))["logits"].shape == (1, 2)


@pytest.mark.slow
def test_simclr_starts_from_a_transformer_and_hands_it_on_at_another_size(workdir):
    weights = f"model.hugging_face.weights={vit_reference.write(workdir / 'dino')!r}"
    unbound = ["Experiment.task=@task.simclr", "Experiment.learning_rate=1e-9"]
    expkit.run(
        [BLANK, "base/image_folder.gin"],
        [*unbound, *BRIEF, EAGER, *photos(workdir), "task.simclr.pretrained=@model.hugging_face", weights],
        run_dir="ssl",
    )
    assert load("ssl/run.json")["attempts"][0]["parent"]["loaded"] == 34
    child = [*BRIEF, EAGER, *photos(workdir), "PRETRAINED='ssl'", "task.classification.image_size=(20, 12)"]
    expkit.run(["simclr_linear_eval.gin", "base/image_folder.gin"], child, "train", "linear")
    expected = vit_reference.forward("dinov2", vit_reference.random_weights("dinov2"), IMAGES / 255)[:, 0]
    np.testing.assert_allclose(expkit.load("linear").predict(image=IMAGES)["features"], expected, atol=1e-4)
