"""Inspects code that Python has already loaded, where its file is missing or may have changed since."""

import dis
import hashlib
import importlib.machinery
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from expkit.config.code import File

_PLAIN = (bool, int, float, str, bytes, type(None))
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")


def describe(target: Any) -> tuple[str, set[str]]:
    """Returns a hash of a function or class from a script or notebook, and the modules that it uses.

    The hash also covers the functions, classes and constants of that script that it refers to, directly or not.
    """
    target = getattr(target, "func", target)  # A functools.partial.
    home, parts, modules, seen = target.__module__, [], set(), set()

    def visit(value: Any) -> None:
        value = _unwrapped(value)
        if _is_constant(value):
            parts.append(repr(value))
        elif inspect.ismodule(value):
            modules.add(value.__name__)
        elif (inspect.isclass(value) or inspect.isfunction(value)) and id(value) not in seen:
            seen.add(id(value))
            if value.__module__ != home:
                modules.add(value.__module__)
            elif inspect.isclass(value):
                members = [member for name, member in vars(value).items() if _is_authored(name, member)]
                for member in (*value.__bases__, *members):
                    visit(member)
            else:
                parts.append(_shape(value.__code__))
                visit(value.__defaults__)
                for name in _global_names(value.__code__):
                    visit(value.__globals__.get(name))

    visit(target)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8], modules - {None}


def differs_from(file: File) -> bool:
    """Whether the loaded module of that name has a function that `file` would not define."""
    module = sys.modules.get(file.name)
    if type(getattr(module, "__loader__", None)) is not importlib.machinery.SourceFileLoader:
        return False  # It is not loaded, or an import hook has rewritten it.
    try:
        with warnings.catch_warnings(action="ignore"):
            written = set(map(_shape, _nested(compile(file.content, file.path, "exec", dont_inherit=True))))
    except (SyntaxError, ValueError):
        return True
    values = list(vars(module).values())
    members = [member for value in values if inspect.isclass(value) for member in vars(value).values()]
    functions = filter(inspect.isfunction, map(_unwrapped, (*values, *members)))
    return any(_shape(f.__code__) not in written for f in functions if f.__code__.co_filename == str(file.path))


def _unwrapped(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    # Statically, since any attribute of a lazy module or a mock would answer.
    while not inspect.isclass(value) and (inner := inspect.getattr_static(value, "__wrapped__", None)):
        value = inner
    return value


def _is_constant(value: Any) -> bool:
    # Not lists and dicts, in which notebooks collect results.
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _PLAIN


def _is_authored(name: str, member: Any) -> bool:
    return inspect.isfunction(member) or not name.startswith(("__", "_abc_"))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _global_names(code: CodeType) -> list[str]:
    instructions = (instruction for part in _nested(code) for instruction in dis.get_instructions(part))
    return list(dict.fromkeys(step.argval for step in instructions if step.opname in _LOADS_GLOBAL))


def _shape(code: CodeType) -> str:
    """Returns what a function does, without its docstring and line numbers."""

    def argument(step: dis.Instruction) -> Any:
        if isinstance(step.argval, CodeType):
            return _shape(step.argval)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval

    return repr([(step.opname, argument(step)) for step in dis.get_instructions(code)])
