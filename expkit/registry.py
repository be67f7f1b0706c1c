"""Gives components the names that gin files select them by."""

import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import gin

from expkit.errors import UsageError, suggest
from expkit.parameters import Role

KINDS = ("task", "model", "dataset", "augment", "optimizer", "schedule", "strategy", "loss", "metric", "action")

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Component:
    """A function or class that gin files can configure. `kind` is None unless `register` named it."""

    selector: str
    target: Callable[..., Any]
    kind: str | None = None
    role: Role = Role.TRAINING

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.target)

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The parameters that can be bound, with annotations evaluated. `**kwargs` admits no further names."""
        return {
            name: parameter.replace(annotation=self._evaluate(parameter.annotation))
            for name, parameter in self.signature.parameters.items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.target) or "").partition("\n")[0]

    def _evaluate(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        if not isinstance(annotation, str):
            return annotation
        holder = type("Holder", (), {"__annotations__": {"value": annotation}})
        try:
            names = vars(sys.modules[self.target.__module__])
            return typing.get_type_hints(holder, names, include_extras=True)["value"]
        except NameError:  # Imported for type checkers alone.
            return Any


_components: dict[str, Component] = {}


def register(kind: str, name: str | None = None, *, operating: bool = False) -> Callable[[F], F]:
    """Returns a decorator that lets gin files refer to a function or class as `@kind.name`.

    The target itself is left untouched, so calling it from Python ignores every binding.

    Args:
        kind: One of `KINDS`.
        name: Defaults to the target's own name.
        operating: The component cannot change weights or scores, so adding it to a run does not make a new run.
    """
    if kind not in KINDS:
        raise UsageError(f"Cannot register a {kind!r}: the kinds are {', '.join(KINDS)}.{suggest(str(kind), KINDS)}")

    def decorate(target: F) -> F:
        role = Role.OPERATING if operating else Role.TRAINING
        add(Component(f"{kind}.{name or target.__name__}", target, kind, role))
        return target

    return decorate


def add(component: Component) -> None:
    """Adds a component. Defining it again in the same module replaces it, as running a notebook cell twice does."""
    known = _components.get(component.selector)
    if known and _origin(known) != _origin(component):
        raise UsageError(f"{_origin(component)} cannot be named {component.selector}: {_origin(known)} has that name.")
    module, _, name = component.selector.rpartition(".")
    with gin.config.interactive_mode():
        gin.register(name, module=module or "expkit")(component.target)
    _components[component.selector] = component


def components() -> dict[str, Component]:
    """Returns everything registered so far, by selector."""
    return dict(_components)


def _origin(component: Component) -> str:
    return f"{component.target.__module__}.{component.target.__qualname__}"
