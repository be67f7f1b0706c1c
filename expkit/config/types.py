"""Checks a bound value against its parameter's annotation, and converts equivalent forms, such as 1e3 to 1000."""

import collections.abc
import contextlib
import inspect
import os
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from expkit.config.factory import Factory
from expkit.config.secrets import Concealed, reveal
from expkit.config.statements import leaves, map_leaves, render
from expkit.errors import suggest
from expkit.parameters import Kind, Range

_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "text", Path: "a path", None: "None"}
_SEQUENCES = (list, tuple, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)
_MAPPINGS = (dict, collections.abc.Mapping)
_UNIONS = (typing.Union, types.UnionType)


class Mismatch(Exception):
    """A value does not match its annotation. The message is written to follow the parameter's name."""


def convert_argument(value: Any, parameter: inspect.Parameter) -> tuple[Any, bool]:
    """Returns `value` converted for `parameter`, and whether it equals the default. Raises `Mismatch` if it is invalid.

    A value that equals the default is returned exactly as the signature has it, even if the annotation does not allow
    it, as in `name: str = None`. A stored config, which lists the defaults explicitly, therefore makes the same calls
    as the original config.
    """
    default = map_leaves(lambda leaf: absolute(leaf) if isinstance(leaf, Path) else leaf, parameter.default)
    if not _is_same(value, default):
        value = _convert_for(value, parameter)
        if default is None or default is parameter.empty:  # Conversion gives neither, and leaves both as they are.
            return value, False
        converted = default
        with contextlib.suppress(Mismatch):
            converted = _convert_for(default, parameter)
        if not _is_same(value, converted):
            return value, False
    return (value if any(isinstance(leaf, Factory) for leaf in leaves(value)) else default), True


def absolute(path: str | Path) -> Path:
    # Symlinks are not resolved, because a link is often a stable name for data that moves.
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def output_around(path: str | Path) -> Path | None:
    """Returns the output/ of a job that an absolute path names or lies in, if there is one."""
    if "/output" not in str(path) or not str(path).startswith("/"):
        return None
    folders = (folder for folder in (Path(path), *Path(path).parents) if folder.name == "output")
    return next((folder for folder in folders if os.path.isfile(folder.with_name("run.json"))), None)  # noqa: PTH113


def _is_same(value: Any, default: Any) -> bool:
    if type(value) is type(default) and type(value) in (bool, int, str):
        return value == default

    def as_python(leaf: Any) -> Any:
        is_plain = isinstance(leaf, Factory) and not leaf.scope and not leaf.evaluate
        return leaf.component.target if is_plain else leaf

    return render(map_leaves(as_python, value), canonical=True) == render(default, canonical=True)


def _convert_for(value: Any, parameter: inspect.Parameter) -> Any:
    """Converts `value`. Without an annotation, the default's type guides the conversion and no value is rejected."""
    guide = Path if isinstance(parameter.default, Path) else type(parameter.default)
    if parameter.annotation is Any and guide in (int, float, Path):
        try:
            return _convert(value, guide)
        except Mismatch:
            return value
    return _convert(value, parameter.annotation)


def _convert(value: Any, annotation: Any) -> Any:
    base, metadata = _unwrap(annotation)
    origin, args = typing.get_origin(base) or base, typing.get_args(base)
    kind = next((item.name for item in metadata if isinstance(item, Kind)), None)
    written = value

    def wrong() -> Mismatch:
        return Mismatch(f"must be {describe(annotation)}, not {render(written)}.")

    if kind and isinstance(value, Factory):
        if value.evaluate:
            raise Mismatch(f"takes @{value.name} without parentheses: it is called later, in the strategy's scope.")
        if value.component.kind not in (kind, None):
            raise wrong()
    if origin in _UNIONS:
        value = _convert_union(value, args, wrong)
    elif isinstance(value, Factory) and value.evaluate:
        return value  # The type of the result is unknown until it is called.
    elif origin is Literal:
        if not any(type(value) is type(choice) and value == choice for choice in args):
            raise Mismatch(f"{wrong()}{suggest(str(value), map(str, args))}")
    elif origin in _SEQUENCES:
        if not isinstance(value, list | tuple):
            raise wrong()
        is_record = origin is tuple and args and args[-1] is not Ellipsis
        items = args if is_record else [args[0] if args else Any] * len(value)
        if len(items) != len(value):
            raise wrong()
        value = (list if origin is list else tuple)(map(_convert_item, value, items))
    elif origin in _MAPPINGS:
        if not isinstance(value, dict):
            raise wrong()
        keys, items = args or (Any, Any)
        value = {_convert_item(key, keys): _convert_item(item, items) for key, item in value.items()}
    elif origin is collections.abc.Callable:
        if not callable(value):
            raise wrong()
    elif origin in _NAMES:
        value = _convert_scalar(value, origin, wrong)

    for bounds in metadata:
        if isinstance(bounds, Range) and isinstance(value, int | float) and value not in bounds:
            raise wrong()
    return value


def _convert_item(value: Any, annotation: Any) -> Any:
    try:
        return _convert(value, annotation)
    except Mismatch as error:
        raise Mismatch(f"has an item that {error}") from None


def _convert_union(value: Any, options: tuple[Any, ...], wrong: Callable[[], Mismatch]) -> Any:
    errors = []
    # The value's own type goes first: `int | float` must keep 1.0 a float, as it may mean "all" where 1 means "one".
    for option in sorted(options, key=lambda option: not (type(value) is _unwrap(option)[0] is not str)):
        try:
            return _convert(value, option)
        except Mismatch as error:
            errors.append(error)
    # An error about an item, a misspelling or parentheses is more informative than the list of options.
    raise next((error for error in errors if not str(error).endswith(f", not {render(value)}.")), wrong())


def _convert_scalar(value: Any, scalar: Any, wrong: Callable[[], Mismatch]) -> Any:
    if scalar is Path and isinstance(value, str | Path) and value and "\0" not in str(value):
        if "://" in str(value):
            raise Mismatch(f"must be a local path, not the URL {value!r}.")
        return absolute(reveal(value))  # The path of a key is no secret.
    if scalar is int and type(value) is float and value.is_integer():
        return int(value)
    if scalar is float and type(value) is int:
        return float(value)
    if value is None if scalar is None else type(value) is scalar or (scalar is str and type(value) is Concealed):
        return value
    raise wrong()


def describe(annotation: Any) -> str:
    """Says in words what values an annotation admits."""
    base, metadata = _unwrap(annotation)
    origin, args = typing.get_origin(base) or base, typing.get_args(base)
    if origin in _UNIONS:
        text = " or ".join(map(describe, args))
    elif origin is Literal:
        text = "one of " + ", ".join(map(repr, args))
    elif origin in _SEQUENCES:
        text = f"a list of {len(args)} values" if origin is tuple and args and args[-1] is not Ellipsis else "a list"
    elif origin in _MAPPINGS:
        text = "a dict"
    elif origin is collections.abc.Callable:
        text = next((f"a reference, @{item.name}.<name>" for item in metadata if isinstance(item, Kind)), "a reference")
    else:
        text = _NAMES.get(origin, "any value")
    return "".join([text, *(f" ({item})" for item in metadata if isinstance(item, Range))])


def _unwrap(annotation: Any) -> tuple[Any, list[Any]]:
    base, *metadata = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else [annotation]
    return None if base is types.NoneType else base, metadata
