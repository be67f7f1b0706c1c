"""`Factory`, the callable that a reference in a gin file becomes."""

import dataclasses
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import gin

from expkit.config import secrets
from expkit.config.statements import Binding, Key, Origin, Reference, leaves, map_leaves, scoped
from expkit.errors import UsageError
from expkit.registry import Component


@dataclasses.dataclass
class Argument:
    """The value of one parameter, with macros expanded and references replaced by factories.

    Attributes:
        binding: The binding that supplies the value, or None if the parameter's default is used.
        is_default: Whether the value equals the default, even if a binding sets it explicitly.
    """

    value: Any
    binding: Binding | None
    is_default: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Factory:
    """Calls a component with the values bound to it.

    Unlike a gin reference, it always runs in the scope in which it was written, whenever it is called. It also raises
    `UsageError` if the caller passes an argument that would override a bound value.

    Attributes:
        reveals: Whether it passes secrets on. The root's does not, since even loading a model calls it.
    """

    component: Component
    scope: str
    evaluate: bool
    origin: Origin | None
    arguments: dict[str, Argument] = dataclasses.field(default_factory=dict)
    supplied: set[str] = dataclasses.field(default_factory=set)
    called: bool = False
    reveals: bool = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.component.signature
        try:
            supplied = {*signature.bind_partial(*args).arguments, *kwargs}
        except TypeError:
            raise UsageError(f"{self!r} must take {len(args)} positional argument(s) from its caller.") from None
        values = {}
        for name, argument in self.arguments.items():
            if name not in supplied:
                if argument.binding or any(isinstance(leaf, Factory) for leaf in leaves(argument.value)):
                    value = map_leaves(secrets.reveal, argument.value) if self.reveals else argument.value
                    values[name] = map_leaves(_evaluated, value)
            elif argument.binding:
                raise UsageError(
                    f"{argument.binding.origin}: {argument.binding.key} would be overridden: the Python code that "
                    f"calls {self!r} passes its own '{name}'."
                )
        self.require_arguments(supplied)
        self.called = True
        self.supplied |= supplied
        with gin.config_scope(self.scope.split("/") if self.scope else []):
            return self.component.target(*args, **values, **kwargs)

    def require_arguments(self, supplied: Collection[str] = ()) -> None:
        """Raises `UsageError` if a required parameter is neither bound nor among those that the caller supplies."""
        for name, parameter in self.component.parameters.items():
            if is_required(parameter) and name not in self.arguments and name not in supplied:
                place = f"{self.origin}: " if self.origin else ""
                raise UsageError(f"{place}{self.key(name)} is required, and no gin file or --gin_bindings sets it.")

    def __deepcopy__(self, memo: Any) -> Any:
        # Gin evaluates the references among a configurable's arguments by copying them.
        return _evaluated(self)

    def __repr__(self) -> str:
        return repr(Reference(self.scope, self.component.selector, self.evaluate))

    @property
    def __signature__(self) -> inspect.Signature:
        """Has `inspect.signature` show the parameters that the config leaves to the caller."""
        bound = {name for name, argument in self.arguments.items() if argument.binding}
        signature = self.component.signature
        return signature.replace(parameters=[p for name, p in signature.parameters.items() if name not in bound])

    @property
    def name(self) -> str:
        return scoped(self.scope, self.component.selector)

    def key(self, name: str) -> Key:
        return Key(self.scope, self.component.selector, name)

    def walk(self, seen: set["Factory"] | None = None) -> Iterator["Factory"]:
        """Yields this factory and every factory that is reachable through its arguments, once each."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            yield self
            for leaf in leaves([argument.value for argument in self.arguments.values()]):
                if isinstance(leaf, Factory):
                    yield from leaf.walk(seen)


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is inspect.Parameter.empty or parameter.default is gin.REQUIRED


def _evaluated(value: Any) -> Any:
    return value() if isinstance(value, Factory) and value.evaluate else value
