"""Reads ViT and DINOv2 in the format of Hugging Face's `transformers`."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from expkit.models.vit import Architecture
from expkit.vision.pretrained.hub import CONFIG, PREPROCESSOR, Files, Unreadable, Unscaled

log = logging.getLogger(__name__)

# A config may leave out what equals these defaults of `transformers`.
_SHARED = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "num_channels": 3,
    "hidden_act": "gelu",
    "qkv_bias": True,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"patch_size": 16, "intermediate_size": 3072, "layer_norm_eps": 1e-12},
    "dinov2": {"patch_size": 14, "mlp_ratio": 4, "layer_norm_eps": 1e-6},
}
_REGULARIZERS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")
# The names that a block's layer has in DINOv2 and in ViT.
_PARTS = {
    "norm1": ("norm1", "layernorm_before"),
    "norm2": ("norm2", "layernorm_after"),
    "attention_output": ("attention.output.dense",),
    "mlp_hidden": ("mlp.fc1", "intermediate.dense"),
    "mlp_output": ("mlp.fc2", "output.dense"),
    "scale1": ("layer_scale1",),
    "scale2": ("layer_scale2",),
}
_OUTSIDE_BLOCKS = {
    "stem_conv/kernel": "embeddings.patch_embeddings.projection.weight",
    "stem_conv/bias": "embeddings.patch_embeddings.projection.bias",
    "stem_tokens/class_token": "embeddings.cls_token",
    "stem_tokens/positions": "embeddings.position_embeddings",
    "final_norm/gamma": "layernorm.weight",
    "final_norm/beta": "layernorm.bias",
}


def layout(files: Files, given: Sequence[Sequence[float]] | None) -> dict[str, Any]:
    """Reads the architecture from the config, and the size and scaling of inputs from the preprocessor's.

    The `given` mean and standard deviation take the place of the preprocessor's file.
    """
    config = files.settings(CONFIG)
    if (kind := str(config["model_type"])) not in _DEFAULTS:
        raise Unreadable(f"is a {kind}")
    config = _SHARED | _DEFAULTS[kind] | config
    if config["hidden_act"] != "gelu" or config.get("use_swiglu_ffn"):
        raise Unreadable(f"is a {kind} with {'SwiGLU' if config.get('use_swiglu_ffn') else config['hidden_act']}")
    inputs = config | ({"image_mean": given[0], "image_std": given[1]} if given else files.settings(PREPROCESSOR))
    # The architecture does not tell: Google's ViT takes -1 to 1, and DINO, which is a ViT too, ImageNet's scaling.
    if inputs.get("do_normalize") is not False and None in (inputs.get("image_mean"), inputs.get("image_std")):
        raise Unscaled(f"{PREPROCESSOR} with image_mean and image_std")
    if rates := [f"{key} = {config[key]}" for key in _REGULARIZERS if config.get(key)]:
        log.warning(
            "The model's config has %s. Training here applies only the component's drop_path.", ", ".join(rates)
        )
    try:
        return {"transformer": dataclasses.asdict(_architecture(config)), **_inputs(inputs)}
    except (TypeError, ValueError, KeyError, ZeroDivisionError) as error:
        raise Unreadable(f"has settings that describe no such network ({error})") from None


def take(tensors: dict[str, np.ndarray], network: keras.Model) -> list[np.ndarray | None]:
    """Removes the value of each of the network's weights from `tensors`, and returns them in Keras's layout."""
    for key in list(tensors):  # A model with a head has the encoder under its type's name.
        tensors[re.sub(r"^(vit|dinov2)\.", "", key)] = tensors.pop(key)
    values = [_value(tensors, *variable.path.split("/")[-2:]) for variable in network.weights]
    if strangers := [key for key in tensors if re.match(r"encoder\.|embeddings\.(?!mask_token)", key)]:
        raise Unreadable(f"has {strangers[0]}")
    return values


def _architecture(config: dict[str, Any]) -> Architecture:
    width, patch_size, is_vit = int(config["hidden_size"]), int(config["patch_size"]), config["model_type"] == "vit"
    return Architecture(
        patch_size=patch_size,
        width=width,
        depth=int(config["num_hidden_layers"]),
        heads=int(config["num_attention_heads"]),
        hidden_width=int(config["intermediate_size"] if is_vit else width * config["mlp_ratio"]),
        grid=[side // patch_size for side in _sides(config["image_size"])],
        layer_scale=None if is_vit else 1.0,
        attention_bias=config["qkv_bias"],
        epsilon=float(config["layer_norm_eps"]),
    )


def _inputs(settings: dict[str, Any]) -> dict[str, Any]:
    crop = settings.get("do_center_crop") is not False and settings.get("crop_size")
    # DINOv2's `image_size` is that of its last epochs, 518. It is evaluated at 224.
    size = crop or settings.get("size") or (settings["image_size"] if settings["model_type"] == "vit" else 224)
    mean, std = (0, 1) if settings.get("do_normalize") is False else (settings["image_mean"], settings["image_std"])
    factor = 255 * (1 if settings.get("do_rescale") is False else settings.get("rescale_factor", 1 / 255))
    mean, std = (np.broadcast_to(values, settings["num_channels"]) / factor for values in (mean, std))
    return {"size": _sides(size), "mean": mean.tolist(), "std": std.tolist()}


def _sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    return [int(side) for side in np.broadcast_to(size, 2)]


def _value(tensors: dict[str, np.ndarray], layer: str, variable: str) -> np.ndarray | None:
    block = re.fullmatch(r"block(\d+)_(\w+)", layer)
    if not block:
        value = tensors.pop(_OUTSIDE_BLOCKS[f"{layer}/{variable}"], None)
        return value if value is None else value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.ravel()
    start, part = f"encoder.layer.{int(block[1]) - 1}", block[2]
    end = "lambda1" if part.startswith("scale") else "weight" if variable in ("kernel", "gamma") else "bias"
    names = [f"attention.attention.{name}" for name in ("query", "key", "value")] if part == "qkv" else _PARTS[part]
    found = [tensors.pop(key) for name in names if (key := f"{start}.{name}.{end}") in tensors]
    return np.concatenate(found).T if found else None
