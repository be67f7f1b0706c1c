"""Lets a config refer to Keras's own losses and metrics, as in `@keras.losses.Huber`, and bind their parameters."""

import importlib
import re
from collections.abc import Iterable, Mapping

from expkit.config.statements import Binding, Reference, leaves
from expkit.errors import UsageError, suggest
from expkit.registry import Component

_KINDS = {"keras.losses": "loss", "keras.metrics": "metric"}
_SELECTOR = re.compile(r"(keras\.losses|keras\.metrics)\.(\w+)")


def components(bindings: Iterable[Binding], known: Mapping[str, Component]) -> dict[str, Component]:
    """Returns those that `bindings` name, unless the user has registered something under that name."""
    found = {}
    for binding in bindings:
        references = [leaf.selector for leaf in leaves(binding.value) if isinstance(leaf, Reference)]
        for match in filter(None, map(_SELECTOR.fullmatch, [binding.key.selector, *references])):
            selector, package, name = match.group(0, 1, 2)
            if any(f".{full}".endswith(f".{selector}") for full in known):
                continue
            module = importlib.import_module(package)  # Only now, since other configs are read without TensorFlow.
            if not callable(getattr(module, name, None)):
                raise UsageError(f"{binding.origin}: {package} has no {name}.{suggest(name, dir(module))}")
            found[selector] = Component(selector, getattr(module, name), _KINDS[package])
    return found
