"""Turns the elements that `model.fit` takes into single examples with named features."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from expkit.data.source import Features
from expkit.errors import UsageError


def is_batched(spec: Any, title: str, declared: bool | None) -> bool:
    """Checks a dataset's `element_spec`, and infers whether its elements are batches unless that is `declared`."""
    leaves = tf.nest.flatten(spec)
    for leaf in leaves:
        if not isinstance(leaf, tf.TensorSpec | tf.RaggedTensorSpec) or leaf.shape.rank is None:
            raise UsageError(
                f"{title} gives {leaf}, and only dense or ragged tensors of known rank can be batched. Use "
                "tf.sparse.to_dense, and state shapes with tf.ensure_shape."
            )
    leading = {leaf.shape[0] if leaf.shape.rank else "scalar" for leaf in leaves}
    if declared and "scalar" in leading:
        raise UsageError(f"dataset.from_tf_data.batched is True, but {title} gives scalars.")
    if declared is not None or "scalar" in leading or len(leading) > 1:
        return bool(declared)
    # A first axis of any length could also be time, as in pairs of token sequences.
    if leading == {None} and (len({leaf.dtype for leaf in leaves}) > 1 or any(leaf.shape.rank > 1 for leaf in leaves)):
        return True
    raise UsageError(
        f"{title} gives tensors of the shapes {', '.join(str(leaf.shape) for leaf in leaves)}, whose first axis may be "
        "a batch or part of one example. Set dataset.from_tf_data.batched to True or False."
    )


def is_ragged(spec: Any) -> bool:
    return any(isinstance(leaf, tf.RaggedTensorSpec) for leaf in tf.nest.flatten(spec))


def as_features(element: Any, has_classes: bool) -> Features:
    """Names the parts of `x`, `(x, y)` or `(x, y, sample_weight)`, and narrows float64 and class indices."""
    parts = element if type(element) is tuple else (element,)
    if len(parts) > 3:
        raise UsageError("A pipeline's elements must be x, (x, y) or (x, y, sample_weight). Put several inputs in x.")
    x = parts[0]
    is_image = tf.is_tensor(x) and x.dtype == tf.uint8 and x.shape.rank == 3
    named = list(_named("image" if is_image else "" if _has_names(x) else "input", x))
    for stem, part in zip(("label", "sample_weight"), parts[1:], strict=False):
        named += _named(stem, part)
    features: Features = {}
    for name, values in named:
        if name in features:
            raise UsageError(f"A pipeline's elements have two parts named {name!r}. Rename that input.")
        if isinstance(values, tf.RaggedTensor):
            raise UsageError(f"The rows of {name!r} differ in length within one example. Pad them with `to_tensor()`.")
        features[name] = tf.cast(values, tf.float32) if values.dtype == tf.float64 else values
    if has_classes and "label" in features and features["label"].dtype.is_integer:
        features["label"] = tf.cast(features["label"], tf.int32)
    return features


def _has_names(part: Any) -> bool:
    return isinstance(part, Mapping) or hasattr(part, "_asdict")


def _named(stem: str, part: Any) -> list[tuple[str, tf.Tensor]]:
    if tf.is_tensor(part):
        return [(stem, part)]
    part = part._asdict() if hasattr(part, "_asdict") else part
    items = part.items() if _has_names(part) else enumerate(part or ())
    return [leaf for key, inner in items for leaf in _named(f"{stem}_{key}" if stem else str(key), inner)]
