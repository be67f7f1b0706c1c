"""Finds and reads a model in Hugging Face's layout: model.safetensors, and JSON files beside it."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from expkit.errors import UsageError, extra

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"

_WEIGHTS = "model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")


class Unreadable(Exception):
    """The model is of another architecture. The message follows its name, as in 'is a swin'."""


class Unscaled(Exception):
    """The model's files do not say how its inputs are normalised. The message names the file that should."""


class Files:
    """Downloads each file when it is first needed, so that the config can refuse a model before its weights arrive.

    Args:
        weights: A Hugging Face name, a .safetensors file or a folder.
        selector: The component to name in messages.
    """

    def __init__(self, weights: str, selector: str) -> None:
        self._name, self._selector, self._key = weights, selector, f"{selector}.weights"
        self._path = path = Path(weights).expanduser().absolute()
        is_file = path.exists() or path.suffix in (".safetensors", ".pth", ".pt", ".bin", ".keras", ".h5")
        self._remote = None if is_file else _HUB_NAME.fullmatch(weights)

    @functools.cached_property
    def weights(self) -> Path:
        if self._remote:
            return self._download(_WEIGHTS, self._commit)
        if not (path := self._path / _WEIGHTS if self._path.is_dir() else self._path).is_file():
            raise UsageError(
                f"{self._key}: there is no {path}. Give a .safetensors file, or a Hugging Face name such as "
                "'timm/resnet18.a1_in1k'. To start from a run, use simclr_finetune.gin or @model.from_run."
            )
        return path

    def settings(self, name: str) -> dict[str, Any]:
        """Returns the content of a JSON file, or nothing if local weights have no such file beside them."""
        path = self._download(name, self._commit) if self._remote else self.weights.with_name(name)
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise UsageError(f"{self._key}: {path} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise UsageError(f"{self._key}: {path} is not a model's config.")
        return content

    def tensors(self) -> dict[str, np.ndarray]:
        safetensors, arrays = (
            extra(name, "pretrained", self._selector) for name in ("safetensors", "safetensors.numpy")
        )
        try:
            tensors = arrays.load_file(self.weights)
        except (safetensors.SafetensorError, OSError, TypeError) as error:
            raise UsageError(f"{self._key}: {self.weights} cannot be read as safetensors: {error}") from None
        return {key: tensors[key] for key in sorted(tensors) if not key.endswith(".num_batches_tracked")}

    @functools.cached_property
    def _commit(self) -> str:
        """The config's cache folder is named after its commit, which pins the other files to the same one."""
        assert self._remote
        return self._download(CONFIG, self._remote[2]).parent.name

    def _download(self, file: str, revision: str | None) -> Path:
        assert self._remote
        hub = extra("huggingface_hub", "pretrained", self._selector)
        try:
            return Path(hub.hf_hub_download(self._remote[1], file, revision=revision))
        except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
            raise UsageError(
                f"{self._key}: {self._name!r} is not a local file, and Hugging Face did not supply its {file}: {error}"
            ) from None
