"""Pretrained encoders from `keras.applications` or from a Keras model file."""

import abc
import functools
import hashlib
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import h5py
import keras
import numpy as np

from expkit.augment.geometry import Size
from expkit.build_facts import remembered
from expkit.errors import UsageError, suggest
from expkit.models import wiring
from expkit.parameters import ModelFactory, PositiveInt
from expkit.registry import register
from expkit.vision.pretrained import scaling
from expkit.vision.pretrained.scaling import Scaling
from expkit.vision.pretrained.source import Pretrained, Weights, sha256


class _KerasModel(Pretrained):
    """Stores the config of the model that `_open` returns with the run, and builds the network from that config."""

    _scaling: Scaling

    @abc.abstractmethod
    def _open(self) -> tuple[keras.Model, Weights]:
        """Returns the part of the trained model to use, and a `Weights` without `values` that describes its origin.

        Variables that could not be loaded are NaN.
        """

    @property
    def size(self) -> Size | None:
        return wiring.fixed_size(self._untrained)

    def network(self, size: Size) -> keras.Model:
        resized = wiring.resized(self._untrained, size)
        image = keras.Input(resized.inputs[0].shape[1:], name="image")
        return keras.Model(image, resized(scaling.apply(image, self._scaling)), name="scaled")

    def read(self, network: keras.Model) -> Weights:
        model, origin = self._opened
        arrays: dict[int, np.ndarray] = {}
        for own, other in zip(wiring.leaves(self._untrained), wiring.leaves(model), strict=True):
            if not _is_adapted(other):
                pairs = zip(own.weights, other.weights, strict=True)
                arrays |= {id(variable): trained.numpy() for variable, trained in pairs}
        values = [arrays[id(variable)] for variable in network.weights]
        found = [None if np.isnan(value).all() else value for value in values]
        return Weights(found, origin.unused, origin.description, origin.record)

    @functools.cached_property
    def _opened(self) -> tuple[keras.Model, Weights]:
        return self._open()

    @functools.cached_property
    def _untrained(self) -> keras.Model:
        # The config is stored as a string, so that no JSON writer can reorder its keys.
        config = remembered(self.selector, lambda: json.dumps(_portable_config(self._opened[0])))
        return keras.saving.deserialize_keras_object(json.loads(config))


@register("model", "keras_application")
class KerasApplication(_KerasModel):
    """A network from keras.applications, for task.classification.pretrained.

    It includes the network's input preprocessing, and leaves out its classification head (`include_top=False`).

    Args:
        name: The name in keras.applications, such as 'ResNet50V2' or 'EfficientNetB0'.
        weights: 'imagenet', which Keras downloads, or a weights file for the network without its classification head.
        exclude: Regular expressions. Variables whose path matches one are not loaded, and keep their initial values.
    """

    selector = "model.keras_application"

    def __init__(
        self, name: str, weights: Literal["imagenet"] | Path = "imagenet", exclude: Sequence[str] = ()
    ) -> None:
        super().__init__(exclude)
        known = {key: value for key, value in vars(keras.applications).items() if inspect.isfunction(value)}
        if name not in known:
            raise UsageError(f"model.keras_application.name: Keras has no {name!r}.{suggest(name, known)}")
        self._name, self._make, self._weights = name, known[name], weights
        found = scaling.identify(sys.modules[self._make.__module__].preprocess_input)
        if not found:
            raise UsageError(f"model.keras_application cannot express the preprocessing of {name}.")
        self._scaling = found

    def _open(self) -> tuple[keras.Model, Weights]:
        if self._weights != "imagenet":
            if self._name.startswith("EfficientNetB"):
                raise UsageError(
                    f"Keras scales the input of {self._name} differently when it does not fetch the weights itself, "
                    "so a file of weights is ambiguous. Save the whole model as .keras and use @model.from_file."
                )
            _require_file(Path(self._weights), "model.keras_application.weights")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`input_shape` is undefined")
                model = self._make(include_top=False, weights=str(self._weights))
        except Exception as error:  # A failed download is a bare Exception.
            raise UsageError(f"model.keras_application: {self._name} with {self._weights}: {error}") from None
        digest = hashlib.sha256(b"".join(value.tobytes() for value in model.get_weights())).hexdigest()
        record = {"application": self._name, "weights": str(self._weights), "sha256_of_values": digest}
        return model, Weights((), (), f"{self._name} ({self._weights})", record)


@register("model", "from_file")
class FromFile(_KerasModel):
    """A model in a .keras file, or weights in a .weights.h5 file, for task.classification.pretrained.

    Args:
        inputs: The input scaling that the model was trained with, which the file does not record. 'torch' standardises
            by ImageNet's mean and standard deviation. 'caffe' is BGR from 0 to 255, minus ImageNet's mean. expkit's own
            models take '0..1'.
        layer: The layer whose output gives the features. Feature maps are average-pooled. None uses the output named
            `features`, or else the model's only output.
        architecture: For a .weights.h5 file, the model that the weights were saved from.
        input_shape: For a .weights.h5 file, the height, width and channels of that model's input.
        exclude: Regular expressions. Variables whose path matches one are not loaded, and keep their initial values.
    """

    selector = "model.from_file"

    def __init__(
        self,
        path: Path,
        inputs: Scaling,
        layer: str | None = None,
        architecture: ModelFactory | None = None,
        input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(exclude)
        self._path, self._scaling, self._layer = Path(path), inputs, layer
        self._make: Callable[[], keras.Model] | None = None
        if self._path.name.endswith(".weights.h5"):
            if not (architecture and input_shape):
                raise UsageError(
                    "A .weights.h5 file holds no model: set model.from_file.architecture and .input_shape."
                )
            self._make = functools.partial(architecture, input_shape)
        elif self._path.suffix != ".keras":
            raise UsageError(f"model.from_file.path must end in .keras or .weights.h5, and is {path}.")
        elif architecture or input_shape:
            raise UsageError("model.from_file.architecture and .input_shape have no effect on a .keras file.")

    def _open(self) -> tuple[keras.Model, Weights]:
        _require_file(self._path, "model.from_file.path")
        unused: list[str] = []
        model = self._make() if self._make else None
        try:
            if model is None:
                model = keras.saving.load_model(self._path, compile=False)
            else:
                unused = _load_what_fits(model, self._path)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"model.from_file.path: Keras cannot read {self._path}: {str(error)[:600]}") from None
        part = wiring.cut(model, self._layer, "model.from_file.layer")
        used = set(map(id, part.weights))
        unused += [variable.path for variable in model.weights if id(variable) not in used]
        return part, Weights((), unused, str(self._path), {"file": str(self._path), "sha256": sha256(self._path)})


def _require_file(path: Path, key: str) -> None:
    if not path.is_file():
        raise UsageError(f"{key}: there is no file {path}.")


def _load_what_fits(model: keras.Model, path: Path) -> list[str]:
    """Loads a .weights.h5 file, and returns the names of its unused arrays. Variables that it lacks become NaN."""
    for variable in model.weights:
        if keras.backend.is_float_dtype(variable.dtype):
            variable.assign(np.full(variable.shape, np.nan))
    with warnings.catch_warnings(action="ignore"):
        model.load_weights(path, skip_mismatch=True)
    taken = {value.tobytes() for value in model.get_weights()}
    with h5py.File(path) as file:
        names: list[str] = []
        file.visit(names.append)
        arrays = [name for name in names if isinstance(file[name], h5py.Dataset) and not name.startswith("optimizer")]
        return [name for name in arrays if np.asarray(file[name]).tobytes() not in taken]


def _is_adapted(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Normalization) and bool(layer.weights)


def _portable_config(model: keras.Model) -> dict[str, Any]:
    """Returns the config of `model` without `trainable` flags or dtype policies, so that the run's own apply.

    The statistics of adapted `Normalization` layers are written into the config. Such a layer copies its variables when
    it is built, so restoring them from a checkpoint would have no effect.
    """
    adapted = [layer for layer in wiring.leaves(model) if _is_adapted(layer)]

    def visit(entry: dict[str, Any]) -> None:
        config = entry["config"]
        if entry["class_name"] != "InputLayer":
            config.pop("dtype", None)
            config.pop("trainable", None)
        if entry["class_name"] == "Normalization" and config["mean"] is None:
            layer = adapted.pop(0)
            config.update(mean=layer.adapt_mean.numpy().tolist(), variance=layer.adapt_variance.numpy().tolist())
            if not np.isfinite(layer.adapt_mean.numpy()).all():
                raise UsageError(f"The pretrained weights lack the statistics of the layer {layer.name!r}.")
        for inner in config.get("layers", ()):
            visit(inner)

    serialised = keras.saving.serialize_keras_object(model)
    visit(serialised)
    return serialised
