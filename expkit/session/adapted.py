"""Keeps what Keras preprocessing layers have learnt in `adapt` the same in every build of a run's model.

A model is built again for a resume, an export and `expkit.load`. Each build runs the user's `adapt` anew, perhaps on
data in another order, and restoring the variables would not undo that: these layers keep their state elsewhere.
"""

import hashlib
import json
from typing import Any

import keras
import numpy as np

from expkit.errors import UsageError
from expkit.runtime import internals
from expkit.session.build_facts import remembered


def pin(model: keras.Model) -> None:
    """Gives the layers the state of the run's first build. Call it while `recalling` the run's memory."""
    for place, layer in enumerate(internals.all_layers(model)):
        key = f"adapted/{place}/{layer.name}"
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            _pin_moments(key, layer)
        elif isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
            layer.bin_boundaries = _first(key, np.asarray(layer.bin_boundaries).tolist())
        elif hasattr(layer, "lookup_table") and hasattr(layer, "get_vocabulary"):
            digest = hashlib.sha256(json.dumps([str(word) for word in layer.get_vocabulary()]).encode()).hexdigest()
            if _first(key, digest) != digest:
                raise UsageError(
                    f"The layer {layer.name} has another vocabulary than when this run's model was first built, so the "
                    "weights no longer fit it. Adapt it on the same data every time, or pass it a fixed vocabulary."
                )


def _pin_moments(key: str, layer: keras.layers.Normalization) -> None:
    own = [values.tolist() for values in layer.get_weights()]
    if (first := _first(key, own)) != own:
        layer.set_weights([np.array(values) for values in first])
        layer.finalize_state()


def _first(key: str, value: Any) -> Any:
    return remembered(key, lambda: value)
