"""ViT and DINOv2 in NumPy, straight from the tensors' names in `transformers`, and tiny models in that format."""

import json

import cv2
import numpy as np
from safetensors.numpy import save_file
from scipy.special import erf, softmax

WIDTH, HEADS, PATCH, GRID = 8, 2, 4, 3
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


def random_weights(kind, seed=0):
    shapes = {"embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH), "layernorm": (WIDTH,)}
    lone = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 1 + GRID**2, WIDTH)}
    for block in ("encoder.layer.0.", "encoder.layer.1."):
        own = zip(NAMES[kind], [(WIDTH,), (WIDTH,), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)], strict=True)
        shapes |= {block + name: shape for name, shape in own}
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            shapes[f"{block}attention.{name}"] = (WIDTH, WIDTH)
        if kind == "dinov2":
            lone |= {f"{block}layer_scale{index}.lambda1": (WIDTH,) for index in (1, 2)}
    for name, shape in shapes.items():
        lone |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in lone.items()}


def write(folder, kind="dinov2", weights=None, prefix="", **settings):
    folder.mkdir(parents=True, exist_ok=True)
    weights = weights or random_weights(kind)
    save_file({prefix + name: value for name, value in weights.items()}, folder / "model.safetensors")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS, "patch_size": PATCH}
    hidden = {"intermediate_size": 2 * WIDTH} if kind == "vit" else {"mlp_ratio": 2}
    config = {"model_type": kind, "image_size": GRID * PATCH, **sizes, **hidden, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    size = {"size": 12} if kind == "vit" else {"size": {"shortest_edge": 10}, "crop_size": {"height": 8, "width": 8}}
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD, **size}))
    return str(folder)


def forward(kind, weights, images):
    """Returns the final tokens of images in [0, 1]. OpenCV resizes with the same cubic kernel as PyTorch."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].reshape(len(weights[f"{name}.bias"]), -1).T + weights[f"{name}.bias"]

    def norm(x, name):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, rows, columns = len(images), images.shape[1] // PATCH, images.shape[2] // PATCH
    patches = ((images - MEAN) / STD).reshape(batch, rows, PATCH, columns, PATCH, 3).transpose(0, 1, 3, 5, 2, 4)
    x = linear(patches.reshape(batch, rows * columns, -1), "embeddings.patch_embeddings.projection")
    positions = weights["embeddings.position_embeddings"][0]
    planes = positions[1:].T.reshape(WIDTH, GRID, GRID).astype("float64")
    grid = np.stack([cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_CUBIC) for plane in planes], -1)
    first = np.repeat(weights["embeddings.cls_token"] + positions[0], batch, 0)
    x = np.concatenate([first, x + grid.reshape(-1, WIDTH)], 1)
    for block in ("encoder.layer.0.", "encoder.layer.1."):
        before, after, widen, narrow = (block + name for name in NAMES[kind])
        scales = [weights.get(f"{block}layer_scale{index}.lambda1", 1) for index in (1, 2)]
        q, k, v = (
            linear(norm(x, before), f"{block}attention.attention.{name}").reshape(batch, -1, HEADS, WIDTH // HEADS)
            for name in ("query", "key", "value")
        )
        attention = softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(WIDTH // HEADS), -1)
        attended = np.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape)
        x = x + scales[0] * linear(attended, f"{block}attention.output.dense")
        hidden = linear(norm(x, after), widen)
        x = x + scales[1] * linear(hidden * (1 + erf(hidden / np.sqrt(2))) / 2, narrow)
    return norm(x, "layernorm")
