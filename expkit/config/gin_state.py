"""The only module that touches gin's global state, for code that uses `@gin.configurable` directly."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gin

from expkit import registry
from expkit.config.statements import Key


def plain_configurables() -> dict[str, registry.Component]:
    """Returns what was registered with gin and not with `expkit.register`."""
    ours = {name for selector in registry.components() for name in (selector, f"expkit.{selector}")}
    return {
        selector: registry.Component(selector, configurable.wrapped)
        for selector, configurable in gin.config._REGISTRY.items()
        if selector not in ours and selector not in ("gin.macro", "gin.constant")
    }


def constants(name: str) -> list[Any]:
    """Returns the values of the `gin.constant`s that `name` matches, `gin.REQUIRED` among them."""
    return gin.config._CONSTANTS.get_all_matches(name)


@contextlib.contextmanager
def bound(values: Mapping[Key, Any]) -> Iterator[None]:
    """Makes `values` gin's whole config for the length of the block."""
    _clear()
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
    # `clear_config` registers the constants again, which trips over their own short names outside this mode.
    with gin.config.interactive_mode():
        gin.clear_config()
