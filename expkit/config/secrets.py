"""Keeps the secrets of a config out of its stored forms, and passes them to other processes in the environment."""

import ast
import contextlib
import io
import itertools
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from expkit import redaction, registry
from expkit.config.statements import Binding, Key, Macro
from expkit.errors import UsageError
from expkit.parameters import Secrecy
from expkit.redaction import HIDDEN
from expkit.runtime import process_state

PREFIX = "EXPKIT_SECRET_"
_EXEMPTION = "# not a secret"
# What stands in a string where a secret is put in later.
_PLACEHOLDER = re.compile(r"\{\w*\}|%s|\$\{?\w+\}?|<[^>]*>|\w+ |\*+|\.+")


class Concealed(str):
    """The text of a value with its secret hidden. Only `reveal` gives the value itself.

    Attributes:
        variable: The environment variable that supplies it where a config has only the hidden text.
        value: None if neither the config nor the environment has it.
    """

    binding: Binding
    variable: str
    value: str | None

    def __deepcopy__(self, memo: Any) -> str:
        # Gin passes a bound value to a plain configurable by copying it.
        return reveal(self)

    def share(self) -> None:
        """Puts the value into the environment until the command ends, for the jobs that read a stored config."""
        if self.value is None:
            return
        if self == HIDDEN:
            process_state.set_environment(self.variable, self.value)
            return
        # One setting may have several URLs, as in a list or a sweep. Each is found by its visible part.
        for variable in list(_holding(self)) or [_unused(self.variable)]:
            process_state.set_environment(variable, self.value)

    @property
    def is_shared(self) -> bool:
        """False if another secret has taken its variable."""
        return self != HIDDEN or self.value in (None, os.environ.get(self.variable))


def reveal(value: Any) -> Any:
    """Returns the real text of a `Concealed`, and anything else as it is."""
    if not isinstance(value, Concealed):
        return value
    if value.value is None:
        wanted = "it" if value == HIDDEN else f"the whole of {str(value)!r}, with its secret in place of {HIDDEN}"
        raise UsageError(
            f"{value.binding.origin}: {value.binding.key} needs a secret, which no run stores. Set the environment "
            f"variable {value.variable} to {wanted}."
        )
    return value.value


def stash(text: str) -> str:
    """Puts text into the environment until the command ends, and returns the name of its variable."""
    same = (name for name, value in os.environ.items() if name.startswith(PREFIX) and value == text)
    variable = next(same, None) or _unused(f"{PREFIX}TEXT")
    process_state.set_environment(variable, text)
    return variable


class Sealed:
    """A callable that is pickled without secrets. Unpickling takes them from the environment, if they are there."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __call__(self) -> object:
        return self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        _Sealer(file := io.BytesIO()).dump(self._function)
        return _unsealed, (file.getvalue(),)


class _Sealer(pickle.Pickler):
    def persistent_id(self, value: object) -> list[bytes] | None:
        if type(value) is not str or (hidden := redaction.redact(value)) == value:
            return None
        return [os.fsencode(stash(value)), os.fsencode(hidden)]  # As bytes, since text would come here again.


class _Unsealer(pickle.Unpickler):
    def persistent_load(self, names: list[bytes]) -> str:
        return os.environ.get(*map(os.fsdecode, names)) or ""


def _unsealed(content: bytes) -> Sealed:
    return Sealed(_Unsealer(io.BytesIO(content)).load())


def concealed(bindings: Iterable[Binding], components: Mapping[str, registry.Component]) -> dict[Binding, Binding]:
    """Returns a replacement for each binding that holds a secret. A macro does if a secret setting reads it.

    Args:
        bindings: With full selectors, in the order of the config.
    """
    bindings = list(bindings)
    macros: dict[Key, list[Binding]] = {}
    for binding in bindings:
        if not binding.key.selector:
            macros.setdefault(binding.key, []).append(binding)
    values: dict[Binding, Any] = {}
    exempt: set[Binding] = set()

    def visit(value: Any, name: str, secrecy: Secrecy | None, trail: tuple[Binding, ...], place: str = "") -> Any:
        if type(value) is str and secrecy is not Secrecy.NOT_SECRET:
            is_whole = bool(value) and (secrecy is Secrecy.SECRET or redaction.is_secret(name, value))
            return _conceal(value, trail[-1], place, is_whole) if is_whole or _has_parts(value) else value
        if type(value) is dict:
            return {key: visit(item, str(key), secrecy, trail, f"{place}_{key}") for key, item in value.items()}
        if type(value) in (list, tuple):
            names = (_flag(before, item) or name for before, item in zip([None, *value], value, strict=False))
            items = enumerate(zip(value, names, strict=True), 1)
            return type(value)(visit(item, own, secrecy, trail, f"{place}_{n}") for n, (item, own) in items)
        for definition in macros.get(Key.macro(value.name), ()) if isinstance(value, Macro) else ():
            if definition not in trail:
                exempt.update([definition] if secrecy is Secrecy.NOT_SECRET else [])
                values[definition] = visit(
                    values.get(definition, definition.value), name, secrecy, (*trail, definition)
                )
        return value

    for binding in (binding for binding in bindings if binding.key.selector):
        secrecy = components[binding.key.selector].secrecy.get(binding.key.name)
        values[binding] = visit(binding.value, binding.key.name, secrecy, (binding,))
    for binding in (binding for binding in bindings if not binding.key.selector and binding not in exempt):
        values[binding] = visit(values.get(binding, binding.value), binding.key.name, None, (binding,))
    return {old: Binding(old.key, value, old.origin) for old, value in values.items() if among(value)}


def require_none_in(name: str, source: bytes) -> None:
    """Raises `UsageError` if the file `name`, a module or another script that is about to be copied, holds a secret."""
    is_python = name.endswith(".py")
    for number, line in enumerate(source.decode(errors="replace").split("\n"), 1):
        parts = [part for part in redaction.secret_parts(line) if not _PLACEHOLDER.fullmatch(part)]
        if parts and is_python:  # `token=name` and `f"{password}"` only pass a variable on.
            texts = [line.partition("#")[2], *_strings_on_line(source, number)]
            parts = [part for part in parts if any(part in text for text in texts)]
        if parts and _EXEMPTION not in line.lower():
            raise UsageError(
                f"{name}:{number} seems to hold a secret, and runs, mirrors and archives have a copy of your code. "
                f"Bind it in gin, or read it from os.environ. If it is none, end the line with `{_EXEMPTION}`."
            )


def _strings_on_line(source: bytes, number: int) -> Iterator[str]:
    """Yields each Python string that the line has or lies in, with and without its escapes."""
    nodes: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        nodes = list(ast.walk(ast.parse(source)))
    for node in (node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)):
        if node.lineno <= number <= (node.end_lineno or number):
            yield from (str(node.value), repr(node.value))


def among(value: Any) -> list[Concealed]:
    if type(value) in (dict, list, tuple):
        return [own for item in (value.values() if type(value) is dict else value) for own in among(item)]
    return [value] if isinstance(value, Concealed) else []


def _flag(before: Any, word: Any) -> str:
    """In a command, a value is named by the flag before it. `{NAME}` is only the name of a macro."""
    is_value = isinstance(word, str) and not word.startswith(("{", "-"))
    return before.lstrip("-") if is_value and isinstance(before, str) and re.fullmatch(r"--?[\w-]+", before) else ""


def _has_parts(text: str) -> bool:
    return len(text) > len(HIDDEN) and bool(redaction.secret_parts(text))


def _conceal(text: str, binding: Binding, place: str, is_whole: bool) -> Concealed:
    hidden = Concealed(HIDDEN if is_whole else redaction.hide_parts(text))
    hidden.binding = binding
    hidden.variable = PREFIX + re.sub(r"[^A-Z0-9]+", "_", f"{binding.key}{place}".upper())
    hidden.value = _from_environment(hidden) if text == hidden else text
    if is_whole:
        redaction.remember(hidden.value or "", None if place else binding.key.name)
    else:  # The short ones are such as a signature's date, which may mean something else in a message.
        for part in redaction.secret_parts(hidden.value or ""):
            redaction.remember(part if f":{part}@" in f"{hidden.value}" or len(part) > 16 else "")
    return hidden


def _from_environment(hidden: Concealed) -> str | None:
    given = os.environ.get(hidden.variable) or None
    if hidden == HIDDEN:
        return given
    if variable := next(_holding(hidden), None):
        return os.environ[variable]
    # The password alone will do too. What it makes must look as the config does, or it would name other data.
    filled = hidden.replace(HIDDEN, given) if given and "://" not in given else None
    return filled if filled and hidden.count(HIDDEN) == 1 and redaction.hide_parts(filled) == hidden else None


def _holding(hidden: str) -> Iterator[str]:
    ours = ((name, value) for name, value in sorted(os.environ.items()) if name.startswith(PREFIX))
    return (name for name, value in ours if value != hidden and redaction.hide_parts(value) == hidden)


def _unused(variable: str) -> str:
    numbered = (f"{variable}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([variable], numbered) if name not in os.environ)
