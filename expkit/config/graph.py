"""Follows references from the root component, to find which factories a config builds and which bindings it uses."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from expkit.config import gin_state, templates
from expkit.config.factory import Argument, Factory, is_required
from expkit.config.statements import Binding, Key, Macro, Origin, Reference, leaves, map_leaves
from expkit.config.types import absolute
from expkit.errors import suggest
from expkit.registry import Component


@dataclasses.dataclass(frozen=True)
class _Macros(Component):
    """Has no name, so that the key of each of its settings is the macro's own."""

    names: tuple[str, ...] = ()

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict.fromkeys(self.names, inspect.Parameter("macro", inspect.Parameter.KEYWORD_ONLY, annotation=Any))


class Graph:
    """The factories that a config builds.

    Attributes:
        root: The factory of the root component.
        ambient: Factories for plain gin configurables that have bindings but no references, because Python code calls
            them directly.
        macros: Has the macros that the root's command names as its arguments, if the root has a command.
        used: The bindings that supply some value.
        outranked: Maps a binding that is overridden by a sibling parameter (see `OverriddenBy`) to that sibling's
            binding.
        problems: Error messages about the config. They are collected and not raised, because graphs are also built for
            incomplete configs.
    """

    def __init__(self, root: Component, bindings: Sequence[Binding], components: Mapping[str, Component]) -> None:
        self.latest = {binding.key: binding for binding in bindings}
        self.used: set[Binding] = set()
        self.outranked: dict[Binding, Binding] = {}
        self.problems: list[str] = []
        self._components = components
        self._named = {id(component.target): component for component in components.values() if component.kind}
        self._factories: dict[Reference, Factory] = {}
        self._open: list[Reference | Macro] = []

        self.root = self._factory(Reference("", root.selector), None)
        self.macros = list(self._in_templates())
        self.ambient = [
            self._factory(Reference(key.scope, key.selector), binding.origin)
            for key, binding in self.latest.items()
            if key.selector not in ("", root.selector, "gin.singleton") and not components[key.selector].kind
            if binding not in self.used
        ]

    def factories(self) -> list[Factory]:
        return list(self._walked)

    @functools.cached_property
    def _walked(self) -> list[Factory]:
        seen: set[Factory] = set()
        return [factory for start in (self.root, *self.macros, *self.ambient) for factory in start.walk(seen)]

    def _in_templates(self) -> Iterator[Factory]:
        for name, argument in self.root.arguments.items():
            if argument.binding and (template := self.root.component.templates.get(name)):
                words = [leaf for leaf in leaves(argument.value) if isinstance(leaf, str)]
                names = tuple(own for own in templates.names(words) if own not in template.given)
                arguments = {
                    own: Argument(self._macro(Macro(own), argument.binding, ""), self.latest.get(Key.macro(own)))
                    for own in names
                }
                yield Factory(_Macros("", dict, "macro", names=names), "", False, argument.binding.origin, arguments)

    def _factory(self, reference: Reference, origin: Origin | None) -> Factory:
        if reference in self._factories:
            return self._factories[reference]
        factory = Factory(self._components[reference.selector], reference.scope, reference.evaluate, origin)
        if not self._enter(reference, origin):
            return factory
        bound = self._bound(factory)
        for name, parameter in factory.component.parameters.items():
            binding, winner = bound.get(name), bound.get(factory.component.overridden_by.get(name, ""))
            if winner and self._expand(winner.value, winner, factory.scope) is not None:
                if binding:
                    self.outranked[binding] = winner
            elif binding:
                self.used.add(binding)
                factory.arguments[name] = Argument(self._expand(binding.value, binding, factory.scope), binding)
            elif name == "seed" and factory.component.kind == "job":
                continue  # It gets Job.seed.
            elif name in factory.component.secret_defaults:
                continue  # The function still has it, and no stored config does.
            elif type(parameter.default) in (type(None), bool, int, float, str):
                factory.arguments[name] = Argument(parameter.default, None, True)
            elif not is_required(parameter):
                default = map_leaves(lambda leaf: self._default(leaf, factory.scope), parameter.default)
                factory.arguments[name] = Argument(default, None, is_default=True)
        self._open.pop()
        self._factories[reference] = factory
        return factory

    def _bound(self, factory: Factory) -> dict[str, Binding]:
        """Returns each parameter's binding in the longest scope that encloses the factory's, as gin does."""
        keys = [key for key in self.latest if key.selector == factory.component.selector]
        enclosing = [key for key in keys if not key.scope or f"{factory.scope}/".startswith(f"{key.scope}/")]
        return {key.name: self.latest[key] for key in sorted(enclosing, key=lambda key: len(key.scope))}

    def _default(self, leaf: Any, scope: str) -> Any:
        """Resolves a default value. A registered component becomes a reference to it, so that its bindings apply."""
        if isinstance(leaf, Path):
            return absolute(leaf)
        component = self._named.get(id(leaf))
        return self._factory(Reference(scope, component.selector), None) if component else leaf

    def _expand(self, value: Any, binding: Binding, scope: str) -> Any:
        def expand_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Reference):
                return self._factory(Reference(leaf.scope or scope, leaf.selector, leaf.evaluate), binding.origin)
            return self._macro(leaf, binding, scope) if isinstance(leaf, Macro) else leaf

        return map_leaves(expand_leaf, value)

    def _macro(self, macro: Macro, user: Binding, scope: str) -> Any:
        definition = self.latest.get(Key.macro(macro.name))
        if definition:
            self.used.add(definition)
            if not self._enter(macro, user.origin):
                return None
            value = self._expand(definition.value, definition, scope)
            self._open.pop()
            return value
        constants = gin_state.constants(macro.name)
        if len(constants) != 1:
            defined = (key.name for key in self.latest if not key.selector)
            self.problems.append(f"{user.origin}: the macro {macro!r} is not defined.{suggest(macro.name, defined)}")
            return None
        if constants[0] is gin.REQUIRED:
            self.problems.append(
                f"{user.origin}: {user.key} is required. Set it in a gin file, or with "
                f"--gin_bindings=\"{user.key}='...'\". Only text and paths take the inner quotes."
            )
        return constants[0]

    def _enter(self, name: Reference | Macro, origin: Origin | None) -> bool:
        if name in self._open:
            cycle = " -> ".join(map(repr, [*self._open[self._open.index(name) :], name]))
            self.problems.append(f"{origin}: {name!r} refers to itself: {cycle}")
            return False
        self._open.append(name)
        return True
