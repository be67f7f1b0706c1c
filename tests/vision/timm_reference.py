"""A timm ResNet in NumPy, in PyTorch's layout and straight from the tensors' names, and small files in that format."""

import itertools
import json

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file


def forward(tensors, images, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    """Returns the pooled features, in float64, of images [batch, height, width, 3] in [0, 1]."""

    def windows(x, size, stride, fill=0.0):
        padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2], constant_values=fill)
        return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]

    def layer(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"].astype(float)
        x = np.einsum("nchwij,ocij->nohw", windows(x, kernel.shape[-1], stride), kernel, optimize=True)
        centre, variance, scale, offset = (
            tensors[f"{norm}.{name}"][:, None, None] for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - centre) / np.sqrt(variance + 1e-5) * scale + offset

    x = ((images - np.array(mean)) / np.array(std)).transpose(0, 3, 1, 2)
    x = windows(layer(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max(axis=(4, 5))
    for group in range(1, 5):
        for block in itertools.count():
            name, stride = f"layer{group}.{block}", 2 if group > 1 and block == 0 else 1
            if f"{name}.conv1.weight" not in tensors:
                break
            if f"{name}.conv3.weight" in tensors:
                y = layer(x, f"{name}.conv1", f"{name}.bn1").clip(0)
                y = layer(y, f"{name}.conv2", f"{name}.bn2", stride).clip(0)
                y = layer(y, f"{name}.conv3", f"{name}.bn3")
            else:
                y = layer(x, f"{name}.conv1", f"{name}.bn1", stride).clip(0)
                y = layer(y, f"{name}.conv2", f"{name}.bn2")
            if f"{name}.downsample.0.weight" in tensors:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = (x + y).clip(0)
    return x.mean(axis=(2, 3))


def random_resnet(bottleneck=False, blocks=(1, 1, 1, 1)):
    rng, tensors = np.random.default_rng(0), {}

    def layer(conv, norm, inputs, outputs, size):
        tensors[f"{conv}.weight"] = rng.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))
        for name, centre in {"weight": 1, "bias": 0.1, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{norm}.{name}"] = centre + rng.uniform(-0.3, 0.3, outputs)
        tensors[f"{norm}.num_batches_tracked"] = np.zeros([1])

    layer("conv1", "bn1", 3, channels := 4, 7)
    for group, count in enumerate(blocks, start=1):
        for block in range(count):
            name, width = f"layer{group}.{block}", 2 + 2 * group
            plan = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3), (width, 3)]
            if plan[-1][0] != channels:
                layer(f"{name}.downsample.0", f"{name}.downsample.1", channels, plan[-1][0], 1)
            for index, (outputs, size) in enumerate(plan, start=1):
                layer(f"{name}.conv{index}", f"{name}.bn{index}", channels, channels := outputs, size)
    tensors |= {"fc.weight": rng.normal(size=(7, channels)), "fc.bias": np.zeros(7)}
    return {key: value.astype(np.float32) for key, value in tensors.items()}


def write(path, tensors=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors or random_resnet(), path)
    inputs = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    path.with_name("config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": inputs}))
    return str(path)
