"""Writes model.keras, once it is known to load and to compute what the model does."""

import inspect
import logging
import re
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from expkit.runs import seal
from expkit.runtime import internals
from expkit.storage import atomic

log = logging.getLogger(__name__)

_FREE_SIZE = 32
_LAMBDA_ADVICE = (
    " A Lambda layer loses the names that its function takes from its module, such as `tf`. Write a layer class with "
    "a `get_config` instead."
)


class KerasFile:
    """Saves a model any number of times. Only its weights change, so only the first file is loaded again.

    Args:
        served: The export's inputs, which stand in for those of a model that declares none.
    """

    def __init__(self, model: keras.Model, served: Mapping[str, tf.TensorSpec]) -> None:
        self._model, self._served = model, served
        self._loads: bool | None = None

    def write(self, path: Path) -> bool:
        """Returns whether the file was written. If not, an earlier file is removed, since its weights are outdated."""
        atomic.recover(path.parent, path.name)
        seal.keep_if_edited(path)
        with tempfile.TemporaryDirectory() as scratch:  # Keras requires the suffix, which a temporary name lacks.
            saved = Path(scratch, path.name)
            if self._loads is not False:
                self._loads = self._save(saved) and (self._loads or self._check(saved))
            if self._loads:
                seal.add(saved)
                with atomic.staged(path) as draft:
                    shutil.copyfile(saved, draft)
            else:
                path.unlink(missing_ok=True)
        return bool(self._loads)

    def _save(self, path: Path) -> bool:
        try:
            self._model.save(path)
        except (NotImplementedError, TypeError, ValueError) as error:
            log.info("%s is left out: the model or one of its layers needs a `get_config`.", path.name)
            log.debug("Keras says: %s", error)
            return False
        return True

    def _check(self, path: Path) -> bool:
        layers = internals.all_layers(self._model)
        lambdas = [layer for layer in layers if isinstance(layer, keras.layers.Lambda)]
        custom = _unregistered(layers)
        options: dict[str, Any] = {"custom_objects": custom} if custom else {}
        if any(getattr(layer.function, "__name__", "") == "<lambda>" for layer in lambdas):
            options["safe_mode"] = False
        if self._model.compiled:
            options["compile"] = False
        # Building a model draws seeds and numbers its layers, which must not affect the run.
        with (
            internals.global_seed(0),
            internals.fresh_names(),
            tf.device("CPU:0"),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                loaded = keras.saving.load_model(path, **options)
                has_own_code = lambdas or any(_is_users(type(layer)) for layer in layers)
                fault = self._difference(loaded) if has_own_code else None
            except Exception as error:  # The user's code runs here, and may raise anything.
                fault = f"Keras cannot load and call it ({_cause(error)}).{_LAMBDA_ADVICE if lambdas else ''}"
        if fault:
            log.warning("%s is left out: %s The SavedModel and expkit.load are not affected.", path.name, fault)
        elif options:
            names = "{" + ", ".join(f"{name!r}: {name}" for name in custom) + "}"
            shown = ", ".join(f"{key}={names if key == 'custom_objects' else value}" for key, value in options.items())
            log.info("Load %s with keras.saving.load_model(path, %s).", path.name, shown)
        return not fault

    def _difference(self, loaded: keras.Model) -> str | None:
        """Calls both models on made-up inputs."""
        declared = (
            self._model.inputs if isinstance(self._model, keras.Sequential) else getattr(self._model, "input", None)
        )
        if declared is None:
            declared = dict(self._served)
        if len(flat := tf.nest.flatten(declared)) == 1 and not isinstance(getattr(self._model, "input", None), Mapping):
            declared = flat[0]
        inputs = tf.nest.map_structure(_made_up, declared)
        try:
            expected, again = _outputs(self._model, inputs), _outputs(self._model, inputs)
        except Exception:  # It takes other inputs than the export, or refuses made-up values.
            return None
        found = _outputs(loaded, inputs)
        if _agree(expected, again) and not _agree(expected, found):  # A model that samples cannot be compared.
            return "once loaded, it computes other outputs. Have each layer's `get_config` return all its arguments."
        return None


def _is_users(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in ("keras", "expkit", "builtins")


def _unregistered(layers: list[keras.Layer]) -> dict[str, Any]:
    """Returns the classes and functions that Keras cannot find by name: layers, activations, regularizers and so on."""
    parts = [*layers, *(value for layer in layers for value in vars(layer).values())]
    functions = [part for part in parts if inspect.isfunction(part) and part.__name__ != "<lambda>" and _is_users(part)]
    classes = [type(part) for part in parts if hasattr(type(part), "get_config")]
    outside: list[Any] = [own for own in (*classes, *functions) if not own.__module__.startswith("keras.")]
    return {own.__name__: own for own in outside if keras.saving.get_registered_name(own) == own.__name__}


def _made_up(spec: Any) -> tf.Tensor:
    shape, dtype = [spec.shape[0] or 2, *(size or _FREE_SIZE for size in spec.shape[1:])], tf.as_dtype(spec.dtype)
    if dtype == tf.string:
        return tf.fill(shape, "a")
    return tf.cast(np.random.default_rng(0).uniform(0, 2, shape), dtype)


def _outputs(model: keras.Model, inputs: Any) -> list[np.ndarray]:
    return [np.asarray(values) for values in tf.nest.flatten(model(inputs, training=False))]


def _agree(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    def is_close(one: np.ndarray, other: np.ndarray) -> bool:
        if one.dtype.kind != "f" or one.shape != other.shape:
            return np.array_equal(one, other)
        largest = np.abs(one[np.isfinite(one)]).max(initial=0)
        return np.allclose(one, other, rtol=0, atol=1e-3 * largest, equal_nan=True)

    return len(ours) == len(theirs) and all(map(is_close, ours, theirs))


def _cause(error: BaseException) -> str:
    """Keras wraps the first error in others, which quote the model's whole config."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    text = re.sub(r"\x1b\[\d+m|Exception encountered when calling .*", "", str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text[:200].rstrip('.')}"
