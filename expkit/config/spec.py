"""A checked config: what it builds, and its stored forms."""

import contextlib
import dataclasses
import enum
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from expkit import registry
from expkit.config import effect, gin_state, modules, names, report_settings, secrets, settings, syntax, types
from expkit.config.factory import Factory
from expkit.config.graph import Graph
from expkit.config.statements import Binding, Key, Macro, Reference, Source, leaves, map_leaves, render
from expkit.errors import UsageError
from expkit.parameters import Role


class Strictness(enum.Enum):
    """How much is checked. A sweep checks effects over all of its trials together."""

    NAMES = enum.auto()
    VALUES = enum.auto()
    EFFECTS = enum.auto()


class Spec:
    """A config in which every name exists, every value fits and every binding is reachable.

    Attributes:
        origin: The first gin file.
        modules: What its `import` lines loaded, and the modules of any other components that it uses.
        components: The components that it uses.
        code: The user's code behind its modules and components.
        stored_code: The copy of the code that a stored config names.
        root: Builds the root component.
        settings: Every value, defaults included.
        macros: The values of the macros that a job's command names. They are settings too.
        report: The gin text of the `report.` bindings, which are in neither `settings` nor `text`.
        idle: The source's bindings that supply no value.
        secrets: The values in use that hold a secret. `settings` and `text` show them hidden.
        launchers: The factories that say how to start the run, by name. Neither `settings` nor `text` has them.
    """

    def __init__(
        self,
        source: Source,
        root: registry.Component,
        imported: list[modules.Module],
        strictness: Strictness = Strictness.EFFECTS,
    ) -> None:
        self._components = {**gin_state.plain_configurables(), **registry.components(), root.selector: root}
        for_report = (
            [] if has_own_report(self._components) else list(filter(report_settings.is_setting, source.bindings))
        )
        report_settings.read(for_report)
        source = dataclasses.replace(source, bindings=[b for b in source.bindings if b not in for_report])
        self._for_report, self.report = for_report, report_settings.text(for_report)
        self._components |= names.keras_components(source.bindings, self._components)
        self._completed = {binding: names.complete(binding, self._components) for binding in source.bindings}
        concealed = secrets.concealed(self._completed.values(), self._components)
        self._completed = {written: concealed.get(own, own) for written, own in self._completed.items()}
        bindings = list(self._completed.values())
        self._follow = follow = functools.partial(Graph, root, components=self._components)
        self._graph = follow(bindings)
        problems = self._graph.problems or list(self._convert_values())
        if strictness is Strictness.EFFECTS and not self._graph.problems:
            problems += effect.problems(bindings, follow)
        if problems and strictness is not Strictness.NAMES:
            raise UsageError("\n".join(dict.fromkeys(problems)))
        self.idle = {written for written, binding in self._completed.items() if binding not in self._graph.used}
        self.launchers = {
            factory.component.selector: factory
            for factory in self._graph.ambient
            if factory.component.role is Role.LAUNCH
        }
        self._located = [binding for binding in bindings if binding in self._graph.used]
        self.secrets = [own for b in concealed.values() if b in self._graph.used for own in secrets.among(b.value)]
        for secret in self.secrets:
            secret.share()
        if self.launchers:
            self._graph = follow([binding for binding in bindings if binding.key.selector not in self.launchers])
            list(self._convert_values())
        self._used = [binding for binding in bindings if binding in self._graph.used]
        self.origin = source.first_file
        self._origins = [*(own.origin for own in source.imports), *(own.origin for own in source.bindings)]
        used = {factory.component.selector: factory.component for factory in self._graph.factories()}
        self.components = list(used.values())
        self.modules = modules.completed(imported, self.components)
        self.code = modules.code_of(self.modules, self.components)
        self.stored_code = source.code
        self.root = self._graph.root
        self.root.reveals = False
        self.settings = settings.flatten([self.root, *self._graph.macros, *self._graph.ambient])
        self.macros = {name: own.value for factory in self._graph.macros for name, own in factory.arguments.items()}

    def key(self, binding: Binding) -> Key:
        """Returns the binding's key with its full selector."""
        return binding.key if binding in self._for_report else names.complete(binding, self._components).key

    def stored_value(self, binding: Binding) -> Any:
        """Returns the value of one of the source's bindings, with its secrets hidden."""
        completed = self._completed.get(binding)
        return completed.value if completed and secrets.among(completed.value) else binding.value

    @property
    def is_job(self) -> bool:
        return self.root.component.selector == "Job"

    @property
    def gin_files(self) -> set[Path]:
        return {file for origin in self._origins for file in (origin.file, *origin.included_by) if file}

    def keys_behind(self, *names: str) -> set[str]:
        """Returns the keys of these parameters of the root, of all that they lead to, and of plain configurables."""
        values = [self.root.arguments[name].value for name in names if name in self.root.arguments]
        reached = [leaf for leaf in leaves(values) if isinstance(leaf, Factory)]
        return {*(str(self.root.key(name)) for name in names), *settings.flatten([*reached, *self._graph.ambient])}

    @functools.cached_property
    def paths(self) -> dict[str, list[Path]]:
        """The absolute paths in each setting that has any. Text counts if it names a file that exists."""
        found = {}
        for factory in self._graph.factories():
            for name, argument in factory.arguments.items():
                # Which words of a command are inputs is for the job to say, since a script counts by function.
                is_word = name in factory.component.templates or factory in self._graph.macros
                named = (leaf for leaf in leaves(argument.value) if isinstance(leaf, Path) or not is_word)
                paths = [types.absolute(leaf) for leaf in named if _is_path(leaf)]
                if paths and (key := str(factory.key(name))) in self.settings:
                    found[key] = paths
        return found

    def explain(self, key: Key) -> str:
        """Says why a binding of `key` has no effect."""
        return effect.explain(key, self._graph)

    def effect_problems(self, suspects: Collection[Binding]) -> list[str]:
        """Returns a message for each of `suspects`, bindings of the source, that breaks the swap rule."""
        return effect.problems(list(self._completed.values()), self._follow, {self._completed[b] for b in suspects})

    def _convert_values(self) -> Iterator[str]:
        for argument in (own for factory in self._graph.macros for own in factory.arguments.values()):
            argument.value = map_leaves(_as_path_if_parent, argument.value)
        for factory in self._graph.factories():
            for name, argument in factory.arguments.items():
                if binding := argument.binding:
                    try:
                        parameter = factory.component.parameters[name]
                        argument.value, argument.is_default = types.convert_argument(argument.value, parameter)
                    except types.Mismatch as error:
                        macro = self._definition(binding)
                        via = "" if macro is binding else f", set by {macro.key},"
                        yield f"{macro.origin}: {binding.key}{via} {error}"

    def _definition(self, binding: Binding) -> Binding:
        """Returns the statement that spells out the value: the last in a chain of macros."""
        while isinstance(binding.value, Macro) and Key.macro(binding.value.name) in self._graph.latest:
            binding = self._graph.latest[Key.macro(binding.value.name)]
        return binding

    def ambient_values(self) -> dict[Key, Any]:
        """Returns what gin itself must inject, into configurables that Python code calls directly."""
        values = {}
        for factory in self._graph.factories():
            for name, argument in factory.arguments.items():
                if argument.binding and factory is not self.root and not factory.component.kind:
                    values[factory.key(name)] = argument.value
                    # Python may also call it outside the scopes that the config mentions.
                    values.setdefault(argument.binding.key, argument.value)
        return values

    def unconsumed(self) -> list[str]:
        """Returns a message for each binding that is reachable, but that no call so far has received."""
        consumed, waiting = set(), {}
        for factory in self._graph.factories():
            for name, argument in factory.arguments.items():
                setting = self.settings.get(str(factory.key(name)))
                if not argument.binding or (setting and setting["default"]):
                    continue
                waiting[argument.binding] = factory
                if factory.called or gin_state.was_injected(argument.binding.key):
                    consumed.add(argument.binding)
        return gin_state.foreign_bindings(self.ambient_values()) + [
            f"{binding.origin}: {binding.key} has no effect: this experiment never calls {factory.name}"
            + (", or its Python code overrides the value." if factory in self._graph.ambient else ".")
            for binding, factory in waiting.items()
            if binding not in consumed
        ]

    def locate(self, message: str) -> str:
        """Prefixes a component's error message with the file and line of the first setting that it names."""
        named = [b for b in self._located if b.key.selector and f"{b.key.selector}.{b.key.name}" in message]
        if not named or any(str(binding.origin) in message for binding in self._located):
            return message
        first = min(named, key=lambda binding: message.index(f"{binding.key.selector}.{binding.key.name}"))
        rivals = [binding for binding in named if binding.key[1:] == first.key[1:]]
        return f"{', '.join(dict.fromkeys(str(self._definition(b).origin) for b in rivals))}: {message}"

    def text(self, defaults: bool) -> str:
        """Returns one gin file that means the same from any directory, with or without the defaults spelt out."""
        values = {binding.key: binding.value for binding in self._used}
        factories = self._graph.factories()
        supplied = {(factory.component.selector, name) for factory in factories for name in factory.supplied}
        for factory in factories:
            for name, argument in factory.arguments.items():
                if argument.binding:
                    if any(isinstance(leaf, Path) for leaf in leaves(argument.value)):
                        self._pin_paths(argument.binding, argument.value, values)
                elif defaults and self._was_used(factory, name) and (factory.component.selector, name) not in supplied:
                    # Without a scope, so that an override without a scope still applies to the stored config.
                    values[factory.key(name)._replace(scope="")] = map_leaves(_unscoped, argument.value)

        order = dict.fromkeys(["", *(factory.component.selector for factory in factories)])
        imports = [
            f"import {module.name}" + (f"  {syntax.FOUND_IN}{str(module.folder)!r}" if module.folder else "")
            for module in self.modules
        ]
        groups = [imports] + [
            [f"{key} = {render(values[key])}" for key in sorted(values) if key.selector == selector]
            for selector in order
        ]
        return "\n\n".join("\n".join(group) for group in groups if group) + "\n"

    def frozen(self) -> Source:
        """Returns a source that gives this config again, without its launchers."""
        return dataclasses.replace(syntax.read([], [self.text(defaults=False)]), code=self.stored_code)

    def _was_used(self, factory: Factory, name: str) -> bool:
        if factory in self._graph.ambient and not gin_state.was_injected(factory.key(name)):
            return False
        return settings.is_literal(factory.arguments[name].value)

    def _pin_paths(self, binding: Binding, converted: Any, values: dict[Key, Any]) -> None:
        """Writes absolute paths where relative ones were bound, keeping macros so that they can be overridden."""

        def pin(written: Any, value: Any) -> Any:
            if isinstance(written, Macro) and (definition := self._graph.latest.get(Key.macro(written.name))):
                self._pin_paths(definition, value, values)
            elif isinstance(written, dict):
                return {key: pin(item, v) for (key, item), v in zip(written.items(), value.values(), strict=True)}
            elif isinstance(written, list | tuple):
                return [pin(item, v) for item, v in zip(written, value, strict=True)]
            elif isinstance(value, Path):
                return value
            return written

        values[binding.key] = pin(binding.value, converted)


@contextlib.contextmanager
def load(source: Source, root: registry.Component) -> Iterator[Spec]:
    """Imports the config's modules and checks it. Within the block, plain gin configurables see their bindings."""
    with modules.imported(source.imports, source.code) as imported:
        spec = Spec(source, root, imported)
        with gin_state.bound(spec.ambient_values()):
            try:
                yield spec
            except UsageError as error:
                error.args = (spec.locate(str(error)),)
                raise


def has_own_report(components: Collection[str] | None = None) -> bool:
    """Whether `report.` names one of the user's configurables, among those that are imported now."""
    known = components or [*gin_state.plain_configurables(), *registry.components()]
    return any(name.rpartition(".")[2] == "report" for name in known)


def as_written(default: Any) -> Any:
    """Returns a default with each registered component in it as a reference."""
    named = {id(component.target): Reference("", selector) for selector, component in registry.components().items()}
    return map_leaves(lambda leaf: named.get(id(leaf), leaf), default)


def _is_path(leaf: Any) -> bool:
    if isinstance(leaf, str) and {".", "/"} & set(leaf):
        # Unlike Path.is_file, it takes text of any length.
        return os.path.isfile(leaf) or bool(types.output_around(leaf))  # noqa: PTH113
    return isinstance(leaf, Path)


def _as_path_if_parent(leaf: Any) -> Any:
    is_absolute = type(leaf) is str and leaf.startswith("/")
    return Path(leaf) if is_absolute and (os.path.isfile(f"{leaf}/run.json") or types.output_around(leaf)) else leaf  # noqa: PTH113


def _unscoped(leaf: Any) -> Any:
    return Reference("", leaf.component.selector) if isinstance(leaf, Factory) else leaf
