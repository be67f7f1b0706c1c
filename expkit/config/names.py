"""Expands the selectors in a config to their full names, and rejects unknown components and parameters."""

import dataclasses
import importlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from expkit.config import types
from expkit.config.statements import Binding, Origin, Reference, leaves, map_leaves
from expkit.errors import UsageError, suggest
from expkit.registry import Component

_KERAS_KINDS = {"keras.losses": "loss", "keras.metrics": "metric"}
_KERAS_SELECTOR = re.compile(r"(keras\.losses|keras\.metrics)\.(\w+)")


def keras_components(bindings: Iterable[Binding], known: Mapping[str, Component]) -> dict[str, Component]:
    """Returns the losses and metrics of Keras that `bindings` name, unless the user has registered that name."""
    found = {}
    for binding in bindings:
        references = [leaf.selector for leaf in leaves(binding.value) if isinstance(leaf, Reference)]
        for match in filter(None, map(_KERAS_SELECTOR.fullmatch, [binding.key.selector, *references])):
            selector, package, name = match.group(0, 1, 2)
            if any(f".{full}".endswith(f".{selector}") for full in known):
                continue
            module = importlib.import_module(package)  # Only now, since other configs are read without TensorFlow.
            if not callable(getattr(module, name, None)):
                raise UsageError(f"{binding.origin}: {package} has no {name}.{suggest(name, dir(module))}")
            found[selector] = Component(selector, getattr(module, name), _KERAS_KINDS[package])
    return found


def complete(binding: Binding, components: Mapping[str, Component]) -> Binding:
    """Returns `binding` with full selectors, as in `model.resnet.depth` for `resnet.depth`."""

    def complete_leaf(leaf: object) -> object:
        if not isinstance(leaf, Reference):
            return leaf
        return Reference(leaf.scope, _find(leaf.selector, binding.origin, components).selector, leaf.evaluate)

    key = binding.key
    if key.selector:
        component = _find(key.selector, binding.origin, components)
        key = key._replace(selector=component.selector)
        if key.name not in component.parameters:
            raise UsageError(f"{binding.origin}: {_explain_parameter(component, key.name)}")
    return Binding(key, map_leaves(complete_leaf, binding.value), binding.origin)


def converted(binding: Binding, value: Any, component: Component) -> Any:
    """Returns `value` as the parameter of `component` that `binding` names takes it, or raises `UsageError`."""
    name = complete(dataclasses.replace(binding, value=None), {component.selector: component}).key.name
    try:
        return types.convert_argument(value, component.parameters[name])[0]
    except types.Mismatch as error:
        raise UsageError(f"{binding.origin}: {component.selector}.{name} {error}") from None


def _find(selector: str, origin: Origin, components: Mapping[str, Component]) -> Component:
    if selector in components:
        return components[selector]
    matches = [full for full in components if full.endswith(f".{selector}")]
    if len(matches) > 1:
        raise UsageError(f"{origin}: '{selector}' is ambiguous. Write one of: {', '.join(sorted(matches))}.")
    if matches:
        return components[matches[0]]
    if selector == "Job":
        raise UsageError(f"{origin}: a job needs Job.function or Job.command, and cannot set `Experiment` too.")
    short = (full.rpartition(".")[2] for full in components)
    hint = suggest(selector, components if "." in selector else short)
    if siblings := sorted(full for full, other in components.items() if other.kind == selector.partition(".")[0]):
        hint += f" There are: {', '.join(siblings)}."
    raise UsageError(
        f"{origin}: nothing is registered as '{selector}'.{hint} --mode=list shows every name; your own components "
        "need an `import` line in the gin file."
    )


def _explain_parameter(component: Component, name: str) -> str:
    fixed = component.signature.parameters.get(name)
    if fixed and fixed.kind not in (fixed.VAR_POSITIONAL, fixed.VAR_KEYWORD):
        advice = " Set the macro LEARNING_RATE or Experiment.learning_rate." if name == "learning_rate" else ""
        return f"{component.selector}.{name} would be overridden: the code that calls it passes this value.{advice}"
    return (
        f"{component.selector} has no parameter '{name}'.{suggest(name, component.parameters)} "
        f"It has: {', '.join(component.parameters) or 'none'}."
    )
