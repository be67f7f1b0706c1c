"""Gin statements as plain data, and their conversion back to gin text."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Origin:
    """The location of a statement. All `--gin_bindings` together count as one source, whose `file` is None.

    `included_by` lists the sources whose `include` lines led to `file`.
    """

    file: Path | None
    line: int
    text: str
    included_by: tuple[Path | None, ...] = dataclasses.field(default=(), compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else f'--gin_bindings="{self.text}"'


class Key(NamedTuple):
    """The left side of a binding. A macro has only a `name`."""

    scope: str
    selector: str
    name: str

    @classmethod
    def macro(cls, name: str) -> "Key":
        return cls("", "", name)

    def __str__(self) -> str:
        return f"{scoped(self.scope, self.selector)}.{self.name}" if self.selector else self.name


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/selector`, with `()` after it if `evaluate`."""

    scope: str
    selector: str
    evaluate: bool = False

    def __repr__(self) -> str:
        return f"@{scoped(self.scope, self.selector)}{'()' if self.evaluate else ''}"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%name`."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """`key = value`. Bindings compare by identity, so two statements with the same text are distinct."""

    key: Key
    value: Any
    origin: Origin


@dataclasses.dataclass(frozen=True)
class Import:
    """`import module`. A stored config also records the `folder` in which the module was found."""

    module: str
    origin: Origin
    folder: Path | None = None


@dataclasses.dataclass(frozen=True)
class StoredCode:
    """The folder with the copy of the user's code that a stored config names.

    Attributes:
        only_if_gone: Use the originals even if they have been edited, as long as they exist.
    """

    folder: Path
    only_if_gone: bool = False


@dataclasses.dataclass(frozen=True)
class Source:
    """All statements from the gin files and `--gin_bindings`, in order, with includes expanded. Later bindings win."""

    first_file: Path | None
    imports: list[Import]
    bindings: list[Binding]
    code: StoredCode | None = None


def scoped(scope: str, selector: str) -> str:
    return f"{scope}/{selector}" if scope else selector


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to everything in `value` that is not a list, tuple or dict."""
    if type(value) is dict:
        return {map_leaves(function, key): map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def leaves(value: Any) -> list[Any]:
    if type(value) not in (dict, list, tuple):
        return [value]
    found: list[Any] = []
    for item in value.items() if type(value) is dict else value:
        found += leaves(item) if type(item) in (dict, list, tuple) else [item]
    return found


def render(value: Any, canonical: bool = False) -> str:
    """Returns gin text for `value`. Canonical text ignores the order of dicts and writes tuples as lists."""
    if isinstance(value, dict):
        items = [f"{render(key, canonical)}: {render(item, canonical)}" for key, item in value.items()]
        return "{" + ", ".join(sorted(items) if canonical else items) + "}"
    if isinstance(value, list | tuple):
        text = ", ".join(render(item, canonical) for item in value)
        return f"[{text}]" if canonical or isinstance(value, list) else f"({text}{',' if len(value) == 1 else ''})"
    if isinstance(value, float) and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"
    return repr(str(value) if isinstance(value, Path) else value)
