"""Gin's global bindings and constants, for code that uses `@gin.configurable` directly."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import gin

from expkit import registry
from expkit.config.statements import Key
from expkit.errors import UsageError

_constants_by_module: dict[str, set[str]] = {}
_callers_bindings: contextvars.ContextVar[tuple[Key, ...]] = contextvars.ContextVar("callers_bindings")


def plain_configurables() -> dict[str, registry.Component]:
    """Returns what was registered with gin and not with `expkit.register`."""
    ours = {name for selector in registry.components() for name in (selector, f"expkit.{selector}")}
    return {
        selector: _as_component(selector, configurable)
        for selector, configurable in gin.config._REGISTRY.items()
        if selector not in ours and selector not in ("gin.macro", "gin.constant")
    }


def _as_component(selector: str, configurable: Any) -> registry.Component:
    component = registry.Component(selector, configurable.wrapped, module=configurable.wrapped.__module__ or "")
    hidden = set(configurable.denylist or ())
    if configurable.allowlist:
        hidden = set(component.signature.parameters) - set(configurable.allowlist)
    return dataclasses.replace(component, fixed=frozenset(hidden))


def constants(name: str) -> list[Any]:
    """Returns the values of the `gin.constant`s that `name` matches, `gin.REQUIRED` among them."""
    return gin.config._CONSTANTS.get_all_matches(name)


def constant_name(value: Any) -> str | None:
    return next((name for name, constant in gin.config._CONSTANTS.items() if constant is value), None)


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Lets `module` redefine the configurables and constants of an earlier import, even one that failed."""
    table = gin.config._CONSTANTS
    earlier = {name: table.pop(name) for name in _constants_by_module.pop(module, ()) if name in table}
    others = {name for name, _ in table.items()}
    try:
        with registry.redefining():
            yield
    finally:
        for name, value in earlier.items():
            if name not in table:
                table[name] = value
        _constants_by_module[module] = {name for name, _ in table.items()} - others


@contextlib.contextmanager
def registrations_withdrawn(modules: Collection[str]) -> Iterator[None]:
    """Drops what these modules have registered for the length of the block, and afterwards what the block has."""
    tables = (gin.config._REGISTRY, gin.config._CONSTANTS)
    saved, components = [dict(table.items()) for table in tables], registry.components()
    registry.forget(modules)
    try:
        yield
    finally:
        registry.reset(components)
        for table, content in zip(tables, saved, strict=True):
            table.clear()
            for name, value in content.items():
                table[name] = value


def foreign_bindings(own: Mapping[Key, Any]) -> list[str]:
    """Returns a message for each binding that Python code has given to gin and that concerns this run.

    No stored config would show such a binding. One that the caller made before the run concerns it only if it names
    one of expkit's components, or if the run has called its function and does not set that parameter itself.
    """
    during = [key for key, value in _bindings().items() if own.get(key, gin.REQUIRED) is not value]
    before = [key for key in callers_bindings() if _is_ours(key) or (was_injected(key) and not _is_set(key, own))]
    return [
        f"{key} was bound from Python, through gin itself, so the run could not record it. "
        "Put it in a gin file or among the bindings of expkit.run."
        for key in dict.fromkeys([*during, *before])
    ]


def _bindings() -> dict[Key, Any]:
    return {
        Key(scope, selector, name): value
        for (scope, selector), values in gin.config._CONFIG.items()
        for name, value in values.items()
    }


def _is_ours(key: Key) -> bool:
    return key.selector.removeprefix("expkit.") in registry.components()


def _is_set(key: Key, own: Mapping[Key, Any]) -> bool:
    return key in own or key._replace(scope="") in own


def callers_bindings() -> tuple[Key, ...]:
    """Returns the keys of the bindings that the outermost `suspended` block has put aside."""
    return _callers_bindings.get(())


@contextlib.contextmanager
def bound(values: Mapping[Key, Any]) -> Iterator[None]:
    """Makes `values` gin's whole config for the length of the block."""
    foreign = foreign_bindings({})
    _clear()
    if foreign:
        raise UsageError("\n".join(foreign))
    try:
        for key, value in values.items():
            gin.bind_parameter(tuple(key), value)
        yield
    finally:
        _clear()


def was_injected(key: Key) -> bool:
    """Whether gin has passed the value bound to `key` in some call."""
    return any(
        selector == key.selector and key.name in passed and (not key.scope or f"{scope}/".startswith(f"{key.scope}/"))
        for (scope, selector), passed in gin.config._OPERATIVE_CONFIG.items()
    )


def _clear() -> None:
    # `clear_config` would register the constants again, and fail on one whose name is a suffix of another's.
    kept = dict(gin.config._CONSTANTS.items())
    gin.clear_config(clear_constants=True)
    for name, value in kept.items():
        gin.config._CONSTANTS[name] = value


@contextlib.contextmanager
def suspended(callers: tuple[Key, ...] | None = None) -> Iterator[None]:
    """Gives the block an empty, unlocked gin config outside any scope, and afterwards puts the present one back.

    That keeps a run apart from its caller's own use of gin, and lets one run build the model of another.

    Args:
        callers: In a child process, the parent's `callers_bindings`.
    """
    tables = (gin.config._CONFIG, gin.config._OPERATIVE_CONFIG, gin.config._SINGLETONS, gin.config._IMPORTS)
    saved, was_locked = [table.copy() for table in tables], gin.config_is_locked()
    token = _callers_bindings.set(_callers_bindings.get(tuple(_bindings())) if callers is None else callers)
    _clear()
    try:
        with gin.config_scope(None):
            yield
    finally:
        _clear()
        for table, content in zip(tables, saved, strict=True):
            table.update(content)
        gin.config._set_config_is_locked(was_locked)
        _callers_bindings.reset(token)
