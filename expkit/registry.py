"""Gives components the names that gin files select them by."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import gin

from expkit import redaction
from expkit.errors import UsageError, suggest
from expkit.parameters import OverriddenBy, Role, Secrecy, Template

KINDS = ("task", "model", "dataset", "augment", "optimizer", "schedule", "strategy", "loss", "metric", "action", "job")

# How many leading arguments expkit passes: the learning rate, for a schedule also the budget, or a job's output.
_PASSED_BY_LOOP = {"optimizer": 1, "schedule": 2, "job": 1}

M = TypeVar("M")
F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Component:
    """A function or class that gin files can configure.

    Attributes:
        kind: One of `KINDS`, or None for a component that `register` did not make.
        module: The module whose import registers it.
        fixed: Parameters that cannot be bound, besides the positional-only ones.
    """

    selector: str
    target: Callable[..., Any]
    kind: str | None = None
    role: Role = Role.TRAINING
    module: str = "expkit"
    fixed: frozenset[str] = frozenset()

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.target)

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The parameters that can be bound, with annotations evaluated. `**kwargs` admits no further names."""
        return {
            name: parameter.replace(annotation=self._evaluate(parameter.annotation))
            for name, parameter in self.signature.parameters.items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and name not in self.fixed
        }

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        """The highest role that each parameter can have."""
        marked = {name: marker(parameter, Role) for name, parameter in self.parameters.items()}
        return {name: min(self.role, Role.TRAINING if role is None else role) for name, role in marked.items()}

    @functools.cached_property
    def overridden_by(self) -> dict[str, str]:
        """For each parameter that another overrides, the name of that other."""
        return {name: rule.name for name, own in self.parameters.items() if (rule := marker(own, OverriddenBy))}

    @functools.cached_property
    def templates(self) -> dict[str, Template]:
        return {name: mark for name, own in self.parameters.items() if (mark := marker(own, Template))}

    @functools.cached_property
    def secrecy(self) -> dict[str, Secrecy]:
        """What the annotations say of the parameters that are `Secret` or `NotSecret`."""
        return {name: mark for name, own in self.parameters.items() if (mark := marker(own, Secrecy))}

    @functools.cached_property
    def secret_defaults(self) -> set[str]:
        """The parameters whose default holds a secret."""
        plain = (
            own for own in self.parameters.values() if type(own.default) in (str, dict, list, tuple) and own.default
        )
        found = {own.name: redaction.secret_parts(f"{own.name} = {own.default!r}") for own in plain}
        return {
            name for name, parts in found.items() if self.secrecy.get(name, parts and Secrecy.SECRET) is Secrecy.SECRET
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
        # A class may inherit its parameters from one in another module.
        for owner in getattr(self.target, "__mro__", [self.target]):
            with contextlib.suppress(NameError, AttributeError, KeyError, TypeError):
                names = vars(sys.modules[owner.__module__])
                return typing.get_type_hints(holder, names, include_extras=True)["value"]
        return Any  # It names something that is imported for type checkers alone.


_components: dict[str, Component] = {}


def register(kind: str, name: str | None = None, *, operating: bool = False) -> Callable[[F], F]:
    """Returns a decorator that lets gin files refer to a function or class as `@kind.name`.

    The target itself is left untouched, so calling it from Python ignores every binding.

    Args:
        kind: One of task, model, dataset, augment, optimizer, schedule, strategy, loss, metric, action and job.
        name: Defaults to the target's own name.
        operating: The component cannot change weights or scores, so adding it to a config keeps the same run.
    """
    if callable(kind):
        raise UsageError('@expkit.register needs a kind, as in @expkit.register("task").')
    if kind not in KINDS:
        raise UsageError(f"Cannot register a {kind!r}: the kinds are {', '.join(KINDS)}.{suggest(str(kind), KINDS)}")

    module = sys._getframe(1).f_globals.get("__name__", "__main__")

    def decorate(target: F) -> F:
        own_name = name or getattr(target, "__name__", "")
        if not (own_name.isidentifier() and own_name.isascii()):
            raise UsageError(f"A {kind} needs a name of letters, digits and underscores, not {own_name!r}.")
        role = Role.OPERATING if operating else Role.TRAINING
        parameters = inspect.signature(target).parameters.values()
        leading = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        fixed = frozenset(leading[: _PASSED_BY_LOOP.get(kind, 0)])
        add(Component(f"{kind}.{own_name}", target, kind, role, module, fixed))
        return target

    return decorate


def add(component: Component) -> None:
    """Adds a component. Defining it again in the same module replaces it, as running a notebook cell twice does."""
    known = _components.get(component.selector)
    if known and _origin(known) != _origin(component):
        raise UsageError(f"{_origin(component)} cannot be named {component.selector}: {_origin(known)} has that name.")
    module, _, name = component.selector.rpartition(".")
    with redefining(), gin.unlock_config():
        gin.register(name, module=module or "expkit")(component.target)
    _components[component.selector] = component


def forget(modules: Collection[str]) -> None:
    """Drops what these modules registered, before they are imported again."""
    for component in components().values():
        if component.module in modules:
            del _components[component.selector]
            gin.config._REGISTRY.pop(component.selector)


def reset(earlier: dict[str, Component]) -> None:
    """Goes back to an earlier result of `components`."""
    _components.clear()
    _components.update(earlier)


def redefining() -> contextlib.AbstractContextManager[None]:
    """Lets gin accept a name that it already knows. Unlike gin's own context, it can be nested."""
    return contextlib.nullcontext() if gin.config._INTERACTIVE_MODE else gin.config.interactive_mode()


def components() -> dict[str, Component]:
    """Returns everything registered so far, by selector."""
    return dict(_components)


def marker(parameter: inspect.Parameter, kind: type[M]) -> M | None:
    """Returns the `Annotated` metadata of this type, also from inside a union such as `Operating[int] | None`."""
    annotation = parameter.annotation
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else [annotation]
    return next((m for option in options for m in getattr(option, "__metadata__", ()) if isinstance(m, kind)), None)


def _origin(component: Component) -> str:
    target = getattr(component.target, "func", component.target)  # A functools.partial has no name.
    return f"{target.__module__}.{target.__qualname__}"
